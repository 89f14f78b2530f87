"""`dflash-engine train`, from prompts to a drafter that the engine serves."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_engine import SamplingParams, read_config
from dflash_engine.cli.main import main
from dflash_engine.engine.results import acceptance_length
from dflash_engine.training import documents, run, store
from dflash_engine.training.answers import before_loop, write_answers
from dflash_engine.training.objective import Objective
from dflash_engine.training.optimizer import Optimizer
from dflash_engine.training.options import Training
from tests.support import DEVICE, error
from tests.support.targets import prompts, save_byte_tokenizer, save_target, tiny_llm

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}"
SMALL = "--device cpu --dtype float32 --max-tokens 21 --documents 2"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    save_target(folder / "target", vocab_size=256)
    save_byte_tokenizer(folder / "target", TEMPLATE)
    (folder / "same.txt").write_text("Why?\nWhy?\n")
    (folder / "many.txt").write_text("".join(f"What is {number**3}?\n" for number in range(7)))
    return folder


def command(folder, out, options="--steps 4", prompts="many.txt"):
    paths = ["--target", folder / "target", "--prompts", folder / prompts, "--out", out]
    return ["train", *map(str, paths), *SMALL.split(), *options.split()]


def card(out):
    return json.loads((out / "README.md").read_text().split("```json")[1].split("```")[0])


def weights(out):
    return {name: x.tolist() for name, x in load_file(out / "model.safetensors").items()}


@pytest.mark.device
@pytest.mark.parametrize(
    "options", ["", "--family dflash2 --scheme grid", "--family dspark --loss ce+tv --softmax 64 --short-blocks 0.3"]
)
def test_an_overfitted_drafter_has_whole_blocks_accepted(folder, tmp_path, options):
    options += f" --steps 80 --block-size 4 --learning-rate 0.01 --device {DEVICE.type}"
    assert main(command(folder, tmp_path, options, "same.txt")) == 0
    llm = tiny_llm(folder / "target", tmp_path)
    [result] = llm.chat([[{"role": "user", "content": "Why?"}]], SamplingParams(temperature=0, max_tokens=21))
    assert set(result.accept_lengths[:-1]) == {llm.drafter.draft_tokens + 1}


def test_the_reported_tau_is_the_engines(folder, tmp_path):
    assert main(command(folder, tmp_path, "--steps 9 --block-size 4 --learning-rate 0.01", "same.txt")) == 0
    params = SamplingParams(temperature=0, max_tokens=21)
    results = tiny_llm(folder / "target", tmp_path).chat([[{"role": "user", "content": "Why?"}]], params)
    assert 1.1 < acceptance_length(results) < 3.9
    assert card(tmp_path)["held_out_tau"] == pytest.approx(acceptance_length(results), abs=1e-3)


def test_short_blocks_come_first_and_twice_as_many(folder, tmp_path, monkeypatch):
    shapes, forward = [], Objective.forward
    monkeypatch.setattr(
        Objective, "forward", lambda *given: (shapes.append(given[1].labelled.shape), forward(*given))[1]
    )
    assert main(command(folder, tmp_path, "--steps 8 --anchors 2 --short-blocks 0.75")) == 0
    whole, short = (4, 7), (8, 3)
    assert shapes == [whole, short, short, short, whole, short, whole, whole]


def interrupt(monkeypatch, owner, name, after):
    real, calls = getattr(owner, name), iter(range(after))

    def call(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(owner, name, call)


@pytest.mark.parametrize("place", [(Optimizer, "step", 3), (store, "save_file", 6), (run, "export", 0)])
def test_an_interrupted_run_resumes_to_the_same_weights(folder, tmp_path, monkeypatch, capsys, place):
    monkeypatch.setattr(run, "_SAVE_SECONDS", 0)
    assert main(command(folder, tmp_path / "whole", "--steps 6")) == 0
    with monkeypatch.context() as patch:
        interrupt(patch, *place)
        assert main(command(folder, tmp_path / "cut", "--steps 6")) == 130
    assert main(command(folder, tmp_path / "cut", "--steps 7")) != 0
    assert "another steps" in capsys.readouterr().err
    interrupt(monkeypatch, Optimizer, "step", 3)
    assert main(command(folder, tmp_path / "cut", "--steps 6 --overwrite")) == 0
    assert weights(tmp_path / "cut") == weights(tmp_path / "whole")


def test_a_finished_drafter_is_not_overwritten_unasked(folder, tmp_path, capsys):
    assert main(command(folder, tmp_path)) == 0
    before = weights(tmp_path)
    assert main(command(folder, tmp_path, "--steps 2")) != 0
    assert "--overwrite" in capsys.readouterr().err
    assert weights(tmp_path) == before
    assert main(command(folder, tmp_path, "--steps 2 --overwrite")) == 0
    assert weights(tmp_path) != before


def stored_state(out):
    return store.load(out / "training" / "state.safetensors")[0]


def test_online_features_two_ranks_and_more_passes_give_the_gradients_of_one_cached_pass(folder, tmp_path):
    """Muon's momentum after one step is the gradient, scaled. Room for more anchors than there are splits a step."""
    options = "--steps 1 --softmax 0 --documents 3"
    assert main(command(folder, tmp_path / "one", f"{options} --anchors 32")) == 0
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "dflash_engine"]
    subprocess.run(
        [*launch, *command(folder, tmp_path / "two", f"{options} --anchors 999 --features online")], check=True
    )
    one, two = stored_state(tmp_path / "one"), stored_state(tmp_path / "two")
    assert all(each.features is None for each in documents.load_documents(tmp_path / "two" / "training").values())
    assert max(error(two[name], x) for name, x in one.items() if name.startswith(("momentum/", "exp_avg/"))) < 1e-3


