"""What all kernels share: the launch, and a few device functions."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton import knobs
from triton.language import constexpr, tensor
from triton.language.extra.cuda import gdc_wait

INTERPRETED = constexpr(bool(knobs.runtime.interpret))
"""Triton's interpreter runs no assembly, and its arithmetic is right only in float32."""


class Chip(NamedTuple):
    capability: int
    multiprocessors: int
    shared_bytes: int
    """The most that one program can have."""


@cache
def chip(device: torch.device) -> Chip:
    """Without a GPU, shapes are chosen as for an H100."""
    if device.type != "cuda":
        return Chip(90, 132, 227 * 1024)
    found = torch.cuda.get_device_properties(device)
    return Chip(10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """The first argument is a tensor. The kernel takes `OVERLAP`, and calls `begin` before it touches a result."""
    device = arguments[0].device
    overlap = chip(device).capability >= 90 and not INTERPRETED.value
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        kernel[grid](*arguments, OVERLAP=overlap, launch_pdl=overlap, enable_fp_fusion=True, **options)


@triton.jit
def begin(OVERLAP: constexpr) -> None:
    """Waits until all earlier kernels have ended. Only weights may be read before it."""
    if OVERLAP:
        gdc_wait()


@triton.jit
def dot(a: tensor, b: tensor, total: tensor) -> tensor:
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee") if a.dtype == tl.float32 else tl.dot(a, b, total)


@triton.jit
def convert(x: tensor, DTYPE: constexpr) -> tensor:
    """A cast that saturates 8-bit floats, as the hardware does."""
    if INTERPRETED and x.dtype != DTYPE:
        x = x.to(tl.float32)
        if DTYPE.is_fp8():
            limit: constexpr = 448.0 if DTYPE.is_fp8e4nv() else 57344.0
            x = tl.minimum(tl.maximum(x, -limit), limit)
        if DTYPE.primitive_bitwidth < 32:
            # The interpreter's casts truncate, or lose the carry.
            half: constexpr = 1 << (22 - DTYPE.fp_mantissa_width)
            x = ((x.to(tl.int32, bitcast=True) + half) & -(2 * half)).to(tl.float32, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def put(at: tensor, x: tensor, mask: tensor) -> None:
    tl.store(at, convert(x, at.dtype.element_ty), mask)


@triton.jit
def get(at: tensor, mask: tensor, stride: tensor = 0, PARTS: constexpr = 1) -> tensor:
    """In float32. A split product arrives as `PARTS` partial sums, `stride` apart."""
    total = tl.load(at, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(at + part * stride, mask, 0.0).to(tl.float32)
    return total


def parts_of(x: torch.Tensor) -> int:
    """How many partial sums `x` holds: it is [rows, width] or [parts, rows, width]."""
    return x.shape[0] if x.dim() == 3 else 1


def at_least(size: int, least: int = 1) -> int:
    """A tile that holds `size`."""
    return max(triton.next_power_of_2(size), least)
