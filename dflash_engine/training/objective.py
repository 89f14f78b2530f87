"""The loss. Logits exist for a few blocks at a time, and their gradient is taken at once, so nothing is recomputed."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dflash_engine.models.dflash2 import DFlash2Model
from dflash_engine.models.drafter import DraftModel
from dflash_engine.models.dspark import DSparkModel
from dflash_engine.ops.plain import top_columns
from dflash_engine.training.attention import flexible_attention, plain_attention
from dflash_engine.training.batches import Batch
from dflash_engine.training.options import Training

_LOGITS = {"cpu": 2**21, "cuda": 2**27}
"""At a time, but of no fewer rows than make a product worth reading the head for."""
_LEAST_ROWS = 256


class Vocabulary(NamedTuple):
    """The tokens of one step's softmax."""

    ids: Tensor
    """Rising, with every label among them."""
    log_counts: Tensor
    """The logarithm of how many tokens each stands for."""


def sample_vocabulary(frequent: Tensor, wanted: Tensor, size: int, generator: torch.Generator) -> Vocabulary:
    """The `wanted` tokens, the first of `frequent`, which ranks all, and a sample that stands for the rest."""
    fixed, drawn = size * 3 // 4, size // 4
    rest = frequent[fixed:]
    counts = torch.zeros(len(frequent))
    counts[rest[torch.randperm(len(rest), generator=generator)[:drawn]]] = len(rest) / max(drawn, 1)
    counts[torch.cat([frequent[:fixed], wanted.flatten().cpu()])] = 1
    ids = counts.nonzero()[:, 0]
    return Vocabulary(ids.to(wanted.device), counts[ids].log().to(wanted.device))


def _targets(batch: Batch, vocabulary: Vocabulary | None) -> list[Tensor]:
    """The labels and the teacher, by the softmax's columns. A teacher's token that has no column is left out."""
    if vocabulary is None:
        return [batch.tokens[:, 1:], *(batch.teacher or ())]
    labels = torch.searchsorted(vocabulary.ids, batch.tokens[:, 1:].contiguous())
    if batch.teacher is None:
        return [labels]
    ids, probs = batch.teacher
    columns = torch.searchsorted(vocabulary.ids, ids).clamp(max=len(vocabulary.ids) - 1)
    return [labels, columns, probs * (vocabulary.ids[columns] == ids)]


