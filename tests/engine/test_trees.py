"""Trees, lookup and the budget in the built-in host."""

from dataclasses import replace
from itertools import cycle

import numpy
import pytest
import torch

from dflash_engine import LLM, SamplingParams, Speculation, UsageError
from dflash_engine.checkpoints.known import DEFAULT_TARGET
from dflash_engine.engine.results import acceptance_length
from dflash_engine.ops.fused import FusedOps
from dflash_engine.prompts import SAMPLE_PROMPTS
from dflash_engine.speculation.budget import Budget
from dflash_engine.speculation.tree import Tree
from tests.support import DEVICE, STARTER, error
from tests.support.drafters import CAPACITY, CONFIGS, DFLASH, Host, drafter_for, features, script
from tests.support.tape import Tapes
from tests.support.targets import plain_greedy, prompts, save_drafter, save_target, tiny_llm


@pytest.mark.device
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2", "gpt_oss", "qwen3_5_text"])
def test_greedy_output_under_a_changing_budget(tmp_path, kind, monkeypatch):
    """So few tokens that any branch may pass. Windows are shorter than a lookup, and the pool runs full."""
    model, batch = save_target(tmp_path / "a", kind, vocab_size=6), prompts(3, 30, 62, 12, vocab=6)
    options = {"speculation": "auto", "device": DEVICE, "max_prefill_tokens": 25, "kv_cache_tokens": 250}
    llm, counts = (
        tiny_llm(tmp_path / "a", save_drafter(tmp_path / "b", vocab_size=6), **options),
        cycle([31, 7, 0, 15, 3]),
    )
    monkeypatch.setattr(Budget, "wants_drafts", lambda self, requests: next(counts) != 0)
    monkeypatch.setattr(Budget, "share", lambda self, trees, rows: [next(counts) for _ in trees])
    params = SamplingParams(temperature=0, max_tokens=50, repetition_penalty=1.0)
    for results in (llm.generate(batch, params), llm.generate(batch[2:3], params)):
        assert [r.token_ids for r in results] == [plain_greedy(model, r.prompt_token_ids, 50) for r in results]
        assert acceptance_length(results) > (1.2 if llm.drafter.grows_trees else 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_seeded_text_penalties_and_logprobs_are_those_of_plain_decoding(tmp_path, dtype):
    save_target(tmp_path / "a", vocab_size=32)
    drafter, batch = save_drafter(tmp_path / "b", vocab_size=32), prompts(5, 50, vocab=32)
    params = SamplingParams(seed=4, max_tokens=90, frequency_penalty=0.3, top_k=6, logprobs=2)
    expected = tiny_llm(tmp_path / "a", None, dtype=dtype).generate(batch, params)
    results = tiny_llm(tmp_path / "a", drafter, dtype=dtype, speculation=Speculation(draft_tokens=40)).generate(
        batch, params
    )
    assert acceptance_length(results) > 1.3
    for result, plain in zip(results, expected, strict=True):
        assert result.token_ids == plain.token_ids
        assert all(a == pytest.approx(b, abs=1e-4) for a, b in zip(result.logprobs, plain.logprobs, strict=True))


def test_features_that_waited_give_the_same_drafts(pair, monkeypatch):
    def last_drafts(pattern):
        llm, seen = tiny_llm(pair.target, pair.drafter, speculation=Speculation(window=20, lookup=False)), []
        monkeypatch.setattr("dflash_engine.runtime.planner._RATE", 0.0)
        monkeypatch.setattr(Budget, "wants_drafts", lambda self, requests: next(pattern))
        monkeypatch.setattr(Budget, "share", lambda self, trees, rows: seen.append(trees) or [0] * len(trees))
        llm.generate(prompts(9), SamplingParams(temperature=0, max_tokens=101))
        return seen[-1][0]

    waited, eager = last_drafts(cycle([False] * 99 + [True])), last_drafts(cycle([True]))
    assert waited.tokens == eager.tokens != []


@pytest.mark.device
@pytest.mark.parametrize("family", CONFIGS if DEVICE.type == "cuda" else ["dflash2"])
def test_a_tree_step_replays_on_triton_kernels(family, monkeypatch):
    config = CONFIGS[family]
    monkeypatch.setattr(FusedOps, "row_classes", ())
    history, options = torch.randint(9, (4, 97), dtype=torch.int32), {"trees": True, "confidence": True}
    options["speculation"] = Speculation(draft_tokens=5, quantize=None)
    plain = Host(drafter_for(config, history=history, **options))
    fused = drafter_for(config, device=DEVICE, history=history.to(DEVICE), ops=FusedOps(torch.float32), **options)
    if DEVICE.type == "cpu":
        monkeypatch.setattr("dflash_engine.runtime.captured.batch_buckets", lambda most: [most])
        fused.capture(Tapes())
    fused = Host(fused)
    for work, temperature in zip(script(config)[1:], (None, 0.8, None), strict=True):
        rows = [index for index, item in enumerate(work) if item[0] < 4]
        actual, expected = (host.step(work, temperature=temperature) for host in (fused, plain))
        assert error(actual.survival[rows], expected.survival[rows]) < 1e-3
        assert actual.tokens[rows, :4].tolist() == expected.tokens[rows, :4].tolist()
        assert actual.parents[rows, :4].tolist() == expected.parents[rows, :4].tolist()


@pytest.mark.parametrize("family", ["dflash2", "dspark-gated", "dspark-rnn", "lilicorr"])
def test_pair_scores_are_those_of_the_familys_own_walk(family):
    drafter, seen = drafter_for(CONFIGS[family], speculation=Speculation(quantize=None, sample_drafts=True)), []
    model, select = drafter.model, drafter.model.select
    model.select = lambda *given: (seen.append((given, select(*given))), seen[-1][1])[1]
    Host(drafter).step([(0, features(9), 9, 3), (1, features(4), 4, 8)])
    [((candidates, hidden, anchors, _, *more), walked)] = seen
    pairs = model.pair_scores(candidates, hidden, anchors, *more)
    before = torch.nn.functional.pad(walked.scores.argmax(2)[:, :-1], (1, 0))
    along = pairs.gather(2, before[..., None, None].expand(-1, -1, 1, pairs.shape[3]))[:, :, 0]
    # An rnn's state follows the first candidates, so it is the walk's only at first.
    exact = 2 if family == "dspark-rnn" else None
    assert error(along[:, :exact], walked.scores[:, :exact]) < 1e-4


def test_a_host_of_chains_gets_the_lookup_past_the_block():
    history = torch.arange(10, 30, dtype=torch.int32).repeat(4, 5)
    drafter = drafter_for(DFLASH, speculation=Speculation(draft_tokens=7), history=history)
    out = Host(drafter).step([(2, features(45), 45, 15)])
    assert (out.tokens.tolist(), out.parents) == ([list(range(16, 23))], None)
    with pytest.raises(UsageError, match="verifies chains only"):
        drafter_for(DFLASH, speculation=Speculation(shape="tree"))


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({}, (4096, 9)),
        ({"trained_length": 40}, (40, 9)),
        ({"windows": (None, 2048)}, (6144, 2048)),
        ({"windows": (9000, 9000)}, (9000, 9000)),
    ],
)
def test_the_automatic_window(changes, windows):
    assert drafter_for(replace(DFLASH, **changes), speculation="auto").config.windows == windows


