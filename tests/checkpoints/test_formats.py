import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from dflash_engine import CheckpointError, UsageError, load_model, read_config
from dflash_engine.checkpoints.load import model_from_tensors, resolve_config
from tests.support.drafters import CONFIGS, network
from tests.support.targets import SIZES, raw_config, save_drafter

LAYERS = SIZES | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
LAYERS |= {"rope_parameters": {"rope_theta": 1e4}, "model_type": "qwen3"}
FLAT = LAYERS | {"mask_token_id": 5, "target_layer_ids": [0, 1, 3], "block_size": 4}


def speculators(kind="dflash", drafts=3, layers=LAYERS, **changes):
    methods = {"proposal_methods": [{"speculative_tokens": drafts}]}
    keys = {"aux_hidden_state_layer_ids": [1, 2, 4], "mask_token_id": 5, "block_size": 4, "speculators_config": methods}
    return {"speculators_model_type": kind, "transformer_layer_config": layers, **keys, **changes}


def nested(**keys):
    return LAYERS | {"dflash_config": {"mask_token_id": 5, "target_layer_ids": [0, 1, 3], "block_size": 4} | keys}


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (nested(), ("nested", "dflash", 3, (True, False), "query")),
        (nested(projector_type="dspark", markov_rank=8), ("nested", "dspark", 4, (True, False), "query")),
        (nested(causal=False) | {"dspark_markov_rank": 8}, ("nested", "dspark", 4, (False, False), "query")),
        (
            nested(causal=True) | {"architectures": ["DFlashLagunaForCausalLM"]},
            ("nested", "laguna", 3, (True, True), "query"),
        ),
        (speculators(), ("speculators", "dflash", 3, (True, False), "anchor")),
        (speculators(sliding_window_non_causal=True), ("speculators", "dflash", 3, (False, False), "anchor")),
        (speculators("dspark"), ("speculators", "dspark", 3, (True, False), "anchor")),
        (speculators("dspark", 4), ("speculators", "dspark", 4, (True, False), "anchor")),
        (speculators("dflash2"), ("speculators", "dflash2", 3, (False, False), "anchor")),
        (FLAT | {"model_type": "muse_glimmer_assistant"}, ("transformers", "dflash", 3, (False, False), "inclusive")),
        (
            FLAT | {"architectures": ["Qwen3DSparkModel"], "num_anchors": 8},
            ("deepspec", "dspark", 4, (False, False), "query"),
        ),
    ],
)
@pytest.mark.pitfall("layer-taps", "config-spelling", "causality")
def test_each_format_has_its_own_rules(raw, expected):
    config = resolve_config(raw)
    assert (config.format, config.family, config.draft_tokens, config.causal, config.window_rule) == expected
    assert (config.target_layer_ids, config.windows, config.qk_norm) == ((0, 1, 3), (9, None), True)


def test_origins_name_the_key_the_inference_or_the_override():
    layers = LAYERS | {"model_type": "llama", "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25}}
    config = resolve_config(speculators(layers=layers), {"mask_token_id": 7})
    assert (config.partial_rotary_factor, config.qk_norm) == (1, True)
    assert config.origins["partial_rotary_factor"].startswith("inferred: speculators trains without")
    assert config.origins["num_heads"] == "transformer_layer_config.num_attention_heads"
    assert config.origins["target_layer_ids"] == "aux_hidden_state_layer_ids, less 1"
    assert config.origins["mask_token_id"] == "override"


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (nested(projector_type="domino"), "'domino'"),
        (speculators("xpress"), "'xpress'"),
        (nested(attention_mode="mla"), "MLA"),
        (nested() | {"num_experts": 8}, "MoE"),
        (FLAT | {"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel"),
        (nested(projector_type="lilicorr"), "lilicorr_"),
        (nested(gating="per-channel") | {"architectures": ["Laguna"]}, "gating"),
        (
            nested()
            | {"rope_parameters": {"full_attention": {"rope_theta": 9}, "sliding_attention": {"rope_theta": 5}}},
            "differ in their rotary settings",
        ),
    ],
)
def test_refused_by_name(raw, message):
    with pytest.raises(UsageError, match=message):
        resolve_config(raw)


