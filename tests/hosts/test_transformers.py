import copy
import gc
import weakref
from dataclasses import replace
from itertools import count
from threading import Thread

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from dflash_engine import CheckpointError, UsageError
from dflash_engine.engine.lookahead import Lookahead
from dflash_engine.hosts.transformers import prepared, speculative_generate
from dflash_engine.runtime.drafter import Drafter
from tests.support import DEVICE
from tests.support.targets import prompts, save_drafter, save_target


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    return str(save_drafter(tmp_path_factory.mktemp("drafter")))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"))


def padded(*lengths, device="cpu"):
    ids = torch.tensor([[-1] * (max(lengths) - len(row)) + row for row in prompts(*lengths)], device=device)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


def ours(model, drafter, **options):
    return model.generate(custom_generate=speculative_generate, drafter=drafter, **options)


def compare(model, drafter, lengths, expected=None, answers=None, **options):
    """Drafts are `generate`'s own tokens, wrong at each slot in turn. Returns the number of draft steps."""
    inputs = padded(*lengths, device=model.device) | {"max_new_tokens": 24, "pad_token_id": 0} | options
    chain = {"drafter_options": {"speculation": "published"}}
    torch.manual_seed(1)
    expected = model.generate(**inputs) if expected is None else expected
    answers, rows, turns, steps = answers or expected[:, max(lengths) :].tolist(), [], count(), []
    start, step = Lookahead.start, Drafter.step

    def scripted(self, inputs):
        out, drafts = step(self, inputs), []
        for slot in inputs.slots.tolist():
            truth, wrong = answers[slot][len(rows[slot].tokens) - lengths[slot] :] + [0] * 3, next(turns) % 4
            drafts.append([(truth[index] + (index == wrong)) % 224 for index in range(3)])
        steps.append(drafts)
        return replace(out, tokens=out.tokens.new_tensor(drafts))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Lookahead, "start", lambda *arguments: rows.extend(start(*arguments)) or list(rows))
        patch.setattr(Drafter, "step", scripted)
        torch.manual_seed(1)
        assert ours(model, drafter, **inputs, **chain).tolist() == expected.tolist()
    return len(steps)


@pytest.mark.device
@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text", "mixtral", "qwen3_5_text"])
def test_same_tokens_in_fewer_passes(tmp_path, drafter, kind):
    model = save_target(tmp_path, kind).to(DEVICE)
    assert compare(model, drafter, [13]) == 10
    assert compare(model, drafter, [5, 21, 1, 12, 3]) <= 11


class Stateful(transformers.LogitsProcessor):
    """Depends on the row's place in the batch, on its padding and on the other rows."""

    def __call__(self, ids, scores):
        return scores.roll(int(ids.sum()) % 3, 1) + torch.arange(len(ids))[:, None] * scores.flip(1)


class StopsOneRow(transformers.StoppingCriteria):
    def __call__(self, ids, scores, **others):
        return ids[:, -1] % 11 == 0


OPTIONS = [
    {"eos_token_id": list(range(1, 224, 17))},
    {"eos_token_id": list(range(1, 224, 5)), "min_new_tokens": 6},
    {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2},
    {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9},
    {"logits_processor": [Stateful()]},
    {"stopping_criteria": [StopsOneRow()]},
    {"prefix_allowed_tokens_fn": lambda row, ids: list(range(row + len(ids), 224, 3))},
    {"max_new_tokens": 1},
]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=3), st.sets(st.sampled_from(range(len(OPTIONS))), max_size=3))
def test_any_options_give_generates_tokens(model, drafter, lengths, chosen):
    compare(model, drafter, lengths, **{name: value for index in chosen for name, value in OPTIONS[index].items()})


class Grammar(transformers.LogitsProcessor):
    """Free text up to a boundary token, then three even tokens and the end. It keeps state, as real ones do."""

    def __init__(self, boundary, end):
        self.boundary, self.end, self.fed = boundary, end, []

    def __call__(self, ids, scores):
        self.fed.append(ids[0, -1].item())
        if self.boundary not in self.fed[1:]:
            return scores
        inside = self.fed[self.fed.index(self.boundary, 1) + 1 :]
        assert len(inside) <= 3 and not any(token % 2 for token in inside), "it was fed an illegal token"
        allowed = torch.arange(224) == self.end if len(inside) == 3 else torch.arange(224) % 2 == 0
        return scores.masked_fill(~allowed, -torch.inf)


@pytest.mark.parametrize("place", range(1, 7))
@pytest.mark.parametrize("drafts_obey", [True, False])
@pytest.mark.pitfall("grammar")
def test_a_grammar_sees_only_accepted_tokens_wherever_in_a_block_it_starts_and_ends(model, drafter, place, drafts_obey):
    inputs = padded(6) | {"max_new_tokens": 24, "pad_token_id": 0}
    free = model.generate(**inputs)[0, 6:].tolist()
    grammars = [Grammar(free[place], 223) for _ in range(2)]
    expected = model.generate(**inputs, eos_token_id=223, logits_processor=grammars[:1])
    answer = expected[0, 6:].tolist() if drafts_obey else free
    compare(model, drafter, [6], expected, [answer], eos_token_id=223, logits_processor=grammars[1:2])
    assert expected[0, -1] == 223
    assert grammars[1].fed == grammars[0].fed


