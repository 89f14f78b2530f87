"""The operations as CPU kernels. Shapes that a kernel does not take keep their plain definition."""

import contextlib
import mmap
from typing import Any

import torch
from torch import Tensor, nn

from dflash_engine.ops.plain import Ops
from dflash_engine.ops.quantize import quantize
from dflash_engine.ops.types import Convolution, Heads, Projection
from dflash_engine.settings import Precision
from dflash_kernels.cpu import matmul
from dflash_kernels.cpu.jit import threads_for
from dflash_kernels.cpu.language import LANES
from dflash_kernels.cpu.rows import add_norm_kernel, store_block_kernel


class _Arena:
    """Memory for weights, in huge pages: with small ones, a pass spends a tenth of its time on address translation."""

    _CHUNK = 2**28

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def copy(self, source: Tensor) -> Tensor:
        if len(self._free) < source.nbytes:
            memory = mmap.mmap(-1, max(self._CHUNK, source.nbytes), access=mmap.ACCESS_COPY)
            with contextlib.suppress(OSError):  # A kernel without huge pages.
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self._free = self._free[: source.nbytes], self._free[-(-source.nbytes // 64) * 64 :]
        return taken.view(source.dtype).view(source.shape).copy_(source)


class PanelLinear(nn.Module):
    """A gated one returns silu(gate) * up."""

    def __init__(self, linear: nn.Linear, precision: Precision | None, gated: bool, isa: str, arena: _Arena) -> None:
        super().__init__()
        weight, (outputs, inputs) = linear.weight.detach(), linear.weight.shape
        self._kernel = matmul.matmul_kernel(isa, weight.dtype, precision, gated)
        scales, shifts = torch.ones(outputs), None
        if precision is None:
            packed = matmul.panels(weight.contiguous(), gated, 4 // weight.itemsize)
        else:
            values, scales, shifts = quantize(weight, precision)
            packed = matmul.panels(values.view(torch.uint8), gated, 2)
            packed = packed[..., 0] | (packed[..., 1] << 4) if precision == "int4" else packed
        bias = torch.zeros(outputs) if linear.bias is None else linear.bias.detach().float()
        columns = (
            scales[:, None],
            bias[:, None],
            torch.zeros(outputs, 1, dtype=torch.uint8) if shifts is None else shifts,
        )
        # Copies to a flat tensor in panel order. The kernel holds their addresses.
        self._tensors = [arena.copy(x) for x in (packed, *(matmul.panels(x, gated) for x in columns))]
        self._arguments = *(x.data_ptr() for x in self._tensors), inputs, outputs // matmul.PANEL
        self._dtype, self._inputs, self._outputs = weight.dtype, inputs, outputs // 2 if gated else outputs

    def forward(self, x: Tensor) -> Tensor:
        *rows, inputs = x.shape
        if inputs != self._inputs or x.dtype != self._dtype or not x.is_cpu:
            raise ValueError(f"this layer takes {self._inputs} columns of {self._dtype}, not {inputs} of {x.dtype}")
        x, out = x.contiguous(), x.new_empty((*rows, self._outputs))
        self._kernel(torch.get_num_threads(), x.data_ptr(), out.data_ptr(), x.numel() // inputs, *self._arguments)
        return out

    # Nothing hooks these layers, and a module's own call costs as much as a small product.
    __call__ = forward


class NativeOps(Ops):
    """For activations and weights of one dtype, bfloat16 or float32."""

    def __init__(self, isa: str, dtype: torch.dtype) -> None:
        self.isa, self._dtype, self._arena = isa, dtype, _Arena()
        self._add_norm = add_norm_kernel(isa, dtype)

    def pack(self, linear: nn.Linear, precision: Precision | None = None, *, gated: bool = False) -> nn.Module:
        if linear.weight.dtype != self._dtype or not matmul.fits(linear.weight):
            return super().pack(linear, precision, gated=gated)
        return PanelLinear(linear, precision, gated, self.isa, self._arena)

    def gated(self, x: Tensor, gate_up: Projection) -> Tensor:
        return gate_up(x) if type(gate_up) is PanelLinear else super().gated(x, gate_up)

    def add_norm(
        self,
        update: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        conv: Convolution | None = None,
        operand: bool = False,
    ) -> tuple[Tensor, Tensor]:
        rows, width = update.shape
        if conv is not None or width % LANES or update.dtype != self._dtype:
            return super().add_norm(update, residual, weight, eps, conv)
        update = update.contiguous()
        normed, summed = torch.empty_like(update), torch.empty_like(update)
        self._add_norm(
            threads_for(rows * width),
            *(update.data_ptr(), 0 if residual is None else residual.data_ptr(), weight.data_ptr()),
            *(normed.data_ptr(), summed.data_ptr(), rows, width, eps),
        )
        return normed, summed

    def store_block(self, qkv: Tensor, heads: Heads, rotary: Any, pool: Tensor, rows: Tensor) -> Tensor:
        queries, kv_heads, size, q_norm, k_norm, eps = heads
        if size % (2 * LANES) or pool.dtype != self._dtype:
            return super().store_block(qkv, heads, rotary, pool, rows)
        (count, width), (cos, sin) = qkv.shape, rotary
        norms = (0, 0) if q_norm is None or k_norm is None else (q_norm.data_ptr(), k_norm.data_ptr())
        store_block_kernel(self.isa, self._dtype, size)(
            threads_for(count * width),
            *(qkv.data_ptr(), cos.data_ptr(), sin.data_ptr(), *norms, pool.data_ptr(), rows.data_ptr()),
            *(count, queries, kv_heads, eps),
        )
        return qkv.as_strided((count, queries, size), (width, size, 1))
