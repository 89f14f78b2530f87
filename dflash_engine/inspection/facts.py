"""What a config alone tells: its values and their origins, its memory, and the backends that can run it."""

from dataclasses import fields, replace
from typing import Any

import torch

from dflash_engine.attention.base import BACKENDS
from dflash_engine.attention.select import start_backend
from dflash_engine.config import DrafterConfig
from dflash_engine.errors import BackendError
from dflash_engine.models.families import build_model
from dflash_engine.runtime.contract import Capacity
from dflash_engine.runtime.load import drafter_dtype, pool_bytes, workload_for
from dflash_engine.runtime.recipes import choose_recipe
from dflash_engine.settings import Speculation


def describe(config: DrafterConfig) -> dict[str, Any]:
    names = [field.name for field in fields(config) if field.name in config.origins and field.name != "options"]
    headline = ("family", "format", "block_size", "draft_tokens", "target_layer_ids")
    return {name: getattr(config, name) for name in headline} | {
        "values": {name: {"value": getattr(config, name), "from": config.origins[name]} for name in names},
        "masks": [str(mask) for mask in config.masks],
    }


def memory(
    config: DrafterConfig, capacity: Capacity, dtype: torch.dtype, device: torch.device, speculation: Speculation
) -> dict[str, int]:
    with torch.device("meta"):
        model = build_model(replace(config, own_head=config.own_head or config.has_draft_vocabulary))
    parameters = sum(weight.numel() for weight in model.parameters())
    return {
        "parameters": parameters,
        "weight_bytes": parameters * drafter_dtype(dtype).itemsize,
        "requests": capacity.max_requests,
        "context": capacity.max_length,
        "pool_bytes": pool_bytes(config, capacity, dtype, device, speculation),
    }


def backends(
    config: DrafterConfig, capacity: Capacity, dtype: torch.dtype, device: torch.device, speculation: Speculation
) -> dict[str, str | None]:
    """For each, None if it runs here and passes its check, or else the reason."""
    reasons, dtype = dict[str, str | None](), drafter_dtype(dtype)
    for name, _ in BACKENDS.items(lambda _: True):
        kv_dtype = choose_recipe(speculation, dtype, device, name).kv or dtype
        try:
            start_backend(name, workload_for(config, capacity, dtype, kv_dtype, device))
            reasons[name] = None
        except BackendError as error:
            reasons[name] = str(error).partition("cannot run: ")[2]
    return reasons
