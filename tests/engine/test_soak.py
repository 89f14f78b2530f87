"""The built-in host under disorder: no answer changes, and no page is lost."""

import logging
import random
import signal
import sys
from functools import cache, partial
from itertools import count

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_engine import SamplingParams, Speculation, UsageError
from tests.support.targets import prompts, save_drafter, save_target, tiny_llm

PROMPTS = [[1, 2, 3] * repeats + own for repeats in (0, 5) for own in prompts(1, 14, 17, 30, vocab=6)]
PARAMS = [SamplingParams(temperature=0, max_tokens=30), SamplingParams(seed=3, top_p=0.9, max_tokens=19)]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    save_target(folder := tmp_path_factory.mktemp("soak"), vocab_size=6)
    return folder


@cache
def alone(target, prompt, params):
    return tiny_llm(target, None).generate([PROMPTS[prompt]], PARAMS[params])[0].token_ids


@pytest.mark.parametrize("speculation", ["auto", "published", Speculation(draft_tokens=20)])
def test_requests_join_leave_and_are_interrupted_in_a_pool_that_is_too_small(target, tmp_path, speculation):
    options = {"speculation": speculation, "kv_cache_tokens": 130, "max_prefill_tokens": 20}
    llm = tiny_llm(target, save_drafter(tmp_path, vocab_size=6), **options)

    @settings(max_examples=6)
    @given(st.integers())
    def soak(seed):
        dice, streams = random.Random(seed), {}
        for turn in range(10**6):
            if turn < 80 and dice.random() < 0.15:
                case = dice.randrange(len(PROMPTS)), dice.randrange(len(PARAMS))
                streams[llm.stream([PROMPTS[case[0]]], PARAMS[case[1]])] = case
            if not streams:
                if turn >= 80:
                    break
                continue
            stream, fate = dice.choice(list(streams)), dice.random()
            if fate < 0.01:
                stream.close()
            elif fate < 0.03 and llm.engine.scheduler.running:
                llm.engine.scheduler.preempt(dice.choice(llm.engine.scheduler.running))
            with pytest.MonkeyPatch.context() as patch:
                if 0.03 < fate < 0.06:
                    patch.setattr(*dice.choice([(llm.drafter, "step"), (llm.engine.runner, "commit")]), interrupt)
                try:
                    result = next(stream).result
                except (KeyboardInterrupt, StopIteration):
                    del streams[stream]
                    continue
            if result:
                assert result.token_ids == alone(target, *streams.pop(stream))
                stream.close()
        assert llm.drafter.used_pages == llm.engine.runner.pages.used_pages == 0

    soak()
    assert llm.engine.scheduler.preemptions > 10


def test_ctrl_c_at_any_line_of_a_round_and_a_bad_request_harm_no_other_request(target, tmp_path, request):
    # A background job starts with the signal ignored.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    llm = tiny_llm(target, save_drafter(tmp_path, vocab_size=6), kv_cache_tokens=130, max_prefill_tokens=20)
    for line in range(20, 900, 13):
        other, lines = llm.stream(PROMPTS[4:5], PARAMS[0]), count()
        next(other)

        def trace(frame, event, argument, lines=lines, line=line):
            if not any(part in frame.f_code.co_filename for part in ("dflash_engine/engine", "cache/pages")):
                return None
            if next(lines) == line + 200:
                signal.raise_signal(signal.SIGINT)
            return trace

        sys.settrace(trace)
        try:
            with pytest.raises(KeyboardInterrupt):
                llm.generate(PROMPTS[:3], PARAMS[0])
        finally:
            sys.settrace(None)
        with pytest.raises(UsageError, match="prompt 0 holds 6"):
            llm.generate([[6]])
        assert list(other)[-1].result.token_ids == alone(target, 4, 0)
        assert llm.drafter.used_pages == llm.engine.runner.pages.used_pages == 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("speculation", ["auto", "published"])
@pytest.mark.parametrize("scale", [torch.nan, 1e38, 1e6])
@pytest.mark.pitfall("fp16-overflow", "silent-collapse")
def test_the_user_is_told_once_of_a_sick_drafter(tmp_path, caplog, speculation, scale):
    save_target(tmp_path / "target", vocab_size=2048)
    drafter = save_drafter(
        tmp_path / "drafter", edit=lambda tensors: tensors["norm.weight"].mul_(scale), vocab_size=2048
    )
    llm = tiny_llm(tmp_path / "target", drafter, speculation=speculation)
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            llm.generate(prompts(5, 9, 3), SamplingParams(temperature=0, repetition_penalty=3, max_tokens=80))
    [message] = caplog.messages
    assert "almost no drafts pass" in message


def interrupt(*arguments):
    raise KeyboardInterrupt


@pytest.mark.parametrize("speculation", ["auto", "published"])
@pytest.mark.parametrize("family", ["dflash", "dflash2"])
@pytest.mark.parametrize("scale", [torch.nan, torch.inf, 1e30, 1e6])
def test_absurd_weights_change_no_answer(target, tmp_path, speculation, family, scale):
    drafter = save_drafter(tmp_path, family, lambda tensors: tensors["norm.weight"].mul_(scale), vocab_size=6)
    llm = tiny_llm(target, drafter, speculation=speculation)
    for index, params in enumerate(PARAMS):
        results = llm.generate(PROMPTS[:3], params)
        assert [each.token_ids for each in results] == [alone(target, prompt, index) for prompt in range(3)]
    for result in llm.generate(PROMPTS[:3], SamplingParams(top_k=1, max_tokens=30)):
        assert result.token_ids == alone(target, PROMPTS.index(result.prompt_token_ids), 0)
