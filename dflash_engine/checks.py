"""Checks on values that come from users and from config files."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from dflash_engine.errors import UsageError


def check_int(name: str, value: object, low: int, high: int = 2**31 - 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise UsageError(f"{name} must be an integer from {low} to {high}, not {value!r}")


def check_number(name: str, value: object, low: float, high: float = math.inf, *, above: bool = False) -> None:
    """With `above`, `low` itself is refused."""
    number = math.nan if isinstance(value, bool) or not isinstance(value, Real) else float(value)
    if not (math.isfinite(number) and low <= number <= high) or (above and number == low):
        bounds = f"{'above' if above else 'of at least'} {low}" + (f" and at most {high}" if high < math.inf else "")
        raise UsageError(f"{name} must be a number {bounds}, not {value!r}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
