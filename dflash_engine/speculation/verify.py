"""Exact verification: each row yields a token distributed as the target's own, and drafts pass while they match."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dflash_engine.ops.plain import Ops
from dflash_engine.sampling.logits import penalise, sampling_scores
from dflash_engine.sampling.noise import draw
from dflash_engine.settings import SamplingParams


class Chain(NamedTuple):
    """One request's rows in a verify pass: its anchor, then its drafts."""

    params: SamplingParams
    seed: int
    position: int
    """Where the token that the anchor's row predicts will stand."""
    drafts: list[int]
    prompt: set[int]
    output: Counter[int]
    proposal: tuple[Tensor | None, Tensor] | None = None
    """Ids and probabilities [drafts, count] that the drafts were drawn from, with noise independent of `seed`."""


def verify(logits: Tensor, chains: Sequence[Chain], ops: Ops) -> list[list[int]]:
    """For each chain, its accepted drafts and then one token of the target's. `logits` holds their rows in order."""
    sizes = [len(chain.drafts) + 1 for chain in chains]
    if any(chain.params.penalised for chain in chains):
        logits = logits.to(torch.float32, copy=True)
        for chain, rows in zip(chains, logits.split(sizes), strict=True):
            if chain.params.penalised:
                penalise(rows, chain.params, chain.prompt, chain.output, chain.drafts)
    best = ops.top_candidates(logits[None], 1).ids
    assert best is not None
    tokens = best.view(-1)
    if sampled := [chain for chain in chains if not chain.params.greedy]:
        flags = [not chain.params.greedy for chain, size in zip(chains, sizes, strict=True) for _ in range(size)]
        rows = torch.tensor([row for row, flag in enumerate(flags) if flag], device=logits.device)
        tokens[rows] = _sample(logits.index_select(0, rows), sampled)

    stream, results = iter(tokens.tolist()), []
    for chain, size in zip(chains, sizes, strict=True):
        own = [next(stream) for _ in range(size)]
        passed = next((slot for slot, draft in enumerate(chain.drafts) if draft != own[slot]), size - 1)
        results.append(own[: passed + 1])
    return results


def _sample(logits: Tensor, chains: Sequence[Chain]) -> Tensor:
    rows = [(chain, chain.position + depth) for chain in chains for depth in range(len(chain.drafts) + 1)]
    scores = sampling_scores(logits, [chain.params for chain, _ in rows])
    for chain, part in zip(chains, scores.split([len(chain.drafts) + 1 for chain in chains]), strict=True):
        if chain.proposal is not None and chain.drafts:
            part[:-1] = _ratio_rule(part[:-1], chain.drafts, *chain.proposal)
    seeds, positions = torch.tensor([(chain.seed, position) for chain, position in rows], device=logits.device).unbind(
        1
    )
    return draw(scores, seeds, positions)


def _ratio_rule(scores: Tensor, drafts: list[int], ids: Tensor | None, probs: Tensor) -> Tensor:
    """Scores whose draw is the draft with chance min(1, p / q), and otherwise comes from max(p - q, 0)."""
    p, count = scores.softmax(1), len(drafts)
    q = probs[:count] if ids is None else torch.zeros_like(p).scatter_(1, ids[:count], probs[:count])
    columns = torch.tensor(drafts, device=p.device)[:, None]
    passed = torch.rand(count, 1, device=p.device) * q.gather(1, columns) < p.gather(1, columns)
    rest = (p - q).clamp_(min=0)
    # A sick drafter's q is NaN: its draft never passes, and the draw comes from p.
    rest = torch.where(rest.sum(1, keepdim=True) > 0, rest, p)
    return torch.where(passed, torch.zeros_like(p).scatter_(1, columns, 1.0), rest).log_()