class Objective(nn.Module):
    def __init__(self, model: DraftModel, embed: Tensor, head: Tensor, scales: Tensor, options: Training) -> None:
        """`scales` multiply the features, whose channels differ widely in size. Export folds them into the network."""
        super().__init__()
        self.model, self._embed, self._head, self._scales, self._options = model, embed, head, scales, options

    def hidden_states(self, batch: Batch) -> Tensor:
        """[blocks, drafts, hidden]"""
        model, config = self.model, self.model.config
        keys, values = model.context_kv(model.project(batch.features * self._scales), batch.positions)
        planner = flexible_attention if keys.is_cuda else plain_attention
        size = model.first_draft_slot + batch.labelled.shape[1]
        plans = {mask: planner(mask, batch, size) for mask in set(config.masks)}
        slots, keys, values = torch.arange(size, device=keys.device), keys.unbind(1), values.unbind(1)
        ids = torch.where(slots == 0, batch.tokens[:, :1], config.mask_token_id)
        embeddings = F.embedding(ids, self._embed).to(self._scales.dtype) * (config.input_embedding_scale or 1)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return plans[config.masks[layer]](q, k, v, keys[layer], values[layer])

        return model.block(embeddings, batch.anchors[:, None] + slots, attend)[:, model.first_draft_slot :]

    def parts(self, batch: Batch, ids: Tensor | slice) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """All that the heads read: tensors by block, given the true tokens before; and tables by token."""
        model, hidden, before = self.model, self.hidden_states(batch), batch.tokens[:, :-1]
        # Contiguous, or the head would multiply each block on its own.
        rows, tables = {"hidden": hidden.contiguous()}, {}
        if isinstance(model, DFlash2Model):
            selector = model.candidate_selector
            rows["query"] = F.embedding(before, selector.predecessor_codebook) * selector.hidden_projection(hidden)
            tables["successors"] = selector.successor_codebook[ids]
        if isinstance(model, DSparkModel):
            rows |= model.forced(hidden, before)
            tables |= {"following": model.markov_head.markov_w2.weight[ids]} if model.markov_head else {}
        return rows, tables

    def forward(self, batch: Batch, vocabulary: Vocabulary | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """A stand-in with the gradient of the summed loss; that sum; and the sum of its weights."""
        ids = slice(None) if vocabulary is None else vocabulary.ids
        (rows, tables), head = self.parts(batch, ids), self._head[ids]
        head = head if head.is_cuda else head.to(self._scales.dtype)
        given = [batch.labelled, *_targets(batch, vocabulary)]
        shared = {name: x.detach().requires_grad_() for name, x in tables.items()}
        size = -(-max(_LOGITS[head.device.type] // len(head), _LEAST_ROWS) // batch.labelled.shape[1])
        slopes, total, weight = {name: torch.zeros_like(x) for name, x in rows.items()}, 0, 0
        for first in range(0, len(batch.anchors), size):
            here = slice(first, first + size)
            own = {name: x[here].detach().requires_grad_() for name, x in rows.items()}
            loss, weights = self._loss(own | shared, head, vocabulary, *(x[here] for x in given))
            loss.backward()
            for name, x in own.items():
                assert x.grad is not None
                slopes[name][here] = x.grad
            total, weight = total + loss.detach(), weight + weights
        slopes |= {name: x.grad for name, x in shared.items() if x.grad is not None}
        stand_in = torch.stack([(x * slopes[name]).sum().float() for name, x in (rows | tables).items()]).sum()
        return stand_in, torch.as_tensor(total), torch.as_tensor(weight)

    def _loss(
        self,
        parts: dict[str, Tensor],
        head: Tensor,
        vocabulary: Vocabulary | None,
        labelled: Tensor,
        labels: Tensor,
        teacher_ids: Tensor | None = None,
        teacher: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        logits = scores = self.model.adjust(F.linear(parts["hidden"], head).to(self._scales.dtype))
        if "following" in parts:
            scores = scores + F.linear(parts["query"], parts["following"])
        log_q = (scores if vocabulary is None else scores + vocabulary.log_counts).log_softmax(2)
        picked = log_q.gather(
            2, labels[..., None] if teacher_ids is None else torch.cat([labels[..., None], teacher_ids], 2)
        )
        loss, chance = -picked[..., 0], picked[..., 0].detach().exp()
        passes = (scores.detach().argmax(2) == labels).to(loss.dtype) if "trust" in parts else chance
        if teacher is not None:
            overlap = torch.minimum(teacher, picked[..., 1:].exp()).sum(2)
            kl = (torch.xlogy(teacher, teacher) - teacher * picked[..., 1:]).sum(2)
            mixes = {"kl": kl, "tv": 1 - overlap, "ce+kl": (loss + kl) / 2, "ce+tv": 0.1 * loss + 1.8 * (1 - overlap)}
            loss, passes = mixes[self._options.loss], overlap.detach()
        if "trust" in parts:
            loss = loss + F.binary_cross_entropy_with_logits(parts["trust"].to(loss.dtype), passes, reduction="none")
        if "successors" in parts:
            loss = loss + self._selector_loss(parts, logits, labels)
        weights = self._weights(chance, labelled)
        return (loss * weights).sum(), weights.sum()

    def _selector_loss(self, parts: dict[str, Tensor], logits: Tensor, labels: Tensor) -> Tensor:
        """Among the best candidates, of which the label takes the last place if it is missing."""
        best = top_columns(logits.detach(), self.model.config.selector_top_k)
        best[..., -1] = torch.where((best == labels[..., None]).any(2), best[..., -1], labels)
        scores = logits.gather(2, best) + (F.embedding(best, parts["successors"]) * parts["query"][:, :, None]).sum(3)
        return -(scores.log_softmax(2) * (best == labels[..., None])).sum(2)

    def _weights(self, chance: Tensor, labelled: Tensor) -> Tensor:
        """Decay by slot, or D-PACE: what each slot adds to the expected length of the accepted prefix."""
        if self._options.weighting == "decay":
            slots = torch.arange(labelled.shape[1], device=labelled.device)
            return labelled * (-slots / (1 + 3 * self.model.config.block_size / 8)).exp()
        return (((1 + chance) / 2).cumprod(1) * labelled).flip(1).cumsum(1).flip(1)
