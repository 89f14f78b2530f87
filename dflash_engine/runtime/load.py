"""Puts a drafter together for a host."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from dflash_engine.attention.base import Workload
from dflash_engine.attention.select import backend_name, choose_backend
from dflash_engine.cache.pool import KVPool, PoolShape
from dflash_engine.checkpoints.files import Source
from dflash_engine.checkpoints.load import load_model, read_config
from dflash_engine.config import DrafterConfig
from dflash_engine.errors import CheckpointError, UsageError
from dflash_engine.models.drafter import DraftModel, attention_specs
from dflash_engine.models.sharding import obstacle, shard_model, sharding_pays
from dflash_engine.ops.plain import Ops
from dflash_engine.ops.select import ops_for
from dflash_engine.runtime.contract import Capacity, Target
from dflash_engine.runtime.drafter import Drafter
from dflash_engine.runtime.head import Head, with_own_tables
from dflash_engine.runtime.levers import count_drafts, draft_window, plans_nodes, resolve
from dflash_engine.runtime.planner import Planner
from dflash_engine.runtime.recipes import choose_recipe
from dflash_engine.runtime.step import CANDIDATES, PRUNED_CANDIDATES, DraftStep
from dflash_engine.settings import Speculation

log = logging.getLogger(__name__)


def drafter_dtype(target_dtype: torch.dtype) -> torch.dtype:
    """Drafters are trained in bfloat16, and their activations overflow float16."""
    return torch.bfloat16 if target_dtype == torch.float16 else target_dtype


def _windowed(config: DrafterConfig, speculation: Speculation, capacity: Capacity) -> DrafterConfig:
    limits = [limit for limit in (draft_window(config, speculation), capacity.host_window) if isinstance(limit, int)]
    if (limit := min(limits, default=None)) is None:
        return config
    return replace(config, windows=tuple(min(window or limit, limit) for window in config.windows))


def _pool_shape(config: DrafterConfig, capacity: Capacity, dtype: torch.dtype) -> PoolShape:
    return PoolShape(
        layers=tuple(spec.kind for spec in attention_specs(config)),
        dtype=dtype,
        page_size=capacity.page_size,
        slots=capacity.max_requests,
        max_length=capacity.max_length,
        tokens=capacity.pool_tokens,
        step_rows=None if capacity.host_pages else capacity.max_step_rows,
        block_rows=capacity.max_requests * config.block_size,
    )


def workload_for(
    config: DrafterConfig, capacity: Capacity, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device
) -> Workload:
    return Workload(
        specs=attention_specs(config),
        device=device,
        dtype=dtype,
        kv_dtype=kv_dtype,
        page_size=capacity.page_size,
        max_requests=capacity.max_requests,
        max_length=capacity.max_length,
        block_size=config.block_size,
    )


def pool_bytes(
    config: DrafterConfig,
    capacity: Capacity,
    dtype: torch.dtype,
    device: torch.device,
    speculation: Speculation | str = "auto",
    attention_backend: str = "AUTO",
) -> int:
    """What an unsharded drafter allocates for K/V and page tables beside a target of this dtype on this device."""
    speculation, dtype = Speculation.resolve(speculation), drafter_dtype(dtype)
    recipe = choose_recipe(speculation, dtype, device, attention_backend)
    return _pool_shape(_windowed(config, speculation, capacity), capacity, recipe.kv or dtype).nbytes


def check_target(config: DrafterConfig, hidden_size: int, vocab_size: int, num_layers: int) -> None:
    """Refuses a drafter that was made for a target of other sizes."""
    faults = [
        f"its {name} is {ours} but the target's is {theirs}"
        for name, ours, theirs in (
            ("hidden_size", config.hidden_size, hidden_size),
            ("target_hidden_size", config.target_hidden_size, hidden_size),
            ("vocab_size", config.vocab_size or vocab_size, vocab_size),
            ("num_target_layers", config.num_target_layers or num_layers, num_layers),
        )
        if ours != theirs
    ]
    if max(config.target_layer_ids) >= num_layers:
        faults.append(f"target_layer_ids names layer {max(config.target_layer_ids)} of a target with {num_layers}")
    if config.mask_token_id >= vocab_size:
        faults.append(f"mask_token_id is {config.mask_token_id} in a vocabulary of {vocab_size}")
    if faults:
        raise CheckpointError(f"the drafter was made for another target: {'; '.join(faults)}")


class DrafterWeights:
    """The first half of `load_drafter`, for a host that learns its capacity later or changes it."""

    def __init__(
        self,
        source: Source | DraftModel,
        target: Target,
        *,
        attention_backend: str = "AUTO",
        speculation: Speculation | str = "auto",
        overrides: Mapping[str, Any] | None = None,
        confidence: bool = False,
        trees: bool = False,
        shard: bool | None = None,
        ops: Ops | None = None,
    ) -> None:
        self._backend, self._confidence = backend_name(attention_backend), confidence
        speculation, dtype, device = Speculation.resolve(speculation), drafter_dtype(target.dtype), target.device
        config = source.config if isinstance(source, DraftModel) else read_config(source, overrides)
        check_target(config, target.hidden_size, target.vocab_size, target.num_layers)
        config, self._target = replace(config, vocab_size=target.vocab_size), target
        self._recipe = recipe = choose_recipe(speculation, dtype, device, attention_backend)
        log.info("drafter: %s, block of %d, %s", config.family, config.block_size, recipe)
        model = (
            source.to(device, dtype) if isinstance(source, DraftModel) else load_model(source, config, dtype, device)
        )
        layers = sum(weight.numel() for weight in model.layers.parameters())
        self.products = config.block_size * layers + config.draft_tokens * target.vocab_size * config.hidden_size
        """About how many multiplications one request's draft takes."""
        self._sharded = self._shard(model.requires_grad_(False), shard, recipe.weight_bytes(dtype))
        model.freeze(ops or ops_for(device, dtype, recipe.layers), recipe.layers)
        self.model, self._config, self._dtype = model, model.config, dtype
        self._target = with_own_tables(target, model)
        self._head = Head(self._target, model.ops, dtype, recipe.head)
        self._speculation = resolve(speculation, model, trees)
        self.draft_tokens = count_drafts(config, self._speculation)

    def _shard(self, model: DraftModel, wanted: bool | None, weight_bytes: float) -> bool:
        if (ranks := self._target.ranks) is None or wanted is False:
            return False
        reason = obstacle(model, ranks.size)
        if reason and wanted:
            raise UsageError(f"the drafter cannot be sharded: {reason}")
        if not reason and not wanted and not sharding_pays(model.config, ranks.size, weight_bytes):
            reason = "its all-reduces would take longer than sharding saves"
        if reason:
            log.info("every rank holds the whole drafter: %s", reason)
            return False
        shard_model(model, ranks)
        return True

    @property
    def token_bytes(self) -> int:
        """This rank's K/V for one token."""
        config = self._config
        return 2 * config.num_layers * config.num_kv_heads * config.head_dim * (self._recipe.kv or self._dtype).itemsize

    def _planner(self, slots: int, history: Tensor | None) -> Planner | None:
        """A chain with no text to look in or learn from is the family's own."""
        model, speculation = self.model, self._speculation
        if not plans_nodes(speculation) or (history is None and speculation.shape == "chain"):
            return None
        count = CANDIDATES if model.candidates == 1 else model.candidates or PRUNED_CANDIDATES
        sizes = slots, model.config.draft_tokens, min(count, self._target.vocab_size), model.paired
        chain, device = speculation.shape == "chain", self._target.device
        return Planner(model.ops.trees, sizes, self.draft_tokens, chain, speculation.lookup, history, device)

    def serve(self, capacity: Capacity, cuda_graphs: bool = True, history: Tensor | None = None) -> Drafter:
        """A drafter with a new, empty pool. It replaces any earlier one of these weights.

        `history` [max_requests, length] is where the host keeps each slot's tokens, for lookup and calibration.
        """
        model, target, speculation = self.model, self._target, self._speculation
        model.config = config = _windowed(self._config, speculation, capacity)
        workload = workload_for(config, capacity, self._dtype, self._recipe.kv or self._dtype, target.device)
        workload = replace(workload, out_dtype=model.ops.operand)
        choice = choose_backend(self._backend, workload, "drafter")
        pool = KVPool(_pool_shape(config, capacity, workload.kv_dtype), target.device)
        planner = self._planner(capacity.max_requests, history)
        drafts = self.draft_tokens if planner else min(self.draft_tokens, config.draft_tokens)
        rules = bool(speculation.sample_drafts), self._confidence, speculation.prune
        step = DraftStep(model, target, self._head, pool, choice.backend, drafts, *rules, planner)
        settings = asdict(speculation) | {
            "quantize": self._recipe.setting,
            "window": draft_window(self._config, speculation),
        }
        drafter = Drafter(step, capacity, choice, settings | ({"shard": self._sharded} if target.ranks else {}))
        log.info("these options pin the drafter's choices: %s", json.dumps(drafter.settings))
        drafter.warm_up()
        if cuda_graphs:
            drafter.capture_if_it_pays()
        return drafter


def load_drafter(
    source: Source | DraftModel,
    target: Target,
    capacity: Capacity,
    *,
    cuda_graphs: bool = True,
    history: Tensor | None = None,
    **options: Any,
) -> Drafter:
    """A drafter, ready to step, from a folder, a hub id or a network (which it takes over).

    `options` are those of `DrafterWeights`. A host that captures the step itself passes `cuda_graphs=False`.
    """
    return DrafterWeights(source, target, **options).serve(capacity, cuda_graphs, history)
