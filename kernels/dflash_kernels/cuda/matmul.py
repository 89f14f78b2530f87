"""Products of few rows with large weights, which are bound by reading the weights.

The weights are the tensor cores' tall operand, and are decoded in registers. Narrow outputs split the inputs among
programs, and the next kernel adds the partial sums.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F
from triton.language import constexpr, tensor

from dflash_kernels.cuda.common import INTERPRETED, begin, chip, convert, dot, launch, put
from dflash_kernels.formats import INT4_GROUP, INT4_LEVELS

TILE = 64
"""Columns that share one entry of the maxima."""
ROW_CLASSES = (16, 32, 64, 128, 256, 384, 512, 1024)
"""Row counts up to each of these share compiled kernels, and so do all above."""
_STEP_BYTES = 128
_LOW, _HIGH = (constexpr(int.from_bytes(INT4_LEVELS[at : at + 4], "little")) for at in (0, 4))


class Weights(NamedTuple):
    values: Tensor
    """[steps, outputs, width]: what a program reads in one turn of its loop lies together."""
    inputs: int
    scales: Tensor | None = None
    shifts: Tensor | None = None
    """For int4, int32 [steps, outputs]: a step holds two groups."""
    bias: Tensor | None = None


def _steps(values: Tensor, width: int) -> Tensor:
    if padding := -values.shape[1] % width:
        values = F.pad(values, (0, padding))
    return values.unflatten(1, (-1, width)).transpose(0, 1)


def arrange(values: Tensor, scales: Tensor | None, shifts: Tensor | None, bias: Tensor | None) -> Weights:
    """From [outputs, inputs]. Weights with no scales are used where they lie, so that cuBLAS can read them too."""
    inputs = values.shape[1]
    if scales is None:
        return Weights(_steps(values, 2 * _STEP_BYTES // values.itemsize), inputs, bias=bias)
    if shifts is None:
        steps = _steps(values.view(torch.uint8), _STEP_BYTES).contiguous().view(values.dtype)
        return Weights(steps, inputs, scales, bias=bias)
    # A word holds four weights of each group: levels in the order of a byte permutation's selectors, and signs
    # where a mask, or a shift and a mask, finds them.
    first, second = _steps(values, 2 * INT4_GROUP).unflatten(2, (2, -1, 4)).unbind(2)
    levels = torch.cat([first, second], 3) & 7
    words = levels[..., 0::2] | (levels[..., 1::2] << 4) | ((first & 8) << 4) | (second & 8)
    low, high = _steps(shifts, 2).int().unbind(2)
    return Weights(words.flatten(2).contiguous(), inputs, scales, (low | (high << 8)).contiguous(), bias)


@triton.jit
def _decode_int4(words: tensor, shifts: tensor) -> tuple[tensor, tensor]:
    """Each group's levels are a table of eight bytes, which one permutation looks four weights up in."""
    first_shift, second_shift = (shifts & 255)[:, None] * 0x01010101, (shifts >> 8)[:, None] * 0x01010101
    if INTERPRETED:
        column = tl.broadcast_to(tl.arange(0, words.shape[1])[None, :], words.shape)
        bits, source, nibble = words.to(tl.int32), column // 4 * 4 + column % 4 // 2, column % 2 * 4
        first = _look_up(tl.gather(bits, source, 1) >> nibble, first_shift) | (bits & 128)
        second = _look_up(tl.gather(bits, source + 2, 1) >> nibble, second_shift) | ((bits & 8) << 4)
        first, second = first.to(tl.uint8), second.to(tl.uint8)
    else:
        first, second = tl.inline_asm_elementwise(
            """{
            .reg .b32 levels, signs, found;
            and.b32 levels, $2, 0x77777777;
            prmt.b32 found, $3, $7, levels;
            lop3.b32 signs, $2, 0x80808080, found, 0xEA;
            shr.u32 levels, levels, 16;
            prmt.b32 found, $11, $15, levels;
            shl.b32 levels, $2, 4;
            lop3.b32 $1, levels, 0x80808080, found, 0xEA;
            mov.b32 $0, signs;
            }""",
            "=r,=r" + ",r" * 17,
            [words, first_shift + _LOW, first_shift + _HIGH, second_shift + _LOW, second_shift + _HIGH],
            (tl.uint8, tl.uint8),
            True,
            4,
        )
    return first.to(tl.float8e4nv, bitcast=True), second.to(tl.float8e4nv, bitcast=True)


