"""Every backend against dense float64 attention, whose masks are written out here afresh."""

from dataclasses import replace

import pytest
import torch

from dflash_engine import AttentionSpec, BackendError, Layout, Mask, Workload
from dflash_engine.attention import library
from dflash_engine.attention.select import BACKENDS
from dflash_engine.ops.quantize import FP8
from tests.support import DEVICE, error, libraries, randn, tolerance

pytestmark = pytest.mark.device
WINDOW, BLOCK = 12, 4


def sees(causal, window, rule, length, query, key):
    if causal and key > query:
        return False
    if window is None:
        return True
    if rule == "anchor":
        return key >= length - window
    return abs(query - key) < window + (rule == "inclusive")


class Case:
    """Requests in shuffled pages of a pool whose other rows hold what an earlier request left."""

    def __init__(
        self, lengths, causal=False, window=None, rule="query", *, page=16, block=BLOCK, heads=4, kv_heads=2, size=64,
        dtype=torch.bfloat16, kv_dtype=None, softcap=None, sinks=False, last_keys=None, stale=50.0,
    ):  # fmt: skip
        self.rule, self.lengths, self.last_keys = (causal, window, rule), lengths, last_keys
        mask = Mask.of(causal, window, rule)
        self.spec = AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=size,
            scale=1.5 * size**-0.5,
            mask=mask,
            softcap=softcap,
            sinks=sinks,
        )
        batch, width = len(lengths), max(lengths) // page + 1
        self.workload = Workload(
            specs=(self.spec,), device=DEVICE, dtype=dtype, kv_dtype=kv_dtype or dtype, page_size=page,
            max_requests=batch, max_length=width * page, block_size=block,
        )  # fmt: skip
        tables, owners = torch.randperm(batch * width).view(batch, width), torch.randperm(batch)
        block_rows = torch.arange(batch * block).view(batch, block) + batch * width * page
        pool = torch.full(((batch * width + -(-batch * block // page)) * page, 2, kv_heads, size), stale)
        self.kv = [torch.randn(n + block, 2, kv_heads, size).to(kv_dtype or dtype).float() for n in lengths]
        for kv, n, owner, own in zip(self.kv, lengths, owners, block_rows, strict=True):
            positions = torch.arange(n)
            pool[torch.cat([tables[owner, positions // page] * page + positions % page, own])] = kv
        self.pool, self.q = pool.to(DEVICE, kv_dtype or dtype), randn(batch, block, heads, size, dtype=dtype)
        self.sinks = randn(heads, dtype=dtype) if sinks else None
        self.layout = Layout(
            tables=tables.to(DEVICE, torch.int32),
            owners=owners.to(DEVICE),
            lengths=torch.tensor(lengths, device=DEVICE),
            block_rows=block_rows.to(DEVICE),
            last_keys=last_keys and torch.tensor(last_keys, device=DEVICE),
            page_size=page,
            bound=width * page,
        )

    def expected(self, request):
        spec, n, q = self.spec, self.lengths[request], self.q[request].cpu().double()
        k, v = self.kv[request].double().repeat_interleave(spec.heads // spec.kv_heads, 2).unbind(1)
        last = n + self.last_keys[request] if self.last_keys else len(k)
        seen = [[sees(*self.rule, n, p, t) and t <= max(last, p) for t in range(len(k))] for p in range(n, len(k))]
        scores = torch.einsum("qhd,khd->hqk", q, k) * spec.scale
        if spec.softcap:
            scores = (scores / spec.softcap).tanh() * spec.softcap
        weights = scores.exp() * torch.tensor(seen)
        sink = 0 if self.sinks is None else self.sinks.cpu().double().exp()[:, None, None]
        return torch.einsum("hqk,khd->qhd", weights / (weights.sum(2, keepdim=True) + sink), v)

    def check(self, backend):
        attend = BACKENDS.find(backend)[1](self.workload).plan(self.spec, self.layout)
        out = attend(self.q, self.pool, self.sinks)
        if DEVICE.type == "cuda":
            assert torch.equal(out, attend(self.q, self.pool, self.sinks))
        for request, length in enumerate(self.lengths):
            assert error(out[request], self.expected(request)) < tolerance(self.pool.dtype), length


STAND_INS = {
    "VANILLA flash-attn": {"flash_attn": True},
    "VANILLA torch": {},
    "VANILLA torch-without-pages": {"torch_pages": False},
    "TRTLLM stand-in": {},
    "TRTLLM_CONTEXT stand-in": {},
    "FA4 stand-in": {},
}
REAL = [pytest.param(name, marks=pytest.mark.gpu) for name in ("VANILLA", "TRTLLM", "TRTLLM_CONTEXT", "FA4")]


@pytest.fixture(params=["TORCH", "TRITON", *(STAND_INS if DEVICE.type == "cpu" else ()), *REAL])
def backend(request, monkeypatch):
    name = request.param.split()[0]
    if request.param in STAND_INS:
        libraries.install(monkeypatch, **STAND_INS[request.param])
    try:
        BACKENDS.find(name)[1](Case([0]).workload)
    except BackendError as error:
        assert DEVICE.type == "cuda" and name not in ("TORCH", "TRITON", "VANILLA")
        pytest.skip(str(error))
    return name


def skip_without_fp8(backend):
    if backend == "FA4" and library.capability(DEVICE) < 100:
        pytest.skip("FA4 reads fp8 on Blackwell only")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("window", "rule"), [(None, "query"), *((WINDOW, rule) for rule in ("query", "inclusive", "anchor"))]
)
def test_masks(backend, causal, window, rule):
    case = Case([0, 3, 4, WINDOW - 1, WINDOW, WINDOW + 1, 3 * WINDOW], causal, window, rule, kv_heads=1)
    if rule == "anchor" and backend not in ("TORCH", "TRITON"):
        with pytest.raises(BackendError, match="fixed at the anchor"):
            case.check(backend)
    else:
        case.check(backend)


@pytest.mark.parametrize("page", [16, 64, 256])
def test_page_edges(backend, page):
    Case([page - 1, page, page + 1, 2 * page], page=page, kv_heads=1).check(backend)


@pytest.mark.parametrize("window", [None, 500])
def test_a_long_context_beside_a_short_one(backend, window):
    Case([900, 2], window=window, page=64, kv_heads=1).check(backend)


def test_slots_past_the_budget_are_hidden(backend):
    Case([5, 20, 9], last_keys=[0, 2, 9]).check(backend)


def test_sinks(backend):
    Case([0, 5, 300], sinks=True).check(backend)


def test_an_8_bit_pool(backend):
    skip_without_fp8(backend)
    Case([0, 40, 300], kv_dtype=FP8).check(backend)


@pytest.mark.parametrize("backend", ["TORCH", "TRITON"])
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float32, "softcap": 2.0},
        {"dtype": torch.float16, "size": 24, "heads": 9, "kv_heads": 3, "page": 5},
        {"window": 2, "stale": torch.nan},
        {"causal": True, "block": 70, "window": 40, "stale": torch.nan},
        {"block": 1, "size": 256, "kv_heads": 4},
    ],
    ids=["softcap", "odd sizes", "window inside the block", "prefill", "wide heads"],
)
def test_what_only_our_backends_express(backend, options):
    Case([0, 7, 70], **options).check(backend)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [None, FP8])
@pytest.mark.parametrize("lengths", [[9000], [3000, 0, 700, 129, 4097, 64, 1, 2000]])
def test_at_full_size(backend, kv_dtype, lengths):
    if kv_dtype:
        skip_without_fp8(backend)
    Case(lengths, page=64, block=16, heads=32, kv_heads=8, size=128, kv_dtype=kv_dtype).check(backend)


@pytest.mark.parametrize("backend", ["TORCH", "TRITON"])
@pytest.mark.parametrize("window", [None, 3])
def test_each_node_of_a_tree_attends_as_in_a_chain_of_its_path(backend, window):
    paths = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4], [0, 1, 3, 5], [0, 1, 3, 5, 6]]
    case = Case([0, 70], True, window, block=len(paths), dtype=torch.float32)
    shape = [[len(path) - 1 for path in paths], [sum(1 << row for row in path) for path in paths]]
    layout = replace(case.layout, tree=tuple(torch.tensor([row] * 2, device=DEVICE) for row in shape))
    out = BACKENDS.find(backend)[1](case.workload).plan(case.spec, layout)(case.q, case.pool, None)
    q, kv = case.q, list(case.kv)
    for path in paths:
        case.q, case.kv = q[:, path], [torch.cat([x[:n], x[n:][path]]) for x, n in zip(kv, case.lengths, strict=True)]
        for request in range(2):
            assert error(out[request, path[-1]], case.expected(request)[-1]) < 1e-4
