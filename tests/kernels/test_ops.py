"""Every set of kernels against the plain definitions."""

import pytest
import torch
from torch import nn

from dflash_engine.cache.pool import KVPool, LayerKind, PoolShape
from dflash_engine.ops.fused import FusedOps
from dflash_engine.ops.linear import linear_of
from dflash_engine.ops.native import NativeOps
from dflash_engine.ops.plain import PLAIN
from dflash_engine.ops.quantize import FP8, quantize
from dflash_engine.ops.types import BlockShape, DraftSampling, Heads, Requests
from dflash_kernels.cpu.jit import instruction_sets
from tests.support import DEVICE, error, tolerance

BF16, F32 = torch.bfloat16, torch.float32


class Kit:
    def __init__(self, name, dtype):
        self.dtype, self.triton = dtype, name == "triton"
        self.device = DEVICE if self.triton else torch.device("cpu")
        self.ops = FusedOps(dtype) if self.triton else NativeOps(name, dtype)

    def randn(self, *shape, scale=1.0):
        return (torch.randn(shape) * scale).to(self.device, self.dtype)

    def tensor(self, values):
        return None if values is None else torch.tensor(values, device=self.device)

    def close(self, actual, expected, dtype=None):
        assert error(actual, expected) < tolerance(dtype or self.dtype)


@pytest.fixture(
    params=[
        pytest.param((name, dtype), id=f"{name}-{dtype}", marks=[pytest.mark.device] * (name == "triton"))
        for name in ("triton", *instruction_sets())
        for dtype in (BF16, F32)
    ]
)
def kit(request):
    return Kit(*request.param)


@pytest.mark.parametrize("precision", [None, "int8", "fp8", "int4"])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 96, 2304), (13, 160, 96), (37, 64, 544), (3, 22, 40), (260, 64, 32)]
)
def test_products(kit, precision, rows, outputs, inputs):
    weight = kit.randn(outputs, inputs, scale=inputs**-0.5) * kit.randn(inputs).exp()
    linear, x = linear_of(weight, kit.randn(outputs)), kit.randn(rows, inputs)
    # Exact in every operand type, so that only the product is under test.
    x = x.to(torch.float8_e5m2).to(x.dtype)
    dense = weight if precision is None else quantize(weight, precision).dense()
    expected = x.double() @ dense.double().T + linear.bias
    dtype, ops = BF16 if precision else None, kit.ops
    kit.close(ops.settle(ops.project(x, ops.pack(linear, precision)), x), expected, dtype)
    kit.close(ops.gated(x, ops.pack(linear, precision, gated=True)), PLAIN.gated(expected, nn.Identity()), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "int8", "fp8", "int4"])
@pytest.mark.parametrize("rows", [16, 24, 64, 128, 250, 512, 1500])
def test_products_at_full_size(precision, rows):
    kit = Kit("triton", BF16)
    linear, x = linear_of(kit.randn(4096, 4096, scale=1 / 64)), kit.randn(rows, 4096)
    expected, ops = PLAIN.pack(linear, precision)(x).float(), kit.ops
    kit.close(ops.settle(ops.project(x, ops.pack(linear, precision)), x), expected)
    kit.close(ops.gated(x, ops.pack(linear, precision, gated=True)), PLAIN.gated(expected, nn.Identity()))


@pytest.mark.parametrize("width", [48, 100, 576])
@pytest.mark.parametrize("first", [True, False])
def test_residual_and_norm(kit, width, first):
    arguments = kit.randn(5, width), None if first else kit.randn(5, width, scale=30), kit.randn(width), 1e-5
    for actual, expected in zip(kit.ops.add_norm(*arguments), PLAIN.add_norm(*arguments), strict=True):
        kit.close(actual, expected)


