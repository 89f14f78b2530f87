"""Speculation for a caller that picks every token itself: logits are computed ahead, along the drafts."""

from collections.abc import Sequence
from time import perf_counter

import torch
from torch import Tensor

from dflash_engine.engine.proposer import Proposer, Wish
from dflash_engine.errors import UsageError
from dflash_engine.target.runner import Segment, TargetRunner

_PREFILL_ROWS = 1024


class Row:
    """One sequence, and the last pass that ran for it."""

    segment: Segment
    features: Tensor
    all_logits: Tensor

    def __init__(self, slot: int, tokens: list[int], limit: int) -> None:
        self.slot, self.tokens, self._limit = slot, tokens, limit
        self.path: list[int] = []
        """The rows of that pass that the tokens have followed."""
        self.logits: Tensor | None = None
        """Of the next token, or None if it has left the drafts."""

    def push(self, token: int) -> None:
        self.tokens.append(token)
        row = self.segment.tree.child(self.path[-1], token) if len(self.tokens) <= self._limit else None
        self.logits = None if row is None else self.all_logits[row]
        self.path += [] if row is None else [row]


class Lookahead:
    """Both pools must hold every slot at its full length."""

    def __init__(self, runner: TargetRunner, proposer: Proposer) -> None:
        self.runner, self.proposer, self.capacity = runner, proposer, proposer.drafter.capacity

    @torch.inference_mode()
    def start(self, prompts: Sequence[list[int]]) -> list[Row]:
        """Forgets all earlier rows, and prefills these."""
        for slot in range(self.capacity.max_requests):
            self.runner.pages.release(slot)
            self.proposer.forget(slot)
        rows = [Row(slot, list(prompt), self.capacity.max_length) for slot, prompt in enumerate(prompts)]
        for row in rows:
            for start in range(0, len(row.tokens), _PREFILL_ROWS):
                if start:
                    self.proposer.keep(row.slot, row.features)
                    self.proposer.store([self._wish(row)])
                self._run([row], [Segment(row.slot, start, row.tokens[start : start + _PREFILL_ROWS], 1)])
                row.path = list(range(len(row.features)))
        return rows

    @torch.inference_mode()
    def extend(self, rows: Sequence[Row]) -> None:
        """One draft step and one pass of the target, for rows whose logits have run out."""
        self.runner.commit([row.segment for row in rows], [row.path for row in rows])
        for row in rows:
            self.proposer.keep(row.slot, row.features[row.path])
        trees = self.proposer.share(self.proposer.propose([self._wish(row) for row in rows]))
        pairs, started = sorted(zip(rows, trees, strict=True), key=lambda pair: len(pair[1].tokens)), perf_counter()
        segments = [Segment.of_tree(row.slot, len(row.tokens) - 1, row.tokens[-1], tree) for row, tree in pairs]
        self._run([row for row, _ in pairs], segments)
        if self.runner.device.type == "cuda":
            torch.cuda.synchronize(self.runner.device)
        self.proposer.verified(sum(segment.logit_rows for segment in segments), perf_counter() - started)

    def _wish(self, row: Row) -> Wish:
        return Wish(row.slot, row.tokens, self.capacity.max_length)

    def _run(self, rows: Sequence[Row], segments: list[Segment]) -> None:
        limit = self.capacity.max_length
        for row, (slot, start, tokens, *_) in zip(rows, segments, strict=True):
            if len(row.tokens) > limit:
                raise UsageError(f"a sequence has reached {len(row.tokens)} tokens, and the target takes {limit}")
            span = slot, start, start + len(tokens)
            if not (self.runner.pages.reserve(*span) and self.proposer.drafter.reserve(*span)):
                raise MemoryError("the K/V pool is full")
        logits, features = self.runner.run(segments)
        assert features is not None
        # The next pass overwrites both.
        each_logits = logits.to(torch.float32, copy=True).split([segment.logit_rows for segment in segments])
        each_features = features.clone().split([len(segment.tokens) for segment in segments])
        for row, segment, own_logits, own in zip(rows, segments, each_logits, each_features, strict=True):
            row.segment, row.features, row.all_logits, row.logits, row.path = (
                segment,
                own,
                own_logits,
                own_logits[0],
                [0],
            )
