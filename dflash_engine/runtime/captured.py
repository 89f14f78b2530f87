"""The step under our own CUDA graphs: inputs are copied to fixed buffers, padded to a bucket and replayed."""

from bisect import bisect_left
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dflash_engine.runtime.contract import Proposal, StepInput, StepOutput
from dflash_engine.runtime.graphs import Replayer, batch_buckets
from dflash_engine.runtime.step import DraftStep


class StepBuffers:
    """Inputs at fixed addresses. Every request is padding until `load` says otherwise."""

    def __init__(self, step: DraftStep, host_pages: bool) -> None:
        shape, device, config = step.pool.shape, step.stored.device, step.model.config
        self._scratch, self._block = shape.slots, config.block_size
        self.request_rows = step.draft_tokens + 1

        def full(value: int, *size: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.full((shape.slots, *size), value, dtype=dtype, device=device)

        features = full(0, self.request_rows, config.feature_size, dtype=step.model.norm.weight.dtype)
        self.features = features.flatten(0, 1)
        self._buffers = {name: full(0) for name in ("row_starts", "keep", "anchors", "seeds")}
        self._buffers |= {"slots": full(self._scratch), "temperature": full(0, dtype=torch.float32)}
        self._buffers["budget"] = full(config.block_size)
        if host_pages:
            self._buffers |= {"starts": full(0), "page_tables": full(0, shape.table_width, dtype=torch.int32)}
        self._live = 0
        self._budgeted = False

    def inputs(self, batch: int, sampled: bool) -> StepInput:
        fields = {name: buffer[:batch] for name, buffer in self._buffers.items()}
        inputs = StepInput(features=self.features[: batch * self.request_rows], **fields)
        return inputs if sampled else replace(inputs, temperature=None, seeds=None)

    def load(self, inputs: StepInput) -> None:
        """Copies all but the features."""
        batch, buffers = len(inputs.slots), self._buffers
        given = {name: value[:batch] for name in buffers if (value := getattr(inputs, name)) is not None}
        if (tables := given.pop("page_tables", None)) is not None:
            width = min(tables.shape[1], buffers["page_tables"].shape[1])
            buffers["page_tables"][:batch, :width].copy_(tables[:, :width])
        torch._foreach_copy_([buffers[name][:batch] for name in given], list(given.values()))
        if batch < self._live:
            buffers["slots"][batch : self._live].fill_(self._scratch)
        if self._budgeted and inputs.budget is None:
            buffers["budget"].fill_(self._block)
        self._live, self._budgeted = batch, inputs.budget is not None


class CapturedStep:
    """A bucket holds one verify pass of rows for each request. A step with more rows, a long prefill, runs eagerly."""

    def __init__(self, step: DraftStep, host_pages: bool, graphs: Replayer[StepOutput]) -> None:
        self._step, self._graphs, self._buffers = step, graphs, StepBuffers(step, host_pages)
        self._buckets, self._bound = batch_buckets(step.pool.shape.slots), step.pool.shape.max_length
        for batch in reversed(self._buckets):
            for sampled in {False, step.takes_sampling}:
                graphs.capture((batch, sampled), partial(step, self._buffers.inputs(batch, sampled), self._bound))

    def __call__(self, inputs: StepInput) -> StepOutput:
        batch, rows, buffers = len(inputs.slots), len(inputs.features), self._buffers
        sampled = self._step.takes_sampling and inputs.temperature is not None
        bucket = self._buckets[bisect_left(self._buckets, batch)]
        buffers.load(inputs)
        if rows <= bucket * buffers.request_rows:
            buffers.features[:rows].copy_(inputs.features)
            out = self._graphs.replay((bucket, sampled))
        else:
            out = self._step(replace(buffers.inputs(bucket, sampled), features=inputs.features), self._bound)

        def cut(x: Tensor | None) -> Tensor | None:
            return None if x is None else x[:batch]

        return StepOutput(
            tokens=out.tokens[:batch],
            lengths=out.lengths[:batch],
            parents=cut(out.parents),
            survival=cut(out.survival),
            proposal=out.proposal and Proposal(cut(out.proposal.ids), out.proposal.probs[:batch]),
            confidence=cut(out.confidence),
        )
