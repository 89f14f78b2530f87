"""Runs every GPU test and times the draft step, offline and on random weights. It carries on past a failure."""

import argparse
import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from benchmarks.machine import describe_machine
from benchmarks.shapes import COMPARED, SHAPES

_ROOT = Path(__file__).parents[1]
_PRECISIONS = ("bf16", "int8", "fp8", "int4")
_HEADS = [shape for shape in SHAPES if shape not in COMPARED]
_TIMED = [*product(COMPARED, _PRECISIONS), *product(_HEADS, ["fp8"])]
_TREE = "--shape", "qwen3-8b", "--precision", "fp8", "--context", "1024", "8192", "--tree", "31"
_FIRST_SECONDS, _ALL_SECONDS = 240, 460


class Stage:
    """A Python process, whose output goes to a log."""

    def __init__(self, log: Path, *arguments: str) -> None:
        paths = [str(_ROOT), str(_ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        self._log, self._command = log, [sys.executable, "-u", "-m", *arguments]
        with log.open("w") as file:
            self._process = subprocess.Popen(
                self._command, cwd=_ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
            )

    def finish(self, deadline: float) -> dict[str, Any]:
        try:
            status = "passed" if self._process.wait(max(deadline - monotonic(), 1)) == 0 else "failed"
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(self._process.pid, signal.SIGKILL)
            status = "stopped"
        output = self._log.read_text(errors="replace").splitlines()
        self._log.unlink()
        return {"command": " ".join(self._command[2:]), "status": status, "output": output}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="the report (default: %(default)s)")
    out = parser.parse_args().out.resolve()
    if not torch.cuda.is_available() or not (_ROOT / "tests").is_dir() or not out.parent.is_dir():
        parser.exit(1, f"the GPU check needs a CUDA device, a checkout with its tests, and the folder {out.parent}\n")
    started, stages = monotonic(), list[dict[str, Any]]()

    def start(name: str, *arguments: str) -> Stage:
        return Stage(out.with_name(f"{out.name}.{name}.log"), *arguments)

    def record(result: dict[str, Any]) -> None:
        stages.append(result)
        print(f"{result['status']}: {result['command']}", *result["output"][-80:], sep="\n", flush=True)
        out.write_text(
            json.dumps({"machine": describe_machine(), "seconds": monotonic() - started, "stages": stages}, indent=1)
        )

    # Compiling takes most of the time, so short runs fill Triton's cache while the tests run.
    short = "benchmarks.draft_step", "--context", "1024"
    warming = [start(f"{s}-{p}", *short, "--shape", s, "--precision", p) for s, p in _TIMED]
    warming.append(start("tree", "benchmarks.draft_step", *_TREE))
    workers = ("-n", str(max((os.cpu_count() or 2) // 2, 1))) if find_spec("xdist") else ()
    tests = (
        "pytest",
        "-q",
        "-m",
        "gpu or device",
        "--ignore=tests/runtime/test_oracle.py",
        "--ignore=tests/runtime/test_trainers.py",
        "--tb=short",
        "-rs",
        *workers,
    )
    record(start("tests", *tests).finish(started + _FIRST_SECONDS))
    for stage in warming:
        stage.finish(started + _FIRST_SECONDS)
    libraries = "--shape", "qwen3-8b", "--precision", "bf16", "--backend", "VANILLA", "FA4", "TRTLLM", "TRTLLM_CONTEXT"
    heads = "--shape", *_HEADS, "--precision", "fp8", "--context", "1024"
    for arguments in ((), heads, _TREE, libraries):
        record(start("timing", "benchmarks.draft_step", *arguments).finish(started + _ALL_SECONDS))
    record(start("diffusion", "benchmarks.diffusion").finish(started + _ALL_SECONDS))
    print(f"The report is {out}")
    return any(stage["status"] != "passed" for stage in stages)


if __name__ == "__main__":
    sys.exit(main())
