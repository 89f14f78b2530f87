"""Which slot holds which page. Host-side bookkeeping only: it never reads the device."""

import heapq
from collections import deque

import torch

from dflash_engine.cache.pool import KVPool, PageGroup


class _GroupPages:
    def __init__(self, group: PageGroup, slots: int) -> None:
        self.group = group
        # A heap, so that the lowest pages are reused and untouched memory stays untouched.
        self.free = list(range(group.scratch_page))
        self.held: list[deque[int]] = [deque() for _ in range(slots)]
        self.first = [0] * slots
        """The table column of each slot's first held page."""

    def missing(self, slot: int, end: int) -> int:
        return max(0, -(-end // self.group.page_size) - self.first[slot] - len(self.held[slot]))

    def grow(self, slot: int, end: int) -> None:
        if count := self.missing(slot, end):
            pages = [heapq.heappop(self.free) for _ in range(count)]
            column = self.first[slot] + len(self.held[slot])
            self.held[slot].extend(pages)
            values = torch.tensor(pages, dtype=torch.int32)
            self.group.tables[slot, column : column + count].copy_(values, non_blocking=True)

    def drop(self, slot: int, count: int) -> None:
        """Returns the slot's oldest `count` pages."""
        first, count = self.first[slot], min(count, len(self.held[slot]))
        if count > 0:
            self.group.tables[slot, first : first + count].fill_(self.group.scratch_page)
            self.first[slot] += count
            for _ in range(count):
                heapq.heappush(self.free, self.held[slot].popleft())


class PageAllocator:
    def __init__(self, pool: KVPool) -> None:
        self._shape = pool.shape
        self._groups = [_GroupPages(group, pool.shape.slots) for group in pool.groups]

    def reserve(self, slot: int, stored: int, end: int) -> bool:
        """Gives `slot` pages for its first `end` rows, and takes back those that left a window.

        The slot holds at least `stored` rows. If the pool is too full, nothing is given and the result is False.
        """
        end = min(end, self._shape.max_length)
        for pages in self._groups:
            if (reach := pages.group.kind.reach) is not None:
                oldest = min(stored, self._shape.max_length) - reach
                pages.drop(slot, oldest // self._shape.page_size - pages.first[slot])
        if any(pages.missing(slot, end) > len(pages.free) for pages in self._groups):
            return False
        for pages in self._groups:
            pages.grow(slot, end)
        return True

    def release(self, slot: int) -> None:
        for pages in self._groups:
            pages.drop(slot, len(pages.held[slot]))
            pages.first[slot] = 0

    @property
    def used_pages(self) -> int:
        return sum(pages.group.scratch_page - len(pages.free) for pages in self._groups)
