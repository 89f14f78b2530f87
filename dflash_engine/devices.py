"""Resolves the `device` and `dtype` arguments."""

import torch

from dflash_engine.checks import check_choice
from dflash_engine.errors import UsageError, first_line
from dflash_engine.settings import DTYPES


def resolve_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        # Allocating gives the device its index, and proves that it exists.
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"cannot use the device {str(device)!r}: {first_line(error)}") from error


def resolve_dtype(dtype: str | torch.dtype, automatic: torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, DTYPES)
    return automatic if name == "auto" else getattr(torch, name)
