"""DSpark: a Markov head biases each slot by the token before it, and a confidence head says whether it will pass."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dflash_engine.config import DrafterConfig
from dflash_engine.models.drafter import DraftModel
from dflash_engine.models.layers import Dense
from dflash_engine.ops.plain import Ops, markov_query, parent_ids
from dflash_engine.ops.types import Candidates, DraftSampling, Markov, Selection
from dflash_engine.settings import Precision


class MarkovHead(Dense):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        rank, hidden, kind = config.markov_rank, config.hidden_size, config.markov_head_type
        self.markov_w1 = nn.Embedding(config.vocab_size, rank)
        self.markov_w2 = nn.Embedding(config.draft_vocab_size or config.vocab_size, rank)
        self.gate_proj = nn.Linear(hidden + rank, rank) if kind == "gated" else None
        self.joint_proj = nn.Linear(2 * rank + hidden, 3 * rank) if kind == "rnn" else None


class ConfidenceHead(Dense):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.proj = nn.Linear(inputs, 1)


class DSparkModel(DraftModel):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        self.markov_head = MarkovHead(config) if config.markov_rank else None
        inputs = config.hidden_size + config.markov_rank * config.confidence_head_with_markov
        self.confidence_head = ConfidenceHead(inputs) if config.confidence_head else None
        self._frozen_parts: tuple[Markov | None, Tensor | None, Tensor | None] | None = None
        if config.markov_rank:
            self.candidates, self.samples_well, self.paired = None, True, True

    def _parts(self) -> tuple[Markov | None, Tensor | None, Tensor | None]:
        """The walk's weights; and the weight and bias of all that both heads take from the hidden state."""
        head, hidden, mixer, trust = self.markov_head, self.config.hidden_size, None, None
        rows: list[Tensor] = []
        biases: list[Tensor] = []
        if head and (layer := head.gate_proj or head.joint_proj):
            first = 0 if head.gate_proj else layer.in_features - hidden
            rows.append(layer.weight[:, first : first + hidden])
            biases.append(layer.bias)
            mixer = (layer.weight[:, :first] if first else layer.weight[:, hidden:]).contiguous()
        if self.confidence_head:
            layer = self.confidence_head.proj
            rows.append(layer.weight[:, :hidden])
            biases.append(layer.bias)
            trust = layer.weight[0, hidden:].clone() if layer.in_features > hidden else None
        kind = self.config.markov_head_type
        walk = Markov(kind, head.markov_w1.weight, head.markov_w2.weight, mixer, trust, self.d2t) if head else None
        return (walk, torch.cat(rows), torch.cat(biases)) if rows else (walk, None, None)

    def freeze(self, ops: Ops, precision: Precision | None = None) -> None:
        super().freeze(ops, precision)
        self._frozen_parts = self._parts()

    def _drive(self, hidden: Tensor, drafts: int) -> tuple[Markov | None, Tensor | None, Tensor | None]:
        """The walk's weights, all that the heads take from the hidden states, and the mixer's part of that."""
        walk, weight, bias = self._frozen_parts or self._parts()
        if weight is None:
            return walk, None, None
        drive = F.linear(hidden.narrow(1, self.first_draft_slot, drafts), weight, bias).float()
        return walk, drive, None if walk is None or walk.mixer is None else drive[..., : len(walk.mixer)]

    def forced(self, hidden: Tensor, before: Tensor) -> dict[str, Tensor]:
        """For training, given the true token `before` each draft: the Markov query and the confidence's logit."""
        walk, drive, driven = self._drive(F.pad(hidden, (0, 0, self.first_draft_slot, 0)), hidden.shape[1])
        parts = {} if drive is None or self.confidence_head is None else {"trust": drive[..., -1]}
        if walk is not None:
            codes, queries = F.embedding(before, walk.previous).float(), []
            state = torch.zeros_like(codes[:, 0])
            for slot, code in enumerate(codes.unbind(1)):
                query, state = markov_query(walk, code, state, None if driven is None else driven[:, slot])
                queries.append(query)
            parts["query"] = torch.stack(queries, 1)
            if walk.trust is not None:
                parts["trust"] = parts["trust"] + codes @ walk.trust.float()
        return parts

    def pair_scores(self, candidates: Candidates, hidden: Tensor, anchors: Tensor) -> Tensor:
        """An rnn head's state is taken along each slot's first candidate."""
        (ids, scores), tokens = candidates, self.target_ids(candidates.ids)
        walk, _, driven = self._drive(hidden, scores.shape[1])
        if walk is None or ids is None or tokens is None:
            return super().pair_scores(candidates, hidden, anchors)
        codes = walk.previous[parent_ids(tokens, anchors, len(walk.previous))].float()
        states = torch.zeros_like(codes) if walk.kind == "rnn" else codes
        for slot in range(1, ids.shape[1]) if walk.kind == "rnn" and driven is not None else ():
            before = (
                codes[:, slot - 1, :1],
                states[:, slot - 1, :1],
                None if driven is None else driven[:, slot - 1, None],
            )
            states[:, slot] = markov_query(walk, *before)[1]
        queries = markov_query(walk, codes, states, None if driven is None else driven[:, :, None])[0]
        return queries @ walk.following[ids].float().mT + scores[:, :, None]

    def select(
        self, candidates: Candidates, hidden: Tensor, anchors: Tensor, sampling: DraftSampling | None
    ) -> Selection:
        walk, drive, driven = self._drive(hidden, candidates.scores.shape[1])
        if walk is None:
            chosen = super().select(candidates, hidden, anchors, sampling)
        else:
            chosen = self.ops.markov_walk(candidates, driven, anchors, walk, sampling)
        if drive is None or self.confidence_head is None:
            return chosen
        logits = drive[..., -1] if chosen.confidence is None else drive[..., -1] + chosen.confidence
        return chosen._replace(confidence=logits.sigmoid())
