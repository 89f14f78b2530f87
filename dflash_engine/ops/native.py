"""The operations as CPU kernels. Shapes that a kernel does not take keep their plain definition."""

import contextlib
import mmap
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dflash_engine.cache.pool import PageGroup
from dflash_engine.ops.plain import Ops
from dflash_engine.ops.quantize import quantize
from dflash_engine.ops.trees import SIGNS, Forecasts, Nodes, Text, TreeOps, offered
from dflash_engine.ops.types import (
    BlockShape,
    Candidates,
    Convolution,
    DraftSampling,
    Heads,
    Projection,
    Requests,
    StepRows,
)
from dflash_engine.sampling.noise import gumbel
from dflash_engine.settings import Precision
from dflash_kernels.cpu import matmul
from dflash_kernels.cpu.jit import threads_for
from dflash_kernels.cpu.language import LANES
from dflash_kernels.cpu.rows import add_norm_kernel, rotary_kernel, store_block_kernel
from dflash_kernels.cpu.step import step_kernels, top_kernel
from dflash_kernels.cpu.trees import MOST_CANDIDATES, tree_kernels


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


class NativeTreeOps(TreeOps):
    def __init__(self, isa: str) -> None:
        self._look_up, self._forecast, self._learn, self._grow = tree_kernels(isa, len(SIGNS))

    def look_up(self, text: Text, depths: int, bound: int) -> tuple[Tensor, Tensor]:
        if not _fits(history := text.history):
            return super().look_up(text, depths, bound)
        slots, lengths = _long(text.slots), _long(text.lengths)
        found = slots.new_empty((len(slots), depths)), torch.empty_like(slots)
        self._look_up(
            1, *_addresses([history, slots, lengths, *found]), *history.shape, history.stride(0), len(slots), depths
        )
        return found

    def forecast(
        self,
        ids: Tensor,
        pairs: Tensor,
        found: tuple[Tensor, Tensor],
        sampling: DraftSampling | None,
        slots: Tensor,
        state: Forecasts,
    ) -> tuple[Tensor, Tensor]:
        (batch, drafts, count), (depths, rows) = ids.shape, state.slopes.shape[1:3]
        if count > MOST_CANDIDATES:
            return super().forecast(ids, pairs, found, sampling, slots, state)
        tokens, noise = offered(ids, found[0]), (None, None)
        if sampling is not None:
            noise = (
                sampling.temperature.float().contiguous(),
                gumbel(sampling.seeds[:, None], sampling.positions, tokens),
            )
        pairs, chances = pairs.float().contiguous(), state.weights.new_empty((batch, depths, rows, count + 1))
        tensors = [_long(ids), pairs, *map(_long, found), *noise, _long(slots), *state, tokens, chances]
        self._forecast(1, *_addresses(tensors), batch, drafts, pairs.shape[2], count, depths, rows)
        return tokens, chances

    def learn(self, text: Text, starts: Tensor, state: Forecasts, rate: float) -> Tensor:
        if not _fits(history := text.history):
            return super().learn(text, starts, state, rate)
        _, depths, rows, columns, _ = state.slopes.shape
        ranks = state.tokens.new_empty((len(starts), depths))
        slots = text.slots.clamp(0, len(state.made) - 1)
        tensors = [history, *map(_long, (slots, text.lengths, starts)), *state, ranks]
        self._learn(
            1, *_addresses(tensors), *history.shape, history.stride(0), len(starts), depths, rows, columns - 2, rate
        )
        return ranks

    def grow(self, tokens: Tensor, chances: Tensor, nodes: int, chain: bool) -> Nodes:
        frontier = chances.new_empty((nodes + 1) * chances.shape[3])
        out, totals = tokens.new_empty((2, len(tokens), nodes)), chances.new_empty((len(tokens), nodes))
        self._grow(1, *_addresses([tokens, chances, frontier, out, totals]), *chances.shape, nodes, chain)
        return Nodes(out[0], out[1], totals.exp())


