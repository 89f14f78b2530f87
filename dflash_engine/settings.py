"""What a user chooses: how to sample and how to speculate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from dflash_engine.checks import check_choice, check_int, check_number
from dflash_engine.errors import UsageError

type Precision = Literal["int8", "fp8", "int4"]

BACKENDS = ("AUTO", "TORCH", "TRITON", "VANILLA", "TRTLLM", "FA4")
DTYPES = ("auto", "bfloat16", "float16", "float32")
QUANTIZE = ("auto", None, "int8", "fp8", "int4")
MOST_REQUESTS, MOST_LENGTH, MOST_POOL_TOKENS = 4096, 2**24, 2**28


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """vLLM's names and meanings. `max_tokens=None` runs to the length limit."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 256
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)
        check_int("top_k", self.top_k, -1)
        check_number("top_p", self.top_p, 0, 1, above=True)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0, above=True)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        if self.seed is not None:
            check_int("seed", self.seed, -(2**63), 2**63 - 1)
        if self.max_tokens is not None:
            check_int("max_tokens", self.max_tokens, 1)
        if self.logprobs is not None:
            check_int("logprobs", self.logprobs, 0)
        for token in self.stop_token_ids or ():
            check_int("each of stop_token_ids", token, 0)
        if not all(isinstance(text, str) and text for text in self.stop_strings):
            raise UsageError(f"stop must hold non-empty strings, not {self.stop!r}")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def greedy(self) -> bool:
        # Below this, dividing by the temperature could overflow, and the draw is the argmax anyway.
        return self.temperature < 1e-5

    @property
    def penalised(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """How to draft. No field changes the text; they change its speed."""

    shape: Literal["auto", "chain", "tree"] = "auto"
    """By default a tree wherever the host can verify one."""
    draft_tokens: int | Literal["block"] | None = None
    """Drafts a round. "block" is as many as the drafter's block gives, and None adapts to the load."""
    lookup: bool = True
    window: int | Literal["auto"] | None = "auto"
    """Context rows that the drafter attends to. None keeps the checkpoint's own windows."""
    quantize: Precision | Literal["auto"] | None = "auto"
    prune: bool = True
    """Whether a head that scores the whole vocabulary, as DSpark's does, may score only the likeliest tokens."""
    sample_drafts: bool | None = None
    """Whether a sampled request's drafts are one sampled chain, with no tree, lookup or budget.

    None does so for a family that gains by it, and only if those three are off anyway.
    """

    def __post_init__(self) -> None:
        check_choice("shape", self.shape, ("auto", "chain", "tree"))
        check_choice("quantize", self.quantize, QUANTIZE)
        check_choice("prune", self.prune, (True, False))
        check_choice("sample_drafts", self.sample_drafts, (None, True, False))
        check_choice("lookup", self.lookup, (True, False))
        if self.draft_tokens not in (None, "block"):
            check_int("draft_tokens", self.draft_tokens, 1)
        if self.window not in (None, "auto"):
            check_int("window", self.window, 1)
        if self.shape == "tree" and self.sample_drafts:
            raise UsageError("sample_drafts draws one chain, so it cannot go with shape='tree'")

    @classmethod
    def resolve(cls, choice: "Self | str") -> Self:
        """Expands the presets "auto" and "published"."""
        if isinstance(choice, cls):
            return choice
        check_choice("speculation", choice, ("auto", "published"))
        if choice == "auto":
            return cls()
        return cls(
            shape="chain",
            draft_tokens="block",
            lookup=False,
            window=None,
            quantize=None,
            prune=False,
            sample_drafts=True,
        )
