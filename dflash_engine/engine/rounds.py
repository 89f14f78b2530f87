"""One round of the built-in host: verify and prefill in one target pass, then one draft step."""

import signal
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from threading import current_thread, main_thread
from time import perf_counter

import torch
from torch import Tensor

from dflash_engine.engine.proposer import Proposer
from dflash_engine.engine.request import Request
from dflash_engine.engine.results import Timings
from dflash_engine.engine.scheduler import Scheduler
from dflash_engine.sampling.logits import top_logprobs
from dflash_engine.speculation.tree import NO_DRAFTS
from dflash_engine.speculation.verify import verify
from dflash_engine.target.runner import Segment, TargetRunner


@contextmanager
def _interrupt_held() -> Generator[None]:
    """Ctrl-C waits for the end, so that no page or token is left half recorded. A second one does not wait."""
    if current_thread() is not main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, signal.default_int_handler))
    try:
        yield
    finally:
        if signal.signal(signal.SIGINT, signal.default_int_handler) is signal.default_int_handler:
            raise KeyboardInterrupt


class Engine:
    def __init__(self, runner: TargetRunner, proposer: Proposer | None, scheduler: Scheduler) -> None:
        self.runner, self.proposer, self.scheduler = runner, proposer, scheduler
        self.timings = Timings()
        self.observer: Callable[[list[Request], list[Segment], Sequence[Tensor], Tensor], None] | None = None
        """Is shown each pass: its requests, their segments, the features of their committed rows, and the logits."""

    @torch.inference_mode()
    def round(self) -> None:
        try:
            with _interrupt_held():
                self._round()
        except BaseException:
            # Stored K/V may be ahead of the tokens or behind them. The tokens are the truth, so start again from them.
            self.scheduler.remove([request for request in self.scheduler.running if request.finished])
            for request in reversed(list(self.scheduler.running)):
                self.scheduler.preempt(request)
            raise

    def _round(self) -> None:
        started, scheduler, proposer = perf_counter(), self.scheduler, self.proposer
        if proposer is not None:
            decoding = [request for request in scheduler.running if not request.unread]
            trees = proposer.share([request.tree for request in decoding], scheduler.rows_to_prefill)
            for request, tree in zip(decoding, trees, strict=True):
                request.tree = tree
        # Decodes first and by width, so that they share attention calls.
        work = sorted(scheduler.schedule(), key=lambda item: (item[0].unread > 0, item[1]))
        requests, segments = [request for request, _ in work], [_segment(*item) for item in work]
        prefills = any(request.unread for request in requests)

        verifying = perf_counter()
        logits, features = self.runner.run(segments)
        paths = self._commit(requests, segments, logits)
        self.runner.commit(segments, paths)
        drafting = perf_counter()
        if features is not None:
            kept = _kept_features(segments, paths, features)
            if self.observer is not None:
                self.observer(requests, segments, kept, logits)
            if proposer is not None:
                # A pass that picks no token has not waited for the device.
                if len(logits):
                    proposer.verified(len(features), drafting - verifying, prefills)
                _draft(proposer, requests, kept)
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

    def _commit(self, requests: list[Request], segments: list[Segment], logits: Tensor) -> list[list[int]]:
        """Emits each request's tokens. Returns which of its rows are now context."""
        cases = [request.case() for request, segment in zip(requests, segments, strict=True) if segment.logit_rows]
        outcomes = iter(verify(logits, cases, self.runner.ops) if cases else ())
        paths, first = [], 0
        for request, segment in zip(requests, segments, strict=True):
            path, prefill = list(range(len(segment.tokens))), request.unread > 0
            if segment.logit_rows:
                (rows, tokens), count = next(outcomes), request.params.logprobs
                logprobs = [] if count is None else top_logprobs(logits[first:][rows], tokens, count)
                emitted = request.emit(tokens, logprobs)
                path, first = path if prefill else rows[:emitted], first + segment.logit_rows
            request.computed += len(path)
            request.tree = NO_DRAFTS
            paths.append(path)
        return paths


def _kept_features(segments: list[Segment], paths: list[list[int]], features: Tensor) -> Sequence[Tensor]:
    starts = accumulate((len(segment.tokens) for segment in segments), initial=0)
    rows = [start + row for start, path in zip(starts, paths, strict=False) for row in path]
    kept = features.clone() if len(rows) == len(features) else features[rows]
    return kept.split([len(path) for path in paths])


def _draft(proposer: Proposer, requests: list[Request], kept: Sequence[Tensor]) -> None:
    for request, part in zip(requests, kept, strict=True):
        proposer.keep(request.slot, part)
    if reading := [request for request in requests if request.unread and not request.finished]:
        proposer.store([request.wish() for request in reading])
    if ready := [request for request in requests if not request.unread and not request.finished]:
        coupled = not proposer.drafter.samples_drafts
        for request, tree in zip(ready, proposer.propose([request.wish(coupled) for request in ready]), strict=True):
            request.tree = tree


def _segment(request: Request, rows: int) -> Segment:
    start = request.computed
    if not request.unread:
        return Segment.of_tree(request.slot, start, request.tokens[-1], request.tree)
    # A resumed request has its next token already.
    first_token = rows == request.unread and not request.result.token_ids
    return Segment(request.slot, start, request.tokens[start : start + rows], int(first_token))
