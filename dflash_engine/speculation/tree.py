"""A request's drafts, as a host holds them. A chain is a tree with one branch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from torch import Tensor


@dataclass(frozen=True)
class Tree:
    """In a verify pass, row 0 is the anchor and row i + 1 is `tokens[i]`."""

    tokens: list[int] = field(default_factory=list)
    parents: Sequence[int] | None = None
    """Each token's parent row, which comes before it. None is a chain."""
    survival: Sequence[float] = ()
    """Each token's chance of passing, falling."""
    proposal: tuple[Tensor | None, Tensor] | None = None
    """For a sampled chain, the ids and probabilities [drafts, count] that it was drawn from."""

    def cut(self, count: int) -> Self:
        return type(self)(
            self.tokens[:count], self.parents and self.parents[:count], self.survival[:count], self.proposal
        )

    @cached_property
    def paths(self) -> list[list[int]]:
        """For each row, the rows from the anchor's to it."""
        paths = [[0]]
        for row, parent in enumerate(self.parents or range(len(self.tokens)), 1):
            paths.append([*paths[parent], row])
        return paths

    def child(self, row: int, token: int) -> int | None:
        """The row that holds `token` after `row`."""
        pairs = enumerate(zip(self.parents or range(len(self.tokens)), self.tokens, strict=True), 1)
        return next((child for child, pair in pairs if pair == (row, token)), None)


NO_DRAFTS = Tree()
