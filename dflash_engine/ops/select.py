"""Which operations a device gets."""

from importlib.util import find_spec

import torch

from dflash_engine.ops.plain import PLAIN, Ops


def has_triton(device: torch.device) -> bool:
    """Our kernels need bfloat16 products, which came with compute capability 8."""
    return (
        device.type == "cuda" and find_spec("triton") is not None and torch.cuda.get_device_capability(device)[0] >= 8
    )


def native_isa(device: torch.device, dtype: torch.dtype) -> str | None:
    """The instruction set of our CPU kernels, if they run here."""
    if device.type != "cpu" or dtype not in (torch.bfloat16, torch.float32) or find_spec("llvmlite") is None:
        return None
    from dflash_kernels.cpu.jit import instruction_sets

    return next(iter(instruction_sets()), None)


def ops_for(device: torch.device, dtype: torch.dtype) -> Ops:
    if isa := native_isa(device, dtype):
        from dflash_engine.ops.native import NativeOps

        return NativeOps(isa, dtype)
    if has_triton(device):
        from dflash_engine.ops.fused import FusedOps

        return FusedOps(dtype)
    return PLAIN
