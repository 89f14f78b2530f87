"""vLLM in this process, with every draft checked against a drafter that is given the request whole and alone."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
import vllm
from transformers import AutoModelForCausalLM

from dflash_engine import Capacity, Target, known_drafter, load_drafter
from dflash_engine.hosts.vllm.speculator import Speculator
from tests.in_vllm.settings import ENGINE
from tests.support.drafters import Host
from tests.support.tape import Tapes

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = (
    "Tom has {} apples and Ann has 7 pears. They walk to the market, sell some fruit and buy bread. " * 2 + "Then Tom"
)


@pytest.fixture(scope="module")
def world():
    options = {"method": "dflash_engine", "speculator_options": {"speculation": "published", "sample_drafts": False}}
    # One block is vLLM's null block, so two requests of over 64 tokens do not fit.
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 40, "num_gpu_blocks_override": 6, "max_model_len": 128}
    drafts, propose = [], Speculator.propose

    def spy(self, batch, *arguments, **named):
        tokens = propose(self, batch, *arguments, **named)
        if not named.get("dummy_run"):
            kept = batch.seq_lens[: batch.num_reqs] - arguments[5]
            rows = zip(batch.req_ids, kept.tolist(), tokens.tolist(), arguments[4], strict=True)
            drafts.extend(row[:3] for row in rows if row[3])
        return tokens

    llm = vllm.LLM(NAME, **(ENGINE | limits), speculative_config=options, disable_log_stats=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Speculator, "propose", spy)
        yield SimpleNamespace(llm=llm, drafts=drafts)


@cache
def oracle():
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)
    target = Target.from_weights(model.model.embed_tokens.weight, model.lm_head.weight, 30)
    capacity = Capacity(max_requests=1, max_length=128, pool_tokens=128)
    return model, Host(load_drafter(known_drafter(NAME), target, capacity, speculation="published"))


def check(world, outputs):
    model, host = oracle()
    for output in outputs:
        prompt, answer = output.prompt_token_ids, list(output.outputs[0].token_ids)
        out = model(torch.tensor([tokens := prompt + answer]), output_hidden_states=True)
        assert out.logits[0, len(prompt) - 1 : -1].argmax(1).tolist() == answer
        features = torch.cat([out.hidden_states[tap + 1][0] for tap in host.drafter.taps], 1)
        rounds = [row for row in world.drafts if row[0].split("-")[0] == output.request_id and row[1] < len(tokens)]
        assert len(rounds) >= len(answer) // 8
        for _, kept, drafts in rounds:
            host.reset(0)
            assert host.step([(0, features, kept, tokens[kept])]).tokens[0].tolist() == drafts


def greedy(count):
    return vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)


@pytest.mark.pitfall("prefix-lost", "prefix-hit")
def test_a_cached_prefix_drafts_as_the_chunked_prefill_did(world):
    outputs = [world.llm.generate(STORY.format(12, 12), greedy(8))[0] for _ in range(2)]
    assert [output.num_cached_tokens for output in outputs] == [0, 32]
    check(world, outputs)


def test_preemption_and_reused_slots(world):
    check(world, world.llm.generate([STORY.format(count, 1) for count in (3, 4, 5)], greedy(20)))
    assert sum(metric.value for metric in world.llm.get_metrics() if metric.name == "vllm:num_preemptions") > 0


def test_an_abort_harms_no_other(world):
    engine, outputs = world.llm.llm_engine, []
    for name, prompt in (
        ("gone", "Count: 1, 2, 3,"),
        ("stays", "The days of the week are"),
        ("later", "def add(a, b):"),
    ):
        engine.add_request(name, prompt, greedy(10))
    for step in range(100):
        if step == 2:
            engine.abort_request(["gone"])
        if engine.has_unfinished_requests():
            outputs += [output for output in engine.step() if output.finished]
    assert sorted(output.request_id for output in outputs) == ["later", "stays"]
    check(world, outputs)


def test_graphs_and_confidence_by_vllms_contract(world, monkeypatch):
    """The calls that vLLM makes on a GPU, with a recorder in the place of CUDA graphs."""
    from vllm.config import CUDAGraphMode

    [runner] = world.llm.collective_rpc(lambda worker: worker.model_runner)
    speculator, tapes = runner.speculator, Tapes()
    monkeypatch.setattr(speculator._weights, "_confidence", True)
    monkeypatch.setattr(speculator.speculative_config, "enforce_eager", False)
    monkeypatch.setattr("dflash_engine.runtime.drafter.Drafter.capture_if_it_pays", lambda self: self.capture(tapes))
    world.llm.reset_prefix_cache()
    caches = runner.kv_cache_config, runner.block_tables, runner.input_buffers, runner.attn_groups
    with vllm.config.set_current_vllm_config(runner.vllm_config):
        speculator.set_attn(runner.model_state, *caches, runner.kernel_block_sizes)
    speculator.init_cudagraph_manager(CUDAGraphMode.FULL_AND_PIECEWISE)
    speculator.capture()
    speculator.draft_token_confidence_probs.fill_(-1)
    check(world, world.llm.generate(["One, two,", "Paris is the capital of"], [greedy(4), greedy(9)]))
    assert tapes.replays > 2
    assert ((speculator.draft_token_confidence_probs > 0) & (speculator.draft_token_confidence_probs <= 1)).all()
