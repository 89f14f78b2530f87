"""The target writes the answers that a drafter learns from."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dflash_engine.engine.llm import LLM
from dflash_engine.engine.request import Request
from dflash_engine.errors import UsageError
from dflash_engine.prompts import Messages, encode_chats
from dflash_engine.settings import SamplingParams
from dflash_engine.training.documents import Document
from dflash_engine.training.options import Training

_OPENING = SamplingParams(temperature=0.9, max_tokens=16)
_LOOP_TOKENS = 32


def before_loop(tokens: list[int]) -> list[int]:
    """Ends an answer where a stretch comes for the third time. A loop is easy to draft, and teaches nothing."""
    counts = Counter[tuple[int, ...]]()
    for end in range(_LOOP_TOKENS, len(tokens)):
        counts[stretch := tuple(tokens[end - _LOOP_TOKENS : end])] += 1
        if counts[stretch] == 3:
            return tokens[:end]
    return tokens


def write_answers(
    llm: LLM, chats: Mapping[int, Messages], template: Mapping[str, Any], options: Training, varied: bool
) -> Iterator[tuple[int, Document]]:
    """In the order that they end. Features come from the passes that wrote them, and cost nothing more.

    A `varied` answer opens with sampled tokens, which count as its prompt.
    """

    def seeded(params: SamplingParams, indices: Collection[int]) -> list[SamplingParams]:
        return [replace(params, seed=options.seed * 2**32 + index) for index in indices]

    prompts = dict(zip(chats, encode_chats(llm.tokenizer, list(chats.values()), template), strict=True))
    prompts = {index: ids for index, ids in prompts.items() if len(ids) + 2 <= llm.max_model_len}
    if not prompts:
        raise UsageError(f"no prompt is shorter than the limit of {llm.max_model_len} tokens")
    if varied:
        openings = llm.generate(list(prompts.values()), seeded(_OPENING, prompts))
        prompts = {at: each.prompt_token_ids + each.token_ids[:-1] for at, each in zip(prompts, openings, strict=True)}
    seen = defaultdict[int, list[Tensor]](list)

    def observe(request: Request, start: int, features: Tensor) -> None:
        # A preempted request starts again.
        seen[id(request.result)][:] = [*(seen[id(request.result)] if start else ()), features.cpu()]

    indices, llm.engine.observer = list(prompts), None if options.features == "online" else observe
    params = seeded(SamplingParams(temperature=options.temperature, max_tokens=options.max_tokens), indices)
    try:
        with closing(llm.stream(list(prompts.values()), params)) as updates:
            for update in updates:
                if result := update.result:
                    tokens = torch.tensor(result.prompt_token_ids + before_loop(result.token_ids))
                    supervised = torch.arange(len(tokens)) >= len(result.prompt_token_ids)
                    rows = seen.pop(id(result), None)
                    features = torch.cat(rows)[: len(tokens) - 1] if rows else None
                    yield indices[update.index], Document(tokens, supervised, features)
    finally:
        llm.engine.observer = None
