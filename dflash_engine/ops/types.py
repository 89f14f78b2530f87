"""The argument bundles of the operations."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

type Projection = Callable[[Tensor], Tensor]
"""[rows, in] to [rows, out]. One made by `Ops.pack` is called through that `Ops` alone."""


class Heads(NamedTuple):
    """The layout of a fused QKV row, and the per-head norms that come before the rotation."""

    queries: int
    kv: int
    size: int
    q_norm: Tensor | None
    k_norm: Tensor | None
    eps: float


class Convolution(NamedTuple):
    """One stage of DFlash2's convolution, which never crosses the edge of a block."""

    base: Tensor
    """[taps, hidden]"""
    dynamic: Tensor
    """[rows, taps, groups], added to `base` for each channel of a group."""
    block_size: int


class Requests(NamedTuple):
    """The fields of `StepInput` that place a step's rows."""

    slots: Tensor
    row_starts: Tensor
    keep: Tensor
    anchors: Tensor
    starts: Tensor | None
    budget: Tensor | None


class BlockShape(NamedTuple):
    max_length: int
    drafts: int
    mask_token_id: int
    size: int


class StepRows(NamedTuple):
    """Where a step's rows belong."""

    row_starts: Tensor
    """[batch]: each request's first feature row."""
    kept: Tensor
    """[batch]: how many of its rows become context."""
    lengths: Tensor
    """[batch]: its context rows once they have. This is also the anchor's position."""
    drafts: Tensor
    """[batch]: how many of its drafts the host will verify."""
    positions: Tensor
    """[batch, block]"""
    embeddings: Tensor
    """[batch, block, hidden]: the anchor, then masks."""


class Candidates(NamedTuple):
    """What a head offers for each draft slot, best first."""

    ids: Tensor | None
    """[batch, drafts, count]. None means the whole vocabulary, in id order."""
    scores: Tensor
    """[batch, drafts, count]: logits."""


class DraftSampling(NamedTuple):
    temperature: Tensor
    """[batch]; zero is greedy."""
    seeds: Tensor
    """[batch]"""
    positions: Tensor
    """[batch, drafts]: the position of each draft, which keys its noise."""

    def scale(self, scores: Tensor) -> Tensor:
        """`scores` [batch, drafts, count] over the temperature."""
        return scores / self.temperature[:, None, None].clamp(min=1e-5)


class Selection(NamedTuple):
    tokens: Tensor
    """[batch, drafts]"""
    scores: Tensor
    """[batch, drafts, count]: the candidates' scores given the earlier picks, before temperature."""
    confidence: Tensor | None = None
    """[batch, drafts], from a family that has a head for it."""


class Markov(NamedTuple):
    """DSpark's heads. The part of each product that the hidden state gives comes apart, as `drive`."""

    kind: str
    previous: Tensor
    """[vocab, rank]: the code of the token before."""
    following: Tensor
    """[head's rows, rank]"""
    mixer: Tensor | None
    """Gated: [rank, rank] on the code. rnn: [3 * rank, 2 * rank] on the state and the code."""
    trust: Tensor | None
    """[rank]: the confidence head's weights on the code."""
    d2t: Tensor | None


class Lattice(NamedTuple):
    """What LiLiCorr reads beside the block."""

    embeddings: Tensor
    """[batch, drafts, count, hidden]: the candidates'."""
    context: Tensor
    """[batch, hidden]: each request's newest context row."""
