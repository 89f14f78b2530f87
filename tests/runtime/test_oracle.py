"""Drafts against Z Lab's `dflash` package. A broken drafter still gives correct text, so nothing else would notice."""

import json
from time import perf_counter

import dflash.model
import pytest
import torch
from transformers import AutoModelForCausalLM

from dflash_engine import LLM, SamplingParams, load_drafter
from dflash_engine.checkpoints.known import DEFAULT_TARGET
from dflash_engine.cli.main import main
from dflash_engine.ops.plain import PLAIN
from tests.support import STARTER, error
from tests.support.drafters import CAPACITY, DFLASH, Host, features, target_for
from tests.support.targets import prompts, save_byte_tokenizer, save_drafter, save_target, tiny_llm

_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9, "use_sliding_window": True}
VARIANTS = {
    "full": {},
    "mixed windows": _SLIDING,
    "non-causal window": _SLIDING | {"is_causal": False},
    "causal": {"is_causal": True, "attention_bias": True},
    "yarn": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    "scales": {
        "dflash_config": {"input_embedding_scale": 2.0, "output_multiplier": 0.7, "final_logit_softcapping": 4.0}
    },
}


@pytest.fixture(autouse=True)
def _cpu_clock(monkeypatch):
    monkeypatch.setattr(dflash.model, "_cuda_time", perf_counter)


def oracle_of(folder):
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(dflash.model, name).from_pretrained(folder, dtype=torch.float32).eval()


@pytest.mark.parametrize("family", ["dflash", "dflash2"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("ops", [None, PLAIN], ids=["kernels", "plain"])
@pytest.mark.pitfall("rope", "shared-embedding", "sliding-window")
def test_logits_picks_and_proposals(tmp_path, family, variant, ops):
    folder, target = save_drafter(tmp_path, family, **VARIANTS[variant]), target_for(DFLASH)
    host, oracle = Host(load_drafter(folder, target, CAPACITY, speculation="published", ops=ops)), oracle_of(folder)
    model, seen = host.drafter.model, []
    select = model.select
    model.select = lambda *arguments: (seen.append(arguments[0]), select(*arguments))[1]
    # The context passes W - 1, W, W + 1 and 3W.
    for rows, keep in ((8, 8), (4, 1), (4, 1), (17, 17)):
        anchor = keep + 30
        greedy = host.step([(1, features(rows), keep, anchor)])
        sampled = host.step([(1, features(1), 0, anchor)], temperature=0.9)
        context = host.context[1]
        block = target.embed[torch.tensor([[anchor, 5, 5, 5]])] * (model.config.input_embedding_scale or 1)
        positions = torch.arange(len(context) + 4)[None]
        hidden = oracle(position_ids=positions, noise_embedding=block, target_hidden=context[None])[:, 1:]
        logits, (ids, scores) = oracle.compute_logits(hidden, target.head), seen[-1]
        assert (scores - (logits if ids is None else logits.gather(2, ids))).abs().max() < 1e-4
        if family == "dflash":
            assert torch.equal(greedy.tokens, logits.argmax(2))
            assert error(sampled.proposal.probs, (logits / 0.9).softmax(2)) < 1e-4
            continue
        assert torch.equal(greedy.tokens, oracle.propose(hidden, torch.tensor([anchor]), target.head, 0.0)[0])
        # Led along our sampled path, the oracle must give the same distributions.
        top, picks = logits.topk(4, sorted=False).indices, iter(zip(sampled.tokens.T, range(3), strict=True))

        def follow(probs, top=top, picks=picks):
            token, slot = next(picks)
            return (top[:, slot] == token[:, None]).int().argmax(1).view(probs.shape[:-1])

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dflash.model, "_sample_probs", follow)
            tokens, candidates, probs = oracle.propose(hidden, torch.tensor([anchor]), target.head, 0.9)
        assert torch.equal(tokens, sampled.tokens)
        ours = torch.zeros_like(logits).scatter(2, sampled.proposal.ids, sampled.proposal.probs)
        assert error(ours, torch.zeros_like(logits).scatter(2, candidates, probs)) < 1e-4


def assert_same_rounds(llm, oracle, model, batch, count):
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    together = llm.generate(batch, params)
    assert together[0] == llm.generate(batch[:1], params)[0]
    for prompt, result in zip(batch, together, strict=True):
        theirs = dflash.model.dflash_generate(oracle, model, torch.tensor([prompt]), count, None, return_stats=True)
        assert result.token_ids == theirs.output_ids[0, len(prompt) :].tolist()
        assert result.accept_lengths == theirs.acceptance_lengths
    assert max(length for result in together for length in result.accept_lengths) > 1


@pytest.mark.parametrize("family", ["dflash", "dflash2"])
def test_rounds_of_a_drafter_that_we_trained(tmp_path, family):
    model = save_target(tmp_path / "target", vocab_size=256)
    save_byte_tokenizer(tmp_path / "target")
    (tmp_path / "prompts.txt").write_text("Why?\nWhy?\n")
    options = f"--family {family} --steps 12 --learning-rate 0.01 --max-tokens 30 --documents 2 --taps 2 --device cpu"
    paths = "--target", tmp_path / "target", "--prompts", tmp_path / "prompts.txt", "--out", tmp_path / "drafter"
    assert main(["train", *map(str, paths), *options.split()]) == 0
    llm = tiny_llm(tmp_path / "target", tmp_path / "drafter")
    batch = llm.encode_chats([[{"role": "user", "content": text}] for text in ("Why?", "Why not?")])
    assert_same_rounds(llm, oracle_of(tmp_path / "drafter"), model, batch, 40)


@pytest.mark.parametrize("family", ["dflash", "dflash2"])
def test_rounds_on_a_vocabulary_so_small_that_random_drafts_pass(tmp_path, family):
    model = save_target(tmp_path / "target", vocab_size=6)
    # The oracle reads the last layer after the final norm, so that tap is avoided.
    folder = save_drafter(tmp_path / "drafter", family, vocab_size=6, dflash_config={"target_layer_ids": [0, 2]})
    llm = tiny_llm(tmp_path / "target", folder)
    assert_same_rounds(llm, oracle_of(folder), model, prompts(5, 23, 11, 2, 8, vocab=6), 60)


@pytest.mark.hub
def test_smollm2_with_a_trained_drafter():
    llm = LLM(DEFAULT_TARGET, STARTER, dtype="float32", device="cpu", speculation="published")
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_TARGET, dtype=torch.float32)
    questions = ["What is 12 times 4? Reason step by step.", "Write a Python function that reverses a string."]
    batch = llm.encode_chats([[{"role": "user", "content": question}] for question in questions])
    assert_same_rounds(llm, oracle_of(STARTER), model, batch, 32)
    for prompt, result in zip(batch, llm.generate(batch, SamplingParams(temperature=0, max_tokens=24)), strict=True):
        plain = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)[0, len(prompt) :]
        assert result.token_ids == plain.tolist()
        assert result.text == llm.tokenizer.decode(plain, skip_special_tokens=True)
