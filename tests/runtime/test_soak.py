"""A host in disorder, through the step contract. The long form: python -m tests.runtime.test_soak 100000"""

import gc
import random
import resource
import sys
from collections import Counter, deque
from dataclasses import dataclass, replace
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_engine import Capacity, StepInput
from tests.support.drafters import DFLASH2, Host, drafter_for

PAGE, PREFIX, SLOTS, PAGES = 8, 16, 16, 40
CAPACITY = Capacity(max_requests=SLOTS, max_length=48, pool_tokens=PAGES * PAGE, page_size=PAGE)
_NOISE = torch.randn(15, 48, DFLASH2.feature_size, generator=torch.Generator().manual_seed(0))
TEXTS = [torch.cat([_NOISE[12 + text % 3, :PREFIX], _NOISE[text, : 4 + 2 * text]]) for text in range(12)]
"""The features of each kind of request. Every third shares a prefix."""


@cache
def _lone_host():
    return Host(drafter_for(DFLASH2, confidence=True))


@cache
def alone(text, length):
    _lone_host().reset(0)
    out = _lone_host().step([(0, TEXTS[text][:length], length, length)])
    return out.tokens[0].tolist(), pytest.approx(out.confidence[0].tolist(), abs=1e-3)


@dataclass
class Request:
    text: int
    stored: int = 0
    pages: tuple = ()


class Soak:
    """With `host_pages`, the first request to finish a prefix leaves its pages to all later ones."""

    def __init__(self, seed, host_pages):
        self.drafter = drafter_for(DFLASH2, capacity=replace(CAPACITY, host_pages=host_pages), confidence=True)
        self.dice, self.host_pages, self.events = random.Random(seed), host_pages, Counter()
        self.running, self.waiting, self.prefixes, self.free = {}, deque(), {}, list(range(PAGES))

    def leave(self, slot, event):
        request, self.events[event] = self.running.pop(slot), self.events[event] + 1
        self.free += set(request.pages) - set(self.prefixes.get(request.text % 3, ()))
        self.drafter.reset(slot)
        if event in ("preempted", "starved"):
            self.waiting.append(request.text)

    def reserve(self, slot, request, end):
        if not self.host_pages:
            return self.drafter.reserve(slot, request.stored, end)
        if (missing := -(-end // PAGE) - len(request.pages)) > len(self.free):
            return False
        request.pages += tuple(self.free.pop(self.dice.randrange(len(self.free))) for _ in range(missing))
        return True

    def step(self):
        dice, work = self.dice, []
        for slot in dice.sample(range(SLOTS), SLOTS):
            if slot not in self.running and self.waiting and dice.random() < 0.7:
                pages = self.prefixes.get((text := self.waiting.popleft()) % 3, ())
                self.running[slot] = Request(text, PAGE * len(pages), pages)
                self.events["shared"] += bool(pages)
            if (request := self.running.get(slot)) is None:
                continue
            keep = min(dice.choice([1, 2, 4, 13, 30]), len(TEXTS[request.text]) - request.stored)
            if (fate := dice.random()) < 0.06:
                self.leave(slot, "cancelled" if fate < 0.03 else "preempted")
            elif not self.reserve(slot, request, request.stored + keep):
                self.leave(slot, "starved")
            else:
                work.append((slot, request, keep))
        if work:
            self.check(work, self.drafter.step(self.inputs(work)))

    def inputs(self, work):
        """Each request's kept rows are followed by a rejected one of NaNs, and a padding request comes last."""
        rows, tables, features = [], [], []
        for slot, request, keep in [*work, (self.drafter.scratch_slot, Request(0), 2)][:SLOTS]:
            rows.append((slot, sum(map(len, features)), keep, request.stored + keep, request.stored))
            tables.append([*request.pages, *[0] * (6 - len(request.pages))])
            features += [TEXTS[request.text][request.stored :][:keep], _NOISE[0, :1] * torch.nan]
        slots, row_starts, keep, anchors, starts = torch.tensor(rows).T.contiguous()
        paged = {"page_tables": torch.tensor(tables).int(), "starts": starts} if self.host_pages else {}
        return StepInput(
            slots=slots, features=torch.cat(features), row_starts=row_starts, keep=keep, anchors=anchors, **paged
        )

    def check(self, work, out):
        for (slot, request, keep), *drafts in zip(work, out.tokens.tolist(), out.confidence.tolist(), strict=False):
            request.stored += keep
            assert tuple(drafts) == alone(request.text, request.stored)
            if self.host_pages and request.stored >= PREFIX:
                self.prefixes.setdefault(request.text % 3, request.pages[: PREFIX // PAGE])
            if request.stored == len(TEXTS[request.text]):
                self.leave(slot, "finished")

    def serve(self, requests):
        self.waiting += self.dice.choices(range(len(TEXTS)), k=requests)
        while self.waiting or self.running:
            self.step()
        assert self.drafter.used_pages == 0
        assert sorted(self.free + [page for pages in self.prefixes.values() for page in pages]) == list(range(PAGES))


@pytest.mark.parametrize("host_pages", [False, True])
@settings(max_examples=4)
@given(st.integers())
@pytest.mark.pitfall("batch-mixing", "kv-memory")
def test_each_request_drafts_as_it_does_alone_and_no_page_is_lost(host_pages, seed):
    (soak := Soak(seed, host_pages)).serve(300)
    assert all(soak.events[event] for event in ("finished", "cancelled", "preempted", *["shared"] * host_pages))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for host_pages in (False, True):
        soak, sizes = Soak(0, host_pages), []
        for _ in range(10):
            soak.serve(int(sys.argv[1]) // 10)
            gc.collect()
            sizes.append((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024, len(gc.get_objects())))
        print(f"host_pages={host_pages}: {dict(soak.events)}; peak MiB and objects by tenth: {sizes}")
        assert sizes[-1][0] <= sizes[1][0] + 2 and sizes[-1][1] <= sizes[1][1] + 100
