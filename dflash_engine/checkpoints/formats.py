"""What a raw config means. Where libraries disagree, each format is read as its own training code reads it."""

from collections.abc import Mapping
from typing import Any

from dflash_engine.checkpoints.detect import detect_family, detect_format
from dflash_engine.checkpoints.keys import Keys, Reading, agreed, given
from dflash_engine.checks import check_choice, check_int
from dflash_engine.config import DFLASH2_KEYS, LILICORR_KEYS, MAX_LAYERS
from dflash_engine.errors import CheckpointError

_SPELLINGS = {
    "num_heads": ("num_attention_heads",),
    "num_kv_heads": ("num_key_value_heads",),
    "output_multiplier": ("output_multiplier", "logit_scale"),
    "shifted": ("shift_label", "sample_from_anchor", "query_zero_predicts_next"),
    "attention_sinks": ("attention_sink_bias",),
}
_SAME = (
    *("hidden_size", "intermediate_size", "head_dim", "vocab_size", "draft_vocab_size", "block_size", "mask_token_id"),
    *("target_hidden_size", "num_target_layers", "rms_norm_eps", "attention_bias", "attention_value_scale"),
    *("trained_length", "input_embedding_scale", "final_logit_softcapping", *DFLASH2_KEYS, *LILICORR_KEYS),
)
_WITHOUT_QK_NORM = ("llama", "mistral", "qwen2", "gemma", "phi3")
_WITH_OFFSET_NORMS = ("gemma", "qwen3_5", "qwen3_next")