@triton.jit
def _look_up(levels: tensor, shift: tensor) -> tensor:
    return ((tl.where((levels & 4) == 0, _LOW, _HIGH) + shift) >> (levels & 3) * 8) & 127


@triton.jit
def _operand(
    at: tensor, first: tensor, INPUTS: constexpr, EVEN: constexpr, WIDTH: constexpr, DTYPE: constexpr
) -> tensor:
    columns = first + tl.arange(0, WIDTH)[None, :]
    x = tl.load(at + columns) if EVEN else tl.load(at + columns, columns < INPUTS, 0.0)
    return tl.trans(convert(x, DTYPE))


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x_at: tensor, weights_at: tensor, scales_at: tensor, shifts_at: tensor, bias_at: tensor, out_at: tensor,
    maxima_at: tensor, rows: tensor,
    OUTPUTS: constexpr, INPUTS: constexpr, STEPS: constexpr, STEP_STRIDE: constexpr, ROW_STRIDE: constexpr,
    WIDTH: constexpr, OPERAND: constexpr, GATED: constexpr, ROWS: constexpr, COLUMNS: constexpr,
    TILE: constexpr, STAGES: constexpr, OVERLAP: constexpr,
) -> None:  # fmt: skip
    # Neighbouring programs take the same weights, so that they are read from memory once.
    row_tiles, part = tl.cdiv(rows, ROWS), tl.program_id(1)
    tile, row = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)
    output = tile * COLUMNS + tl.arange(0, COLUMNS)
    if OUTPUTS % COLUMNS != 0:
        output = output % OUTPUTS
    if GATED:
        output = output % 2 * (OUTPUTS // 2) + output // 2
    first, last = part * STEPS // tl.num_programs(1), (part + 1) * STEPS // tl.num_programs(1)
    weights_at += first.to(tl.int64) * STEP_STRIDE
    lines = output.to(tl.int64)[:, None] * ROW_STRIDE
    begin(OVERLAP)

    weights_at += lines + tl.arange(0, WIDTH)[None, :]
    x_at += tl.minimum(row, rows - 1).to(tl.int64)[:, None] * INPUTS
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in tl.range(first, last, num_stages=STAGES):
        weights = tl.load(weights_at)
        if shifts_at is None:
            x = _operand(x_at, step * WIDTH, INPUTS, INPUTS % WIDTH == 0, WIDTH, OPERAND)
            total = dot(weights if OPERAND.is_fp8() else convert(weights, OPERAND), x, total)
        else:
            groups = _decode_int4(weights, tl.load(shifts_at + step * OUTPUTS + output))
            for half in tl.static_range(2):
                x = _operand(x_at, (2 * step + half) * WIDTH, INPUTS, INPUTS % (2 * WIDTH) == 0, WIDTH, OPERAND)
                total = dot(groups[half], x, total)
        weights_at += STEP_STRIDE

    if scales_at is not None:
        total *= tl.load(scales_at + output)[:, None]
    if bias_at is not None:
        total += tl.where(part == 0, tl.load(bias_at + output).to(tl.float32), 0.0)[:, None]
    out = tl.trans(total)
    if GATED:
        gate, up = tl.split(tl.reshape(out, (ROWS, COLUMNS // 2, 2)))
        out = gate * tl.sigmoid(gate) * up
    RESULTS: constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    column, live = tile * out.shape[1] + tl.arange(0, out.shape[1])[None, :], (row < rows)[:, None]
    put(out_at + (part * rows + row).to(tl.int64)[:, None] * RESULTS + column, out, live & (column < RESULTS))
    if maxima_at is not None:
        TILES: constexpr = (OUTPUTS + TILE - 1) // TILE
        tiles = tl.reshape(tl.where(column < RESULTS, out, -float("inf")), (ROWS, COLUMNS // TILE, TILE))
        index = tile * (COLUMNS // TILE) + tl.arange(0, COLUMNS // TILE)[None, :]
        put(maxima_at + row[:, None] * TILES + index, tl.max(tiles, 2), live & (index < TILES))


class Tiling(NamedTuple):
    rows: int
    columns: int
    parts: int
    warps: int
    stages: int


def _tiling(rows: int, weights: Weights, operand: torch.dtype, split: bool) -> Tiling:
    """Fitted to sweeps on an H100."""
    (steps, outputs, width), (_, slots, shared) = weights.values.shape, chip(weights.values.device)
    rows = next((size for size in ROW_CLASSES if rows <= size), ROW_CLASSES[-1])
    weight_bytes = width * weights.values.itemsize
    row_bytes = width * operand.itemsize * (1 if weights.shifts is None else 2)

    def most_stages(height: int, columns: int) -> int:
        return (shared + columns * weight_bytes * (row_bytes > weight_bytes)) // (
            height * row_bytes + columns * weight_bytes + 512
        )

    height, columns = (256, 128) if rows >= 512 and most_stages(256, 128) >= 3 else (min(rows, 128), 64)
    programs = triton.cdiv(outputs, columns) * (rows // height)
    # More parts fill the last wave of programs better, and each costs a little more to write and add.
    choices, toll = range(1, max(min(steps // 4, 8), 1) + 1 if split else 2), 0.05 if rows <= 32 else 0.2
    parts = min(choices, key=lambda count: triton.cdiv(programs * count, slots) * (1 / count + toll))
    # Programs that share a multiprocessor hide each other's waits. One alone needs a deep pipeline.
    stages = 6 if programs * parts <= slots or height == 256 else 3
    return Tiling(height, columns, parts, columns // 16, min(stages, most_stages(height, columns)))


_TRITON_TYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float8_e5m2: tl.float8e5,
    torch.float8_e4m3fn: tl.float8e4nv,
}


def matmul(
    x: Tensor,
    weights: Weights,
    operand: torch.dtype,
    dtype: torch.dtype,
    *,
    gated: bool = False,
    split: bool = False,
    maxima: Tensor | None = None,
) -> Tensor:
    """`x` [rows, inputs] is rounded to `operand`, and the result has `dtype`.

    `gated` gives silu(first half) * second half. `split` allows partial sums [parts, rows, outputs]. `maxima`
    [rows, outputs / TILE] receives the largest result in each tile.
    """
    (rows, inputs), values = x.shape, weights.values
    steps, outputs, width = values.shape
    tiling = _tiling(rows, weights, operand, split)
    results = outputs // 2 if gated else outputs
    if tiling.parts == 1:
        out = x.new_empty((rows, results), dtype=dtype)
    else:
        # A sum of rounded parts is as good as quantised weights, but not as good as exact ones.
        out = x.new_empty((tiling.parts, rows, results), dtype=torch.float32 if weights.scales is None else dtype)
    launch(
        _matmul,
        (triton.cdiv(outputs, tiling.columns) * triton.cdiv(rows, tiling.rows), tiling.parts),
        *(x.contiguous(), values, weights.scales, weights.shifts, weights.bias, out, maxima, rows),
        *(outputs, inputs, steps, *values.stride()[:2], width, _TRITON_TYPES[operand], gated),
        *(tiling.rows, tiling.columns, TILE, tiling.stages),
        num_warps=tiling.warps,
    )
    return out
