"""What a host gives the drafter, and what it gets back. `docs/hosts.md` states the rules."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_engine.checks import check_int
from dflash_engine.ranks import Ranks
from dflash_engine.settings import MOST_LENGTH, MOST_POOL_TOKENS, MOST_REQUESTS


@dataclass(frozen=True, kw_only=True)
class Target:
    """The parts of the target that a drafter borrows, and the sizes that it is checked against."""

    embed: Tensor | Callable[[Tensor], Tensor]
    """The embedding table [vocab, hidden], or a function from ids to its rows, before any scale or norm."""
    head: Callable[[Tensor], Tensor]
    """[rows, hidden] to logits [rows, vocab], before any scale or cap."""
    hidden_size: int
    vocab_size: int
    num_layers: int
    dtype: torch.dtype
    device: torch.device
    embedding_scale: float = 1.0
    """What the target multiplies its embedding by."""
    head_weight: Tensor | None = None
    """The head's dense weights [vocab, hidden], if it has them and no bias. They allow a cheaper copy."""
    head_start: int | None = None
    """If `head_weight` is this rank's shard, without padding: the token of its first row."""
    ranks: Ranks | None = None
    """For a tensor-parallel target. Every rank makes the same calls, and gets the same drafts."""

    @classmethod
    def from_weights(cls, embed: Tensor, head: Tensor, num_layers: int, embedding_scale: float = 1.0) -> Self:
        """For a target whose embedding and head are dense tensors [vocab, hidden]."""
        return cls(
            embed=embed,
            head=partial(F.linear, weight=head),
            head_weight=head,
            hidden_size=embed.shape[1],
            vocab_size=embed.shape[0],
            num_layers=num_layers,
            dtype=embed.dtype,
            device=embed.device,
            embedding_scale=embedding_scale,
        )


@dataclass(frozen=True, kw_only=True)
class Capacity:
    max_requests: int
    max_length: int
    pool_tokens: int
    """Context rows for all requests together."""
    page_size: int = 64
    max_step_rows: int | None = None
    """The most feature rows in one step. Stating it shrinks the pool of sliding layers."""
    host_pages: bool = False
    """The host allocates the pages: every step carries its tables, and `pool_tokens` is its own pool's size."""
    host_window: int | None = None
    """If the host's tables keep only so many tokens of a request, the drafter looks no further back."""

    def __post_init__(self) -> None:
        check_int("max_requests", self.max_requests, 1, MOST_REQUESTS)
        check_int("max_length", self.max_length, 1, MOST_LENGTH)
        check_int("pool_tokens", self.pool_tokens, 1, MOST_POOL_TOKENS)
        check_int("page_size", self.page_size, 1, 4096)
        for name in ("max_step_rows", "host_window"):
            if (value := getattr(self, name)) is not None:
                check_int(name, value, 1)


@dataclass(frozen=True, kw_only=True)
class StepInput:
    """One step for `batch` requests, prefill chunks and decodes alike. Every tensor is on the drafter's device."""

    slots: Tensor
    """[batch]. A padding request names `Drafter.scratch_slot`, and its other entries are ignored."""
    features: Tensor
    """[rows, taps * hidden]: the target's taps for the rows that it just ran. Rows of no request are ignored."""
    row_starts: Tensor
    """[batch] or [batch + 1]: each request's first row."""
    keep: Tensor
    """[batch]: how many of its rows, from the first, are committed."""
    anchors: Tensor
    """[batch]: the token after the last committed row."""
    temperature: Tensor | None = None
    """[batch], with `seeds`. None drafts greedily for all."""
    seeds: Tensor | None = None
    budget: Tensor | None = None
    """[batch]: the most drafts that the host will verify. The block's later slots are then masked out."""
    page_tables: Tensor | None = None
    """With host pages, int32 [batch, width]: each request's pages."""
    starts: Tensor | None = None
    """With host pages, [batch]: how many tokens precede each request's first row."""


@dataclass(frozen=True)
class Proposal:
    """The distribution that each draft was drawn from."""

    ids: Tensor | None
    """[batch, drafts, count]; None means the whole vocabulary, in id order."""
    probs: Tensor
    """float32 [batch, drafts, count]. A greedy request's rows mean nothing."""


@dataclass(frozen=True, kw_only=True)
class StepOutput:
    """On CUDA these are the graph's own buffers: read or copy them before the next step."""

    tokens: Tensor
    """int64 [batch, drafts], always valid ids."""
    lengths: Tensor
    """[batch]: how many of them are worth verifying."""
    parents: Tensor | None = None
    """[batch, drafts], for a host that takes trees: 0 is the anchor and i + 1 is draft i. None is a chain."""
    survival: Tensor | None = None
    """float32 [batch, drafts], falling: each draft's calibrated chance to pass. Any prefix of the drafts is a tree."""
    proposal: Proposal | None = None
    """None means that the drafts were not sampled."""
    confidence: Tensor | None = None
    """float32 [batch, drafts], if the host asked: a confidence head's estimate, or the likeliest token's chance."""
