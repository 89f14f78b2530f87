"""The docs' examples run, and their links lead somewhere."""

import re
import shlex
from importlib import import_module

import pytest
import torch

from dflash_engine.cli.main import main
from dflash_engine.cli.options import Parser
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def run_example(page):
    exec(blocks(ROOT / "docs" / page, "python")[0], names := {})
    return names


@pytest.mark.hub
def test_the_host_guides_loop_gives_plain_output():
    names = run_example("hosts.md")
    prompt, tokens = names["prompt"], names["tokens"]
    plain = names["model"].generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=32)[0].tolist()
    assert tokens[: len(plain)] == plain
    assert names["passes"] < 24


@pytest.mark.hub
def test_the_built_in_hosts_example():
    answer = run_example("usage.md")["answer"]
    assert "sort" in answer.text and sum(answer.accept_lengths) == 63


@pytest.mark.hub
def test_the_transformers_example(capsys):
    run_example("transformers.md")
    assert "12" in capsys.readouterr().out.split("assistant")[-1]


@pytest.mark.hub
def test_the_readmes_first_command(capsys):
    _, *arguments = shlex.split(blocks(PAGES[0], "sh")[0].splitlines()[0], comments=True)
    assert main([*arguments, "--max-tokens", "16"]) == 0
    assert "16 tokens" in capsys.readouterr().err


def commands():
    for page in PAGES:
        for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
            words = shlex.split(line.partition(" > ")[0], comments=True)
            if words[:1] == ["dflash-engine"]:
                yield "dflash_engine.cli.main", words[1:]
            elif words[:2] == ["python", "-m"] and words[2].startswith("benchmarks."):
                yield words[2], words[3:]


@pytest.mark.parametrize(("module", "arguments"), list(commands()), ids=str)
def test_every_command_is_understood(monkeypatch, module, arguments):
    """Most need a GPU or a large model, so each is stopped once it has read its options."""
    parse = Parser.parse_args

    def stop(self, *given):
        parse(self, arguments)
        raise StopIteration

    monkeypatch.setattr("argparse.ArgumentParser.parse_args", stop)
    with pytest.raises(StopIteration):
        import_module(module).main()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / name if name else page
        assert path.exists(), name
        if section:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
