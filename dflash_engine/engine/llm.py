"""`LLM`: a target, a drafter and continuous batching in one object."""

import sys
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch

from dflash_engine.attention.select import backend_name
from dflash_engine.checkpoints.files import Source
from dflash_engine.checkpoints.known import known_drafter
from dflash_engine.checkpoints.load import read_config
from dflash_engine.checks import check_int
from dflash_engine.devices import resolve_device, resolve_dtype
from dflash_engine.engine.build import build_engine, plan_capacity
from dflash_engine.engine.request import Request
from dflash_engine.engine.results import Result, Timings, Update
from dflash_engine.errors import UsageError
from dflash_engine.prompts import encode_chats
from dflash_engine.runtime.load import DrafterWeights, check_target
from dflash_engine.settings import SamplingParams, Speculation
from dflash_engine.target.load import eos_tokens, length_limit, load_config, load_tokenizer, load_weights
from dflash_engine.target.runner import TargetRunner

type Prompts = str | Sequence[str | Sequence[int]]
type Conversation = Sequence[Mapping[str, Any]]
type Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """The built-in host. `docs/usage.md` describes the arguments. Use it from one thread."""

    @torch.no_grad()
    def __init__(
        self,
        model: Source,
        drafter: Source | None = "auto",
        *,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        device_map: Any = None,
        attention_backend: str = "AUTO",
        speculation: Speculation | str = "auto",
        drafter_overrides: Mapping[str, Any] | None = None,
        max_num_seqs: int = 64,
        max_model_len: int | None = None,
        max_prefill_tokens: int | None = None,
        kv_cache_tokens: int | None = None,
        taps: Sequence[int] = (),
    ) -> None:
        self.speculation, self.device = Speculation.resolve(speculation), resolve_device(device)
        attention_backend = backend_name(attention_backend)
        prefill_rows = (
            (2048 if self.device.type == "cuda" else 512) if max_prefill_tokens is None else max_prefill_tokens
        )
        check_int("max_num_seqs", max_num_seqs, 1, 4096)
        check_int("max_prefill_tokens", prefill_rows, 1)
        if kv_cache_tokens is not None:
            check_int("kv_cache_tokens", kv_cache_tokens, 2)

        config = load_config(model)
        text, limit = config.get_text_config(), length_limit(config)
        if max_model_len is not None:
            check_int("max_model_len", max_model_len, 2, limit)
        self.dtype = resolve_dtype(
            dtype, config.dtype if config.dtype in (torch.bfloat16, torch.float16) else torch.float32
        )
        source = known_drafter(model) if drafter == "auto" else drafter
        drafter_config = None if source is None else read_config(source, drafter_overrides)
        if drafter_config is not None:
            check_target(drafter_config, text.hidden_size, text.vocab_size, text.num_hidden_layers)

        self.tokenizer = load_tokenizer(model)
        weights = load_weights(model, config, self.dtype, self.device, device_map)
        self.device = weights.device
        self._eos, self._vocab_size = eos_tokens(weights), text.vocab_size
        runner = TargetRunner(weights, drafter_config.target_layer_ids if drafter_config else taps, borrowed=bool(taps))
        del weights
        options: dict[str, Any] = {"attention_backend": attention_backend, "speculation": self.speculation}
        options |= {"overrides": drafter_overrides, "trees": runner.takes_trees}
        loaded = None if source is None else DrafterWeights(source, runner.parts, **options)
        capacity = plan_capacity(runner, loaded, max_num_seqs, max_model_len or limit, kv_cache_tokens, prefill_rows)
        self.max_model_len, self.engine = capacity.max_length, build_engine(runner, loaded, capacity, prefill_rows)
        self.drafter = None if self.engine.proposer is None else self.engine.proposer.drafter
        self.attention_backend = self.drafter.attention_backend if self.drafter else None

    @property
    def timings(self) -> Timings:
        return self.engine.timings

    def generate(self, prompts: Prompts, params: Params = None) -> list[Result]:
        """Continues each prompt, a string or a list of token ids. Results come in the prompts' order."""
        results = {update.index: update.result for update in self.stream(prompts, params) if update.result}
        return [results[index] for index in range(len(results))]

    def chat(
        self,
        conversations: Sequence[Conversation],
        params: Params = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Result]:
        return self.generate(self.encode_chats(conversations, chat_template_kwargs), params)

    def stream_chat(
        self,
        conversations: Sequence[Conversation],
        params: Params = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[Update]:
        return self.stream(self.encode_chats(conversations, chat_template_kwargs), params)

    def stream(self, prompts: Prompts, params: Params = None) -> Generator[Update]:
        """`generate`, a token at a time. Every prompt is checked first. Closing the iterator cancels the rest."""
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(item, SamplingParams) for item in each):
            raise UsageError(f"give one SamplingParams, or one for each of the {len(prompts)} prompts")
        if self.tokenizer is None and any(item.stop_strings for item in each):
            raise UsageError("stop strings need a tokenizer, and this target has none: use stop_token_ids")
        updates = deque[Update]()
        requests = [
            Request(index, self._encode(index, prompt), item, self.max_model_len, self._eos, self.tokenizer, updates)
            for index, (prompt, item) in enumerate(zip(prompts, each, strict=True))
        ]
        return self._run(requests, updates)

    def _run(self, requests: list[Request], updates: deque[Update]) -> Generator[Update]:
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
        return encode_chats(self.tokenizer, conversations, chat_template_kwargs)

    def _encode(self, index: int, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            if self.tokenizer is None:
                raise UsageError("this target has no tokenizer: give token ids")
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
