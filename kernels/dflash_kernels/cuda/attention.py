"""Attention of a block over its paged context and itself.

The query heads that share a K/V head are rows of one tile. A long context is split among programs, and the last of
them to finish merges their results by log-sum-exp. The same kernel completes a library's result over the context.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from dflash_kernels.cuda.common import at_least, begin, chip, convert, dot, get, launch, put

_LOG2_E = constexpr(1.4426950408889634)
_HIDDEN = constexpr(-1e30)


class Rule(NamedTuple):
    """What is computed. `dflash_engine.config.Mask` defines the first three."""

    causal: bool
    reach: int | None
    anchored: bool
    scale: float
    softcap: float | None


class Prior(NamedTuple):
    """A result over the context, in which the block's slot i saw no key past length - block + i.

    It is ignored for a context shorter than the block.
    """

    out: Tensor
    """Contiguous, in q's shape."""
    lse: Tensor
    """float32 [batch, block, heads], with any strides."""
    to_base_2: float


@triton.jit
def _load(at: tensor, real: tensor, EVEN: constexpr) -> tensor:
    return tl.load(at) if EVEN else tl.load(at, real, 0.0)


@triton.jit
def _absorb(
    state: tl.tuple, q: tensor, k: tensor, v: tensor, seen: tensor,
    SCALE: constexpr, SOFTCAP: constexpr, DTYPE: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """One tile of the online softmax, in base 2."""
    peak, mass, total = state
    scores = dot(q, tl.trans(convert(k, q.dtype)), tl.zeros((q.shape[0], k.shape[0]), tl.float32))
    if SOFTCAP is not None:
        scores = 2 * tl.sigmoid(scores * (2 * SCALE / SOFTCAP)) - 1
    FACTOR: constexpr = (SCALE if SOFTCAP is None else SOFTCAP) * _LOG2_E
    scores = tl.where(seen, scores, -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1) * FACTOR)
    weights, fade = tl.exp2(scores * FACTOR - higher[:, None]), tl.exp2(peak - higher)
    if v.dtype.is_fp8():
        # An fp8 product would need the values transposed, which takes twice as long as widening them.
        total = dot(convert(weights, tl.float16), convert(v, tl.float16), total * fade[:, None])
    else:
        total = dot(convert(weights, DTYPE), v, total * fade[:, None])
    return higher, mass * fade + tl.sum(weights, 1), total


@triton.jit
def _merge(state: tl.tuple, lse: tensor, out: tensor) -> tuple[tensor, tensor, tensor]:
    """Adds a finished result over other keys."""
    peak, mass, total = state
    higher = tl.maximum(peak, lse)
    weight, fade = tl.exp2(lse - higher), tl.exp2(peak - higher)
    return higher, mass * fade + weight, total * fade[:, None] + out * weight[:, None]


