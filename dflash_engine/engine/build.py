"""Sizes and assembles the built-in host."""

import logging

import torch

from dflash_engine.engine.proposer import Proposer
from dflash_engine.engine.rounds import Engine
from dflash_engine.engine.scheduler import Scheduler
from dflash_engine.runtime.contract import Capacity
from dflash_engine.runtime.load import DrafterWeights
from dflash_engine.settings import MOST_LENGTH, MOST_POOL_TOKENS
from dflash_engine.target.runner import TargetRunner

log = logging.getLogger(__name__)

_CPU_POOL_BYTES = 4 * 2**30
_GPU_POOL_SHARE = 0.5


def plan_capacity(
    runner: TargetRunner,
    drafter: DrafterWeights | None,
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
            token_bytes += drafter.token_bytes
        if on_gpu:
            torch.cuda.empty_cache()
        memory = int(torch.cuda.mem_get_info(runner.device)[0] * _GPU_POOL_SHARE) if on_gpu else _CPU_POOL_BYTES
        if on_gpu and runner.slot_bytes:
            # Recurrent state is held for every slot, and may take half.
            max_requests = min(max_requests, max(memory // 2 // runner.slot_bytes, 1))
            memory -= max_requests * runner.slot_bytes
        pool_tokens = min(max_requests * (max_length + block + page_size), memory // token_bytes, MOST_POOL_TOKENS)
    if pool_tokens < max_length:
        log.info("the length limit is %d tokens, which is what the K/V pool holds", pool_tokens)
    return Capacity(
        max_requests=max_requests,
        max_length=min(max_length, pool_tokens, MOST_LENGTH),
        pool_tokens=pool_tokens,
        page_size=page_size,
        max_step_rows=prefill_rows + max_requests * block,
    )


def build_engine(runner: TargetRunner, weights: DrafterWeights | None, capacity: Capacity, prefill_rows: int) -> Engine:
    proposer = None if weights is None else Proposer(weights, runner, capacity)
    if proposer is None:
        runner.allocate(capacity, 1)
        runner.capture([1])
    return Engine(runner, proposer, Scheduler(runner.pages, proposer, capacity.max_requests, prefill_rows))
