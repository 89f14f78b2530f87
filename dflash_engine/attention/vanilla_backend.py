"""VANILLA: FlashAttention-2, from flash-attn or else from PyTorch's own copy."""

import math
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from dflash_engine.attention import library
from dflash_engine.attention.base import AttentionSpec, Layout, Workload
from dflash_engine.cache.pool import pool_rows
from dflash_kernels.cuda.attention import Prior

_PAGE = 256
"""The library reads only pages of a multiple of this."""


def _torch_flash() -> tuple[Any, bool]:
    """PyTorch's operator, and whether this version of it takes pages."""
    op = torch.ops.aten._flash_attention_forward.default
    return op, any(argument.name == "block_table" for argument in op._schema.arguments)


class VanillaBackend(library.LibraryBackend):
    def __init__(self, workload: Workload) -> None:
        library.require(library.capability(workload.device) >= 80, "compute capability 8 or more")
        super().__init__(workload, range(8, 257, 8))
        self._with_kvcache: Any = None
        with suppress(ImportError):  # flash-attn-4 alone leaves an empty package of this name.
            self._with_kvcache = getattr(import_module("flash_attn"), "flash_attn_with_kvcache", None)
        self._op, torch_pages = _torch_flash()
        readable = workload.page_size % _PAGE == 0 and workload.kv_dtype == workload.dtype
        self._paged = readable and bool(self._with_kvcache or torch_pages)
        self.pays_for_bound = not self._paged and any(spec.mask.reach is None for spec in workload.specs)
        source = "flash_attn_with_kvcache" if self._with_kvcache else "PyTorch's FlashAttention"
        self.call = source if self._paged else f"{source} on gathered rows"

    def plan_context(self, spec: AttentionSpec, layout: Layout) -> library.AttendContext:
        (batch, block), window = layout.block_rows.shape, library.window_left(spec, layout)
        tables, lengths = library.paged_requests(layout)
        span, rows = max(min(layout.bound, spec.mask.reach or layout.bound), block), None
        if self._paged:
            span = tables.shape[1] * layout.page_size
        else:
            positions = (lengths - span).clamp(min=0)[:, None] + torch.arange(span, device=lengths.device)
            rows = pool_rows(layout.tables, layout.owners[:, None], positions, layout.page_size).view(-1)
            lengths = lengths.clamp(max=span)
        paging = {"block_table": tables} if self._paged else {}
        starts = torch.arange(batch + 1, device=lengths.device, dtype=torch.int32)
        ranges = starts * block, starts * span, block, span

        def attend(q: Tensor, pool: Tensor) -> Prior:
            k, v = (
                library.pages(pool, layout.page_size)
                if rows is None
                else library.pages(pool.index_select(0, rows).to(q.dtype), span)
            )
            if self._with_kvcache:
                options = {"softmax_scale": spec.scale, "window_size": (window, 0), "return_softmax_lse": True}
                out, lse = self._with_kvcache(q, k, v, cache_seqlens=lengths, causal=True, **options, **paging)
                return Prior(out.contiguous(), lse.transpose(1, 2), 1 / math.log(2))
            k, v = (k, v) if self._paged else (k.flatten(0, 1), v.flatten(0, 1))
            options = {"scale": spec.scale, "window_size_left": window, "window_size_right": 0, "seqused_k": lengths}
            out, lse, *_ = self._op(q.flatten(0, 1), k, v, *ranges, 0.0, True, False, **options, **paging)
            return Prior(out.contiguous(), lse.T.unflatten(0, (batch, block)), 1 / math.log(2))

        return attend