@given(
    st.sampled_from([raw_config("dflash2"), speculators("dspark"), nested()]),
    st.data(),
    st.sampled_from([None, -1, 0, 2.5, "x", True, [], ["x"], {}, {"a": 1}]),
)
def test_any_wrong_value_resolves_or_gets_our_error(raw, data, value):
    try:
        config = resolve_config(raw | {data.draw(st.sampled_from(sorted(raw))): value})
    except UsageError as error:
        assert str(error)
    else:
        assert config.draft_tokens > 0


def test_sharded_files(tmp_path):
    tensors = {name: x.clone() for name, x in load_file(save_drafter(tmp_path) / "model.safetensors").items()}
    (tmp_path / "model.safetensors").unlink()
    files = {name: f"part-{len(name) % 2}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    torch.testing.assert_close(load_model(tmp_path, read_config(tmp_path)).checkpoint_tensors(), tensors)


def loaded(family, edit):
    edit(tensors := dict(network(CONFIGS[family]).checkpoint_tensors()))
    return model_from_tensors(tensors.items(), CONFIGS[family], torch.float32, "cpu").checkpoint_tensors()


@pytest.mark.parametrize(("key", "shape"), [("_scale", ()), ("_scale", (64, 1)), ("_scale_inv", (2, 4))])
@pytest.mark.pitfall("quantised-drafter")
def test_fp8_weights(key, shape):
    weight, scale = torch.randn(64, 128).to(torch.float8_e4m3fn), torch.rand(shape)
    stored = {"fc.weight": weight, f"fc.weight{key}": scale, "fc.input_scale": torch.ones(())}
    spread = torch.kron(scale, torch.ones(32, 32)) if shape == (2, 4) else scale
    torch.testing.assert_close(loaded("dflash", lambda t: t.update(stored))["fc.weight"], weight.float() * spread)


def test_nvfp4_weights():
    scale = torch.tensor([1.0, 2.0] * 4).repeat(64, 1).to(torch.float8_e4m3fn)
    weight = torch.tensor([0x71, 0x2D, 0x00, 0xF4], dtype=torch.uint8).repeat(64, 16)
    stored = {"fc.weight": weight, "fc.weight_scale": scale, "fc.weight_scale_2": torch.tensor(0.5)}
    row = loaded("dflash", lambda t: t.update(stored))["fc.weight"][9]
    assert row[16:24].tolist() == (2 * row[:8]).tolist() == [0.5, 6, -3, 1, 0, 0, 2, -6]


@pytest.mark.parametrize(
    ("family", "renames"),
    [
        ("dspark-rnn", {"markov_head.": "", "confidence_head.proj": "confidence_proj"}),
        ("dspark-rnn", {"markov_head.": "logit_head.markov_head."}),
        (
            "lilicorr",
            {
                "feature_mlp.0": "feature_norm",
                "mlp.1": "mlp.up_proj",
                "mlp.3": "mlp.down_proj",
                ".mlp.0": ".mlp.up_proj",
                ".mlp.2": ".mlp.down_proj",
            },
        ),
    ],
)
def test_other_spellings_of_tensors(family, renames):
    def rename(tensors):
        for old, new in renames.items():
            for name in [name for name in tensors if old in name]:
                tensors[name.replace(old, new)] = tensors.pop(name)

    torch.testing.assert_close(loaded(family, rename), loaded(family, len))


def test_a_map_of_ids_is_not_taken_for_offsets():
    with pytest.raises(CheckpointError, match="offset"):
        loaded("dspark-gated", lambda t: t.update(d2t=torch.arange(128, 224)))