def test_a_chunked_prompt_drafts_as_a_whole_one(model, drafter, monkeypatch):
    drafts, step = [], Drafter.step
    monkeypatch.setattr(Drafter, "step", lambda *both: drafts.append((out := step(*both)).tokens.tolist()) or out)
    options = padded(40) | {"max_new_tokens": 6, "drafter_options": {"speculation": "published"}}
    ours(model, drafter, **options)
    whole, drafts[:] = list(drafts), []
    monkeypatch.setattr("dflash_engine.engine.lookahead._PREFILL_ROWS", 8)
    ours(model, drafter, **options)
    assert drafts == whole


@pytest.mark.parametrize("options", [{}, {"draft_tokens": 12}])
@pytest.mark.parametrize("sampled", [False, True])
def test_trees_on_a_vocabulary_so_small_that_branches_pass(tmp_path, options, sampled):
    model, drafter = save_target(tmp_path / "a", vocab_size=6), str(save_drafter(tmp_path / "b", vocab_size=6))
    inputs = {"input_ids": torch.tensor(prompts(9, 9, vocab=6)), "max_new_tokens": 60, "do_sample": sampled}
    torch.manual_seed(2)
    expected = model.generate(**inputs)
    torch.manual_seed(2)
    assert ours(model, drafter, **inputs, drafter_options=options).tolist() == expected.tolist()


def test_scores_and_logits(model, drafter):
    options = padded(4, 9) | {"max_new_tokens": 5, "repetition_penalty": 1.5, "return_dict_in_generate": True}
    options |= {"output_scores": True, "output_logits": True}
    expected, actual = model.generate(**options), ours(model, drafter, **options)
    for name in ("sequences", "scores", "logits"):
        torch.testing.assert_close(actual[name], expected[name], atol=1e-4, rtol=1e-4)


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def test_streaming_ends_even_after_an_error(model, drafter):
    model.generate(**padded(7), max_new_tokens=9, streamer=(expected := Streamer()))
    ours(model, drafter, **padded(7), max_new_tokens=9, streamer=(actual := Streamer()))
    assert actual == expected
    with pytest.raises(CheckpointError):
        ours(model, "/no/such/drafter", **padded(7), max_new_tokens=9, streamer=(failed := Streamer()))
    assert failed[1:] == ["end"]


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_the_model_is_left_as_it_was_and_is_followed(tmp_path, drafter, kind):
    model = save_target(tmp_path, kind, intermediate_size=256)

    def state(model):
        hooks = [(len(each._forward_hooks), each.training) for each in model.modules()]
        flags = [weight.requires_grad for weight in model.parameters()]
        return repr(model), model.config.to_dict(), model.config._attn_implementation, hooks, flags

    model.generate(**padded(3), max_new_tokens=1)
    before, weights = state(model), copy.deepcopy(model.state_dict())
    compare(model, drafter, [9])
    assert state(model) == before
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    kept = prepared._IDLE[model]
    compare(model, drafter, [4, 7])
    assert prepared._IDLE[model] is kept

    model.model.layers[1].mlp.down_proj.weight.data *= -3
    compare(model, drafter, [9])
    model.model.layers[2].mlp.up_proj.register_forward_hook(lambda module, inputs, out: out + 1)
    compare(model, drafter, [9])
    kept = weakref.ref(prepared._IDLE[model])
    del model
    gc.collect()
    assert kept() is None


def test_two_threads(model, drafter):
    results, inputs = {}, [padded(length) | {"max_new_tokens": 30} for length in (5, 17)]
    threads = [Thread(target=lambda i=i: results.update({i: ours(model, drafter, **inputs[i])})) for i in (0, 1)]
    for action in (Thread.start, Thread.join):
        for thread in threads:
            action(thread)
    assert [results[i].tolist() for i in (0, 1)] == [model.generate(**each).tolist() for each in inputs]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "beam_search"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"attention_mask": torch.tensor([[1, 1, 1, 0]])}, "on the left"),
        ({"position_ids": torch.tensor([[3, 4, 5, 6]])}, "position_ids"),
        ({"past_key_values": transformers.DynamicCache()}, "does not take (cache|past_key_values)"),
        ({"inputs_embeds": torch.zeros(1, 4, 64)}, "inputs_embeds"),
        ({"drafter_options": {"quantise": "int8"}}, "'quantise' is no option"),
        ({"max_new_tokens": 300}, "reached 257 tokens, and the target takes 256"),
    ],
)
def test_refusals(model, drafter, options, message):
    with pytest.raises(UsageError, match=message):
        ours(model, drafter, **(padded(4) | {"max_new_tokens": 4} | options))
