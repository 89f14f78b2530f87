"""What a run keeps on disk: safetensors files with a format version, each of which appears whole or not at all."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from dflash_engine.errors import CheckpointError, UsageError

FORMAT_VERSION = 1


def replace_file(path: Path, write: Callable[[Path], object]) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode
        write(partial)
        partial.chmod(mode)  # safetensors makes its files private, and a server runs as another user.
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot write {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def save(path: Path, tensors: Mapping[str, Tensor], facts: Mapping[str, Any] | None = None) -> None:
    metadata = {"format": "pt", "dflash_engine": json.dumps({"format_version": FORMAT_VERSION, **(facts or {})})}
    copies = {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    replace_file(path, lambda partial: save_file(copies, partial, metadata))


def load(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors are views of the mapped file."""
    try:
        with safe_open(path, "pt") as file:
            facts = json.loads((file.metadata() or {}).get("dflash_engine", "{}"))
        tensors = load_file(path)
    except (SafetensorError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from error
    if (version := facts.get("format_version")) != FORMAT_VERSION:
        raise CheckpointError(f"{path} has format version {version}, and this release reads {FORMAT_VERSION}")
    return tensors, facts
