"""The row-wise work between products: residual with norm, and q/k norm with rotation and the page write."""

from functools import cache

import torch

from dflash_kernels.cpu import language as L
from dflash_kernels.cpu.jit import Kernel, share
from dflash_kernels.cpu.language import F32, LANES, Pointer, Value, Variable, loop


def _add_norm(
    part: Value, parts: Value, update_at: Value, residual_at: Value, weight_at: Value, normed_at: Value, sum_at: Value,
    rows: Value, width: Value, eps: Value, *, dtype: torch.dtype,
) -> None:  # fmt: skip
    """A null residual is zero."""
    weight = Pointer.at(weight_at, dtype)
    for row in loop(*share(part, parts, rows)):
        update, residual, normed, summed = (
            Pointer.at(at, dtype) + row * width for at in (update_at, residual_at, normed_at, sum_at)
        )
        squares = Variable(L.zeros())
        for column in loop(0, width, LANES):
            x = Variable((update + column).load())
            with L.when(residual_at > 0):
                x.value = summed.rounded(x.value + (residual + column).load())
            (summed + column).store(x.value)
            squares.value += x.value * x.value
        factor = L.rsqrt(L.total(squares.value) / width.convert("sitofp", F32) + eps)
        for column in loop(0, width, LANES):
            (normed + column).store((summed + column).load() * factor * (weight + column).load())


def _store_block(
    part: Value, parts: Value, qkv_at: Value, cos_at: Value, sin_at: Value, q_norm_at: Value, k_norm_at: Value,
    pool_at: Value, pool_rows_at: Value, rows: Value, stride: Value, q_heads: Value, kv_heads: Value, eps: Value,
    *, dtype: torch.dtype, size: int,
) -> None:  # fmt: skip
    """Rotates q in place. Null norms are none."""
    columns = range(0, size, LANES)
    for row in loop(*share(part, parts, rows)):
        qkv = Pointer.at(qkv_at, dtype) + row * stride
        stored = Pointer.at(pool_at, dtype) + Pointer.at(pool_rows_at, torch.int64)[row] * 2 * kv_heads * size
        cos, sin = (Pointer.at(at, dtype) + row * size for at in (cos_at, sin_at))
        for head in loop(0, q_heads + kv_heads):
            source = qkv + head * size
            x = [Variable((source + column).load()) for column in columns]
            with L.when(q_norm_at > 0):
                weight = Pointer.at(L.where(head < q_heads, q_norm_at, k_norm_at), dtype)
                factor = L.rsqrt(L.total(sum((v.value * v.value for v in x), L.zeros())) * (1 / size) + eps)
                for v, column in zip(x, columns, strict=True):
                    v.value *= factor * (weight + column).load()
            for index, column in enumerate(columns):
                partner = x[index - len(x) // 2]
                (source + column).store(x[index].value * (cos + column).load() + partner.value * (sin + column).load())
        for column in loop(0, 2 * kv_heads * size, LANES):
            (stored + column).store((qkv + q_heads * size + column).load())


def _rotary(
    part: Value, parts: Value, positions_at: Value, frequencies_at: Value, cos_at: Value, sin_at: Value, rows: Value,
    half: Value, scale: Value, *, dtype: torch.dtype,
) -> None:  # fmt: skip
    for row in loop(*share(part, parts, rows)):
        position = Pointer.at(positions_at, torch.int64)[row].convert("sitofp", F32)
        for channel in loop(0, half):
            angle = position * Pointer.at(frequencies_at, torch.float32)[channel]
            for name, at, sign in (("cos", cos_at, 1.0), ("sin", sin_at, -1.0)):
                value, out = (
                    L.call(f"llvm.{name}.f32", F32, angle) * scale,
                    Pointer.at(at, dtype) + row * 2 * half + channel,
                )
                out.store(value * sign)
                (out + half).store(value)


@cache
def rotary_kernel(isa: str, dtype: torch.dtype) -> Kernel:
    return Kernel(_rotary, isa, dtype=dtype)


@cache
def add_norm_kernel(isa: str, dtype: torch.dtype) -> Kernel:
    return Kernel(_add_norm, isa, dtype=dtype)


@cache
def store_block_kernel(isa: str, dtype: torch.dtype, size: int) -> Kernel:
    return Kernel(_store_block, isa, dtype=dtype, size=size)
