"""Exact verification: each row yields a token distributed as the target's own, and drafts pass while they match."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from dflash_engine.ops.plain import Ops
from dflash_engine.sampling.logits import penalise, sampling_scores
from dflash_engine.sampling.noise import draw
from dflash_engine.settings import SamplingParams
from dflash_engine.speculation.tree import Tree


class Case(NamedTuple):
    """One request's rows in a verify pass."""

    params: SamplingParams
    seed: int
    position: int
    """Where the token that the anchor's row predicts will stand."""
    tree: Tree
    """If it has a proposal, that was drawn with noise independent of `seed`."""
    prompt: set[int]
    output: Counter[int]


def verify(logits: Tensor, cases: Sequence[Case], ops: Ops) -> list[tuple[list[int], list[int]]]:
    """For each case, the rows that pass and the token after each. `logits` holds all their rows in order."""
    sizes = [len(case.tree.tokens) + 1 for case in cases]
    if any(case.params.penalised for case in cases):
        logits = logits.to(torch.float32, copy=True)
        for case, rows in zip(cases, logits.split(sizes), strict=True):
            if case.params.penalised:
                drafts = [[case.tree.tokens[row - 1] for row in path[1:]] for path in case.tree.paths]
                penalise(rows, case.params, case.prompt, case.output, drafts)
    best = ops.top_candidates(logits[None], 1).ids
    assert best is not None
    tokens = best.view(-1)
    if sampled := [case for case in cases if not case.params.greedy]:
        flags = [not case.params.greedy for case, size in zip(cases, sizes, strict=True) for _ in range(size)]
        rows = torch.tensor([row for row, flag in enumerate(flags) if flag], device=logits.device)
        tokens[rows] = _sample(logits.index_select(0, rows), sampled)

    stream, results = iter(tokens.tolist()), []
    for case, size in zip(cases, sizes, strict=True):
        own, path = [next(stream) for _ in range(size)], [0]
        while (row := case.tree.child(path[-1], own[path[-1]])) is not None:
            path.append(row)
        results.append((path, [own[row] for row in path]))
    return results


def _sample(logits: Tensor, cases: Sequence[Case]) -> Tensor:
    rows = [(case, case.position + len(path) - 1) for case in cases for path in case.tree.paths]
    scores = sampling_scores(logits, [case.params for case, _ in rows])
    for case, part in zip(cases, scores.split([len(case.tree.paths) for case in cases]), strict=True):
        if case.tree.proposal is not None and case.tree.tokens:
            part[:-1] = _ratio_rule(part[:-1], case.tree.tokens, *case.tree.proposal)
    keys = torch.tensor([(case.seed, position) for case, position in rows], device=logits.device)
    return draw(scores, keys[:, 0], keys[:, 1])


def _ratio_rule(scores: Tensor, drafts: list[int], ids: Tensor | None, probs: Tensor) -> Tensor:
    """Scores whose draws are the drafts up to a cut, and then a correction.

    This is block verification, which judges each prefix as a whole, and so accepts no fewer than judging each draft.
    """
    p, count = scores.softmax(1), len(drafts)
    q = probs[:count] if ids is None else torch.zeros_like(p).scatter_(1, ids[:count], probs[:count])
    columns = torch.tensor(drafts, device=p.device)[:, None]
    chosen = torch.zeros_like(p).scatter_(1, columns, 1.0)
    # A sick drafter's q is NaN, and its pick is then taken as certain.
    q = torch.where(q.isnan().any(1, keepdim=True), chosen, q)
    ratios = (p.gather(1, columns) / q.gather(1, columns))[:, 0].nan_to_num().tolist()
    weights = p.new_tensor(list(accumulate(ratios, lambda weight, ratio: min(weight * ratio, 1.0), initial=1.0)))
    rest = (weights[:-1, None] * p - q).clamp_(min=0)
    mass = rest.sum(1)
    chances = torch.cat([(mass / (mass + 1 - weights[:-1])).nan_to_num(1.0), weights[-1:]])
    lengths = torch.arange(count + 1, device=p.device)
    cut = (lengths * (torch.rand_like(chances) < chances)).max()
    return torch.where(lengths[:-1, None] < cut, chosen, torch.where(mass[:, None] > 0, rest, p)).log_()