@pytest.mark.pitfall("long-context")
def test_within_its_window_a_drafter_holds_and_drafts_the_same_at_any_length():
    capacity = replace(CAPACITY, max_length=2**15, pool_tokens=2**15, max_step_rows=1024)
    host = Host(drafter_for(replace(DFLASH, trained_length=40), capacity=capacity, speculation="auto"))
    end, seen = features(48), []
    for length in (1024, 8192, 32768):
        host.reset(0)
        for part in torch.cat([features(length - 48), end]).split(1008):
            host.drafter.ingest(host.inputs([(0, part, len(part), 9)]))
        seen.append((host.step([(0, end[:1], 0, 9)]).tokens.tolist(), host.drafter.used_pages))
    assert seen[0] == seen[1] == seen[2]


@pytest.mark.hub
@pytest.mark.pitfall("long-context")
def test_the_bundled_drafter_holds_after_a_long_prompt():
    llm = LLM(DEFAULT_TARGET, speculation=Speculation(shape="chain", lookup=False, draft_tokens="block"))
    notes = " ".join(f"Note {number}: the harbour was calm." for number in range(100))
    chats = [[{"role": "user", "content": f"{start}\n\n{SAMPLE_PROMPTS[0]}"}] for start in ("", notes)]
    short, long = llm.chat(chats, SamplingParams(temperature=0, max_tokens=48))
    assert len(long.prompt_token_ids) > 1000
    assert acceptance_length([long]) > max(0.6 * acceptance_length([short]), 1.4)


