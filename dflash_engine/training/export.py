"""Writes a drafter as its family's authors do: Z Lab's format, and for DSpark SpecForge's."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from dflash_engine.config import DFLASH2_KEYS, DrafterConfig
from dflash_engine.models.drafter import DraftModel
from dflash_engine.training import store

FILES = ("config.json", "model.safetensors", "README.md")
_ARCHITECTURES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel", "dspark": "DSparkDraftModel"}
_CARD = """---
base_model: {name}
tags: [speculative-decoding, {family}]
---

# A {family} drafter

For speculative decoding with the target {name}. It borrows that model's embedding and head. It was trained with
dflash-engine, and serves as `LLM(TARGET, drafter=THIS_FOLDER)`.

```json
{facts}
```
"""


def raw_config(config: DrafterConfig) -> dict[str, Any]:
    """Every choice that engines guess differently is spelled out."""
    names = ["block_size", "mask_token_id", "target_layer_ids", "trained_length", "input_embedding_scale"]
    names += ["output_multiplier", *["final_logit_softcapping"] * bool(config.final_logit_softcapping)]
    names += DFLASH2_KEYS if config.family == "dflash2" else ()
    own: dict[str, Any] = {"sample_from_anchor": config.shifted, "shift_label": config.shifted}
    if config.family == "dspark":
        names += ["markov_rank", "markov_head_type", "confidence_head_with_markov"]
        own |= {"projector_type": "dspark", "enable_confidence_head": config.confidence_head}
    window = next(filter(None, config.windows), None)
    # Where layers differ, the sliding ones are causal, as every engine takes them to be.
    causality = {"is_causal": config.causal[0]} if len(set(config.causal)) == 1 else {}
    sizes = "hidden_size", "intermediate_size", "head_dim", "vocab_size", "block_size", "num_target_layers"
    return {
        "architectures": [_ARCHITECTURES[config.family]],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_act": "silu",
        **{name: getattr(config, name) for name in (*sizes, "rms_norm_eps", "attention_bias")},
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "max_position_embeddings": 2**18,
        "rope_parameters": {"rope_type": "default", **config.rope_scaling, "rope_theta": config.rope_theta},
        "layer_types": ["sliding_attention" if each else "full_attention" for each in config.windows],
        "sliding_window": window,
        "use_sliding_window": window is not None,
        **causality,
        "dflash_config": own | {name: value for name in names if (value := getattr(config, name)) is not None},
    }


def export(model: DraftModel, folder: Path, facts: Mapping[str, Any], dtype: torch.dtype = torch.bfloat16) -> None:
    """`facts` go in the model card, and name the target."""
    text = json.dumps(facts, indent=1).replace("`", "\\u0060")
    card = _CARD.format(name=json.dumps(facts["target"]), family=model.config.family, facts=text)
    store.save(folder / "model.safetensors", {name: x.to(dtype) for name, x in model.checkpoint_tensors().items()})
    store.replace_file(folder / "README.md", lambda path: path.write_text(card))
    store.replace_file(
        folder / "config.json", lambda path: path.write_text(json.dumps(raw_config(model.config), indent=1))
    )
