"""A checkpoint's tensors under one spelling and in floating point, and what they reveal of its network."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from dflash_engine.config import DrafterConfig
from dflash_engine.errors import CheckpointError

_SPELLINGS = {
    r"^(model\.)?(logit_head\.)?": "",
    r"_codebook\.weight$": "_codebook",
    r"^encoder\.fc\.": "fc.",
    r"^encoder\.output_norm_enc\.": "hidden_norm.",
    r"^(?=markov_w|gate_proj|joint_proj)": "markov_head.",
    r"^confidence_proj\.": "confidence_head.proj.",
    r"^lilicorr\.feature_norm\.": "lilicorr.feature_mlp.0.",
    r"feature_mlp\.up_proj\.": "feature_mlp.1.",
    r"feature_mlp\.down_proj\.": "feature_mlp.3.",
    r"^(lilicorr\.layers\.\d+\.mlp)\.up_proj\.": r"\1.0.",
    r"^(lilicorr\.layers\.\d+\.mlp)\.down_proj\.": r"\1.2.",
}
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_FOR_OTHERS = re.compile(r"^t2d$|\.(input_scale|[kv]_scale)$")
"""Tensors that only training reads, or an engine that quantises activations as the checkpoint's maker did."""


def _spread(scale: Tensor, shape: torch.Size, name: str) -> Tensor:
    """Scales for a tensor, a row or a block, as one for each weight. Blocks that overhang are of 128."""
    scale = scale.float().reshape(-1, 1) if scale.dim() < 2 else scale.float()
    for dim, (size, count) in enumerate(zip(shape, scale.shape, strict=True)):
        block = 128 if count == -(-size // 128) else size // count
        if not block or -(-size // block) != count:
            raise CheckpointError(f"the scales of {name} have shape {list(scale.shape)}, which fits no blocks of it")
        if count > 1:
            scale = scale.repeat_interleave(block, dim).narrow(dim, 0, size)
    return scale


def _widen(name: str, stored: dict[str, Tensor], dtype: torch.dtype, device: torch.device | str) -> None:
    """FP8 and NVFP4 weights become `dtype`, and their scales leave `stored`."""
    weight, key = stored[name], next((name + end for end in ("_scale", "_scale_inv") if name + end in stored), None)
    packed = weight.dtype == torch.uint8 and f"{name}_scale_2" in stored
    if key is None or weight.dim() != 2 or not (packed or weight.dtype in _FP8):
        return
    weight, scale = weight.to(device), stored.pop(key).to(device).float()
    if packed:
        levels = torch.tensor([*_FP4, *(-level for level in _FP4)], device=device)
        weight = levels[torch.stack([weight & 15, weight >> 4], 2).flatten(1).int()]
        scale = scale * stored.pop(f"{name}_scale_2").to(device).float()
    stored[name] = (weight.float() * _spread(scale, weight.shape, name)).to(dtype)


def canonical(
    tensors: Iterable[tuple[str, Tensor]], config: DrafterConfig, dtype: torch.dtype, device: torch.device | str
) -> dict[str, Tensor]:
    stored: dict[str, Tensor] = {}
    for name, tensor in tensors:
        for old, new in _SPELLINGS.items():
            name = re.sub(old, new, name)
        if name in stored:
            raise CheckpointError(f"the tensor {name} is stored twice")
        if not _FOR_OTHERS.search(name):
            stored[name] = tensor
    for name in [name for name in stored if name.endswith("weight")]:
        _widen(name, stored, dtype, device)
    sizes = [heads * config.head_dim for heads in (config.num_heads, config.num_kv_heads, config.num_kv_heads)]
    for name in [name for name, x in stored.items() if ".qkv_proj." in name and x.shape[:1] == (sum(sizes),)]:
        parts = zip("qkv", stored.pop(name).split(sizes), strict=True)
        stored |= {name.replace("qkv_proj", f"{part}_proj"): x for part, x in parts}
    for name in ("lilicorr.slot_embedding", "lilicorr.rank_embedding"):
        if name in stored and stored[name].dim() == 4:
            stored[name] = stored[name][None]
    if "d2t" in stored and not config.has_draft_vocabulary and not stored["d2t"].any():
        del stored["d2t"]
    return stored


def revealed(stored: Mapping[str, Tensor], config: DrafterConfig) -> dict[str, Any]:
    """Fields that the tensors settle, and that configs leave out or get wrong."""
    fields: dict[str, Any] = {"own_embedding": "embed_tokens.weight" in stored}
    fields["own_head"] = "lm_head.weight" in stored or config.has_draft_vocabulary
    if "layers.0.self_attn.q_norm.weight" in stored:
        fields["qk_norm"] = True
    if config.markov_rank and (weight := stored.get("confidence_head.proj.weight")) is not None:
        fields["confidence_head_with_markov"] = weight.shape[-1:] != (config.hidden_size,)
    return {name: value for name, value in fields.items() if value != getattr(config, name)}
