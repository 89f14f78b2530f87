"""From the block's hidden states to each slot's candidates, through the target's head or a cheap copy of it."""

import torch
from torch import Tensor

from dflash_engine.ops.linear import linear_of
from dflash_engine.ops.plain import Ops
from dflash_engine.ops.types import Candidates
from dflash_engine.runtime.contract import Target
from dflash_engine.settings import Precision

_SHORTLIST = 8
"""The fewest candidates of a cheap head that are scored again."""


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
            if self._cheap is not None and target.head_weight is not None:
                shortlist = count if self._exact else min(max(_SHORTLIST, 2 * count), target.vocab_size)
                return ops.rescored_candidates(hidden, slots, self._cheap, target.head_weight, shortlist, count)
        rows = hidden[:, slots.start : slots.stop].flatten(0, 1)
        # A host may pad its head with columns that are no tokens.
        logits = target.head(rows.to(target.dtype))[:, : target.vocab_size].unflatten(0, (len(hidden), len(slots)))
        return Candidates(None, logits.float()) if count is None else ops.top_candidates(logits, count)
