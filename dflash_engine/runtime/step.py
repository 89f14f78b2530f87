"""One draft step as a function of tensors: fixed shapes, and no value read on the host."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_engine.attention.base import AttentionBackend, Layout
from dflash_engine.attention.paged import PagedPass
from dflash_engine.cache.pool import KVPool, PageGroup
from dflash_engine.models.drafter import DraftModel, attention_specs
from dflash_engine.models.layers import paged_mixer
from dflash_engine.ops.types import BlockShape, Candidates, DraftSampling, Lattice, Requests, StepRows
from dflash_engine.runtime.contract import Proposal, StepInput, StepOutput, Target
from dflash_engine.runtime.head import Head
from dflash_engine.runtime.planner import Planner

CANDIDATES = 16
PRUNED_CANDIDATES = 32


class DraftStep:
    def __init__(
        self,
        model: DraftModel,
        target: Target,
        head: Head,
        pool: KVPool,
        backend: AttentionBackend,
        draft_tokens: int,
        sample_drafts: bool,
        confidence: bool,
        prune: bool,
        planner: Planner | None = None,
    ) -> None:
        self.model, self.pool, self.backend = model, pool, backend
        self.draft_tokens, self.sample_drafts = draft_tokens, sample_drafts
        self._embed, self._head, self._confidence = target.embed, head, confidence
        self._ranks = target.ranks
        self._count = model.candidates or (PRUNED_CANDIDATES if prune else None)
        self._specs = attention_specs(model.config)
        self._dtype = model.norm.weight.dtype
        self._embedding_scale = model.config.input_embedding_scale or target.embedding_scale
        slots = pool.shape.slots
        self.stored = torch.zeros(slots + 1, dtype=torch.long, device=target.device)
        """Each slot's context length. The drafter counts positions itself, so a host's may start anywhere or repeat."""
        self._newest = torch.zeros(slots + 1, model.config.hidden_size, dtype=self._dtype, device=target.device)
        """Each slot's last context row, for a family that reads it."""
        self._requests = torch.arange(slots, device=target.device)
        self._shape = BlockShape(
            pool.shape.max_length, draft_tokens, model.config.mask_token_id, model.config.block_size
        )
        self.planner = planner
        self.takes_sampling = sample_drafts or planner is not None
        self._slots = range(
            model.first_draft_slot, model.first_draft_slot + (planner.drafts if planner else draft_tokens)
        )
        self._offsets = torch.arange(1, (planner.depths if planner else draft_tokens) + 1, device=target.device)

    def ingest(self, inputs: StepInput) -> StepRows:
        """Stores the context K/V of the kept rows."""
        model, config, ops = self.model, self.model.config, self.model.ops
        requests = Requests(inputs.slots, inputs.row_starts, inputs.keep, inputs.anchors, inputs.starts, inputs.budget)
        rows = ops.begin_step(requests, self.stored, self._shape, self._embed)
        if len(inputs.features):
            context = model.project(inputs.features.to(self._dtype), operand=not model.reads_lattice)
            if model.reads_lattice:
                last = context[(rows.row_starts + rows.kept - 1).clamp(0, len(context) - 1)]
                self._newest[inputs.slots] = torch.where(rows.kept[:, None] > 0, last, self._newest[inputs.slots])
            kv = model.project_kv(context)
            targets = [(group, self._tables(inputs, group)) for group in self.pool.groups]
            rotation = model.frequencies, model.rotary_scale
            ops.store_context(kv, model.k_norms, config.rms_norm_eps, *rotation, rows, targets, self._owners(inputs))
        if self.planner is not None:
            self.planner.learn(inputs, rows)
        return rows

    def __call__(self, inputs: StepInput, bound: int) -> StepOutput:
        """`bound` is at least every request's context length after this step."""
        rows = self.ingest(inputs)
        hidden = self._run_block(inputs, rows, bound)
        sampling = None
        if self.takes_sampling and inputs.temperature is not None and inputs.seeds is not None:
            sampling = DraftSampling(inputs.temperature, inputs.seeds, rows.lengths[:, None] + self._offsets)
        if self.planner is None:
            results = self._walk(inputs, hidden, sampling)
        else:
            results = self._plan(self.planner, inputs, rows, hidden, sampling, bound)
        found = {name: x for name, x in results.items() if x is not None}
        if self._ranks is not None:
            # Rounding may differ among ranks, and ranks that verify different drafts hang.
            found = dict(zip(found, self._ranks.agree(list(found.values())), strict=True))
        return StepOutput(
            tokens=found["tokens"],
            lengths=rows.drafts,
            parents=found.get("parents"),
            survival=found.get("survival"),
            proposal=Proposal(found.get("ids"), found["probs"]) if "probs" in found else None,
            confidence=found.get("confidence"),
        )

    def logits(self, inputs: StepInput, bound: int, slots: int) -> Candidates:
        hidden = self._run_block(inputs, self.ingest(inputs), bound)
        return Candidates(
            self.model.target_ids(None), self.model.adjust(self._head(hidden, self._slots[:slots], None).scores)
        )

    def _candidates(self, inputs: StepInput, hidden: Tensor, count: int | None) -> tuple[Candidates, tuple[Any, ...]]:
        """With whatever else the family reads."""
        model = self.model
        if not model.reads_lattice or count is None:
            ids, logits = self._head(hidden, self._slots, count)
            return Candidates(ids, model.adjust(logits)), ()
        found = self._head.log_probs(hidden, self._slots, count, model.adjust)
        assert found.ids is not None
        rows = F.embedding(found.ids, self._embed) if isinstance(self._embed, Tensor) else self._embed(found.ids)
        return found, (Lattice(rows.to(self._dtype), self._newest[inputs.slots]),)

    def _walk(self, inputs: StepInput, hidden: Tensor, sampling: DraftSampling | None) -> dict[str, Tensor | None]:
        """The family's own chain."""
        count = self._count
        if count == 1 and (sampling or self._confidence):
            count = None if sampling else CANDIDATES
        found, more = self._candidates(inputs, hidden, count)
        tokens, scores, confidence = self.model.select(found, hidden, inputs.anchors, sampling, *more)
        results: dict[str, Tensor | None] = {"tokens": tokens}
        if sampling is not None:
            ids = self.model.target_ids(found.ids)
            results |= {
                "ids": None if ids is None else ids.expand_as(scores),
                "probs": sampling.scale(scores).softmax(-1),
            }
        if self._confidence:
            results["confidence"] = (scores.softmax(-1).amax(-1) if confidence is None else confidence).nan_to_num()
        return results

    def _plan(
        self,
        planner: Planner,
        inputs: StepInput,
        rows: StepRows,
        hidden: Tensor,
        sampling: DraftSampling | None,
        bound: int,
    ) -> dict[str, Tensor | None]:
        found, more = self._candidates(inputs, hidden, planner.count)
        ids, pairs = self.model.target_ids(found.ids), self.model.pair_scores(found, hidden, inputs.anchors, *more)
        assert ids is not None
        tokens, parents, survival = planner(inputs, rows, ids, pairs, sampling, bound)
        results = {"tokens": tokens, "parents": None if planner.chain else parents, "survival": survival}
        if self._confidence:
            results["confidence"] = survival / F.pad(survival, (1, 0), value=1).gather(1, parents).clamp(min=1e-30)
        return results

    def _run_block(self, inputs: StepInput, rows: StepRows, bound: int) -> Tensor:
        model, ops, shape = self.model, self.model.ops, rows.positions.shape
        last_keys = inputs.budget - 1 if inputs.budget is not None and model.config.shifted else inputs.budget
        layouts = {
            group: [
                Layout(
                    tables=self._tables(inputs, group),
                    owners=self._owners(inputs),
                    lengths=rows.lengths,
                    block_rows=group.block_rows[: shape.numel()].view(shape),
                    last_keys=last_keys,
                    page_size=group.page_size,
                    bound=bound,
                )
            ]
            for group in self.pool.groups
        }
        embeddings = rows.embeddings.to(self._dtype)
        if self._embedding_scale != 1:
            embeddings = embeddings * self._embedding_scale
        rotary = ops.rotary(rows.positions.view(-1), model.frequencies, model.rotary_scale, self._dtype)
        return model.run(embeddings, paged_mixer(PagedPass(self.backend, self._specs, self.pool, layouts), rotary, ops))

    def _tables(self, inputs: StepInput, group: PageGroup) -> Tensor:
        return group.tables if inputs.page_tables is None else inputs.page_tables

    def _owners(self, inputs: StepInput) -> Tensor:
        return inputs.slots if inputs.page_tables is None else self._requests[: len(inputs.slots)]
