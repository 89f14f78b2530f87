"""Tensor parallelism: each rank keeps some heads, some of the MLP and some of the taps' channels."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dflash_engine.config import DrafterConfig
from dflash_engine.models.drafter import DraftModel
from dflash_engine.models.layers import Attention, GatedMLP
from dflash_engine.ops.linear import linear_of
from dflash_engine.ranks import Ranks

_BYTES_PER_ALL_REDUCE = 48e6
"""What an H100 reads in about 16 microseconds, which is taken as the cost of one all-reduce."""


class Summed(nn.Module):
    """A layer over this rank's part of the inputs. `columns` picks that part where the caller has them all."""

    def __init__(self, name: str, linear: nn.Linear, ranks: Ranks, columns: slice = slice(None)) -> None:
        super().__init__()
        part = linear.weight[:, ranks.share(linear.in_features)].clone(memory_format=torch.contiguous_format)
        # Under its old name, which decides its precision.
        self.add_module(name, linear_of(part, None if ranks.rank else linear.bias))
        self._name, self._ranks, self._columns = name, ranks, columns

    def forward(self, x: Tensor) -> Tensor:
        return self._ranks.all_reduce(self.get_submodule(self._name)(x[:, self._columns].contiguous()))


def obstacle(model: DraftModel, size: int) -> str | None:
    """Why `model` cannot be split among `size` ranks."""
    config = model.config
    if any(type(layer.self_attn) is not Attention or type(layer.mlp) is not GatedMLP for layer in model.layers):
        return "its layers are of another kind"
    sizes = {"heads": config.num_heads, "MLP channels": config.intermediate_size, "tap channels": config.feature_size}
    if size % config.num_kv_heads:
        sizes["K/V heads"] = config.num_kv_heads
    return next((f"{size} does not divide its {count} {name}" for name, count in sizes.items() if count % size), None)


def sharding_pays(config: DrafterConfig, size: int, weight_bytes: float) -> bool:
    """Whether the reading that each rank is spared outweighs the all-reduces."""
    attention = 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
    weights = config.hidden_size * (
        config.feature_size + config.num_layers * (attention + 3 * config.intermediate_size)
    )
    return weights * weight_bytes * (1 - 1 / size) > (2 * config.num_layers + 1) * _BYTES_PER_ALL_REDUCE


def _rows(linear: nn.Linear, parts: list[tuple[int, slice]]) -> nn.Linear:
    """`parts` holds the size of each joined projection, and the outputs of it to keep."""

    def take(x: Tensor) -> Tensor:
        pieces = x.split([size for size, _ in parts])
        return torch.cat([piece[kept] for piece, (_, kept) in zip(pieces, parts, strict=True)])

    return linear_of(take(linear.weight), None if linear.bias is None else take(linear.bias))


def shard_model(model: DraftModel, ranks: Ranks) -> None:
    """Cuts `model` to this rank's part, before it is frozen. Its config then has this rank's sizes."""
    config, size = model.config, model.config.head_dim
    heads, kv_heads = config.num_heads // ranks.size, max(config.num_kv_heads // ranks.size, 1)
    # With more ranks than K/V heads, neighbours hold the same one.
    first = config.num_kv_heads * ranks.rank // ranks.size
    q = config.num_heads * size, ranks.share(config.num_heads * size)
    kv = config.num_kv_heads * size, slice(first * size, (first + kv_heads) * size)
    inner = config.intermediate_size, ranks.share(config.intermediate_size)
    layers: Any = model.layers
    for layer in layers:
        attention, mlp = layer.self_attn, layer.mlp
        attention.qkv_proj, attention.shape = _rows(attention.qkv_proj, [q, kv, kv]), (heads, kv_heads, size)
        attention.o_proj = Summed("o_proj", attention.o_proj, ranks)
        if attention.g_proj is not None:
            attention.g_proj = _rows(attention.g_proj, [(config.num_heads, ranks.share(config.num_heads))])
        if (sinks := attention.attention_sink_bias) is not None:
            attention.attention_sink_bias = nn.Parameter(sinks[ranks.share(config.num_heads)].clone())
        mlp.gate_up_proj = _rows(mlp.gate_up_proj, [inner, inner])
        mlp.down_proj = Summed("down_proj", mlp.down_proj, ranks)
    assert isinstance(model.fc, nn.Linear)
    model.fc = Summed("fc", model.fc, ranks, ranks.share(config.feature_size))
    model.config = replace(config, num_heads=heads, num_kv_heads=kv_heads, intermediate_size=inner[0] // ranks.size)
