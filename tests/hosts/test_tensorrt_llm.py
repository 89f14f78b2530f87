"""Against a worker written from TensorRT-LLM's calls. That engine itself is not installed."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import AutoConfig

from dflash_engine import CheckpointError, UsageError, load_drafter, read_config
from dflash_engine.hosts.tensorrt_llm import register
from tests.support import DEVICE
from tests.support.drafters import CAPACITY, Host, script, target_for
from tests.support.targets import SIZES, save_drafter

pytestmark = pytest.mark.device


@pytest.fixture
def build(monkeypatch):
    builders = {}
    engine = SimpleNamespace(
        SpeculativeDecodingMode=SimpleNamespace(DFLASH="dflash"),
        register_draft_model=lambda mode: lambda builder: builders.setdefault(mode, builder),
    )
    for name in ("speculative.interface", "models.modeling_utils"):
        monkeypatch.setitem(sys.modules, f"tensorrt_llm._torch.{name}", engine)

    def build(folder, backend="VANILLA", overrides=None, **changes):
        register(quantize=None, overrides=overrides)
        target = AutoConfig.for_model("qwen3", **(SIZES | changes), dtype=torch.float32)
        drafter = AutoConfig.for_model(**json.loads((folder / "config.json").read_text()))
        config = SimpleNamespace(pretrained_config=target, spec_config=SimpleNamespace(attention_backend=backend))
        return builders["dflash"](config, SimpleNamespace(pretrained_config=drafter), None, None)

    return build


class Worker:
    def __init__(self, model, folder, target):
        self.model = model
        parts = SimpleNamespace(embed_tokens=lambda ids: F.embedding(ids, target.embed))
        model.load_weights(load_file(folder / "model.safetensors"), weight_mapper=None)
        model.load_weights_from_target_model(
            SimpleNamespace(model=parts, lm_head=target.head, logits_processor=lambda x, head, *_: head(x))
        )
        model._build_fused_kv_buffers()
        assert model.dflash_attention_backend == "VANILLA"
        shape = 5, model._num_attn_layers, 45, model._num_kv_heads, model._head_dim
        self.pools = [torch.full(shape, torch.nan, device=DEVICE) for _ in "kv"]
        self.lengths = torch.zeros(5, dtype=torch.int32, device=DEVICE)

    def store(self, slot, features):
        if hasattr(self.model, "fc") and hasattr(self.model, "hidden_norm"):
            positions = self.lengths[slot] + torch.arange(len(features), device=DEVICE)
            both = self.model.precompute_context_kv(self.model.project_target_hidden(features.to(DEVICE)), positions)
            for pool, x in zip(self.pools, both, strict=True):
                pool[slot, :, positions] = x.transpose(0, 1)
        self.lengths[slot] += len(features)

    def draft(self, slots, anchors):
        model, offsets = self.model, torch.arange(self.model.block_size, device=DEVICE)
        hidden = model.dflash_forward(
            noise_embedding=model.draft_model_full.model.embed_tokens(
                torch.where(offsets == 0, anchors[:, None], model.mask_token_id)
            ),
            query_positions=self.lengths[slots, None] + offsets,
            num_ctx_per_req=self.lengths[slots],
            ctx_k_cache=self.pools[0],
            ctx_v_cache=self.pools[1],
            ctx_cache_batch_idx=slots,
            **dict.fromkeys(("ctx_kv_cache", "ctx_page_table", "block_placement")),
        ).unflatten(0, (len(slots), -1))[:, 1:]
        logits = model.logits_processor(hidden, model.lm_head, None, True)
        if model.has_candidate_selector:
            unary, ids = logits.topk(model.candidate_selector.top_k)
            logits = model.select_candidate_path(logits, ids, unary, hidden, anchors)
            assert logits.is_cuda or (logits.isfinite().sum(2) == 4).all()
        return logits.argmax(2)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("dflash", {"windows": [None, 9], "causal": [False, True]}), ("dflash", {"shifted": True}), ("dflash2", {})],
)
def test_the_worker_drafts_what_our_step_drafts(tmp_path, build, family, overrides):
    config = read_config(save_drafter(tmp_path, family))
    target = target_for(config, device=DEVICE)
    worker = Worker(build(tmp_path, overrides=overrides), tmp_path, target)
    host = Host(load_drafter(tmp_path, target, CAPACITY, speculation="published", overrides=overrides))
    for work in script(config):
        work = [item for item in work if item[0] != CAPACITY.max_requests]
        for slot, features, keep, _ in work:
            worker.store(slot, features[:keep])
        slots, anchors = torch.tensor([(item[0], item[3]) for item in work], device=DEVICE).T.contiguous()
        assert worker.draft(slots, anchors).tolist() == (expected := host.step(work).tokens[:, :3].tolist())
    if DEVICE.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tokens = worker.draft(slots, anchors)
        graph.replay()
        assert tokens.tolist() == expected


def test_refusals(tmp_path, build):
    with pytest.raises(UsageError, match="VANILLA, not TRTLLM"):
        build(save_drafter(tmp_path), backend="TRTLLM")
    with pytest.raises(CheckpointError, match="another target"):
        build(tmp_path, vocab_size=300)
    with pytest.raises(CheckpointError, match="missing tensors"):
        build(tmp_path).load_weights({})
