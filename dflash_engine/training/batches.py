"""A step's documents, packed into one row of context, and the blocks that are drafted in them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_engine.training.documents import Document

_FAINT = 0.01


class Batch(NamedTuple):
    features: Tensor
    """[rows, taps * hidden]: each document's, up to its last anchor."""
    positions: Tensor
    """[rows], from 0 in each document."""
    spans: list[tuple[int, int]]
    """For each document, its rows and its blocks."""
    anchors: Tensor
    """[blocks]: each one's position, rising within a document."""
    tokens: Tensor
    """[blocks, 1 + drafts]: the anchor and the labels."""
    labelled: Tensor
    """bool [blocks, drafts]. A block's labels end at the first token that is no answer's."""
    teacher: tuple[Tensor, Tensor] | None
    """Ids and probabilities [blocks, drafts, count]."""

    def likely_tokens(self) -> Tensor:
        """Those that a sampled softmax must hold. The teacher's faint ones would double its size."""
        taught = [self.teacher[0][self.teacher[1] > _FAINT]] if self.teacher else []
        return torch.cat([self.tokens.flatten(), *taught])


def choose_anchors(document: Document, most: int, grid: int | None, generator: torch.Generator) -> Tensor:
    """Up to `most` places in answers that have a label. A `grid` starts somewhere else at each visit."""
    places = (document.supervised[:-1] & document.supervised[1:]).nonzero()[:, 0]
    if grid and len(places):
        places = places[(places - places[torch.randint(len(places), (), generator=generator)]) % grid == 0]
    return places[torch.randperm(len(places), generator=generator)[:most]].sort().values


def make_batch(chosen: Sequence[tuple[Document, Tensor]], drafts: int, device: torch.device) -> Batch:
    """From documents, each with at least one anchor."""
    parts, offsets = [], torch.arange(drafts + 1)
    for document, anchors in chosen:
        assert document.features is not None
        places, rows = anchors[:, None] + offsets, int(anchors[-1])
        labelled = F.pad(document.supervised, (0, len(offsets)))[places[:, 1:]].cumprod(1).bool()
        places = places.clamp(max=len(document.tokens) - 1)
        taught = [x.to(device)[places[:, 1:]] for x in (document.teacher_ids, document.teacher_probs) if x is not None]
        features = document.features[:rows].to(device)
        parts.append([features, torch.arange(rows), anchors, document.tokens[places], labelled, *taught])
    columns = [torch.cat(column).to(device) for column in zip(*parts, strict=False)]
    features, positions, anchors, tokens, labelled, *teacher = columns
    spans = [(len(part[1]), len(part[2])) for part in parts]
    return Batch(features, positions, spans, anchors, tokens, labelled, (teacher[0], teacher[1]) if teacher else None)
