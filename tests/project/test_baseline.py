from dataclasses import replace

import pytest
import torch

from benchmarks.baseline import Baseline
from dflash_engine.ops.plain import PLAIN
from tests.support import DEVICE
from tests.support.drafters import CONFIGS, Host, drafter_for, features, network, target_for


@pytest.mark.device
@pytest.mark.parametrize("config", [CONFIGS["dflash"], CONFIGS["dflash2"]], ids=["dflash", "dflash2"])
def test_the_baseline_drafts_what_we_do(config):
    config = replace(config, causal=(False, False), windows=(None, None))
    dtype, rows = torch.float16 if DEVICE.type == "cuda" else torch.float32, features(12)
    expected = Host(drafter_for(config, ops=PLAIN)).step(
        [(slot, part, 4, 7) for slot, part in enumerate(rows.split(4))]
    )
    baseline = Baseline(network(config).to(DEVICE, dtype), target_for(config, dtype, DEVICE), batch=3, context=4)
    assert baseline(rows.to(DEVICE, dtype), torch.tensor([7] * 3, device=DEVICE)).tolist() == expected.tokens.tolist()
