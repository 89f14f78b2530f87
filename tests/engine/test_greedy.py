"""Greedy float32 output equals transformers', whatever is drafted and whoever shares the batch."""

from itertools import cycle, repeat

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dflash_engine import CheckpointError, SamplingParams, Speculation, UsageError
from dflash_engine.ops.select import native_isa
from dflash_engine.target.fused import FUSED_TYPES
from tests.support import DEVICE
from tests.support.targets import TARGETS, plain_greedy, prompts, save_drafter, save_target, script_drafts, tiny_llm


def greedy(count, **options):
    return SamplingParams(temperature=0, max_tokens=count, **options)


def tokens(results):
    return [result.token_ids for result in results]


def answers_of(model, batch, count):
    return {tuple(prompt): plain_greedy(model, prompt, count) for prompt in batch}


def test_every_fused_target_is_tested():
    assert set(FUSED_TYPES) < set(TARGETS)


@pytest.mark.device
@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.pitfall("greedy-differs", "hybrid-rollback")
def test_every_accept_count_alone_and_in_mixed_batches(tmp_path, kind):
    batch = prompts(1, 30, 7, 17, 3, 12)
    answers = answers_of(save_target(tmp_path / "target", kind), batch, 21)
    llm = tiny_llm(tmp_path / "target", save_drafter(tmp_path / "drafter"), device=DEVICE, max_prefill_tokens=11)
    script_drafts(llm, answers, cycle([0, 1, 2, 3]))
    [alone] = llm.generate(batch[1:2], greedy(21))
    assert alone.token_ids == answers[tuple(batch[1])]
    assert set(alone.accept_lengths) == {1, 2, 3, 4}
    assert sum(alone.accept_lengths) == 20
    counts = [21, 5, 21, 1, 14, 21]
    results = llm.generate(batch, [greedy(count) for count in counts])
    assert tokens(results) == [answer[:count] for answer, count in zip(answers.values(), counts, strict=True)]
    assert llm.drafter.used_pages == llm.engine.runner.pages.used_pages == 0


@pytest.mark.device
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.pitfall("greedy-differs")
def test_in_half_precision_every_token_is_within_rounding_of_the_best(pair, dtype):
    llm = tiny_llm(pair.target, pair.drafter, dtype=dtype, device=DEVICE, speculation="auto")
    for result in llm.generate(prompts(9, 40, 2), greedy(20)):
        logits = pair.model(torch.tensor([result.prompt_token_ids + result.token_ids])).logits[0, -21:-1]
        assert (logits.amax(1) - logits[range(20), result.token_ids]).max() < 0.15


@pytest.mark.skipif(not native_isa(torch.device("cpu"), torch.bfloat16), reason="needs our CPU kernels")
@pytest.mark.parametrize("speculation", ["published", Speculation(draft_tokens=15)])
def test_on_our_cpu_kernels_bfloat16_logits_do_not_depend_on_the_row_count(tmp_path, speculation):
    save_target(tmp_path / "target", vocab_size=32)
    drafter, batch = save_drafter(tmp_path / "drafter", vocab_size=32), prompts(9, 70, 2, vocab=32)
    plain = tiny_llm(tmp_path / "target", None, dtype="bfloat16", max_num_seqs=1, max_prefill_tokens=7)
    llm = tiny_llm(tmp_path / "target", drafter, dtype="bfloat16", speculation=speculation)
    alone, drafted = (each.generate(batch, greedy(70, logprobs=2)) for each in (plain, llm))
    assert [result.logprobs for result in drafted] == [result.logprobs for result in alone]
    assert max(drafted[0].accept_lengths) > 1


@pytest.fixture(scope="module")
def llm(pair):
    return tiny_llm(pair.target, pair.drafter, kv_cache_tokens=64, max_prefill_tokens=13)


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 20)), min_size=1, max_size=6), st.integers(0, 4))
def test_a_small_pool_delays_requests_and_changes_none(pair, llm, requests, correct):
    batch = prompts(*(length for length, _ in requests))
    answers = answers_of(pair.model, batch, 20)
    script_drafts(llm, answers, cycle([correct, 3, 0]))
    results = llm.generate(batch, [greedy(count) for _, count in requests])
    assert tokens(results) == [answers[tuple(p)][:count] for p, (_, count) in zip(batch, requests, strict=True)]
    assert llm.drafter.used_pages == llm.engine.runner.pages.used_pages == 0


def test_preempted_requests_resume(pair):
    llm, batch = tiny_llm(pair.target, pair.drafter, kv_cache_tokens=64), prompts(10, 11, 12)
    assert tokens(llm.generate(batch, greedy(40))) == list(answers_of(pair.model, batch, 40).values())
    assert llm.engine.scheduler.preemptions > 0


