"""llama.cpp as a peer, from a source tree that has been built in its `build` folder."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

from benchmarks.measure import Run
from benchmarks.peers import Contender
from dflash_engine import LLM, SamplingParams, UsageError
from dflash_engine.checkpoints.files import Source, weight_files

_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}


def _call(*command: object) -> str:
    """What the program logged."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise UsageError(f"llama.cpp failed: {(done.stderr.strip().splitlines() or ['no message'])[-1]}")
    return done.stderr


def _run(llm: LLM, command: list[object], prompts: list[list[int]]) -> Run:
    """Times are its own reports of prefill and decoding, so loading the model for each prompt does not count."""
    seconds = tokens = accepted = 0
    for prompt in prompts:
        log = _call(*command, "--no-escape", "-c", len(prompt) + 4096, "-p", llm.tokenizer.decode(prompt))
        phases = dict.fromkeys(("encoded", "decoded"), (0, 0.0))
        phases |= {m[1]: (int(m[2]), float(m[3])) for m in re.finditer(r"(..coded) +(\d+) tokens in +([\d.]+) s", log)}
        if not (passed := re.search(r"n_accept += (\d+)", log)) or not phases["decoded"][0]:
            raise UsageError("llama-speculative-simple did not report its times")
        seconds += sum(time for _, time in phases.values())
        tokens, accepted = tokens + phases["decoded"][0], accepted + int(passed[1])
    return Run(seconds=seconds, tokens=tokens, tau=tokens / max(tokens - accepted, 1))


def llama_cpp_peers(
    tree: Path, drafts: list[int], llm: LLM, sources: tuple[Source, Source], params: SamplingParams, scratch: Path
) -> dict[str, Contender]:
    """Converts the target and the drafter into `scratch`."""
    assert llm.drafter is not None
    program = tree / "build" / "bin" / "llama-speculative-simple"
    if not program.is_file():
        raise UsageError(f"{program} does not exist: build that target of llama.cpp first")
    target, drafter = (weight_files(source)[0].parent for source in sources)
    convert = sys.executable, tree / "convert_hf_to_gguf.py", "--outtype", _TYPES[llm.dtype]
    _call(*convert, target, "--outfile", scratch / "target.gguf")
    _call(*convert, drafter, "--target-model-dir", target, "--outfile", scratch / "drafter.gguf")
    threads = torch.get_num_threads()
    command: list[object] = [
        *(program, "-m", scratch / "target.gguf", "-md", scratch / "drafter.gguf", "-t", threads, "-td", threads),
        *("--spec-type", f"draft-{llm.drafter.config.family}", "-n", params.max_tokens, "--temp", params.temperature),
        *("--top-p", params.top_p, "--top-k", params.top_k, "--min-p", params.min_p),
        *["--ignore-eos"] * params.ignore_eos,
    ]
    return {f"llama.cpp, {n} drafts": partial(_run, llm, [*command, "--spec-draft-n-max", n]) for n in drafts}
