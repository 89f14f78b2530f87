"""Start-up trials of a backend: against the plain definition at window and page edges, and against the clock."""

from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

import torch
from torch import Tensor

from dflash_engine.attention.base import AttentionSpec, BackendFactory, Layout, Workload
from dflash_engine.attention.torch_backend import TorchBackend
from dflash_engine.errors import BackendError

_TOLERANCE = 0.04
_FP8_TOLERANCE = 0.12
"""With an 8-bit pool, a backend may round q to its type."""
_LONGEST = 16384
"""Wider windows are checked short of their edge, which bounds the check's memory."""
_TIMED_LENGTHS = [4096] * 8


class _Trial:
    """One layer on random data."""

    def __init__(self, factory: BackendFactory, workload: Workload, spec: AttentionSpec, lengths: list[int]) -> None:
        page, block, device = workload.page_size, workload.block_size, workload.device
        batch, width = len(lengths), max(lengths) // page + 1
        workload = replace(workload, specs=(spec,), out_dtype=None, max_requests=batch, max_length=width * page)
        generator = torch.Generator(device).manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=workload.dtype)

        # Requests only read the pages, so they can all use the same ones, each in its own order.
        pool = random((width + -(-batch * block // page)) * page, 2, spec.kv_heads, spec.head_dim)
        q = 2 * random(batch, block, spec.heads, spec.head_dim) / (spec.scale * spec.head_dim**0.5)
        self._spec, self._inputs = spec, (q, pool.to(workload.kv_dtype), random(spec.heads) if spec.sinks else None)
        self.layout = Layout(
            tables=random(batch, width).argsort(1).int(),
            owners=torch.arange(batch, device=device),
            lengths=torch.tensor(lengths, device=device),
            block_rows=torch.arange(batch * block, device=device).view(batch, block) + width * page,
            page_size=page,
            bound=width * page,
        )
        self._backend, self._plain = factory(workload), TorchBackend(replace(workload, dtype=torch.float32))

    def run(self) -> Tensor:
        return self._backend.plan(self._spec, self.layout)(*self._inputs)

    def capture(self) -> tuple[Callable[[], None], Tensor]:
        """A replay, and where it writes."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.layout.lengths.device), torch.cuda.graph(graph):
            return graph.replay, self.run()

    def compare(self, out: Tensor, when: str) -> None:
        q, pool, sinks = self._inputs
        expected = self._plain.plan(self._spec, self.layout)(q.float(), pool, sinks)
        error = ((out - expected).norm(dim=-1).mean(-1) / expected.norm(dim=-1).mean(-1)).max().item()
        if not error < (_FP8_TOLERANCE if pool.itemsize == 1 else _TOLERANCE):
            raise BackendError(f"it disagrees with the plain definition {when} ({self._spec.mask}: error {error:.2g})")


def check_backend(factory: BackendFactory, workload: Workload) -> None:
    page = workload.page_size
    for spec in dict.fromkeys(workload.specs):
        edge = min(spec.mask.reach or 300, _LONGEST)
        lengths = [0, 1, page - 1, page, page + 1, edge, edge + 1, edge + workload.block_size + page]
        trial = _Trial(factory, workload, spec, lengths)
        trial.compare(trial.run(), "when called directly")
        if workload.device.type == "cuda":
            replay, out = trial.capture()
            trial.layout.lengths.copy_(trial.layout.lengths.flip(0))
            replay()
            trial.compare(out, "in a replayed CUDA graph")


def time_backend(factory: BackendFactory, workload: Workload) -> float:
    """Seconds for all layers, under a CUDA graph."""
    seconds = 0.0
    for spec in dict.fromkeys(workload.specs):
        trial = _Trial(factory, workload, spec, _TIMED_LENGTHS[: workload.max_requests])
        trial.run()
        replay, _ = trial.capture()
        replay()
        torch.cuda.synchronize(workload.device)
        started = perf_counter()
        for _ in range(100):
            replay()
        torch.cuda.synchronize(workload.device)
        seconds += (perf_counter() - started) / 100 * workload.specs.count(spec)
    return seconds
