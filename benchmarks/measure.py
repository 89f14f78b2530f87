"""One timed run of the built-in host over a set of prompts."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from time import perf_counter
from typing import Any

import numpy

from dflash_engine import LLM, SamplingParams
from dflash_engine.engine.results import acceptance_length


@dataclass(kw_only=True)
class Run:
    seconds: float
    """Whole calls, prefill included."""
    tokens: int
    answers: list[list[int]] | None = None
    tau: float | None = None
    details: dict[str, Any] = field(default_factory=dict)


def median_run(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda run: run.tokens / run.seconds)[len(runs) // 2]


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    return {f"p{rank}": 1000 * float(numpy.percentile(seconds, rank)) for rank in (50, 99)} if seconds else None


def _loops(answer: list[int]) -> bool:
    """Small models repeat themselves, which flatters lookup: some 12 tokens come three times."""
    return any(count > 2 for count in Counter(tuple(answer[at : at + 12]) for at in range(len(answer) - 11)).values())


def run_engine(llm: LLM, prompts: list[list[int]], params: SamplingParams, concurrency: int) -> Run:
    """A closed loop: the engine has `concurrency` slots, and a request arrives when an earlier one ends."""
    before, started = asdict(llm.timings), perf_counter()
    arrivals, first, last, results = [started] * concurrency, {}, {}, {}
    for update in llm.stream(prompts, params):
        first.setdefault(update.index, now := perf_counter())
        if update.result:
            last[update.index], results[update.index] = now, update.result
            arrivals.append(now)
    seconds = perf_counter() - started

    spent = {name: value - before[name] for name, value in asdict(llm.timings).items()}
    answers = [results[index].token_ids for index in range(len(prompts))]
    lengths = numpy.array([length for result in results.values() for length in result.accept_lengths] or [1])
    slots = range(1, max(llm.drafter.config.draft_tokens + 1, lengths.max()) if llm.drafter else 1)
    details = {
        "acceptance_by_slot": [float((lengths > slot).mean()) for slot in slots],
        "tau_mean_of_answers": float(numpy.mean([numpy.mean(r.accept_lengths or [1]) for r in results.values()])),
        "looping_answers": sum(map(_loops, answers)),
        "tau_without_loops": acceptance_length(r for r in results.values() if not _loops(r.token_ids)),
        "round_ms": {name: 1000 * spent[name] / max(spent["rounds"], 1) for name in ("draft", "verify", "other")},
        "first_token_ms": _percentiles([first[index] - arrivals[index] for index in first]),
        "per_token_ms": _percentiles(
            [(last[i] - first[i]) / (len(a) - 1) for i, a in enumerate(answers) if len(a) > 1]
        ),
        "request_ms": _percentiles([last[index] - arrivals[index] for index in last]),
    }
    return Run(
        seconds=seconds, tokens=sum(map(len, answers)), answers=answers, tau=float(lengths.mean()), details=details
    )
