"""The draft step as TensorRT-LLM's DFlash sequences it, on cuBLAS and split-KV FlashAttention.

Where that engine has a fused kernel (residual with norm, q/k norm with rotation, the gate), this uses ours. Two choices
favour it. Its block's K/V are stored by the rotation's kernel. And attention takes FlashAttention's dense entry at the
exact length, with a K/V head's queries as rows, because the variable-length entry does not split the keys of a block.
So all requests have one length, and a window is cut once for the whole block.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from dflash_engine import DraftModel, Target
from dflash_kernels.cuda import rows, store


def _convolve(x: Tensor, base: Tensor, dynamic: Tensor) -> Tensor:
    """`dynamic` is [batch, block, taps, groups]."""
    blocks = x.view(*dynamic.shape[:2], dynamic.shape[3], -1)
    kernel = base.view(*dynamic.shape[2:], -1) + dynamic[..., None]
    out = kernel[:, :, 0] * blocks
    for tap in range(1, len(base)):
        out = out + kernel[:, :, tap] * F.pad(blocks[:, :-tap], (0, 0, 0, 0, tap, 0))
    return out.view(x.shape)


class Baseline:
    """Holds `context` rows for each of `batch` requests, and rewrites the last block of them at every step."""

    def __init__(self, model: DraftModel, target: Target, batch: int, context: int) -> None:
        self._model: Any = model
        self._target: Any = target
        config, weights = model.config, model.checkpoint_tensors()
        names = [f"layers.{layer}.self_attn.{part}_proj.weight" for layer in range(config.num_layers) for part in "kv"]
        self._kv_weight, self._k_norms = torch.cat([weights[name] for name in names]), cast(Tensor, model.k_norms)
        shape = config.num_layers, batch, context + config.block_size, 2, config.num_kv_heads, config.head_dim
        self.cache = self._kv_weight.new_empty(shape).normal_()
        self._context, self._slots = context, torch.arange(batch, device=target.device)
        self._offsets = torch.arange(config.block_size, device=target.device)
        self._lengths = torch.full_like(self._slots, context)

    def _norm(self, x: Tensor, residual: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
        return rows.add_norm(x, residual, norm.weight, self._model.config.rms_norm_eps, None, x.dtype)

    def _store_context(self, features: Tensor) -> None:
        model, config = self._model, self._model.config
        positions = self._lengths[:, None] - config.block_size + self._offsets
        kv = F.linear(self._norm(model.fc(features), None, model.hidden_norm)[0], self._kv_weight)
        k, v = (x.contiguous() for x in kv.view(len(kv), config.num_layers, 2, -1, config.head_dim).unbind(2))
        k = F.rms_norm(k, k.shape[-1:], eps=config.rms_norm_eps) * self._k_norms[:, None]
        # One rotation kernel for all layers, as there: the keys are taken as queries, with nothing to store.
        heads = config.num_layers * config.num_kv_heads, 0, config.head_dim, None, None, 0.0
        k = store.store_block(k.flatten(1), heads, (positions, model.frequencies, 1.0), k, positions, k.dtype).view_as(
            v
        )
        for half, x in enumerate((k, v)):
            self.cache[:, :, :, half][:, self._slots[:, None], positions] = x.transpose(0, 1).unflatten(
                1, positions.shape
            )

    def _attend(self, index: int, q: Tensor) -> Tensor:
        config, batch = self._model.config, len(self._slots)
        first = max(self._context - (config.windows[index] or self._context), 0)
        k, v = self.cache[index, :, first:].permute(2, 0, 3, 1, 4)
        q = q.view(batch, config.block_size, config.num_kv_heads, -1).transpose(1, 2)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = F.scaled_dot_product_attention(q.reshape(batch, config.num_kv_heads, -1, config.head_dim), k, v)
        return out.unflatten(2, (config.block_size, -1)).transpose(1, 2).reshape(batch * config.block_size, -1)

    def _around(self, x: Tensor, conv: Any) -> tuple[Tensor, Any]:
        """A sublayer's input, and the function that finishes its output."""
        if conv is None:
            return x, lambda out: out
        kernels = conv.kernel_projection(x).view(len(self._slots), len(self._offsets), *conv.base_kernel.shape[:2], -1)
        base = conv.base_kernel
        return _convolve(x, base[0], kernels[:, :, 0]), lambda out: _convolve(out, base[1], kernels[:, :, 1])

    def __call__(self, features: Tensor, anchors: Tensor) -> Tensor:
        model, config, batch = self._model, self._model.config, len(anchors)
        self._store_context(features)
        positions = self._lengths[:, None] + self._offsets
        places, rotary = self._slots[:, None] * self.cache.shape[2] + positions, (positions, model.frequencies, 1.0)
        ids = torch.where(self._offsets == 0, anchors[:, None], config.mask_token_id)
        x, residual = F.embedding(ids.view(-1), self._target.embed), None
        for index, layer in enumerate(model.layers):
            x, residual = self._norm(x, residual, layer.input_layernorm)
            x, finish = self._around(x, layer.attention_conv)
            attention = layer.self_attn
            q = store.store_block(attention.qkv_proj(x), attention.heads, rotary, self.cache[index], places, x.dtype)
            x = finish(attention.o_proj(self._attend(index, q)))
            x, residual = self._norm(x, residual, layer.post_attention_layernorm)
            x, finish = self._around(x, layer.mlp_conv)
            x = finish(layer.mlp.down_proj(rows.cast(layer.mlp.gate_up_proj(x), x.dtype, gated=True)))
        hidden = self._norm(x, residual, model.norm)[0].unflatten(0, (batch, -1))[:, 1:].contiguous()
        logits = self._target.head(hidden)
        return self._walk(logits, hidden, anchors) if config.selector_top_k else logits.argmax(-1)

    def _walk(self, logits: Tensor, hidden: Tensor, token: Tensor) -> Tensor:
        selector, tokens = self._model.candidate_selector, []
        scores, ids = logits.topk(self._model.config.selector_top_k)
        gates, successors = selector.hidden_projection(hidden), selector.successor_codebook[ids]
        for slot in range(ids.shape[1]):
            query = selector.predecessor_codebook[token] * gates[:, slot]
            best = (scores[:, slot] + (successors[:, slot] @ query[..., None])[..., 0]).argmax(1, keepdim=True)
            tokens.append(token := ids[:, slot].gather(1, best)[:, 0])
        return torch.stack(tokens, 1)