def test_a_drafter_can_be_given_a_head_and_drafts_as_before(folder, tmp_path):
    assert main(command(folder, tmp_path / "a", "--steps 24 --learning-rate 0.01", "same.txt")) == 0
    options = f"--steps 1 --learning-rate 1e-9 --family dflash2 --init {tmp_path / 'a'}"
    assert main(command(folder, tmp_path / "b", options, "same.txt")) == 0
    assert read_config(tmp_path / "b").family == "dflash2"
    assert card(tmp_path / "a")["held_out_tau"] == card(tmp_path / "b")["held_out_tau"] > 1
    assert weights(tmp_path / "a")["fc.weight"] == weights(tmp_path / "b")["fc.weight"]


def test_only_the_answers_of_a_finished_conversation_are_labels(folder, tmp_path):
    turns = [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(["a", "bcd", "e", "fg"])]
    (folder / "done.json").write_text(json.dumps([{"conversations": turns}] * 2))
    assert main(command(folder, tmp_path, prompts="done.json")) == 0
    tokens, supervised, *_ = documents.load_documents(tmp_path / "training")[0]
    assert tiny_llm(folder / "target", None).tokenizer.decode(tokens[supervised]) == "bcd;fg;"


@pytest.mark.device
@pytest.mark.parametrize("kind", ["mistral", "qwen3_5_text"])
def test_documents_that_share_passes_have_the_targets_features_and_likeliest_tokens(tmp_path, kind):
    model = save_target(tmp_path, kind)
    llm = tiny_llm(tmp_path, None, taps=[1], max_prefill_tokens=192, device=DEVICE)
    texts = [torch.tensor(ids) for ids in prompts(5, 250, 65, 2, 130)]
    for each in documents.annotate(llm, [documents.Document(text, text > 0) for text in texts], teacher=True):
        out = model(each.tokens[None, :-1], output_hidden_states=True)
        assert error(each.features, out.hidden_states[2][0]) < 1e-3
        assert error(each.teacher_probs[1:], out.logits[0].softmax(1).gather(1, each.teacher_ids[1:].cpu())) < 1e-3
    assert llm.engine.runner.pages.used_pages == 0


def test_answers_come_with_the_features_and_teacher_of_a_second_reading_even_if_preempted(folder):
    llm, chats = (
        tiny_llm(folder / "target", None, taps=[1], kv_cache_tokens=64),
        [[{"role": "user", "content": "Hi"}]] * 3,
    )
    for _, each in write_answers(llm, dict(enumerate(chats)), {}, Training(max_tokens=30, loss="kl"), varied=False):
        [again], answer = (
            documents.annotate(tiny_llm(folder / "target", None, taps=[1]), [each.without_features()], True),
            each.supervised,
        )
        assert error(each.features, again.features) < 1e-4
        assert error(each.teacher_probs[answer], again.teacher_probs[answer]) < 1e-4
        assert torch.equal(each.teacher_ids[answer, 0], each.tokens[answer])
    assert llm.engine.scheduler.preemptions


def test_further_answers_differ_and_none_to_a_held_out_prompt_is_trained_on(folder, tmp_path):
    assert main(command(folder, tmp_path, "--steps 1 --answers 3")) == 0
    stored = documents.load_documents(tmp_path / "training")
    assert len({tuple(each.tokens.tolist()) for each in stored.values()}) == 3 * 7
    assert card(tmp_path)["answer_tokens"] == 3 * 6 * 21


def test_an_answer_ends_where_it_loops():
    assert len(before_loop([9] + [1, 2, 3] * 100)) == 1 + 6 + 32
    assert before_loop(twice := [*range(50)] * 2) == twice


def test_state_of_a_later_format_is_refused(folder, tmp_path, capsys):
    (tmp_path / "training").mkdir()
    save_file({}, tmp_path / "training" / "run.safetensors", {"dflash_engine": '{"format_version": 2}'})
    assert main(command(folder, tmp_path)) != 0
    assert "format version 2" in capsys.readouterr().err
