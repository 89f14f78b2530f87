"""The host's side of drafting: it keeps features until a draft is wanted, and turns the step's output into trees."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from dflash_engine.runtime.contract import Capacity, StepInput
from dflash_engine.runtime.drafter import Drafter
from dflash_engine.runtime.load import DrafterWeights
from dflash_engine.speculation.budget import Budget
from dflash_engine.speculation.tree import NO_DRAFTS, Tree
from dflash_engine.target.runner import TargetRunner

_WIDTHS = {"cpu": (1, 2, 3, 4, 6, 8, 12, 16, 24, 32), "cuda": (1, 4, 8, 16, 32)}
_MOST_ROWS = 1024
"""In a captured verify pass under a budget."""
_MOST_WAITING = 64
"""Rows of one request. Storing many at once costs little more than storing one."""


class Wish(NamedTuple):
    """What a request tells the drafter."""

    slot: int
    tokens: list[int]
    """All so far, of which the last is the anchor."""
    remaining: int
    temperature: float = 0.0
    seed: int = 0


class Proposer:
    """Making one allocates both pools and captures both models' passes."""

    def __init__(self, weights: DrafterWeights, runner: TargetRunner, capacity: Capacity) -> None:
        self._history = torch.zeros(
            capacity.max_requests, capacity.max_length + 1, dtype=torch.int32, device=runner.device
        )
        self.drafter: Drafter = weights.serve(capacity, history=self._history)
        self._waiting, self._written = defaultdict[int, list[Tensor]](list), defaultdict[int, int](int)
        full, self._on_gpu = self.drafter.draft_tokens + 1, runner.device.type == "cuda"
        widths = [width for width in _WIDTHS["cuda" if self._on_gpu else "cpu"] if width < full]
        self._widths = [*widths, full] if self.drafter.adapts else [full]
        self.budget = Budget(self._allowed_widths, weights.products / runner.products) if self.drafter.adapts else None
        runner.allocate(capacity, full)
        runner.capture(self._widths, self.drafter.grows_trees, _MOST_ROWS if self.budget else None)

    def _allowed_widths(self, requests: int) -> list[int] | None:
        """A pass is replayed only if its requests have one width. On a CPU that matters only to a lone request."""
        if requests > 1 and not self._on_gpu:
            return None
        return [width for width in self._widths if width == 1 or 1.5 * width * requests <= _MOST_ROWS]

    def forget(self, slot: int) -> None:
        self.drafter.reset(slot)
        self._waiting.pop(slot, None)
        self._written.pop(slot, None)

    def keep(self, slot: int, features: Tensor) -> None:
        """The features of the rows that the request has just committed, which must not change afterwards."""
        self._waiting[slot].append(features)

    def share(self, trees: Sequence[Tree], other_rows: int = 0) -> list[Tree]:
        """The part of each tree that is worth verifying."""
        if self.budget is not None:
            return [tree.cut(count) for tree, count in zip(trees, self.budget.share(trees, other_rows), strict=True)]
        return list(trees)

    def verified(self, rows: int, seconds: float, prefills: bool = False) -> None:
        if self.budget is not None:
            (self.budget.prefilled if prefills else self.budget.verify.record)(rows, seconds)

    def store(self, wishes: Sequence[Wish]) -> None:
        self.drafter.ingest(self._inputs(wishes))

    def propose(self, wishes: Sequence[Wish]) -> list[Tree]:
        started, waiting = perf_counter(), max(sum(map(len, self._waiting[wish.slot])) for wish in wishes)
        if self.budget is not None and not self.budget.wants_drafts(len(wishes)):
            if waiting >= _MOST_WAITING:
                self.store(wishes)
            return [NO_DRAFTS] * len(wishes)
        out, trees = self.drafter.step(self._inputs(wishes)), []
        parents, survival = ([None] * len(wishes) if x is None else x.tolist() for x in (out.parents, out.survival))
        for index, tokens in enumerate(out.tokens.tolist()):
            drawn = out.proposal
            proposal = None if drawn is None else (None if drawn.ids is None else drawn.ids[index], drawn.probs[index])
            trees.append(Tree(tokens, parents[index], survival[index] or (), proposal))
        if self.budget is not None and waiting <= _MOST_WAITING:
            self.budget.draft.record(len(wishes), perf_counter() - started)
        return trees

    def _inputs(self, wishes: Sequence[Wish]) -> StepInput:
        parts, device = [self._waiting.pop(wish.slot) for wish in wishes], self._history.device
        kept = [sum(map(len, each)) for each in parts]
        starts = accumulate(kept, initial=0)
        rows = [
            (w.slot, at, n, w.tokens[-1], w.remaining, w.seed) for w, at, n in zip(wishes, starts, kept, strict=False)
        ]
        slots, row_starts, keep, anchors, budget, seeds = torch.tensor(list(zip(*rows, strict=True)), device=device)
        if self.drafter.reads_history:
            self._write_history(wishes)
        temperatures = [wish.temperature for wish in wishes]
        sampled = any(temperatures)
        return StepInput(
            slots=slots,
            features=torch.cat([x for each in parts for x in each]),
            row_starts=row_starts,
            keep=keep,
            anchors=anchors,
            budget=budget,
            temperature=torch.tensor(temperatures, dtype=torch.float32, device=device) if sampled else None,
            seeds=seeds if sampled else None,
        )

    def _write_history(self, wishes: Sequence[Wish]) -> None:
        places, tokens, width = [], [], self._history.shape[1]
        for wish in wishes:
            first, last = self._written[wish.slot], min(len(wish.tokens), width)
            places += range(wish.slot * width + first, wish.slot * width + last)
            tokens += wish.tokens[first:last]
            self._written[wish.slot] = last
        both = torch.tensor([places, tokens], dtype=torch.long, device=self._history.device)
        self._history.view(-1)[both[0]] = both[1].int()
