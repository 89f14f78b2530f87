"""Causal attention that reads pages in place. A row's result does not depend on which rows go with it."""

from functools import cache

import torch

from dflash_kernels.cpu import language as L
from dflash_kernels.cpu.jit import Kernel
from dflash_kernels.cpu.language import I64, LANES, Pointer, Value, Variable, loop, when

_KEYS = 64
_ROWS = 48
"""Query rows of one K/V head that share each widened tile of keys."""
_HIDDEN = -1e30


def _scores(q: list[Value], keys: Pointer) -> Value:
    """The products of a query with 16 keys, one to a lane."""

    def product(key: int) -> Value:
        terms = [part * (keys + (key * len(q) + index) * LANES).load() for index, part in enumerate(q)]
        return sum(terms[1:], terms[0])

    def folded(first: int, count: int) -> Value:
        """Partial sums of `count` keys: each fold halves the lanes that a key holds."""
        if count == 1:
            return product(first)
        left, right = folded(first, count // 2), folded(first + count // 2, count // 2)
        return left.shuffle(range(0, 2 * LANES, 2), right) + left.shuffle(range(1, 2 * LANES, 2), right)

    return folded(0, LANES)


def _absorb(state: Pointer, keys: Pointer, values: Pointer, count: Value, back: Value, reach: Value, size: int) -> None:
    """One row and one tile of the online softmax. `state` holds q, the sums, the peak and each lane's mass."""
    columns, weights = range(0, size, LANES), L.scratch(torch.float32, _KEYS)
    sums, peak_at, mass_at = state + size, state + 2 * size, state + 2 * size + LANES
    q, highest = [(state + column).load() for column in columns], Variable(peak_at.load())
    for first in loop(0, count, LANES):
        distance = back - first - L.lane_numbers()
        scores = L.where((distance >= 0) & (distance <= reach), _scores(q, keys + first * size), -float("inf"))
        (weights + first).store(scores)
        highest.value = L.maximum(scores, highest.value)
    peak = L.across(highest.value, L.maximum)
    fade = L.exp(peak_at.load() - peak)
    mass = Variable(mass_at.load() * fade)
    for first in loop(0, count, LANES):
        weight = L.exp((weights + first).load() - peak)
        (weights + first).store(weight)
        mass.value += weight
    peak_at.store(peak)
    mass_at.store(mass.value)
    # Even and odd keys have their own sums, to hide the latency of a multiply-add.
    totals = [[Variable((sums + column).load() * fade), Variable(L.zeros())] for column in columns]
    for key in loop(0, count, 2):
        for column, pair in zip(columns, totals, strict=True):
            for odd, total in enumerate(pair):
                total.value += (values + (key + odd) * size + column).load() * weights[key + odd]
    for column, (even, odd) in zip(columns, totals, strict=True):
        (sums + column).store(even.value + odd.value)


def _attention(
    part: Value, parts: Value, q_at: Value, q_stride: Value, pool_at: Value, out_at: Value,
    tables_at: Value, table_stride: Value, owners_at: Value, lengths_at: Value, depths_at: Value, paths_at: Value,
    batch: Value, block: Value,
    kv_heads: Value, group: Value, page_bits: Value, reach: Value, scale: Value, *, dtype: torch.dtype, size: int,
) -> None:  # fmt: skip
    """The block's own K/V must follow the context in the pages. A share is some rows of a request's K/V head."""
    columns, state_size, row_size = range(0, size, LANES), 2 * size + 2 * LANES, 2 * kv_heads * size
    keys, values = L.scratch(torch.float32, _KEYS * size), L.scratch(torch.float32, _KEYS * size)
    states, tiles = L.scratch(torch.float32, _ROWS * state_size), parts // (batch * kv_heads)
    head, tile, request = part // tiles % kv_heads, part % tiles, part // (tiles * kv_heads)
    length = Pointer.at(lengths_at, torch.int64)[request]
    table = Pointer.at(tables_at, torch.int32) + Pointer.at(owners_at, torch.int64)[request] * table_stride
    first_row, last_row = tile * block * group // tiles, (tile + 1) * block * group // tiles
    least = L.where(paths_at > 0, L.constant(0), first_row // group)
    start, stop = L.maximum(length + least - reach, 0), length + (last_row - 1) // group + 1

    def place(row: Value, stride: Value) -> Value:
        return (request * block + row // group) * stride + (head * group + row % group) * size

    def key_row(position: Value) -> Pointer:
        position = L.minimum(L.maximum(position, start), stop - 1)
        page = table[position >> page_bits].convert("sext", I64)
        row = (page << page_bits) + (position & ((L.constant(1) << page_bits) - 1))
        return Pointer.at(pool_at, dtype) + row * row_size + head * size

    def widen(position: Value, key: Value) -> None:
        source = key_row(position)
        for offset, buffer in ((0, keys), (kv_heads * size, values)):
            for column in columns:
                (buffer + key * size + column).store((source + offset + column).load())

    def line_up(slot: Value, first: Value) -> None:
        """Puts a node's path where a chain's would be, so that its result is the same to the bit."""
        path, key = Pointer.at(paths_at, torch.int64)[request * block + slot], Variable(length - first)
        for other in loop(0, slot + 1):
            with when(((path >> other) & 1) > 0):
                with when((key.value >= 0) & (key.value < _KEYS)):
                    widen(length + other, key.value)
                key.value += 1

    def prefetch(begin: Value, end: Value) -> None:
        for position in loop(begin, L.minimum(end, stop)):
            source = key_row(position)
            for column in range(0, size, 64 // dtype.itemsize):
                (source + column).prefetch()
                (source + kv_heads * size + column).prefetch()

    prefetch(start, start + _KEYS)
    for row in loop(first_row, last_row):
        state = states + (row - first_row) * state_size
        for column in columns:
            (state + column).store((Pointer.at(q_at, dtype) + place(row, q_stride) + column).load() * scale)
            (state + size + column).store(L.zeros())
        (state + 2 * size).store(L.zeros() + _HIDDEN)
        (state + 2 * size + LANES).store(L.zeros())
    for first in loop(start // _KEYS * _KEYS, stop, _KEYS):
        count = L.minimum((stop - first + LANES - 1) // LANES * LANES, _KEYS)
        for key in loop(0, count):
            widen(first + key, key)
        turn = L.constant(_KEYS) // (last_row - first_row) + 1
        for row in loop(first_row, last_row):
            ahead = first + _KEYS + (row - first_row) * turn
            prefetch(ahead, ahead + turn)
            depth = Variable(row // group)
            with when(paths_at > 0):
                depth.value = Pointer.at(depths_at, torch.int64)[request * block + row // group]
                with when((first + _KEYS > length) & ((row % group < 1) | (row <= first_row))):
                    line_up(row // group, first)
            state = states + (row - first_row) * state_size
            _absorb(state, keys, values, count, length + depth.value - first, reach, size)
    for row in loop(first_row, last_row):
        state, out = (
            states + (row - first_row) * state_size,
            Pointer.at(out_at, dtype) + place(row, row_size * group // 2),
        )
        mass = L.total((state + 2 * size + LANES).load())
        for column in columns:
            (out + column).store((state + size + column).load() / mass)


def shares(batch: int, kv_heads: int, rows: int, threads: int) -> int:
    """For `rows` queries to a K/V head. A few heads are cut further, so that they divide among the threads."""
    tiles = -(-rows // _ROWS)
    if batch * kv_heads * tiles < 4 * threads and batch * kv_heads * tiles % threads:
        tiles = max(min(threads, rows // 8), tiles)
    return batch * kv_heads * tiles


@cache
def attention_kernel(isa: str, dtype: torch.dtype, size: int) -> Kernel:
    return Kernel(_attention, isa, dtype=dtype, size=size)
