"""CUDA graphs by batch bucket."""

from collections.abc import Callable, Hashable
from typing import Protocol

import torch


def batch_buckets(largest: int) -> list[int]:
    """Batch sizes to capture, rising. Padding wastes at most a third of a large batch."""
    sizes = {size for power in range(largest.bit_length()) for size in (2**power, 3 * 2**power) if size != 3}
    return sorted({size for size in sizes if size < largest} | {largest})


class Replayer[T](Protocol):
    """Repeats passes whose inputs lie at fixed addresses."""

    def capture(self, key: Hashable, run: Callable[[], T]) -> None: ...

    def replay(self, key: Hashable) -> T: ...


class Graphs[T]:
    """Graphs that share one memory pool, so a replay may overwrite the result of any other."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, T]] = {}

    def capture(self, key: Hashable, run: Callable[[], T]) -> None:
        """Calls `run` twice, so its inputs must be padding. Capture the largest first: the rest reuse its memory."""
        with torch.cuda.device(self._device):
            run()  # Compiles kernels and creates library handles, which a capture forbids.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                result = run()
        self._graphs[key] = graph, result

    def replay(self, key: Hashable) -> T:
        graph, result = self._graphs[key]
        graph.replay()
        return result
