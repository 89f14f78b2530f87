"""Element-wise and row-wise work between products: residual with norm, DFlash2's convolution, casts and the gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from dflash_kernels.cuda.common import at_least, begin, convert, dot, get, launch, parts_of, put


@triton.jit
def _convolve(
    x_at: tensor, stride: tensor, base_at: tensor, dynamic_at: tensor, row: tensor, column: tensor, mask: tensor,
    WIDTH: constexpr, PARTS: constexpr, TAPS: constexpr, GROUPS: constexpr, BLOCK: constexpr,
) -> tensor:  # fmt: skip
    """`dynamic_at` points to one stage of [rows, 2, taps, groups]."""
    total, slot = tl.zeros(mask.shape, tl.float32), tl.broadcast_to(row % BLOCK, mask.shape)
    for tap in tl.static_range(TAPS):
        dynamic = get(dynamic_at + (row * 2 * TAPS + tap) * GROUPS + column // (WIDTH // GROUPS), mask)
        x = get(x_at + (row - tap) * WIDTH + column, mask & (slot >= tap), stride, PARTS)
        total += (get(base_at + tap * WIDTH + column, column < WIDTH) + dynamic) * x
    return total


@triton.jit(do_not_specialize=["rows"])
def _add_norm(
    update_at: tensor, residual_at: tensor, weight_at: tensor, base_at: tensor, dynamic_at: tensor, normed_at: tensor,
    sum_at: tensor, rows: tensor, eps: tensor,
    WIDTH: constexpr, PARTS: constexpr, TAPS: constexpr, GROUPS: constexpr, BLOCK: constexpr, TILE: constexpr,
    OVERLAP: constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    mask, place = column < WIDTH, row * WIDTH + column
    weight = get(weight_at + column, mask)
    begin(OVERLAP)
    if base_at is None:
        x = get(update_at + place, mask, rows * WIDTH, PARTS)
    else:
        x = _convolve(
            update_at, rows * WIDTH, base_at, dynamic_at, row, column, mask, WIDTH, PARTS, TAPS, GROUPS, BLOCK
        )
    if residual_at is not None:
        x += get(residual_at + place, mask)
    x = convert(x, sum_at.dtype.element_ty)
    tl.store(sum_at + place, x, mask)
    x = x.to(tl.float32)
    put(normed_at + place, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight, mask)


def add_norm(
    update: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    conv: tuple[Tensor, Tensor, int] | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The norm, in `dtype`, and the sum. `conv` is a base, a stage of `open_convolution`'s kernels and a block size."""
    rows, width = update.shape[-2:]
    normed, summed = update.new_empty((rows, width), dtype=dtype), weight.new_empty((rows, width))
    base, dynamic, block = conv or (None, None, 1)
    taps, groups = (0, 1) if dynamic is None else dynamic.shape[1:]
    tile = at_least(width)
    launch(
        _add_norm,
        (rows,),
        *(update.contiguous(), residual, weight, base, dynamic, normed, summed, rows, eps),
        *(width, parts_of(update), taps, groups, block, tile),
        num_warps=min(max(tile // 256, 1), 16),
    )
    return normed, summed


@triton.jit(do_not_specialize=["rows"])
def _open_convolution(
    x_at: tensor, weights_at: tensor, base_at: tensor, dynamic_at: tensor, out_at: tensor, rows: tensor,
    WIDTH: constexpr, TAPS: constexpr, GROUPS: constexpr, BLOCK: constexpr,
    ROWS: constexpr, KERNELS: constexpr, SPAN: constexpr, CHANNELS: constexpr, STEP: constexpr, OVERLAP: constexpr,
) -> None:  # fmt: skip
    """A program takes `SPAN` groups. Given weights, it first projects their kernels itself."""
    first, row = tl.program_id(0) * SPAN, tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    begin(OVERLAP)
    if weights_at is not None:
        index = tl.arange(0, KERNELS * SPAN)[None, :]
        kernel, group = index // SPAN, first + index % SPAN
        output, real = kernel * GROUPS + group, (kernel < 2 * TAPS) & (group < GROUPS)
        # The result is too small to share among four warps, so each takes a quarter of the inputs.
        total = tl.zeros((4, ROWS, KERNELS * SPAN), tl.float32)
        for start in tl.range(0, WIDTH, 4 * STEP, num_stages=4):
            k = start + tl.arange(0, 4)[:, None, None] * STEP + tl.arange(0, STEP)[None, None, :]
            x = tl.load(x_at + row[None] * WIDTH + k, (row < rows)[None] & (k < WIDTH), 0.0)
            weights = tl.load(weights_at + output[:, :, None] * WIDTH + k, real[:, :, None] & (k < WIDTH), 0.0)
            total = dot(x, tl.permute(weights, 0, 2, 1), total)
        put(dynamic_at + row * (2 * TAPS * GROUPS) + output, tl.sum(total, 0), (row < rows) & real)
        tl.debug_barrier()
    channel = tl.arange(0, CHANNELS)[None, :]
    column = first * (WIDTH // GROUPS) + channel
    mask = (row < rows) & (column < WIDTH) & (channel < SPAN * (WIDTH // GROUPS))
    out = _convolve(x_at, 0, base_at, dynamic_at, row, column, mask, WIDTH, 1, TAPS, GROUPS, BLOCK)
    put(out_at + row * WIDTH + column, out, mask)


def open_convolution(x: Tensor, base: Tensor, weights: Tensor, block: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`x` after the first stage of `base` [2, taps, width], and the kernels [rows, 2, taps, groups] of both stages."""
    (rows, width), taps = x.shape, base.shape[1]
    groups, kernels, inside = len(weights) // (2 * taps), at_least(2 * taps), rows <= 32
    dynamic = x.new_empty((rows, len(weights))) if inside else x @ weights.T
    out, span = x.new_empty(x.shape, dtype=dtype), max(16 // kernels, 1)
    launch(
        _open_convolution,
        (triton.cdiv(groups, span), triton.cdiv(rows, 16)),
        *(x, weights if inside else None, base, dynamic, out, rows, width, taps, groups, block),
        *(16, kernels, span, at_least(span * width // groups), min(at_least(width // 4, 16), 256 // x.itemsize)),
    )
    return out, dynamic.view(rows, 2, taps, groups)


@triton.jit
def _cast(x_at: tensor, out_at: tensor, WIDTH: constexpr, GATED: constexpr, OVERLAP: constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    begin(OVERLAP)
    x_at += row * (2 * WIDTH if GATED else WIDTH) + column
    x = get(x_at, column < WIDTH)
    if GATED:
        x *= tl.sigmoid(x) * get(x_at + WIDTH, column < WIDTH)
    put(out_at + row * WIDTH + column, x, column < WIDTH)


def cast(x: Tensor, dtype: torch.dtype, *, gated: bool = False) -> Tensor:
    """`x` [rows, width] in `dtype`; with `gated`, silu(first half) * second half."""
    rows, width = len(x), x.shape[1] // 2 if gated else x.shape[1]
    out = x.new_empty((rows, width), dtype=dtype)
    launch(_cast, (rows, triton.cdiv(width, 1024)), x.contiguous(), out, width, gated)
    return out


@triton.jit(do_not_specialize=["rows"])
def _gate_heads(
    x_at: tensor, gates_at: tensor, out_at: tensor, rows: tensor,
    HEADS: constexpr, SIZE: constexpr, PARTS: constexpr, OVERLAP: constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    real, place = column < HEADS * SIZE, row * (HEADS * SIZE) + column
    begin(OVERLAP)
    gate = get(gates_at + row * HEADS + column // SIZE, real, rows * HEADS, PARTS)
    put(out_at + place, get(x_at + place, real) * (tl.maximum(gate, 0) + tl.log(1 + tl.exp(-tl.abs(gate)))), real)


def gate_heads(x: Tensor, gates: Tensor, dtype: torch.dtype) -> Tensor:
    """Each head of `x` [rows, heads * size] times the softplus of its gate."""
    (rows, width), heads, out = x.shape, gates.shape[-1], x.new_empty(x.shape, dtype=dtype)
    sizes = heads, width // heads, parts_of(gates)
    launch(_gate_heads, (rows, triton.cdiv(width, 1024)), x.contiguous(), gates, out, rows, *sizes)
    return out
