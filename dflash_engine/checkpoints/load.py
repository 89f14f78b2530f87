"""From a checkpoint to a config and a network. Loading is strict, and no code of a checkpoint runs."""

import dataclasses
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from dflash_engine.checkpoints.files import Source, read_json, require_file, weight_files
from dflash_engine.checkpoints.nested import read_nested
from dflash_engine.config import DrafterConfig
from dflash_engine.errors import CheckpointError, UsageError
from dflash_engine.models.drafter import DraftModel
from dflash_engine.models.families import build_model

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


def resolve_config(raw: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> DrafterConfig:
    """The config that the contents of a `config.json` mean, with `overrides` in place of resolved fields."""
    known = {field.name: field for field in dataclasses.fields(DrafterConfig)}
    if unknown := sorted(set(overrides or {}) - set(known)):
        raise UsageError(f"cannot override {', '.join(unknown)}: the fields are {', '.join(known)}")
    fields = read_nested(raw) | dict(overrides or {})
    required = [name for name, field in known.items() if field.default is field.default_factory]
    if missing := [name for name in required if name not in fields]:
        raise CheckpointError(f"the config does not give {', '.join(missing)}")
    values: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
    }
    return DrafterConfig(**values)


def read_config(source: Source, overrides: Mapping[str, Any] | None = None) -> DrafterConfig:
    """A drafter's resolved config, without its weights."""
    raw = read_json(require_file(source, "config.json"))
    try:
        return resolve_config(raw, overrides)
    except UsageError as error:
        raise CheckpointError(f"drafter {source}: {error}") from error


def load_model(
    source: Source,
    config: DrafterConfig,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> DraftModel:
    """The network of `config` with the weights of `source`."""
    with torch.device("meta"):
        model = build_model(config).to(dtype)
    with ExitStack() as stack:
        stored = _open_tensors(source, stack)
        _check_tensors(source, stored, model.checkpoint_tensors())
        model.to_empty(device=device)
        for name, view in model.checkpoint_tensors().items():
            file, key = stored[name]
            view.copy_(file.get_tensor(key))
    return model.eval()


def _open_tensors(source: Source, stack: ExitStack) -> dict[str, tuple[Any, str]]:
    """Each tensor's canonical name, with its open file and its key there."""
    stored = {}
    for path in weight_files(source):
        try:
            file = stack.enter_context(safe_open(path, "pt"))
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{path} is cut short, or a Git LFS pointer, or not safetensors: {error}") from error
        for key in file.keys():  # noqa: SIM118
            # The dflash package saves the codebooks as embeddings.
            name = key.removeprefix("model.").replace("_codebook.weight", "_codebook")
            if name in stored:
                raise CheckpointError(f"drafter {source}: the tensor {name} is stored twice")
            stored[name] = file, key
    return stored


def _some(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _check_tensors(source: Source, stored: Mapping[str, tuple[Any, str]], wanted: Mapping[str, torch.Tensor]) -> None:
    faults = []
    if missing := wanted.keys() - stored.keys():
        faults.append(f"missing tensors: {_some(missing)}")
    if extra := stored.keys() - wanted.keys():
        faults.append(f"tensors that its network does not use: {_some(extra)}")
    misfits = []
    for name in wanted.keys() & stored.keys():
        file, key = stored[name]
        found, shape = file.get_slice(key), list(wanted[name].shape)
        if found.get_shape() != shape:
            misfits.append(f"{name} has shape {found.get_shape()} where the config implies {shape}")
        elif wanted[name].is_floating_point() and found.get_dtype() not in _FLOAT_TYPES:
            misfits.append(f"{name} is stored quantised ({found.get_dtype()})")
    if misfits:
        faults.append(_some(misfits))
    if faults:
        raise CheckpointError(f"drafter {source}: {'; '.join(faults)}")
