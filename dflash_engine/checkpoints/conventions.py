"""Conventions that a change of the weights can express, so that no kernel has to know of them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from dflash_engine.config import DrafterConfig


def _channel_order(config: DrafterConfig) -> Tensor:
    """A head's channels, so that each rotated pair lies half a head apart."""
    size, channels = config.rotary_dim, torch.arange(config.head_dim)
    low, high = channels[:size].view(-1, 2).T if config.rope_interleaved else channels[:size].view(2, -1)
    still_low, still_high = channels[size:].view(2, (config.head_dim - size) // 2)
    return torch.cat([low, still_low, high, still_high])


def fold_conventions(tensors: Mapping[str, Tensor], config: DrafterConfig, rotary_scale: float) -> None:
    """Changes `tensors` in place. The network scales every channel by `rotary_scale`, rotated or not."""
    order = _channel_order(config)
    gains = torch.where(order < config.rotary_dim, 1.0, 1 / rotary_scale)
    reordered = config.rope_interleaved or config.rotary_dim < config.head_dim
    for name, x in tensors.items():
        in_layer = name.startswith("layers.")
        if config.offset_norms and name.endswith("norm.weight") and (in_layer or name == "norm.weight"):
            x += 1
        part = name.split(".")[3] if in_layer and ".self_attn." in name else None
        if part == "v_proj" and config.attention_value_scale != 1:
            x *= config.attention_value_scale
        if reordered and part in ("q_proj", "k_proj", "q_norm", "k_norm"):
            heads = x.view(-1, config.head_dim, x[0].numel())
            last = part.endswith("norm") == config.qk_norm
            heads.copy_(heads[:, order] * (gains.to(x.device)[:, None] if last else 1))
