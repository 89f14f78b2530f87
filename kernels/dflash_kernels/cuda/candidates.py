"""The best tokens of each row of logits, found through the maxima of its tiles, and scored again if need be."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from dflash_kernels.cuda.common import at_least, begin, get, launch, put
from dflash_kernels.cuda.matmul import TILE

MAX_SHORTLIST = 64
_LOWEST = constexpr(-(2**31))


@triton.jit
def _best(values: tensor, real: tensor, COUNT: constexpr, SLOTS: constexpr) -> tensor:
    """The indices [SLOTS] of the `COUNT` largest bfloat16 `values`, and of equal ones the first.

    A value's bits, put in order, and its index make one integer, so each takes one reduction.
    """
    bits = values.to(tl.int16, bitcast=True).to(tl.int32)
    keys = tl.where(real, ((bits ^ ((bits >> 15) & 0x7FFF)) << 16) | (0xFFFF - tl.arange(0, values.shape[0])), _LOWEST)
    found = tl.zeros((SLOTS,), tl.int32)
    for rank in range(COUNT):
        top = tl.max(keys)
        found = tl.where(tl.arange(0, SLOTS) == rank, 0xFFFF - (top & 0xFFFF), found)
        keys = tl.where(keys == top, _LOWEST, keys)
    return found


@triton.jit
def _candidates(
    logits_at: tensor, maxima_at: tensor, hidden_at: tensor, exact_at: tensor, ids_at: tensor, scores_at: tensor,
    BLOCK: constexpr, FIRST: constexpr, DRAFTS: constexpr, VOCAB: constexpr, STRIDE: constexpr, WIDTH: constexpr,
    SHORTLIST: constexpr, COUNT: constexpr, TILE: constexpr, TILES: constexpr, SLOTS: constexpr, STEP: constexpr,
    OVERLAP: constexpr,
) -> None:  # fmt: skip
    USED: constexpr = (VOCAB + TILE - 1) // TILE
    draft, tile, rank = tl.program_id(0), tl.arange(0, TILES), tl.arange(0, SLOTS)
    row = (draft // DRAFTS * BLOCK + FIRST + draft % DRAFTS).to(tl.int64)
    begin(OVERLAP)
    # The best tokens lie in the best tiles.
    tiles = _best(tl.load(maxima_at + row * USED + tile, tile < USED), tile < USED, min(SHORTLIST, USED), SLOTS)
    columns = tiles[:, None] * TILE + tl.arange(0, TILE)[None, :]
    real = (columns < VOCAB) & (rank < min(SHORTLIST, USED))[:, None]
    logits = tl.load(logits_at + row * STRIDE + columns, real)
    found = _best(tl.reshape(logits, (SLOTS * TILE,)), tl.reshape(real, (SLOTS * TILE,)), SHORTLIST, SLOTS)
    ids = (
        tl.sum(tl.where((found // TILE)[:, None] == rank[None, :], tiles[None, :], 0), 1).to(tl.int64) * TILE
        + found % TILE
    )
    if exact_at is None:
        scores, order = get(logits_at + row * STRIDE + ids, rank < SHORTLIST), rank
    else:
        products = tl.zeros((SLOTS, STEP), tl.float32)
        for start in tl.range(0, WIDTH, STEP, num_stages=4):
            channel = start + tl.arange(0, STEP)[None, :]
            hidden = get(hidden_at + row * WIDTH + channel, channel < WIDTH)
            products += hidden * get(exact_at + ids[:, None] * WIDTH + channel, channel < WIDTH)
        scores = tl.sum(products, 1)
        # A NaN must still get a place of its own, or an id would stay unwritten.
        keys = tl.where((rank < SHORTLIST) & (scores == scores), scores, -float("inf"))
        ahead = (keys[None, :] > keys[:, None]) | ((keys[None, :] == keys[:, None]) & (rank[None, :] < rank[:, None]))
        order = tl.sum(ahead.to(tl.int32), 1)
    tl.store(ids_at + draft * COUNT + order, ids, order < COUNT)
    tl.store(scores_at + draft * COUNT + order, scores, order < COUNT)


def candidates(
    logits: Tensor,
    maxima: Tensor,
    slots: range,
    shortlist: int,
    count: int,
    hidden: Tensor | None = None,
    exact: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Ids and scores [batch, slots, count] from bfloat16 `logits` [batch, block, vocab], whose rows are evenly spaced.

    With `hidden` [batch, block, width] and the `exact` weights, the `shortlist` best are scored again.
    """
    batch, block, vocab = logits.shape
    ids = logits.new_empty((batch, len(slots), count), dtype=torch.long)
    scores, width = torch.empty_like(ids, dtype=torch.float32), 1 if exact is None else exact.shape[1]
    launch(
        _candidates,
        (batch * len(slots),),
        *(logits, maxima, hidden, exact, ids, scores, block, slots.start, len(slots), vocab),
        *(logits.flatten(0, 1).stride(0), width, shortlist, count, TILE, at_least(maxima.shape[1], 2)),
        *(at_least(shortlist, 2), min(at_least(width), 512, 8192 // at_least(shortlist, 2))),
        num_warps=8,
    )
    return ids, scores


@triton.jit
def _tile_maxima(
    logits_at: tensor, out_at: tensor, VOCAB: constexpr, STRIDE: constexpr, TILE: constexpr, OVERLAP: constexpr
) -> None:
    USED: constexpr = (VOCAB + TILE - 1) // TILE
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1) * 64 + tl.arange(0, 64)
    columns = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    begin(OVERLAP)
    logits = tl.where(columns < VOCAB, get(logits_at + row * STRIDE + columns, columns < VOCAB), -float("inf"))
    put(out_at + row * USED + tile, tl.max(logits, 1), tile < USED)


def new_maxima(rows: Tensor, vocab: int) -> Tensor:
    return rows.new_empty((len(rows), triton.cdiv(vocab, TILE)), dtype=torch.bfloat16)


def tile_maxima(logits: Tensor, out: Tensor) -> None:
    """[rows, vocab] to [rows, tiles]."""
    rows, vocab = logits.shape
    launch(_tile_maxima, (rows, triton.cdiv(out.shape[1], 64)), logits, out, vocab, logits.stride(0), TILE)
