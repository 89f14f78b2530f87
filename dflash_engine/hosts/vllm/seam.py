"""vLLM's speculator interface, which it calls experimental. One that has changed is refused here, by name."""

import inspect
from collections.abc import Generator
from contextlib import contextmanager

from dflash_engine.errors import UsageError
from dflash_engine.hosts.vllm import seam_error


@contextmanager
def using_seam() -> Generator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise UsageError(seam_error(error)) from error


def check_overrides(ours: type, base: type) -> None:
    """Each public method of `ours` must replace one that vLLM has, and take the same leading arguments."""
    for name, method in vars(ours).items():
        if name.startswith("_") or not callable(method):
            continue
        if not hasattr(base, name):
            raise UsageError(seam_error(f"{base.__name__} has no {name}"))
        parameters = inspect.signature(method).parameters.values()
        mine = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
        if list(inspect.signature(getattr(base, name)).parameters)[: len(mine)] != mine:
            raise UsageError(seam_error(f"{base.__name__}.{name} takes other arguments"))
    if missing := sorted(getattr(ours, "__abstractmethods__", ())):
        raise UsageError(seam_error(f"{base.__name__} now needs {', '.join(missing)}"))
