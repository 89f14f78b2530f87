"""Rotary frequencies from a drafter's own settings, never the target's."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_engine.config import DrafterConfig


def rotary_frequencies(config: DrafterConfig) -> tuple[Tensor, float]:
    """Radians a position, float32 [head_dim / 2], and the factor on cos and sin."""
    frequencies, scale = _scaled(config)
    # Channels that do not rotate turn at no speed.
    turning = frequencies[: int(config.head_dim * config.partial_rotary_factor) // 2]
    return F.pad(turning, (0, config.head_dim // 2 - len(turning))), scale


def _scaled(config: DrafterConfig) -> tuple[Tensor, float]:
    """A scaling that changes with the length is taken at the length that it was trained on."""
    size, scaling = config.rotary_dim, config.rope_scaling
    frequencies = 1.0 / config.rope_theta ** (torch.arange(0, size, 2, device="cpu").float() / size)
    if config.rope_type in ("default", "dynamic"):
        return frequencies, 1.0
    factor, scale = scaling.get("factor", 1.0), 1.0
    if config.rope_type == "longrope":
        usual = math.sqrt(1 + math.log(max(factor, 1), scaling["original_max_position_embeddings"]))
        return frequencies / frequencies.new_tensor(scaling["short_factor"]), scaling.get("attention_factor") or usual
    if config.rope_type in ("linear", "proportional"):
        slowed = torch.ones_like(frequencies)
    elif config.rope_type == "llama3":
        turns = scaling["original_max_position_embeddings"] * frequencies / math.tau
        slowed = (scaling["high_freq_factor"] - turns) / (scaling["high_freq_factor"] - scaling["low_freq_factor"])
    else:

        def channel(turns: float) -> float:
            """The channel that makes this many turns over the trained length."""
            return (
                size / 2 * math.log(scaling["original_max_position_embeddings"] / math.tau / turns, config.rope_theta)
            )

        def gain(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(factor, 1))

        low, high = channel(scaling.get("beta_fast") or 32), channel(scaling.get("beta_slow") or 1)
        if scaling.get("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, size - 1)
        slowed = (torch.arange(size // 2, device="cpu") - low) / max(high - low, 1e-3)
        weights = scaling.get("mscale", 0), scaling.get("mscale_all_dim", 0)
        scale = scaling.get("attention_factor") or (gain(weights[0]) / gain(weights[1]) if all(weights) else gain(1))
    return torch.lerp(frequencies, frequencies / factor, slowed.clamp(0, 1)), scale
