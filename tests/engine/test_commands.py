import json
import sys

import pytest

from benchmarks import acceptance
from dflash_engine import SamplingParams, UsageError, read_prompts
from dflash_engine.cli.main import main
from tests.support import run_python
from tests.support.targets import save_byte_tokenizer, save_drafter, save_target, tiny_llm

HELLO = [{"role": "user", "content": "héllo\u2028there"}]


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A target whose tokens are bytes, so its answers are full of control codes and broken characters."""
    folder = tmp_path_factory.mktemp("talker")
    save_target(folder / "target", vocab_size=256)
    save_drafter(folder / "drafter", vocab_size=256, dflash_config={"target_layer_ids": [0, 2]})
    save_byte_tokenizer(folder / "target")
    return folder


def models_of(folder):
    return ["--target", str(folder / "target"), "--drafter", str(folder / "drafter"), "--device", "cpu"]


def test_streamed_pieces_join_to_the_text_and_stop_strings_cut_it(talker):
    llm = tiny_llm(talker / "target", talker / "drafter")
    for seed in range(8):
        params = SamplingParams(max_tokens=40, seed=seed)
        updates = list(llm.stream_chat([HELLO], params))
        result = updates[-1].result
        assert "".join(update.text for update in updates) == result.text == llm.tokenizer.decode(result.token_ids)
        stop = next(pair for at in range(5, 30) if (pair := result.text[at : at + 2]).isascii())
        [cut] = llm.chat([HELLO], SamplingParams(max_tokens=40, seed=seed, stop=["never", stop]))
        assert (cut.text, cut.finish_reason) == (result.text[: result.text.index(stop)], "stop")


def test_generate(talker, tmp_path, capsys, monkeypatch):
    (file := tmp_path / "prompts.txt").write_text("one\nand a second\n")
    arguments = ["generate", *models_of(talker), "--max-tokens", "99", "--temperature", "2", "--seed", "1"]
    assert (
        main([*arguments, "--prompts", str(file), "--json", "--chat-template-kwargs", '{"enable_thinking": true}']) == 0
    )
    out, err = capsys.readouterr()
    first, second = map(json.loads, out.splitlines())
    assert (len(first["prompt_token_ids"]), len(second["prompt_token_ids"])) == (4, 13)
    assert any(ord(character) < 9 for character in first["text"])
    assert "198 tokens" in err and "tok/s" in err and "acceptance length" in err

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main([*arguments, "one?", "--raw"]) == 0
    shown = capsys.readouterr().out.replace("\x1b[32m", "").replace("\x1b[0m", "")
    assert "\\x0" in shown
    assert all(character in "\n\t" or ord(character) >= 32 for character in shown)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--temperature", "-1"], "temperature must be"),
        (["--override", "target_layer_ids=[0, 9]"], "target_layer_ids"),
        (["--attention-backend", "fa4"], "FA4 cannot run"),
        (["--prompts", "absent.jsonl"], "cannot read absent.jsonl"),
        (["--target", "./absent"], "does not exist"),
        ([" "], "empty"),
    ],
)
def test_an_error_of_use_is_one_line(talker, capsys, extra, message):
    assert main(["generate", *models_of(talker), *extra]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_warm_up_fills_a_cache(talker, tmp_path):
    out = run_python("-m", "dflash_engine", "warm-up", talker / "drafter", "--cache", tmp_path, "--device", "cpu")
    assert f"export TRITON_CACHE_DIR={tmp_path}/triton" in out
    assert len(list((tmp_path / "cpu").iterdir())) >= 6


@pytest.mark.pitfall("below-published")
def test_acceptance_benchmark(talker, tmp_path, capsys):
    arguments = [*models_of(talker), "--num-prompts", "2", "--max-tokens", "9", "--speculation", "published"]
    assert acceptance.main([*arguments, "--peers", "--json", "--plot", str(tmp_path / "plot.svg")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert len(report["results"]) == 6
    assert {(row["tokens"], row["same_answers"]) for row in report["results"].values()} == {(18, "2 of 2")}
    assert report["tau"] == report["results"]["dflash"]["tau"] == pytest.approx(1 + sum(report["acceptance_by_slot"]))
    assert "<svg" in (tmp_path / "plot.svg").read_text()
    assert acceptance.main([*arguments, "--concurrency", "2", "--temperature", "1"]) == 0
    assert "Acceptance by slot" in capsys.readouterr().out


@pytest.mark.parametrize(
    "record",
    [
        HELLO[0]["content"],
        {"prompt": HELLO[0]["content"]},
        {"turns": [HELLO[0]["content"], "later"]},
        {"messages": [*HELLO, {"role": "Assistant", "content": "hi"}]},
        {"conversations": [{"from": "human", "value": HELLO[0]["content"]}, {"from": "gpt", "value": "hi"}]},
    ],
)
def test_prompt_files_as_people_save_them(tmp_path, record):
    line = json.dumps(record, ensure_ascii=False)
    files = {
        "a.jsonl": f"{line}\r\n\r\n{line}\r\n",
        "a.json": f"[{line},\n {line}]",
        "array.jsonl": f"[{line}, {line}]",
        "a.txt": f"{HELLO[0]['content']} \r\n\r\n" * 2,
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
        assert read_prompts(tmp_path / name) == [HELLO, HELLO]


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"prompt": "a"}\n\n{"prompt": ', "line 3"), ('"a"\n{"x": 1}', "line 2: it has no text"), ("\n", "no prompts")],
)
def test_a_bad_prompt_file_names_the_line(tmp_path, text, message):
    (file := tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_prompts(file)
