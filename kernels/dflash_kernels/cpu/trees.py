"""Lookup, calibrated chances and best-first trees. `dflash_engine.ops.trees` defines them, in many small operations."""

from collections.abc import Callable
from functools import cache

import torch

from dflash_kernels.cpu import language as L
from dflash_kernels.cpu.jit import Kernel
from dflash_kernels.cpu.language import F16, F32, I16, I64, LANES, Pointer, Value, Variable, loop, when
from dflash_kernels.formats import LONGEST_MATCH, LOOKUP_REACH

_NEVER = -float("inf")
MOST_CANDIDATES = 256
_COLUMNS = MOST_CANDIDATES + 2 * LANES


def _text(
    history_at: Value, slots: Value, width: Value, stride: Value, slot: Value, length: Value
) -> Callable[[Value], Value]:
    """A request's token at a position, or -1."""
    history = Pointer.at(history_at, torch.int32) + L.minimum(slot, slots - 1) * stride
    last = L.where(slot < slots, L.minimum(length, width - 1), -1)

    def at(position: Value) -> Value:
        real = (position >= 0) & (position <= last)
        return L.where(real, history[L.where(real, position, 0)].convert("sext", I64), -1)

    return at


def _same(a: Value, b: Value | int) -> Value:
    return (a >= b) & (a <= b)


def _column_of(ids: Pointer, count: Value, token: Value) -> Value:
    """`count` if it is not there."""
    found = Variable(count)
    for column in loop(0, count):
        found.value = L.where(_same(ids[column], token) & (token >= 0), L.minimum(found.value, column), found.value)
    return found.value


def _look_up(
    part: Value, parts: Value, history_at: Value, slots_at: Value, lengths_at: Value, looked_at: Value, match_at: Value,
    slots: Value, width: Value, stride: Value, batch: Value, depths: Value,
) -> None:  # fmt: skip
    owners, lengths, looked, match = L.longs(slots_at, lengths_at, looked_at, match_at)
    for request in loop(0, batch):
        length, best, nearest = lengths[request], Variable(L.constant(0)), Variable(L.constant(1))
        text = _text(history_at, slots, width, stride, owners[request], length)
        anchor = text(length)
        for distance in loop(1, L.minimum(length, LOOKUP_REACH) + 1):
            with when(_same(text(length - distance), anchor)):
                size = Variable(L.constant(0))
                for back in loop(0, LONGEST_MATCH):
                    found = text(length - distance - back)
                    matches = _same(size.value, back) & _same(found, text(length - back)) & (found >= 0)
                    size.value = L.where(matches, back + 1, size.value)
                with when(size.value > best.value):
                    best.value, nearest.value = size.value, distance
        (match + request).store(best.value)
        for depth in loop(0, depths):
            token = text(length + 1 - nearest.value + depth % nearest.value)
            (looked + request * depths + depth).store(L.where(best.value > 0, token, -1))


def _log_softmax(x: Pointer, count: Value) -> None:
    """In place, on a buffer with a vector to spare."""
    (x + count).store(L.zeros() + _NEVER)
    peak, mass = Variable(L.zeros() + _NEVER), Variable(L.zeros())
    for first in loop(0, count, LANES):
        peak.value = L.maximum((x + first).load(), peak.value)
    highest = L.across(peak.value, L.maximum)
    for first in loop(0, count, LANES):
        mass.value += L.exp((x + first).load() - highest)
    total = L.log(L.lane(L.total(mass.value), 0))
    for first in loop(0, count, LANES):
        (x + first).store((x + first).load() - highest - total)


