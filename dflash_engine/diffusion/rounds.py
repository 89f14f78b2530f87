"""One pass for all requests, each at its own block and sub-block."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from dflash_engine.diffusion.request import DiffusionRequest, Step
from dflash_engine.engine.rounds import Engine
from dflash_engine.engine.scheduler import Scheduler
from dflash_engine.sampling.logits import sampling_scores
from dflash_engine.sampling.noise import draw
from dflash_engine.target.runner import TargetRunner


def _choose(logits: Tensor, work: Sequence[tuple[DiffusionRequest, Step]]) -> Tensor:
    """[requests, slots]: the tokens above the threshold and each request's surest, and -1 elsewhere."""
    device, width = logits.device, max(len(step.slots) for _, step in work)
    owners = [request for request, step in work for _ in step.slots]
    places = [index * width + at for index, (_, step) in enumerate(work) for at in range(len(step.slots))]
    scores = logits.float()
    scores[:, owners[0].rule.mask_id] = -math.inf
    tokens = scores.argmax(1)
    if sampled := [row for row, request in enumerate(owners) if not request.params.greedy]:
        # A slot that stays masked is drawn again, with new noise.
        keys = [
            (row, (each := owners[row]).seed, each.passes * each.rule.block_size + places[row] % width)
            for row in sampled
        ]
        rows, seeds, counters = torch.tensor(keys, device=device).T
        scores[rows] = filtered = sampling_scores(scores[rows], [owners[row].params for row in sampled])
        tokens[rows] = draw(filtered, seeds, counters)
    index, thresholds = torch.tensor(places, device=device), [[request.rule.threshold] for request, _ in work]
    confidence = scores.new_full((len(work), width), -1)
    confidence.put_(index, scores.softmax(1).gather(1, tokens[:, None]))
    surest = confidence.argmax(1, keepdim=True) == torch.arange(width, device=device)
    table = tokens.new_zeros(confidence.shape).put_(index, tokens)
    return table.where(surest | (confidence > confidence.new_tensor(thresholds)), -1)


class DiffusionEngine(Engine):
    """`runner` has no head and gives hidden states, so that `head` runs on the masked slots alone."""

    def __init__(self, runner: TargetRunner, head: Callable[[Tensor], Tensor], scheduler: Scheduler) -> None:
        super().__init__(runner, None, scheduler)
        self._head = head

    def _round(self) -> None:
        scheduled = cast(list[tuple[DiffusionRequest, int]], self.scheduler.schedule())
        work = [(request, request.step(rows)) for request, rows in scheduled]
        work.sort(key=lambda item: len(item[1].segments[0].tokens))
        self.runner.move([move for _, step in work for move in step.moves])
        hidden, _ = self.runner.run([segment for _, step in work for segment in step.segments])
        starts = accumulate((sum(len(each.tokens) for each in step.segments) for _, step in work), initial=0)
        rows = [start + row for start, (_, step) in zip(starts, work, strict=False) for row in step.rows]
        if work := [(request, step) for request, step in work if step.slots]:
            for (request, step), tokens in zip(work, _choose(self._head(hidden[rows]), work).tolist(), strict=True):
                request.fill({slot: token for slot, token in zip(step.slots, tokens, strict=False) if token >= 0})
        self.scheduler.remove([request for request, _ in work if request.finished])
