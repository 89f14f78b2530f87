"""Names to factories, for what other packages can add."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points

from dflash_engine.errors import UsageError

PLUGIN_GROUP = "dflash_engine.plugins"


@cache
def _import_plugins() -> None:
    for entry in entry_points(group=PLUGIN_GROUP):
        entry.load()


class Registry[T]:
    """Names are matched in any letter case. Reading imports the installed plugins first."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._entries: dict[str, T] = {}

    def add(self, name: str, entry: T) -> None:
        if any(known.lower() == name.lower() for known in self._entries):
            raise UsageError(f"the {self._kind} {name!r} is already registered")
        self._entries[name] = entry

    def find(self, name: str) -> tuple[str, T]:
        """The name as registered, and its entry."""
        for known, entry in self.items():
            if known.lower() == str(name).lower():
                return known, entry
        raise UsageError(f"unknown {self._kind} {name!r}: choose from {', '.join(self._entries)}")

    def items(self, where: Callable[[T], bool] = lambda _: True) -> list[tuple[str, T]]:
        _import_plugins()
        return [(name, entry) for name, entry in self._entries.items() if where(entry)]
