"""`DiffusionLLM`: a Fast-dLLM v2 checkpoint, read as the Qwen2 network that it is."""

from collections import deque
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import Qwen2Config

from dflash_engine.checkpoints.files import Source, read_json, require_file
from dflash_engine.checks import check_choice, check_int, check_number
from dflash_engine.devices import resolve_device
from dflash_engine.diffusion.request import Denoising, DiffusionRequest, DiffusionState
from dflash_engine.diffusion.rounds import DiffusionEngine
from dflash_engine.engine.build import plan_capacity
from dflash_engine.engine.frontend import Conversation, Frontend, Params, Prompts, results_of
from dflash_engine.engine.results import Result
from dflash_engine.engine.scheduler import Scheduler
from dflash_engine.errors import CheckpointError, UsageError, first_line
from dflash_engine.settings import MOST_REQUESTS
from dflash_engine.target.fused import can_fuse
from dflash_engine.target.load import check_sizes, eos_tokens, length_limit, load_tokenizer, load_weights
from dflash_engine.target.runner import TargetRunner

_MOST_PREFILL_BLOCKS = 1024
"""In one pass. They share its segments with the requests."""


def _read_config(source: Source) -> Any:
    raw = read_json(require_file(source, "config.json"))
    if (kind := raw.pop("model_type", None)) != "Fast_dLLM_Qwen":
        raise CheckpointError(f"{source} is no Fast-dLLM v2 checkpoint: its model_type is {kind!r}")
    check_sizes(raw, source)
    check_int("the config's bd_size", raw.setdefault("bd_size", 32), 1, 1024)
    try:
        return Qwen2Config(**{name: value for name, value in raw.items() if name not in ("auto_map", "architectures")})
    except Exception as error:  # Its validators have types of their own.
        raise CheckpointError(f"cannot read the config of {source}: {first_line(error)}") from error


def _mask_id(config: Any, tokenizer: Any, source: Source) -> int:
    found = getattr(config, "mask_token_id", None)
    if found is None and tokenizer is not None:
        found = tokenizer.get_added_vocab().get("|<MASK>|", tokenizer.mask_token_id)
    if found is None:
        raise CheckpointError(f"{source} names no mask token, in its config's mask_token_id or in its tokenizer")
    check_int("mask_token_id", found, 0, config.vocab_size - 1)
    return found


class DiffusionLLM(Frontend):
    """`docs/diffusion.md` describes the arguments. Use it from one thread."""

    @torch.no_grad()
    def __init__(
        self,
        model: Source,
        *,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        max_num_seqs: int = 64,
        max_model_len: int | None = None,
        max_prefill_tokens: int | None = None,
        kv_cache_tokens: int | None = None,
    ) -> None:
        self.device, config = resolve_device(device), _read_config(model)
        self.block_size = size = config.bd_size
        prefill_rows = self._check_sizes(max_num_seqs, max_prefill_tokens, kv_cache_tokens, size)
        prefill_blocks = min(max(prefill_rows // size, 1), _MOST_PREFILL_BLOCKS)
        limit = length_limit(config) if max_model_len is None else max_model_len
        check_int("max_model_len", limit, size, length_limit(config))
        self.dtype, self.tokenizer = self._dtype(dtype, config), load_tokenizer(model, config)
        self.mask_id = _mask_id(config, self.tokenizer, model)
        weights: Any = load_weights(model, config, self.dtype, self.device)
        if not can_fuse(weights):
            raise CheckpointError(f"{model} is quantised, or its layers are not Qwen2.5's")
        self._eos, self._vocab_size = eos_tokens(weights), config.vocab_size
        head, weights.lm_head = weights.lm_head, nn.Identity()
        runner = TargetRunner(weights, ())
        capacity = plan_capacity(runner, None, max_num_seqs, limit, kv_cache_tokens, prefill_blocks * size)
        self.max_model_len = capacity.max_length // size * size
        # Each block of a prefill is a segment of its own, so every pass has one width.
        segments = min(max_num_seqs + prefill_blocks, MOST_REQUESTS)
        runner.allocate(replace(capacity, max_requests=segments, max_step_rows=None), size, causal=False)
        runner.capture([size])
        scheduler = Scheduler(runner.pages, None, min(max_num_seqs, segments - prefill_blocks), prefill_blocks * size)
        self.engine = DiffusionEngine(runner, runner.ops.pack(head), scheduler)

    def generate(self, prompts: Prompts, params: Params = None, **options: Any) -> list[Result]:
        """`options` are those of `stream`."""
        return results_of(self.stream(prompts, params, **options))

    def chat(
        self,
        conversations: Sequence[Conversation],
        params: Params = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[Result]:
        return self.generate(self.encode_chats(conversations, chat_template_kwargs), params, **options)

    def stream(
        self,
        prompts: Prompts,
        params: Params = None,
        *,
        threshold: float = 0.95,
        sub_block_size: int = 8,
        block_cache: bool = False,
    ) -> Generator[DiffusionState]:
        """A state for each pass of each request. Closing the iterator cancels the rest."""
        check_number("threshold", threshold, 0, 1)
        check_int("sub_block_size", sub_block_size, 1)
        check_choice("block_cache", block_cache, (True, False))
        checked, states = self._checked(prompts, params), deque[DiffusionState]()
        if any(each.penalised or each.logprobs is not None for _, each in checked):
            raise UsageError("a block is not filled in order, so penalties and logprobs are not defined for it")
        rule = Denoising(self.mask_id, self.block_size, sub_block_size, threshold, block_cache)
        shared = self.max_model_len, self._eos, self.tokenizer
        requests = [
            DiffusionRequest(index, ids, each, *shared, rule=rule, states=states)
            for index, (ids, each) in enumerate(checked)
        ]
        return self._run(requests, states)
