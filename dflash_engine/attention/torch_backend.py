"""TORCH: gathers each request's rows and calls PyTorch's attention. It runs anywhere and expresses everything."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_engine.attention.base import Attend, AttentionSpec, Layout, Workload, visible
from dflash_engine.cache.pool import pool_rows
from dflash_engine.ops.linear import widened


class TorchBackend:
    pays_for_bound: bool = True

    def __init__(self, workload: Workload) -> None:
        self._dtype = workload.dtype

    def describe(self, spec: AttentionSpec) -> str:
        return "gathered rows under a dense mask"

    def plan(self, spec: AttentionSpec, layout: Layout) -> Attend:
        block, device = layout.block_rows.shape[1], layout.block_rows.device
        lengths = layout.lengths[:, None]
        span = layout.bound if spec.mask.reach is None else min(layout.bound, spec.mask.reach)
        # Key columns end with the block, so a request with less context has negative positions first.
        offsets = torch.arange(-span, block, device=device)
        keys, slots = lengths + offsets, offsets[span:]
        context = pool_rows(layout.tables, layout.owners[:, None], keys[:, :span], layout.page_size)
        # Those read the request's own first block row: anything else might hold a NaN.
        context = torch.where(keys[:, :span] >= 0, context, layout.block_rows[:, :1])
        rows = torch.cat([context, layout.block_rows], 1).view(-1)

        if layout.tree is None:
            seen = visible(spec.mask, offsets, slots[:, None], slots[:1]) & (keys >= 0)[:, None]
        else:
            depths, paths = layout.tree
            places = torch.cat([offsets[:span].expand(len(depths), -1), depths], 1)
            seen = torch.cat(
                [(keys[:, None, :span] >= 0).expand(-1, block, -1), (paths[..., None] >> slots & 1).bool()], 2
            )
            seen &= visible(spec.mask, places[:, None], depths[..., None], slots[:1])
        if layout.last_keys is not None:
            seen = seen & (offsets <= torch.maximum(layout.last_keys[:, None, None], slots[:, None]))
        bias = torch.zeros_like(seen, dtype=self._dtype).masked_fill_(~seen, -math.inf)
        # The query heads that share a K/V head become rows of one product.
        return partial(_attend, spec, rows, bias.repeat_interleave(spec.heads // spec.kv_heads, 1)[:, None])


def _attend(spec: AttentionSpec, rows: Tensor, bias: Tensor, q: Tensor, pool: Tensor, sinks: Tensor | None) -> Tensor:
    batch, block, heads, size = q.shape
    kv = pool.index_select(0, rows)
    if kv.dtype != q.dtype:
        kv = kv.to(q.dtype)
    k, v = kv.view(batch, -1, 2, spec.kv_heads, size).permute(2, 0, 3, 1, 4).unbind()
    q = q.view(batch, block, spec.kv_heads, -1, size).transpose(1, 2).reshape(batch, spec.kv_heads, -1, size)
    if spec.softcap is None and sinks is None:
        out = F.scaled_dot_product_attention(q, k, v, bias, scale=spec.scale)
    else:
        scores = (widened(q) @ widened(k).mT).float() * spec.scale
        if spec.softcap is not None:
            scores = (scores / spec.softcap).tanh() * spec.softcap
        scores = scores + bias
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = torch.logaddexp(total, sinks.float().view(spec.kv_heads, -1).repeat(1, block)[..., None])
        v = widened(v)
        out = ((scores - total).exp().to(v.dtype) @ v).to(q.dtype)
    return out.view(batch, spec.kv_heads, block, -1, size).transpose(1, 2).reshape(batch, block, heads, size)
