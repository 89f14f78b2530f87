"""From a target's logits to the scores that it samples from, in vLLM's order."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from dflash_engine.settings import SamplingParams

_FIRST_NUCLEUS = 128


def penalise(
    logits: Tensor, params: SamplingParams, prompt: set[int], output: Counter[int], drafts: list[list[int]]
) -> None:
    """Applies the penalties in place to one request's float32 `logits` [len(drafts), vocab].

    Row i counts the output so far and `drafts[i]`, those that lead to it.
    """
    ids = list(prompt.union(output, *drafts))
    columns = torch.tensor(ids, device=logits.device)
    counts = logits.new_tensor([output[token] for token in ids]).repeat(len(logits), 1)
    depth = max(map(len, drafts))
    counts += (columns.new_tensor([row + [-1] * (depth - len(row)) for row in drafts])[..., None] == columns).sum(1)
    seen = (counts > 0) | torch.tensor([token in prompt for token in ids], device=logits.device)
    values, repetition = logits[:, columns], params.repetition_penalty
    values = torch.where(seen, torch.where(values > 0, values / repetition, values * repetition), values)
    logits[:, columns] = values - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)


def sampling_scores(logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Scores [rows, vocab] after temperature, min-p, top-k and top-p: -inf where a token is filtered out.

    `params` has one entry a row, and none is greedy.
    """
    vocab = logits.shape[1]
    rows = [(p.temperature, math.log(p.min_p) if p.min_p else -math.inf, p.top_p) for p in params]
    temperature, log_min_p, top_p = torch.tensor(rows, device=logits.device)[:, :, None].unbind(1)
    scores = logits / temperature
    if any(p.min_p for p in params):
        _cut(scores, scores.amax(1, keepdim=True) + log_min_p)
    top_k = [p.top_k if 0 < p.top_k < vocab else 0 for p in params]
    if any(top_k):
        ranks = torch.tensor(top_k, device=logits.device)[:, None]
        last = scores.topk(max(top_k)).values.gather(1, (ranks - 1).clamp_(min=0))
        _cut(scores, last.masked_fill_(ranks == 0, -math.inf))
    if any(p.top_p < 1 for p in params):
        _cut(scores, _nucleus_floor(scores, top_p, _FIRST_NUCLEUS))
    return scores


def _cut(scores: Tensor, floor: Tensor) -> None:
    scores.masked_fill_(scores < floor, -math.inf)


def _nucleus_floor(scores: Tensor, top_p: Tensor, size: int) -> Tensor:
    """The lowest score [rows, 1] inside each row's top-p set. Sorts only as much as the set needs."""
    size = min(size, scores.shape[1])
    best = scores.topk(size).values
    mass = (best - scores.logsumexp(1, keepdim=True)).exp_().cumsum(1)
    short = (mass < top_p).sum(1, keepdim=True)
    floor = best.gather(1, short.clamp(max=size - 1)).masked_fill_(top_p >= 1, -math.inf)
    wider = ((short == size) & (top_p < 1))[:, 0]
    if size < scores.shape[1] and wider.any():
        floor[wider] = _nucleus_floor(scores[wider], top_p[wider], size * 16)
    return floor


def top_logprobs(logits: Tensor, tokens: list[int], count: int) -> list[dict[int, float]]:
    """For each row of raw `logits`, the log-probabilities of its token and of the `count` likeliest."""
    logprobs = logits.float().log_softmax(1)
    chosen = torch.tensor(tokens, device=logits.device)[:, None]
    ids = torch.cat([chosen, logprobs.topk(min(count, logits.shape[1])).indices], 1)
    return [dict(zip(*row, strict=True)) for row in zip(ids.tolist(), logprobs.gather(1, ids).tolist(), strict=True)]
