"""A raw config's keys, wherever its format nests them, and the record of which key gave each value."""

from collections.abc import Mapping
from typing import Any

from dflash_engine.errors import CheckpointError


def given(mapping: object, name: str) -> dict[str, Any]:
    """A JSON object without its nulls."""
    if not isinstance(mapping, Mapping | None):
        raise CheckpointError(f"{name} must be a JSON object, not {mapping!r}")
    return {str(key): value for key, value in (mapping or {}).items() if value is not None}


class Keys(dict[str, Any]):
    """All levels as one mapping, in which an inner key hides an outer one."""

    def __init__(self, raw: Mapping[str, Any]) -> None:
        top = given(raw, "the config")
        self.paths: dict[str, str] = {}
        self._add(top, "")
        self._add({key.removeprefix("dspark_"): top[key] for key in top if key.startswith("dspark_")}, "dspark_")
        for level in ("transformer_layer_config", "dflash_config", "dspark_config"):
            self._add(given(top.get(level), level), f"{level}.")

    def _add(self, level: dict[str, Any], prefix: str) -> None:
        self.update(level)
        self.paths |= {key: prefix + key for key in level}


class Reading:
    """Fields of `DrafterConfig`, each with its origin: a key's path, or a reason that starts with "inferred"."""

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.fields: dict[str, Any] = {}
        self.origins: dict[str, str] = {}

    def set(self, field: str, value: Any, *keys: str) -> None:
        self.fields[field] = value
        self.origins[field] = ", ".join(self.keys.paths.get(key, key) for key in keys)

    def take(self, field: str, *spellings: str) -> None:
        """From whichever of its names the config uses. Names that disagree are an error."""
        found = {name: self.keys[name] for name in spellings or (field,) if name in self.keys}
        if found:
            self.set(field, agreed(found), *found)

    def infer(self, field: str, value: Any, reason: str) -> None:
        """Unless the field has a value already."""
        if field not in self.fields and value is not None:
            self.fields[field], self.origins[field] = value, f"inferred: {reason}"


def agreed(found: Mapping[str, Any]) -> Any:
    first, *others = found.values()
    if any(value != first for value in others):
        raise CheckpointError(f"these keys name one setting but disagree: {dict(found)}")
    return first
