"""A start-up comparison of a backend with the plain definition, at window and page edges and under a graph."""

from dataclasses import replace

import torch

from dflash_engine.attention.base import AttentionSpec, BackendFactory, Layout, Workload
from dflash_engine.attention.torch_backend import TorchBackend
from dflash_engine.errors import BackendError

_TOLERANCE = 0.04
_FP8_TOLERANCE = 0.12
"""With an 8-bit pool, a backend may round q to its type."""
_LONGEST = 16384
"""Wider windows are checked short of their edge, which bounds the check's memory."""


def check_backend(factory: BackendFactory, workload: Workload) -> None:
    for spec in dict.fromkeys(workload.specs):
        _check_layer(factory, workload, spec)


def _check_layer(factory: BackendFactory, workload: Workload, spec: AttentionSpec) -> None:
    page, block, device = workload.page_size, workload.block_size, workload.device
    edge = min(spec.mask.reach or 300, _LONGEST)
    lengths = [0, 1, page - 1, page, page + 1, edge, edge + 1, edge + block + page]
    batch, width = len(lengths), max(lengths) // page + 1
    workload = replace(workload, specs=(spec,), out_dtype=None, max_requests=batch, max_length=width * page)
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=workload.dtype)

    # Requests only read the pages, so they can all use the same ones, each in its own order.
    pool = random((width + -(-batch * block // page)) * page, 2, spec.kv_heads, spec.head_dim).to(workload.kv_dtype)
    q = 2 * random(batch, block, spec.heads, spec.head_dim) / (spec.scale * spec.head_dim**0.5)
    sinks = random(spec.heads) if spec.sinks else None
    layout = Layout(
        tables=random(batch, width).argsort(1).int(),
        owners=torch.arange(batch, device=device),
        lengths=torch.tensor(lengths, device=device),
        block_rows=torch.arange(batch * block, device=device).view(batch, block) + width * page,
        page_size=page,
        bound=width * page,
    )
    backend, plain = factory(workload), TorchBackend(replace(workload, dtype=torch.float32))

    def compare(out: torch.Tensor, when: str) -> None:
        expected = plain.plan(spec, layout)(q.float(), pool, sinks)
        error = ((out - expected).norm(dim=-1).mean(-1) / expected.norm(dim=-1).mean(-1)).max().item()
        if not error < (_FP8_TOLERANCE if pool.itemsize == 1 else _TOLERANCE):
            raise BackendError(f"it disagrees with the plain definition {when} ({spec.mask}: error {error:.2g})")

    compare(backend.plan(spec, layout)(q, pool, sinks), "when called directly")
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device), torch.cuda.graph(graph):
            out = backend.plan(spec, layout)(q, pool, sinks)
        layout.lengths.copy_(layout.lengths.flip(0))
        graph.replay()
        compare(out, "in a replayed CUDA graph")
