"""The drafter network: the stateless model layer. Whoever owns the K/V passes attention in."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dflash_engine.attention.base import AttentionSpec
from dflash_engine.config import DrafterConfig
from dflash_engine.models.layers import (
    Attention,
    BlockConvolution,
    DecoderLayer,
    GatedMLP,
    Mixer,
    Norm,
    pack_linears,
    run_layers,
)
from dflash_engine.models.rotary import rotary_frequencies
from dflash_engine.ops.linear import linear_of
from dflash_engine.ops.plain import PLAIN, Ops, finish_context, pick_tokens, split_qkv
from dflash_engine.ops.types import Candidates, DraftSampling, Heads, Selection
from dflash_engine.settings import Precision


def attention_specs(config: DrafterConfig) -> tuple[AttentionSpec, ...]:
    heads, kv_heads, size = config.num_heads, config.num_kv_heads, config.head_dim
    return tuple(
        AttentionSpec(
            heads=heads, kv_heads=kv_heads, head_dim=size, scale=size**-0.5, mask=mask, sinks=config.attention_sinks
        )
        for mask in config.masks
    )


def _layer(config: DrafterConfig) -> DecoderLayer:
    hidden, size, bias = config.hidden_size, config.head_dim, config.attention_bias
    attention = Attention(
        nn.Linear(hidden, (config.num_heads + 2 * config.num_kv_heads) * size, bias),
        nn.Linear(config.num_heads * size, hidden, bias),
        size,
        Norm(torch.ones(size)) if config.qk_norm else None,
        Norm(torch.ones(size)) if config.qk_norm else None,
        config.rms_norm_eps,
    )
    if config.attention_sinks:
        attention.attention_sink_bias = nn.Parameter(torch.zeros(config.num_heads))
    inner = config.intermediate_size
    mlp = GatedMLP(nn.Linear(hidden, 2 * inner, bias=False), nn.Linear(inner, hidden, bias=False))
    layer = DecoderLayer(Norm(torch.ones(hidden)), attention, Norm(torch.ones(hidden)), mlp)
    if config.conv_kernel_size:
        shape = hidden, config.conv_kernel_size, config.conv_group_size
        layer.attention_conv, layer.mlp_conv = BlockConvolution(*shape), BlockConvolution(*shape)
    return layer


class DraftModel(nn.Module):
    """DFlash, whose slots are picked independently. Other families add parts and override `select`."""

    candidates: int | None = 1
    """How many of each slot's best tokens `select` needs. None is all, of which a fast step keeps only the best."""
    paired = False
    """Whether `pair_scores` depends on the candidate before."""
    reads_lattice = False
    """`select` and `pair_scores` take log-probabilities for scores, and a `Lattice` as their last argument."""
    d2t: Tensor | None
    samples_well = False
    """Whether sampled drafts pass more often than the argmax. Independent slots rarely agree with one another."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.config = config
        self.fc: nn.Module = nn.Linear(config.feature_size, config.hidden_size, bias=False)
        self.hidden_norm = Norm(torch.ones(config.hidden_size))
        self.layers = nn.ModuleList(_layer(config) for _ in range(config.num_layers))
        self.norm = Norm(torch.ones(config.hidden_size))
        # As embeddings, so that nothing packs them: the step takes them in place of the target's.
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size) if config.own_embedding else None
        rows = config.draft_vocab_size or config.vocab_size
        self.lm_head = nn.Embedding(rows, config.hidden_size) if config.own_head else None
        self.register_buffer("d2t", torch.zeros(rows, dtype=torch.long) if config.has_draft_vocabulary else None)
        self.ops = PLAIN
        self._context_proj: nn.Module | None = None
        self._k_norms: Tensor | None = None
        # Not a buffer: casting the module must not round it.
        self._frequencies, self.rotary_scale = rotary_frequencies(config)

    @property
    def frequencies(self) -> Tensor:
        if self._frequencies.device != self.norm.weight.device:
            self._frequencies = self._frequencies.to(self.norm.weight.device)
        return self._frequencies

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        """Views of the weights under their names in a checkpoint. Loading copies into them."""
        config, views = self.config, {}
        kv = config.num_kv_heads * config.head_dim
        joined = {
            "qkv_proj": {"q_proj": config.num_heads * config.head_dim, "k_proj": kv, "v_proj": kv},
            "gate_up_proj": {"gate_proj": config.intermediate_size, "up_proj": config.intermediate_size},
        }
        for name, tensor in self.state_dict().items():
            if whole := next((key for key in joined if f".{key}." in name), None):
                parts = zip(joined[whole], tensor.split(list(joined[whole].values())), strict=True)
                views |= {name.replace(whole, part): view for part, view in parts}
            else:
                views[name] = tensor
        return views

    def freeze(self, ops: Ops, precision: Precision | None = None) -> None:
        """Packs the weights for inference with `ops`. The model can no longer be trained or saved."""
        self.requires_grad_(False)
        self._context_proj, self._k_norms = linear_of(*self._context_weights()), self.k_norms
        self.ops = ops
        pack_linears(self, ops, precision)

    def _context_weights(self) -> tuple[Tensor, Tensor | None]:
        """The K and V rows of every layer, as one projection."""
        first = self.config.num_heads * self.config.head_dim

        def rows(name: str) -> Tensor:
            return torch.cat([layer.get_parameter(f"self_attn.qkv_proj.{name}")[first:] for layer in self.layers])

        return rows("weight"), rows("bias") if self.config.attention_bias else None

    @property
    def k_norms(self) -> Tensor | None:
        """[layers, head_dim]"""
        if self._k_norms is not None or not self.config.qk_norm:
            return self._k_norms
        return torch.stack([layer.get_parameter("self_attn.k_norm.weight") for layer in self.layers])

    def project(self, features: Tensor, operand: bool = False) -> Tensor:
        """The target's taps [rows, taps * width] to the context [rows, hidden] that all layers share.

        `operand` says that it goes to `project_kv` and nowhere else.
        """
        projected = self.ops.project(features, self.fc)
        return self.ops.add_norm(projected, None, self.hidden_norm.weight, self.config.rms_norm_eps, None, operand)[0]

    def project_kv(self, context: Tensor) -> Tensor:
        """K and V of all layers in one product, before the key norm and rotation, in the form of `Ops.project`."""
        if self._context_proj is None:
            return F.linear(context, *self._context_weights())
        return self.ops.project(context, self._context_proj)

    def context_kv(self, context: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values, each [rows, layers, K/V heads, head_dim], of `context` at `positions` [rows]."""
        rotary = PLAIN.rotary(positions, self.frequencies, self.rotary_scale, context.dtype)
        kv, config = self.ops.settle(self.project_kv(context), context), self.config
        return finish_context(kv, (config.num_layers, config.head_dim), self.k_norms, config.rms_norm_eps, rotary)

    def block(
        self, embeddings: Tensor, positions: Tensor, attend: Callable[[int, Tensor, Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Hidden states of the blocks `embeddings` [batch, block, hidden] at `positions` [batch, block].

        `attend(layer, q, k, v)` takes and returns [batch, block, heads, head_dim], and adds the context itself,
        and `sinks(layer)` if there are any.
        """
        rotary = PLAIN.rotary(positions.reshape(-1), self.frequencies, self.rotary_scale, embeddings.dtype)

        def mix(layer: int, qkv: Tensor, heads: Heads, _sinks: Tensor | None) -> Tensor:
            q, k, v = (
                x.unflatten(0, positions.shape) for x in split_qkv(self.ops.settle(qkv, embeddings), heads, rotary)
            )
            return attend(layer, q, k, v).reshape(positions.numel(), -1)

        return self.run(embeddings, mix)

    def sinks(self, layer: int) -> Tensor | None:
        """[heads]: a score for each head that takes part in its softmax and has no value."""
        name = f"layers.{layer}.self_attn.attention_sink_bias"
        return self.get_parameter(name) if self.config.attention_sinks else None

    def target_ids(self, ids: Tensor | None) -> Tensor | None:
        """The target's tokens for rows of the head. None stands for all rows, and for all tokens."""
        if self.d2t is None:
            return ids
        return torch.arange(len(self.d2t), device=self.d2t.device) + self.d2t if ids is None else ids + self.d2t[ids]

    def run(self, embeddings: Tensor, mix: Mixer) -> Tensor:
        """`block`, for an owner of K/V that also norms and rotates."""
        x, eps = embeddings.flatten(0, 1), self.config.rms_norm_eps
        return run_layers(self.layers, self.norm.weight, eps, x, mix, self.ops, embeddings.shape[1])[0].view_as(
            embeddings
        )

    def adjust(self, logits: Tensor) -> Tensor:
        """The checkpoint's multiplier and cap. Neither changes the order of the logits."""
        if self.config.output_multiplier != 1:
            logits = logits * self.config.output_multiplier
        if cap := self.config.final_logit_softcapping:
            logits = (logits / cap).tanh() * cap
        return logits

    def select(
        self, candidates: Candidates, hidden: Tensor, anchors: Tensor, sampling: DraftSampling | None
    ) -> Selection:
        """Picks a token for each draft from adjusted logits. `hidden` [batch, block, width] is the whole block's."""
        ids, scores = self.target_ids(candidates.ids), candidates.scores
        if ids is not None and candidates.ids is not None and sampling is None:
            return Selection(ids[..., 0], scores)
        return Selection(pick_tokens(scores, ids, sampling), scores)

    def pair_scores(self, candidates: Candidates, hidden: Tensor, anchors: Tensor) -> Tensor:
        """float32 [batch, drafts, 1 or count, count]: the candidates' scores after each candidate of the slot before.

        Trees are made of these. A family that overrides `select` and not this drafts chains with `select` alone.
        """
        return candidates.scores[:, :, None]

    @property
    def first_draft_slot(self) -> int:
        return 0 if self.config.shifted else 1
