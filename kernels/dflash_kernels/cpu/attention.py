"""Causal attention that reads pages in place. A vector's lanes are 16 query rows that share a K/V head."""

from functools import cache

import torch

from dflash_kernels.cpu import language as L
from dflash_kernels.cpu.jit import Kernel
from dflash_kernels.cpu.language import I64, LANES, Pointer, Value, Variable, loop

_KEYS = 16
_CHAINS = 8
"""Independent sums, to hide the latency of a multiply-add."""
_HIDDEN = -1e30


def _attention(
    part: Value, parts: Value, q_at: Value, q_stride: Value, pool_at: Value, out_at: Value,
    tables_at: Value, table_stride: Value, owners_at: Value, lengths_at: Value, batch: Value, block: Value,
    kv_heads: Value, group: Value, page_bits: Value, reach: Value, scale: Value, *, dtype: torch.dtype, size: int,
) -> None:  # fmt: skip
    """The block's own K/V must follow the context in the pages."""
    queries, sums = L.scratch(torch.float32, size * LANES), L.scratch(torch.float32, size * LANES)
    keys, values = L.scratch(torch.float32, _KEYS * size), L.scratch(torch.float32, _KEYS * size)
    weights, staged = L.scratch(torch.float32, _KEYS * LANES), L.scratch(torch.float32, size)
    tiles, row_size = (block * group + LANES - 1) // LANES, 2 * kv_heads * size
    # Later tiles see more keys, so threads take every `parts`-th one.
    for turn in loop(0, (batch * kv_heads * tiles - part + parts - 1) // parts):
        item = turn * parts + part
        head, tile, request = item // tiles % kv_heads, item % tiles, item // (tiles * kv_heads)
        length = Pointer.at(lengths_at, torch.int64)[request]
        table = Pointer.at(tables_at, torch.int32) + Pointer.at(owners_at, torch.int64)[request] * table_stride
        first_row, live = tile * LANES, L.minimum(block * group - tile * LANES, LANES)
        start = L.maximum(length + first_row // group - reach, 0)
        stop = length + (first_row + live - 1) // group + 1
        positions = length + L.minimum(L.lane_numbers() + first_row, first_row + live - 1) // group

        def place(lane: Value, stride: Value) -> Value:
            row = first_row + lane  # noqa: B023
            return (request * block + row // group) * stride + (head * group + row % group) * size  # noqa: B023

        def key_row(position: Value) -> Pointer:
            position = L.minimum(position, stop - 1)  # noqa: B023
            page = table[position >> page_bits].convert("sext", I64)  # noqa: B023
            row = (page << page_bits) + (position & ((L.constant(1) << page_bits) - 1))
            return Pointer.at(pool_at, dtype) + row * row_size + head * size  # noqa: B023

        for channel in loop(0, size):
            (queries + channel * LANES).store(L.zeros())
            (sums + channel * LANES).store(L.zeros())
        for lane in loop(0, live):
            q = Pointer.at(q_at, dtype) + place(lane, q_stride)
            for channel in loop(0, size):
                (queries + channel * LANES + lane).store(q[channel] * scale)

        peak, mass = Variable(L.zeros() + _HIDDEN), Variable(L.zeros())
        for first in loop(start, stop, _KEYS):
            for key in loop(0, _KEYS):
                source, later = key_row(first + key), key_row(first + key + _KEYS)
                for offset, buffer in ((0, keys), (kv_heads * size, values)):
                    for column in range(0, size, 64 // dtype.itemsize):
                        (later + offset + column).prefetch(1)
                    for column in range(0, size, LANES):
                        (buffer + key * size + column).store((source + offset + column).load())
            before = peak.value
            for base in loop(0, _KEYS, _CHAINS):
                for chain, score in enumerate(
                    _products(queries, size, keys + base * size, 1, size, [L.zeros()] * _CHAINS)
                ):
                    back = positions - (first + base + chain)
                    score = L.where((back >= 0) & (back <= reach), score, -float("inf"))
                    (weights + (base + chain) * LANES).store(score)
                    peak.value = L.maximum(score, peak.value)
            fade = L.exp(before - peak.value)
            mass.value *= fade
            for key in loop(0, _KEYS):
                weight = L.exp((weights + key * LANES).load() - peak.value)
                (weights + key * LANES).store(weight)
                mass.value += weight
            for base in loop(0, size, _CHAINS):
                rows = [sums + (base + chain) * LANES for chain in range(_CHAINS)]
                faded = [row.load() * fade for row in rows]
                for row, total in zip(rows, _products(weights, _KEYS, values + base, size, 1, faded), strict=True):
                    row.store(total)

        for channel in loop(0, size):
            (sums + channel * LANES).store((sums + channel * LANES).load() / mass.value)
        for lane in loop(0, live):
            for channel in loop(0, size):
                (staged + channel).store(sums[channel * LANES + lane])
            out = Pointer.at(out_at, dtype) + place(lane, kv_heads * group * size)
            for column in range(0, size, LANES):
                (out + column).store((staged + column).load())


def _products(vectors: Pointer, count: int, scalars: Pointer, step: int, gap: int, initial: list[Value]) -> list[Value]:
    """For each chain c: initial[c] + the sum over i < count of vectors[i] * scalars[i * step + c * gap]."""
    totals = [Variable(value) for value in initial]
    for first in loop(0, count, 4):
        here = scalars + first * step
        for index in range(4):
            x = (vectors + (first + index) * LANES).load()
            for chain, total in enumerate(totals):
                total.value += x * here[index * step + chain * gap]
    return [total.value for total in totals]


@cache
def attention_kernel(isa: str, dtype: torch.dtype, size: int) -> Kernel:
    return Kernel(_attention, isa, dtype=dtype, size=size)
