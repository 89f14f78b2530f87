"""Stand-ins for a CUDA graph and for its ban on host reads."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.jit import KernelInterface

from dflash_engine.runtime.recording import Recording

aten = torch.ops.aten


@contextmanager
def launches_go_to(handler):
    """`handler(kernel, grid, *arguments, **options)` replaces every Triton launch."""
    with patch.object(KernelInterface, "__getitem__", lambda kernel, grid: partial(handler, kernel, grid)):
        yield


def _run(kernel, grid, *arguments, **options):
    with _disable_current_modes():
        kernel.run(*arguments, grid=grid, warmup=False, **options)


class Tape(Recording):
    """A recording that takes Triton's launches too, and refuses what a CUDA graph would."""

    def run(self, op, arguments, options):
        indices = arguments[1] if op.overloadpacket in (aten.index, aten.index_put_, aten.index_put) else None
        assert not any(index is not None and index.dtype == torch.bool for index in indices or ()), f"{op} by a mask"
        assert indices or not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags), op
        assert op.overloadpacket not in (aten.lift_fresh, aten.lift_fresh_copy), "a tensor made from host data"
        return super().run(op, arguments, options)

    def record(self, run, launch=_run):
        def handler(*arguments, **options):
            self.calls.append(partial(launch, *arguments, **options))
            self.calls[-1]()

        with launches_go_to(handler):
            return super().record(run)


class Tapes:
    """`dflash_engine.runtime.graphs.Graphs`, without a GPU."""

    def __init__(self):
        self._tapes = {}
        self.replays = 0

    def capture(self, key, run):
        tape = Tape()
        self._tapes[key] = tape, tape.record(run)

    def replay(self, key):
        tape, result = self._tapes[key]
        tape.replay()
        self.replays += 1
        return result
