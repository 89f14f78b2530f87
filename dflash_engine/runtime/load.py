"""Puts a drafter together for a host."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from dflash_engine.attention.base import Workload
from dflash_engine.attention.select import choose_backend
from dflash_engine.cache.pool import KVPool, PoolShape
from dflash_engine.checkpoints.files import Source
from dflash_engine.checkpoints.load import load_model, read_config
from dflash_engine.config import DrafterConfig
from dflash_engine.errors import CheckpointError
from dflash_engine.models.drafter import DraftModel, attention_specs
from dflash_engine.ops.plain import Ops
from dflash_engine.ops.select import ops_for
from dflash_engine.runtime.contract import Capacity, Target
from dflash_engine.runtime.drafter import Drafter
from dflash_engine.runtime.head import Head
from dflash_engine.runtime.recipes import choose_recipe
from dflash_engine.runtime.step import DraftStep
from dflash_engine.settings import Speculation

log = logging.getLogger(__name__)


def drafter_dtype(target_dtype: torch.dtype) -> torch.dtype:
    """Drafters are trained in bfloat16, and their activations overflow float16."""
    return torch.bfloat16 if target_dtype == torch.float16 else target_dtype


def _windowed(config: DrafterConfig, speculation: Speculation) -> DrafterConfig:
    if not isinstance(limit := speculation.window, int):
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


def pool_bytes(
    config: DrafterConfig,
    capacity: Capacity,
    dtype: torch.dtype,
    device: torch.device,
    speculation: Speculation | str = "auto",
    attention_backend: str = "AUTO",
) -> int:
    """What `load_drafter` will allocate for K/V and page tables beside a target of this dtype on this device."""
    speculation, dtype = Speculation.resolve(speculation), drafter_dtype(dtype)
    recipe = choose_recipe(speculation, dtype, device, attention_backend)
    return _pool_shape(_windowed(config, speculation), capacity, recipe.kv or dtype).nbytes


def check_target(config: DrafterConfig, hidden_size: int, vocab_size: int, num_layers: int) -> None:
    """Refuses a drafter that was made for a target of other sizes."""
    faults = [
        f"its {name} is {ours} but the target's is {theirs}"
        for name, ours, theirs in (
            ("hidden_size", config.hidden_size, hidden_size),
            ("target_hidden_size", config.target_hidden_size, hidden_size),
            ("vocab_size", config.vocab_size, vocab_size),
            ("num_target_layers", config.num_target_layers or num_layers, num_layers),
        )
        if ours != theirs
    ]
    if max(config.target_layer_ids) >= num_layers:
        faults.append(f"target_layer_ids names layer {max(config.target_layer_ids)} of a target with {num_layers}")
    if faults:
        raise CheckpointError(f"the drafter was made for another target: {'; '.join(faults)}")


def load_drafter(
    source: Source | DraftModel,
    target: Target,
    capacity: Capacity,
    *,
    attention_backend: str = "AUTO",
    speculation: Speculation | str = "auto",
    overrides: Mapping[str, Any] | None = None,
    confidence: bool = False,
    cuda_graphs: bool = True,
    ops: Ops | None = None,
) -> Drafter:
    """A drafter, ready to step, from a folder, a hub id or a network (which it takes over).

    A host that captures the step in graphs of its own passes `cuda_graphs=False`. `ops` replaces the device's kernels.
    """
    speculation, dtype, device = Speculation.resolve(speculation), drafter_dtype(target.dtype), target.device
    config = source.config if isinstance(source, DraftModel) else read_config(source, overrides)
    check_target(config, target.hidden_size, target.vocab_size, target.num_layers)
    config = _windowed(config, speculation)
    recipe = choose_recipe(speculation, dtype, device, attention_backend)
    log.info("drafter: %s, block of %d, %s", config.family, config.block_size, recipe)
    ops = ops or ops_for(device, dtype, recipe.layers)
    workload = Workload(
        specs=attention_specs(config),
        device=device,
        dtype=dtype,
        kv_dtype=recipe.kv or dtype,
        page_size=capacity.page_size,
        max_requests=capacity.max_requests,
        max_length=capacity.max_length,
        block_size=config.block_size,
        out_dtype=ops.operand,
    )
    backend_name, backend = choose_backend(attention_backend, workload, "drafter")

    model = source.to(device, dtype) if isinstance(source, DraftModel) else load_model(source, config, dtype, device)
    model.config = config
    model.freeze(ops, recipe.layers)
    draft_tokens = min(speculation.draft_tokens or config.draft_tokens, config.draft_tokens)
    if draft_tokens < (speculation.draft_tokens or 0):
        log.warning(
            "draft_tokens=%d is cut to %d, all that this drafter's block gives", speculation.draft_tokens, draft_tokens
        )
    sample_drafts = model.samples_well if speculation.sample_drafts is None else speculation.sample_drafts
    head, pool = (
        Head(target, model.ops, dtype, recipe.head),
        KVPool(_pool_shape(config, capacity, workload.kv_dtype), device),
    )
    step = DraftStep(model, target, head, pool, backend, draft_tokens, sample_drafts, confidence)
    drafter = Drafter(step, capacity, backend_name)
    drafter.warm_up()
    if cuda_graphs and device.type == "cuda":
        if backend.pays_for_bound:
            log.warning(
                "the draft step runs without CUDA graphs: in one, %s would always pay for max_length", backend_name
            )
        else:
            drafter.capture()
    return drafter