@pytest.mark.parametrize(("rows", "block", "taps", "group"), [(8, 4, 2, 16), (18, 3, 4, 6), (40, 8, 3, 96)])
def test_convolution(kit, rows, block, taps, group):
    x, base, weight = kit.randn(rows, 96), kit.randn(2, taps, 96), kit.randn(2 * taps * 96 // group, 96, scale=0.1)
    update, norm, results = kit.randn(rows, 96), kit.randn(96), []
    for ops in (kit.ops, PLAIN):
        opened, conv = ops.open_convolution(x, base, weight, block)
        results.append((opened, *ops.add_norm(update, x, norm, 1e-6, conv)))
    for actual, expected in zip(*results, strict=True):
        kit.close(actual, expected)


@pytest.mark.parametrize(("size", "normed", "narrow"), [(64, True, False), (24, False, False), (32, True, True)])
def test_block_is_normed_rotated_and_stored(kit, size, normed, narrow):
    heads = Heads(9, 3, size, *((kit.randn(size), kit.randn(size)) if normed else (None, None)), 1e-6)
    qkv, rows = kit.randn(4, 15 * size), kit.tensor([7, 0, 3, 9])
    rotation = kit.tensor([0, 5, 1000, 900_000]), 0.7 ** torch.arange(size // 2, device=kit.device), 1.1, kit.dtype
    results = []
    for ops in (kit.ops, PLAIN):
        pool = qkv.new_zeros((10, 2, 3, size), dtype=FP8 if narrow else kit.dtype)
        results.append((ops.store_block(qkv.clone(), heads, ops.rotary(*rotation), pool, rows), pool))
    kit.close(results[0][0], results[1][0])
    kit.close(results[0][1], results[1][1], FP8 if narrow else None)


@pytest.mark.parametrize("starts", [None, [2, 0, 9, 14]])
@pytest.mark.parametrize("table", [True, False])
def test_step_start_and_context(kit, starts, table):
    kinds = (LayerKind(2, 32, None), LayerKind(2, 32, 5), LayerKind(2, 32, None))
    shape = PoolShape(layers=kinds, dtype=kit.dtype, page_size=4, slots=3, max_length=16, tokens=48)
    # Slot 3 is padding, and slot 1 runs into the length limit.
    columns = [2, 3, 0, 1], [6, 4, 0, 9], [3, 2, 1, 4], [1, 99, 3, 4], starts, starts and [0, 1, 2, 9]
    requests, embed = Requests(*map(kit.tensor, columns)), kit.randn(11, 40)
    kv, norms, frequencies, results = kit.randn(14, 384), kit.randn(3, 32), kit.randn(16).float().abs(), []
    for ops in (kit.ops, PLAIN):
        pool, stored = KVPool(shape, kit.device), kit.tensor([5, 14, 3, 0])
        for group in pool.groups:
            group.tables[:3] = torch.arange(12).flip(0).view(3, 4)
        rows = ops.begin_step(requests, stored, BlockShape(16, 2, 7, 3), embed if table else embed.__getitem__)
        targets = [(group, group.tables) for group in pool.groups]
        ops.store_context(kv.clone(), norms, 1e-6, frequencies, 1.2, rows, targets, requests.slots)
        results.append(((*rows, stored), torch.stack(pool.layers)[:, :48]))
    assert all(map(torch.equal, results[0][0], results[1][0]))
    kit.close(results[0][1], results[1][1])


@pytest.mark.parametrize(("vocab", "count"), [(50, 1), (1000, 16), (4096, 1), (8192, 3)])
def test_top_candidates(kit, vocab, count):
    logits = (kit.randn(2, 3, vocab + 8) - 5)[..., :vocab]
    ids, scores = kit.ops.top_candidates(logits, count)
    assert torch.equal(scores, logits.topk(count).values.float())
    assert torch.equal(logits.gather(2, ids).float(), scores)
    assert all(len(set(row)) == count for row in ids.flatten(0, 1).tolist())


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize(("vocab", "shortlist", "count"), [(992, 8, 1), (70, 24, 4)])
def test_a_cheap_head_finds_the_exact_best(kit, precision, vocab, shortlist, count):
    exact, hidden = kit.randn(vocab, 96), kit.randn(2, 4, 96)
    cheap = kit.ops.pack(linear_of(exact), precision)
    ids, scores = kit.ops.rescored_candidates(hidden, range(1, 4), cheap, exact, shortlist, count)
    best = (hidden[:, 1:].double() @ exact.double().T).topk(count)
    assert torch.equal(ids, best.indices)
    kit.close(scores, best.values, F32)

    ids = kit.ops.rescored_candidates(hidden * torch.nan, range(1, 4), cheap, exact, shortlist, count).ids
    assert ((ids >= 0) & (ids < vocab)).all()


@pytest.mark.parametrize("sampled", [False, True])
def test_walk(kit, sampled):
    ids = torch.rand(3, 5, 60).argsort()[..., :6].to(kit.device)
    positions = torch.arange(15, device=kit.device).view(3, 5)
    sampling = DraftSampling(kit.tensor([0.0, 3.0, 5.0]), kit.tensor([1, -(2**62), 2**40 + 3]), positions)
    codebooks = kit.randn(60, 24, scale=0.5), kit.randn(60, 24)
    arguments = ids, kit.randn(3, 5, 6).float(), kit.randn(18, 24), 1, kit.tensor([4, 0, 59]), codebooks
    actual, expected = (ops.walk(*arguments, sampling if sampled else None) for ops in (kit.ops, PLAIN))
    assert torch.equal(actual.tokens, expected.tokens)
    kit.close(actual.scores, expected.scores, F32)
