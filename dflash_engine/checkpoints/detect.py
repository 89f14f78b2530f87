"""Which format and family a raw config is. `architectures` alone does not tell."""

from collections.abc import Mapping
from typing import Any

from dflash_engine.config import DFLASH2_KEYS
from dflash_engine.errors import CheckpointError
from dflash_engine.models.families import FAMILIES


def _other_family(keys: Mapping[str, Any], names: str) -> str | None:
    """A family or format that would load as DFlash and then draft badly."""
    projector = keys.get("projector_type")
    if "speculators_model_type" in keys:
        return f"the speculators format ({keys['speculators_model_type']})"
    if keys.get("model_type") == "muse_glimmer_assistant":
        return "transformers' assistant format"
    if "LiLiCorr" in names or projector == "lilicorr" or keys.get("lilicorr_enabled"):
        return "LiLiCorr"
    if "DSpark" in names or projector == "dspark" or keys.get("markov_rank") or "dspark_config" in keys:
        return "DSpark"
    if "Laguna" in names:
        return "Laguna"
    if keys.get("attention_mode") == "mla" or keys.get("kv_lora_rank"):
        return "a drafter with latent attention"
    return f"projector_type {projector!r}" if projector else None


def detect_family(keys: Mapping[str, Any]) -> str:
    """`keys` is the top level of the config, overlaid with `dflash_config`."""
    architectures = keys.get("architectures") or []
    if registered := FAMILIES.items(lambda family: any(name in architectures for name in family.architectures)):
        return registered[0][0]
    names = str(architectures)
    if other := _other_family(keys, names):
        raise CheckpointError(f"{other} is not supported: this version reads DFlash and DFlash2 in Z Lab's format")
    if "DFlash" not in names and "dflash_config" not in keys:
        raise CheckpointError(f"not a drafter: its architectures are {names} and it has no dflash_config")
    return "dflash2" if "DFlash2" in names or any(keys.get(key) for key in DFLASH2_KEYS) else "dflash"
