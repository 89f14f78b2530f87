"""TRTLLM: flashinfer's trtllm-gen kernels, for Blackwell."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_engine.attention import library
from dflash_engine.attention.base import AttentionSpec, Layout, Workload
from dflash_kernels.cuda.attention import Prior
from dflash_kernels.cuda.common import chip
from dflash_kernels.cuda.rows import cast


class TrtllmBackend(library.LibraryBackend):
    """The decode call, which splits the keys."""

    call = "trtllm-gen decode"

    def __init__(self, workload: Workload) -> None:
        library.require(library.capability(workload.device) in (100, 103, 107), "a Blackwell data-centre GPU")
        page = workload.page_size
        library.require(page >= 16 and page.bit_count() == 1, f"pages of a power of two from 16 up, not of {page}")
        super().__init__(workload, (64, 128, 256))
        self._flashinfer = library.load_library("flashinfer", "flashinfer-python")
        heads, size = (max(getattr(spec, name) for spec in workload.specs) for name in ("heads", "head_dim"))
        batch, multiprocessors = workload.max_requests, chip(workload.device).multiprocessors
        statistics = 8 * heads * batch * -(-workload.block_size // 256) * 256 + 2**20
        counters = self._flashinfer.utils.get_trtllm_gen_multi_ctas_kv_counter_bytes(batch, heads, multiprocessors)
        self._workspace, self._counters = (
            torch.zeros(nbytes, dtype=torch.uint8, device=workload.device)
            for nbytes in (statistics + multiprocessors * 128 * (8 + 2 * size), counters)
        )

    def _bind(self, batch: int, block: int, lengths: Tensor, longest: int) -> partial[object]:
        decode = self._flashinfer.decode.trtllm_batch_decode_with_kv_cache
        return partial(decode, max_seq_len=longest, q_len_per_req=block, backend="trtllm-gen")

    def plan_context(self, spec: AttentionSpec, layout: Layout) -> library.AttendContext:
        (batch, block), (tables, lengths) = layout.block_rows.shape, library.paged_requests(layout)
        call = self._bind(batch, block, lengths, tables.shape[1] * layout.page_size)

        def attend(q: Tensor, pool: Tensor) -> Prior:
            out, lse = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
            call(
                query=(q if pool.dtype == q.dtype else cast(q.flatten(0, 2), pool.dtype)).view(-1, *q.shape[2:]),
                kv_cache=library.pages(pool, layout.page_size),
                kv_layout="NHD",
                workspace_buffer=self._workspace,
                multi_ctas_kv_counter_buffer=self._counters,
                block_tables=tables,
                seq_lens=lengths,
                bmm1_scale=spec.scale,
                bmm2_scale=1.0,
                window_left=library.window_left(spec, layout),
                out=out.flatten(0, 1),
                lse=lse.flatten(0, 1),
                return_lse=True,
            )
            return Prior(out, lse, 1.0)  # Its log-sum-exp is in base 2 already.

        return attend


class TrtllmContextBackend(TrtllmBackend):
    """The context call, which does not."""

    call = "trtllm-gen context"

    def _bind(self, batch: int, block: int, lengths: Tensor, longest: int) -> partial[object]:
        return partial(
            self._flashinfer.prefill.trtllm_batch_context_with_kv_cache,
            max_q_len=block,
            max_kv_len=longest,
            batch_size=batch,
            cum_seq_lens_q=torch.arange(0, (batch + 1) * block, block, device=lengths.device, dtype=torch.int32),
            cum_seq_lens_kv=F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)),
            causal=True,
        )
