"""Reads the config of Z Lab's format, which keeps its own keys under `dflash_config`."""

from collections.abc import Mapping
from typing import Any

from dflash_engine.checkpoints.detect import detect_family
from dflash_engine.checks import check_choice, check_int
from dflash_engine.config import DFLASH2_KEYS, MAX_LAYERS
from dflash_engine.errors import CheckpointError

_RENAMED = {"num_heads": "num_attention_heads", "num_kv_heads": "num_key_value_heads"}
_SAME = (
    *("hidden_size", "intermediate_size", "head_dim", "vocab_size", "block_size", "mask_token_id"),
    *("target_layer_ids", "target_hidden_size", "num_target_layers", "rms_norm_eps", "attention_bias"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping", *DFLASH2_KEYS),
)
_NEUTRAL = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "is_neox_style": True,
    "logit_scale": 1,
    "attention_value_scale": 1,
}
"""Keys that change the arithmetic, with the one value of each that the network computes."""


def _given(mapping: object, name: str) -> dict[str, Any]:
    if not isinstance(mapping, Mapping | None):
        raise CheckpointError(f"{name} must be a JSON object, not {mapping!r}")
    return {str(key): value for key, value in (mapping or {}).items() if value is not None}


def _agreed(keys: Mapping[str, Any], *spellings: str) -> Any:
    """The value of a setting that has several names, or None."""
    found = {name: keys[name] for name in spellings if name in keys}
    values = list(found.values())
    if any(value != values[0] for value in values):
        raise CheckpointError(f"these keys name one setting but disagree: {found}")
    return values[0] if values else None


def _masks(keys: Mapping[str, Any], layers: int) -> dict[str, Any]:
    types = keys.get("layer_types", ["full_attention"] * layers)
    if not isinstance(types, list) or len(types) != layers:
        raise CheckpointError(f"layer_types must list {layers} layers, not {types!r}")
    for kind in types:
        check_choice("each of layer_types", kind, ("full_attention", "sliding_attention"))
    marked = [kind == "sliding_attention" for kind in types]
    # Model-Optimizer marks no layer and sets use_swa; such layers are not causal by default.
    sliding = [True] * layers if keys.get("use_swa") and not any(marked) else marked
    window = keys.get("swa_window_size", keys.get("sliding_window"))
    if keys.get("use_sliding_window") is False and not keys.get("use_swa"):
        window = None
    elif any(sliding) and window is None:
        raise CheckpointError("layer_types has sliding layers but sliding_window is missing")
    causal = keys.get("is_causal", keys.get("causal"))
    return {
        "causal": marked if causal is None else [causal] * layers,
        "windows": [window if slides else None for slides in sliding],
    }


def _rope(keys: Mapping[str, Any]) -> dict[str, Any]:
    scaling = _given(keys.get("rope_scaling"), "rope_scaling") | _given(keys.get("rope_parameters"), "rope_parameters")
    if by_layer := {kind: scaling[kind] for kind in keys.get("layer_types", ["full_attention"]) if kind in scaling}:
        scaling = _given(_agreed(by_layer, *by_layer), "rope_parameters")
    thetas = _given({"rope_theta": keys.get("rope_theta"), "rope_parameters": scaling.pop("rope_theta", None)}, "")
    if kind := scaling.pop("type", None):
        scaling.setdefault("rope_type", kind)
    if "factor" in scaling and "max_position_embeddings" in keys:
        scaling.setdefault("original_max_position_embeddings", keys["max_position_embeddings"])
    return {"rope_theta": _agreed(thetas, *thetas), "rope_scaling": scaling}


def _default_taps(layers: int, target_layers: int) -> list[int]:
    if layers == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (layers - 1)) for index in range(layers)]


def read_nested(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `DrafterConfig` that `raw` gives or implies."""
    options = _given(raw.get("dflash_config"), "dflash_config")
    keys = _given(raw, "the config") | options
    fields: dict[str, Any] = {"family": detect_family(keys), "options": options}
    fields |= {name: keys.get(name) for name in _SAME} | {name: keys.get(key) for name, key in _RENAMED.items()}
    layers: Any = keys.get("num_hidden_layers")
    check_int("num_hidden_layers", layers, 1, MAX_LAYERS)
    fields |= _masks(keys, layers)
    rope = _rope(keys)
    for name, neutral in _NEUTRAL.items():
        if (value := (keys | rope["rope_scaling"]).get(name, neutral)) != neutral:
            raise CheckpointError(f"{name} = {value!r} is not supported in a drafter: only {neutral!r} is")
    shifted = _agreed(keys, "shift_label", "sample_from_anchor", "query_zero_predicts_next")
    fields = _given(fields | rope | {"shifted": shifted}, "")

    defaults = {"block_size": 16, "target_hidden_size": keys.get("hidden_size")}
    defaults["num_kv_heads"] = heads = keys.get("num_attention_heads")
    if isinstance(heads, int) and heads > 0 and isinstance(keys.get("hidden_size"), int):
        defaults["head_dim"] = keys["hidden_size"] // heads
    if isinstance(keys.get("num_target_layers"), int):
        defaults["target_layer_ids"] = _default_taps(layers, keys["num_target_layers"])
    return _given(defaults, "") | fields
