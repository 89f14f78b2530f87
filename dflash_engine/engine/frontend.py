"""What `LLM` and `DiffusionLLM` share: checking a call, and running rounds until it is answered."""

import sys
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Protocol

import torch

from dflash_engine.checks import check_int
from dflash_engine.devices import resolve_dtype
from dflash_engine.engine.request import Request
from dflash_engine.engine.results import Result
from dflash_engine.engine.rounds import Engine
from dflash_engine.errors import UsageError
from dflash_engine.prompts import check_text, encode_chats
from dflash_engine.settings import MOST_POOL_TOKENS, MOST_REQUESTS, SamplingParams

type Prompts = str | Sequence[str | Sequence[int]]
type Conversation = Sequence[Mapping[str, Any]]
type Params = SamplingParams | Sequence[SamplingParams] | None


class Progress(Protocol):
    @property
    def index(self) -> int: ...

    @property
    def result(self) -> Result | None: ...


def results_of(updates: Iterable[Progress]) -> list[Result]:
    results = {update.index: update.result for update in updates if update.result}
    return [results[index] for index in range(len(results))]


class Frontend:
    tokenizer: Any
    engine: Engine
    device: torch.device
    max_model_len: int
    _vocab_size: int

    def _check_sizes(
        self, max_num_seqs: int, max_prefill_tokens: int | None, kv_cache_tokens: int | None, least_tokens: int = 2
    ) -> int:
        """Returns the prefill rows of a pass."""
        prefill_rows = (
            (2048 if self.device.type == "cuda" else 512) if max_prefill_tokens is None else max_prefill_tokens
        )
        check_int("max_num_seqs", max_num_seqs, 1, MOST_REQUESTS)
        check_int("max_prefill_tokens", prefill_rows, 1)
        if kv_cache_tokens is not None:
            check_int("kv_cache_tokens", kv_cache_tokens, least_tokens, MOST_POOL_TOKENS)
        return prefill_rows

    @staticmethod
    def _dtype(dtype: str | torch.dtype, config: Any) -> torch.dtype:
        return resolve_dtype(dtype, config.dtype if config.dtype in (torch.bfloat16, torch.float16) else torch.float32)

    def _checked(self, prompts: Prompts, params: Params) -> list[tuple[list[int], SamplingParams]]:
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(item, SamplingParams) for item in each):
            raise UsageError(f"give one SamplingParams, or one for each of the {len(prompts)} prompts")
        if self.tokenizer is None and any(item.stop_strings for item in each):
            raise UsageError("stop strings need a tokenizer, and this target has none: use stop_token_ids")
        return [(self._encode(index, prompt), each[index]) for index, prompt in enumerate(prompts)]

    def _run[U: Progress](self, requests: Sequence[Request], updates: deque[U]) -> Generator[U]:
        scheduler, unfinished = self.engine.scheduler, len(requests)
        scheduler.waiting.extend(requests)
        try:
            while unfinished:
                while not updates:
                    self.engine.round()
                update = updates.popleft()
                unfinished -= update.result is not None
                yield update
        finally:
            if not sys.is_finalizing():
                scheduler.remove(requests)

    def encode_chats(
        self, conversations: Sequence[Conversation], chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> list[list[int]]:
        """The token ids of each conversation under the chat template, ready for the answer."""
        return encode_chats(self.tokenizer, conversations, chat_template_kwargs, self.max_model_len)

    def _encode(self, index: int, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            if self.tokenizer is None:
                raise UsageError("this target has no tokenizer: give token ids")
            check_text(f"prompt {index}", prompt, self.max_model_len)
            ids = self.tokenizer.encode(prompt, verbose=False)
        else:
            ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(ids, Sequence) or not ids:
            raise UsageError(f"prompt {index} must be a string or a list of token ids, and not empty")
        if len(ids) >= self.max_model_len:
            raise UsageError(
                f"prompt {index} has {len(ids)} tokens, and the limit is {self.max_model_len} with the answer"
            )
        for token in ids:
            if not isinstance(token, Integral) or not 0 <= int(token) < self._vocab_size:
                raise UsageError(
                    f"prompt {index} holds {token!r}, which is no token id from 0 to {self._vocab_size - 1}"
                )
        return [int(token) for token in ids]
