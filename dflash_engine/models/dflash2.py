"""DFlash2: convolutions around each sublayer, and a selector that conditions each pick on the one before."""

import torch
from torch import Tensor, nn

from dflash_engine.config import DrafterConfig
from dflash_engine.models.drafter import DraftModel
from dflash_engine.ops.plain import pair_scores
from dflash_engine.ops.types import Candidates, DraftSampling, Selection


class CandidateSelector(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.zeros(config.vocab_size, config.selector_rank))
        self.successor_codebook = nn.Parameter(torch.zeros(config.vocab_size, config.selector_rank))
        self.hidden_projection: nn.Module = nn.Linear(config.hidden_size, config.selector_rank, bias=False)


class DFlash2Model(DraftModel):
    samples_well = paired = True

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        self.candidate_selector = CandidateSelector(config)
        self.candidates = config.selector_top_k

    def select(
        self, candidates: Candidates, hidden: Tensor, anchors: Tensor, sampling: DraftSampling | None
    ) -> Selection:
        selector, (ids, scores) = self.candidate_selector, candidates
        assert ids is not None
        gates = self.ops.project(hidden.flatten(0, 1), selector.hidden_projection)
        codebooks = selector.predecessor_codebook, selector.successor_codebook
        return self.ops.walk(ids, scores, gates, self.first_draft_slot, anchors, codebooks, sampling)

    def pair_scores(self, candidates: Candidates, hidden: Tensor, anchors: Tensor) -> Tensor:
        selector, (ids, scores) = self.candidate_selector, candidates
        assert ids is not None
        gates = self.ops.settle(self.ops.project(hidden.flatten(0, 1), selector.hidden_projection), hidden)
        gates = gates.unflatten(0, hidden.shape[:2]).narrow(1, self.first_draft_slot, ids.shape[1])
        return pair_scores(ids, scores, gates, anchors, (selector.predecessor_codebook, selector.successor_codebook))
