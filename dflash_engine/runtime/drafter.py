"""The step layer: a drafter that owns its K/V, by slot."""

import logging
from dataclasses import replace
from typing import Any

import torch

from dflash_engine.attention.select import Choice
from dflash_engine.cache.pages import PageAllocator
from dflash_engine.checks import check_int
from dflash_engine.errors import UsageError
from dflash_engine.ops.types import Candidates
from dflash_engine.runtime.captured import CapturedStep, StepBuffers
from dflash_engine.runtime.contract import Capacity, StepInput, StepOutput
from dflash_engine.runtime.graphs import Graphs, Replayer
from dflash_engine.runtime.step import DraftStep
from dflash_engine.runtime.watchdog import Watchdog

log = logging.getLogger(__name__)

_PER_REQUEST = ("keep", "anchors", "temperature", "seeds", "budget", "starts", "page_tables")


class Drafter:
    """Made by `load_drafter`."""

    def __init__(self, step: DraftStep, capacity: Capacity, attention: Choice, settings: dict[str, Any]) -> None:
        self.model, self.config, self.pool = step.model, step.model.config, step.pool
        self.capacity = capacity
        self.attention_backend, self.passed_over = attention.name, attention.passed_over
        self.settings = {"attention_backend": attention.name, **settings}
        """What was chosen, as the options that pin it."""
        self.taps = self.config.target_layer_ids
        self.draft_tokens = step.draft_tokens
        planner = step.planner
        self.samples_drafts, self.grows_trees = step.sample_drafts, planner is not None and not planner.chain
        self.reads_history = planner is not None and planner.ranks is not None
        self.adapts = planner is not None and settings["draft_tokens"] is None
        """Whether the host should verify only the drafts whose `survival` pays for it."""
        self.scratch_slot = capacity.max_requests
        self._step = step
        self._watchdog = Watchdog(capacity.max_requests, step.stored.device, step.draft_tokens, step.planner)
        self._pages = PageAllocator(step.pool)
        self._reserved: dict[int, int] = {}
        self._captured: CapturedStep | None = None

    @property
    def used_pages(self) -> int:
        return self._pages.used_pages

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compiles the kernels that a step of any size needs. It changes no request's state."""
        if classes := self.model.ops.row_classes:
            buffers = StepBuffers(self._step, self.capacity.host_pages)
            for rows in classes:
                features = buffers.features.new_zeros((rows, self.config.feature_size))
                batch = min(max(rows // self.config.block_size, 1), self.capacity.max_requests)
                for sampled in {False, self._step.takes_sampling}:
                    inputs = replace(buffers.inputs(batch, sampled), features=features)
                    for variant in (inputs, replace(inputs, budget=None)):
                        self._step(variant, self.capacity.page_size)

    @torch.inference_mode()
    def capture(self, graphs: Replayer[StepOutput] | None = None) -> None:
        """Captures a CUDA graph for each batch bucket, which `step` then replays. It changes no request's state."""
        self._captured = CapturedStep(self._step, self.capacity.host_pages, graphs or Graphs(self._step.stored.device))

    def capture_if_it_pays(self) -> None:
        if not self._step.stored.is_cuda:
            return
        if self._step.backend.pays_for_bound:
            name = self.attention_backend
            log.warning("the draft step runs without CUDA graphs: in one, %s would always pay for max_length", name)
        else:
            self.capture()

    @torch.inference_mode()
    def reset(self, slot: int) -> None:
        """Forgets the slot's request and returns its pages. Call it when a request ends or is preempted."""
        check_int("slot", slot, 0, self.scratch_slot - 1)
        self._pages.release(slot)
        self._reserved.pop(slot, None)
        self._step.stored[slot].zero_()

    @torch.inference_mode()
    def reserve(self, slot: int, at_least: int, at_most: int) -> bool:
        """Gives the slot pages for its next step, after which it will hold from `at_least` to `at_most` rows.

        False means that the pool is too full: nothing was given, and the host should wait or preempt.
        """
        check_int("slot", slot, 0, self.scratch_slot - 1)
        if self.capacity.host_pages:
            raise UsageError("with host_pages the host allocates the pages, so there is nothing to reserve")
        self._reserved[slot] = max(at_most, self._reserved.get(slot, 0))
        return self._pages.reserve(slot, at_least, at_most)

    @torch.inference_mode()
    def step(self, inputs: StepInput) -> StepOutput:
        """Commits the kept rows and drafts for every request. A host may call it inside its own CUDA graph."""
        if inputs.features.is_cuda and torch.cuda.is_current_stream_capturing():
            return self.run(inputs)
        self._check(inputs)
        bound = min(max(self._reserved.values(), default=self._bound(inputs)), self._bound(inputs))
        out = self._step(inputs, bound) if self._captured is None else self._captured(inputs)
        self._watchdog.see(inputs)
        return out

    @torch.inference_mode()
    def run(self, inputs: StepInput) -> StepOutput:
        """`step` with no graph of ours and no dependence on host state, so that any recording of it can be replayed."""
        self._check(inputs)
        return self._step(inputs, self._bound(inputs))

    @torch.inference_mode()
    def ingest(self, inputs: StepInput) -> None:
        """Commits the kept rows and drafts nothing."""
        self._check(inputs)
        self._step.ingest(inputs)
        if self.reads_history:
            self._watchdog.see(inputs)

    @torch.inference_mode()
    def logits(self, inputs: StepInput, slots: int) -> Candidates:
        """`run`, as far as the first slots' logits over the head's whole vocabulary, before any walk."""
        self._check(inputs)
        return self._step.logits(inputs, self._bound(inputs), slots)

    def _bound(self, inputs: StepInput) -> int:
        if inputs.page_tables is None:
            return self.capacity.max_length
        return min(self.capacity.max_length, inputs.page_tables.shape[1] * self.capacity.page_size)

    def _check(self, inputs: StepInput) -> None:
        batch, features = len(inputs.slots), inputs.features
        if not 1 <= batch <= self.capacity.max_requests:
            raise UsageError(f"a step takes 1 to {self.capacity.max_requests} requests (max_requests), not {batch}")
        if features.shape[1:] != (self.config.feature_size,):
            wanted = f"[rows, {self.config.feature_size}], the taps {list(self.taps)} side by side"
            raise UsageError(f"features must be {wanted}, not {list(features.shape)}")
        if len(inputs.row_starts) not in (batch, batch + 1):
            raise UsageError(f"row_starts has {len(inputs.row_starts)} entries for {batch} slots")
        for name in _PER_REQUEST:
            if (value := getattr(inputs, name)) is not None and len(value) != batch:
                raise UsageError(f"{name} has {len(value)} entries for {batch} slots")
        if (inputs.temperature is None) != (inputs.seeds is None):
            raise UsageError("give temperature and seeds together, or neither")
        if {inputs.page_tables is not None, inputs.starts is not None} != {self.capacity.host_pages}:
            raise UsageError("give page_tables and starts in every step if Capacity.host_pages is set, else never")
