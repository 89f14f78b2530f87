"""Training text, with the target's features and likeliest tokens."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_engine.engine.llm import LLM
from dflash_engine.errors import UsageError
from dflash_engine.prompts import Messages, encode_chats
from dflash_engine.target.runner import Segment
from dflash_engine.training import store

TEACHER_TOKENS = 32
_PIECE = 64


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


def likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's best tokens, and their probabilities."""
    best = [x.float().softmax(1).topk(min(TEACHER_TOKENS, x.shape[1])) for x in logits.split(2048)]
    return torch.cat([each.indices for each in best]), torch.cat([each.values for each in best])


@torch.inference_mode()
def _read(llm: LLM, texts: Sequence[list[int]], teacher: bool) -> Iterator[list[Tensor]]:
    """For each pass, the features of its rows, and if asked their likeliest tokens and those tokens' probabilities.

    Texts are cut in pieces of one width, which share an attention call. A recurrent layer takes one piece a pass.
    """
    runner, rows = llm.engine.runner, llm.engine.scheduler.prefill_rows
    width = _PIECE if runner.takes_trees else rows
    count, padded = rows // width, runner.takes_trees and runner.device.type == "cuda"
    pieces = [(index, start) for index, text in enumerate(texts) for start in range(0, len(text), width)]
    for group in batched(pieces, count):
        segments, real, stored = [], [], {}
        for index, start in group:
            tokens = texts[index][start : start + width]
            padding = [0] * (width - len(tokens)) * padded
            real += [True] * len(tokens) + [False] * len(padding)
            tokens += padding
            segments.append(Segment(index % count, start, tokens, len(tokens) * teacher))
            stored[index] = stored.get(index, (start,))[0], start + len(tokens)
        if not all(runner.pages.reserve(index % count, *span) for index, span in stored.items()):
            raise UsageError("the documents are too long for the target's K/V pool")
        logits, features = runner.run(segments)
        assert features is not None
        columns, kept = [features], torch.tensor(real).nonzero()[:, 0].to(features.device)
        columns += likeliest(logits) if teacher else ()
        for index, (_, end) in stored.items():
            if end >= len(texts[index]):
                runner.pages.release(index % count)
        yield [x[kept] for x in columns]


def annotate(llm: LLM, documents: Sequence[Document], teacher: bool) -> list[Document]:
    """With their features, and if asked their teachers. The engine must be idle."""
    result = list(documents)
    lacking = [at for at, each in enumerate(result) if each.features is None or (teacher and each.teacher_ids is None)]
    texts = [result[at].tokens[:-1].tolist() for at in lacking]
    passes = list(_read(llm, texts, teacher))
    columns = [torch.cat(column).split([len(text) for text in texts]) for column in zip(*passes, strict=True)]
    for at, features, *taught in zip(lacking, *columns, strict=True):
        result[at] = Document(*result[at][:2], features, *(F.pad(x, (0, 0, 1, 0)) for x in taught))
    return result


def finished_document(llm: LLM, messages: Messages, template: Mapping[str, Any]) -> Document:
    """Each answer is what a rendering with it has beyond the rendering of the prompt before it."""

    def render(count: int, prompting: bool) -> list[int]:
        return encode_chats(llm.tokenizer, [messages[:count]], {**template, "add_generation_prompt": prompting})[0]

    def shared(ids: list[int]) -> int:
        return next((at for at, (a, b) in enumerate(zip(ids, tokens, strict=False)) if a != b), len(ids))

    tokens = render(len(messages), False)
    supervised = torch.zeros(len(tokens), dtype=torch.bool)
    for index, message in enumerate(messages):
        if index and message["role"] == "assistant":
            supervised[shared(render(index, True)) : shared(render(index + 1, False))] = True
    return Document(torch.tensor(tokens)[: llm.max_model_len], supervised[: llm.max_model_len])
