"""From the block's hidden states to each slot's candidates, through the target's head or a cheap copy of it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_engine.models.drafter import DraftModel
from dflash_engine.ops.linear import linear_of
from dflash_engine.ops.plain import Ops
from dflash_engine.ops.types import Candidates
from dflash_engine.runtime.contract import Target
from dflash_engine.settings import Precision

_SHORTLIST = 8
"""The fewest candidates of a cheap head that are scored again."""


def with_own_tables(target: Target, model: DraftModel) -> Target:
    """`target` with the embedding and the head that `model` ships. A copy of the target's own is dropped."""

    def copies(own: Tensor, theirs: object) -> bool:
        return isinstance(theirs, Tensor) and torch.equal(own, theirs[: target.vocab_size].to(own.dtype))

    embed, head = (None if table is None else table.weight for table in (model.embed_tokens, model.lm_head))
    model.embed_tokens = model.lm_head = None
    # Ranks must decide alike, and a host's shard says nothing of the others.
    if embed is not None and not copies(embed, target.embed):
        target = replace(target, embed=embed)
    if head is not None and (target.head_start is not None or not copies(head, target.head_weight)):
        parts = {"head": partial(F.linear, weight=head), "head_weight": head, "head_start": None}
        target = replace(target, **parts, vocab_size=len(head), dtype=head.dtype)
    return target


class Head:
    def __init__(self, target: Target, ops: Ops, dtype: torch.dtype, precision: Precision | None) -> None:
        self._target, self._ops = target, ops
        self._cheap, self._exact = None, precision is None
        free = ops.packs_in_place and target.dtype == torch.bfloat16
        if target.head_weight is not None and (precision is not None or free):
            self._cheap = ops.pack(linear_of(target.head_weight[: target.vocab_size].to(dtype)), precision)

    def __call__(self, hidden: Tensor, slots: range, count: int | None) -> Candidates:
        """The `count` best tokens, or all if None, for these `slots` of `hidden` [batch, block, _]."""
        target, ops = self._target, self._ops
        if count is not None:
            count = min(count, target.vocab_size)
            if self._cheap is not None and (weight := target.head_weight) is not None:
                size = min(len(weight), target.vocab_size)
                shortlist = min(count if self._exact else max(_SHORTLIST, 2 * count), size)
                found = ops.rescored_candidates(hidden, slots, self._cheap, weight, shortlist, min(count, size))
                return self._join_shards(found, count)
        rows = hidden[:, slots.start : slots.stop].flatten(0, 1)
        # A host may pad its head with columns that are no tokens.
        logits = target.head(rows.to(target.dtype))[:, : target.vocab_size].unflatten(0, (len(hidden), len(slots)))
        return Candidates(None, logits.float()) if count is None else ops.top_candidates(logits, count)

    def log_probs(self, hidden: Tensor, slots: range, count: int, adjust: Callable[[Tensor], Tensor]) -> Candidates:
        """The `count` best tokens, by their log-probability over the whole vocabulary."""
        target, weight = self._target, self._target.head_weight
        if self._exact or self._cheap is None or weight is None or target.head_start is not None:
            logits = adjust(self(hidden, slots, None).scores)
            scores, ids = logits.topk(count)
            return Candidates(ids, scores - logits.logsumexp(2, keepdim=True))
        rows = hidden[:, slots.start : slots.stop]
        rough = self._cheap(rows.flatten(0, 1)).unflatten(0, rows.shape[:2])
        ids = self._ops.top_candidates(rough, min(max(_SHORTLIST, 2 * count), target.vocab_size)).ids
        assert ids is not None
        exact = (weight[ids].float() @ rows[..., None].float())[..., 0]
        total = adjust(rough.float().scatter_(2, ids, exact)).logsumexp(2, keepdim=True)
        scores, order = exact.topk(count)
        return Candidates(ids.gather(2, order), adjust(scores) - total)

    def _join_shards(self, own: Candidates, count: int) -> Candidates:
        """Ranks exchange their best tokens, not their logits."""
        start, ranks = self._target.head_start, self._target.ranks
        if start is None or ranks is None or own.ids is None:
            return own
        pairs = torch.stack([(own.ids + start).float(), own.scores])
        if missing := count - pairs.shape[3]:
            pairs = F.pad(pairs, (0, missing), value=-torch.inf)
        ids, scores = ranks.gather(pairs).movedim(0, 3).flatten(3)
        scores, order = scores.topk(count)
        return Candidates(ids.gather(2, order).clamp(min=0).long(), scores)
