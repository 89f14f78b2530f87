"""The whole step on Triton kernels, and under graphs."""

from dataclasses import replace

import pytest
import torch

from dflash_engine import Speculation
from dflash_engine.ops.fused import FusedOps
from dflash_engine.ops.plain import PLAIN
from tests.support import DEVICE, error
from tests.support.drafters import CAPACITY, CONFIGS, Host, drafter_for, script
from tests.support.tape import Tapes

PRUNED = Speculation(quantize=None, sample_drafts=True)
FAMILIES = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


@pytest.fixture(autouse=True)
def _no_warm_up(monkeypatch):
    monkeypatch.setattr(FusedOps, "row_classes", ())


def fused(config, dtype=torch.float32, precision=None, **options):
    speculation = Speculation(quantize=precision, sample_drafts=True)
    ops = FusedOps(dtype, precision)
    return drafter_for(config, dtype, DEVICE, attention_backend="TRITON", speculation=speculation, ops=ops, **options)


def live(drafter, work):
    return [index for index, item in enumerate(work) if item[0] != drafter.scratch_slot]


@pytest.mark.device
@FAMILIES
def test_kernels_draft_what_the_plain_definitions_do(config):
    ours, plain = (
        Host(fused(config, cuda_graphs=False, confidence=True)),
        Host(drafter_for(config, ops=PLAIN, speculation=PRUNED, confidence=True)),
    )
    for work, temperature in zip(script(config), (None, 1.0, 0.7, None), strict=True):
        actual, expected = (host.step(work, temperature=temperature) for host in (ours, plain))
        rows = live(plain.drafter, work)
        assert actual.tokens[rows].tolist() == expected.tokens[rows].tolist()
        assert error(actual.confidence[rows], expected.confidence[rows]) < 1e-4
        if temperature:
            assert error(actual.proposal.probs[rows], expected.proposal.probs[rows]) < 1e-4


@pytest.mark.device
@FAMILIES
@pytest.mark.parametrize("precision", [None, "int8", "fp8", "int4"])
def test_each_precision_stays_near_its_plain_definition(config, precision):
    speculation, work, hidden = Speculation(quantize=precision), script(config)[0], []
    drafters = (
        fused(config, torch.bfloat16, precision, cuda_graphs=False),
        drafter_for(config, ops=PLAIN, speculation=speculation),
    )
    for drafter in drafters:
        select = drafter.model.select
        drafter.model.select = lambda *arguments, select=select: (hidden.append(arguments[1]), select(*arguments))[1]
        Host(drafter).step(work)
    # An 8-bit input that rounds the other way differs by a quarter. Unrelated states would be 1.4 apart.
    assert error(*hidden) < (0.35 if precision in ("fp8", "int4") else 0.05)


def replays_equal_eager(config, eager, captured):
    """Requests join, pad and leave, so stale rows lie in the buffers; the first step has too many rows for a graph."""
    eager, captured = Host(eager), Host(captured)
    for index, work in enumerate(script(config) + script(config)[2:]):
        options = {"temperature": 0.8} if index % 2 else {"budget": [2] * len(work)} if index == 2 else {}
        actual, expected = captured.step(work, **options), eager.step(work, **options)
        rows = live(eager.drafter, work)
        assert actual.tokens[rows].tolist() == expected.tokens[rows].tolist()
        assert actual.lengths.tolist() == expected.lengths.tolist()
    for ours, theirs in zip(captured.drafter.pool.layers, eager.drafter.pool.layers, strict=True):
        assert error(ours[:64], theirs[:64]) < 1e-5


@FAMILIES
@pytest.mark.parametrize("kernels", ["plain", "triton"])
@pytest.mark.pitfall("graph-padding")
def test_a_recorded_step_replays_on_new_inputs(config, kernels):
    if kernels == "triton":
        config = replace(config, causal=(False,), windows=(9,), num_heads=2, num_kv_heads=1)
    pair = [fused(config, cuda_graphs=False) if kernels == "triton" else drafter_for(config, ops=PLAIN) for _ in "ab"]
    pair[1].capture(tapes := Tapes())
    replays_equal_eager(config, *pair)
    assert tapes.replays == 4


@pytest.mark.gpu
@FAMILIES
def test_our_graphs_replay_on_new_inputs(config):
    replays_equal_eager(config, fused(config, cuda_graphs=False), fused(config))


@pytest.mark.gpu
@FAMILIES
@pytest.mark.parametrize("precision", [None, "int4"])
def test_the_step_runs_inside_a_hosts_graph(config, precision):
    eager, inner = (Host(fused(config, torch.bfloat16, precision, cuda_graphs=False)) for _ in "ab")
    padding = [(CAPACITY.max_requests, *script(config)[3][0][1:])] * 2
    inputs, graph = inner.inputs(padding), torch.cuda.CUDAGraph()
    inner.drafter.step(inputs)
    with torch.cuda.graph(graph):
        out = inner.drafter.step(inputs)
    for keep in (4, 1, 3, 4, 2, 4):
        work = [(1, script(config)[3][0][1], keep, keep + 20), padding[0]]
        for name, value in vars(inner.inputs(work)).items():
            if value is not None:
                getattr(inputs, name).copy_(value)
        graph.replay()
        assert out.tokens[0].tolist() == eager.step(work).tokens[0].tolist()
