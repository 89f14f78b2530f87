"""From a checkpoint to a config and a network. Loading is strict, and no code of a checkpoint runs."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from dflash_engine.checkpoints.conventions import fold_conventions
from dflash_engine.checkpoints.files import DAMAGED, Source, read_json, require_file, weight_files
from dflash_engine.checkpoints.formats import read_fields
from dflash_engine.checkpoints.tensors import canonical, revealed
from dflash_engine.config import DrafterConfig
from dflash_engine.errors import CheckpointError, UsageError
from dflash_engine.models.drafter import DraftModel
from dflash_engine.models.families import build_model

log = logging.getLogger(__name__)

_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def resolve_config(raw: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> DrafterConfig:
    """The config that the contents of a `config.json` mean, with `overrides` in place of resolved fields."""
    known = {field.name: field for field in dataclasses.fields(DrafterConfig) if field.name != "origins"}
    if unknown := sorted(set(overrides or {}) - set(known)):
        raise UsageError(f"cannot override {', '.join(unknown)}: the fields are {', '.join(known)}")
    reading = read_fields(raw)
    fields = reading.fields | dict(overrides or {})
    required = [name for name, field in known.items() if field.default is field.default_factory]
    if missing := [name for name in required if name not in fields]:
        raise CheckpointError(f"the config does not give {', '.join(missing)}")
    values: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
    }
    return DrafterConfig(**values, origins=reading.origins | dict.fromkeys(overrides or (), "override"))


def read_config(source: Source, overrides: Mapping[str, Any] | None = None) -> DrafterConfig:
    """`source` may also be the JSON file itself."""
    bare = Path(source).suffix == ".json" and Path(source).is_file()
    raw = read_json(Path(source) if bare else require_file(source, "config.json"))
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
    """The network of `config` with the weights of `source`. Its own config also holds what the tensors reveal."""
    if Path(source, "mask_embedding.pt").exists():
        raise CheckpointError(f"drafter {source}: mask_embedding.pt is not supported, since we unpickle nothing")
    tensors: list[tuple[str, torch.Tensor]] = []
    for path in weight_files(source):
        try:
            tensors += load_file(path).items()
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{path} is {DAMAGED}: {error}") from error
    try:
        return model_from_tensors(tensors, config, dtype, device)
    except UsageError as error:
        raise CheckpointError(f"drafter {source}: {error}") from error


def model_from_tensors(
    tensors: Iterable[tuple[str, torch.Tensor]], config: DrafterConfig, dtype: torch.dtype, device: torch.device | str
) -> DraftModel:
    """`tensors` have the names that a checkpoint gives them."""
    stored = canonical(tensors, config, dtype, device)
    found = revealed(stored, config)
    config = dataclasses.replace(config, **found, origins={**config.origins, **dict.fromkeys(found, "the tensors")})
    with torch.device("meta"):
        model = build_model(config).to(dtype)
    _check_tensors(stored, model.checkpoint_tensors())
    views = model.to_empty(device=device).checkpoint_tensors()
    for name, view in views.items():
        view.copy_(stored[name])
    fold_conventions(views, config, model.rotary_scale)
    if (ids := model.target_ids(None)) is not None and not 0 <= ids.min() <= ids.max() < config.vocab_size:
        raise CheckpointError("d2t leads outside the vocabulary: it must hold each token's offset, not its id")
    for name in ("shifted", "target_layer_ids", "causal", "partial_rotary_factor"):
        if config.origins.get(name, "").startswith("inferred"):
            log.info("%s = %s, %s", name, getattr(config, name), config.origins[name])
    return model.eval()


def _some(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _check_tensors(stored: Mapping[str, torch.Tensor], wanted: Mapping[str, torch.Tensor]) -> None:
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
        raise CheckpointError("; ".join(faults))
