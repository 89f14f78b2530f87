"""Finding a checkpoint's files, on disk or on the hub."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

from dflash_engine.errors import CheckpointError, first_line

type Source = str | PathLike[str]
"""A folder, or a hub id that may end in `@revision`."""
DAMAGED = "cut short, or a Git LFS pointer, or not safetensors"


def split_source(source: Source) -> tuple[Path | str, str | None]:
    """A folder and None, or a hub id and its revision."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path, None
    if path.is_file():
        raise CheckpointError(f"{source} is a file: give the folder that holds config.json")
    if not isinstance(source, str) or source.startswith(("/", ".", "~")):
        raise CheckpointError(f"the folder {source} does not exist")
    name, _, revision = source.partition("@")
    return name, revision or None


def bound_hub_timeout() -> None:
    """Mirrors set this to years, to mean no limit, and the hub's client overflows on more than 24 days."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 2**21)


def find_file(source: Source, name: str) -> Path | None:
    """One file of a checkpoint, downloaded if need be. None if the checkpoint has no such file."""
    place, revision = split_source(source)
    if isinstance(place, Path):
        return place / name if (place / name).is_file() else None
    from huggingface_hub import errors, hf_hub_download

    bound_hub_timeout()
    try:
        return Path(hf_hub_download(place, name, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        causes = {
            errors.GatedRepoError: "the model is gated: accept its terms on the hub, and run hf auth login",
            errors.RepositoryNotFoundError: "there is no such model on the hub, or it is private",
            errors.LocalEntryNotFoundError: f"the hub cannot be reached, and its {name} is not in the cache",
        }
        cause = next((text for kind, text in causes.items() if isinstance(error, kind)), None)
        cause = cause or f"the hub did not supply it: {first_line(error)}"
        raise CheckpointError(f"{source} is not a folder, and {cause}") from error


def require_file(source: Source, name: str) -> Path:
    if path := find_file(source, name):
        return path
    raise CheckpointError(f"{source} has no {name}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path} as JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return value


def weight_files(source: Source) -> list[Path]:
    """The safetensors files of a checkpoint. Pickled weights are never opened."""
    index_name = "model.safetensors.index.json"
    try:
        return [require_file(source, "model.safetensors")]
    except CheckpointError:
        # Offline, the hub cannot say that a file is absent, so any failure may mean shards.
        if (index := find_file(source, index_name)) is None:
            raise
    return [require_file(source, name) for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
