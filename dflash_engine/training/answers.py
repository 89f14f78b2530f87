"""The target writes the answers that a drafter learns from."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_engine.engine.llm import LLM
from dflash_engine.engine.request import Request
from dflash_engine.engine.results import Result
from dflash_engine.errors import UsageError
from dflash_engine.prompts import Messages, encode_chats
from dflash_engine.settings import SamplingParams
from dflash_engine.target.runner import Segment
from dflash_engine.training.documents import Document, likeliest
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


class _Recorder:
    """Keeps what the passes that write answers show, so that no pass is repeated."""

    def __init__(self, teacher: bool) -> None:
        self._teacher = teacher
        self._features, self._taught = defaultdict[int, list[Tensor]](list), defaultdict[int, list[Any]](list)

    def __call__(
        self, requests: list[Request], segments: list[Segment], kept: Sequence[Tensor], logits: Tensor
    ) -> None:
        taught = zip(*(x.cpu() for x in likeliest(logits)), strict=True) if self._teacher else iter(())
        parts = torch.cat(list(kept)).cpu().split([len(part) for part in kept])
        for request, segment, features in zip(requests, segments, parts, strict=True):
            rows = self._features[id(request.result)]
            if not segment.start:  # A preempted request starts again.
                rows.clear()
            rows.append(features)
            self._taught[id(request.result)] += islice(taught, segment.logit_rows)

    def document(self, result: Result) -> Document:
        tokens, first = (
            torch.tensor(result.prompt_token_ids + before_loop(result.token_ids)),
            len(result.prompt_token_ids),
        )
        rows, taught = self._features.pop(id(result), None), self._taught.pop(id(result), ())
        teacher = [F.pad(torch.stack(x), (0, 0, first, 0))[: len(tokens)] for x in zip(*taught, strict=True)]
        features = torch.cat(rows)[: len(tokens) - 1] if rows else None
        return Document(tokens, torch.arange(len(tokens)) >= first, features, *teacher)


def write_answers(
    llm: LLM, chats: Mapping[int, Messages], template: Mapping[str, Any], options: Training, varied: bool
) -> Iterator[tuple[int, Document]]:
    """In the order that they end.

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
    recorder, indices = _Recorder(options.loss != "ce"), list(prompts)
    llm.engine.observer = None if options.features == "online" else recorder
    params = seeded(SamplingParams(temperature=options.temperature, max_tokens=options.max_tokens), indices)
    try:
        with closing(llm.stream(list(prompts.values()), params)) as updates:
            for update in updates:
                if result := update.result:
                    yield indices[update.index], recorder.document(result)
    finally:
        llm.engine.observer = None
