"""Two tensor-parallel workers, with vLLM's sharded embedding and head."""

import os

import pytest
import torch
import vllm

from dflash_engine import Capacity, Target, load_drafter
from tests.in_vllm.settings import ENGINE
from tests.support.drafters import Host
from tests.support.targets import plain_greedy, prompts, save_drafter, save_target


@pytest.mark.parametrize(("family", "shard"), [("dflash2", True), ("dflash", None)])
def test_two_ranks_draft_what_one_drafter_does(tmp_path, monkeypatch, family, shard):
    monkeypatch.setitem(os.environ, "VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    model, [prompt] = save_target(tmp_path / "target", rope_parameters={"rope_theta": 1e4}), prompts(11)
    drafter = save_drafter(tmp_path / "drafter", family, dflash_config={"target_layer_ids": [2, 0]})
    options = {"method": "dflash_engine", "model": str(drafter), "speculator_options": {"shard": shard}}
    engine = ENGINE | {"tensor_parallel_size": 2, "skip_tokenizer_init": True, "max_num_seqs": 1}
    llm = vllm.LLM(str(tmp_path / "target"), **engine, speculative_config=options)

    def watch(worker):
        drafter, worker.drafts = worker.model_runner.speculator.drafter, []
        step = drafter.step
        drafter.step = lambda inputs: worker.drafts.append((out := step(inputs)).tokens[0].tolist()) or out

    llm.collective_rpc(watch)
    [output] = llm.generate({"prompt_token_ids": prompt}, vllm.SamplingParams(temperature=0, max_tokens=5))
    first, second = llm.collective_rpc(lambda worker: worker.drafts)
    llm.llm_engine.engine_core.shutdown()

    assert list(output.outputs[0].token_ids) == (answer := plain_greedy(model, prompt, 5))
    states = model(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    target = Target.from_weights(model.model.embed_tokens.weight, model.lm_head.weight, 4)
    host = Host(load_drafter(drafter, target, Capacity(max_requests=1, max_length=32, pool_tokens=64)))
    assert first == second
    assert first[0] == host.step([(0, torch.cat([states[3][0], states[1][0]], 1), 11, answer[0])]).tokens[0].tolist()
