"""Every block attends to its own document before its anchor, and to itself, under the masks of the serving path."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from dflash_engine.attention.base import visible
from dflash_engine.config import Mask
from dflash_engine.training.batches import Batch

type Attend = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
"""(q, k and v [blocks, block, heads, size], the context's keys and values [rows, heads, size]) to q's shape."""

_TILE = 128
"""Also the rows that share a call on the plain path, in which each pays for all their keys."""


def _rule(mask: Mask, batch: Batch, size: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Whether a query sees a key. Keys are the context's rows and then the blocks', and queries are the blocks'."""
    device, (rows, blocks) = batch.anchors.device, batch.anchors.new_tensor(batch.spans).T
    each, slots = torch.arange(len(rows), device=device), torch.arange(len(batch.anchors) * size, device=device)
    block, document = slots // size, each.repeat_interleave(blocks * size, output_size=len(slots))
    anchor = batch.anchors[block]
    position = anchor + slots % size
    key_position = torch.cat([batch.positions, position])
    # A context row belongs to its document, which is counted below zero, and any other key to its block.
    owner = torch.cat([-1 - each.repeat_interleave(rows, output_size=len(batch.positions)), block])

    def sees(query: Tensor, key: Tensor) -> Tensor:
        earlier = (owner[key] == -1 - document[query]) & (key_position[key] < anchor[query])
        return (earlier | (owner[key] == block[query])) & visible(
            mask, key_position[key], position[query], anchor[query]
        )

    return sees


def _joined(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each as [1, heads, rows, size]."""
    rows = q.flatten(0, 1), torch.cat([keys, k.flatten(0, 1)]), torch.cat([values, v.flatten(0, 1)])
    q, k, v = (x.to(v.dtype).transpose(0, 1)[None] for x in rows)
    return q, k, v


def plain_attention(mask: Mask, batch: Batch, size: int) -> Attend:
    sees, calls, row, block, most = _rule(mask, batch, size), [], 0, 0, max(_TILE // size, 1)
    indices = torch.arange(len(batch.positions) + len(batch.anchors) * size, device=batch.anchors.device)
    for document, (rows, blocks) in enumerate(batch.spans):
        for first in range(block, block + blocks, most):
            queries = indices[first * size : min(first + most, block + blocks) * size]
            keys = torch.cat([indices[row : row + rows], len(batch.positions) + queries])
            calls.append((document, len(queries) // size, sees(queries[:, None], keys)))
        row, block = row + rows, block + blocks

    def attend(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        contexts = [x.split([rows for rows, _ in batch.spans]) for x in (keys, values)]
        parts = zip(calls, *(x.split([count for _, count, _ in calls]) for x in (q, k, v)), strict=True)
        outs = [
            F.scaled_dot_product_attention(
                *_joined(*own, *(x[document] for x in contexts)), attn_mask=seen, enable_gqa=True
            )
            for (document, _, seen), *own in parts
        ]
        return torch.cat([out[0].transpose(0, 1) for out in outs]).view(q.shape)

    return attend


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)


def _tiles(batch: Batch, size: int) -> Tensor:
    """bool [tiles of queries, tiles of keys]: those in which something may be seen.

    `create_block_mask` would try every pair of a query and a key, and a step has billions.
    """
    rows, blocks = batch.anchors.new_tensor(batch.spans).T
    context, count = len(batch.positions), len(batch.anchors)
    starts = (rows.cumsum(0) - rows).repeat_interleave(blocks, output_size=count)
    queries, keys = (torch.arange(0, end + count * size, _TILE, device=rows.device) for end in (0, context))
    first, last = queries[:, None] // size, ((queries[:, None] + _TILE - 1) // size).clamp(max=count - 1)

    def touch(low: Tensor, high: Tensor) -> Tensor:
        return (keys + _TILE > low) & (keys < high)

    earlier = touch(starts[first], starts[last] + batch.anchors[last])
    return earlier | touch(context + first * size, context + (last + 1) * size)


def block_mask(mask: Mask, batch: Batch, size: int) -> BlockMask:
    # A number would be compiled as one more symbolic size.
    reach: Any = None if mask.reach is None else batch.anchors.new_tensor(mask.reach)
    sees, tiles, queries = (
        _rule(replace(mask, reach=reach), batch, size),
        _tiles(batch, size)[None, None].int(),
        len(batch.anchors) * size,
    )
    return BlockMask.from_kv_blocks(
        tiles.sum(3, dtype=torch.int32),
        tiles.argsort(dim=3, descending=True, stable=True).int(),
        BLOCK_SIZE=_TILE,
        mask_mod=lambda _batch, _head, query, key: sees(query, key),
        seq_lengths=(queries, len(batch.positions) + queries),
    )


def flexible_attention(mask: Mask, batch: Batch, size: int) -> Attend:
    """One FlexAttention call. It has no backward pass on a CPU."""
    blocks = block_mask(mask, batch, size)
    call: Callable[..., Any] = _compiled() if batch.anchors.is_cuda else flex_attention
    return lambda *five: (
        call(*_joined(*five), block_mask=blocks, enable_gqa=True)[0].transpose(0, 1).reshape(five[0].shape)
    )
