"""A new drafter's shape and first weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dflash_engine.checkpoints.load import load_model, read_config
from dflash_engine.config import DrafterConfig
from dflash_engine.errors import UsageError
from dflash_engine.models.drafter import DraftModel
from dflash_engine.models.families import build_model
from dflash_engine.training.options import Training

_TRAINED_AS_IS = (
    *("window_rule", "offset_norms", "qk_norm", "attention_sinks", "attention_value_scale", "rope_interleaved"),
    *("partial_rotary_factor", "own_embedding", "own_head"),
)
"""Fields that the exported formats cannot carry, unless they are at their defaults."""


def is_small(target: Any) -> bool:
    return target.hidden_size < 1024


def _with_head(config: DrafterConfig, options: Training) -> DrafterConfig:
    family, rank = options.family, options.rank or (64 if is_small(config) else 256)
    if family == "dflash2":
        head = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_top_k": min(16, config.vocab_size)}
        return replace(config, family=family, selector_rank=rank, **head)
    return replace(config, family=family, markov_rank=rank, confidence_head=True) if family == "dspark" else config


def _mask_token(tokenizer: Any, vocab_size: int) -> int:
    """One that no text holds, if the tokenizer has such."""
    used = {tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id}
    template = str(tokenizer.chat_template)
    spare = [index for text, index in tokenizer.get_added_vocab().items() if index not in used and text not in template]
    return tokenizer.mask_token_id or max((index for index in spare if index < vocab_size), default=vocab_size - 1)


def plan_network(target: Any, tokenizer: Any, options: Training) -> DrafterConfig:
    """`target` is transformers' text config."""
    if options.init:
        config = replace(read_config(options.init), vocab_size=target.vocab_size)
        if options.window:
            config = replace(config, windows=(options.window,) * config.num_layers)
        if config.family not in ("dflash", options.family or config.family) or config.family in ("laguna", "lilicorr"):
            raise UsageError(f"a {config.family} drafter cannot be the start of a {options.family or 'trained'} one")
        return config if options.family in (None, config.family) else _with_head(config, options)
    small, depth, hidden = is_small(target), target.num_hidden_layers, target.hidden_size
    layers, taps = options.layers or (2 if small else 5), min(options.taps or (3 if small else 5), depth)
    first, last = (depth // 4 if small else 1), depth - (2 if small else 3)
    spread = {min(max(round(last - (last - first) * index / max(taps - 1, 1)), 0), depth - 1) for index in range(taps)}
    size = 64 if small else 128
    heads = max(hidden // size, 1)
    config = DrafterConfig(
        family="dflash",
        hidden_size=hidden,
        target_hidden_size=hidden,
        intermediate_size=options.mlp or -(-hidden * (4 if small else 9) // 192) * 64,
        num_heads=heads,
        num_kv_heads=next(heads // group for group in (4, 3, 2, 1) if heads % group == 0),
        head_dim=size,
        vocab_size=target.vocab_size,
        block_size=options.block_size or (8 if small else 16),
        mask_token_id=_mask_token(tokenizer, target.vocab_size),
        target_layer_ids=tuple(sorted(spread)),
        num_target_layers=depth,
        causal=(False,) * layers,
        windows=(options.window,) * layers,
        shifted=options.family == "dspark",
        rope_theta=1e5 if small else 1e6,
        input_embedding_scale=1.0,
    )
    return _with_head(config, options)


def start_network(config: DrafterConfig, head: Tensor, options: Training) -> DraftModel:
    """A new head starts neutral, so a DFlash drafter drafts as before when it is given one."""
    torch.manual_seed(options.seed)
    model = build_model(config)
    tensors = model.checkpoint_tensors()
    for name, x in tensors.items():
        if name.endswith("base_kernel"):
            x[:, 0] = 1
        elif name.endswith(("kernel_projection.weight", "markov_w2.weight")):
            x.zero_()
        elif name.endswith(("predecessor_codebook", "markov_w1.weight")):
            x.normal_(0, 0.3)
    # The first logits are then about as wide as a trained model's noise.
    tensors["norm.weight"].fill_(1.5 / float(head[:4096].float().std(0).norm()))
    if options.init:
        start = load_model(options.init, read_config(options.init))
        defaults = {name: getattr(DrafterConfig, name) for name in _TRAINED_AS_IS}
        if other := [name for name, value in defaults.items() if getattr(start.config, name) != value]:
            raise UsageError(f"cannot train on from {options.init}: its export could not hold its {', '.join(other)}")
        for name, x in start.checkpoint_tensors().items():
            tensors[name].copy_(x)
    return model


def feature_scales(features: Sequence[Tensor]) -> Tensor:
    """One over each channel's size. A document's first rows are left out, as attention sinks dwarf the rest."""
    return torch.cat([x[min(4, len(x) - 1) :].float() for x in features]).square().mean(0).add(1e-8).rsqrt()


def rank_tokens(texts: Sequence[Tensor], vocab_size: int) -> Tensor:
    """The whole vocabulary, commonest first."""
    return torch.cat(list(texts)).bincount(minlength=vocab_size).argsort(descending=True, stable=True)
