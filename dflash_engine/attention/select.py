"""Chooses a backend, and proves it against the plain definition before it is trusted."""

import logging
from importlib import import_module

from dflash_engine.attention.base import BACKENDS, AttentionBackend, BackendFactory, Workload
from dflash_engine.attention.selfcheck import check_backend
from dflash_engine.attention.torch_backend import TorchBackend
from dflash_engine.errors import BackendError, first_line

log = logging.getLogger(__name__)


def _lazy(module: str, name: str) -> BackendFactory:
    """GPU libraries take many seconds to import, so a backend's module loads only when it is tried."""
    return lambda workload: getattr(import_module(f"dflash_engine.attention.{module}"), name)(workload)


BACKENDS.add("TORCH", TorchBackend)
BACKENDS.add("TRITON", _lazy("triton_backend", "TritonBackend"))

_FASTEST_FIRST = ("TRITON",)


def backend_name(name: str) -> str:
    """`name` as it is registered, or "AUTO"."""
    return "AUTO" if str(name).upper() == "AUTO" else BACKENDS.find(name)[0]


def _start(name: str, workload: Workload) -> AttentionBackend:
    factory = BACKENDS.find(name)[1]
    try:
        backend = factory(workload)
        if name != "TORCH" and workload.device.type == "cuda":
            check_backend(factory, workload)
    except Exception as error:  # Libraries fail in their own ways: at import, in a compiler, at a download.
        raise BackendError(f"the attention backend {name} cannot run: {first_line(error)}") from error
    return backend


def choose_backend(name: str, workload: Workload, role: str) -> tuple[str, AttentionBackend]:
    """A backend asked for by name runs or raises. AUTO takes the fastest that runs, and logs why."""
    name = backend_name(name)
    if name == "AUTO":
        name, backend = _fastest(workload, role)
    else:
        backend = _start(name, workload)
    for spec in dict.fromkeys(workload.specs):
        layers = [index for index, other in enumerate(workload.specs) if other == spec]
        log.info("%s layers %s are %s, by %s: %s", role, layers, spec.mask, name, backend.describe(spec))
    return name, backend


def _fastest(workload: Workload, role: str) -> tuple[str, AttentionBackend]:
    if workload.device.type != "cuda":
        log.info("AUTO chose TORCH for the %s: the others need CUDA", role)
        return "TORCH", TorchBackend(workload)
    for name in _FASTEST_FIRST:
        try:
            backend = _start(name, workload)
        except BackendError as error:
            log.warning("AUTO falls back for the %s: %s", role, error)
        else:
            log.info("AUTO chose %s for the %s: the fastest that runs here, and it passed its check", name, role)
            return name, backend
    log.warning("AUTO chose TORCH for the %s: no faster backend can run it", role)
    return "TORCH", TorchBackend(workload)
