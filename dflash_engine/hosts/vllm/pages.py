"""Our pool has a page for each of vLLM's blocks, so it shares, evicts and reuses prefixes just as the target does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
from vllm.v1.core.kv_cache_planning import get_kv_cache_groups_from_builder
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from dflash_engine.errors import UsageError
from dflash_engine.runtime.contract import Capacity


def planned_groups(config: Any) -> list[Any]:
    """The groups of layers that vLLM's cache will have."""
    builder = get_kv_cache_config_builder(config)
    return get_kv_cache_groups_from_builder(builder, config, get_kv_cache_layer_configs(config))


def leading_group(groups: Sequence[Any]) -> int:
    """The group whose block table we follow: the one that keeps most of a request."""
    reaches = [
        float("inf") if issubclass(group.manager_cls, FullAttentionManager) else group.sliding_window_reach
        for group in groups
    ]
    if not any(reaches):
        raise UsageError("the target has no full or sliding attention, whose pages the drafter would follow")
    return reaches.index(max(reaches))


def capacity_for(config: Any, groups: Sequence[Any], blocks: int) -> Capacity:
    group = groups[leading_group(groups)]
    return Capacity(
        max_requests=config.scheduler_config.max_num_seqs,
        max_length=config.model_config.max_model_len,
        pool_tokens=blocks * group.block_size,
        page_size=group.block_size,
        host_pages=True,
        host_window=group.sliding_window_reach or None,
    )


def our_share(groups: Sequence[Any], token_bytes: int) -> float:
    """Of the memory that one block takes in both pools. vLLM's groups overlay one another."""
    ours = groups[leading_group(groups)].block_size * token_bytes
    return ours / (ours + max(group.page_size_bytes for group in groups))


def hold_back(config: Any, share: float, device: torch.device) -> Tensor | None:
    """Our share of the memory that is left for K/V. vLLM counts it as used, and we trade it for the pool."""
    if device.type != "cuda" or config.cache_config.kv_cache_memory_bytes:
        return None
    torch.cuda.empty_cache()
    (free, total), used = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
    budget = min(config.cache_config.resolved_gpu_memory_utilization * total - used, free)
    # vLLM also keeps room for its peak above what stays allocated, and this block would hide the target's.
    hidden_peak = torch.cuda.max_memory_allocated(device) - used
    return torch.empty(int(min(share * max(budget, 0) + hidden_peak, 0.9 * free)), dtype=torch.uint8, device=device)
