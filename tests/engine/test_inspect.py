import json
import logging

import pytest

from dflash_engine import SamplingParams
from dflash_engine.checkpoints.known import BUNDLED_DRAFTER, DEFAULT_TARGET
from dflash_engine.cli.main import main
from tests.support import DEVICE, STARTER
from tests.support.drafters import DFLASH, Host, drafter_for, features
from tests.support.targets import prompts, raw_config, tiny_llm


def test_a_bare_config(tmp_path, capsys):
    (file := tmp_path / "config.json").write_text(json.dumps(raw_config("dflash2")))
    for source in (file, tmp_path):
        assert main(["inspect", str(source), "--json", "--device", "cpu", "--requests", "2", "--context", "64"]) == 0
        report = json.loads(capsys.readouterr().out)
    assert [report[key] for key in ("family", "block_size", "draft_tokens", "target_layer_ids")] == [
        "dflash2",
        4,
        3,
        [0, 3],
    ]
    assert report["values"]["selector_rank"] == {"value": 32, "from": "dflash_config.selector_rank"}
    assert report["memory"]["pool_bytes"] > 2 * 64 * 2 * 2 * 2 * 32 * 2
    assert report["backends"]["TORCH"] is None
    assert "CUDA" in report["backends"]["FA4"]
    assert main(["inspect", str(file)]) == 0
    assert "inferred: only the mask slots predict" in capsys.readouterr().out


@pytest.mark.hub
@pytest.mark.parametrize(
    ("fault", "fix"),
    [
        ([], None),
        (["--override", "shifted=true"], "--override shifted=false"),
        (["--override", "rope_interleaved=true"], "--override rope_interleaved=false"),
    ],
)
@pytest.mark.pitfall("block-layout", "rope")
def test_a_misreading_is_named_and_a_right_one_is_not(capsys, fault, fix):
    drafter = STARTER if fault else BUNDLED_DRAFTER
    status = main(["inspect", str(drafter), "--target", DEFAULT_TARGET, "--json", *fault])
    report = json.loads(capsys.readouterr().out)
    assert (status, [each["fix"] for each in report["better"][:1]]) == ((3, [fix]) if fix else (0, []))
    assert fix or report["tau"] > 1.4


@pytest.mark.pitfall("silent-collapse")
def test_the_watchdog_warns_once_of_a_useless_drafter(pair, caplog):
    with caplog.at_level(logging.WARNING):
        tiny_llm(pair.target, pair.drafter).generate(
            prompts(5, 9), SamplingParams(temperature=0, repetition_penalty=3, max_tokens=200)
        )
    [message] = caplog.messages
    assert "dflash-engine inspect" in message


@pytest.mark.device
def test_the_watchdog_tells_weak_from_broken(caplog):
    for passes in (True, False):
        host = Host(drafter_for(DFLASH, device=DEVICE))
        for step in range(60 if DEVICE.type == "cpu" else 500):
            host.step([(slot, features(4), 1 + (passes and slot == step % 5), 3) for slot in range(4)]).tokens.cpu()
            for slot in range(4):
                host.reset(slot)
        assert ("inspect" in caplog.text) != passes
