"""One round of the built-in host: verify and prefill in one target pass, then one draft step."""

from collections.abc import Callable
from itertools import accumulate
from time import perf_counter

import torch
from torch import Tensor

from dflash_engine.engine.request import Request
from dflash_engine.engine.results import Timings
from dflash_engine.engine.scheduler import Scheduler
from dflash_engine.runtime.contract import StepInput
from dflash_engine.runtime.drafter import Drafter
from dflash_engine.sampling.logits import top_logprobs
from dflash_engine.speculation.verify import verify
from dflash_engine.target.runner import Segment, TargetRunner


class Engine:
    def __init__(
        self, runner: TargetRunner, drafter: Drafter | None, scheduler: Scheduler, drafts_for: Callable[[int], int]
    ) -> None:
        """`drafts_for` gives the drafts a request to verify when so many requests run."""
        self.runner, self.drafter, self.scheduler = runner, drafter, scheduler
        self._drafts_for = drafts_for
        self.timings = Timings()

    @torch.inference_mode()
    def round(self) -> None:
        try:
            self._round()
        except BaseException:
            # Stored K/V may be ahead of the tokens or behind them. The tokens are the truth, so start again from them.
            self.scheduler.remove([request for request in self.scheduler.running if request.finished])
            for request in reversed(list(self.scheduler.running)):
                self.scheduler.preempt(request)
            raise

    def _round(self) -> None:
        started, scheduler = perf_counter(), self.scheduler
        drafts = min((len(request.drafts) for request in scheduler.running if not request.unread), default=0)
        # Decodes first, so that they share one attention call.
        work = sorted(scheduler.schedule(drafts + 1), key=lambda item: item[0].unread > 0)
        requests, segments = [request for request, _ in work], [_segment(*item) for item in work]
        prefills = any(request.unread for request in requests)

        verifying = perf_counter()
        logits, features = self.runner.run(segments)
        kept = self._commit(requests, segments, logits)
        drafting = perf_counter()
        if self.drafter is not None and features is not None:
            self._draft(self.drafter, requests, segments, kept, features)
        drafted = perf_counter()
        scheduler.remove([request for request in requests if request.finished])

        timings, elapsed = self.timings, perf_counter() - started
        if prefills:
            timings.prefill += elapsed
        else:
            timings.rounds += 1
            timings.verify += drafting - verifying
            timings.draft += drafted - drafting
            timings.other += elapsed - (drafted - verifying)

    def _commit(self, requests: list[Request], segments: list[Segment], logits: Tensor) -> list[int]:
        """Emits each request's tokens. Returns how many of its rows are now context."""
        sampling = [pair for pair in zip(requests, segments, strict=True) if pair[1].logit_rows]
        chains = [request.chain([] if request.unread else segment.tokens[1:]) for request, segment in sampling]
        outcomes = iter(verify(logits, chains, self.runner.ops) if chains else ())
        kept, row = [], 0
        for request, segment in zip(requests, segments, strict=True):
            rows, prefill = len(segment.tokens), request.unread > 0
            if segment.logit_rows:
                tokens, count = next(outcomes), request.params.logprobs
                logprobs = [] if count is None else top_logprobs(logits[row : row + len(tokens)], tokens, count)
                emitted = request.emit(tokens, logprobs)
                rows, row = rows if prefill else emitted, row + segment.logit_rows
            request.computed += rows
            request.drafts = []
            kept.append(rows)
        return kept

    def _draft(
        self, drafter: Drafter, requests: list[Request], segments: list[Segment], kept: list[int], features: Tensor
    ) -> None:
        starts = accumulate((len(segment.tokens) for segment in segments), initial=0)
        live = [item for item in zip(requests, starts, kept, strict=False) if not item[0].finished]
        if not live:
            return
        rows = [(r.slot, start, keep, r.tokens[-1], r.remaining, r.draft_seed) for r, start, keep in live]
        slots, row_starts, keep, anchors, budget, seeds = torch.tensor(
            list(zip(*rows, strict=True)), device=features.device
        )
        requests = [request for request, _, _ in live]
        temperatures = [0.0 if request.params.greedy else request.params.temperature for request in requests]
        sampled = any(temperatures)
        inputs = StepInput(
            slots=slots,
            features=features,
            row_starts=row_starts,
            keep=keep,
            anchors=anchors,
            budget=budget,
            temperature=torch.tensor(temperatures, dtype=torch.float32, device=features.device) if sampled else None,
            seeds=seeds if sampled else None,
        )
        count = self._drafts_for(len(requests))
        if not count or all(request.unread for request in requests):
            drafter.ingest(inputs)
            return
        out = drafter.step(inputs)
        proposal = out.proposal
        for index, (request, drafts) in enumerate(zip(requests, out.tokens[:, :count].tolist(), strict=True)):
            request.drafts = drafts
            request.proposal = None
            if proposal is not None:
                request.proposal = None if proposal.ids is None else proposal.ids[index], proposal.probs[index]


def _segment(request: Request, rows: int) -> Segment:
    start = request.computed
    if not request.unread:
        return Segment(request.slot, start, [request.tokens[-1], *request.drafts[: rows - 1]], rows)
    # A resumed request has its next token already.
    first_token = rows == request.unread and not request.result.token_ids
    return Segment(request.slot, start, request.tokens[start : start + rows], int(first_token))
