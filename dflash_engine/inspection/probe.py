"""The target's own greedy answers to a few prompts, and how well a drafter predicts them from every position."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_engine.errors import UsageError
from dflash_engine.runtime.contract import Capacity, StepInput
from dflash_engine.runtime.load import DrafterWeights
from dflash_engine.target.runner import Segment, TargetRunner

_PAGE, _ANCHORS = 64, 64
_LOSS_SLOTS = 3
"""Later slots say little, and each costs a row of logits."""


class Answer(NamedTuple):
    tokens: Tensor
    """The prompt's and then the answer's."""
    prompt_length: int
    states: Tensor
    """[tokens - 1, taps, hidden]"""


class Score(NamedTuple):
    loss: float
    """Nats a token, over the first slots."""
    reach: float
    """1 and the drafts that pass, from any position. It is steadier than τ."""
    tau: float
    by_slot: list[float]


@torch.inference_mode()
def answer(runner: TargetRunner, prompts: Sequence[list[int]], count: int, stops: Collection[int]) -> list[Answer]:
    length, hidden = max(map(len, prompts)) + count, runner.parts.hidden_size
    rows = len(prompts)
    runner.allocate(Capacity(max_requests=rows, max_length=length, pool_tokens=rows * (length + _PAGE)), 1)
    texts, states = [list(prompt) for prompt in prompts], [list[Tensor]() for _ in prompts]
    segments = [Segment(slot, 0, prompt, 1) for slot, prompt in enumerate(prompts)]
    for _ in range(count):
        for slot, start, tokens, *_ in segments:
            runner.pages.reserve(slot, start, start + len(tokens))
        logits, features = runner.run(segments)
        assert features is not None
        parts = features.clone().split([len(segment.tokens) for segment in segments])
        for segment, token, part in zip(segments, logits.argmax(1).tolist(), parts, strict=True):
            texts[segment.slot].append(token)
            states[segment.slot].append(part.unflatten(1, (-1, hidden)))
        live = [segment.slot for segment in segments if texts[segment.slot][-1] not in stops]
        if not (segments := [Segment(slot, len(texts[slot]) - 1, texts[slot][-1:], 1) for slot in live]):
            break
    each = zip(texts, prompts, states, strict=True)
    return [Answer(torch.tensor(text, device=runner.device), len(p), torch.cat(rows)) for text, p, rows in each]


def _rounds(passed: list[int]) -> list[int]:
    """The drafts that pass in each round, given those that pass from each position."""
    rounds, at = [], 0
    while at < len(passed):
        rounds.append(min(passed[at], len(passed) - at - 1))
        at += passed[at] + 1
    return rounds


@torch.inference_mode()
def score(
    weights: DrafterWeights, answers: Sequence[Answer], taps: Sequence[int], loss_slots: int = _LOSS_SLOTS
) -> Score:
    """`taps` are those that the answers hold. Each position is a request of the real step, over shared pages."""
    pages = max(len(each.tokens) for each in answers) // _PAGE + 1
    sizes: dict[str, Any] = {"max_length": pages * _PAGE, "pool_tokens": pages * _PAGE, "page_size": _PAGE}
    drafter = weights.serve(Capacity(max_requests=_ANCHORS, **sizes, host_pages=True), cuda_graphs=False)
    columns, drafts = [taps.index(tap) for tap in drafter.taps], drafter.draft_tokens
    losses, passed, rounds = [], [], []
    for tokens, prompt_length, states in answers:
        features, slots = states[:, columns].flatten(1), torch.arange(_ANCHORS, device=tokens.device)
        tables = torch.arange(pages, dtype=torch.int32, device=tokens.device).repeat(_ANCHORS, 1)
        truths, counts = F.pad(tokens[1:], (0, drafts), value=-100).unfold(0, drafts, 1), []
        zero, keep = slots[:1], slots[:1] + len(features)
        whole = StepInput(
            slots=zero, features=features, row_starts=zero, keep=keep, anchors=zero, page_tables=tables[:1], starts=zero
        )
        drafter.ingest(whole)
        for chunk in batched(range(prompt_length, len(tokens) - 1), _ANCHORS):
            at, each = tokens.new_tensor(chunk), slots[: len(chunk)]
            rows = {"features": features[at - 1], "row_starts": each, "keep": torch.ones_like(at), "starts": at - 1}
            inputs = replace(whole, slots=each, anchors=tokens[at], page_tables=tables[: len(at)], **rows)
            counts += (drafter.run(inputs).tokens == truths[at]).cumprod(1).sum(1).tolist()
            if not loss_slots:
                continue
            (ids, logits), wanted = drafter.logits(inputs, loss_slots), truths[at, :loss_slots]
            if ids is not None:  # A token outside the draft vocabulary has no loss.
                known, column = (wanted[..., None] == ids).max(2)
                wanted = torch.where(known, column, -100)
            losses.append(
                F.cross_entropy(logits.flatten(0, 1), wanted.flatten(), reduction="none")[wanted.flatten() >= 0]
            )
        passed, rounds = passed + counts, rounds + _rounds(counts)
    if not passed:
        raise UsageError("the target ended every answer at once, so there is nothing to draft: give other prompts")
    by_slot = [sum(count > slot for count in rounds) / len(rounds) for slot in range(drafts)]
    loss = torch.cat(losses).mean().nan_to_num(1e9).item() if losses else 0.0
    return Score(loss, 1 + sum(passed) / len(passed), 1 + sum(by_slot), by_slot)
