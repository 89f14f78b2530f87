"""The K/V memory: one tensor for each kind of layer, and a page table into it."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_engine.errors import UsageError


@dataclass(frozen=True)
class LayerKind:
    """Layers of one kind keep the same rows, so they share page tables."""

    kv_heads: int
    head_dim: int
    reach: int | None
    """Rows further back than this are never read again."""


@dataclass(frozen=True, kw_only=True)
class PoolShape:
    """Everything that decides a pool's size, so that `nbytes` is known before anything is allocated."""

    layers: tuple[LayerKind, ...]
    dtype: torch.dtype
    page_size: int
    slots: int
    max_length: int
    tokens: int
    """Rows for all requests together."""
    step_rows: int | None = None
    """The most rows that a step adds, over all requests. It caps what sliding layers need."""
    block_rows: int = 0
    """Extra rows, outside every page, for K/V that lives for one step."""

    @property
    def table_width(self) -> int:
        return math.ceil(self.max_length / self.page_size)

    def pages(self, kind: LayerKind) -> int:
        pages = math.ceil(self.tokens / self.page_size)
        if kind.reach is None or self.step_rows is None:
            return pages
        # A window and a step's rows may each start and end inside a page.
        return min(pages, self.slots * (kind.reach // self.page_size + 3) + self.step_rows // self.page_size)

    def tensor_shape(self, kind: LayerKind) -> tuple[int, ...]:
        """[layers, rows, K and V, K/V heads, head size]. The rows are the pages, a scratch page, then block rows."""
        pages = self.pages(kind) + 1 + math.ceil(self.block_rows / self.page_size)
        return self.layers.count(kind), pages * self.page_size, 2, kind.kv_heads, kind.head_dim

    @property
    def nbytes(self) -> int:
        tables = (self.slots + 1) * self.table_width * 4
        return sum(math.prod(self.tensor_shape(kind)) * self.dtype.itemsize + tables for kind in set(self.layers))


def _zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros, because attention libraries load whole tiles and a zero weight times NaN is NaN."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # An anonymous mapping reads as zeros and takes memory only where it is written.
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=dtype).view(*shape)


class PageGroup:
    """The storage of the layers of one kind."""

    def __init__(self, shape: PoolShape, kind: LayerKind, device: torch.device) -> None:
        self.kind = kind
        self.page_size = shape.page_size
        self.layer_ids = [index for index, other in enumerate(shape.layers) if other == kind]
        self.layer_index = torch.tensor(self.layer_ids, device=device)
        self.kv = _zeros(shape.tensor_shape(kind), shape.dtype, device)
        self.scratch_page = shape.pages(kind)
        """Where rows without a page go. It follows the real pages, so a host's page ids index the pool as they are."""
        self.tables = torch.full(
            (shape.slots + 1, shape.table_width), self.scratch_page, dtype=torch.int32, device=device
        )
        """[slots + 1, width]: the page of each position. The last row is the scratch slot's."""
        self.block_rows = torch.arange(shape.block_rows, device=device) + (self.scratch_page + 1) * shape.page_size


class KVPool:
    def __init__(self, shape: PoolShape, device: torch.device) -> None:
        self.shape = shape
        try:
            groups = {kind: PageGroup(shape, kind, device) for kind in dict.fromkeys(shape.layers)}
        except (OSError, torch.OutOfMemoryError) as error:
            size = f"{shape.nbytes / 2**30:.1f} GiB for {shape.tokens} tokens"
            raise UsageError(f"the K/V pool, {size}, does not fit the memory of {device}: ask for fewer") from error
        self.groups = list(groups.values())
        self.group_of = [groups[kind] for kind in shape.layers]
        self.layers = [group.kv[group.layer_ids.index(index)] for index, group in enumerate(self.group_of)]
        """For each layer, its [rows, 2, K/V heads, head size]."""


def pool_rows(tables: Tensor, owners: Tensor, positions: Tensor, page_size: int) -> Tensor:
    """The pool row of each position in the sequence of table row `owners`; the two broadcast."""
    pages = tables[owners, (positions // page_size).clamp(0, tables.shape[1] - 1)]
    return pages.long() * page_size + positions % page_size
