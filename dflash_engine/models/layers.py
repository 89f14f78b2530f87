"""The pre-norm decoder layer. Attribute names follow the checkpoints', with QKV and gate/up joined."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dflash_engine.attention.paged import PagedPass
from dflash_engine.ops.plain import Ops
from dflash_engine.ops.types import Convolution, Heads
from dflash_engine.settings import Precision

type Mixer = Callable[[int, Tensor, Heads, Tensor | None], Tensor]
"""(layer, the projected QKV, its layout, its sinks) to the attention output [rows, heads * size]."""


def paged_mixer(paged: PagedPass, rotary: Any, ops: Ops) -> Mixer:
    return lambda layer, qkv, heads, sinks: paged.attend(
        layer, ops.store_block(qkv, heads, rotary, *paged.destinations[layer]), sinks
    )


class Norm(nn.Module):
    """The weight of an RMS norm, which the fused operations apply."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)


class Attention(nn.Module):
    def __init__(
        self, qkv: nn.Linear, out: nn.Linear, head_dim: int, q_norm: Norm | None, k_norm: Norm | None, eps: float
    ) -> None:
        super().__init__()
        self.qkv_proj: nn.Module = qkv
        self.o_proj: nn.Module = out
        self.q_norm, self.k_norm = q_norm, k_norm
        queries = out.in_features // head_dim
        self.shape = queries, (qkv.out_features // head_dim - queries) // 2, head_dim
        self._eps = eps
        self.attention_sink_bias: nn.Parameter | None = None
        self.g_proj: nn.Module | None = None
        """Laguna's gate on each head's output."""

    @property
    def heads(self) -> Heads:
        q_norm, k_norm = (None if norm is None else norm.weight for norm in (self.q_norm, self.k_norm))
        return Heads(*self.shape, q_norm, k_norm, self._eps)


class GatedMLP(nn.Module):
    def __init__(self, gate_up: nn.Linear, down: nn.Linear) -> None:
        super().__init__()
        self.gate_up_proj: nn.Module = gate_up
        self.down_proj: nn.Module = down

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return ops.project(ops.gated(x, self.gate_up_proj), self.down_proj)


class Dense(nn.Module):
    """A part whose layers are small or sensitive, and are never packed or quantised."""


class BlockConvolution(Dense):
    """DFlash2's grouped convolution: one stage before a sublayer and one after it."""

    def __init__(self, hidden: int, taps: int, group_size: int) -> None:
        super().__init__()
        self.base_kernel = nn.Parameter(torch.zeros(2, taps, hidden))
        self.kernel_projection = nn.Linear(hidden, 2 * taps * hidden // group_size, bias=False)

    def forward(self, x: Tensor, block_size: int, ops: Ops) -> tuple[Tensor, Convolution]:
        return ops.open_convolution(x, self.base_kernel, self.kernel_projection.weight, block_size)


class DecoderLayer(nn.Module):
    """`mlp` is called as `mlp(x, ops)`."""

    def __init__(self, input_norm: Norm, attention: Attention, mlp_norm: Norm, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = input_norm, attention
        self.post_attention_layernorm, self.mlp = mlp_norm, mlp
        self.attention_conv: BlockConvolution | None = None
        self.mlp_conv: BlockConvolution | None = None


def pack_linears(module: nn.Module, ops: Ops, precision: Precision | None = None) -> None:
    """Replaces every plain linear layer under `module` by its inference form, one at a time to spare memory."""
    for name in [name for name, _ in module.named_children()]:
        child = getattr(module, name)
        if type(child) is nn.Linear:
            # Outside the decoder layers, 4 bits cost much acceptance: the taps' channels differ widely in size.
            chosen = "fp8" if precision == "int4" and name in ("fc", "hidden_projection", "g_proj") else precision
            setattr(
                module, name, ops.pack(child, chosen, gated=name == "gate_up_proj" and isinstance(module, GatedMLP))
            )
        elif not isinstance(child, Dense):
            pack_linears(child, ops, precision)


def run_layers(
    layers: Iterable[Any],
    final_norm: Tensor,
    eps: float,
    x: Tensor,
    mix: Mixer,
    ops: Ops,
    block_size: int = 1,
    taps: Sequence[int] = (),
) -> tuple[Tensor, list[Tensor]]:
    """Runs `DecoderLayer`s on `x` [rows, hidden]. Returns the normed output, and the residual after each tap."""
    residual = conv = None
    tapped: dict[int, Tensor] = {}
    index = -1
    # A sublayer's output is added by the next norm, so that one operation does both.
    for index, layer in enumerate(layers):
        x, residual = ops.add_norm(x, residual, layer.input_layernorm.weight, eps, conv, layer.attention_conv is None)
        if index - 1 in taps:
            tapped[index - 1] = residual
        if layer.attention_conv is not None:
            x, conv = layer.attention_conv(x, block_size, ops)
        attention = layer.self_attn
        mixed = mix(index, ops.project(x, attention.qkv_proj), attention.heads, attention.attention_sink_bias)
        if attention.g_proj is not None:
            mixed = ops.gate_heads(mixed, ops.project(x, attention.g_proj))
        x = ops.project(mixed, attention.o_proj)
        x, residual = ops.add_norm(
            x, residual, layer.post_attention_layernorm.weight, eps, conv, layer.mlp_conv is None
        )
        if layer.mlp_conv is not None:
            x, conv = layer.mlp_conv(x, block_size, ops)
        x = layer.mlp.forward(x, ops)
    x, tapped[index] = ops.add_norm(x, residual, final_norm, eps, conv)
    return x, [tapped[tap] for tap in taps]
