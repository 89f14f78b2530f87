"""Attention over a pool for every layer of one pass."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dflash_engine.attention.base import AttentionBackend, AttentionSpec, Layout
from dflash_engine.cache.pool import KVPool, PageGroup


class PagedPass:
    """The rows of a pass are one or more batches of equal blocks, in order; `layouts` has one entry for each."""

    def __init__(
        self,
        backend: AttentionBackend,
        specs: Sequence[AttentionSpec],
        pool: KVPool,
        layouts: Mapping[PageGroup, Sequence[Layout]],
    ) -> None:
        rows = {group: _join([part.block_rows.view(-1) for part in parts]) for group, parts in layouts.items()}
        groups = dict(zip(specs, pool.group_of, strict=True))
        plans = {spec: [backend.plan(spec, part) for part in layouts[group]] for spec, group in groups.items()}
        self._shapes = [part.block_rows.shape for part in layouts[pool.groups[0]]]
        self._plans = [plans[spec] for spec in specs]
        self.destinations = [(kv, rows[group]) for kv, group in zip(pool.layers, pool.group_of, strict=True)]
        """For each layer, its pool and the rows that take this pass's K/V. Store them before `attend`."""

    def attend(self, layer: int, q: Tensor, sinks: Tensor | None = None) -> Tensor:
        """[rows, heads, size] to [rows, heads * size]."""
        kv, (_, heads, size) = self.destinations[layer][0], q.shape
        parts = (q,) if len(self._shapes) == 1 else q.split([shape.numel() for shape in self._shapes])
        return _join(
            [
                plan(part.view(*shape, heads, size), kv, sinks).reshape(-1, heads * size)
                for plan, part, shape in zip(self._plans[layer], parts, self._shapes, strict=True)
            ]
        )


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
