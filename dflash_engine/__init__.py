"""A runtime for block-diffusion drafters in speculative decoding.

Names load on first use, so importing the package loads neither torch, transformers nor a GPU library.
"""

from importlib import import_module
from typing import Any

_MODULES = {
    "attention.base": ("AttentionBackend", "AttentionSpec", "Layout", "Workload", "register_attention_backend"),
    "checkpoints.known": ("known_drafter",),
    "checkpoints.load": ("load_model", "read_config"),
    "config": ("DrafterConfig", "Mask"),
    "diffusion.llm": ("DiffusionLLM",),
    "diffusion.request": ("DiffusionState",),
    "engine.llm": ("LLM",),
    "engine.results": ("Result", "Update"),
    "errors": ("BackendError", "CheckpointError", "UsageError"),
    "models.drafter": ("DraftModel",),
    "models.families": ("build_model", "register_draft_model"),
    "prompts": ("read_prompts",),
    "ranks": ("Ranks",),
    "runtime.contract": ("Capacity", "Proposal", "StepInput", "StepOutput", "Target"),
    "runtime.drafter": ("Drafter",),
    "runtime.load": ("DrafterWeights", "load_drafter", "pool_bytes"),
    "settings": ("SamplingParams", "Speculation"),
}
_HOME = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
