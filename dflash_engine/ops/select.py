"""Which operations a device gets."""

import os
from importlib.util import find_spec

import torch

from dflash_engine.ops.plain import PLAIN, Ops
from dflash_engine.settings import Precision


def _plain_only() -> bool:
    return os.environ.get("DFLASH_ENGINE_PLAIN_OPS") == "1"


def has_triton(device: torch.device) -> bool:
    """Our kernels need bfloat16 products, which came with compute capability 8."""
    return (
        device.type == "cuda" and find_spec("triton") is not None and torch.cuda.get_device_capability(device)[0] >= 8
    )


def native_isa(device: torch.device, dtype: torch.dtype) -> str | None:
    """The instruction set of our CPU kernels, if they run here."""
    if (
        _plain_only()
        or device.type != "cpu"
        or dtype not in (torch.bfloat16, torch.float32)
        or find_spec("llvmlite") is None
    ):
        return None
    from dflash_kernels.cpu.jit import instruction_sets

    return next(iter(instruction_sets()), None)


def ops_for(device: torch.device, dtype: torch.dtype, precision: Precision | None = None) -> Ops:
    if isa := native_isa(device, dtype):
        from dflash_engine.ops.native import NativeOps

        return NativeOps(isa, dtype)
    if has_triton(device) and not _plain_only():
        from dflash_engine.ops.fused import FusedOps

        return FusedOps(dtype, precision)
    return PLAIN
