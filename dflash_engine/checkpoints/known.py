"""The drafter that `drafter="auto"` means for a target."""

from pathlib import Path

from dflash_engine.checkpoints.files import Source
from dflash_engine.errors import UsageError

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUNDLED_DRAFTER = Path(__file__).parents[1] / "drafters" / "smollm2-135m-instruct"

_NAMED_AFTER_TARGET = {
    "Qwen": (
        *("Qwen3.5-4B", "Qwen3.5-9B", "Qwen3.5-27B", "Qwen3.5-35B-A3B", "Qwen3.5-122B-A10B"),
        *("Qwen3.6-27B", "Qwen3.6-35B-A3B", "Qwen3-Coder-Next"),
    ),
    "openai": ("gpt-oss-20b", "gpt-oss-120b"),
    "google": ("gemma-4-26B-A4B-it", "gemma-4-31B-it"),
    "moonshotai": ("Kimi-K2.5",),
}
# From the list in the README of Z Lab's dflash.
_KNOWN: dict[str, Source] = {
    DEFAULT_TARGET: BUNDLED_DRAFTER,
    "Qwen/Qwen3-4B": "z-lab/Qwen3-4B-DFlash-b16",
    "Qwen/Qwen3-8B": "z-lab/Qwen3-8B-DFlash-b16",
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": "z-lab/Qwen3-Coder-30B-A3B-DFlash",
    "Qwen/Qwen3.8-27B": "z-lab/Qwen3.8-27B-DFlash2",
    "meta-llama/Llama-3.1-8B-Instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    "meta-models/Muse-Glimmer-30B": "z-lab/Muse-Glimmer-30B-DFlash2",
    **{f"{owner}/{name}": f"z-lab/{name}-DFlash" for owner, names in _NAMED_AFTER_TARGET.items() for name in names},
}


def known_drafter(target: Source) -> Source:
    """Matches a hub id, or a folder that is named after one or lies in the hub's cache."""
    name = str(target).partition("@")[0].lower()
    for hub_id, drafter in _KNOWN.items():
        wanted = hub_id.lower()
        local = Path(name).name == Path(wanted).name or f"models--{wanted.replace('/', '--')}" in Path(name).parts
        if name == wanted or (local and Path(target).is_dir()):
            return drafter
    raise UsageError(f"no drafter is known for {target}: name one, train one for it, or decode with no drafter")
