"""Sampled output is distributed as the target's own, under every option."""

from collections import Counter
from itertools import cycle, product

import pytest
import torch
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from dflash_engine import SamplingParams, Speculation
from dflash_engine.sampling.noise import draw
from dflash_engine.speculation import verify
from dflash_engine.speculation.budget import Budget
from tests.support import DEVICE
from tests.support.targets import prompts, save_drafter, save_target, script_drafts, tiny_llm

PROMPT, VOCAB, DRAWS = [1, 6, 2], 8, 3000


def next_scores(model, prompt, output, params):
    """The plain definition, with transformers' filters."""
    logits = model(torch.tensor([prompt + output])).logits[:, -1].double()
    for token in set(prompt + output):
        logits[0, token] *= params.repetition_penalty ** (-1 if logits[0, token] > 0 else 1)
        logits[0, token] -= params.frequency_penalty * output.count(token) + params.presence_penalty * (token in output)
    logits = MinPLogitsWarper(params.min_p)(None, logits / (params.temperature or 1))
    return TopPLogitsWarper(params.top_p)(None, TopKLogitsWarper(params.top_k or 10**6)(None, logits))[0]


def p_value(model, params, answers):
    """Of the joint distribution of three tokens, with rare outcomes pooled."""
    chances = {(): 1.0}
    for _ in range(3):
        rows = {start: next_scores(model, PROMPT, list(start), params).softmax(0).tolist() for start in chances}
        chances = {(*start, t): chances[start] * rows[start][t] for start, t in product(chances, range(VOCAB))}
    counts = Counter(map(tuple, answers))
    if any(chances[answer] == 0 for answer in counts):
        return 0.0
    common = [answer for answer, chance in chances.items() if chance * len(answers) >= 8]
    observed, expected = [counts[answer] for answer in common], [chances[answer] * len(answers) for answer in common]
    if (rest := len(answers) - sum(expected)) > 1e-3:
        observed, expected = [*observed, len(answers) - sum(observed)], [*expected, rest]
    return chisquare(observed, expected, sum_check=False).pvalue


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    model = save_target(folder / "target", vocab_size=VOCAB)
    for family in ("dflash", "dflash2"):
        save_drafter(folder / family, family, vocab_size=VOCAB)
    return model, folder


def sample(small, family, speculation, seeded=False, **options):
    llm = tiny_llm(small[1] / "target", small[1] / family, speculation=speculation, max_num_seqs=64, device=DEVICE)
    params = [SamplingParams(max_tokens=3, seed=seed if seeded else None, **options) for seed in range(DRAWS)]
    results = llm.generate([PROMPT] * DRAWS, params)
    assert {length for result in results for length in result.accept_lengths} == {1, 2}
    return p_value(small[0], params[0], [result.token_ids for result in results])


@pytest.mark.device
@pytest.mark.parametrize(
    ("family", "speculation", "options"),
    [
        ("dflash", "published", {"temperature": 0.7}),
        ("dflash2", "published", {"temperature": 1.3, "top_k": 5, "top_p": 0.9}),
        (
            "dflash",
            Speculation(shape="chain", draft_tokens=3),
            {"min_p": 0.1, "repetition_penalty": 1.4, "presence_penalty": 0.5},
        ),
        ("dflash", Speculation(draft_tokens=9), {"temperature": 0.8, "top_p": 0.95, "frequency_penalty": 0.6}),
        ("dflash2", Speculation(shape="tree", lookup=False, draft_tokens=5), {"temperature": 1.2}),
        ("dflash2", "published", {"seeded": True, "frequency_penalty": 0.8}),
    ],
)
@pytest.mark.pitfall("sampling-bias")
def test_chi_square(small, family, speculation, options):
    assert sample(small, family, speculation, **options) > 1e-3


def test_chi_square_under_a_changing_budget(small, monkeypatch):
    counts = cycle([0, 5, 1, 12, 2, 0, 3])
    monkeypatch.setattr(Budget, "wants_drafts", lambda self, requests: next(counts) != 1)
    monkeypatch.setattr(Budget, "share", lambda self, trees, rows: [next(counts) for _ in trees])
    assert sample(small, "dflash", "auto", temperature=0.9) > 1e-3


def test_chi_square_catches_a_planted_bias(small, monkeypatch):
    real = verify._ratio_rule
    monkeypatch.setattr(verify, "_ratio_rule", lambda scores, drafts, ids, q: real(scores, drafts, ids, 0.5 * q))
    assert sample(small, "dflash", "published", temperature=0.7) < 1e-6


def test_noise_is_uniform_over_positions_as_well_as_seeds():
    scores, counter, same = torch.randn(20), torch.arange(40000), torch.full((40000,), 3)
    for seeds, positions in ((counter, same), (same, counter), (counter << 32, same)):
        counts = draw(scores.expand(40000, -1), seeds, positions).bincount(minlength=20)
        assert chisquare(counts, scores.double().softmax(0) * 40000).pvalue > 1e-3


@pytest.mark.pitfall("sampling-options")
def test_a_seeded_request_depends_on_no_drafter_and_no_neighbour(pair):
    batch = prompts(4, 19, 8, 8, 11)
    options = [{"temperature": 0}, {"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.05}, {"repetition_penalty": 1.5}]
    params = [SamplingParams(seed=seed - 2, max_tokens=16, **extra) for seed, extra in enumerate(options)]
    plain, llm = tiny_llm(pair.target, None), tiny_llm(pair.target, pair.drafter)
    alone = [plain.generate([prompt], each)[0].token_ids for prompt, each in zip(batch, params, strict=True)]
    assert [result.token_ids for result in llm.generate(batch, params)] == alone
    script_drafts(llm, dict(zip(map(tuple, batch), alone, strict=True)), cycle([3, 1, 2]))
    assert [result.token_ids for result in llm.generate(batch, params)] == alone
    assert plain.generate(batch[2:3], SamplingParams(seed=99, max_tokens=16, top_p=0.8))[0].token_ids != alone[2]


@pytest.mark.pitfall("penalties")
def test_each_row_is_penalised_for_the_drafts_before_it_and_for_no_rejected_one(pair):
    [prompt], answer = prompts(6), []
    params = SamplingParams(temperature=0, max_tokens=40, repetition_penalty=1.2, frequency_penalty=-0.3, logprobs=2)
    for _ in range(40):
        answer.append(int(next_scores(pair.model, prompt, answer, params).argmax()))
    assert len(set(answer)) < len(answer)
    llm = tiny_llm(pair.target, pair.drafter)
    script_drafts(llm, {tuple(prompt): answer}, cycle([3, 0, 2]))
    [result] = llm.generate([prompt], params)
    assert result.token_ids == answer

    rows = pair.model(torch.tensor([prompt + answer])).logits[0, 5:-1].log_softmax(1)
    for row, token, logprobs in zip(rows, answer, result.logprobs, strict=True):
        assert logprobs == pytest.approx({t: row[t].item() for t in (token, *row.topk(2).indices.tolist())}, abs=1e-4)
