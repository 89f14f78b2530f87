"""The protocol of attention backends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from dflash_engine.cache.pool import LayerKind
from dflash_engine.config import Mask
from dflash_engine.registry import Registry


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """What one layer computes."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    mask: Mask
    softcap: float | None = None
    sinks: bool = False

    @property
    def kind(self) -> LayerKind:
        return LayerKind(self.kv_heads, self.head_dim, self.mask.reach)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Everything that a backend will be asked to do, so that it can refuse or allocate at the start."""

    specs: tuple[AttentionSpec, ...]
    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype
    page_size: int
    max_requests: int
    max_length: int
    block_size: int
    out_dtype: torch.dtype | None = None
    """A narrower type that results may have, since the next layer rounds to it anyway."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where the keys of a batch of blocks are. Every tensor is on the device, and no backend may read one."""

    tables: Tensor
    """int32 [any, width]: page ids."""
    owners: Tensor
    """[batch]: each request's row of `tables`."""
    lengths: Tensor
    """[batch]: context rows, which lie in the pages. The block follows them, at positions from here up."""
    block_rows: Tensor
    """[batch, block]: the pool rows of the block's own K/V."""
    last_keys: Tensor | None = None
    """[batch]: slots of the block past this one are hidden from the others."""
    tree: tuple[Tensor, Tensor] | None = None
    """For a causal block that is a tree, both int64 [batch, block]: each slot's depth, and its path's slots as bits."""
    page_size: int
    bound: int
    """No length exceeds this."""


type Attend = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""(q [batch, block, heads, size], a layer's pool [rows, 2, K/V heads, size], sinks [heads] or None) to q's shape."""


class AttentionBackend(Protocol):
    @property
    def pays_for_bound(self) -> bool:
        """Whether its work grows with `Layout.bound` and not the true lengths, which makes a CUDA graph a loss."""

    def describe(self, spec: AttentionSpec) -> str:
        """How it computes this layer, for the log."""

    def plan(self, spec: AttentionSpec, layout: Layout) -> Attend:
        """Does the work that all layers of this spec share in one pass."""


type BackendFactory = Callable[[Workload], AttentionBackend]
"""Raises `BackendError` with the reason if it cannot run the workload."""

BACKENDS = Registry[BackendFactory]("attention backend")


def register_attention_backend[F: BackendFactory](name: str) -> Callable[[F], F]:
    """A decorator that makes a backend available as `attention_backend=name`."""

    def register(factory: F) -> F:
        BACKENDS.add(name, factory)
        return factory

    return register


def visible(mask: Mask, keys: Tensor, queries: Tensor, anchors: Tensor) -> Tensor:
    """The plain definition of a mask, over positions that broadcast."""
    seen = keys <= queries if mask.causal else torch.ones_like(keys - queries, dtype=torch.bool)
    if mask.reach is None:
        return seen
    return seen & (keys >= anchors - mask.reach if mask.anchored else (keys - queries).abs() <= mask.reach)
