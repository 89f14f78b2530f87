"""Which format and family a raw config is. `architectures` alone does not tell."""

from dflash_engine.checkpoints.keys import Keys
from dflash_engine.errors import CheckpointError
from dflash_engine.models.families import FAMILIES

_TYPES = ("dflash", "dflash2", "dspark", "lilicorr")


def detect_format(keys: Keys) -> tuple[str, str]:
    """The format, and the key that shows it. Z Lab, SpecForge, Model-Optimizer and Laguna share the nested one."""
    if "speculators_model_type" in keys:
        return "speculators", "speculators_model_type"
    if keys.get("model_type") == "muse_glimmer_assistant":
        return "transformers", "model_type"
    if nest := next((key for key in ("dflash_config", "dspark_config") if key in keys), None):
        return "nested", nest
    return ("deepspec", "num_anchors") if "num_anchors" in keys else ("nested", "architectures")


def _unsupported(keys: Keys, names: str) -> str | None:
    """A family that would load as one of ours and then draft badly."""
    for key in ("projector_type", "speculators_model_type"):
        if keys.get(key, "dflash") not in _TYPES:
            return f"the family {keys[key]!r} ({key})"
    if keys.get("attention_mode") == "mla" or keys.get("kv_lora_rank") or "K3DSpark" in names:
        return "a drafter with latent attention (MLA)"
    if keys.get("num_experts") or keys.get("n_routed_experts") or keys.get("num_local_experts"):
        return "a drafter with experts (MoE)"
    return "Gemma4DSparkModel, whose backbone is Gemma 4's," if "Gemma4DSpark" in names else None


def detect_family(keys: Keys) -> tuple[str, str]:
    """The family, and the key that shows it."""
    architectures = keys.get("architectures") or []
    if registered := FAMILIES.items(lambda family: any(name in architectures for name in family.architectures)):
        return registered[0][0], "architectures"
    names = str(architectures)
    if other := _unsupported(keys, names):
        raise CheckpointError(f"{other} is not supported: we read DFlash, DFlash2, DSpark, Laguna and LiLiCorr")
    signs = {
        "lilicorr": ("LiLiCorr", "lilicorr_enabled"),
        "dspark": ("DSpark", "markov_rank", "enable_confidence_head", "use_confidence_head", "dspark_config"),
        "dflash2": ("DFlash2", "selector_rank", "selector_top_k", "conv_kernel_size"),
        "laguna": ("Laguna",),
        "dflash": ("DFlash", "dflash_config", "target_layer_ids"),
    }
    for family, (name, *flags) in signs.items():
        shown = [key for key in ("projector_type", "speculators_model_type") if keys.get(key) == family]
        shown += ["architectures"] * (name in names) + [key for key in flags if keys.get(key)]
        if shown:
            return family, shown[0]
    raise CheckpointError(f"not a drafter: its architectures are {names} and it has no dflash_config")
