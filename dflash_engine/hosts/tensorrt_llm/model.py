"""The calls of TensorRT-LLM's DFlash worker, over our stateless network. The worker owns slots, K/V and the graph."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dflash_engine.attention.base import Layout, Workload
from dflash_engine.attention.triton_backend import TritonBackend
from dflash_engine.checkpoints.load import model_from_tensors, resolve_config
from dflash_engine.errors import UsageError
from dflash_engine.models.drafter import DraftModel, attention_specs
from dflash_engine.ops.select import ops_for
from dflash_engine.ops.types import Candidates
from dflash_engine.runtime.load import check_target, drafter_dtype
from dflash_engine.runtime.recipes import choose_recipe
from dflash_engine.settings import Speculation


def register(quantize: Any = "auto", overrides: Mapping[str, Any] | None = None) -> None:
    """Makes every DFlash drafter that TensorRT-LLM builds from now on ours."""
    mode = import_module("tensorrt_llm._torch.speculative.interface").SpeculativeDecodingMode.DFLASH
    speculation = Speculation(quantize=quantize)

    @import_module("tensorrt_llm._torch.models.modeling_utils").register_draft_model(mode)
    def build(model_config: Any, draft_config: Any, lm_head: Any, model: Any) -> WorkerModel:
        return WorkerModel(model_config, draft_config, speculation, overrides)


class WorkerModel(nn.Module):
    """Every rank holds the whole drafter."""

    dflash_attention_backend = "VANILLA"
    """To the worker this means dense pools, which our own kernel reads in place."""
    network: DraftModel

    def __init__(
        self, model_config: Any, draft_config: Any, speculation: Speculation, overrides: Mapping[str, Any] | None
    ) -> None:
        super().__init__()
        self.model_config, self.config = draft_config, draft_config.pretrained_config
        self._config = config = resolve_config(self.config.to_dict(), overrides)
        target = model_config.pretrained_config.get_text_config()
        check_target(config, target.hidden_size, target.vocab_size, target.num_hidden_layers)
        if (backend := getattr(model_config.spec_config, "attention_backend", None)) not in (None, "VANILLA", "AUTO"):
            raise UsageError(
                f"dflash-engine reads the worker's dense pools: set attention_backend: VANILLA, not {backend}"
            )
        if config.family in ("dspark", "lilicorr") or config.has_draft_vocabulary:
            raise UsageError(f"the DFlash worker has no place for the head of this {config.family} drafter")
        self._speculation, self._dtype = speculation, drafter_dtype(target.dtype)
        self._target_dtype, self._specs = target.dtype, attention_specs(config)
        self.block_size, self.mask_token_id = config.block_size, config.mask_token_id
        self.target_layer_ids = list(config.target_layer_ids)
        self._num_attn_layers, self._head_dim = config.num_layers, config.head_dim
        self._num_heads, self._num_kv_heads = config.num_heads, config.num_kv_heads
        self.has_candidate_selector = bool(config.selector_top_k)
        self.candidate_selector = SimpleNamespace(top_k=config.selector_top_k) if config.selector_top_k else None
        # The worker stores no context unless these two names exist. It calls `project_target_hidden`.
        self.fc = self.hidden_norm = nn.Identity()
        self.lm_head = self.logits_processor = None

    def load_weights(self, weights: Mapping[str, Any], weight_mapper: Any = None, **others: Any) -> None:
        device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
        tensors = [(name, tensor[:]) for name, tensor in weights.items()]
        self.network = model_from_tensors(tensors, self._config, self._dtype, device)
        precision = choose_recipe(self._speculation, self._dtype, device, "VANILLA").layers
        self.network.freeze(ops := ops_for(device, self._dtype, precision), precision)
        self._attention = TritonBackend(
            Workload(
                specs=self._specs,
                device=device,
                dtype=self._dtype,
                kv_dtype=self._dtype,
                page_size=1,
                max_requests=1,
                max_length=1,
                block_size=self.block_size,
                out_dtype=ops.operand,
            )
        )

    def load_weights_from_target_model(self, target: Any) -> None:
        self.lm_head, self.logits_processor = target.lm_head, self.logits_processor or target.logits_processor
        self.draft_model_full = SimpleNamespace(model=SimpleNamespace(embed_tokens=target.model.embed_tokens))

    def _build_fused_kv_buffers(self) -> None:
        """Freezing the network has joined the projections."""

    def project_target_hidden(self, features: Tensor) -> Tensor:
        return self.network.project(features.to(self._dtype))

    def precompute_context_kv(self, projected: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.network.context_kv(projected.to(self._dtype), positions)

    def dflash_forward(
        self,
        noise_embedding: Tensor,
        query_positions: Tensor,
        num_ctx_per_req: Tensor,
        ctx_k_cache: Tensor,
        ctx_v_cache: Tensor,
        ctx_cache_batch_idx: Tensor,
        **paged: Any,
    ) -> Tensor:
        """The pools are [slots, layers, capacity, K/V heads, head size]: one page for each slot and layer."""
        (batch, width), (_, layers, capacity) = query_positions.shape, ctx_k_cache.shape[:3]
        pools = ctx_k_cache.view(-1, *ctx_k_cache.shape[3:]), ctx_v_cache.view(-1, *ctx_v_cache.shape[3:])
        steps = torch.arange(max(batch, width, layers), device=query_positions.device)
        pages = ctx_cache_batch_idx[:batch].long() * layers + steps[:layers, None]
        lengths = num_ctx_per_req[:batch].clamp(max=capacity - width)
        rows, tables = (pages * capacity + lengths)[..., None] + steps[:width], pages.int()[..., None]
        first = Layout(
            tables=tables[0],
            owners=steps[:batch],
            lengths=lengths,
            block_rows=rows[0],
            page_size=capacity,
            bound=capacity,
        )

        def attend(layer: int, q: Tensor, *block: Tensor) -> Tensor:
            for pool, x in zip(pools, block, strict=True):
                pool.index_copy_(0, rows[layer].view(-1), x.flatten(0, 1).to(pool.dtype))
            layout = replace(first, tables=tables[layer], block_rows=rows[layer])
            return self._attention.attend(
                self._specs[layer], layout, q.to(ctx_k_cache.dtype), pools, self.network.sinks(layer)
            )

        embeddings = noise_embedding.to(self._dtype)
        if self._config.input_embedding_scale is not None:
            embeddings = embeddings * self._config.input_embedding_scale
        hidden = self.network.block(embeddings, query_positions, attend)
        # The worker reads its drafts from the second row on.
        return (hidden.roll(1, 1) if self._config.shifted else hidden).flatten(0, 1).to(self._target_dtype)

    def select_candidate_path(
        self, block_logits: Tensor, candidate_ids: Tensor, unary_logits: Tensor, hidden: Tensor, anchors: Tensor
    ) -> Tensor:
        """Each slot's scores along the greedy walk, and -inf outside its candidates."""
        network, ids = self.network, candidate_ids.long()
        block = F.pad(hidden.to(self._dtype), (0, 0, network.first_draft_slot, 0))
        scores = network.select(
            Candidates(ids, network.adjust(unary_logits.float())), block, anchors.long(), None
        ).scores
        return torch.full_like(block_logits, -torch.inf).scatter_(2, ids, scores.to(block_logits.dtype))
