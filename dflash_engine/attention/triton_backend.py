"""TRITON: our own kernel. It reads pages in place and expresses every mask."""

from functools import partial

from torch import Tensor

from dflash_engine.attention.base import Attend, AttentionSpec, Layout, Workload
from dflash_engine.errors import BackendError
from dflash_engine.ops.select import has_triton
from dflash_kernels.cuda import attention
from dflash_kernels.cuda.common import INTERPRETED

_MAX_HEAD_DIM = 512


class TritonBackend:
    pays_for_bound: bool = False

    def __init__(self, workload: Workload) -> None:
        if not (has_triton(workload.device) or INTERPRETED.value):
            raise BackendError("it needs a CUDA device of compute capability 8 or more, or TRITON_INTERPRET=1")
        if (size := max(spec.head_dim for spec in workload.specs)) > _MAX_HEAD_DIM:
            raise BackendError(f"it takes heads of up to {_MAX_HEAD_DIM} channels, not {size}")
        self._out_dtype = workload.out_dtype or workload.dtype
        self._arrivals = attention.arrival_counters(workload.device)

    def describe(self, spec: AttentionSpec) -> str:
        return "one paged, split-KV kernel"

    def plan(self, spec: AttentionSpec, layout: Layout) -> Attend:
        return partial(self.attend, spec, layout)

    def attend(
        self,
        spec: AttentionSpec,
        layout: Layout,
        q: Tensor,
        pool: Tensor | tuple[Tensor, Tensor],
        sinks: Tensor | None,
        prior: attention.Prior | None = None,
    ) -> Tensor:
        """`pool` may also be keys and values that lie apart."""
        k, v = pool.unbind(1) if isinstance(pool, Tensor) else pool
        requests = layout.tables, layout.owners, layout.lengths, layout.block_rows, layout.last_keys
        requests += layout.tree or (None, None)
        rule = attention.Rule(spec.mask.causal, spec.mask.reach, spec.mask.anchored, spec.scale, spec.softcap)
        return attention.attention(
            q, k, v, requests, layout.page_size, rule, sinks, self._arrivals, self._out_dtype, prior
        )
