"""A target's attention on the CPU: causal, with the block already in its pages."""

import torch
from torch import Tensor

from dflash_engine.attention.base import Attend, AttentionSpec, Layout, Workload
from dflash_engine.attention.torch_backend import TorchBackend
from dflash_kernels.cpu.attention import attention_kernel, shares
from dflash_kernels.cpu.language import LANES


def _fits(spec: AttentionSpec) -> bool:
    return spec.head_dim % LANES == 0 and spec.softcap is None and not spec.sinks


class NativeCausalBackend(TorchBackend):
    """The page size must be a power of two."""

    def __init__(self, workload: Workload, isa: str) -> None:
        super().__init__(workload)
        self.pays_for_bound = not all(map(_fits, workload.specs))
        self._kernels = {
            spec: attention_kernel(isa, workload.dtype, spec.head_dim) for spec in workload.specs if _fits(spec)
        }

    def plan(self, spec: AttentionSpec, layout: Layout) -> Attend:
        if (kernel := self._kernels.get(spec)) is None:
            return super().plan(spec, layout)
        batch, block = layout.block_rows.shape
        parts = shares(batch, spec.kv_heads, block * spec.heads // spec.kv_heads, torch.get_num_threads())
        arguments = (
            *(layout.tables.data_ptr(), layout.tables.stride(0), layout.owners.data_ptr(), layout.lengths.data_ptr()),
            *([x.data_ptr() for x in layout.tree] if layout.tree else (0, 0)),
            *(batch, block, spec.kv_heads, spec.heads // spec.kv_heads, layout.page_size.bit_length() - 1),
            *(2**40 if spec.mask.reach is None else spec.mask.reach, spec.scale),
        )

        # The default keeps the layout's tensors alive as long as their addresses are in use.
        def attend(q: Tensor, pool: Tensor, _sinks: Tensor | None, _layout: Layout = layout) -> Tensor:
            out, (request_stride, row_stride, _, _) = q.new_empty(q.shape), q.stride()
            # PyTorch gives a dimension of size one any stride it likes.
            kernel(
                parts,
                q.data_ptr(),
                row_stride if block > 1 else request_stride,
                pool.data_ptr(),
                out.data_ptr(),
                *arguments,
            )
            return out

        return attend
