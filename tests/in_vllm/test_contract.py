from types import SimpleNamespace

import pytest
import rig  # noqa: F401 (it lets the verification kernels run)
import torch
from scipy.stats import chisquare
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from dflash_engine import Proposal, StepOutput, UsageError
from dflash_engine.hosts.vllm.seam import check_overrides, using_seam
from dflash_engine.hosts.vllm.speculator import Speculator
from dflash_engine.hosts.vllm.steps import DraftLogits
from tests.in_vllm.settings import ENGINE


def configure(**speculative):
    arguments = ENGINE | {"speculative_config": {"method": "dflash_engine", **speculative}}
    return EngineArgs("HuggingFaceTB/SmolLM2-135M-Instruct", **arguments).create_engine_config()


def test_the_draft_count_and_the_taps_come_from_our_config():
    config = configure(num_speculative_tokens=20, speculator_options={"overrides": {"target_layer_ids": [9, 2, 29]}})
    assert config.speculative_config.num_speculative_tokens == 15
    assert config.speculative_config.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids == [3, 10, 30]
    assert not hasattr(config.model_config.hf_config, "eagle_aux_hidden_state_layer_ids")


@pytest.mark.parametrize(
    ("speculative", "message"),
    [
        ({"speculator_options": {"backend": "TRITON"}}, "'backend' is no option"),
        ({"speculator_options": {"sample_drafts": True}}, "probabilistic"),
        ({"speculator_options": {"overrides": {"vocab_size": 99}}}, "another target"),
        ({"attention_backend": "TRITON_ATTN"}, "set attention_backend in speculator_options"),
        ({"model": "/no/such/folder"}, "does not exist"),
    ],
)
def test_refusals(speculative, message):
    with pytest.raises(ValueError, match=message):
        configure(**speculative)


def test_a_changed_seam_is_named(monkeypatch):
    monkeypatch.setattr(DraftModelSpeculator, "load_draft_model", lambda self, config: None)
    with pytest.raises(UsageError, match=r"vLLM 0\.36.*load_draft_model takes other arguments"):
        check_overrides(Speculator, DraftModelSpeculator)
    with pytest.raises(UsageError, match=r"install vllm==0\.36"), using_seam():
        from vllm.v1.worker.gpu.spec_decode import gone  # noqa: F401


def test_vllms_sampled_verification_of_our_proposal_gives_the_targets_distribution():
    count, temperature = 400, 0.6
    target = torch.tensor([0.2, 0.0, 0.7, 0.5])
    ids, probs = torch.tensor([3, 1]).expand(count, 1, 2), torch.tensor([0.25, 0.75]).expand(count, 1, 2)
    drafts = ids[0, 0][torch.multinomial(probs[:, 0], 1)]
    cache = DraftLogitsCache(
        count, 1, 4, dtype=torch.float32, fill=-torch.inf, device=torch.device("cpu"), sharded=False
    )
    slots, temperatures = torch.arange(count).int(), torch.full((count,), temperature)
    out = StepOutput(tokens=drafts, lengths=None, proposal=Proposal(ids, probs))
    DraftLogits(cache.values).write(SimpleNamespace(slots=slots, temperature=temperatures), out)
    depth = torch.tensor([0, 1]).repeat(count)
    tokens, lengths = rejection_sample(
        *(target.repeat(2 * count, 1), cache, drafts.repeat(1, 2).view(-1).int(), torch.arange(count + 1).int() * 2),
        *(depth + 5, slots, slots.repeat_interleave(2), depth.int(), temperatures, torch.arange(count) * 7919, 1),
    )
    wanted = (target.double() / temperature).softmax(0)
    assert chisquare(tokens[:, 0].bincount(minlength=4), wanted * count).pvalue > 1e-3
    # A draft passes with chance sum(min(p, q)).
    assert abs((lengths == 2).float().mean() - wanted[1] - 0.25) < 0.08
