"""The drafter's options as a host's user writes them: one flat mapping."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from dflash_engine.checks import check_choice
from dflash_engine.errors import UsageError
from dflash_engine.settings import Speculation

_FIELDS = tuple(field.name for field in fields(Speculation))
_OTHERS = ("attention_backend", "overrides", "shard")


def drafter_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The keywords of `DrafterWeights`. `speculation` names a preset, and its fields may be set beside it."""
    given, known = dict(given or {}), ("speculation", *_FIELDS, *_OTHERS)
    if unknown := [name for name in given if name not in known]:
        raise UsageError(f"{unknown[0]!r} is no option of the drafter, which takes {', '.join(known)}")
    check_choice("shard", given.get("shard"), (None, True, False))
    preset = Speculation.resolve(given.get("speculation", "auto"))
    speculation = replace(preset, **{name: given[name] for name in _FIELDS if name in given})
    return {"speculation": speculation} | {name: given[name] for name in _OTHERS if name in given}
