"""Speculation for a caller that picks every token itself: logits are computed ahead, along the drafts."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from dflash_engine.errors import UsageError
from dflash_engine.runtime.contract import StepInput
from dflash_engine.runtime.drafter import Drafter
from dflash_engine.target.runner import Segment, TargetRunner

_PREFILL_ROWS = 1024


class Row:
    """One sequence. `logits[0]` predicts its next token, and the later ones hold as long as the drafts are picked."""

    def __init__(self, slot: int, tokens: list[int]) -> None:
        self.slot, self.tokens = slot, tokens
        self.logits = deque[Tensor]()
        self.drafts = deque[int]()
        self.features: Tensor | None = None
        """Of the last pass, whose first row stood at `start`."""
        self.start = 0

    def push(self, token: int) -> None:
        self.tokens.append(token)
        self.logits.popleft()
        if not self.drafts or self.drafts.popleft() != token:
            self.logits.clear()


class Lookahead:
    """Both pools must hold every slot at its full length."""

    def __init__(self, runner: TargetRunner, drafter: Drafter) -> None:
        self.runner, self.drafter = runner, drafter

    @torch.inference_mode()
    def start(self, prompts: Sequence[list[int]]) -> list[Row]:
        """Forgets all earlier rows, and prefills these."""
        for slot in range(self.drafter.capacity.max_requests):
            self.runner.pages.release(slot)
            self.drafter.reset(slot)
        rows = [Row(slot, list(prompt)) for slot, prompt in enumerate(prompts)]
        for row in rows:
            for start in range(0, len(row.tokens), _PREFILL_ROWS):
                if row.features is not None:
                    self.drafter.ingest(self._inputs([row], [_PREFILL_ROWS]))
                self._run([row], [Segment(row.slot, start, row.tokens[start : start + _PREFILL_ROWS], 1)])
        return rows

    @torch.inference_mode()
    def extend(self, rows: Sequence[Row]) -> None:
        """One draft step and one pass of the target, for rows whose logits have run out."""
        kept = [len(row.tokens) - 1 - row.start for row in rows]
        segments = []
        for row, drafts in zip(rows, self.drafter.step(self._inputs(rows, kept)).tokens.tolist(), strict=True):
            row.drafts = deque(drafts)
            segments.append(Segment(row.slot, len(row.tokens) - 1, [row.tokens[-1], *drafts], len(drafts) + 1))
        self._run(rows, segments)

    def _inputs(self, rows: Sequence[Row], kept: list[int]) -> StepInput:
        features = [row.features[:count] for row, count in zip(rows, kept, strict=True) if row.features is not None]
        slots, anchors = [row.slot for row in rows], [row.tokens[-1] for row in rows]
        columns = [slots, [0, *accumulate(kept[:-1])], kept, anchors]
        slots, row_starts, keep, anchors = torch.tensor(columns, device=self.runner.device)
        return StepInput(slots=slots, features=torch.cat(features), row_starts=row_starts, keep=keep, anchors=anchors)

    def _run(self, rows: Sequence[Row], segments: list[Segment]) -> None:
        limit = self.drafter.capacity.max_length
        for row, (slot, start, tokens, _) in zip(rows, segments, strict=True):
            if len(row.tokens) > limit:
                raise UsageError(f"a sequence has reached {len(row.tokens)} tokens, and the target takes {limit}")
            span = slot, start, start + len(tokens)
            if not (self.runner.pages.reserve(*span) and self.drafter.reserve(*span)):
                raise MemoryError("the K/V pool is full")
        logits, features = self.runner.run(segments)
        assert features is not None
        # The next pass overwrites both.
        each_logits = logits.to(torch.float32, copy=True).split([segment.logit_rows for segment in segments])
        each_features = features.clone().split([len(segment.tokens) for segment in segments])
        for row, segment, own_logits, own in zip(rows, segments, each_logits, each_features, strict=True):
            valid = own_logits[: limit - len(row.tokens) + 1]
            row.logits, row.features, row.start = deque(valid), own, segment.start
