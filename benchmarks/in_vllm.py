"""Plain vLLM, its own dflash and our plugin in turn, each in a process of its own. As a program, it is that process."""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.measure import Run, median_run
from dflash_engine import Speculation, UsageError, known_drafter, read_config
from dflash_engine.cli.options import host_options, sampling_params
from dflash_engine.runtime.levers import count_drafts


def vllm_runs(options: argparse.Namespace, chats: list[Any], template: dict[str, Any], scratch: Path) -> dict[str, Run]:
    """`speculative_config` among vLLM's options goes to both drafters."""
    if find_spec("vllm") is None:
        raise UsageError("--host vllm needs vLLM in this environment")
    source = str(known_drafter(options.target) if options.drafter == "auto" else options.drafter)
    engine = {"model": options.target, "dtype": options.dtype, "max_num_seqs": options.concurrency}
    engine |= {"max_model_len": options.max_model_len, **options.vllm, "disable_log_stats": False}
    drafts = count_drafts(
        read_config(source, dict(options.override)),
        Speculation(shape="chain", lookup=False, draft_tokens=options.draft_tokens),
    )
    shared: dict[str, Any] = {"model": source, "num_speculative_tokens": drafts, **engine.pop("speculative_config", {})}
    ours = host_options(options) | {"sample_drafts": None, "draft_tokens": None} | shared.pop("speculator_options", {})
    contenders = {
        "dflash-engine": shared | {"method": "dflash_engine", "speculator_options": ours},
        "vLLM, dflash": shared | {"method": "dflash"},
        "vLLM, plain": None,
    }
    job = {"chats": chats, "template": template, "params": asdict(sampling_params(options)), "repeats": options.repeats}
    environment, runs = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", **os.environ}, {}
    for name, speculative in contenders.items():
        (path := scratch / "job.json").write_text(
            json.dumps(job | {"engine": engine | {"speculative_config": speculative}})
        )
        print(f"Running {name}", file=sys.stderr, flush=True)
        if subprocess.call([sys.executable, "-m", __name__, path], env=environment, stdout=sys.__stderr__) == 0:
            runs[name] = Run(**json.loads(path.read_text()))
        elif name == "vLLM, dflash":
            print("vLLM's dflash is left out: it failed, as its log above says", file=sys.stderr)
        else:
            raise UsageError(f"{name} failed, as its log above says")
    return runs


def _accepted(llm: Any) -> list[int]:
    """Rounds so far, and then how many of them accepted each slot."""
    metrics, prefix = llm.get_metrics(), "vllm:spec_decode_num_"
    rounds = sum(metric.value for metric in metrics if metric.name == f"{prefix}drafts")
    slots = [metric.values for metric in metrics if metric.name == f"{prefix}accepted_tokens_per_pos"]
    return [rounds, *map(sum, zip(*slots, strict=True))]


def timed_run(llm: Any, chats: list[Any], params: Any, template: dict[str, Any]) -> Run:
    before, started = _accepted(llm), perf_counter()
    outputs = llm.chat(chats, params, chat_template_kwargs=template, use_tqdm=False)
    seconds, answers = perf_counter() - started, [list(output.outputs[0].token_ids) for output in outputs]
    rounds, *slots = (new - old for new, old in zip(_accepted(llm), before, strict=True))
    shares = [count / max(rounds, 1) for count in slots]
    tokens, details = sum(map(len, answers)), {"acceptance_by_slot": shares}
    return Run(seconds=seconds, tokens=tokens, answers=answers, tau=1.0 + sum(shares), details=details)


def _work(path: Path) -> None:
    import vllm

    job = json.loads(path.read_text())
    llm, params, runs = vllm.LLM(**job["engine"]), vllm.SamplingParams(**job["params"]), []
    for repeat in range(job["repeats"] + 1):
        llm.reset_prefix_cache()
        chats = job["chats"] if repeat else job["chats"][: job["engine"]["max_num_seqs"]]
        runs.append(timed_run(llm, chats, params, job["template"]))
    path.write_text(json.dumps(asdict(median_run(runs[1:]))))


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
