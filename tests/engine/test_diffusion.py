"""Fast-dLLM v2 against a plain reference: one prompt, and the whole sequence in every pass."""

import json
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from scipy.stats import chisquare
from torch.nn import functional as F
from transformers import AutoTokenizer, DynamicCache

from benchmarks.diffusion import block_logits, lockstep, save_as_fast_dllm
from dflash_engine import CheckpointError, DiffusionLLM, SamplingParams, UsageError
from dflash_engine.cli.main import main
from tests.support import DEVICE
from tests.support.targets import prompts, save_byte_tokenizer, save_target

BLOCK, MASK, VOCAB = 8, 3, 32
EDGES = prompts(1, 7, 8, 9, 15, 16, 17, 23, 24, 25, 40, vocab=VOCAB)
greedy = partial(SamplingParams, temperature=0, max_tokens=21)


def tiny(folder, **changes):
    return save_target(
        folder, "qwen2", **{"bd_size": BLOCK, "mask_token_id": MASK, "vocab_size": VOCAB} | FULL | changes
    )


FULL = {"use_sliding_window": False, "layer_types": ["full_attention"] * 4}


def learn_to_count(model):
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(120):
        clean = (torch.randint(28, (16, 1)) + torch.arange(16)) % 28 + 4
        hidden = (torch.rand(16, 16) < torch.rand(16, 1)) & (torch.arange(16) > 8)
        with torch.enable_grad():
            F.cross_entropy(block_logits(model, clean.masked_fill(hidden, MASK))[:, :-1].mT, clean[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()


def world_of(folder, trained):
    torch.manual_seed(0)
    model = tiny(folder).requires_grad_(True)
    model.set_attn_implementation("sdpa")
    learn_to_count(model) if trained else model.model.norm.weight.data.mul_(16)
    save_as_fast_dllm(model, folder)
    load = partial(DiffusionLLM, folder, dtype="float32", device=DEVICE, max_num_seqs=4)
    return SimpleNamespace(model=model, load=load, llm=load())


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Sharp random weights, whose every token depends on all that it sees."""
    return world_of(tmp_path_factory.mktemp("random"), False)


def stale_logits(model, ids, sub, saved):
    """A pass over the positions `sub` alone, which attends to the `saved` K/V of all others."""
    others = [at for at in range(ids.shape[1]) if at not in sub]
    cache = DynamicCache([(layer.keys[:, :, others], layer.values[:, :, others]) for layer in saved.layers])
    mask = {"full_attention": torch.ones(1, 1, len(sub), ids.shape[1], dtype=torch.bool)}
    logits = model(ids[:, sub], attention_mask=mask, position_ids=torch.tensor([sub]), past_key_values=cache).logits
    return F.pad(logits[0].index_fill(1, torch.tensor(MASK), -torch.inf), (0, 0, sub[0], 0))


def reference(model, prompt, count=21, threshold=0.9, sub_block_size=4, block_cache=False):
    """The answer, and how many passes filled it."""
    x, passes, saved = list(prompt), 0, None
    while len(x) < len(prompt) + count or None in x[: len(prompt) + count]:
        passes += 1
        if None not in x:
            opening = [] if len(x) % BLOCK else [int(block_logits(model, torch.tensor([x]))[0, -1].argmax())]
            x, saved = x + opening + [None] * (-(len(x) + len(opening)) % BLOCK), None
            if opening:
                continue
        ids = torch.tensor([[MASK if token is None else token for token in x]])
        subs = [
            list(range(at, min(at + sub_block_size, len(x)))) for at in range(len(x) - BLOCK, len(x), sub_block_size)
        ]
        sub = next(sub for sub in subs if any(x[at] is None for at in sub))
        if block_cache and saved is not None and x[sub[0]] is not None:
            logits = stale_logits(model, ids, sub, saved)
        else:
            logits = block_logits(model, ids, saved := DynamicCache())[0]
        picks = {at: logits[at - 1].softmax(0).max(0) for at in sub if x[at] is None}
        best = max(picks, key=lambda at: picks[at].values)
        for at, (confidence, token) in picks.items():
            x[at] = int(token) if at == best or confidence > threshold else None
    return x[len(prompt) :][:count], passes


def answers(llm, batch, params=None, **options):
    states = llm.stream(batch, params or greedy(), **{"threshold": 0.9, "sub_block_size": 4} | options)
    last = {state.index: (state.result.token_ids, state.passes) for state in states if state.result}
    return [last[index] for index in range(len(batch))]


@pytest.mark.device
@pytest.mark.parametrize("sub_block_size", [4, 3, 32])
@pytest.mark.parametrize("block_cache", [False, True])
def test_tokens_and_passes_are_the_references_around_every_block_edge(world, sub_block_size, block_cache):
    options = {"sub_block_size": sub_block_size, "block_cache": block_cache}
    expected = [reference(world.model, prompt, **options) for prompt in EDGES]
    assert answers(world.llm, EDGES, **options) == expected
    assert [answers(world.llm, [prompt], **options)[0] for prompt in EDGES[1:6]] == expected[1:6]
    assert 6 < sum(passes for _, passes in expected) / len(EDGES) < 18


def test_a_trained_model_counts_several_slots_a_pass(tmp_path):
    trained, batch = world_of(tmp_path, True), [list(range(4, 4 + length)) for length in (8, 9, 10)]
    expected = [reference(trained.model, prompt, 6, 0.5) for prompt in batch]
    assert answers(trained.llm, batch, greedy(max_tokens=6), threshold=0.5) == expected
    assert expected[0][0] == list(range(12, 18))
    assert expected[0][1] <= 3


def test_a_full_pool_and_small_chunks_change_nothing(world):
    llm, batch = world.load(kv_cache_tokens=128, max_prefill_tokens=20), EDGES[-4:] + EDGES[:2]
    assert answers(llm, batch, greedy(max_tokens=60)) == answers(world.llm, batch, greedy(max_tokens=60))
    assert llm.engine.scheduler.preemptions > 0 == llm.engine.runner.pages.used_pages


def test_a_huge_prefill_budget_leaves_room_for_requests(world):
    assert answers(world.load(max_prefill_tokens=2**20), EDGES[:3]) == answers(world.llm, EDGES[:3])


def test_the_benchmarks_baseline_is_the_reference(world):
    assert lockstep(world.model, EDGES[2:], 21, 0.9, 4) == [reference(world.model, each)[0] for each in EDGES[2:]]


@pytest.mark.parametrize("prompt", [EDGES[0], EDGES[2], [5, MASK, MASK, 6]])
def test_every_stop_and_every_length_cuts_the_same_answer(world, prompt):
    """With stops in block 0 and in a block's first slot."""
    whole, _ = reference(world.model, prompt)
    params = [greedy(max_tokens=count) for count in range(1, 21)] + [greedy(stop_token_ids=[MASK, t]) for t in whole]
    expected = [whole[:count] for count in range(1, 21)] + [whole[: whole.index(token) + 1] for token in whole]
    assert [tokens for tokens, _ in answers(world.llm, [prompt] * len(params), params)] == expected


def test_a_model_that_prefers_the_mask_still_ends(tmp_path):
    model = tiny(tmp_path)
    model.lm_head.weight[MASK] = 50 * model.lm_head.weight[:8].sum(0)
    save_as_fast_dllm(model, tmp_path)
    for result in DiffusionLLM(tmp_path, device="cpu").generate(EDGES[:4], greedy()):
        assert (len(result.token_ids), result.token_ids.count(MASK)) == (21, 0)


def test_the_first_slot_is_sampled_in_every_row_and_a_seed_fixes_the_text(world):
    params = [SamplingParams(temperature=9, max_tokens=1, seed=seed) for seed in range(600)]
    counts = Counter(tokens[0] for tokens, _ in answers(world.llm, [EDGES[2]] * 600, params))
    chances = (block_logits(world.model, torch.tensor([EDGES[2]]))[0, -1].double() / 9).softmax(0)
    tokens = [token for token in range(VOCAB) if token != MASK]
    assert chisquare([counts[token] for token in tokens], 600 * chances[tokens].numpy()).pvalue > 1e-3
    seeded = SamplingParams(temperature=3, top_p=0.8, max_tokens=21, seed=1)
    assert answers(world.llm, EDGES, seeded)[4] == answers(world.llm, EDGES[4:5], seeded)[0]


def test_states_only_turn_masks_into_tokens(world):
    states = list(world.llm.stream([EDGES[3]], greedy(), threshold=0.9))
    assert [state.passes for state in states] == list(range(1, len(states) + 1))
    assert any(None in state.token_ids[:-1] and state.token_ids[-1] is not None for state in states)
    for state in states:
        assert all(a in (None, b) for a, b in zip(state.token_ids, states[-1].result.token_ids, strict=False))


def test_the_command_reads_a_checkpoint_as_published_and_runs_none_of_its_code(tmp_path, capsys, monkeypatch):
    save_as_fast_dllm(tiny(tmp_path, vocab_size=260, mask_token_id=None), tmp_path)
    with pytest.raises(CheckpointError, match="no mask token"):
        DiffusionLLM(tmp_path)
    save_byte_tokenizer(tmp_path)
    (tokenizer := AutoTokenizer.from_pretrained(tmp_path)).add_tokens(["|<MASK>|"])
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "modeling.py").write_text("raise SystemExit(9)")
    remote = {"auto_map": {"AutoConfig": "modeling.Config", "AutoModelForCausalLM": "modeling.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | remote))
    command = ["diffuse", "[b]é", "--model", str(tmp_path), "--device", "cpu", "--max-tokens", "20"]
    assert main(command) == 0
    plain = capsys.readouterr()
    assert "20 tokens in" in plain.err
    assert not {"░", "\x1b"} & set(plain.out)
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    assert main(command) == 0
    live = capsys.readouterr().out
    assert "░░" in live
    assert live.endswith(plain.out)


def test_what_it_cannot_do_is_refused(world, pair):
    with pytest.raises(CheckpointError, match="'qwen3'"):
        DiffusionLLM(pair.target)
    with pytest.raises(UsageError, match="penalties"):
        world.llm.generate(EDGES, greedy(repetition_penalty=1.1))
    with pytest.raises(UsageError, match="threshold"):
        world.llm.generate(EDGES, threshold=2)
