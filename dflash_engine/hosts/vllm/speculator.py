"""The drafter in a vLLM worker."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dflash_engine.hosts.options import drafter_options
from dflash_engine.hosts.vllm import metrics
from dflash_engine.hosts.vllm.config import log_through_vllm, source_of
from dflash_engine.hosts.vllm.seam import check_overrides, using_seam
from dflash_engine.hosts.vllm.steps import DraftLogits, step_input
from dflash_engine.runtime.drafter import Drafter
from dflash_engine.runtime.load import DrafterWeights

with using_seam():
    from vllm.distributed.parallel_state import graph_capture
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

    from dflash_engine.hosts.vllm import pages
    from dflash_engine.hosts.vllm.target import target_of

log = logging.getLogger(__name__)


class Speculator(DraftModelSpeculator):
    """It holds no state by request: K/V lies in pages that vLLM's tables name, and each step says where it starts."""

    @using_seam()
    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device)
        self._history = req_states.all_token_ids.gpu
        log_through_vllm()
        self.use_acceptance_estimator = False
        self.drafter: Drafter | None = None
        self._held_back: Tensor | None = None
        self._logits: DraftLogits | None = None
        self._graphs = False

    @using_seam()
    def load_draft_model(self, target_model: nn.Module, target_attn_layer_names: set[str]) -> nn.Module:
        spec, options = self.speculative_config, drafter_options(self.speculative_config.speculator_options)
        options["speculation"] = replace(
            options["speculation"], draft_tokens=self.num_speculative_steps, sample_drafts=self.use_draft_logits
        )
        if self.dp_size > 1 or spec.draft_tensor_parallel_size:
            options.setdefault("shard", self.dp_size == 1 and spec.draft_tensor_parallel_size > 1)
        self._target = target_of(target_model, self.vllm_config.model_config, self.device)
        with torch.no_grad():
            self._weights = DrafterWeights(
                source_of(spec), self._target, confidence=self.enable_adaptive_verification, **options
            )
        taps = self._weights.model.config.target_layer_ids
        self._taps = [sorted(set(taps)).index(tap) for tap in taps]
        if self.vllm_config.kv_transfer_config is not None:
            log.warning("a prefix that a K/V connector restores has no draft K/V, so fewer of its drafts pass")
        return self._weights.model

    def draft_logits_spec(self, vllm_config: Any) -> tuple[torch.dtype, float]:
        return torch.float32, -torch.inf

    def _serve(self, groups: list[Any], blocks: int) -> Drafter:
        self.drafter = None  # Its pool goes before the next comes.
        self._group = pages.leading_group(groups)
        self.drafter = self._weights.serve(
            pages.capacity_for(self.vllm_config, groups, blocks), cuda_graphs=False, history=self._history
        )
        return self.drafter

    @using_seam()
    def set_attn(self, model_state: Any, kv_cache_config: Any, block_tables: Any, *others: Any, **named: Any) -> None:
        """vLLM may call it with a small cache first, to measure the graphs."""
        super().set_attn(model_state, kv_cache_config, block_tables, *others, **named)
        self._held_back, groups = None, kv_cache_config.kv_cache_groups
        torch.cuda.empty_cache()
        drafter = self._serve(groups, kv_cache_config.num_blocks)
        if self.draft_logits is not None:
            self._logits = self._logits or DraftLogits(self.draft_logits.values)
        size, share = drafter.pool.shape.nbytes / 2**30, pages.our_share(groups, self._weights.token_bytes)
        log.info("the drafter's pool takes %.2f GiB, which is %.1f%% of all K/V memory", size, 100 * share)
        if self._target.ranks is None or self._target.ranks.rank == 0:
            metrics.publish(drafter, self.dp_rank)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        self._graphs = cudagraph_mode.name != "NONE" and not self.speculative_config.enforce_eager

    def capture(self) -> None:
        if self.drafter is not None and self._graphs:
            # vLLM's own all-reduce must learn the addresses in a graph.
            with graph_capture(self.device) if self._target.ranks else nullcontext():
                self.drafter.capture_if_it_pays()

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor],
        num_sampled: Tensor,
        num_rejected: Tensor,
        last_sampled: Tensor,
        next_prefill_tokens: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        *,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **others: Any,
    ) -> Tensor:
        drafter, count = self.drafter or self._serve_for_profile(), input_batch.num_reqs
        tables = self._no_pages(count) if dummy_run else self.block_tables.input_block_tables[self._group]
        taps = [aux_hidden_states[index] for index in self._taps]
        sampling = (temperature, seeds) if self.use_draft_logits else None
        inputs = step_input(input_batch, taps, num_rejected, last_sampled, tables, sampling)
        if dummy_run:
            inputs = replace(inputs, slots=torch.full_like(inputs.slots, drafter.scratch_slot))
        if num_speculative_tokens == 0:
            drafter.ingest(inputs)
            return self.draft_tokens[:count]
        out = drafter.step(inputs)
        if self._logits is not None and not dummy_run:
            self._logits.write(inputs, out)
        if out.confidence is not None:
            self.draft_token_confidence_probs[:count] = out.confidence
        return out.tokens

    def _no_pages(self, count: int) -> Tensor:
        return torch.zeros((count, 1), dtype=torch.int32, device=self.device)

    @using_seam()
    def _serve_for_profile(self) -> Drafter:
        """vLLM's first step comes before its cache, and what that step leaves allocated is taken off the cache."""
        groups = pages.planned_groups(self.vllm_config)
        drafter = self._serve(groups, 1)
        share = pages.our_share(groups, self._weights.token_bytes)
        self._held_back = pages.hold_back(self.vllm_config, share, self.device)
        return drafter

    def shutdown(self) -> None:
        super().shutdown()
        self.drafter = None


check_overrides(Speculator, DraftModelSpeculator)
