"""Products of a few rows with packed weights. Their time is that of reading the weights, so they prefetch far ahead.

Weights lie in panels of 32 outputs. A panel runs along the inputs; for bfloat16, each output's two neighbouring
inputs share a 32-bit lane, which is the operand order of AMX and of AVX-512's dot product. A row's result does not
depend on how many rows go with it.
"""

from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dflash_kernels.cpu import language as L
from dflash_kernels.cpu.jit import Kernel, share
from dflash_kernels.cpu.language import F16, F32, I8, I32, I64, LANES, VOID, Pointer, Value, Variable, loop, when
from dflash_kernels.formats import INT4_GROUP, INT4_LEVELS

PANEL = 2 * LANES
MAX_INPUTS = 32768
"""A quantised panel is widened on a thread's stack."""
_SPAN = 64
"""Rows whose sums are kept while a panel streams past."""
_CHUNK = 32
"""Lines of a panel that all those rows take before the next, so that reading and multiplying overlap."""
_AHEAD = 8192
"""Bytes by which prefetching leads."""


def fits(weight: Tensor) -> bool:
    outputs, inputs = weight.shape
    return outputs % PANEL == 0 and inputs % 32 == 0 and inputs <= MAX_INPUTS


def panels(values: Tensor, gated: bool, pair: int = 1) -> Tensor:
    """A view of `values` [outputs, inputs] in panel order, with `pair` inputs to a lane.

    A gated panel holds 16 gate outputs and then their 16 up outputs.
    """
    inputs = values.shape[1]
    halves = values.view(2, -1, LANES, inputs).transpose(0, 1) if gated else values.view(-1, 2, LANES, inputs)
    return halves.unflatten(3, (-1, pair)).permute(0, 3, 1, 2, 4)


def _prefetch(weights: Pointer, nbytes: int) -> None:
    for line in range(0, nbytes, 64):
        (weights.view(torch.int8) + (_AHEAD + line)).prefetch()


def _amx_block(x: Pointer, weights: Pointer, inputs: Value, sums: Pointer) -> None:
    """Tiles 0 and 1 are the sums, 2 is x, and 3 and 4 are the weights."""
    for tile in (0, 1):
        L.call("llvm.x86.tilezero", VOID, I8(tile))
    for k in loop(0, inputs, 32):
        here = weights + k * PANEL
        _prefetch(here, 32 * PANEL * 2)
        L.call("llvm.x86.tileloadd64", VOID, I8(2), x + k, inputs * 2)
        for tile in (0, 1):
            L.call("llvm.x86.tileloadd64", VOID, I8(3 + tile), here + tile * 2 * LANES, I64(4 * PANEL))
            L.call("llvm.x86.tdpbf16ps", VOID, I8(tile), I8(2), I8(3 + tile))
    for tile in (0, 1):
        L.call("llvm.x86.tilestored64", VOID, I8(tile), sums + tile * LANES, I64(4 * PANEL))


def _shape_tiles(rows: Value) -> None:
    config = L.scratch(torch.int8, 64)
    palette, widths, heights = [1] + [0] * 15, [64, 0] * 5 + [0] * 22, [0, 0, 0, 16, 16] + [0] * 11
    config.store(Value(L.vector(I8, 64)(palette + widths + heights)))
    (config + 48).store(rows.convert("trunc", I8).broadcast(3))
    L.call("llvm.x86.ldtilecfg", VOID, config)


def _unpair(pairs: Value) -> list[Value]:
    return [half.convert("bitcast", F32) for half in (pairs << 16, pairs & -0x10000)]


def _multiply_add(total: Value, x: Value, weights: Value, isa: str) -> Value:
    if x.is_real:
        return total + x * weights
    if isa == "avx512_bf16":
        operands = (L.BUILDER.get().bitcast(v.broadcast().raw, L.vector(L.BF16, 32)) for v in (x, weights))
        return L.call("llvm.x86.avx512bf16.dpbf16ps.512", total.raw.type, total, *operands)
    for a, b in zip(_unpair(x.broadcast()), _unpair(weights), strict=True):
        total = total + a * b
    return total


def _vector_block(
    x: Pointer, weights: Pointer, inputs: Value, sums: Pointer, rows: Value, height: int, isa: str,
    lines: tuple[Value, Value], ahead: Pointer, pace: Value,
) -> None:  # fmt: skip
    """Adds these `lines` of the panel to `height` rows' sums; rows past `rows` repeat the last one.

    It prefetches from `ahead`, moving on by `pace` bytes a line.
    """
    starts = [x + L.minimum(rows - 1, row) * inputs for row in range(height)]
    places = [[sums + row * PANEL + half for half in (0, LANES)] for row in range(height)]
    totals = [[Variable(place.load()) for place in pair] for pair in places]
    for k in loop(*lines):
        here = weights + k * PANEL
        for half in (0, 1):
            (ahead + (k - lines[0]) * pace + half * (pace >> 1)).prefetch()
        halves = [here.load(), (here + LANES).load()]
        for start, pair in zip(starts, totals, strict=True):
            value = start[k]
            for total, half in zip(pair, halves, strict=True):
                total.value = _multiply_add(total.value, value, half, isa)
    for place, total in zip(chain(*places), chain(*totals), strict=True):
        place.store(total.value)


