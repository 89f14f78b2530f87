"""DFlash2's selector: scores the edges that leave each pick, and walks the block from left to right."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from dflash_kernels.cuda.common import at_least, begin, get, launch, parts_of


@triton.jit
def _mix(x: tensor) -> tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _gumbel(seed: tensor, position: tensor, tokens: tensor) -> tensor:
    """`dflash_engine.sampling.noise.gumbel`."""
    low, high, place = seed.to(tl.uint32), (seed >> 32).to(tl.uint32), position.to(tl.uint32) * 0x9E3779B9
    first = _mix(_mix(low + 0x9E3779B9) ^ _mix(high + place))
    second = _mix(_mix(high ^ 0x85EBCA6B) + _mix(first ^ low) + place)
    bits = _mix((_mix(tokens.to(tl.uint32) + 0x9E3779B9) ^ first) * 0xC2B2AE35 + second)
    uniform = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return -tl.log(-tl.log(1 - uniform.to(tl.float64))).to(tl.float32)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["anchors_at", "temperature_at", "seeds_at"])
def _walk(
    ids_at: tensor, scores_at: tensor, gates_at: tensor, anchors_at: tensor, predecessors_at: tensor,
    successors_at: tensor, temperature_at: tensor, seeds_at: tensor, positions_at: tensor, tokens_at: tensor,
    edges_at: tensor, rows: tensor,
    BLOCK: constexpr, FIRST: constexpr, DRAFTS: constexpr, COUNT: constexpr, RANK: constexpr, VOCAB: constexpr,
    PARTS: constexpr, SLOTS: constexpr, STEP: constexpr, OVERLAP: constexpr,
) -> None:  # fmt: skip
    request, column = tl.program_id(0), tl.arange(0, SLOTS)
    real = column < COUNT
    begin(OVERLAP)
    # A padding request's anchor may be anything.
    token = tl.minimum(tl.maximum(tl.load(anchors_at + request).to(tl.int64), 0), VOCAB - 1)
    for slot in range(DRAFTS):
        draft = request * DRAFTS + slot
        ids, edges = tl.load(ids_at + draft * COUNT + column, real, 0), get(scores_at + draft * COUNT + column, real)
        for start in tl.static_range(0, RANK, STEP):
            channel = start + tl.arange(0, STEP)[None, :]
            gate = get(gates_at + (request * BLOCK + FIRST + slot) * RANK + channel, channel < RANK, rows * RANK, PARTS)
            query = gate * get(predecessors_at + token * RANK + channel, channel < RANK)
            edges += tl.sum(query * get(successors_at + ids[:, None] * RANK + channel, channel < RANK), 1)
        tl.store(edges_at + draft * COUNT + column, edges, real)
        if temperature_at is not None:
            temperature = tl.load(temperature_at + request).to(tl.float32)
            noise = _gumbel(tl.load(seeds_at + request).to(tl.int64), tl.load(positions_at + draft), ids)
            edges = tl.where(temperature > 0, edges / tl.maximum(temperature, 1e-5) + noise, edges)
        best = tl.argmax(tl.where(real & (edges == edges), edges, -float("inf")), 0)
        token = tl.sum(tl.where(column == best, ids, 0))
        tl.store(tokens_at + draft, token)


def walk(
    ids: Tensor,
    scores: Tensor,
    gates: Tensor,
    first: int,
    anchors: Tensor,
    codebooks: tuple[Tensor, Tensor],
    sampling: tuple[Tensor, Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor]:
    """The picks, and the candidates' scores given them. `gates` has a row for every slot of every block."""
    (batch, drafts, count), (vocab, rank), rows = ids.shape, codebooks[0].shape, gates.shape[-2]
    tokens, edges = ids.new_empty((batch, drafts)), ids.new_empty(ids.shape, dtype=torch.float32)
    launch(
        _walk,
        (batch,),
        *(x.contiguous() for x in (ids, scores, gates, anchors, *codebooks)),
        *((x.contiguous() for x in sampling) if sampling else (None, None, None)),
        *(tokens, edges, rows, rows // batch, first, drafts, count, rank, vocab, parts_of(gates)),
        *(at_least(count, 2), min(at_least(rank), 4096 // at_least(count, 2))),
    )
    return tokens, edges
