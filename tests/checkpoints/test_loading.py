import json
from dataclasses import replace

import pytest
import torch

from dflash_engine import CheckpointError, UsageError, load_drafter, read_config
from dflash_engine.checkpoints.load import resolve_config
from tests.support.drafters import CAPACITY, CONFIGS, DFLASH, Host, drafter_for, features, network, target_for
from tests.support.targets import raw_config, save_drafter

SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}


def load(folder, **options):
    return load_drafter(folder, target_for(DFLASH), CAPACITY, **options)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop("layers.1.self_attn.k_norm.weight"), "missing tensors: layers.1.self_attn.k_norm.weight"),
        (lambda t: t.update({"extra_norm.weight": torch.ones(3)}), "does not use: extra_norm.weight"),
        (lambda t: t.update({"fc.weight": torch.ones(64, 64)}), r"fc.weight has shape \[64, 64\] .* \[64, 128\]"),
        (lambda t: t.update({"fc.weight": t["fc.weight"].to(torch.int8)}), "fc.weight is stored quantised"),
    ],
)
@pytest.mark.pitfall("unused-weights", "quantised-drafter")
def test_a_wrong_tensor_is_named(tmp_path, edit, message):
    with pytest.raises(CheckpointError, match=message):
        load(save_drafter(tmp_path, edit=edit))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 32}, "hidden_size is 32 but the target's is 64"),
        ({"vocab_size": 100}, "vocab_size is 100"),
        ({"num_target_layers": 36}, "num_target_layers is 36"),
        ({"num_target_layers": None, "dflash_config": {"target_layer_ids": [0, 4]}}, "names layer 4"),
    ],
)
@pytest.mark.pitfall("layer-taps")
def test_a_drafter_for_another_target(tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=f"made for another target.*{message}"):
        load(save_drafter(tmp_path, **changes))


def test_damaged_files(tmp_path):
    weights = save_drafter(tmp_path) / "model.safetensors"
    for content in (weights.read_bytes()[:5000], b"version 1\noid sha256:00\nsize 12\n"):
        weights.write_bytes(content)
        with pytest.raises(CheckpointError, match="cut short, or a Git LFS pointer"):
            load(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"has no model\.safetensors"):
        load(tmp_path)
    with pytest.raises(CheckpointError, match="does not exist"):
        load(tmp_path / "absent")


def test_a_config_with_a_byte_order_mark(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(raw_config()), encoding="utf-8-sig")
    assert read_config(tmp_path) == resolve_config(raw_config())


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.pitfall("unused-weights")
def test_every_tensor_moves_the_output(config):
    work = [(0, features(12), 12, 9)]

    def proposal(model):
        out = Host(drafter_for(config, model=model, confidence=True)).step(work, temperature=1.0)
        return torch.cat([out.proposal.probs.log().flatten(), out.confidence.flatten(), out.tokens.flatten()])

    before = proposal(network(config))
    for name in network(config).checkpoint_tensors():
        model = network(config)
        (tensor := model.checkpoint_tensors()[name]).add_(
            0.1 * torch.randn_like(tensor) if tensor.is_floating_point() else 1
        )
        assert (proposal(model) - before).abs().max() > 1e-4, name


@pytest.mark.pitfall("block-layout", "config-spelling", "rope")
def test_spellings_resolve_alike():
    usual = resolve_config(raw_config())
    moved = raw_config(
        block_size=None, rope_theta=None, rope_parameters={"rope_theta": 1e4}, dflash_config={"block_size": 4}
    )
    assert replace(resolve_config(moved), options={}) == replace(usual, options={})
    for flag in ("sample_from_anchor", "query_zero_predicts_next", "shift_label"):
        assert resolve_config(raw_config(dflash_config={flag: True})).draft_tokens == usual.draft_tokens + 1 == 4


@pytest.mark.parametrize(
    ("changes", "causal", "windows"),
    [
        (SLIDING, (True, False), (9, None)),
        (SLIDING | {"is_causal": False}, (False, False), (9, None)),
        (SLIDING | {"dflash_config": {"causal": True}}, (True, True), (9, None)),
        (SLIDING | {"use_sliding_window": False}, (True, False), (None, None)),
    ],
)
@pytest.mark.pitfall("causality")
def test_each_layer_has_its_own_mask(changes, causal, windows):
    config = resolve_config(raw_config(**changes))
    assert (config.causal, config.windows) == (causal, windows)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_theta": 5.0}}, "disagree"),
        ({"rope_theta": None}, "does not give rope_theta"),
        ({"partial_rotary_factor": 0.1}, "partial_rotary_factor"),
        ({"hidden_size": 10**9}, "hidden_size must be an integer from 1 to"),
        ({"dflash_config": {"target_layer_ids": [0, 4]}}, "target_layer_ids"),
        ({"dflash_config": {"mask_token_id": 224}}, "mask_token_id"),
    ],
)
@pytest.mark.pitfall("config-spelling")
def test_a_bad_config_names_its_key(changes, message):
    with pytest.raises(UsageError, match=message):
        resolve_config(raw_config(**changes))


def test_overrides(tmp_path):
    assert load(save_drafter(tmp_path), overrides={"target_layer_ids": [1, 2]}).taps == (1, 2)
    with pytest.raises(CheckpointError, match="cannot override taps"):
        load(tmp_path, overrides={"taps": [1]})