def _vector_span(x: Pointer, weights: Pointer, inputs: Value, sums: Pointer, rows: Value, isa: str) -> None:
    if x.dtype == torch.bfloat16:
        x, weights, inputs = x.view(torch.int32), weights.view(torch.int32), inputs // 2
    tall, short = (2, 1) if isa == "avx2" else (8, 2)
    blocks = (rows + tall - 1) // tall
    for index in loop(0, blocks * tall * PANEL, LANES):
        (sums + index).store(L.zeros())
    pace = (blocks + 4 * PANEL - 1) // blocks
    for first in loop(0, inputs, _CHUNK):
        lines = first, L.minimum(first + _CHUNK, inputs)
        for block in loop(0, blocks):
            ahead = (weights + first * PANEL).view(torch.int8) + (_AHEAD + block * pace * (lines[1] - first))
            left = rows - block * tall
            for height, taken in ((tall, left > short), (short, left <= short)):
                with when(taken):
                    here = x + block * tall * inputs, weights, inputs, sums + block * tall * PANEL
                    _vector_block(*here, left, height, isa, lines, ahead, pace)


def _decode(source: Pointer, shift: Value, precision: str, isa: str) -> list[Value]:
    """Two neighbouring inputs of 16 outputs, before their scale: float32 bits, of which the low 16 are zero."""
    if precision == "int4":
        packed = source.load().convert("zext", I32)
        # An e4m3 number's bits, moved to their place in a float32 and given its larger bias.
        levels = [((level + 120 * 8) << 20) - sign for sign in (0, 2**31) for level in INT4_LEVELS]
        return [L.look_up(levels, index, isa) + shift for index in (packed, packed >> 4)]
    packed = source.view(torch.int16).load()
    if precision == "int8":
        packed = packed.convert("sext", I32)
        values = [half.convert("sitofp", F32) for half in (packed << 24 >> 24, packed >> 8)]
    else:
        # An e4m3 byte, shifted into a float16, is its value over 256.
        halves = ((half >> 1) & -0x4080 for half in (packed << 8, packed))
        values = [half.convert("bitcast", F16).convert("fpext", F32) * 256.0 for half in halves]
    return [value.convert("bitcast", I32) for value in values]


def _widen(source: Pointer, shifts: Pointer, inputs: Value, out: Pointer, precision: str, isa: str) -> None:
    """Writes one quantised panel as a plain one. Every value is exact in bfloat16."""
    width, words = LANES if precision == "int4" else 2 * LANES, out.view(torch.int32)
    for first in loop(0, inputs, INT4_GROUP):
        here = shifts + (first // INT4_GROUP * PANEL if precision == "int4" else 0)
        offsets = [(here + half * LANES).load().convert("zext", I32) << 20 for half in (0, 1)]
        for pair in loop(first // 2, L.minimum(first + INT4_GROUP, inputs) // 2):
            (source + (pair * 2 * width + _AHEAD)).prefetch()
            for half, shift in enumerate(offsets):
                low, high = _decode(source + (pair * 2 + half) * width, shift, precision, isa)
                if out.dtype == torch.bfloat16:
                    (words + (pair * 2 + half) * LANES).store(high | ((low >> 16) & 0xFFFF))
                else:
                    (words + (pair * 4 + half) * LANES).store(low)
                    (words + (pair * 4 + half + 2) * LANES).store(high)


def _matmul(
    part: Value, parts: Value, x_at: Value, out_at: Value, rows: Value,
    weights_at: Value, scales_at: Value, bias_at: Value, shifts_at: Value, inputs: Value, count: Value,
    *, dtype: torch.dtype, isa: str, precision: str | None, gated: bool,
) -> None:  # fmt: skip
    x, out = Pointer.at(x_at, dtype), Pointer.at(out_at, dtype)
    amx = isa == "amx" and dtype == torch.bfloat16
    tall = 16 if amx else _SPAN
    sums, shaped = L.scratch(torch.float32, tall * PANEL), Variable(L.constant(0))

    def multiply(panel: Value, top: Value, bottom: Value) -> None:
        weights = Pointer.at(weights_at, dtype) + panel * inputs * PANEL
        if precision is not None:
            source = Pointer.at(weights_at, torch.int8) + panel * inputs * (PANEL // (2 if precision == "int4" else 1))
            shifts = Pointer.at(shifts_at, torch.int8) + panel * ((inputs + INT4_GROUP - 1) // INT4_GROUP) * PANEL
            weights = L.scratch(dtype, MAX_INPUTS * PANEL)
            _widen(source, shifts, inputs, weights, precision, isa)
        scales, bias = (Pointer.at(at, torch.float32) + panel * PANEL for at in (scales_at, bias_at))
        for first in loop(top, bottom, tall):
            block, height = x + first * inputs, L.minimum(rows - first, tall)
            if amx:
                with when((height < shaped.value) | (height > shaped.value)):
                    _shape_tiles(height)
                    shaped.value = height
                _amx_block(block, weights, inputs, sums)
            else:
                _vector_span(block, weights, inputs, sums, height, isa)
            for row in loop(0, height):
                left, right = (
                    (sums + row * PANEL + at).load() * (scales + at).load() + (bias + at).load() for at in (0, LANES)
                )
                results = [left / (1.0 + L.exp(0.0 - left)) * right] if gated else [left, right]
                for index, result in enumerate(results):
                    (out + (((first + row) * count + panel) * len(results) + index) * LANES).store(result)

    # A band of rows takes every panel before the next band does, so that it stays in the cache.
    band = 2**30 if amx else _SPAN if isa == "avx2" else 4 * _SPAN
    for top in loop(0, rows, band):
        for panel in loop(*share(part, parts, count)):
            multiply(panel, top, L.minimum(top + band, rows))
    if amx:
        L.call("llvm.x86.tilerelease", VOID)


@cache
def matmul_kernel(isa: str, dtype: torch.dtype, precision: Any, gated: bool) -> Kernel:
    """Call it with (threads, x, out, rows, weights, scales, bias, shifts, inputs, panels)."""
    return Kernel(_matmul, isa, dtype=dtype, isa=isa, precision=precision, gated=gated)
