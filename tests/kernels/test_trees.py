"""Lookup and best-first growth against loops written out afresh, and every kernel against the plain definition."""

import heapq
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dflash_engine.ops.fused import FusedTreeOps
from dflash_engine.ops.native import NativeTreeOps
from dflash_engine.ops.trees import Text, TreeOps
from dflash_engine.ops.types import DraftSampling
from dflash_engine.runtime.planner import Planner
from dflash_kernels.cpu.jit import instruction_sets
from tests.support import DEVICE

pytestmark = pytest.mark.device
PLAIN, CPU = TreeOps(), torch.device("cpu")
KINDS = {"plain": (PLAIN, DEVICE), "triton": (FusedTreeOps(), DEVICE)}
KINDS |= {isa: (NativeTreeOps(isa), CPU) for isa in instruction_sets()[:1]}


def continuation(text, count):
    def size(end):
        return next((n for n in range(16) if n > end or text[end - n] != text[-1 - n]), 16)

    longest, end = max(((size(end), end) for end in range(len(text) - 1)), default=(0, 0))
    grown = list(text)
    for step in range(count):
        grown.append(grown[end + 1 + step] if longest else -1)
    return grown[len(text) :], longest


@pytest.mark.parametrize("kind", KINDS)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=60), min_size=1, max_size=3))
def test_lookup_reads_only_its_own_request(kind, texts):
    (ops, device), history = KINDS[kind], torch.randint(3, (3, 61), dtype=torch.int32)
    for row, text in zip(history, texts, strict=False):
        row[: len(text)] = torch.tensor(text)
    slots, lengths = [*range(len(texts)), 3], [*(len(text) - 1 for text in texts), 5]
    text = Text(history.to(device), *(torch.tensor(x, device=device) for x in (slots, lengths)))
    looked, match = ops.look_up(text, 7, 60)
    assert list(zip(looked.tolist(), match.tolist(), strict=True)) == [
        *(continuation(t, 7) for t in texts),
        ([-1] * 7, 0),
    ]


def by_heap(tokens, chances, nodes, chain):
    depths, rows, columns = chances.shape
    heap, grown, parent, level, row, total = [], [], 0, 0, rows - 1, 0.0
    for node in range(1, nodes + 1):
        heap = [] if chain else heap
        for column in range(columns if level < depths else 0):
            heapq.heappush(heap, (-total - chances[level, row, column].item(), node - 1, level, column))
        if not heap:
            break
        cost, parent, level, column = heapq.heappop(heap)
        grown.append((tokens[level, column].item(), parent, math.exp(-cost)))
        level, total, row = level + 1, -cost, rows - 1 if column == columns - 1 else min(column, rows - 2)
    return grown


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rows", "nodes", "chain"), [(3, 13, False), (5, 31, False), (5, 6, True)])
def test_growth(kind, rows, nodes, chain):
    ops, device = KINDS[kind]
    tokens, chances = (
        torch.randint(99, (2, 4, 5)),
        (2 * torch.randn(2, 4, rows, 6)).log_softmax(3)[..., :5].contiguous(),
    )
    grown = ops.grow(tokens.to(device), chances.to(device), nodes, chain)
    for request in range(2):
        wanted, parents, survival = zip(*by_heap(tokens[request], chances[request], nodes, chain), strict=True)
        assert grown.tokens[request, : len(wanted)].tolist() == list(wanted)
        assert grown.parents[request].tolist() == [*parents, *range(len(wanted), nodes)]
        assert grown.survival[request].tolist() == pytest.approx([*survival, *[0] * (nodes - len(wanted))], rel=1e-4)


def state_for(paired, device, slots=3):
    return Planner(PLAIN, (slots, 3, 4, paired), 6, False, True, torch.zeros(1, 1), device).state


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "plain"])
@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("sampled", [False, True])
def test_forecasts_and_what_they_teach(kind, paired, sampled):
    ids = torch.stack([torch.randperm(6)[:4] for _ in range(9)]).view(3, 3, 4)
    pairs, slots = 2 * torch.randn(3, 3, 4 if paired else 1, 4), torch.tensor([2, 0, 1])
    pairs[2, 1, 0, 1] = torch.nan
    looked, match = torch.randint(6, (3, 6)), torch.tensor([3, 16, 0])
    looked[2], history = -1, torch.randint(6, (3, 20), dtype=torch.int32)
    history[2, 8:13], history[0, 8:11], history[1, 8:10] = looked[0, :5], ids[1, :, 1], ids[2, :2, 0]
    sampling, results = (torch.tensor([0.7, 0, 1]), slots + 5, 8 + torch.arange(6).repeat(3, 1)), []
    for ops, device in ((PLAIN, CPU), KINDS[kind]):

        def move(*tensors, device=device):
            return [x.to(device) for x in tensors]

        state = state_for(paired, device)
        noise = DraftSampling(*move(*sampling)) if sampled else None
        tokens, chances = ops.forecast(*move(ids, pairs), move(looked, match), noise, *move(slots), state)
        state.made[:3, 0], state.made[:3, 1] = 7, history[:, 7]
        text = Text(*move(history, slots, torch.tensor([14, 10, 9])))
        before, ranks = state.weights.clone(), ops.learn(text, *move(torch.tensor([7, 7, 7])), state, 0.1)
        results.append([x.cpu() for x in (tokens, chances.exp(), ranks, state.weights - before)])
    assert results[0][2][1:].tolist() == [[1, 1, 1, -1, -1, -1], [0, 0, -1, -1, -1, -1]]
    assert results[0][3].abs().max() > 0.01
    torch.testing.assert_close(*results, atol=2e-3, rtol=1e-3)


def test_calibration_finds_a_drafters_true_accuracy():
    """It is sure of its first candidate, which is right 30% of the time."""
    state, slots, ids = state_for(False, CPU, 8), torch.arange(8), torch.arange(4).expand(8, 3, 4)
    pairs, nothing = torch.tensor([9.0, 0, 0, 0]).expand(8, 3, 1, 4), (torch.full((8, 6), -1), torch.zeros(8).long())
    seen = []
    for _ in range(300):
        seen.append(PLAIN.forecast(ids, pairs, nothing, None, slots, state)[1][0, 0, -1, 0].exp())
        truth = torch.multinomial(torch.tensor([0.3, 0.1, 0.1, 0.1, 0.4]), 8, True)
        history = torch.stack([torch.zeros_like(truth), truth], 1)
        state.made[:, :2] = 0
        PLAIN.learn(Text(history, slots, torch.ones(8).long()), torch.zeros(8).long(), state, 0.01)
    assert seen[0] > 0.9
    assert abs(torch.stack(seen[100:]).mean() - 0.3) < 0.04
