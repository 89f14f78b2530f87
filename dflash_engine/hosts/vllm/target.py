"""vLLM's model as a `Target`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding

from dflash_engine.errors import UsageError
from dflash_engine.ranks import Ranks
from dflash_engine.runtime.contract import Target


def _find(model: Any, name: str) -> Any:
    """The language model's layer of this name, without its LoRA adapter."""
    language = model.get_language_model() if hasattr(model, "get_language_model") else model
    for path, module in (*language.named_modules(remove_duplicate=False), *model.named_children()):
        if path.rpartition(".")[2] == name:
            return getattr(module, "base_layer", module)
    raise UsageError(f"the target {type(model).__name__} has no {name} for the drafter to borrow")


def _dense(layer: Any, dtype: torch.dtype) -> Tensor | None:
    """This rank's rows, unless they are quantised or were repacked."""
    if type(layer.quant_method) not in (UnquantizedEmbeddingMethod, UnquantizedLinearMethod):
        return None
    weight, rows = layer.weight, layer.shard_indices.num_org_elements
    plain = weight.dim() == 2 and weight.dtype == dtype and getattr(layer, "bias", None) is None
    return weight.detach()[:rows] if plain and len(weight) >= rows else None


def target_of(model: Any, config: Any, device: torch.device) -> Target:
    """`config` is vLLM's `ModelConfig`."""
    embed, head, group = _find(model, "embed_tokens"), _find(model, "lm_head"), get_tp_group()
    vocab, hidden = config.get_vocab_size(), config.get_hidden_size()
    logits = LogitsProcessor(vocab)
    logits.use_all_gather = True
    # Subclasses scale or norm the rows.
    lookup = partial(VocabParallelEmbedding.forward, embed)
    table = _dense(embed, config.dtype) if embed.tp_size == 1 else None
    return Target(
        embed=lookup if table is None else table,
        head=lambda rows: logits(head, rows, getattr(head, "bias", None)),
        head_weight=_dense(head, config.dtype),
        head_start=head.shard_indices.org_vocab_start_index if head.tp_size > 1 else None,
        ranks=Ranks(group.rank_in_group, group.world_size, group.all_reduce) if group.world_size > 1 else None,
        hidden_size=hidden,
        vocab_size=vocab,
        num_layers=config.get_total_num_hidden_layers(),
        dtype=config.dtype,
        device=device,
        embedding_scale=hidden**0.5 if config.hf_text_config.model_type.startswith("gemma") else 1.0,
    )