def simulate(budget, requests, chance, seconds, rounds=600):
    """Tokens a second over plain decoding's, on a machine whose pass of so many rows takes `seconds`."""
    offer, tokens, spent = Tree([0] * 15, None, (chance ** numpy.arange(1, 16) ** 0.7).tolist()), 0, 0
    for _ in range(rounds):
        if drafted := budget.wants_drafts(requests):
            budget.draft.record(requests, seconds(requests) / 3)
        counts = budget.share([offer if drafted else Tree()] * requests)
        budget.verify.record(rows := requests + sum(counts), seconds(rows))
        tokens += requests + sum(sum(offer.survival[:count]) for count in counts)
        spent += seconds(rows) + drafted * seconds(requests) / 3
    return tokens / spent / (requests / seconds(requests))


@pytest.mark.parametrize("widths", [None, (1, 4, 8, 16)])
@pytest.mark.pitfall("load-slowdown")
def test_the_budget_follows_the_load_up_and_down(widths):
    budget, gains = Budget(lambda requests: widths), []
    for requests in (1, 8, 64, 256, 64, 1):
        gains.append(simulate(budget, requests, 0.7, lambda rows: max(rows, 30 + rows / 10) / 3000))
    assert min(gains) > 0.95
    assert min(gains[0], gains[-1]) > 2
    assert simulate(budget, 1, 0.01, lambda rows: (30 + rows / 10) / 3000) > 0.95
    assert simulate(budget, 1, 0.7, lambda rows: (30 + rows / 10) / 3000) > 1.8


@pytest.mark.parametrize("widths", [None, (1, 4, 8, 16)])
def test_a_cold_start_under_load_costs_few_rounds(widths):
    assert simulate(Budget(lambda requests: widths), 64, 0.4, lambda rows: (10 + rows) / 200, rounds=60) > 0.9


@pytest.mark.parametrize(("requests", "least"), [(64, 0.99), (1, 1.3)])
def test_the_pace_of_prefill_shows_whether_drafts_could_pay(requests, least):
    budget = Budget(lambda requests: None, draft_rows=2)
    for seconds in (90, 522 / 200):
        budget.prefilled(512, seconds)
    assert simulate(budget, requests, 0.7, lambda rows: (10 + rows) / 200, rounds=40) > least


def test_rows_go_to_the_requests_that_will_use_them():
    budget = Budget(lambda requests: None)
    simulate(budget, 2, 0.6, lambda rows: (10 + rows) / 1000, 100)
    assert budget.share([Tree([0] * 4, None, [chance] * 4) for chance in (0.02, 0.95)]) == [0, 4]


@pytest.mark.hub
def test_trees_and_lookup_pass_more_of_smollm2s_tokens():
    text = "The quick brown fox jumps over the lazy dog, and then it runs into the forest to find its friends."
    chats, taus = [[{"role": "user", "content": f"Repeat this exactly: {text}"}]], []
    for speculation in ("published", Speculation(draft_tokens=15, lookup=False), Speculation(draft_tokens=15)):
        [result] = LLM(DEFAULT_TARGET, STARTER, speculation=speculation).chat(
            chats, SamplingParams(temperature=0, max_tokens=24)
        )
        taus.append(acceptance_length([result]))
    assert taus[0] < taus[1] < taus[2] / 1.5
