"""The CPU's counterpart of a CUDA graph: a pass recorded once, and replayed without the Python between its calls."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dflash_kernels.recorder import RECORDER

_ALLOCATIONS = {torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like}


def _repeat(op: Any, arguments: Any, options: Any, results: list[Tensor]) -> None:
    for old, new in zip(results, tree_leaves(op(*arguments, **options)), strict=True):
        if old is not new:
            old.copy_(new)


class Recording(TorchDispatchMode):
    """Records PyTorch's operations with their tensors, and our CPU kernels with their addresses."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self._blocks: list[Tensor] = []
        self._free = defaultdict[int, list[Tensor]](list)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, arguments, options = func, args, kwargs or {}
        # Inference mode shows composite operations whole, and some of them copy though they count as views.
        with self:
            if (result := op.decompose(*arguments, **options)) is not NotImplemented:
                return result
        result = self.run(op, arguments, options)
        if op.overloadpacket in _ALLOCATIONS:
            return self._reuse(result) if result.is_cpu and result.numel() and result.is_contiguous() else result
        if not op.is_view and op.overloadpacket is not torch.ops.aten._unsafe_view:
            self.calls.append(partial(_repeat, op, arguments, options, tree_leaves(result)))
        return result

    def run(self, op: Any, arguments: Any, options: Any) -> Any:
        return op(*arguments, **options)

    def _reuse(self, like: Tensor) -> Tensor:
        """Memory that lasts as long as the recording. Layers take the same few blocks in turn, which stay in cache."""
        free = self._free[like.nbytes]
        if not free:
            self._blocks.append(like)
            free.append(like.view(-1).view(torch.uint8))
        lease = (block := free.pop()).numpy()
        weakref.finalize(lease, free.append, block)
        return torch.frombuffer(lease, dtype=like.dtype).view(like.shape)

    def record[T](self, run: Callable[[], T]) -> T:
        token = RECORDER.set(self.calls)
        try:
            with self:
                return run()
        finally:
            RECORDER.reset(token)

    def replay(self) -> None:
        for call in self.calls:
            call()


class Recordings[T]:
    """`Graphs` for the CPU. The first replay of a key makes its recording, and only the latest few are kept."""

    _KEPT = 16

    def __init__(self) -> None:
        self._runs: dict[Hashable, Callable[[], T]] = {}
        self._recorded: dict[Hashable, tuple[Recording, T]] = {}

    def capture(self, key: Hashable, run: Callable[[], T]) -> None:
        self._runs[key] = run

    def replay(self, key: Hashable) -> T:
        # A recording holds the number of threads.
        name = key, torch.get_num_threads()
        if (entry := self._recorded.pop(name, None)) is None:
            entry = (recording := Recording()), recording.record(self._runs[key])
        else:
            entry[0].replay()
        self._recorded[name] = entry
        if len(self._recorded) > self._KEPT:
            del self._recorded[next(iter(self._recorded))]
        return entry[1]
