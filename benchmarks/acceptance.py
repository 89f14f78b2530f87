"""Measures acceptance and speed beside plain decoding and, if asked, beside other implementations."""

import argparse
import json
import sys
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from benchmarks.prompt_sets import STANDARD, load_prompts
from dflash_engine import Speculation, UsageError
from dflash_engine.checkpoints.known import known_drafter
from dflash_engine.checks import check_int
from dflash_engine.cli.options import Parser, add_engine_options, json_object, load_llm, run_command, sampling_params

if TYPE_CHECKING:
    from benchmarks.measure import Run
    from benchmarks.peers import Contender

LEVERS = {
    "published": "published",
    "chain-lookup": Speculation(shape="chain", draft_tokens="block"),
    "tree-15": Speculation(shape="tree", draft_tokens=15, lookup=False),
    "tree-15-lookup": Speculation(shape="tree", draft_tokens=15),
}
OURS, PLAIN = "dflash-engine", "dflash-engine, plain"


def _chats(options: argparse.Namespace) -> tuple[list[Any], dict[str, Any]]:
    """The conversations, and the chat template's keywords."""
    conversations = [messages for name in options.dataset for messages in load_prompts(name, options.num_prompts)]
    return conversations, {"enable_thinking": options.thinking} | options.chat_template_kwargs


def _contenders(options: argparse.Namespace, scratch: Path) -> tuple[dict[str, "Contender"], list[list[int]]]:
    from benchmarks.llama_cpp import llama_cpp_peers
    from benchmarks.measure import run_engine
    from benchmarks.peers import python_peers

    params, concurrency = sampling_params(options), options.concurrency
    llm = load_llm(options, max_num_seqs=concurrency)
    plain = load_llm(options, max_num_seqs=concurrency, drafter=None)
    engines = {OURS: llm, PLAIN: plain}
    for name in options.beside:
        engines[name] = load_llm(options, max_num_seqs=concurrency, speculation=LEVERS[name])
    contenders: dict[str, Contender] = {
        name: partial(run_engine, engine, params=params, concurrency=concurrency) for name, engine in engines.items()
    }
    source = known_drafter(options.target) if options.drafter == "auto" else options.drafter
    if options.peers:
        contenders |= python_peers(llm, source, options, params)
    if options.llama_cpp:
        contenders |= llama_cpp_peers(
            options.llama_cpp, options.llama_drafts, llm, (options.target, source), params, scratch
        )
    return contenders, llm.encode_chats(*_chats(options))


def _median_runs(
    contenders: dict[str, "Contender"], prompts: list[list[int]], options: argparse.Namespace
) -> dict[str, "Run"]:
    """Contenders take turns, so that a machine whose speed drifts treats them alike."""
    from tqdm import tqdm

    from benchmarks.measure import median_run

    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    turns = [(repeat, name) for repeat in range(options.repeats + 1) for name in contenders]
    for repeat, name in (bar := tqdm(turns, unit="run", disable=None, leave=False)):
        bar.set_description(name if repeat else f"warming {name}")
        runs[name].append(contenders[name](prompts if repeat else prompts[: options.concurrency]))
    return {name: median_run(each[1:]) for name, each in runs.items()}


def _report(runs: dict[str, "Run"], options: argparse.Namespace) -> dict[str, Any]:
    from benchmarks.machine import describe_machine

    ours, plain, results = runs[OURS], runs.get(PLAIN) or runs["vLLM, plain"], {}
    comparable = sampling_params(options).greedy or (options.seed is not None and PLAIN in runs)
    for name, run in runs.items():
        rate, same = run.tokens / run.seconds, None
        if comparable and run.answers and plain.answers:
            same = f"{sum(a == b for a, b in zip(run.answers, plain.answers, strict=True))} of {len(run.answers)}"
        results[name] = {"tokens_per_second": rate, "speedup": rate * plain.seconds / plain.tokens, "tau": run.tau}
        results[name] |= {"tokens": run.tokens, "same_answers": same, **run.details}
    our_round, plain_round = (sum(run.details.get("round_ms", {}).values()) for run in (ours, plain))
    return {
        "tau": ours.tau,
        "break_even_tau": our_round / plain_round if plain_round else None,
        "acceptance_by_slot": ours.details["acceptance_by_slot"],
        "results": results,
        "settings": vars(options),
        "machine": describe_machine(),
    }


def _run(options: argparse.Namespace) -> None:
    for name in ("num_prompts", "concurrency", "repeats"):
        check_int(f"--{name.replace('_', '-')}", vars(options)[name], 1)
    if options.drafter.lower() == "none":
        raise UsageError("this benchmark needs a drafter; it always times plain decoding too")
    if options.llama_cpp and options.concurrency > 1:
        raise UsageError("llama.cpp is timed at a concurrency of 1 only")
    if options.plot and not (find_spec("matplotlib") and options.plot.parent.is_dir()):
        raise UsageError(f"--plot needs matplotlib (the benchmarks extra) and the folder {options.plot.parent}")
    if options.host == "vllm" and (options.llama_cpp or options.peers):
        raise UsageError("--host vllm times vLLM's own dflash and no other peer")
    from benchmarks.in_vllm import vllm_runs
    from benchmarks.report import plot, print_tables

    with TemporaryDirectory() as scratch:
        if options.host == "vllm":
            runs = vllm_runs(options, *_chats(options), Path(scratch))
        else:
            runs = _median_runs(*_contenders(options, Path(scratch)), options)
    report = _report(runs, options)
    if options.json:
        print(json.dumps(report, indent=1, default=str))
    else:
        print_tables(report)
    if options.plot:
        plot(report, options.plot)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(prog="python -m benchmarks.acceptance", description=__doc__)
    add = parser.add_argument
    add(
        "--dataset",
        nargs="+",
        default=["sample"],
        metavar="NAME|FILE",
        help=f"sample, copying, {', '.join(STANDARD)}, or a file",
    )
    add("--num-prompts", type=int, default=16, metavar="N", help="from the start of each set (default: %(default)s)")
    add("--concurrency", type=int, default=1, metavar="N")
    add("--repeats", type=int, default=1, metavar="N", help="interleaved runs; the median is reported")
    add("--thinking", action="store_true", help="turn the chat template's thinking mode on")
    add("--beside", nargs="+", choices=LEVERS, default=[], help="also time these fixed ways to speculate")
    add("--peers", action="store_true", help="also time transformers, its DFlash and the dflash package")
    add("--llama-cpp", type=Path, metavar="TREE", help="also time llama.cpp, from a built source tree")
    add("--llama-drafts", type=int, nargs="+", default=[3, 7], metavar="N", help="its draft counts")
    add(
        "--host", choices=("built-in", "vllm"), default="built-in", help="vllm: time it plain, with its dflash, with us"
    )
    add(
        "--vllm",
        type=json_object,
        default={},
        metavar="JSON",
        help='arguments of vllm.LLM: {"tensor_parallel_size": 2}',
    )
    add("--json", action="store_true", help="print the report as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw it too, as PNG or SVG")
    add_engine_options(parser)
    parser.set_defaults(max_tokens=128)
    return run_command("acceptance", _run, parser.parse_args(arguments))


if __name__ == "__main__":
    sys.exit(main())
