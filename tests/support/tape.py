"""Stand-ins for a CUDA graph and for its ban on host reads."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

aten = torch.ops.aten
_FREE = {aten.empty, aten.new_empty, aten.empty_like, aten._unsafe_view}


@contextmanager
def launches_go_to(handler):
    """`handler(kernel, grid, *arguments, **options)` replaces every Triton launch."""
    with patch.object(KernelInterface, "__getitem__", lambda kernel, grid: partial(handler, kernel, grid)):
        yield


def _run(kernel, grid, *arguments, **options):
    with _disable_current_modes():
        kernel.run(*arguments, grid=grid, warmup=False, **options)


class Tape(TorchDispatchMode):
    """Records each operation and launch with its tensors, and refuses what a CUDA graph would."""

    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        options = options or {}
        # Inference mode shows composite operations whole.
        with self:
            if (result := op.decompose(*arguments, **options)) is not NotImplemented:
                return result
        indices = arguments[1] if op.overloadpacket in (aten.index, aten.index_put_, aten.index_put) else None
        assert not any(index is not None and index.dtype == torch.bool for index in indices or ()), f"{op} by a mask"
        assert indices or not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags), op
        assert op.overloadpacket not in (aten.lift_fresh, aten.lift_fresh_copy), "a tensor made from host data"
        result = op(*arguments, **options)
        if not (op.is_view or op.overloadpacket in _FREE):
            self.entries.append((op, arguments, options, result))
        return result

    def record(self, run, launch=_run):
        def handler(kernel, grid, *arguments, **options):
            self.entries.append((partial(launch, kernel, grid), arguments, options, None))
            launch(kernel, grid, *arguments, **options)

        with launches_go_to(handler), self:
            return run()

    def replay(self):
        for op, arguments, options, result in self.entries:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*arguments, **options)), strict=True):
                if old is not new:
                    old.copy_(new)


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
