"""Targets whose layers are the drafter's own kind run through the drafter's fused operations."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from dflash_engine.attention.base import AttentionSpec
from dflash_engine.attention.paged import PagedPass
from dflash_engine.config import Mask
from dflash_engine.models.layers import Attention, DecoderLayer, GatedMLP, Norm, pack_linears, paged_mixer, run_layers
from dflash_engine.ops.linear import join_linears
from dflash_engine.ops.plain import Ops
from dflash_engine.target.memory import SourceWeights

FUSED_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral")
"""Many more have the same modules and other arithmetic, so structure alone is no proof. Each of these has a test."""


def can_fuse(model: Any) -> bool:
    config = model.config
    return (
        config.model_type in FUSED_TYPES
        and config.hidden_act == "silu"
        and getattr(config, "quantization_config", None) is None
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
        and all(type(layer.self_attn.q_proj) is nn.Linear for layer in model.model.layers)
    )


class _Experts(nn.Module):
    """A mixture of experts stays transformers' own."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor, _ops: Ops) -> Tensor:
        return self.block(x[None])[0]


def _norm(module: Any) -> Norm:
    return Norm(module.weight.detach())


def _fuse(layer: Any, eps: float) -> DecoderLayer:
    source, mlp = layer.self_attn, layer.mlp
    q_norm, k_norm = (_norm(source.q_norm), _norm(source.k_norm)) if hasattr(source, "q_norm") else (None, None)
    qkv = join_linears(source.q_proj, source.k_proj, source.v_proj)
    attention = Attention(qkv, source.o_proj, source.head_dim, q_norm, k_norm, eps)
    mlp = (
        GatedMLP(join_linears(mlp.gate_proj, mlp.up_proj), mlp.down_proj) if hasattr(mlp, "up_proj") else _Experts(mlp)
    )
    return DecoderLayer(_norm(layer.input_layernorm), attention, _norm(layer.post_attention_layernorm), mlp)


class FusedNetwork:
    """Takes the layers out of `model` one at a time, so that only one is ever held twice."""

    recurrent = ()

    def __init__(self, model: Any, taps: Sequence[int], ops: Ops, weights: SourceWeights) -> None:
        body, config = model.model, model.config
        self._taps, self._ops, self._eps = tuple(taps), ops, config.rms_norm_eps
        self._embed, self._norm, self._head = body.embed_tokens, body.norm.weight, model.lm_head
        self._rotation = body.rotary_emb.inv_freq.float(), body.rotary_emb.attention_scaling
        self._layers: list[DecoderLayer] = []
        self.specs: list[AttentionSpec] = []
        shared_window = None if config.model_type == "llama" else getattr(config, "sliding_window", None)
        while len(body.layers):
            source = body.layers.pop(0)
            layer = _fuse(source, self._eps).requires_grad_(False)
            pack_linears(layer, ops)
            self._layers.append(layer)
            for linear in set(source.modules()) - set(layer.modules()):
                if isinstance(linear, nn.Linear):
                    weights.discard(linear)
            heads, mask = (
                layer.self_attn.heads,
                Mask.of(True, getattr(source.self_attn, "sliding_window", shared_window)),
            )
            scale = source.self_attn.scaling
            self.specs.append(
                AttentionSpec(heads=heads.queries, kv_heads=heads.kv, head_dim=heads.size, scale=scale, mask=mask)
            )

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether the operations of a pass are known to depend on no value."""
        return all(isinstance(layer.mlp, GatedMLP) for layer in self._layers)

    def __call__(
        self, ids: Tensor, positions: Tensor, rows: Tensor | None, paged: PagedPass
    ) -> tuple[Tensor, list[Tensor]]:
        x, ops = self._embed(ids), self._ops
        mix = paged_mixer(paged, ops.rotary(positions, *self._rotation, x.dtype), ops)
        x, taps = run_layers(self._layers, self._norm, self._eps, x, mix, ops, taps=self._taps)
        return self._head(x if rows is None else x[rows]), taps
