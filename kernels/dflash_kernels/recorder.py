from collections.abc import Callable
from contextvars import ContextVar

RECORDER = ContextVar[list[Callable[[], object]] | None]("recorder", default=None)
"""While this holds a list, every call of a CPU kernel appends a function that repeats it."""
