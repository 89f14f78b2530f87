"""Loads a target and its tokenizer with transformers. No code of a checkpoint runs."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from dflash_engine.checkpoints.files import DAMAGED, Source, find_file, read_json, require_file, split_source
from dflash_engine.config import MAX_VOCAB, SIZE_LIMITS
from dflash_engine.errors import CheckpointError, UsageError, first_line

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")
_SIZE_LIMITS = {name: SIZE_LIMITS[name] for name in ("hidden_size", "intermediate_size", "head_dim")}
_SIZE_LIMITS |= {"num_hidden_layers": 2**10, "vocab_size": MAX_VOCAB}
_SIZE_LIMITS |= dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_experts", "num_local_experts"), 2**12)
_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention"}


@contextmanager
def _loading(source: Source) -> Generator[dict[str, Any]]:
    place, revision = split_source(source)
    try:
        yield {"pretrained_model_name_or_path": str(place), "revision": revision, "trust_remote_code": False}
    except UsageError:
        raise
    except SafetensorError as error:
        raise CheckpointError(f"the weights of the target {source} are {DAMAGED}: {error}") from error
    except Exception as error:  # A bad folder fails in many libraries, each with its own type.
        raise CheckpointError(f"cannot load the target {source}: {first_line(error)}") from error


def load_config(source: Source) -> PreTrainedConfig:
    """The target's config. A target with layers whose state we cannot roll back is refused here, before any weights."""
    check_sizes(read_json(require_file(source, "config.json")), source)
    with _loading(source) as arguments:
        config = AutoConfig.from_pretrained(**arguments)
    check_layer_types(config, source)
    return config


def check_sizes(raw: dict[str, Any], source: Source) -> None:
    """Before transformers builds anything of these sizes."""
    for part in (raw, raw.get("text_config")):
        for name, limit in _SIZE_LIMITS.items():
            if isinstance(part, dict) and isinstance(size := part.get(name), int) and size > limit:
                raise CheckpointError(f"the target {source} has {name} {size}, and the limit is {limit}")


def check_layer_types(config: PreTrainedConfig, name: object) -> None:
    if others := sorted(set(getattr(config.get_text_config(), "layer_types", None) or ()) - _LAYER_TYPES):
        raise CheckpointError(f"the target {name} has {', '.join(others)} layers: their state cannot be rolled back")


def load_weights(
    source: Source, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device, device_map: Any = None
) -> PreTrainedModel:
    """`device_map` is transformers', and replaces `device`."""
    with _loading(source) as arguments:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            **arguments,
            config=config,
            dtype=dtype,
            device_map=device_map,
            use_safetensors=True,
            output_loading_info=True,
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"the target {source} lacks {len(missing)} tensors, such as {missing[0]}")
    if any(weight.is_meta for weight in model.parameters()):
        raise UsageError(f"the device map offloads part of {source}: the whole target must fit the devices")
    return (model.to(device) if device_map is None else model).eval().requires_grad_(False)


def load_tokenizer(source: Source, config: PreTrainedConfig | None = None) -> Any:
    """None for a target that has no tokenizer."""
    if not any(find_file(source, name) for name in _TOKENIZER_FILES):
        return None
    with _loading(source) as arguments:
        return AutoTokenizer.from_pretrained(**arguments, config=config)


def length_limit(config: PreTrainedConfig) -> int:
    """The most positions that the target takes with fixed rotary frequencies."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this it switches frequencies for the whole batch, so a request would depend on its neighbours.
        return rope.get("original_max_position_embeddings") or text.original_max_position_embeddings
    return getattr(text, "max_position_embeddings", None) or 8192


def eos_tokens(model: PreTrainedModel) -> set[int]:
    eos = model.generation_config.eos_token_id
    return {eos} if isinstance(eos, int) else set(eos or ())
