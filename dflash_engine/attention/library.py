"""What the backends on attention libraries share.

A block's own K/V never enter a page, which the host may share among requests. So the library attends causally over the
context alone, where slot i of a block of S sees the keys up to n - S + i. One Triton kernel then attends to the rest,
which is the last few keys of the context and the block itself, and merges the two by log-sum-exp.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from dflash_engine.attention.base import Attend, AttentionSpec, Layout, Workload
from dflash_engine.attention.triton_backend import TritonBackend
from dflash_engine.errors import BackendError, first_line
from dflash_kernels.cuda.attention import Prior

type AttendContext = Callable[[Tensor, Tensor], Prior]
"""(q [batch, block, heads, size], a layer's pool) to the library's result."""


def require(condition: bool, needs: str) -> None:
    if not condition:
        raise BackendError(f"it needs {needs}")


def load_library(module: str, package: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise BackendError(f"{first_line(error)}; install it with pip install {package}") from error


def capability(device: torch.device) -> int:
    require(device.type == "cuda", "a CUDA device")
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def pages(pool: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """Views of the keys and the values, each [pages, page size, heads, size]."""
    k, v = pool.unflatten(0, (-1, page_size)).unbind(2)
    return k, v


def paged_requests(layout: Layout) -> tuple[Tensor, Tensor]:
    """Each request's page table and length, in int32.

    No library defines a context shorter than its queries. That one is lengthened, and the merge ignores its result.
    """
    least = min(layout.block_rows.shape[1], layout.tables.shape[1] * layout.page_size)
    return layout.tables[layout.owners], layout.lengths.clamp(min=least).int()


def window_left(spec: AttentionSpec, layout: Layout) -> int:
    """The library places the queries one block earlier than they are. -1 is no window."""
    return -1 if spec.mask.reach is None else spec.mask.reach - layout.block_rows.shape[1]


class LibraryBackend(TritonBackend, ABC):
    call: str
    """The library's function, for the log."""

    def __init__(self, workload: Workload, head_dims: Collection[int]) -> None:
        super().__init__(workload)
        require(workload.dtype in (torch.bfloat16, torch.float16), f"bfloat16 or float16, not {workload.dtype}")
        for spec in workload.specs:
            require(spec.head_dim in head_dims, f"another head size than {spec.head_dim}")
            require(spec.softcap is None, "attention without a soft cap")
            require(not spec.mask.anchored, "a window that moves with each query, not one fixed at the anchor")
            reach = spec.mask.reach
            require(reach is None or reach >= workload.block_size, "a window that is longer than the block")

    def describe(self, spec: AttentionSpec) -> str:
        return f"{self.call} over the context, merged by log-sum-exp with the block"

    @abstractmethod
    def plan_context(self, spec: AttentionSpec, layout: Layout) -> AttendContext: ...

    def plan(self, spec: AttentionSpec, layout: Layout) -> Attend:
        context = self.plan_context(spec, layout)
        return lambda q, pool, sinks: self.attend(spec, layout, q, pool, sinks, context(q.contiguous(), pool))
