"""The start of a step: each request's new length, and its block's positions and embeddings."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from dflash_kernels.cuda.common import at_least, begin, launch


@triton.jit(
    do_not_specialize=["scratch", "limit", "drafts", "mask"],
    do_not_specialize_on_alignment=["slots_at", "keep_at", "anchors_at", "starts_at", "budget_at"],
)
def _begin_step(
    slots_at: tensor, keep_at: tensor, anchors_at: tensor, starts_at: tensor, budget_at: tensor, stored_at: tensor,
    table_at: tensor, kept_at: tensor, lengths_at: tensor, drafts_at: tensor, positions_at: tensor, out_at: tensor,
    scratch: tensor, limit: tensor, drafts: tensor, mask: tensor, BLOCK: constexpr, WIDTH: constexpr,
    STRIDE: constexpr, SLOTS: constexpr, TILE: constexpr, OVERLAP: constexpr,
) -> None:  # fmt: skip
    """Without an embedding table, it writes the ids."""
    request, column = tl.program_id(0), tl.program_id(1)
    begin(OVERLAP)
    slot = tl.load(slots_at + request)
    live = slot < scratch
    token = tl.where(live & (column == 0), tl.load(anchors_at + request), mask).to(tl.int64)
    if table_at is None:
        tl.store(out_at + request * BLOCK + column, token)
    else:
        channel = tl.arange(0, TILE)
        embedding = tl.load(table_at + token * STRIDE + channel, channel < WIDTH)
        tl.store(out_at + (request * BLOCK + column) * WIDTH + channel, embedding, channel < WIDTH)
    if column == 0:
        before = tl.load(stored_at + slot) if starts_at is None else tl.minimum(tl.load(starts_at + request), limit)
        before = tl.where(live, before, 0)
        kept = tl.where(live, tl.minimum(tl.load(keep_at + request), limit - before), 0)
        # Every warp must have read the old length before one writes the new.
        tl.debug_barrier()
        tl.store(stored_at + slot, before + kept)
        tl.store(kept_at + request, kept)
        tl.store(lengths_at + request, before + kept)
        tl.store(drafts_at + request, drafts if budget_at is None else tl.minimum(tl.load(budget_at + request), drafts))
        each = tl.arange(0, SLOTS)
        tl.store(positions_at + request * BLOCK + each, before + kept + each, each < BLOCK)


def begin_step(
    requests: tuple[Tensor | None, ...], stored: Tensor, table: Tensor | None, sizes: tuple[int, int, int, int]
) -> tuple[Tensor, ...]:
    """Kept rows, lengths, draft counts, positions, and embeddings or ids.

    `requests` is slots, keep, anchors, starts and budget; `sizes` is the length limit, drafts, mask id and block.
    """
    given = [None if x is None else x.contiguous() for x in requests]
    batch, block = len(given[0]), sizes[3]
    counts = [stored.new_empty(shape) for shape in (batch, batch, batch, (batch, block))]
    width, stride = (1, 1) if table is None else (table.shape[1], table.stride(0))
    out = torch.empty_like(counts[3]) if table is None else table.new_empty((batch, block, width))
    launch(
        _begin_step,
        (batch, block),
        *(
            *given,
            stored,
            table,
            *counts,
            out,
            len(stored) - 1,
            *sizes,
            width,
            stride,
            at_least(block),
            at_least(width),
        ),
    )
    return *counts, out
