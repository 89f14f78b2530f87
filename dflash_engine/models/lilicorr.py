"""LiLiCorr: a small transformer over every slot's candidates scores each step from one to the next."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dflash_engine.config import DrafterConfig
from dflash_engine.errors import UsageError
from dflash_engine.models.drafter import DraftModel
from dflash_engine.models.layers import Dense
from dflash_engine.ops.linear import widened
from dflash_engine.ops.plain import Ops
from dflash_engine.ops.types import Candidates, DraftSampling, Lattice, Selection
from dflash_engine.settings import Precision


class LatticeAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.in_proj_weight = nn.Parameter(torch.zeros(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj, self._heads = nn.Linear(width, width), heads

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        qkv = F.linear(x, self.in_proj_weight, self.in_proj_bias).unflatten(2, (3, self._heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        return self.out_proj(F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2))


class LatticeLayer(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        width = config.lilicorr_hidden_size
        inner = int(width * config.lilicorr_mlp_ratio)
        self.attn_norm, self.mlp_norm = (nn.RMSNorm(width, config.rms_norm_eps) for _ in range(2))
        self.attn = LatticeAttention(width, config.lilicorr_num_heads)
        self.mlp = nn.Sequential(nn.Linear(width, inner), nn.SiLU(), nn.Linear(inner, width))

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        x = x + self.attn(self.attn_norm(x), bias)
        return x + self.mlp(self.mlp_norm(x))


class LatticeScorer(Dense):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        hidden, width, heads = config.hidden_size, config.lilicorr_hidden_size, config.lilicorr_num_heads
        self.token_proj = nn.Identity() if width == hidden else nn.Linear(hidden, width)
        self.pass_hidden_proj, self.context_proj = nn.Linear(hidden, width), nn.Linear(hidden, width)
        self.feature_mlp = nn.Sequential(nn.LayerNorm(5), nn.Linear(5, width), nn.SiLU(), nn.Linear(width, width))
        self.slot_embedding = nn.Parameter(torch.zeros(1, 1, config.block_size - 1, 1, width))
        self.rank_embedding = nn.Parameter(torch.zeros(1, 1, 1, config.lilicorr_candidate_topk, width))
        self.relative_slot_bias = nn.Parameter(torch.zeros(heads, 2 * config.block_size - 1))
        self.same_slot_bias = nn.Parameter(torch.zeros(heads))
        self.layers = nn.ModuleList(LatticeLayer(config) for _ in range(config.lilicorr_num_layers))
        self.output_norm, self.anchor_norm = (nn.RMSNorm(width, config.rms_norm_eps) for _ in range(2))
        self.factor_input_proj = nn.Linear(3 * width, width)
        self.in_head, self.out_head, self.anchor_out_head = (
            nn.Linear(width, config.lilicorr_factor_dim) for _ in range(3)
        )
        self._eps = config.lilicorr_vector_eps

    def forward(self, log_probs: Tensor, hidden: Tensor, lattice: Lattice) -> tuple[Tensor, Tensor]:
        """Unit vectors [batch, 1 + nodes, factors] that leave, and that enter, the start and each candidate."""
        _, drafts, count = log_probs.shape
        dtype = self.slot_embedding.dtype
        hidden, lattice = hidden.to(dtype), Lattice(*(x.to(dtype) for x in lattice))
        nodes = torch.arange(drafts * count, device=hidden.device)
        ranks = nodes[:count].expand_as(log_probs)
        signs = log_probs, log_probs.exp(), log_probs - log_probs[..., :1], ranks / max(count - 1, 1), ranks == 0
        x = self.token_proj(lattice.embeddings) + self.pass_hidden_proj(hidden)[:, :, None]
        x = x + self.feature_mlp(torch.stack(signs, 3).to(x.dtype))
        x = (x + self.slot_embedding[0, :, :drafts] + self.rank_embedding[0]).flatten(1, 2)
        apart = nodes[:, None] // count - nodes // count
        bias = self.relative_slot_bias[:, apart + self.slot_embedding.shape[2]]
        bias = bias + self.same_slot_bias[:, None, None] * (apart == 0)
        for layer in self.layers:
            x = layer(x, bias[None])
        x, start = self.output_norm(x), self.anchor_norm(self.context_proj(lattice.context))[:, None]
        x = F.silu(self.factor_input_proj(torch.cat([x, start.expand_as(x), x * start], 2)))
        leaving = torch.cat([self.anchor_out_head(start), self.out_head(x)], 1)
        entering = F.pad(self.in_head(x), (0, 0, 1, 0))
        return F.normalize(leaving.float(), dim=2, eps=self._eps), F.normalize(entering.float(), dim=2, eps=self._eps)


class LiLiCorrModel(DraftModel):
    reads_lattice = paired = True

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        if config.shifted:
            raise UsageError("LiLiCorr has an embedding for each mask slot only, so it cannot be shifted")
        self.lilicorr = LatticeScorer(config)
        self.candidates = config.lilicorr_candidate_topk

    def freeze(self, ops: Ops, precision: Precision | None = None) -> None:
        super().freeze(ops, precision)
        self.lilicorr.to(widened(self.norm.weight).dtype)

    def pair_scores(
        self, candidates: Candidates, hidden: Tensor, anchors: Tensor, lattice: Lattice | None = None
    ) -> Tensor:
        (_, drafts, count), scale = candidates.scores.shape, self.config.lilicorr_logit_scale
        leaving, entering = self.lilicorr(candidates.scores, hidden[:, 1 : 1 + drafts], lattice)
        before = torch.cat([leaving[:, :1].expand(-1, count, -1), leaving[:, 1:-count]], 1)
        return scale * before.unflatten(1, (drafts, count)) @ entering[:, 1:].unflatten(1, (drafts, count)).mT

    def select(
        self,
        candidates: Candidates,
        hidden: Tensor,
        anchors: Tensor,
        sampling: DraftSampling | None,
        lattice: Lattice | None = None,
    ) -> Selection:
        """DFlash2's walk, with this step's vectors as its codebooks and no logit in its scores."""
        (ids, log_probs), (batch, drafts, count) = candidates, candidates.scores.shape
        assert ids is not None and lattice is not None
        leaving, entering = self.lilicorr(log_probs, hidden[:, 1 : 1 + drafts], lattice)
        rows = torch.arange(batch * (1 + drafts * count), device=ids.device).view(batch, -1)
        gates = leaving.new_full((batch * drafts, leaving.shape[2]), self.config.lilicorr_logit_scale)
        nodes, codebooks = rows[:, 1:].reshape(ids.shape), (leaving.flatten(0, 1), entering.flatten(0, 1))
        return self.ops.walk(nodes, torch.zeros_like(log_probs), gates, 0, rows[:, 0], codebooks, sampling, ids)