def _forecast(
    part: Value, parts: Value, ids_at: Value, pairs_at: Value, looked_at: Value, match_at: Value, heat_at: Value,
    noise_at: Value, slots_at: Value, weights_at: Value, kept_at: Value, slopes_at: Value, made_at: Value,
    tokens_at: Value, chances_at: Value, batch: Value, drafts: Value, given: Value, count: Value, depths: Value,
    rows: Value, *, signs: int,
) -> None:  # fmt: skip
    """`tokens` are given. A column's signs are the lanes of one vector. Null `heat` and `noise` are greedy."""
    ids, looked, match, owners, kept, made, tokens = L.longs(
        ids_at, looked_at, match_at, slots_at, kept_at, made_at, tokens_at
    )
    pairs, heats, noise, all_weights, chances = (
        Pointer.at(at, torch.float32) for at in (pairs_at, heat_at, noise_at, weights_at, chances_at)
    )
    own, scores, table = (L.scratch(torch.float32, size) for size in (_COLUMNS, _COLUMNS, _COLUMNS * LANES))
    zero = L.constant(0.0)

    def real(x: Value) -> Value:
        return x.convert("sitofp", F32)

    def flag(condition: Value) -> Value:
        return L.where(condition, L.constant(1.0), 0.0)

    def score(at: Value) -> Value:
        return L.minimum(L.maximum(pairs[at], -1e4), 1e4)

    for request in loop(0, batch):
        slot, heat = owners[request], Variable(zero)
        with when(heat_at > 0):
            heat.value = L.minimum(heats[request], 2.0)
        kind = L.where(heat.value > 0.0, L.constant(1), 0)
        (made + 3 * slot + 2).store(kind)
        weights = (all_weights + kind * signs).load(signs)
        for depth in loop(0, depths):
            level, inside, follows = request * depths + depth, depth < drafts, (depth < drafts) & (depth > 0)
            here, at = tokens + level * (count + 1), request * drafts + L.minimum(depth, drafts - 1)
            before = L.where(follows, at - 1, at)
            twin = _column_of(here, count, looked[level])
            on_lookup = _column_of(ids + before * count, count, looked[L.maximum(level - 1, 0)])
            within, peak = flag(inside), Variable(L.constant(_NEVER))
            deep = L.log(real(depth + 1)) * within
            reach = L.log(real(L.minimum(L.maximum(match[request] + depth, 1), 32)))
            for column in loop(0, count + 1):
                (kept + (slot * depths + depth) * (count + 1) + column).store(here[column])
                peak.value = L.maximum(score(before * given * count + L.minimum(column, count - 1)), peak.value)
            for row in loop(0, rows):
                on_path = _same(row, rows - 1)
                parent = L.where(on_path, L.where(follows, L.minimum(on_lookup, count - 1), 0), row)
                for column in loop(0, count):
                    (own + column).store(score((at * given + L.minimum(parent, given - 1)) * count + column))
                _log_softmax(own, count)
                surprise = L.maximum(score(before * given * count + parent) - peak.value, -8.0) * flag(follows) / 4
                repeated, tail = L.where(follows, ids[before * count + parent], -2), Variable(zero)

                def put(column: Value, present: Value, values: dict[int, Value], weights: Value = weights) -> None:
                    (table + column * LANES).store(L.zeros())
                    for sign, value in values.items():
                        (table + column * LANES + sign).store(value)
                    total = sum((value * L.lane(weights, sign) for sign, value in values.items()), zero)
                    (scores + column).store(L.where(present, total, _NEVER))

                for column in loop(0, count + 1):
                    is_lookup, drawn = _same(column, count), Variable(zero)
                    draft = L.maximum(own[L.where(is_lookup, L.minimum(twin, count - 1), column)], -16.0) * within / 2
                    tail.value, lookup = L.minimum(tail.value, draft / 2), flag(is_lookup)
                    with when(noise_at > 0):
                        drawn.value = noise[level * (count + 1) + column] * heat.value
                    values = (
                        draft, draft * deep, draft * surprise, drawn.value,
                        lookup * within, lookup * reach * within, lookup * within * flag(twin >= count),
                        lookup * (1 - within), lookup * reach * (1 - within),
                    )  # fmt: skip
                    drafted = inside & ((row < rows - 1) | (column < twin) | (column > twin))
                    present = L.where(is_lookup, on_path & (here[column] >= 0), drafted)
                    put(column, present, dict(enumerate(values)) | {14: flag(_same(here[column], repeated))})
                put(count + 1, depth >= 0, dict(enumerate((within, deep, tail.value, surprise, heat.value), 9)))
                _log_softmax(scores, count + 2)
                mean = Variable(L.zeros())
                for first in loop(0, count + 2, LANES):
                    (own + first).store(L.exp((scores + first).load()))
                for column in loop(0, count + 2):
                    mean.value += (table + column * LANES).load() * own[column]
                slopes = (
                    Pointer.at(slopes_at, torch.int16) + ((slot * depths + depth) * rows + row) * (count + 2) * signs
                )
                for column in loop(0, count + 2):
                    slope = ((table + column * LANES).load() - mean.value).convert("fptrunc", F16)
                    (slopes + column * signs).store(slope.convert("bitcast", I16).shuffle(range(signs)))
                for column in loop(0, count + 1):
                    (chances + (level * rows + row) * (count + 1) + column).store(scores[column])


