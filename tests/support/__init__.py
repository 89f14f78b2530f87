import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
STARTER = ROOT / "tests" / "fixtures" / "starter-drafter"
"""A trained DFlash drafter for SmolLM2, which other engines load too."""
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def randn(*shape, dtype=torch.float32, scale=1.0, device=DEVICE):
    return (torch.randn(shape) * scale).to(device, dtype)


def error(actual, expected):
    """Relative, over the whole tensor. A NaN fails every comparison."""
    actual, expected = actual.cpu().double(), expected.cpu().double()
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def tolerance(dtype):
    return {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}.get(dtype, 0.08)


def run_python(*arguments, **variables):
    """In a process without Triton's interpreter."""
    environment = (
        os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'kernels'}"} | variables
    )
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
