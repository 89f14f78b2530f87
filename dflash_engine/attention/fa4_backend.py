"""FA4: flash-attn-4's paged call."""

import math

from torch import Tensor

from dflash_engine.attention import library
from dflash_engine.attention.base import AttentionSpec, Layout, Workload
from dflash_engine.ops.quantize import FP8
from dflash_kernels.cuda.attention import Prior
from dflash_kernels.cuda.common import chip
from dflash_kernels.cuda.rows import cast

_MOST_SPLITS = 16


class Fa4Backend(library.LibraryBackend):
    call = "flash-attn-4"

    def __init__(self, workload: Workload) -> None:
        family = library.capability(workload.device) // 10
        library.require(family in (9, 10), "a Hopper or Blackwell data-centre GPU")
        library.require(
            family == 10 or workload.kv_dtype != FP8, "Blackwell for fp8 K/V; use quantize='int8' or 'auto'"
        )
        super().__init__(workload, range(8, 257, 8) if family == 9 else [*range(8, 129, 8), 256])
        self._attend = library.load_library("flash_attn.cute", "--pre flash-attn-4").flash_attn_varlen_func
        self._can_split, self._multiprocessors = family == 10, chip(workload.device).multiprocessors

    def plan_context(self, spec: AttentionSpec, layout: Layout) -> library.AttendContext:
        (tables, lengths), window = library.paged_requests(layout), library.window_left(spec, layout)
        splits = 1
        if self._can_split and spec.head_dim <= 128:
            # Never one: the unsplit kernel is another compilation.
            splits = min(max(self._multiprocessors // (len(lengths) * spec.kv_heads), 2), _MOST_SPLITS)

        def attend(q: Tensor, pool: Tensor) -> Prior:
            out, lse = self._attend(
                q if pool.dtype == q.dtype else cast(q.flatten(0, 2), pool.dtype).view(q.shape),
                *library.pages(pool, layout.page_size),
                seqused_k=lengths,
                page_table=tables,
                softmax_scale=spec.scale,
                causal=True,
                window_size=(None, None) if window < 0 else (window, 0),
                num_splits=splits,
                return_lse=True,
            )
            return Prior(out.contiguous(), lse.transpose(1, 2), 1 / math.log(2))

        return attend