class NativeOps(Ops):
    """For activations and weights of one dtype, bfloat16 or float32."""

    def __init__(self, isa: str, dtype: torch.dtype) -> None:
        self.isa, self._dtype, self._arena = isa, dtype, _Arena()
        self.trees = NativeTreeOps(isa)
        self._add_norm, self._rotary = add_norm_kernel(isa, dtype), rotary_kernel(isa, dtype)
        self._top, (self._begin, self._place) = top_kernel(isa, dtype), step_kernels(isa)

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
        count, width, (cos, sin) = qkv.shape[0], qkv.stride(0), rotary
        norms = (0, 0) if q_norm is None or k_norm is None else (q_norm.data_ptr(), k_norm.data_ptr())
        store_block_kernel(self.isa, self._dtype, size)(
            threads_for(count * width),
            *(qkv.data_ptr(), cos.data_ptr(), sin.data_ptr(), *norms, pool.data_ptr(), rows.data_ptr()),
            *(count, width, queries, kv_heads, eps),
        )
        return qkv.as_strided((count, queries, size), (width, size, 1))

    def rotary(self, positions: Tensor, frequencies: Tensor, scale: float, dtype: torch.dtype) -> Any:
        rows, half = positions.shape[0], frequencies.shape[0]
        tensors = (
            _long(positions),
            frequencies,
            *(positions.new_empty((rows, 1, 2 * half), dtype=self._dtype) for _ in "cs"),
        )
        self._rotary(threads_for(32 * rows * half), *_addresses(tensors), rows, half, scale)
        return tensors[2:]

    def store_context(
        self,
        kv: Tensor,
        k_norms: Tensor | None,
        eps: float,
        frequencies: Tensor,
        scale: float,
        step: StepRows,
        targets: list[tuple[PageGroup, Tensor]],
        owners: Tensor,
    ) -> None:
        requests, rows = [_long(x) for x in (step.row_starts, step.kept, step.lengths, owners)], kv.shape[0]
        layers, rotary = kv.chunk(sum(len(group.layer_ids) for group, _ in targets), 1), None
        for group, tables in targets:
            tables, places = tables.int().contiguous(), step.kept.new_empty((2, rows))
            sizes = tables.stride(0), tables.shape[1], owners.shape[0], rows, group.page_size, group.scratch_page
            self._place(1, *_addresses([*requests, tables, places]), *sizes)
            positions, pool_rows = places.unbind()
            rotary = rotary or self.rotary(positions, frequencies, scale, kv.dtype)
            for layer, pool in zip(group.layer_ids, group.kv.unbind(), strict=True):
                norm = None if k_norms is None else k_norms[layer]
                heads = Heads(0, group.kind.kv_heads, group.kind.head_dim, norm, norm, eps)
                self.store_block(layers[layer], heads, rotary, pool, pool_rows)

    def begin_step(
        self, requests: Requests, stored: Tensor, shape: BlockShape, embed: Tensor | Callable[[Tensor], Tensor]
    ) -> StepRows:
        slots, row_starts, *others = requests
        given, batch = [None if x is None else _long(x) for x in (slots, *others)], slots.shape[0]
        out = stored.new_empty(batch * (3 + 2 * shape.size))
        self._begin(1, *_addresses([*given, stored, out]), batch, stored.shape[0] - 1, *shape)
        kept, lengths, drafts, blocks = out.split_with_sizes((batch, batch, batch, 2 * batch * shape.size))
        positions, ids = blocks.view(2, batch, -1).unbind()
        embeddings = F.embedding(ids, embed) if isinstance(embed, Tensor) else embed(ids)
        return StepRows(row_starts[:batch], kept, lengths, drafts, positions, embeddings)

    def top_candidates(self, logits: Tensor, count: int) -> Candidates:
        *shape, vocab = logits.shape
        rows = logits.reshape(-1, vocab)
        if logits.dtype != self._dtype or vocab < LANES or count > 64 or rows.stride(1) != 1:
            return super().top_candidates(logits, count)
        ids, scores = (logits.new_empty((*shape, count), dtype=dtype) for dtype in (torch.long, torch.float32))
        threads = min(threads_for(rows.numel()), rows.shape[0])
        self._top(threads, *_addresses([rows, ids, scores]), rows.shape[0], vocab, rows.stride(0), count)
        return Candidates(ids, scores)


def _fits(history: Tensor) -> bool:
    return history.dtype == torch.int32 and history.stride(1) == 1


def _long(x: Tensor) -> Tensor:
    return x if x.dtype == torch.long and x.is_contiguous() else x.long().contiguous()


def _addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in tensors]
