"""From a checkpoint to a config and a network. Loading is strict, and no code of a checkpoint runs."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from dflash_engine.checkpoints.files import Source, read_json, require_file, weight_files
from dflash_engine.checkpoints.nested import read_nested
from dflash_engine.config import DrafterConfig
from dflash_engine.errors import CheckpointError, UsageError
from dflash_engine.models.drafter import DraftModel
from dflash_engine.models.families import build_model

_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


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
    tensors: list[tuple[str, torch.Tensor]] = []
    for path in weight_files(source):
        try:
            tensors += load_file(path).items()
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{path} is cut short, or a Git LFS pointer, or not safetensors: {error}") from error
    return model_from_tensors(tensors, config, dtype, device, f"drafter {source}")


def model_from_tensors(
    tensors: Iterable[tuple[str, torch.Tensor]],
    config: DrafterConfig,
    dtype: torch.dtype,
    device: torch.device | str,
    label: str = "the drafter",
) -> DraftModel:
    """`tensors` have the names that a checkpoint gives them."""
    stored = {}
    for key, tensor in tensors:
        # The dflash package saves the codebooks as embeddings.
        name = key.removeprefix("model.").replace("_codebook.weight", "_codebook")
        if name in stored:
            raise CheckpointError(f"{label}: the tensor {name} is stored twice")
        stored[name] = tensor
    with torch.device("meta"):
        model = build_model(config).to(dtype)
    _check_tensors(label, stored, model.checkpoint_tensors())
    for name, view in model.to_empty(device=device).checkpoint_tensors().items():
        view.copy_(stored[name])
    return model.eval()


def _some(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _check_tensors(label: str, stored: Mapping[str, torch.Tensor], wanted: Mapping[str, torch.Tensor]) -> None:
    faults = []
    if missing := wanted.keys() - stored.keys():
        faults.append(f"missing tensors: {_some(missing)}")
    if extra := stored.keys() - wanted.keys():
        faults.append(f"tensors that its network does not use: {_some(extra)}")
    misfits = []
    for name in wanted.keys() & stored.keys():
        found, shape = stored[name], list(wanted[name].shape)
        if list(found.shape) != shape:
            misfits.append(f"{name} has shape {list(found.shape)} where the config implies {shape}")
        elif wanted[name].is_floating_point() and found.dtype not in _FLOAT_TYPES:
            misfits.append(f"{name} is stored quantised ({found.dtype})")
    if misfits:
        faults.append(_some(misfits))
    if faults:
        raise CheckpointError(f"{label}: {'; '.join(faults)}")
