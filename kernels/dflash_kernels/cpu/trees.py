"""Grows trees best first. In PyTorch each node is a dozen small operations."""

from functools import cache

import torch

from dflash_kernels.cpu import language as L
from dflash_kernels.cpu.jit import Kernel
from dflash_kernels.cpu.language import Pointer, Value, Variable, loop, when

_NEVER = -float("inf")


def _grow(
    part: Value, parts: Value, tokens_at: Value, chances_at: Value, frontier_at: Value, out_at: Value, totals_at: Value,
    batch: Value, depths: Value, rows: Value, columns: Value, nodes: Value, chain: Value,
) -> None:  # fmt: skip
    """The output is tokens and then parents, each [batch, nodes]; `totals` are the logarithms of survival."""
    out, levels = Pointer.at(out_at, torch.int64), L.scratch(torch.int64, 258)
    frontier, totals = (Pointer.at(at, torch.float32) for at in (frontier_at, totals_at))

    def offer(request: Value, node: Value, level: Value, row: Value, total: Value) -> None:
        chances = (
            Pointer.at(chances_at, torch.float32)
            + ((request * depths + L.minimum(level, depths - 1)) * rows + row) * columns
        )
        (levels + node).store(level)
        for column in loop(0, columns):
            (frontier + node * columns + column).store(L.where(level < depths, total + chances[column], _NEVER))

    for request in loop(0, batch):
        offer(request, L.constant(0), L.constant(0), rows - 1, L.constant(0.0))
        for node in loop(0, nodes):
            total, best = Variable(L.constant(_NEVER)), Variable(node * columns)
            for place in loop(chain * node * columns, (node + 1) * columns):
                with when(frontier[place] > total.value):
                    total.value, best.value = frontier[place], place
            (frontier + best.value).store(L.constant(_NEVER))
            parent, column = best.value // columns, best.value % columns
            level = L.minimum(levels[parent], depths - 1)
            token = Pointer.at(tokens_at, torch.int64)[(request * depths + level) * columns + column]
            (out + request * nodes + node).store(L.maximum(token, 0))
            (out + (batch + request) * nodes + node).store(parent)
            (totals + request * nodes + node).store(total.value)
            offer(
                request,
                node + 1,
                level + 1,
                L.where(column < columns - 1, L.minimum(column, rows - 2), rows - 1),
                total.value,
            )


@cache
def grow_kernel(isa: str) -> Kernel:
    return Kernel(_grow, isa)
