"""Published drafters' shapes, with random weights, and the least time that a step on them can take."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dflash_engine import DrafterConfig, DraftModel, Target, build_model
from dflash_engine.config import LILICORR_KEYS

_QWEN3_8B = DrafterConfig(
    family="dflash",
    hidden_size=4096,
    target_hidden_size=4096,
    intermediate_size=12288,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    vocab_size=151936,
    block_size=16,
    mask_token_id=151669,
    target_layer_ids=(1, 9, 17, 25, 33),
    causal=(False,) * 5,
    windows=(None,) * 5,
    rope_theta=1e6,
)
_LATTICE: dict[str, Any] = dict(zip(LILICORR_KEYS, (8, 1024, 2, 8, 1024, 2.0, 1e-4, 8.0), strict=True))
SHAPES = {
    "qwen3-8b": _QWEN3_8B,
    "qwen3.8-27b": replace(
        _QWEN3_8B,
        family="dflash2",
        hidden_size=5120,
        target_hidden_size=5120,
        intermediate_size=17408,
        vocab_size=248320,
        block_size=8,
        windows=(2048,) * 5,
        conv_kernel_size=2,
        conv_group_size=16,
        selector_rank=256,
        selector_top_k=16,
    ),
    "dspark-8b": replace(_QWEN3_8B, family="dspark", block_size=7, shifted=True, markov_rank=256, confidence_head=True),
    "laguna-xs": replace(
        _QWEN3_8B,
        family="laguna",
        hidden_size=2048,
        target_hidden_size=2048,
        intermediate_size=8192,
        num_heads=64,
        vocab_size=100352,
        mask_token_id=12,
        causal=(True,) * 5,
        windows=(512,) * 5,
    ),
    "lilicorr": replace(
        _QWEN3_8B,
        family="lilicorr",
        num_kv_heads=2,
        vocab_size=131072,
        mask_token_id=990,
        block_size=8,
        target_layer_ids=(1, 18, 35, 51, 68, 85),
        windows=(1024,) * 5,
        attention_sinks=True,
        conv_kernel_size=2,
        conv_group_size=16,
        **_LATTICE,
    ),
}
COMPARED = ("qwen3-8b", "qwen3.8-27b")
"""The shapes whose families the baseline has."""


def random_model(config: DrafterConfig, device: torch.device) -> DraftModel:
    """The same bfloat16 weights at every call."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = build_model(config).bfloat16().requires_grad_(False)
    for parameter in model.to_empty(device=device).parameters():
        parameter.normal_(*((0, parameter.shape[1] ** -0.5) if parameter.dim() == 2 else (1, 0.1)))
    return model


def random_target(config: DrafterConfig, device: torch.device) -> Target:
    shape = 2, config.vocab_size, config.hidden_size
    embed, head = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, 0.02)
    return Target.from_weights(embed, head, max(config.target_layer_ids) + 1)


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops: float
    """In bfloat16. fp8 is taken as twice that."""


_FORMATS = {None: (2, 2, 2, 1), "int8": (1, 1, 2, 1), "fp8": (1, 0.5, 1, 2), "int4": (0.5, 0.5, 1, 2)}
"""Bytes of a layer's weight, a head's weight and a K/V element, and the rate of products over bfloat16's."""


def roofline(config: DrafterConfig, precision: str | None, batch: int, context: int, ceilings: Ceilings) -> float:
    """Seconds: for the layers, the head and attention in turn, the longer of reading and multiplying."""
    layer_bytes, head_bytes, kv_bytes, rate = _FORMATS[precision]
    hidden, q, kv = config.hidden_size, config.num_heads * config.head_dim, 2 * config.num_kv_heads * config.head_dim
    weights = hidden * (config.feature_size + config.num_layers * (2 * q + 2 * kv + 3 * config.intermediate_size))
    head, rows = hidden * config.vocab_size, batch * config.block_size
    keys = sum(min(context, window or context) for window in config.windows)
    stages = [
        (weights * layer_bytes, 2 * rows * weights / rate),
        (head * head_bytes, 2 * rows * head / rate),
        (batch * keys * kv * kv_bytes, 4 * rows * keys * q),
    ]
    return sum(max(read / ceilings.bytes_per_second, work / ceilings.flops) for read, work in stages)