def _learn(
    part: Value, parts: Value, history_at: Value, slots_at: Value, lengths_at: Value, starts_at: Value,
    weights_at: Value, tokens_at: Value, slopes_at: Value, made_at: Value, ranks_at: Value,
    slots: Value, width: Value, stride: Value, batch: Value, depths: Value, rows: Value, count: Value, scale: Value,
    *, signs: int,
) -> None:  # fmt: skip
    """`scale` is the rate."""
    owners, lengths, starts, tokens, made, ranks = L.longs(
        slots_at, lengths_at, starts_at, tokens_at, made_at, ranks_at
    )
    for request in loop(0, batch):
        slot, start = owners[request], starts[request]
        text = _text(history_at, slots, width, stride, slot, lengths[request])
        sound = _same(made[3 * slot], start) & _same(made[3 * slot + 1], text(start))
        weights, before = Pointer.at(weights_at, torch.float32) + made[3 * slot + 2] * signs, Variable(count)
        for depth in loop(0, depths):
            level, truth = slot * depths + depth, L.where(sound, text(start + 1 + depth), -1)
            rank = _column_of(tokens + level * (count + 1), count, truth)
            (ranks + request * depths + depth).store(L.where(truth >= 0, rank, -1))
            with when((truth >= 0) & (before.value <= count)):
                on_path = _same(before.value, count)
                followed = on_path & _same(tokens[level * (count + 1) + count], truth)
                row = L.where(on_path, rows - 1, L.minimum(before.value, rows - 2))
                before.value = L.where(followed, count, L.where(rank < count, rank, count + 1))
                slopes = (
                    Pointer.at(slopes_at, torch.int16) + ((level * rows + row) * (count + 2) + before.value) * signs
                )
                step = slopes.load(signs).convert("bitcast", F16).convert("fpext", F32)
                weights.store(weights.load(signs) + step * scale)


def _grow(
    part: Value, parts: Value, tokens_at: Value, chances_at: Value, frontier_at: Value, out_at: Value, totals_at: Value,
    batch: Value, depths: Value, rows: Value, columns: Value, nodes: Value, chain: Value,
) -> None:  # fmt: skip
    """The output is tokens and then parents, each [batch, nodes]; `totals` are the logarithms of survival."""
    out, levels = Pointer.at(out_at, torch.int64), L.scratch(torch.int64, 258)
    frontier, totals = (Pointer.at(at, torch.float32) for at in (frontier_at, totals_at))

    def offer(request: Value, node: Value, level: Value, row: Value, total: Value) -> None:
        chances = (
            Pointer.at(chances_at, torch.float32)
            + ((request * depths + L.minimum(level, depths - 1)) * rows + row) * columns
        )
        (levels + node).store(level)
        for column in loop(0, columns):
            (frontier + node * columns + column).store(L.where(level < depths, total + chances[column], _NEVER))

    for request in loop(0, batch):
        offer(request, L.constant(0), L.constant(0), rows - 1, L.constant(0.0))
        for node in loop(0, nodes):
            total, best = Variable(L.constant(_NEVER)), Variable(node * columns)
            for place in loop(chain * node * columns, (node + 1) * columns):
                with when(frontier[place] > total.value):
                    total.value, best.value = frontier[place], place
            (frontier + best.value).store(L.constant(_NEVER))
            parent, column = best.value // columns, best.value % columns
            level = L.minimum(levels[parent], depths - 1)
            token = Pointer.at(tokens_at, torch.int64)[(request * depths + level) * columns + column]
            (out + request * nodes + node).store(L.maximum(token, 0))
            (out + (batch + request) * nodes + node).store(parent)
            (totals + request * nodes + node).store(total.value)
            offer(
                request,
                node + 1,
                level + 1,
                L.where(column < columns - 1, L.minimum(column, rows - 2), rows - 1),
                total.value,
            )


@cache
def tree_kernels(isa: str, signs: int) -> tuple[Kernel, Kernel, Kernel, Kernel]:
    return (
        Kernel(_look_up, isa),
        Kernel(_forecast, isa, signs=signs),
        Kernel(_learn, isa, signs=signs),
        Kernel(_grow, isa),
    )
