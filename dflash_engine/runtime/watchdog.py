"""Notices a drafter whose drafts no longer pass. A broken one gives correct text, so nothing else would."""

import logging

import numpy
import torch

from dflash_engine.runtime.contract import StepInput
from dflash_engine.runtime.planner import Planner

log = logging.getLogger(__name__)

_ROUNDS, _LEAST_SHARE = 150, 0.04
"""Of first drafts that pass. The weakest real drafters reach a quarter, and a misread one a few in a hundred."""
_FIRST_ROUNDS, _LEAST_OFFERED = 14, 0.15
"""A budget soon stops a useless drafter, so it is judged early too: by how often any candidate was right."""
_GPU_STRIDE = 8


class Watchdog:
    """It goes by the planner's ranks, which ignore lookup and the host's budget, or else by the rows that are kept.

    On a GPU it samples some steps, and reads each copy only once that has arrived, so it never waits.
    """

    def __init__(self, slots: int, device: torch.device, drafts: int, planner: Planner | None) -> None:
        self._ranks, self._count = (planner.ranks, planner.count) if planner else (None, 0)
        self._drafts, self._scratch, on_gpu = planner.drafts if planner else drafts, slots, device.type == "cuda"
        self._copies = torch.zeros(
            slots, 3 if self._ranks is None else self._drafts, dtype=torch.long, pin_memory=on_gpu
        )
        self._values, self._arrived = self._copies.numpy(), torch.cuda.Event() if on_gpu else None
        self._passed: list[int] = []
        self._offered: list[bool] | None = []
        self._batch = self._steps = 0
        self._warned = False

    def see(self, inputs: StepInput) -> None:
        self._steps += 1
        if self._warned or (self._arrived and (self._steps % _GPU_STRIDE or not self._arrived.query())):
            return
        self._judge(self._values[: self._batch])
        self._batch = batch = len(inputs.slots)
        if self._ranks is None:
            rows = inputs.row_starts.diff() if len(inputs.row_starts) > batch else inputs.keep + 1
            seen = torch.stack([inputs.slots, inputs.keep, rows], 1)
        else:
            seen = self._ranks[:batch, : self._drafts]
        self._copies[:batch].copy_(seen, non_blocking=True)
        if self._arrived:
            self._arrived.record()

    def _judge(self, seen: numpy.ndarray) -> None:
        sick = False
        if self._ranks is None:
            slots, keep, rows = seen.T
            verified = (slots < self._scratch) & (keep > 0) & (keep <= self._drafts + 1) & (rows > 1)
            self._passed += (keep[verified] - 1).tolist()
        else:
            seen = seen[seen[:, 0] >= 0]
            self._passed += (seen == 0).cumprod(1).sum(1).tolist()
            if self._offered is not None:
                self._offered += (seen[:, 0] < self._count).tolist()
                if len(self._offered) >= _FIRST_ROUNDS:
                    sick, self._offered = numpy.mean(self._offered) < _LEAST_OFFERED, None
        if not sick and len(self._passed) < _ROUNDS:
            return
        shares, rounds = (numpy.array(self._passed)[:, None] > numpy.arange(self._drafts)).mean(0), len(self._passed)
        self._passed, self._warned = [], bool(sick or shares[0] < _LEAST_SHARE)
        if self._warned:
            log.warning(
                "almost no drafts pass (by slot, over %d rounds: %s), so decoding is correct but gains nothing from "
                "the drafter. Likely causes are a drafter for other weights, a misread config or another chat "
                "template. To find out, run: dflash-engine inspect DRAFTER --target TARGET",
                rounds,
                " ".join(f"{share:.0%}" for share in shares),
            )
