"""What the built-in host returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

type FinishReason = Literal["stop", "length"]


@dataclass(kw_only=True)
class Result:
    prompt_token_ids: list[int]
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    """The new tokens, with the stop token."""
    finish_reason: FinishReason | None = None
    logprobs: list[dict[int, float]] | None = None
    """For each token, the target's raw log-probabilities of it and of the likeliest ones."""
    accept_lengths: list[int] = field(default_factory=list)
    """Tokens returned from each verify pass. The first token comes from the prefill."""


@dataclass(frozen=True, kw_only=True)
class Update:
    """One token of a stream."""

    index: int
    """Which prompt it answers."""
    token_id: int
    text: str
    """New text. It lags where a character or a stop string may be incomplete; the pieces join to `Result.text`."""
    drafted: bool
    result: Result | None = None
    """Set on a request's last token."""


@dataclass(kw_only=True)
class Timings:
    """Seconds since the engine started, by where they went."""

    prefill: float = 0.0
    """Whole rounds that held a prefill chunk. The rest covers the rounds that only decode."""
    draft: float = 0.0
    verify: float = 0.0
    other: float = 0.0
    rounds: int = 0


def acceptance_length(results: Iterable[Result]) -> float:
    """Tokens returned from a verify pass, with all passes pooled."""
    lengths = [length for result in results for length in result.accept_lengths]
    return sum(lengths) / len(lengths) if lengths else 1.0
