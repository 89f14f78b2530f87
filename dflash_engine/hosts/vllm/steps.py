"""vLLM's tensors to the step's, and back. No function here reads the device or loops over requests."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dflash_engine.runtime.contract import StepInput, StepOutput


def step_input(
    batch: Any,
    taps: Sequence[Tensor],
    rejected: Tensor,
    last_sampled: Tensor,
    tables: Tensor,
    sampling: tuple[Tensor, Tensor] | None,
) -> StepInput:
    """`batch` is vLLM's `InputBatch`. `last_sampled` and `sampling`, temperatures and seeds, are indexed by slot."""
    count = batch.num_reqs
    slots, row_starts = batch.idx_mapping[:count], batch.query_start_loc[: count + 1]
    rows = row_starts.diff()
    # Not from the positions, which repeat in an image.
    starts = batch.seq_lens[:count] - rows
    return StepInput(
        slots=slots,
        features=torch.cat([tap[: batch.num_tokens] for tap in taps], 1),
        row_starts=row_starts,
        keep=rows - rejected[:count],
        anchors=last_sampled.view(-1).index_select(0, slots),
        page_tables=tables[:count],
        starts=starts,
        temperature=sampling and sampling[0].index_select(0, slots),
        # New noise in each round: block verification has looked at the drafts after a rejected one.
        seeds=sampling and sampling[1].index_select(0, slots) + starts,
    )


class DraftLogits:
    """Keeps vLLM's float32 table [slots, drafts, vocab], which starts as -inf, equal to each slot's proposal."""

    def __init__(self, values: Tensor) -> None:
        self._values, self._drafts = values, torch.arange(values.shape[1], device=values.device)[:, None]
        self._written: Tensor | None = None

    def write(self, inputs: StepInput, out: StepOutput) -> None:
        """vLLM divides the logits by the temperature, so they are multiplied by it here."""
        assert out.proposal is not None and inputs.temperature is not None
        ids, probs, slots = out.proposal.ids, out.proposal.probs, inputs.slots.long()
        columns = torch.arange(probs.shape[2], device=probs.device) if ids is None else ids
        # A sick drafter's NaN would pass its draft unchecked. A point mass is always verified rightly.
        probs = torch.where(probs.isnan(), columns == out.tokens[..., None], probs)
        logits = probs.log_().mul_(inputs.temperature.clamp(min=1e-5)[:, None, None])
        if ids is None:
            self._values[slots] = logits
            return
        if self._written is None:
            self._written = ids.new_zeros((len(self._values), *ids.shape[1:]))
        self._values[slots[:, None, None], self._drafts, self._written[slots]] = torch.full_like(logits, -torch.inf)
        self._values[slots[:, None, None], self._drafts, ids] = logits
        self._written[slots] = ids
