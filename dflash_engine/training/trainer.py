"""The steps of training. A step's batch is a function of the seed and its number, so a run resumes exactly."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from itertools import batched

import torch
from accelerate import Accelerator
from torch import Tensor

from dflash_engine.checkpoints.files import Source
from dflash_engine.inspection.probe import Answer, score
from dflash_engine.models.drafter import DraftModel
from dflash_engine.runtime.contract import Target
from dflash_engine.runtime.load import DrafterWeights
from dflash_engine.training.batches import choose_anchors, make_batch
from dflash_engine.training.documents import Document
from dflash_engine.training.network import feature_scales, rank_tokens
from dflash_engine.training.objective import Objective, sample_vocabulary
from dflash_engine.training.optimizer import Optimizer
from dflash_engine.training.options import Training

_PASS_ROWS = {"cpu": 2**10, "cuda": 2**15}
"""Of blocks, unless one document has more. A larger step takes several passes, so its memory does not grow."""


def _generator(*keys: int) -> torch.Generator:
    return torch.Generator().manual_seed(hash(keys) % 2**63)


@lru_cache(2)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    return torch.randperm(count, generator=_generator(seed, -2, epoch)).tolist()


class Trainer:
    def __init__(
        self,
        model: DraftModel,
        target: Target,
        documents: Sequence[Document],
        annotate: Callable[[Sequence[Document]], list[Document]],
        options: Training,
        accelerator: Accelerator,
    ) -> None:
        """Every document has an anchor. `annotate` gives them their features."""
        assert isinstance(target.embed, Tensor) and target.head_weight is not None
        self._target, self._documents, self._annotate = target, documents, annotate
        self._options, self._accelerator, self.model = options, accelerator, model.to(target.device)
        sample = [each.features.to(target.device) for each in annotate(documents[:16]) if each.features is not None]
        self._scales = feature_scales(sample)
        if options.init:
            self.model.get_parameter("fc.weight").data /= self._scales
        self._ranked = rank_tokens([each.tokens[each.supervised] for each in documents], target.vocab_size)
        tables = target.embed, target.head_weight[: target.vocab_size]
        self.objective = accelerator.prepare(Objective(self.model, *tables, self._scales, options))
        self.optimizer = Optimizer(self.model, options)

    def _blocks(self, step: int, progress: float) -> tuple[int, int]:
        """The drafts of a block, and the most blocks of a document.

        A late slot counts only if all before it pass, so rows teach more as early slots. Every fourth step is whole.
        """
        options, config = self._options, self.model.config
        drafts = config.block_size // 2 - self.model.first_draft_slot
        if progress < options.short_blocks and step % 4 and drafts > 0:
            return drafts, 2 * options.anchors
        return config.draft_tokens, options.anchors

    def backward(self, step: int, progress: float) -> Tensor:
        """Leaves the gradient of the step's mean loss, which does not depend on how many processes share it."""
        options, accelerator, count = self._options, self._accelerator, len(self._documents)
        (drafts, most), chosen = self._blocks(step, progress), []
        size = self.model.first_draft_slot + drafts
        grid = size if options.scheme == "grid" else None
        for place in range(step * options.documents, (step + 1) * options.documents):
            if place % accelerator.num_processes == accelerator.process_index:
                document = self._documents[_order(options.seed, place // count, count)[place % count]]
                chosen.append((document, choose_anchors(document, most, grid, _generator(options.seed, place))))
        passes, sums = list(batched(chosen, max(_PASS_ROWS[self._target.device.type] // (most * size), 1))), []
        for some in passes:
            with nullcontext() if some is passes[-1] else accelerator.no_sync(self.objective):
                sums.append(self._accumulate(some, drafts, _generator(options.seed, -3, step)))
        loss, weight = accelerator.reduce(torch.stack(sums).sum(0), "mean")
        for x in self.model.parameters():
            if x.grad is not None:
                x.grad /= weight
        return loss / weight

    def _accumulate(self, chosen: Sequence[tuple[Document, Tensor]], drafts: int, generator: torch.Generator) -> Tensor:
        """Adds the gradient of these blocks' summed loss. Returns that sum, and the sum of its weights."""
        documents, anchors = zip(*chosen, strict=True)
        batch = make_batch(list(zip(self._annotate(documents), anchors, strict=True)), drafts, self._target.device)
        size, vocabulary = self._options.softmax, None
        if 0 < size < len(self._ranked):
            vocabulary = sample_vocabulary(self._ranked, batch.likely_tokens(), size, generator)
        with torch.enable_grad(), torch.autocast("cuda", torch.bfloat16, batch.tokens.is_cuda):
            stand_in, *sums = self.objective(batch, vocabulary)
        stand_in.backward()
        return torch.stack(sums)

    def servable(self) -> DraftModel:
        """A copy that takes the target's features as they are."""
        model = copy.deepcopy(self.model).requires_grad_(False)
        model.get_parameter("fc.weight").mul_(self._scales)
        longest = max(len(each.tokens) for each in self._documents)
        if not self._options.init or model.config.trained_length:
            model.config = replace(model.config, trained_length=max(longest, model.config.trained_length or 0))
        return model

    def tau(self, documents: Sequence[Document]) -> float:
        return published_tau(self.servable(), self._target, self._annotate(documents))


def published_tau(drafter: DraftModel | Source, target: Target, documents: Sequence[Document]) -> float:
    """In the serving path, from each document's first answer on. The documents have their features."""
    weights, answers = DrafterWeights(drafter, target, speculation="published"), []
    taps = weights.model.config.target_layer_ids
    for tokens, supervised, features, *_ in documents:
        assert features is not None
        states = features.to(target.device).unflatten(1, (len(taps), -1))
        answers.append(Answer(tokens.to(target.device), int(supervised.int().argmax()), states))
    return score(weights, answers, taps, 0).tau
