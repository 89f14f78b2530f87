"""What a measurement ran on."""

import platform
import shutil
import subprocess
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

_LIBRARIES = {"torch", "triton", "transformers", "dflash", "flashinfer-python", "flash-attn", "flash-attn-4"}


def _commit() -> str:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    found = shutil.which("git") and subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return found or "unknown"


def describe_machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return {
        "commit": _commit(),
        "cpu": next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.processor()),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "python": platform.python_version(),
        **{found.name: found.version for found in distributions() if found.name in _LIBRARIES},
    }
