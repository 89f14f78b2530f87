"""A step's bookkeeping, and its search for the best tokens. In PyTorch each is dozens of small operations."""

from functools import cache

import torch

from dflash_kernels.cpu import language as L
from dflash_kernels.cpu.jit import Kernel, share
from dflash_kernels.cpu.language import I64, LANES, Pointer, Value, Variable, loop, when


def _begin_step(
    part: Value, parts: Value, slots_at: Value, keep_at: Value, anchors_at: Value, starts_at: Value, budget_at: Value,
    stored_at: Value, out_at: Value, batch: Value, scratch: Value, limit: Value, drafts: Value, mask: Value,
    block: Value,
) -> None:  # fmt: skip
    """The output is kept rows, lengths and draft counts, each [batch], then positions and ids, each [batch, block]."""
    slots, keep, anchors, stored, out = L.longs(slots_at, keep_at, anchors_at, stored_at, out_at)
    for request in loop(0, batch):
        slot, kept, length, count = slots[request], *(Variable(x) for x in (L.constant(0), L.constant(0), drafts))
        live = (slot >= 0) & (slot < scratch)
        with when(live):
            before = L.minimum(
                L.longs(L.where(starts_at > 0, starts_at + 8 * request, stored_at + 8 * slot))[0][0], limit
            )
            kept.value = L.minimum(keep[request], limit - before)
            length.value = before + kept.value
            (stored + slot).store(length.value)
        with when(budget_at > 0):
            count.value = L.minimum(L.longs(budget_at)[0][request], drafts)
        for index, result in enumerate((kept, length, count)):
            (out + index * batch + request).store(result.value)
        for column in loop(0, block):
            place = out + 3 * batch + request * block + column
            place.store(length.value + column)
            (place + batch * block).store(L.where(live & (column < 1), anchors[request], mask))


def _place_rows(
    part: Value, parts: Value, row_starts_at: Value, kept_at: Value, lengths_at: Value, owners_at: Value,
    tables_at: Value, out_at: Value, table_stride: Value, width: Value, batch: Value, rows: Value, page_size: Value,
    scratch: Value,
) -> None:  # fmt: skip
    """The output is each feature row's position, then its pool row. Nothing outside the pool is ever named."""
    row_starts, kept, lengths, owners, out = L.longs(row_starts_at, kept_at, lengths_at, owners_at, out_at)
    for row in loop(0, rows):
        (out + row).store(L.constant(0))
        (out + rows + row).store(scratch * page_size)
    for request in loop(0, batch):
        first = row_starts[request]
        for row in loop(L.maximum(first, 0), L.minimum(first + kept[request], rows)):
            position = L.maximum(lengths[request] - kept[request] + row - first, 0)
            column = owners[request] * table_stride + L.minimum(position // page_size, width - 1)
            page = Pointer.at(tables_at, torch.int32)[column].convert("zext", I64)
            (out + row).store(position)
            (out + rows + row).store(L.minimum(page, scratch) * page_size + position % page_size)


def _top(
    part: Value, parts: Value, logits_at: Value, ids_at: Value, scores_at: Value, rows: Value, vocab: Value,
    stride: Value, count: Value, *, dtype: torch.dtype,
) -> None:  # fmt: skip
    """Keeps a sorted list, which few vectors of logits can enter. Of equal logits the first wins; a NaN never does."""
    for row in loop(*share(part, parts, rows)):
        logits = Pointer.at(logits_at, dtype) + row * stride
        ids, scores = L.longs(ids_at)[0] + row * count, Pointer.at(scores_at, torch.float32) + row * count
        for rank in loop(0, count):
            (ids + rank).store(rank)
            (scores + rank).store(L.constant(-float("inf")))
        for first in loop(0, vocab, LANES):
            with when(L.any_lane((logits + L.minimum(first, vocab - LANES)).load() > scores[count - 1])):
                for token in loop(first, L.minimum(first + LANES, vocab)):
                    logit = logits[token]
                    with when(logit > scores[count - 1]):
                        for step in loop(0, count):
                            rank = count - 1 - step
                            above = L.maximum(rank - 1, 0)
                            moves = (rank > 0) & (logit > scores[above])
                            with when(logit > scores[rank]):
                                (ids + rank).store(L.where(moves, ids[above], token))
                                (scores + rank).store(L.where(moves, scores[above], logit))


@cache
def step_kernels(isa: str) -> tuple[Kernel, Kernel]:
    return Kernel(_begin_step, isa), Kernel(_place_rows, isa)


@cache
def top_kernel(isa: str, dtype: torch.dtype) -> Kernel:
    return Kernel(_top, isa, dtype=dtype)
