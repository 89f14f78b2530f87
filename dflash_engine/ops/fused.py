"""The operations as Triton kernels.

Two forms pass between them and nowhere else: a product as partial sums [parts, rows, outputs], and a product's input
in 8 bits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dflash_engine.cache.pool import PageGroup
from dflash_engine.ops.plain import Ops
from dflash_engine.ops.quantize import operand_dtype, quantize
from dflash_engine.ops.trees import Forecasts, Nodes, Text, TreeOps
from dflash_engine.ops.types import (
    BlockShape,
    Candidates,
    Convolution,
    DraftSampling,
    Heads,
    Markov,
    Projection,
    Requests,
    Selection,
    StepRows,
)
from dflash_engine.settings import Precision
from dflash_kernels.cuda import blocks, candidates, matmul, rows, store, trees, walk

_FEW_ROWS = 32
"""Up to here our product is faster than cuBLAS on unquantised weights, and rounds its own input for free."""


class FusedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, precision: Precision | None, dtype: torch.dtype) -> None:
        super().__init__()
        weight, self._bias = linear.weight.detach(), None if linear.bias is None else linear.bias.detach()
        self.dense = weight if precision is None else None
        self.outputs, self._dtype = len(weight), dtype
        self._operand = operand_dtype(precision, dtype if precision is None else torch.bfloat16)
        self.weights = matmul.arrange(
            *((weight, None, None) if precision is None else quantize(weight, precision)), self._bias
        )

    def forward(
        self,
        x: Tensor,
        dtype: torch.dtype | None = None,
        *,
        gated: bool = False,
        split: bool = False,
        maxima: Tensor | None = None,
    ) -> Tensor:
        """See `matmul.matmul`."""
        dtype, many = dtype or self._dtype, len(x) > _FEW_ROWS
        if self.dense is not None and (many or self._dtype == torch.float32):
            out = F.linear(x, self.dense, self._bias)
            if maxima is not None:
                candidates.tile_maxima(out, maxima)
            return rows.cast(out, dtype, gated=True) if gated else out
        if many and x.dtype != self._operand:
            x = rows.cast(x, self._operand)
        return matmul.matmul(x, self.weights, self._operand, dtype, gated=gated, split=split, maxima=maxima)


class FusedTreeOps(TreeOps):
    def look_up(self, text: Text, depths: int, bound: int) -> tuple[Tensor, Tensor]:
        return trees.look_up(*text, depths)

    def forecast(self, *arguments: Any, **named: Any) -> tuple[Tensor, Tensor]:
        return trees.forecast(*arguments, **named)

    def learn(self, text: Text, starts: Tensor, state: Forecasts, rate: float) -> Tensor:
        return trees.learn(text, starts, state, rate)

    def grow(self, tokens: Tensor, chances: Tensor, nodes: int, chain: bool) -> Nodes:
        return Nodes(*trees.grow(tokens, chances, nodes, chain))


class FusedOps(Ops):
    """`precision` is that of the layers, whose inputs are written in the type that they multiply."""

    trees = FusedTreeOps()
    packs_in_place = True
    row_classes = matmul.ROW_CLASSES

    def __init__(self, dtype: torch.dtype, precision: Precision | None = None) -> None:
        self._dtype = dtype
        self.operand = self._narrow = operand_dtype(precision, dtype)

    def pack(self, linear: nn.Linear, precision: Precision | None = None, *, gated: bool = False) -> nn.Module:
        return FusedLinear(linear, precision, self._dtype)

    def project(self, x: Tensor, projection: Projection) -> Tensor:
        return projection(x, split=True) if isinstance(projection, FusedLinear) else projection(x)

    def settle(self, projected: Tensor, like: Tensor) -> Tensor:
        return (projected.sum(0) if projected.dim() == 3 else projected).to(like.dtype)

    def gated(self, x: Tensor, gate_up: Projection) -> Tensor:
        if isinstance(gate_up, FusedLinear):
            return gate_up(x, self._narrow, gated=True)
        return rows.cast(gate_up(x), self._dtype, gated=True)

    def gate_heads(self, x: Tensor, gates: Tensor) -> Tensor:
        return rows.gate_heads(x, gates, self._narrow)

    def add_norm(
        self,
        update: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        conv: Convolution | None = None,
        operand: bool = False,
    ) -> tuple[Tensor, Tensor]:
        return rows.add_norm(update, residual, weight, eps, conv, self._narrow if operand else self._dtype)

    def open_convolution(self, x: Tensor, base: Tensor, weight: Tensor, block_size: int) -> tuple[Tensor, Convolution]:
        out, kernels = rows.open_convolution(x, base, weight, block_size, self._narrow)
        return out, Convolution(base[1], kernels[:, 1], block_size)

    def rotary(self, positions: Tensor, frequencies: Tensor, scale: float, dtype: torch.dtype) -> Any:
        return positions, frequencies, scale

    def store_block(self, qkv: Tensor, heads: Heads, rotary: Any, pool: Tensor, rows: Tensor) -> Tensor:
        return store.store_block(qkv, heads, rotary, pool, rows, self._dtype)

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
        requests = step.row_starts, step.kept, step.lengths, owners
        for group, tables in targets:
            pool = group.layer_index, group.kv, group.page_size
            store.store_context(kv, k_norms, eps, (frequencies, scale), requests, tables, *pool)

    def begin_step(
        self, requests: Requests, stored: Tensor, shape: BlockShape, embed: Tensor | Callable[[Tensor], Tensor]
    ) -> StepRows:
        slots, row_starts, *others = requests
        table = embed if isinstance(embed, Tensor) else None
        kept, lengths, drafts, positions, out = blocks.begin_step((slots, *others), stored, table, shape)
        embeddings = out if isinstance(embed, Tensor) else embed(out)
        return StepRows(row_starts[: len(slots)], kept, lengths, drafts, positions, embeddings)

    def top_candidates(self, logits: Tensor, count: int) -> Candidates:
        if logits.dtype != torch.bfloat16 or count > candidates.MAX_SHORTLIST:
            return super().top_candidates(logits, count)
        candidates.tile_maxima(
            logits.flatten(0, 1), maxima := candidates.new_maxima(logits.flatten(0, 1), logits.shape[2])
        )
        return Candidates(*candidates.candidates(logits, maxima, range(logits.shape[1]), count, count))

    def rescored_candidates(
        self, hidden: Tensor, slots: range, cheap: Projection, exact: Tensor, shortlist: int, count: int
    ) -> Candidates:
        if shortlist > candidates.MAX_SHORTLIST or not isinstance(cheap, FusedLinear) or not exact.is_contiguous():
            return super().rescored_candidates(hidden, slots, cheap, exact, shortlist, count)
        x = hidden.flatten(0, 1)
        maxima = candidates.new_maxima(x, cheap.outputs)
        logits = cheap(x, torch.bfloat16, maxima=maxima).unflatten(0, hidden.shape[:2])
        return Candidates(*candidates.candidates(logits, maxima, slots, shortlist, count, hidden, exact))

    def walk(
        self,
        ids: Tensor,
        scores: Tensor,
        gates: Tensor,
        first: int,
        anchors: Tensor,
        codebooks: tuple[Tensor, Tensor],
        sampling: DraftSampling | None,
        names: Tensor | None = None,
    ) -> Selection:
        return Selection(*walk.walk(ids, scores, gates, first, anchors, codebooks, sampling, names))

    def markov_walk(
        self,
        candidates: Candidates,
        drive: Tensor | None,
        anchors: Tensor,
        head: Markov,
        sampling: DraftSampling | None,
    ) -> Selection:
        if candidates.ids is None or head.previous.shape[1] > walk.MAX_RANK:
            return super().markov_walk(candidates, drive, anchors, head, sampling)
        return Selection(*walk.markov_walk(candidates.ids, candidates.scores, drive, anchors, head, sampling))
