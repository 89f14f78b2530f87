"""Training text, with the target's features and likeliest tokens. The target writes the answers that are missing."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_engine.engine.llm import LLM
from dflash_engine.engine.request import Request
from dflash_engine.errors import UsageError
from dflash_engine.prompts import Messages
from dflash_engine.settings import SamplingParams
from dflash_engine.target.runner import Segment
from dflash_engine.training import store

TEACHER_TOKENS = 32
_PASS_ROWS = 512


class Document(NamedTuple):
    tokens: Tensor
    supervised: Tensor
    """bool: the tokens of answers."""
    features: Tensor | None = None
    """[tokens - 1, taps * hidden]"""
    teacher_ids: Tensor | None = None
    teacher_probs: Tensor | None = None
    """[tokens, TEACHER_TOKENS]: the target's distribution that each token follows."""

    def without_features(self) -> "Document":
        return Document(self.tokens, self.supervised)


def save_documents(path: Path, documents: Mapping[int, Document]) -> None:
    parts = {f"{index}.{name}": x for index, each in documents.items() for name, x in each._asdict().items()}
    store.save(path, {name: x for name, x in parts.items() if x is not None})


def load_documents(folder: Path) -> dict[int, Document]:
    """By the place of each one's record in the file of prompts."""
    parts = defaultdict[int, dict[str, Tensor]](dict)
    for path in sorted(folder.glob("documents-*.safetensors")):
        for key, x in store.load(path)[0].items():
            index, name = key.split(".")
            parts[int(index)][name] = x
    return {index: Document(**each) for index, each in parts.items()}


@torch.inference_mode()
def _annotate(llm: LLM, document: Document, teacher: bool) -> list[list[Tensor]]:
    runner, tokens, parts = llm.engine.runner, document.tokens[:-1].tolist(), []
    for index, chunk in enumerate(batched(tokens, _PASS_ROWS)):
        start = index * _PASS_ROWS
        runner.pages.reserve(0, start, start + len(chunk))
        logits, features = runner.run([Segment(0, start, list(chunk), len(chunk) * teacher)])
        assert features is not None
        likeliest = logits.float().softmax(1).topk(min(TEACHER_TOKENS, logits.shape[1]))
        parts.append([features.clone(), likeliest.indices, likeliest.values])
    runner.pages.release(0)
    return parts


def annotate(llm: LLM, document: Document, teacher: bool) -> Document:
    """With its features, and if asked its teacher. The engine must be idle."""
    if document.features is not None and (document.teacher_ids is not None or not teacher):
        return document
    features, ids, probs = (torch.cat(column) for column in zip(*_annotate(llm, document, teacher), strict=True))
    taught = [F.pad(x, (0, 0, 1, 0)) for x in (ids, probs)] if teacher else [None, None]
    return Document(document.tokens, document.supervised, features, *taught)


def finished_document(llm: LLM, messages: Messages, template: Mapping[str, Any]) -> Document:
    """Each answer is what a rendering with it has beyond the rendering of the prompt before it."""

    def render(count: int, prompting: bool) -> list[int]:
        return llm.encode_chats([messages[:count]], {**template, "add_generation_prompt": prompting})[0]

    def shared(ids: list[int]) -> int:
        return next((at for at, (a, b) in enumerate(zip(ids, tokens, strict=False)) if a != b), len(ids))

    tokens = render(len(messages), False)
    supervised = torch.zeros(len(tokens), dtype=torch.bool)
    for index, message in enumerate(messages):
        if index and message["role"] == "assistant":
            supervised[shared(render(index, True)) : shared(render(index + 1, False))] = True
    return Document(torch.tensor(tokens)[: llm.max_model_len], supervised[: llm.max_model_len])


def write_answers(
    llm: LLM, chats: Mapping[int, Messages], template: Mapping[str, Any], params: SamplingParams, seed: int
) -> Iterator[tuple[int, Document]]:
    """In the order that they end. Features come from the passes that wrote them, and cost nothing more."""
    prompts = dict(zip(chats, llm.encode_chats(list(chats.values()), template), strict=True))
    prompts = {index: ids for index, ids in prompts.items() if len(ids) + 2 <= llm.max_model_len}
    if not prompts:
        raise UsageError(f"no prompt is shorter than the limit of {llm.max_model_len} tokens")
    seen = defaultdict[int, list[Tensor]](list)

    def observe(request: Request, start: int, features: Tensor) -> None:
        # A preempted request starts again.
        seen[id(request.result)][:] = [*(seen[id(request.result)] if start else ()), features.cpu()]

    indices, llm.engine.observer = list(prompts), observe
    each = [replace(params, seed=seed * 2**32 + index) for index in indices]
    try:
        with closing(llm.stream(list(prompts.values()), each)) as updates:
            for update in updates:
                if result := update.result:
                    tokens = torch.tensor(result.prompt_token_ids + result.token_ids)
                    supervised = torch.arange(len(tokens)) >= len(result.prompt_token_ids)
                    yield indices[update.index], Document(tokens, supervised, torch.cat(seen.pop(id(result))))
    finally:
        llm.engine.observer = None
