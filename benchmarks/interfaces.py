"""Times what the acceptance benchmark does not: start-up, each family's step on a CPU, and growth with size."""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import torch

from benchmarks.draft_step import step_inputs
from benchmarks.shapes import SHAPES, random_model
from dflash_engine import LLM, Capacity, SamplingParams, known_drafter, load_drafter, read_config, read_prompts
from dflash_engine.checkpoints.known import DEFAULT_TARGET
from dflash_engine.prompts import SAMPLE_PROMPTS

_TRANSFORMERS = """
import sys, transformers as t
model, tokenizer = t.AutoModelForCausalLM.from_pretrained(sys.argv[1]), t.AutoTokenizer.from_pretrained(sys.argv[1])
chat = [{"role": "user", "content": sys.argv[2]}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]))
"""


def _report(calls: Mapping[str, Callable[[], object]], repeats: int) -> None:
    """The calls take turns."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            started = perf_counter()
            call()
            times[name].append(perf_counter() - started)
    for name, each in times.items():
        print(f"{name:50}{1000 * median(each):10.1f} ms", flush=True)


def _first_output(words: tuple[str, ...]) -> None:
    with subprocess.Popen([sys.executable, "-u", *words], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not (process.stdout and process.stdout.read(1)):
            raise RuntimeError(f"{words} printed nothing")
        process.kill()


def _start_up() -> None:
    ours, prompt = ("-m", "dflash_engine"), SAMPLE_PROMPTS[0]
    commands = {
        "--help": (*ours, "--help"),
        "a new process to its first token": (*ours, "generate", prompt, "--max-tokens", "1"),
        "the same in transformers": ("-c", _TRANSFORMERS, DEFAULT_TARGET, prompt),
    }
    _report({name: partial(_first_output, words) for name, words in commands.items()}, 3)


@torch.inference_mode()
def _steps() -> None:
    """Each published family's head, on random layers of the bundled drafter's sizes."""
    target, small = (
        LLM(DEFAULT_TARGET, None, device="cpu").engine.runner.parts,
        read_config(known_drafter(DEFAULT_TARGET)),
    )
    names = "hidden_size intermediate_size num_heads num_kv_heads head_dim vocab_size block_size causal windows"
    sizes = {name: getattr(small, name) for name in (*names.split(), "target_layer_ids", "target_hidden_size")}
    sizes |= {"mask_token_id": 1, "lilicorr_hidden_size": 128, "lilicorr_factor_dim": 128}
    for batch, context in ((1, 256), (16, 256), (1, 4096)):
        capacity = Capacity(max_requests=batch, max_length=context, pool_tokens=batch * context, host_pages=True)
        calls = {}
        for shape in SHAPES.values():
            drafter = load_drafter(random_model(replace(shape, **sizes), target.device), target, capacity)
            name = f"a {shape.family} step, {batch} x {context} tokens"
            calls[name] = partial(drafter.step, step_inputs(drafter, batch, context))
        _report(calls, 15)


def _growth() -> None:
    llm, params = LLM(DEFAULT_TARGET), SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
    for count, length in ((1, 400), (1, 4000), (6, 20), (60, 20)):
        prompts = torch.randint(1000, 9000, (count, length)).tolist()
        _report({f"{count} x {length} tokens of prompt, 16 of answer": partial(llm.generate, prompts, params)}, 1)
    with TemporaryDirectory() as folder:
        for count in (10**4, 10**5):
            (path := Path(folder, "prompts.jsonl")).write_text(f"{json.dumps({'prompt': SAMPLE_PROMPTS[0]})}\n" * count)
            _report(
                {f"reading and encoding {count} prompts": lambda path=path: llm.encode_chats(read_prompts(path))}, 1
            )


def main() -> None:
    parts = {"start-up": _start_up, "steps": _steps, "growth": _growth}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        parts[name]()


if __name__ == "__main__":
    main()
