"""Chooses the nodes to propose: the drafter's candidates and a lookup in the text, weighed by what has passed."""

import torch
from torch import Tensor

from dflash_engine.ops.trees import SIGNS, Forecasts, Nodes, Text, TreeOps
from dflash_engine.ops.types import DraftSampling, StepRows
from dflash_engine.runtime.contract import StepInput

_PRIOR = (
    (2.0, 0.2, 0.55, 0.0, 1.55, 1.6, 0.6, -1.45, 1.25, 0.75, -0.1, 1.55, -1.25, 0.0, -1.6),
    (1.7, 0.2, 0.45, 0.55, 1.75, 1.45, 1.0, -1.5, 1.05, 0.95, -0.2, 2.0, -1.1, 2.3, -1.6),
)
"""The weights of `SIGNS` to start from, for greedy and for sampled requests, as fitted to a small DFlash drafter."""
_RATE = 0.01
_FULL_RATE_BATCH = 8
"""A larger batch moves the weights no further than this one does."""


class Planner:
    """`history` is the host's. Without it there is no lookup, and nothing to learn from."""

    def __init__(
        self,
        ops: TreeOps,
        sizes: tuple[int, int, int, bool],
        nodes: int,
        chain: bool,
        lookup: bool,
        history: Tensor | None,
        device: torch.device,
    ) -> None:
        """`sizes` is the slots, the block's drafts, each one's candidates, and whether they are scored in pairs."""
        slots, drafts, self.count, paired = sizes
        self._ops, self._nodes, self.chain, self._lookup = ops, nodes, chain, lookup and history is not None
        self._history, self.drafts = history, min(drafts, nodes)
        self.depths = min(nodes, 2 * drafts + 1) if self._lookup else self.drafts
        shape = slots + 1, self.depths, self.count + 1 if paired else 3, self.count + 2, len(SIGNS)
        self.state = Forecasts(
            weights=torch.tensor(_PRIOR, device=device),
            tokens=torch.zeros((*shape[:2], self.count + 1), dtype=torch.long, device=device),
            slopes=torch.zeros(shape, dtype=torch.float16, device=device),
            made=torch.tensor([-1, 0, 0], device=device).repeat(slots + 1, 1),
        )
        self._nothing = self.state.tokens[..., 0] - 1, self.state.made[:, 1].clone()
        self.ranks = None if history is None else self._nothing[0].clone()
        """[slots + 1, depths]: for each request of the last step, the result of `TreeOps.learn`."""

    def learn(self, inputs: StepInput, rows: StepRows) -> None:
        if self._history is not None and self.ranks is not None:
            text, batch = Text(self._history, inputs.slots, rows.lengths), len(inputs.slots)
            rate = _RATE * min(_FULL_RATE_BATCH / batch, 1.0)
            self.ranks[:batch] = self._ops.learn(text, rows.lengths - rows.kept, self.state, rate)

    def __call__(
        self, inputs: StepInput, rows: StepRows, ids: Tensor, pairs: Tensor, sampling: DraftSampling | None, bound: int
    ) -> Nodes:
        found = self._nothing[0][: len(ids)], self._nothing[1][: len(ids)]
        if self._history is not None and self._lookup:
            found = self._ops.look_up(Text(self._history, inputs.slots, rows.lengths), self.depths, bound)
        self.state.made[inputs.slots, :2] = torch.stack([rows.lengths, inputs.anchors], 1)
        tokens, chances = self._ops.forecast(ids, pairs, found, sampling, inputs.slots, self.state)
        return self._ops.grow(tokens, chances, self._nodes, self.chain)
