"""Sizes and assembles the built-in host."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch

from dflash_engine.checkpoints.files import Source
from dflash_engine.config import DrafterConfig
from dflash_engine.engine.rounds import Engine
from dflash_engine.engine.scheduler import Scheduler
from dflash_engine.runtime.contract import Capacity
from dflash_engine.runtime.load import load_drafter
from dflash_engine.settings import Speculation
from dflash_engine.target.runner import TargetRunner

log = logging.getLogger(__name__)

_CPU_POOL_BYTES = 4 * 2**30
_GPU_POOL_SHARE = 0.5
_CPU_VERIFY_ROWS = 32
"""Up to about here a CPU pass is bound by reading the weights. Beyond it, rejected rows cost more than drafts gain."""


def plan_capacity(
    runner: TargetRunner,
    drafter: DrafterConfig | None,
    max_requests: int,
    max_length: int,
    pool_tokens: int | None,
    prefill_rows: int,
) -> Capacity:
    """The length limit is cut to what the pool holds, so that a request that runs alone always finishes."""
    on_gpu = runner.device.type == "cuda"
    page_size, block = 64 if on_gpu else 16, drafter.draft_tokens + 1 if drafter else 1
    if pool_tokens is None:
        token_bytes = runner.token_bytes
        if drafter is not None:
            token_bytes += 2 * drafter.num_layers * drafter.num_kv_heads * drafter.head_dim * runner.dtype.itemsize
        if on_gpu:
            torch.cuda.empty_cache()
        memory = int(torch.cuda.mem_get_info(runner.device)[0] * _GPU_POOL_SHARE) if on_gpu else _CPU_POOL_BYTES
        if on_gpu and runner.slot_bytes:
            # Recurrent state is held for every slot, and may take half.
            max_requests = min(max_requests, max(memory // 2 // runner.slot_bytes, 1))
            memory -= max_requests * runner.slot_bytes
        pool_tokens = min(max_requests * (max_length + block + page_size), memory // token_bytes)
    if pool_tokens < max_length:
        log.info("the length limit is %d tokens, which is what the K/V pool holds", pool_tokens)
    return Capacity(
        max_requests=max_requests,
        max_length=min(max_length, pool_tokens),
        pool_tokens=pool_tokens,
        page_size=page_size,
        max_step_rows=prefill_rows + max_requests * block,
    )


def build_engine(
    runner: TargetRunner,
    source: Source | None,
    capacity: Capacity,
    prefill_rows: int,
    speculation: Speculation,
    attention_backend: str,
    overrides: Mapping[str, Any] | None,
) -> Engine:
    drafter = None
    if source is not None:
        drafter = load_drafter(
            source,
            runner.parts,
            capacity,
            attention_backend=attention_backend,
            speculation=speculation,
            overrides=overrides,
        )
    drafts = drafter.draft_tokens if drafter else 0
    runner.allocate(capacity, drafts + 1)
    runner.capture([drafts + 1] if runner.device.type == "cuda" else range(1, drafts + 2))
    scheduler = Scheduler(runner.pages, drafter, capacity.max_requests, prefill_rows)
    return Engine(runner, drafter, scheduler, _draft_policy(drafts, speculation, runner.device))


def _draft_policy(drafts: int, speculation: Speculation, device: torch.device) -> Callable[[int], int]:
    if speculation.draft_tokens is not None or speculation.shape != "auto" or device.type != "cpu":
        return lambda _: drafts
    return lambda requests: min(drafts, max(_CPU_VERIFY_ROWS // requests - 1, 0))
