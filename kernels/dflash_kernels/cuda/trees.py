"""Lookup, calibrated chances and best-first trees. `dflash_engine.ops.trees` defines them."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from dflash_kernels.cuda.common import at_least, begin, get, launch, put
from dflash_kernels.cuda.walk import gumbel
from dflash_kernels.formats import LONGEST_MATCH, LOOKUP_REACH

_NEVER = constexpr(-float("inf"))
_UNALIGNED = ["slots_at", "starts_at", "temperature_at", "seeds_at"]


@triton.jit
def _text(history_at: tensor, positions: tensor, last: tensor) -> tensor:
    return tl.load(history_at + positions, (positions >= 0) & (positions <= last), -1).to(tl.int64)


@triton.jit(do_not_specialize=["slots", "width", "stride"], do_not_specialize_on_alignment=_UNALIGNED)
def _look_up(
    history_at: tensor, slots_at: tensor, lengths_at: tensor, looked_at: tensor, match_at: tensor,
    slots: tensor, width: tensor, stride: tensor,
    DEPTHS: constexpr, LEVELS: constexpr, LONGEST: constexpr, REACH: constexpr, OVERLAP: constexpr,
) -> None:  # fmt: skip
    request, lane = tl.program_id(0), tl.arange(0, 2048)
    begin(OVERLAP)
    slot, length = tl.load(slots_at + request).to(tl.int64), tl.load(lengths_at + request).to(tl.int32)
    history_at += slot * stride
    last, best = tl.where(slot < slots, tl.minimum(length, width - 1), -1), 0
    for first in range(1, tl.minimum(length, REACH) + 1, 2048):
        alive, size = first + lane <= REACH, tl.zeros((2048,), tl.int32)
        for back in range(LONGEST):
            found = _text(history_at, tl.where(alive, length - back - first - lane, -1), last)
            alive &= (found == _text(history_at, length - back, last)) & (found >= 0)
            size += alive.to(tl.int32)
        # The longest, and of those the nearest.
        best = tl.maximum(best, tl.max(size * (2 * REACH) + (2 * REACH - first - lane)))
    size, distance, depth = best // (2 * REACH), 2 * REACH - best % (2 * REACH), tl.arange(0, LEVELS)
    tokens = _text(history_at, length + 1 - distance + depth % distance, tl.where(size > 0, last, -1))
    tl.store(looked_at + request * DEPTHS + depth, tokens, depth < DEPTHS)
    tl.store(match_at + request, size)


def look_up(history: Tensor, slots: Tensor, lengths: Tensor, depths: int) -> tuple[Tensor, Tensor]:
    looked, match = lengths.new_empty((len(slots), depths)), torch.empty_like(lengths)
    launch(
        _look_up,
        (len(slots),),
        *(history, slots.contiguous(), lengths, looked, match, *history.shape, history.stride(0)),
        *(depths, at_least(depths, 2), LONGEST_MATCH, LOOKUP_REACH),
        num_warps=8,
    )
    return looked, match


@triton.jit
def _scores(at: tensor, mask: tensor) -> tensor:
    x = get(at, mask)
    return tl.where(x == x, tl.minimum(tl.maximum(x, -1e4), 1e4), -1e4)


@triton.jit
def _log_softmax(x: tensor, real: tensor) -> tensor:
    x = tl.where(real, x, _NEVER)
    x -= tl.max(x)
    return x - tl.log(tl.sum(tl.exp(x)))


@triton.jit
def _column_of(ids: tensor, token: tensor, COUNT: constexpr) -> tensor:
    """`COUNT` if it is not there."""
    return tl.min(tl.where((ids == token) & (ids >= 0), tl.arange(0, ids.shape[0]), COUNT))


@triton.jit(do_not_specialize_on_alignment=_UNALIGNED)
def _forecast(
    ids_at: tensor, pairs_at: tensor, looked_at: tensor, match_at: tensor, temperature_at: tensor, seeds_at: tensor,
    positions_at: tensor, slots_at: tensor, weights_at: tensor, kept_at: tensor, slopes_at: tensor, made_at: tensor,
    tokens_at: tensor, chances_at: tensor,
    DRAFTS: constexpr, DEPTHS: constexpr, ROWS: constexpr, GIVEN: constexpr, COUNT: constexpr, SIGNS: constexpr,
    COLUMNS: constexpr, OVERLAP: constexpr,
) -> None:  # fmt: skip
    """A program takes one row at one depth."""
    request, depth, row, column = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.arange(0, COLUMNS)
    real, level, draft_at = column < COUNT, request * DEPTHS + depth, request * DRAFTS + depth
    # Triton's interpreter cannot join a scalar's truth to a vector's.
    zero = tl.zeros_like(column)
    inside, on_path = zero + depth < DRAFTS, zero + row == ROWS - 1
    follows = inside & (zero + depth > 0)
    begin(OVERLAP)
    slot, looked = tl.load(slots_at + request).to(tl.int64), tl.load(looked_at + level)
    ids = tl.load(ids_at + draft_at * COUNT + column, real & inside, -1)
    tokens, twin = tl.where(column == COUNT, looked, ids), _column_of(ids, looked, COUNT)
    earlier = tl.load(ids_at + (draft_at - 1) * COUNT + column, real & follows, -1)
    parent = tl.minimum(_column_of(earlier, tl.load(looked_at + level - 1, depth > 0, -1), COUNT), COUNT - 1)
    parent = tl.where(row == ROWS - 1, tl.where(depth > 0, parent, 0), row)

    own = _scores(pairs_at + (draft_at * GIVEN + tl.minimum(parent, GIVEN - 1)) * COUNT + column, real & inside)
    own = tl.where(inside & real, tl.maximum(_log_softmax(own, real), -16.0), 0.0)
    behind = _scores(pairs_at + (draft_at - 1) * GIVEN * COUNT + column, real & follows)
    surprise = (
        tl.maximum(tl.sum(tl.where(column == parent, behind, 0.0)) - tl.max(tl.where(real, behind, _NEVER)), -8.0) / 4
    )
    draft = tl.where(column == COUNT, tl.sum(tl.where(column == tl.minimum(twin, COUNT - 1), own, 0.0)), own) / 2
    within = inside.to(tl.float32)
    deep = tl.log(1.0 + depth) * within
    reach = tl.log(tl.minimum(tl.maximum(tl.load(match_at + request) + depth, 1), 32).to(tl.float32))
    heat, noise = tl.zeros((), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    if temperature_at is not None:
        heat = tl.minimum(tl.load(temperature_at + request).to(tl.float32), 2.0)
        noise = gumbel(tl.load(seeds_at + request).to(tl.int64), tl.load(positions_at + level), tokens) * heat

    lookup, other = (column == COUNT).to(tl.float32), (column == COUNT + 1).to(tl.float32)
    values = (
        draft, draft * deep, draft * surprise, noise * (1 - other),
        lookup * within, lookup * reach * within, lookup * within * (zero + twin == COUNT).to(tl.float32),
        lookup * (1 - within), lookup * reach * (1 - within),
        other * within, other * deep, other * tl.min(own) / 4, other * surprise, other * heat,
        (follows & (tokens == tl.sum(tl.where(column == parent, earlier, 0)))).to(tl.float32) * (1 - other),
    )  # fmt: skip
    kind, scores = (heat > 0).to(tl.int64), tl.zeros((COLUMNS,), tl.float32)
    for sign in tl.static_range(SIGNS):
        scores += values[sign] * tl.load(weights_at + kind * SIGNS + sign)
    present = (real & inside & ~(on_path & (column == twin))) | ((column == COUNT) & on_path & (tokens >= 0))
    chances = _log_softmax(scores, present | (column == COUNT + 1))
    slopes_at += (((slot * DEPTHS + depth) * ROWS + row) * (COUNT + 2) + column) * SIGNS
    for sign in tl.static_range(SIGNS):
        put(slopes_at + sign, values[sign] - tl.sum(values[sign] * tl.exp(chances)), column < COUNT + 2)
    tl.store(chances_at + (level * ROWS + row) * (COUNT + 1) + column, chances, column <= COUNT)
    if row == 0:
        tl.store(tokens_at + level * (COUNT + 1) + column, tokens, column <= COUNT)
        tl.store(kept_at + (slot * DEPTHS + depth) * (COUNT + 1) + column, tokens, column <= COUNT)
        tl.store(made_at + 3 * slot + 2, kind)


def forecast(
    ids: Tensor,
    pairs: Tensor,
    found: tuple[Tensor, Tensor],
    sampling: tuple[Tensor, Tensor, Tensor] | None,
    slots: Tensor,
    state: tuple[Tensor, Tensor, Tensor, Tensor],
) -> tuple[Tensor, Tensor]:
    (batch, drafts, count), (_, depths, rows, _, signs) = ids.shape, state[2].shape
    tokens = ids.new_empty((batch, depths, count + 1))
    chances = ids.new_empty((batch, depths, rows, count + 1), dtype=torch.float32)
    given = ids, pairs, *found, *(sampling or (None, None, None)), slots
    launch(
        _forecast,
        (batch, depths, rows),
        *(None if x is None else x.contiguous() for x in given),
        *(*state, tokens, chances, drafts, depths, rows, pairs.shape[2], count, signs, at_least(count + 2)),
        num_warps=1,
    )
    return tokens, chances


@triton.jit(do_not_specialize=["slots", "width", "stride"], do_not_specialize_on_alignment=_UNALIGNED)
def _learn(
    history_at: tensor, slots_at: tensor, lengths_at: tensor, starts_at: tensor, weights_at: tensor, tokens_at: tensor,
    slopes_at: tensor, made_at: tensor, ranks_at: tensor, slots: tensor, width: tensor, stride: tensor, rate: tensor,
    DEPTHS: constexpr, ROWS: constexpr, COUNT: constexpr, SIGNS: constexpr, LEVELS: constexpr, COLUMNS: constexpr,
    OVERLAP: constexpr,
) -> None:  # fmt: skip
    request, depth, each, sign = (
        tl.program_id(0),
        tl.arange(0, LEVELS),
        tl.arange(0, COLUMNS)[None, :],
        tl.arange(0, 16),
    )
    begin(OVERLAP)
    slot, start = tl.load(slots_at + request).to(tl.int64), tl.load(starts_at + request)
    last = tl.where(slot < slots, tl.minimum(tl.load(lengths_at + request), width - 1), -1)
    truth = _text(history_at + slot * stride, tl.where(depth < DEPTHS, start + 1 + depth, -1), last)
    anchor = _text(history_at + slot * stride, start, last)
    sound = (tl.load(made_at + 3 * slot) == start) & (tl.load(made_at + 3 * slot + 1) == anchor)
    known, level = tl.where(sound, truth, -1) >= 0, slot * DEPTHS + depth
    tokens = tl.load(tokens_at + level[:, None] * (COUNT + 1) + each, known[:, None] & (each < COUNT), -2)
    rank = tl.min(tl.where(tokens == truth[:, None], each, COUNT), 1)
    left = tl.min(tl.where(tl.load(tokens_at + level * (COUNT + 1) + COUNT, known, -2) == truth, LEVELS, depth))
    column = tl.where(depth < left, COUNT, tl.where(rank < COUNT, rank, COUNT + 1))
    before = tl.where(depth == 0, COUNT, tl.sum(tl.where(depth[None, :] == depth[:, None] - 1, column[None, :], 0), 1))
    row = tl.where(before == COUNT, ROWS - 1, tl.minimum(before, ROWS - 2))
    counted = known & (depth <= tl.min(tl.where(column > COUNT, depth, LEVELS)))
    at = slopes_at + (((level * ROWS + row) * (COUNT + 2) + column) * SIGNS)[:, None] + sign[None, :]
    step = rate * tl.sum(get(at, counted[:, None] & (sign < SIGNS)[None, :]), 0)
    tl.atomic_add(weights_at + tl.load(made_at + 3 * slot + 2) * SIGNS + sign, step, sign < SIGNS, sem="relaxed")
    tl.store(ranks_at + request * DEPTHS + depth, tl.where(known, rank, -1), depth < DEPTHS)


def learn(text: tuple[Tensor, Tensor, Tensor], starts: Tensor, state: tuple[Tensor, ...], rate: float) -> Tensor:
    (history, slots, lengths), (_, depths, rows, columns, signs) = text, state[2].shape
    ranks = lengths.new_empty((len(slots), depths))
    launch(
        _learn,
        (len(slots),),
        *(history, slots.contiguous(), lengths, starts, *state, ranks, *history.shape, history.stride(0), rate),
        *(depths, rows, columns - 2, signs, at_least(depths, 2), at_least(columns - 2, 2)),
    )
    return ranks


@triton.jit
def _grow(
    tokens_at: tensor, chances_at: tensor, out_at: tensor, parents_at: tensor, survival_at: tensor,
    DEPTHS: constexpr, ROWS: constexpr, COLUMNS: constexpr, NODES: constexpr, CHAIN: constexpr,
    TALL: constexpr, WIDE: constexpr, OVERLAP: constexpr,
) -> None:  # fmt: skip
    request, nodes, each = tl.program_id(0), tl.arange(0, TALL), tl.arange(0, WIDE)
    chances_at += request * DEPTHS * ROWS * COLUMNS + each
    places, levels = nodes[:, None] * WIDE + each[None, :], tl.zeros((TALL,), tl.int32)
    begin(OVERLAP)
    children = tl.load(chances_at + (ROWS - 1) * COLUMNS, each < COLUMNS, _NEVER)
    frontier = tl.where(nodes[:, None] == 0, children[None, :], _NEVER)
    for node in range(NODES):
        total = tl.max(frontier)
        best = tl.where(total > _NEVER, tl.min(tl.where(frontier == total, places, TALL * WIDE)), node * WIDE)
        parent, column = best // WIDE, best % WIDE
        level = tl.minimum(tl.sum(tl.where(nodes == parent, levels, 0)), DEPTHS - 1)
        row = tl.where(column == COLUMNS - 1, ROWS - 1, tl.minimum(column, ROWS - 2))
        children = tl.load(
            chances_at + ((level + 1) * ROWS + row) * COLUMNS, each < tl.where(level + 1 < DEPTHS, COLUMNS, 0), _NEVER
        )
        frontier = tl.where(places >= 0 if CHAIN else places == best, _NEVER, frontier)
        frontier = tl.where(nodes[:, None] == node + 1, total + children[None, :], frontier)
        levels = tl.where(nodes == node + 1, level + 1, levels)
        token = tl.load(tokens_at + (request * DEPTHS + level) * COLUMNS + column)
        tl.store(out_at + request * NODES + node, tl.maximum(token, 0))
        tl.store(parents_at + request * NODES + node, parent)
        tl.store(survival_at + request * NODES + node, tl.exp(total))


def grow(tokens: Tensor, chances: Tensor, nodes: int, chain: bool) -> tuple[Tensor, Tensor, Tensor]:
    batch, depths, rows, columns = chances.shape
    out = tokens.new_empty((batch, nodes)), tokens.new_empty((batch, nodes)), chances.new_empty((batch, nodes))
    launch(
        _grow,
        (batch,),
        tokens,
        chances,
        *out,
        depths,
        rows,
        columns,
        nodes,
        chain,
        at_least(nodes, 2),
        at_least(columns),
    )
    return out
