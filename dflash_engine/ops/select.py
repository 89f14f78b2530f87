"""Which operations a device gets."""

from importlib.util import find_spec

import torch

from dflash_engine.ops.plain import PLAIN, Ops


def has_triton(device: torch.device) -> bool:
    """Our kernels need bfloat16 products, which came with compute capability 8."""
    return (
        device.type == "cuda" and find_spec("triton") is not None and torch.cuda.get_device_capability(device)[0] >= 8
    )


def ops_for(device: torch.device) -> Ops:
    if not has_triton(device):
        return PLAIN
    from dflash_engine.ops.fused import FusedOps

    return FusedOps()
