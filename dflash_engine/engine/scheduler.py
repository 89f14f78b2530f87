"""Continuous batching: who runs in the next round, with pages reserved in both pools."""

from collections import deque
from collections.abc import Iterable
from itertools import chain, islice

from dflash_engine.cache.pages import PageAllocator
from dflash_engine.engine.proposer import Proposer
from dflash_engine.engine.request import Request


class Scheduler:
    """First come, first served. When a pool is full the newest request gives up its pages and is recomputed later."""

    def __init__(self, pages: PageAllocator, proposer: Proposer | None, max_requests: int, prefill_rows: int) -> None:
        self._pages, self._proposer, self.prefill_rows = pages, proposer, prefill_rows
        self._free_slots = list(reversed(range(max_requests)))
        self.waiting = deque[Request]()
        self.running: list[Request] = []
        self.preemptions = 0

    @property
    def rows_to_prefill(self) -> int:
        """About how many the next round will have."""
        entering = islice(self.waiting, len(self._free_slots))
        return min(sum(request.unread for request in chain(self.running, entering)), self.prefill_rows)

    def schedule(self) -> list[tuple[Request, int]]:
        """Requests with their row counts: an anchor and its drafts, or a prefill chunk. Chunks share a budget."""
        budget, work, preemptions = self.prefill_rows, [], self.preemptions
        # Preemption takes from the end of the list that this loop walks.
        for request in self.running:
            rows = request.rows(budget)
            if rows and self._make_room(request, rows):
                work.append((request, rows))
                budget -= rows if request.unread else 0
        while self.waiting and self._free_slots and budget and self.preemptions == preemptions:
            request = self.waiting[0]
            request.slot, rows = self._free_slots.pop(), request.rows(budget)
            if not self._reserve(request, rows):
                self._free(request)
                break
            self.running.append(self.waiting.popleft())
            work.append((request, rows))
            budget -= rows if request.unread else 0
        return work

    def _reserve(self, request: Request, rows: int) -> bool:
        span = request.slot, request.computed, request.computed + rows
        return self._pages.reserve(*span) and (self._proposer is None or self._proposer.drafter.reserve(*span))

    def _make_room(self, request: Request, rows: int) -> bool:
        while not self._reserve(request, rows):
            newest = self.running[-1]
            self.preempt(newest)
            if newest is request:
                return False
        return True

    def preempt(self, request: Request) -> None:
        self.remove([request])
        self.waiting.appendleft(request)
        self.preemptions += 1

    def remove(self, requests: Iterable[Request]) -> None:
        """Takes requests out, whether they run, wait or are gone already."""
        gone = set(requests)
        if any(request.slot < 0 and not request.finished for request in gone):
            self.waiting = deque(request for request in self.waiting if request not in gone)
        self.running[:] = [request for request in self.running if request not in gone]
        for request in gone:
            if request.slot >= 0:
                self._free(request)

    def _free(self, request: Request) -> None:
        self._pages.release(request.slot)
        if self._proposer is not None:
            self._proposer.forget(request.slot)
        self._free_slots.append(request.slot)
        request.rewind()
