"""How many drafts to verify, and whether to draft at all, from what rounds have cost on this machine."""

from collections.abc import Callable, Sequence

import numpy

from dflash_engine.speculation.tree import Tree

_FIRST_STEPS, _FIRST_DRAFTS = 3, 16
"""Come wherever drafts could pay, so that the chances are calibrated and the watchdog has something to go on."""
_GOOD_CHANCE, _LARGE_PASS = 0.85, 256
_PROBE_SHARE = 0.012
"""Of the time without drafts, what is spent on finding out whether they would pay again."""


class Costs:
    """Seconds by size. A shared factor follows the machine's pace and the contexts' lengths, so old points hold."""

    def __init__(self) -> None:
        self._points: dict[int, list[float]] = {}
        """For each range of sizes: the mean size, its cost before the factor, and how often it was seen."""
        self._pace = 1.0

    def record(self, size: int, seconds: float) -> None:
        point = self._points.setdefault(round(4 * numpy.log2(size)), [size, numpy.inf, 0])
        point[2] += 1
        if point[2] <= 3:  # The first passes of a size also record or compile.
            point[:2] = size, min(point[1], seconds / self._pace)
            return
        surprise = min(max(seconds / (self._pace * point[1]), 0.7), 1.3)
        self._pace *= surprise**0.1
        point[:2] = point[0] + 0.1 * (size - point[0]), point[1] * surprise**0.1

    @property
    def known(self) -> list[list[float]]:
        """The points that have been seen enough."""
        return sorted(point for point in self._points.values() if point[2] > 1)

    def __call__(self, sizes: numpy.ndarray) -> numpy.ndarray:
        """Sizes that have not been seen enough are guessed cheap, so that they are tried."""
        if not (points := self.known):
            return numpy.full(len(sizes), 1e-9)
        known, costs, _ = numpy.array(points).T
        costs = numpy.minimum.accumulate(costs[::-1])[::-1] * self._pace
        # Beyond the largest size, cost is guessed to grow a little slower than it did up to there, but not for far.
        half = max(known[-1] / 2, known[0])
        growth = (
            numpy.log(costs[-1] / numpy.interp(half, known, costs)) / numpy.log(known[-1] / half)
            if half < known[-1]
            else 0.3
        )
        below, above = (sizes / known[0]).clip(max=1), (sizes / known[-1]).clip(min=1)
        return (
            numpy.interp(sizes, known, costs) * below**0.4 * above ** (0.8 * min(growth, 1)) * (above / 3).clip(min=1)
        )


class Budget:
    def __init__(self, widths: Callable[[int], Sequence[int] | None], draft_rows: float = 0.0) -> None:
        """`widths` gives the rows that each of so many requests may have, all alike; or None if they may differ.

        One request's draft has as much arithmetic as `draft_rows` rows of the target.
        """
        self.verify, self.draft, self._widths, self._draft_rows = Costs(), Costs(), widths, draft_rows
        self._gain = self._credit = 0.0
        """What drafting has lately saved, as a share of a plain round; and the seconds set aside for a probe."""
        self._steps, self._drafts, self._probing = 0, 0, False
        self._row_seconds: list[float] = []
        """The two best paces of large passes. The first of all may have compiled, so one alone says nothing."""

    def prefilled(self, rows: int, seconds: float) -> None:
        if rows >= _LARGE_PASS:
            self._row_seconds = sorted([*self._row_seconds, seconds / rows])[:2]

    def wants_drafts(self, requests: int) -> bool:
        # Plain rounds come first, as the measure of all others.
        if not self.verify.known:
            return False
        early = self._steps < _FIRST_STEPS or self._drafts < _FIRST_DRAFTS
        if self._gain <= 0:
            size = numpy.array([requests])
            plain, row = self.verify(size)[0], requests * self._row_seconds[0] if len(self._row_seconds) > 1 else 0.0
            # Under a load that is bound by arithmetic, not even a good drafter can pay.
            widths = numpy.arange(1, 9)
            hope = (
                (_GOOD_CHANCE ** (widths - 1)).cumsum()
                * plain
                / ((widths * row).clip(min=plain) + self._draft_rows * row)
            )
            if not early or hope[1:].max() <= 1:
                self._credit += _PROBE_SHARE * plain
                self._probing = bool(self._credit >= max(self.draft(size)[0], self._draft_rows * row))
                self._credit *= not self._probing
                return self._probing
        self._steps, self._drafts = self._steps + 1, self._drafts + requests
        return True

    def share(self, trees: Sequence[Tree], other_rows: int = 0) -> list[int]:
        """The nodes of each tree to verify: those of the batch, best first, that give most tokens a second."""
        requests, most = len(trees), max((len(tree.tokens) for tree in trees), default=0)
        if not most:
            return [0] * requests
        chances = numpy.zeros((requests, most))
        for row, tree in zip(chances, trees, strict=True):
            row[: len(tree.survival)] = tree.survival
        if (widths := self._widths(requests)) is None:
            order = numpy.argsort(-chances, axis=None, kind="stable")[: numpy.count_nonzero(chances)]
            nodes, passing = numpy.arange(len(order) + 1), numpy.append(0, chances.flat[order].cumsum())
        else:
            each = numpy.array([width - 1 for width in widths if width <= min(len(tree.tokens) for tree in trees) + 1])
            nodes, passing = each * requests, numpy.append(0, chances.sum(0).cumsum())[each]
        verifying = self.verify(nodes + requests + other_rows)
        seconds = verifying + self.draft(numpy.array([requests]))
        best = int(((requests + passing) / seconds).argmax())
        if not other_rows:
            gain = 1 + passing[best] / requests - seconds[best] / verifying[0]
            # A larger batch is a larger sample.
            self._gain += (0.5 if self._probing else min(0.08 * requests, 0.5)) * (gain - self._gain)
            self._probing = False
        if widths is None:
            return numpy.bincount(order[:best] // most, minlength=requests).tolist()
        return [int(each[best])] * requests
