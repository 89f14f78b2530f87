"""One request's block, and what its next pass is."""

from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from dflash_engine.engine.request import Request
from dflash_engine.engine.results import Result, Update
from dflash_engine.target.runner import Segment


class Denoising(NamedTuple):
    mask_id: int
    block_size: int
    sub_block_size: int
    threshold: float
    block_cache: bool


@dataclass(frozen=True, kw_only=True)
class DiffusionState:
    """An answer after one pass."""

    index: int
    """Which prompt it answers."""
    token_ids: tuple[int | None, ...]
    """The answer up to the end of its current block. None is a mask."""
    text: str
    """New text before the first mask. The pieces join to `Result.text`."""
    passes: int
    """Those that have filled a slot of this answer so far."""
    result: Result | None = None
    """Set on the last state."""


class Step(NamedTuple):
    segments: list[Segment]
    slots: list[int]
    """The positions that may be filled."""
    rows: list[int]
    """The row that predicts each, counted through `segments`."""
    moves: list[tuple[int, int, int]]
    """For `TargetRunner.move`, before the pass."""


class DiffusionRequest(Request):
    """`tokens` ends at the first mask. A finished block is cached as a prompt's blocks are, by being prefilled."""

    def __init__(self, *arguments: Any, rule: Denoising, states: deque[DiffusionState]) -> None:
        super().__init__(*arguments, deque[Update]())
        self.rule, self._states, self.passes = rule, states, 0
        self._ahead: dict[int, int] = {}
        """Filled slots after the first mask."""
        self._cached: range | None = None
        """The rows of the last pass, while the pages hold this block's K/V from it."""

    @property
    def unread(self) -> int:
        return len(self.tokens) // self.rule.block_size * self.rule.block_size - self.computed

    def rows(self, prefill_budget: int) -> int:
        return min(self.unread, prefill_budget) if self.unread else self.rule.block_size

    def rewind(self) -> None:
        super().rewind()
        self._cached = None

    def _segment(self, start: int, rows: range) -> Segment:
        known = len(self.tokens)
        tokens = [self.tokens[at] if at < known else self._ahead.get(at, self.rule.mask_id) for at in rows]
        return Segment(self.slot, start, tokens, len(rows), shift=rows.start - start)

    def step(self, rows: int) -> Step:
        """Each slot is predicted by the row before it, so a block's first comes from the prefill of the last."""
        size, start, known = self.rule.block_size, self.computed, len(self.tokens)
        if self.unread:
            self.computed, self._cached = start + rows, None
            segments = [self._segment(at, range(at, at + size)) for at in range(start, self.computed, size)]
            return Step(segments, [known], [rows - 1], []) if self.computed == known else Step(segments, [], [], [])
        first, end = known - (known - start) % self.rule.sub_block_size, start + size
        sub = range(first, min(first + self.rule.sub_block_size, end))
        span, moves = range(start, end), []
        if self.rule.block_cache and self._cached in (span, sub) and known > first:
            # A segment sees the K/V before its own, in any order, so the sub-block's change places with the last.
            if self._cached == span:
                displaced = range(max(end - len(sub), sub.stop), end)
                moves = [(self.slot, *pair) for pair in zip(displaced, sub, strict=False)]
            span = sub
        self._cached, slots = span, [at for at in range(known, sub.stop) if at not in self._ahead]
        return Step([self._segment(end - len(span), span)], slots, [at - 1 - span.start for at in slots], moves)

    def fill(self, filled: dict[int, int]) -> None:
        self._ahead |= filled
        self.passes += 1
        result, size = self.result, self.rule.block_size
        while not self.finished and (token := self._ahead.pop(len(self.tokens), None)) is not None:
            self.emit([token], [])
        result.accept_lengths.clear()
        masks = 0 if self.finished else min(-len(self.tokens) % size, self.remaining)
        ahead = map(self._ahead.get, range(len(self.tokens), len(self.tokens) + masks))
        self._states.append(
            DiffusionState(
                index=self._index,
                token_ids=(*result.token_ids, *ahead),
                text="".join(update.text for update in self._updates),
                passes=self.passes,
                result=result if self.finished else None,
            )
        )
        self._updates.clear()