@triton.jit(
    do_not_specialize=["block", "splits", "table_stride", "lse_batch", "lse_slot", "lse_head"],
    do_not_specialize_on_alignment=[
        "tables_at",
        "owners_at",
        "lengths_at",
        "block_rows_at",
        "last_keys_at",
        "depths_at",
        "paths_at",
    ],
)
def _attention(
    q_at: tensor, k_at: tensor, v_at: tensor, out_at: tensor, tables_at: tensor, owners_at: tensor, lengths_at: tensor,
    block_rows_at: tensor, last_keys_at: tensor, depths_at: tensor, paths_at: tensor,
    sinks_at: tensor, parts_at: tensor, part_lse_at: tensor,
    arrivals_at: tensor, prior_at: tensor, prior_lse_at: tensor,
    lse_batch: tensor, lse_slot: tensor, lse_head: tensor, table_stride: tensor, block: tensor, splits: tensor,
    CAUSAL: constexpr, REACH: constexpr, ANCHORED: constexpr, SCALE: constexpr, SOFTCAP: constexpr,
    TO_BASE_2: constexpr, KV: constexpr, GROUP: constexpr, SIZE: constexpr, STRIDE: constexpr, PAGE: constexpr,
    ROWS: constexpr, KEYS: constexpr, OWN_KEYS: constexpr, CHANNELS: constexpr, LEAST: constexpr, STAGES: constexpr,
    OVERLAP: constexpr,
) -> None:  # fmt: skip
    DTYPE: constexpr = q_at.dtype.element_ty
    EVEN: constexpr = CHANNELS == SIZE
    head, tile, split, request = tl.program_id(0) % KV, tl.program_id(0) // KV, tl.program_id(1), tl.program_id(2)
    row, channel = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, CHANNELS)[None, :]
    live, real = row < block * GROUP, channel < SIZE
    slot, q_head = tl.minimum(row // GROUP, block - 1), head * GROUP + row % GROUP
    place = ((request * block + slot).to(tl.int64) * (KV * GROUP) + q_head)[:, None] * SIZE + channel
    begin(OVERLAP)

    # Each row sees the context from `oldest` on.
    length = tl.load(lengths_at + request).to(tl.int32)
    depth = slot if depths_at is None else tl.load(depths_at + request * block + slot).to(tl.int32)
    oldest = tl.zeros((ROWS,), tl.int32)
    if REACH is not None:
        oldest = tl.maximum(oldest + length - REACH + (0 if ANCHORED else depth), 0)
    if prior_at is not None:
        oldest = tl.where(length >= block, length - block + slot + 1, oldest)
    start = tl.min(oldest) if REACH is not None or prior_at is not None else 0
    first_tile, last_tile = start // KEYS, tl.cdiv(length, KEYS)
    share = tl.maximum(tl.cdiv(last_tile - first_tile, splits), LEAST)
    active = tl.maximum(tl.cdiv(last_tile - first_tile, share), 1)
    if split >= active:
        return

    q = _load(q_at + place, real, EVEN)
    if k_at.dtype.element_ty.is_fp8():
        q = convert(q, k_at.dtype.element_ty)
    tables_at += tl.load(owners_at + request) * table_stride
    column = head * SIZE + channel
    state = tl.full((ROWS,), _HIDDEN, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    first_tile += split * share
    for index in tl.range(first_tile, tl.minimum(first_tile + share, last_tile), num_stages=STAGES):
        key = index * KEYS + tl.arange(0, KEYS)
        # Keys outside the range repeat one inside it: what lies there may be NaN, or in a page that was given back.
        safe = tl.minimum(tl.maximum(key, start), length - 1)
        page = tl.load(tables_at + (index * KEYS // PAGE if PAGE % KEYS == 0 else safe // PAGE)).to(tl.int64)
        at = (page * PAGE + safe % PAGE)[:, None] * STRIDE + column
        seen = (key < length)[None, :]
        if REACH is not None or prior_at is not None:
            seen &= key[None, :] >= oldest[:, None]
        state = _absorb(
            state, q, _load(k_at + at, real, EVEN), _load(v_at + at, real, EVEN), seen, SCALE, SOFTCAP, DTYPE
        )

    if split == active - 1:
        for first in tl.range(0, tl.max(slot) + 1 if CAUSAL else block, OWN_KEYS, num_stages=1):
            key = first + tl.arange(0, OWN_KEYS)
            at = tl.load(block_rows_at + request * block + tl.minimum(key, block - 1))[:, None] * STRIDE + column
            back = slot[:, None] - key[None, :]
            seen = back >= 0 if CAUSAL else tl.broadcast_to((key < block)[None, :], back.shape)
            if paths_at is not None:
                seen &= (tl.load(paths_at + request * block + slot)[:, None] >> tl.minimum(key, 62)[None, :]) & 1 == 1
                key_depth = tl.load(depths_at + request * block + tl.minimum(key, block - 1)).to(tl.int32)
                back = depth[:, None] - key_depth[None, :]
            if REACH is not None and not ANCHORED:
                seen &= tl.abs(back) <= REACH
            if last_keys_at is not None:
                seen &= (back >= 0) | (key <= tl.load(last_keys_at + request))[None, :]
            state = _absorb(
                state, q, _load(k_at + at, real, EVEN), _load(v_at + at, real, EVEN), seen, SCALE, SOFTCAP, DTYPE
            )
        if sinks_at is not None:
            state = _merge(state, tl.load(sinks_at + q_head).to(tl.float32) * _LOG2_E, 0.0)
        if prior_at is not None:  # noqa: SIM102 (the first test is made at compile time)
            if length >= block:
                lse = tl.load(prior_lse_at + request * lse_batch + slot * lse_slot + q_head * lse_head)
                state = _merge(state, lse * TO_BASE_2, get(prior_at + place, real))

    if parts_at is not None:  # noqa: SIM102 (the first test is made at compile time)
        if active > 1:
            team = request * tl.num_programs(0) + tl.program_id(0)
            mine = (team * splits + split) * ROWS + tl.arange(0, ROWS)
            peak, mass, total = state
            put(parts_at + mine[:, None] * CHANNELS + channel, total / tl.maximum(mass, 1e-30)[:, None], None)
            tl.store(part_lse_at + mine, peak + tl.log2(tl.maximum(mass, 1e-30)))
            tl.debug_barrier()
            if tl.atomic_add(arrivals_at + team, 1, sem="acq_rel") < active - 1:
                return
            tl.store(arrivals_at + team, 0)
            # In a fixed order, so that the result does not depend on who came last.
            state = tl.full((ROWS,), _HIDDEN, tl.float32), tl.zeros_like(mass), tl.zeros_like(total)
            for other in tl.range(0, active, num_stages=STAGES):
                theirs = (team * splits + other) * ROWS + tl.arange(0, ROWS)
                part = tl.load(parts_at + theirs[:, None] * CHANNELS + channel, cache_modifier=".cg")
                state = _merge(state, tl.load(part_lse_at + theirs, cache_modifier=".cg"), part.to(tl.float32))
    put(out_at + place, state[2] / state[1][:, None], live[:, None] & real)


class Tiling(NamedTuple):
    rows: int
    keys: int
    programs: int
    """For each multiprocessor."""
    least: int
    """A split takes at least so many tiles of keys."""
    warps: int
    stages: int


def _tiling(batch: int, rows: int, q: Tensor) -> Tiling:
    row_bytes = at_least(q.shape[3]) * q.itemsize
    if row_bytes > 256:
        return Tiling(16, 32 if row_bytes <= 1024 else 16, 2, 4, 4, 2)
    return Tiling(16 if rows <= 16 else 64, 64, 2 if batch > 1 else 1, 2, 4, 5)


def arrival_counters(device: torch.device) -> Tensor:
    """Launches that share these must follow one another. Each leaves them zero."""
    return torch.zeros(4 * chip(device).multiprocessors, dtype=torch.int32, device=device)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    requests: tuple[Any, ...],
    page_size: int,
    rule: Rule,
    sinks: Tensor | None,
    arrivals: Tensor,
    dtype: torch.dtype,
    prior: Prior | None = None,
) -> Tensor:
    """`k` and `v` are [rows, K/V heads, size], with one stride between their contiguous rows.

    `requests` is page tables, each request's row of them, lengths and the blocks' rows of `k`. Then come, each or None,
    the blocks' last keys, and a tree's depths and paths.
    """
    batch, block, heads, size = q.shape
    kv_heads, channels = k.shape[1], at_least(size, 32)
    rows = block * heads // kv_heads
    tiling = _tiling(batch, rows, q)
    teams = kv_heads * triton.cdiv(rows, tiling.rows)
    splits = 1 if prior else min(max(tiling.programs * chip(q.device).multiprocessors // (batch * teams), 1), 32)
    out, part_rows = q.new_empty(q.shape, dtype=dtype), batch * teams * splits * tiling.rows if splits > 1 else 1
    # Values in a 16-bit or 8-bit pool fit q's type, and so do their averages.
    parts = (None, None) if prior else (q.new_empty((part_rows, channels)), q.new_empty(part_rows, dtype=torch.float32))
    tables, *others = requests
    launch(
        _attention,
        (teams, splits, batch),
        *(q.contiguous(), k, v, out, tables, *(None if x is None else x.contiguous() for x in others)),
        *(sinks, *parts, arrivals),
        *((prior.out, prior.lse, *prior.lse.stride()) if prior else (None, None, 0, 0, 0)),
        *(tables.stride(0), block, splits, *rule, prior and prior.to_base_2, kv_heads, heads // kv_heads, size),
        *(k.stride(0), page_size, tiling.rows, tiling.keys, 32 if block <= 32 else tiling.keys, channels, tiling.least),
        tiling.stages,
        num_warps=tiling.warps,
    )
    return out
