"""The drafter that `drafter="auto"` means for a target."""

from pathlib import Path

from dflash_engine.checkpoints.files import Source
from dflash_engine.errors import UsageError

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUNDLED_DRAFTER = Path(__file__).parents[1] / "drafters" / "smollm2-135m-instruct"

_KNOWN: dict[str, Source] = {
    DEFAULT_TARGET: BUNDLED_DRAFTER,
    "Qwen/Qwen3-4B": "z-lab/Qwen3-4B-DFlash-b16",
    "Qwen/Qwen3-8B": "z-lab/Qwen3-8B-DFlash-b16",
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
