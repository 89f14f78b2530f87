"""Walks through a block's candidates from left to right, which score the edges that leave each pick."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from dflash_kernels.cuda.common import at_least, begin, get, launch, parts_of

MAX_RANK = 512
"""Of a Markov head."""


@triton.jit
def _mix(x: tensor) -> tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def gumbel(seed: tensor, position: tensor, tokens: tensor) -> tensor:
    """`dflash_engine.sampling.noise.gumbel`."""
    low, high, place = seed.to(tl.uint32), (seed >> 32).to(tl.uint32), position.to(tl.uint32) * 0x9E3779B9
    first = _mix(_mix(low + 0x9E3779B9) ^ _mix(high + place))
    second = _mix(_mix(high ^ 0x85EBCA6B) + _mix(first ^ low) + place)
    bits = _mix((_mix(tokens.to(tl.uint32) + 0x9E3779B9) ^ first) * 0xC2B2AE35 + second)
    uniform = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return -tl.log(-tl.log(1 - uniform.to(tl.float64))).to(tl.float32)


@triton.jit
def _pick(
    edges: tensor, ids: tensor, real: tensor, temperature_at: tensor, seeds_at: tensor, positions_at: tensor,
    request: tensor, draft: tensor,
) -> tensor:  # fmt: skip
    """A mask of the one candidate that is picked."""
    if temperature_at is not None:
        temperature = tl.load(temperature_at + request).to(tl.float32)
        noise = gumbel(tl.load(seeds_at + request).to(tl.int64), tl.load(positions_at + draft), ids)
        edges = tl.where(temperature > 0, edges / tl.maximum(temperature, 1e-5) + noise, edges)
    return tl.arange(0, ids.shape[0]) == tl.argmax(tl.where(real & (edges == edges), edges, -float("inf")), 0)


@triton.jit(
    do_not_specialize=["rows", "vocab"], do_not_specialize_on_alignment=["anchors_at", "temperature_at", "seeds_at"]
)
def _walk(
    ids_at: tensor, scores_at: tensor, gates_at: tensor, anchors_at: tensor, predecessors_at: tensor,
    successors_at: tensor, temperature_at: tensor, seeds_at: tensor, positions_at: tensor, tokens_at: tensor,
    edges_at: tensor, names_at: tensor, rows: tensor, vocab: tensor,
    BLOCK: constexpr, FIRST: constexpr, DRAFTS: constexpr, COUNT: constexpr, RANK: constexpr,
    PARTS: constexpr, SLOTS: constexpr, STEP: constexpr, OVERLAP: constexpr,
) -> None:  # fmt: skip
    request, column = tl.program_id(0), tl.arange(0, SLOTS)
    real = column < COUNT
    begin(OVERLAP)
    # A padding request's anchor may be anything.
    token = tl.minimum(tl.maximum(tl.load(anchors_at + request).to(tl.int64), 0), vocab - 1)
    for slot in range(DRAFTS):
        draft = request * DRAFTS + slot
        ids, edges = tl.load(ids_at + draft * COUNT + column, real, 0), get(scores_at + draft * COUNT + column, real)
        for start in tl.static_range(0, RANK, STEP):
            channel = start + tl.arange(0, STEP)[None, :]
            gate = get(gates_at + (request * BLOCK + FIRST + slot) * RANK + channel, channel < RANK, rows * RANK, PARTS)
            query = gate * get(predecessors_at + token * RANK + channel, channel < RANK)
            edges += tl.sum(query * get(successors_at + ids[:, None] * RANK + channel, channel < RANK), 1)
        tl.store(edges_at + draft * COUNT + column, edges, real)
        names = ids if names_at is None else tl.load(names_at + draft * COUNT + column, real, 0)
        picked = _pick(edges, names, real, temperature_at, seeds_at, positions_at, request, draft)
        token = tl.sum(tl.where(picked, ids, 0))
        tl.store(tokens_at + draft, tl.sum(tl.where(picked, names, 0)))


def walk(
    ids: Tensor,
    scores: Tensor,
    gates: Tensor,
    first: int,
    anchors: Tensor,
    codebooks: tuple[Tensor, Tensor],
    sampling: tuple[Tensor, Tensor, Tensor] | None,
    names: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The picks, and the candidates' scores given them. `gates` has a row for every slot of every block."""
    (batch, drafts, count), (vocab, rank), rows = ids.shape, codebooks[0].shape, gates.shape[-2]
    tokens, edges = ids.new_empty((batch, drafts)), ids.new_empty(ids.shape, dtype=torch.float32)
    launch(
        _walk,
        (batch,),
        *(x.contiguous() for x in (ids, scores, gates, anchors, *codebooks)),
        *((x.contiguous() for x in sampling) if sampling else (None, None, None)),
        *(
            tokens,
            edges,
            None if names is None else names.contiguous(),
            rows,
            vocab,
            rows // batch,
            first,
            drafts,
            count,
            rank,
            parts_of(gates),
        ),
        *(at_least(count, 2), min(at_least(rank), 4096 // at_least(count, 2))),
    )
    return tokens, edges


@triton.jit
def _mixed(
    drive_at: tensor, mixer_at: tensor, inputs_at: tensor, first: constexpr,
    RANK: constexpr, INPUTS: constexpr, CHANNELS: constexpr,
) -> tensor:  # fmt: skip
    """`RANK` outputs of the mixer, from output `first` on."""
    output = tl.arange(0, CHANNELS)
    total = tl.zeros((CHANNELS, 32), tl.float32)
    for start in tl.range(0, INPUTS, 32, num_stages=1):
        column = start + tl.arange(0, 32)[None, :]
        weights = get(
            mixer_at + (first + output)[:, None] * INPUTS + column, (output < RANK)[:, None] & (column < INPUTS)
        )
        total += weights * get(inputs_at + column, column < INPUTS)
    return tl.sum(total, 1) + get(drive_at + first + output, output < RANK)


@triton.jit
def _tanh(x: tensor) -> tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit(do_not_specialize_on_alignment=["anchors_at", "temperature_at", "seeds_at"])
def _markov_walk(
    ids_at: tensor, scores_at: tensor, drive_at: tensor, anchors_at: tensor, previous_at: tensor, following_at: tensor,
    mixer_at: tensor, trust_at: tensor, d2t_at: tensor, temperature_at: tensor, seeds_at: tensor, positions_at: tensor,
    tokens_at: tensor, edges_at: tensor, trusted_at: tensor, inputs_at: tensor,
    RECURRENT: constexpr, DRAFTS: constexpr, COUNT: constexpr, RANK: constexpr, VOCAB: constexpr, SLOTS: constexpr,
    CHANNELS: constexpr, OVERLAP: constexpr,
) -> None:  # fmt: skip
    request, column, channel = tl.program_id(0), tl.arange(0, SLOTS), tl.arange(0, CHANNELS)
    real, used, state = column < COUNT, channel < RANK, tl.zeros((CHANNELS,), tl.float32)
    inputs_at += request * 2 * RANK
    begin(OVERLAP)
    token = tl.minimum(tl.maximum(tl.load(anchors_at + request).to(tl.int64), 0), VOCAB - 1)
    for slot in range(DRAFTS):
        draft = request * DRAFTS + slot
        query = get(previous_at + token * RANK + channel, used)
        if trust_at is not None:
            tl.store(trusted_at + draft, tl.sum(query * get(trust_at + channel, used)))
        if RECURRENT:
            # Through memory, since every output needs every input.
            tl.debug_barrier()
            tl.store(inputs_at + channel, state, used)
            tl.store(inputs_at + RANK + channel, query, used)
            tl.debug_barrier()
            at = drive_at + draft * 3 * RANK
            keep = tl.sigmoid(_mixed(at, mixer_at, inputs_at, 0, RANK, 2 * RANK, CHANNELS))
            state = keep * state + (1 - keep) * _tanh(_mixed(at, mixer_at, inputs_at, RANK, RANK, 2 * RANK, CHANNELS))
            query = _tanh(_mixed(at, mixer_at, inputs_at, 2 * RANK, RANK, 2 * RANK, CHANNELS))
        elif mixer_at is not None:
            code_at = previous_at + token * RANK
            query *= tl.sigmoid(_mixed(drive_at + draft * RANK, mixer_at, code_at, 0, RANK, RANK, CHANNELS))
        ids = tl.load(ids_at + draft * COUNT + column, real, 0)
        following = get(following_at + ids[:, None] * RANK + channel[None, :], used[None, :])
        edges = get(scores_at + draft * COUNT + column, real) + tl.sum(following * query[None, :], 1)
        tl.store(edges_at + draft * COUNT + column, edges, real)
        if d2t_at is not None:
            ids += tl.load(d2t_at + ids)
        picked = _pick(edges, ids, real, temperature_at, seeds_at, positions_at, request, draft)
        token = tl.sum(tl.where(picked, ids, 0))
        tl.store(tokens_at + draft, token)


def markov_walk(
    ids: Tensor,
    scores: Tensor,
    drive: Tensor | None,
    anchors: Tensor,
    head: tuple[str, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None],
    sampling: tuple[Tensor, Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """DSpark's picks, the candidates' scores given them, and each previous token's part of the confidence."""
    (batch, drafts, count), (kind, *weights), (vocab, rank) = ids.shape, head, head[1].shape
    tokens, edges = ids.new_empty((batch, drafts)), ids.new_empty(ids.shape, dtype=torch.float32)
    trusted = None if head[4] is None else edges.new_empty((batch, drafts))
    given = ids, scores, drive, anchors, *weights, *(sampling or (None, None, None))
    launch(
        _markov_walk,
        (batch,),
        *(None if x is None else x.contiguous() for x in given),
        *(tokens, edges, trusted, edges.new_empty((batch, 2 * rank))),
        *(kind == "rnn", drafts, count, rank, vocab, at_least(count, 2), at_least(rank, 2)),
        num_warps=8,
    )
    return tokens, edges, trusted
