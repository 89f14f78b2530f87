"""Notices a drafter whose drafts no longer pass. A broken one gives correct text, so nothing else would."""

import logging

import numpy
import torch

from dflash_engine.runtime.contract import StepInput

log = logging.getLogger(__name__)

_ROUNDS = 150
_LEAST_SHARE = 0.04
"""Of first drafts that pass. The weakest real drafters reach a quarter, and a misread one a few in a hundred."""
_GPU_STRIDE = 8


class Watchdog:
    """On a GPU it samples some steps, and reads each copy only once that has arrived, so it never waits."""

    def __init__(self, slots: int, drafts: int, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self._copies = torch.zeros(3, slots + 1, dtype=torch.long, pin_memory=on_gpu)
        self._values, self._scratch = self._copies.numpy(), slots
        self._arrived = torch.cuda.Event() if on_gpu else None
        self._counts = numpy.zeros(drafts + 2, dtype=int)
        """Rounds by the rows that they kept."""
        self._batch = self._steps = 0
        self._has_rows = self._warned = False

    def see(self, inputs: StepInput) -> None:
        self._steps += 1
        if self._warned or (self._arrived and (self._steps % _GPU_STRIDE or not self._arrived.query())):
            return
        self._tally()
        self._batch, self._has_rows = len(inputs.slots), len(inputs.row_starts) > len(inputs.slots)
        for copy, source in zip(self._copies, (inputs.slots, inputs.keep, inputs.row_starts), strict=True):
            copy[: len(source)].copy_(source, non_blocking=True)
        if self._arrived:
            self._arrived.record()

    def _tally(self) -> None:
        slots, keep, _ = self._values[:, : self._batch]
        verified = (slots < self._scratch) & (keep > 0) & (keep < len(self._counts))
        if self._has_rows:
            verified &= numpy.diff(self._values[2, : self._batch + 1]) > 1
        numpy.add.at(self._counts, keep[verified], 1)
        if (rounds := self._counts.sum()) < _ROUNDS:
            return
        shares = self._counts[:1:-1].cumsum()[::-1] / rounds
        self._counts[:], self._warned = 0, bool(shares[0] < _LEAST_SHARE)
        if self._warned:
            log.warning(
                "almost no drafts pass (by slot, over %d rounds: %s), so decoding is correct but slower than without a "
                "drafter. Likely causes are a drafter for other weights, a misread config or another chat template. "
                "To find out, run: dflash-engine inspect DRAFTER --target TARGET",
                rounds,
                " ".join(f"{share:.0%}" for share in shares),
            )
