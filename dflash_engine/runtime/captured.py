"""The step under our own CUDA graphs: inputs are copied to fixed buffers, padded to a bucket and replayed."""

from bisect import bisect_left
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dflash_engine.runtime.contract import Proposal, StepInput, StepOutput
from dflash_engine.runtime.graphs import Graphs, batch_buckets
from dflash_engine.runtime.step import DraftStep


class CapturedStep:
    """A bucket holds one verify pass of rows for each request. A step with more rows, a long prefill, runs eagerly."""

    def __init__(self, step: DraftStep, host_pages: bool, graphs: Graphs[StepOutput]) -> None:
        shape, device, config = step.pool.shape, step.stored.device, step.model.config
        self._step, self._graphs, self._scratch = step, graphs, shape.slots
        self._buckets = batch_buckets(shape.slots)
        self._request_rows = step.draft_tokens + 1

        def full(value: int, *size: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.full((shape.slots, *size), value, dtype=dtype, device=device)

        self._features = full(0, self._request_rows, config.feature_size, dtype=step.model.norm.weight.dtype).flatten(
            0, 1
        )
        self._buffers = {name: full(0) for name in ("row_starts", "keep", "anchors", "seeds")}
        self._buffers |= {"slots": full(self._scratch), "temperature": full(0, dtype=torch.float32)}
        self._buffers["budget"] = full(config.block_size)
        if host_pages:
            self._buffers |= {"starts": full(0), "page_tables": full(0, shape.table_width, dtype=torch.int32)}
        self._live = 0
        self._budgeted = False
        for batch in reversed(self._buckets):
            for sampled in {False, step.sample_drafts}:
                graphs.capture((batch, sampled), partial(step, self._inputs(batch, sampled), shape.max_length))

    def _inputs(self, batch: int, sampled: bool) -> StepInput:
        fields = {name: buffer[:batch] for name, buffer in self._buffers.items()}
        inputs = StepInput(features=self._features[: batch * self._request_rows], **fields)
        return inputs if sampled else replace(inputs, temperature=None, seeds=None)

    def _load(self, inputs: StepInput) -> None:
        batch, buffers = len(inputs.slots), self._buffers
        given = {name: value[:batch] for name in buffers if (value := getattr(inputs, name)) is not None}
        if (tables := given.pop("page_tables", None)) is not None:
            width = min(tables.shape[1], buffers["page_tables"].shape[1])
            buffers["page_tables"][:batch, :width].copy_(tables[:, :width])
        torch._foreach_copy_([buffers[name][:batch] for name in given], list(given.values()))
        if batch < self._live:
            buffers["slots"][batch : self._live].fill_(self._scratch)
        if self._budgeted and inputs.budget is None:
            buffers["budget"].fill_(self._step.model.config.block_size)
        self._live, self._budgeted = batch, inputs.budget is not None

    def __call__(self, inputs: StepInput) -> StepOutput:
        batch, rows = len(inputs.slots), len(inputs.features)
        sampled = self._step.sample_drafts and inputs.temperature is not None
        bucket = self._buckets[bisect_left(self._buckets, batch)]
        self._load(inputs)
        if rows <= bucket * self._request_rows:
            self._features[:rows].copy_(inputs.features)
            out = self._graphs.replay((bucket, sampled))
        else:
            padded = replace(self._inputs(bucket, sampled), features=inputs.features)
            out = self._step(padded, self._step.pool.shape.max_length)

        def cut(x: Tensor | None) -> Tensor | None:
            return None if x is None else x[:batch]

        return StepOutput(
            tokens=out.tokens[:batch],
            lengths=out.lengths[:batch],
            proposal=out.proposal and Proposal(cut(out.proposal.ids), out.proposal.probs[:batch]),
            confidence=cut(out.confidence),
        )
