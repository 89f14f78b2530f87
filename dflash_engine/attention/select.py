"""Chooses a backend, and proves it against the plain definition before it is trusted."""

import logging
from importlib import import_module
from typing import NamedTuple

import torch

from dflash_engine.attention.base import BACKENDS, AttentionBackend, BackendFactory, Workload
from dflash_engine.attention.selfcheck import check_backend, time_backend
from dflash_engine.attention.torch_backend import TorchBackend
from dflash_engine.errors import BackendError, first_line

log = logging.getLogger(__name__)


class Choice(NamedTuple):
    name: str
    backend: AttentionBackend
    passed_over: tuple[str, ...] = ()
    """Backends that AUTO tried and that could not run."""


def _lazy(module: str, name: str) -> BackendFactory:
    """GPU libraries take many seconds to import, so a backend's module loads only when it is tried."""
    return lambda workload: getattr(import_module(f"dflash_engine.attention.{module}"), name)(workload)


BACKENDS.add("TORCH", TorchBackend)
BACKENDS.add("TRITON", _lazy("triton_backend", "TritonBackend"))

BACKENDS.add("VANILLA", _lazy("vanilla_backend", "VanillaBackend"))
BACKENDS.add("TRTLLM", _lazy("trtllm_backend", "TrtllmBackend"))
BACKENDS.add("TRTLLM_CONTEXT", _lazy("trtllm_backend", "TrtllmContextBackend"))
BACKENDS.add("FA4", _lazy("fa4_backend", "Fa4Backend"))


def _contenders(workload: Workload, role: str) -> tuple[str, ...]:
    """The backends that may be the fastest here.

    Before Blackwell, no library both reads small pages and splits a block's keys. A target's blocks vary in length.
    """
    if workload.device.type != "cuda":
        return ()
    blackwell = torch.cuda.get_device_capability(workload.device)[0] == 10
    return ("TRITON", "TRTLLM", "FA4") if blackwell and role == "drafter" else ("TRITON",)


def backend_name(name: str) -> str:
    """`name` as it is registered, or "AUTO"."""
    return "AUTO" if str(name).upper() == "AUTO" else BACKENDS.find(name)[0]


def _worth_checking(workload: Workload) -> bool:
    """In Triton's interpreter the check would take minutes."""
    return workload.device.type == "cuda"


def start_backend(name: str, workload: Workload) -> AttentionBackend:
    factory = BACKENDS.find(name)[1]
    try:
        backend = factory(workload)
        if name != "TORCH" and _worth_checking(workload):
            check_backend(factory, workload)
    except Exception as error:  # Libraries fail in their own ways: at import, in a compiler, at a download.
        raise BackendError(f"the attention backend {name} cannot run: {first_line(error)}") from error
    return backend


def choose_backend(name: str, workload: Workload, role: str) -> Choice:
    """A backend asked for by name runs or raises. AUTO takes the fastest that runs, and logs why."""
    name = backend_name(name)
    choice = _fastest(workload, role) if name == "AUTO" else Choice(name, start_backend(name, workload))
    for spec in dict.fromkeys(workload.specs):
        layers = [index for index, other in enumerate(workload.specs) if other == spec]
        log.info("%s layers %s are %s, by %s: %s", role, layers, spec.mask, choice.name, choice.backend.describe(spec))
    return choice


def _fastest(workload: Workload, role: str) -> Choice:
    contenders, running = _contenders(workload, role), {}
    for name in contenders:
        try:
            running[name] = start_backend(name, workload)
        except BackendError as error:
            log.warning("AUTO passes over a backend for the %s: %s", role, error)
    passed_over = tuple(name for name in contenders if name not in running)
    if not running:
        reason = "no faster backend can run it" if contenders else "the others need CUDA"
        log.log(logging.WARNING if contenders else logging.INFO, "AUTO chose TORCH for the %s: %s", role, reason)
        return Choice("TORCH", TorchBackend(workload), passed_over)
    name, reason = next(iter(running)), "no other that runs here can be faster"
    if len(running) > 1:
        seconds = {name: time_backend(BACKENDS.find(name)[1], workload) for name in running}
        name = min(seconds, key=seconds.__getitem__)
        reason = ", ".join(f"{each} took {1e6 * time:.0f} us" for each, time in seconds.items())
    log.info("AUTO chose %s for the %s: it passed its check, and %s", name, role, reason)
    return Choice(name, running[name], passed_over)
