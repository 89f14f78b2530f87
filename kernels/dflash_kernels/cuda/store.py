"""From projections to pages: the q/k norm, the rotation and the write, for a block and for the context."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from dflash_kernels.cuda.common import INTERPRETED, at_least, begin, get, launch, parts_of, put

_HEADS = 8


@triton.jit
def _turn(angles: tensor) -> tuple[tensor, tensor]:
    """Cosine and sine. The hardware's are accurate within half a turn, so whole turns go first, in two parts."""
    if INTERPRETED:
        cos, sin = tl.cos(angles), tl.sin(angles)
    else:
        turns = tl.floor(angles * 0.15915494309189535 + 0.5)
        rest = tl.fma(turns, 1.7484555314695172e-07, tl.fma(turns, -6.2831854820251465, angles))
        cos, sin = tl.inline_asm_elementwise(
            "{ .reg .f32 x; mov.f32 x, $2; cos.approx.f32 $0, x; sin.approx.f32 $1, x; }",
            *("=f,=f,f", [rest], (tl.float32, tl.float32), True, 1),
        )
    return cos, sin


@triton.jit
def _finish(
    source_at: tensor, stride: tensor, out_at: tensor, live: tensor, norm_at: tensor, eps: tensor,
    frequencies_at: tensor, position: tensor, scale: tensor,
    ROTATE: constexpr, PARTS: constexpr, SIZE: constexpr, HALF: constexpr,
) -> None:  # fmt: skip
    """Moves the heads at `source_at` [heads, 1] to `out_at`."""
    channel = tl.arange(0, HALF)[None, :]
    real = channel < SIZE // 2
    mask = live & real
    low = get(source_at + channel, mask, stride, PARTS)
    high = get(source_at + SIZE // 2 + channel, mask, stride, PARTS)
    if ROTATE:
        if norm_at is not None:
            factor = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE + eps)
            low *= factor * get(norm_at + channel, real)
            high *= factor * get(norm_at + SIZE // 2 + channel, real)
        cos, sin = _turn(position.to(tl.float32) * get(frequencies_at + channel, real))
        low, high = (low * cos - high * sin) * scale, (high * cos + low * sin) * scale
    put(out_at + channel, low, mask)
    put(out_at + SIZE // 2 + channel, high, mask)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["positions_at", "pool_rows_at"])
def _store_block(
    qkv_at: tensor, q_norm_at: tensor, k_norm_at: tensor, frequencies_at: tensor, positions_at: tensor,
    pool_rows_at: tensor, q_at: tensor, pool_at: tensor, rows: tensor, eps: tensor, scale: tensor,
    QUERIES: constexpr, KV: constexpr, SIZE: constexpr, PARTS: constexpr, HEADS: constexpr, HALF: constexpr,
    OVERLAP: constexpr,
) -> None:  # fmt: skip
    """The programs of a row take its query heads, then its keys, then its values."""
    WIDTH: constexpr = (QUERIES + 2 * KV) * SIZE
    Q_TILES: constexpr = (QUERIES + HEADS - 1) // HEADS
    KV_TILES: constexpr = max((KV + HEADS - 1) // HEADS, 1)
    row, tile, lane = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, HEADS)[:, None]
    begin(OVERLAP)
    qkv_at += row * WIDTH
    position = tl.load(positions_at + row)
    if tile < Q_TILES:
        head = tile * HEADS + lane
        _finish(
            qkv_at + head * SIZE, rows * WIDTH, q_at + (row * QUERIES + head) * SIZE, head < QUERIES, q_norm_at, eps,
            frequencies_at, position, scale, True, PARTS, SIZE, HALF,
        )  # fmt: skip
    else:
        head = (tile - Q_TILES) % KV_TILES * HEADS + lane
        stored_at = pool_at + tl.load(pool_rows_at + row) * (2 * KV * SIZE)
        place = ((tile - Q_TILES) // KV_TILES * KV + head) * SIZE
        _finish(
            qkv_at + QUERIES * SIZE + place, rows * WIDTH, stored_at + place,
            head < KV, k_norm_at, eps, frequencies_at, position, scale, tile < Q_TILES + KV_TILES, PARTS, SIZE, HALF,
        )  # fmt: skip


def store_block(
    qkv: Tensor,
    heads: tuple[int, int, int, Tensor | None, Tensor | None, float],
    rotary: tuple[Tensor, Tensor, float],
    pool: Tensor,
    pool_rows: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """`rotary` is the rows' positions, the frequencies and the factor on cos and sin. Returns q."""
    queries, kv, size, q_norm, k_norm, eps = heads
    (positions, frequencies, scale), rows = rotary, qkv.shape[-2]
    q = qkv.new_empty((rows, queries, size), dtype=dtype)
    launch(
        _store_block,
        (rows, triton.cdiv(queries, _HEADS) + 2 * triton.cdiv(kv, _HEADS)),
        *(qkv.contiguous(), q_norm, k_norm, frequencies, positions, pool_rows, q, pool, rows, eps, float(scale)),
        *(queries, kv, size, parts_of(qkv), _HEADS, at_least(size // 2)),
    )
    return q


@triton.jit(
    do_not_specialize=["rows", "batch", "table_stride"],
    do_not_specialize_on_alignment=["row_starts_at", "kept_at", "lengths_at", "owners_at", "tables_at"],
)
def _store_context(
    kv_at: tensor, norms_at: tensor, frequencies_at: tensor, row_starts_at: tensor, kept_at: tensor, lengths_at: tensor,
    owners_at: tensor, tables_at: tensor, layers_at: tensor, pool_at: tensor, layer_stride: tl.int64,
    table_stride: tensor, rows: tensor, batch: tensor, eps: tensor, scale: tensor,
    LAYERS: constexpr, KV: constexpr, SIZE: constexpr, PAGE: constexpr, PARTS: constexpr, HEADS: constexpr,
    HALF: constexpr, OVERLAP: constexpr,
) -> None:  # fmt: skip
    WIDTH: constexpr = 2 * KV * SIZE
    row, index = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    head = tl.program_id(2) * HEADS + tl.arange(0, HEADS)[:, None]
    layer = tl.load(layers_at + index)
    if norms_at is not None:
        norms_at += layer * SIZE
    begin(OVERLAP)
    request = -1
    for first in range(0, batch, 128):
        each = first + tl.arange(0, 128)
        offset = row - tl.load(row_starts_at + each, each < batch, 0)
        mine = (offset >= 0) & (offset < tl.load(kept_at + each, each < batch, 0))
        request = tl.maximum(request, tl.max(tl.where(mine, each, -1)))
    if request >= 0:
        position = tl.load(lengths_at + request) - tl.load(kept_at + request) + row - tl.load(row_starts_at + request)
        page = tl.load(tables_at + tl.load(owners_at + request) * table_stride + position // PAGE).to(tl.int64)
        for half in tl.static_range(2):
            place = (half * KV + head) * SIZE
            _finish(
                kv_at + (row * LAYERS + layer) * WIDTH + place, rows * (LAYERS * WIDTH),
                pool_at + index * layer_stride + (page * PAGE + position % PAGE) * WIDTH + place, head < KV,
                norms_at, eps, frequencies_at, position, scale, half == 0, PARTS, SIZE, HALF,
            )  # fmt: skip


def store_context(
    kv: Tensor,
    norms: Tensor | None,
    eps: float,
    rotation: tuple[Tensor, float],
    requests: tuple[Tensor, Tensor, Tensor, Tensor],
    tables: Tensor,
    layers: Tensor,
    pool: Tensor,
    page_size: int,
) -> None:
    """Stores these `layers` in `pool` [layers, rows, 2, heads, size].

    `requests` is row starts, kept rows, lengths and owners.
    """
    rows, (heads, size) = kv.shape[-2], pool.shape[3:]
    launch(
        _store_context,
        (rows, len(layers), triton.cdiv(heads, _HEADS)),
        *(kv, norms, rotation[0], *(x.contiguous() for x in requests), tables, layers, pool),
        *(pool.stride(0), tables.stride(0), rows, len(requests[1]), eps, float(rotation[1])),
        *(kv.shape[-1] // (2 * heads * size), heads, size, page_size, parts_of(kv), _HEADS, at_least(size // 2)),
    )
