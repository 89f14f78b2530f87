"""`LLM`: a target, a drafter and continuous batching in one object."""

from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import torch

from dflash_engine.attention.select import backend_name
from dflash_engine.checkpoints.files import Source
from dflash_engine.checkpoints.known import known_drafter
from dflash_engine.checkpoints.load import read_config
from dflash_engine.checks import check_int
from dflash_engine.devices import resolve_device
from dflash_engine.engine.build import build_engine, plan_capacity
from dflash_engine.engine.frontend import Conversation, Frontend, Params, Prompts, results_of
from dflash_engine.engine.request import Request
from dflash_engine.engine.results import Result, Timings, Update
from dflash_engine.runtime.load import DrafterWeights, check_target
from dflash_engine.settings import Speculation
from dflash_engine.target.load import eos_tokens, length_limit, load_config, load_tokenizer, load_weights
from dflash_engine.target.runner import TargetRunner


class LLM(Frontend):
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
        prefill_rows = self._check_sizes(max_num_seqs, max_prefill_tokens, kv_cache_tokens)

        config = load_config(model)
        text, limit = config.get_text_config(), length_limit(config)
        if max_model_len is not None:
            check_int("max_model_len", max_model_len, 2, limit)
        self.dtype = self._dtype(dtype, config)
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
        return results_of(self.stream(prompts, params))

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
        updates = deque[Update]()
        requests = [
            Request(index, ids, item, self.max_model_len, self._eos, self.tokenizer, updates)
            for index, (ids, item) in enumerate(self._checked(prompts, params))
        ]
        return self._run(requests, updates)