@pytest.mark.pitfall("stop")
def test_stops_at_every_slot_of_a_block(pair, llm):
    [prompt] = prompts(6)
    answer = plain_greedy(pair.model, prompt, 12)
    script_drafts(llm, {tuple(prompt): answer}, repeat(9))
    for index, token in enumerate(answer[:10]):
        [stopped, cut] = llm.generate([prompt] * 2, [greedy(12, stop_token_ids=[223, token]), greedy(index + 1)])
        assert (stopped.token_ids, stopped.finish_reason) == (answer[: answer.index(token) + 1], "stop")
        assert (cut.token_ids, cut.finish_reason) == (answer[: index + 1], "length")
        assert sum(stopped.accept_lengths) == len(stopped.token_ids) - 1


@pytest.mark.pitfall("context-limit")
def test_a_prompt_just_short_of_the_length_limit(pair):
    llm, [prompt] = tiny_llm(pair.target, pair.drafter, max_model_len=32), prompts(30)
    [result] = llm.generate([prompt], greedy(50))
    assert (result.token_ids, result.finish_reason) == (plain_greedy(pair.model, prompt, 2), "length")
    with pytest.raises(UsageError, match="has 32 tokens, and the limit is 32"):
        llm.generate(prompts(32))


@pytest.mark.parametrize(("asked", "given"), [(1, 1), (2, 2), (3, 3), (8, 3)])
@pytest.mark.pitfall("draft-length")
def test_draft_lengths(pair, caplog, asked, given):
    llm, batch = (
        tiny_llm(pair.target, pair.drafter, speculation=Speculation(shape="chain", lookup=False, draft_tokens=asked)),
        prompts(5),
    )
    script_drafts(llm, answers := answers_of(pair.model, batch, 13), repeat(9))
    [result] = llm.generate(batch, greedy(13))
    assert result.token_ids == answers[tuple(batch[0])]
    assert set(result.accept_lengths) == {given + 1}
    assert ("are cut to 3" in caplog.text) == (asked > given)


@pytest.mark.device
@pytest.mark.parametrize("family", ["dflash", "dflash2"])
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_a_drafter_of_nans_cannot_hurt_the_answer(pair, tmp_path, family, quantize):
    drafter = save_drafter(tmp_path, family, edit=lambda tensors: tensors["fc.weight"].fill_(torch.nan))
    llm, batch = (
        tiny_llm(pair.target, drafter, device=DEVICE, speculation=Speculation(quantize=quantize)),
        prompts(5, 9),
    )
    assert tokens(llm.generate(batch, greedy(8))) == list(answers_of(pair.model, batch, 8).values())


def test_an_interrupt_or_a_closed_stream_leaves_the_engine_usable(pair, monkeypatch):
    llm, batch = tiny_llm(pair.target, pair.drafter), prompts(5, 9)
    stream = llm.stream(batch, greedy(30))
    next(stream)
    stream.close()

    def interrupt(inputs):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm.drafter, "step", interrupt)
        llm.generate(batch, greedy(30))
    assert llm.drafter.used_pages == 0
    assert tokens(llm.generate(batch, greedy(8))) == list(answers_of(pair.model, batch, 8).values())


@pytest.mark.parametrize(
    ("prompt", "message"),
    [([], "not empty"), ([224], "no token id"), ([1.5], "no token id"), ("text", "no tokenizer"), (7, "must be a")],
)
def test_bad_prompts(llm, prompt, message):
    with pytest.raises(UsageError, match=message):
        llm.generate([[1], prompt])


@pytest.mark.parametrize("drafts", [True, False])
def test_a_hybrid_prefills_in_long_chunks_and_resumes_after_preemption(tmp_path, drafts):
    batch = prompts(150, 70, 2)
    answers = answers_of(save_target(tmp_path / "target", "qwen3_5_text"), batch, 40)
    llm = tiny_llm(tmp_path / "target", save_drafter(tmp_path / "drafter") if drafts else None, kv_cache_tokens=256)
    if drafts:
        script_drafts(llm, answers, cycle([3, 0, 2, 1, 3]))
    assert tokens(llm.generate(batch, greedy(40))) == list(answers.values())
    assert llm.engine.scheduler.preemptions


@pytest.mark.device
def test_a_device_map(pair):
    pytest.importorskip("accelerate")
    llm, batch = tiny_llm(pair.target, pair.drafter, device=DEVICE, device_map="auto"), prompts(9, 4)
    assert tokens(llm.generate(batch, greedy(8))) == list(answers_of(pair.model, batch, 8).values())


@pytest.mark.pitfall("hybrid-rollback")
def test_a_recurrent_target_is_refused(tmp_path):
    save_target(tmp_path, "mamba")
    with pytest.raises(CheckpointError, match="rolled back"):
        tiny_llm(tmp_path, None)


def test_an_unknown_target_has_no_automatic_drafter(pair):
    with pytest.raises(UsageError, match="no drafter is known"):
        tiny_llm(pair.target, "auto")