def _sizes(read: Reading, form: str) -> None:
    keys, fields = read.keys, read.fields
    for name in _SAME:
        read.take(name)
    for name, spellings in _SPELLINGS.items():
        read.take(name, *spellings)
    hidden, heads = fields.get("hidden_size"), fields.get("num_heads")
    read.infer("block_size", 8 if form == "speculators" else 16, "the format's default")
    read.infer("target_hidden_size", hidden, "hidden_size")
    read.infer("num_kv_heads", heads, "one for each head")
    if isinstance(hidden, int) and isinstance(heads, int) and heads > 0:
        read.infer("head_dim", hidden // heads, "hidden_size over the heads")
    if form == "transformers":
        read.infer("rms_norm_eps", 1e-5, "the format's default")
        read.infer("vocab_size", 0, "the target's")
    if form != "nested" or "projector_type" in keys:
        read.infer("input_embedding_scale", 1.0, "this format trains on the raw table")
    if keys.get("hidden_act", "silu") != "silu":
        raise CheckpointError(f"hidden_act = {keys['hidden_act']!r} is not supported in a drafter: only 'silu' is")
    backbone = str(keys.get("model_type"))
    if form == "nested" and fields["family"] != "laguna" and backbone in _WITHOUT_QK_NORM:
        read.infer("qk_norm", False, f"{backbone} layers have none")
    if form == "nested" and backbone.startswith(_WITH_OFFSET_NORMS):
        read.infer("offset_norms", True, f"{backbone} layers multiply by 1 + weight")


def _taps(read: Reading, layers: int) -> None:
    keys = read.keys
    read.take("target_layer_ids")
    # These count hidden states, of which the first is the embedding.
    for key in ("aux_hidden_state_layer_ids", "eagle_aux_hidden_state_layer_ids"):
        if key in keys and "target_layer_ids" not in read.fields:
            if not isinstance(keys[key], list) or not all(isinstance(tap, int) for tap in keys[key]):
                raise CheckpointError(f"{key} must be a list of integers, not {keys[key]!r}")
            read.set("target_layer_ids", [tap - 1 for tap in keys[key]], f"{keys.paths[key]}, less 1")
    if isinstance(depth := keys.get("num_target_layers"), int):
        spread = [round(1 + index * (depth - 4) / (layers - 1)) for index in range(layers)] if layers > 1 else None
        read.infer("target_layer_ids", spread or [depth // 2], "spread over num_target_layers")


def _masks(read: Reading, form: str, layers: int) -> None:
    keys, usual = read.keys, "sliding_attention" if form == "transformers" else "full_attention"
    types = keys.get("layer_types", [usual] * layers)
    if not isinstance(types, list) or len(types) != layers:
        raise CheckpointError(f"layer_types must list {layers} layers, not {types!r}")
    for kind in types:
        check_choice("each of layer_types", kind, ("full_attention", "sliding_attention"))
    marked = [kind == "sliding_attention" for kind in types]
    # Model-Optimizer marks no layer and sets use_swa; such layers are not causal by default.
    sliding = [True] * layers if keys.get("use_swa") and not any(marked) else marked
    key = "swa_window_size" if "swa_window_size" in keys else "sliding_window"
    if not any(sliding):
        read.infer("windows", [None] * layers, "no layer slides")
    elif form == "nested" and keys.get("use_sliding_window") is False and not keys.get("use_swa"):
        read.set("windows", [None] * layers, "use_sliding_window")
    elif key not in keys:
        raise CheckpointError("layer_types has sliding layers but sliding_window is missing")
    else:
        read.set("windows", [keys[key] if slides else None for slides in sliding], key)
    rule = {"speculators": "anchor", "transformers": "inclusive"}.get(form, "query")
    read.infer("window_rule", rule, "the format's rule")

    flag = next((key for key in ("is_causal", "causal") if key in keys), None)
    if form == "nested" and flag:
        read.set("causal", [keys[flag]] * layers, flag)
    elif form == "speculators" and "sliding_window_non_causal" in keys:
        causal = [slides and not keys["sliding_window_non_causal"] for slides in marked]
        read.set("causal", causal, "sliding_window_non_causal")
    elif form == "nested" or (form == "speculators" and read.fields["family"] != "dflash2"):
        read.infer("causal", marked, "sliding layers are causal, and full ones are not")
    read.infer("causal", [False] * layers, "never, in this format")


def _rope(read: Reading, form: str) -> None:
    keys = read.keys
    places = [key for key in ("rope_scaling", "rope_parameters") if key in keys]
    scaling = {name: value for key in places for name, value in given(keys[key], key).items()}
    if by_layer := {kind: scaling[kind] for kind in keys.get("layer_types", ["full_attention"]) if kind in scaling}:
        scaling, *others = (given(settings, "rope_parameters") for settings in by_layer.values())
        if any(other != scaling for other in others):
            raise CheckpointError(f"layers that differ in their rotary settings are not supported: {by_layer}")
    for name in ("rope_theta", "partial_rotary_factor"):
        found = {keys.paths[name]: keys[name]} if name in keys else {}
        if name in scaling:
            found[f"{keys.paths[places[-1]]}.{name}"] = scaling.pop(name)
        if found and name == "partial_rotary_factor" and form == "speculators":
            read.infer(name, 1.0, f"speculators trains without regard to {', '.join(found)}")
        elif found:
            read.set(name, agreed(found), *found)
    if kind := scaling.pop("type", None):
        scaling.setdefault("rope_type", kind)
    if scaling.get("rope_type", "default") != "default":
        if trained := keys.get("original_max_position_embeddings", keys.get("max_position_embeddings")):
            scaling.setdefault("original_max_position_embeddings", trained)
            if scaling["rope_type"] == "longrope" and isinstance(longest := keys.get("max_position_embeddings"), int):
                scaling.setdefault("factor", longest / scaling["original_max_position_embeddings"])
        read.set("rope_scaling", scaling, *places)
    if "is_neox_style" in keys:
        read.set("rope_interleaved", not keys["is_neox_style"], "is_neox_style")


def _dspark(read: Reading, form: str) -> None:
    keys = read.keys
    for name in ("markov_rank", "markov_head_type", "confidence_head_with_markov"):
        read.take(name)
    read.take("confidence_head", "enable_confidence_head", "use_confidence_head")
    if form == "speculators":
        read.infer("markov_rank", 256, "the format's default")
        read.infer("confidence_head", True, "the format's default")
        methods = given(keys.get("speculators_config"), "speculators_config").get("proposal_methods") or [{}]
        if drafts := given(methods[0], "proposal_methods").get("speculative_tokens"):
            read.infer("shifted", drafts == read.fields["block_size"], f"speculative_tokens is {drafts}")
    read.infer("confidence_head", bool(keys.get("confidence_head_alpha")), "confidence_head_alpha")
    read.infer("shifted", True, "DSpark's anchor predicts too")


def read_fields(raw: Mapping[str, Any]) -> Reading:
    read = Reading(keys := Keys(raw))
    read.set("format", *detect_format(keys))
    read.set("family", *detect_family(keys))
    read.set("options", given(raw.get("dflash_config"), "dflash_config"), "dflash_config")
    form, family, layers = read.fields["format"], read.fields["family"], keys.get("num_hidden_layers")
    check_int("num_hidden_layers", layers, 1, MAX_LAYERS)
    assert isinstance(layers, int)
    _sizes(read, form)
    _taps(read, layers)
    _masks(read, form, layers)
    _rope(read, form)
    if form == "deepspec":
        read.infer("shifted", True, "always, in this format")
    if family == "dspark":
        _dspark(read, form)
    if family == "dflash2" and form == "speculators":
        for name, value in zip(DFLASH2_KEYS, (2, 16, 256, 16), strict=True):
            read.infer(name, value, "the format's default")
    if family == "laguna" and keys.get("gating", True) not in (True, "per-head"):
        raise CheckpointError(f"gating = {keys['gating']!r} is not supported: Laguna's is true or 'per-head'")
    read.infer("shifted", False, "only the mask slots predict")
    return read
