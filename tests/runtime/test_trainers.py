"""Each family and format against the model that its training library defines, through a checkpoint on disk."""

import json
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import save_file

from dflash_engine import load_drafter
from tests.support.drafters import CAPACITY, DFLASH, Host, features, randomise, target_for
from tests.support.targets import SIZES

TARGET, MASK, BLOCK, WINDOW = target_for(DFLASH), 5, 4, 9
BACKBONE = SIZES | {"num_hidden_layers": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW, "use_sliding_window": True}


@pytest.fixture(autouse=True)
def _eager():
    with torch.compiler.set_stance("force_eager"):
        yield


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def rounds(folder, raw, tensors):
    """Saves a checkpoint and steps it. Yields the context, the anchor, and our hidden states, selection and output."""
    (folder / "config.json").write_text(raw if isinstance(raw, str) else json.dumps(raw))
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")
    host, seen = Host(load_drafter(folder, TARGET, CAPACITY, speculation="published", confidence=True)), []
    select = host.drafter.model.select
    host.drafter.model.select = lambda *given: (seen.append((given[1], select(*given))), seen[-1][1])[1]
    # The context passes W - 1, W, W + 1 and 3W.
    for rows, keep in ((8, 8), (4, 1), (4, 1), (17, 17)):
        out = host.step([(1, features(rows), keep, anchor := keep + 30)], temperature=0.0)
        yield host.context[1][None], torch.tensor([anchor]), *seen[-1], out


def block_of(anchor, table=TARGET.embed):
    return table[torch.tensor([[anchor, *[MASK] * (BLOCK - 1)]])]


def positions_of(context):
    return torch.arange(context.shape[1] + BLOCK)[None]


def window_mask(length, causal, rows=BLOCK):
    back = torch.arange(length - rows, length)[:, None] - torch.arange(length)
    return torch.zeros(1, 1, rows, length).masked_fill((back.abs() >= WINDOW) | (causal & (back < 0)), -torch.inf)


@pytest.mark.parametrize("kind", ["vanilla", "gated", "rnn"])
@pytest.mark.parametrize("form", ["specforge", "deepspec"])
def test_specforge_dspark(tmp_path, kind, form):
    """DeepSpec's network is the same, with flat keys and its own copies of the tables."""
    from specforge.modeling.draft import DSparkDraftModel

    keys = {"mask_token_id": MASK, "target_layer_ids": [0, 2], "markov_rank": 16, "markov_head_type": kind}
    keys |= {"enable_confidence_head": True, "confidence_head_with_markov": kind != "gated"}
    sizes = BACKBONE | {"block_size": BLOCK, "num_target_layers": 4, "model_type": "qwen3"}
    nested = sizes | {"architectures": ["DSparkDraftModel"], "dflash_config": keys | {"projector_type": "dspark"}}
    oracle = randomise(DSparkDraftModel(transformers.AutoConfig.for_model(**nested))).eval()
    raw, tensors, embed, head = nested, oracle.state_dict(), TARGET.embed, TARGET.head_weight
    if form == "deepspec":
        raw, embed = sizes | keys | {"architectures": ["Qwen3DSparkModel"], "num_anchors": 8}, embed.flip(0)
        tensors |= {"embed_tokens.weight": embed, "lm_head.weight": head}
    for context, anchor, _, ours, out in rounds(tmp_path, raw, tensors):
        hidden = oracle(
            position_ids=positions_of(context), noise_embedding=block_of(anchor, embed), target_hidden=context
        )
        tokens, scores = oracle.markov_head.sample_block_tokens(
            hidden @ head.T, first_prev_token_ids=anchor, hidden_states=hidden
        )
        close(ours.scores, scores)
        assert torch.equal(out.tokens, tokens)
        before = torch.cat([anchor[None], tokens[:, :-1]], 1)
        close(out.confidence, oracle.predict_confidence(hidden, prev_token_ids=before).sigmoid())


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("DFlash", {}),
        ("DFlash", {"draft_vocab_size": 96, "sliding_window_non_causal": True}),
        ("DFlash2", {"conv_group_size": 8, "selector_rank": 32, "selector_top_k": 4}),
        ("DSpark", {"markov_rank": 16, "draft_vocab_size": 96}),
        ("DSpark", {"markov_rank": 16, "sample_from_anchor": False}),
    ],
)
@pytest.mark.pitfall("draft-vocab", "layer-taps")
def test_speculators(tmp_path, name, changes):
    models = import_module("speculators.models")
    layers = transformers.Qwen3Config(**BACKBONE, **SLIDING)
    layers._attn_implementation = "eager"
    keys = {"draft_vocab_size": 224, "block_size": BLOCK, "aux_hidden_state_layer_ids": [1, 3], "mask_token_id": MASK}
    config = getattr(models, f"{name}SpeculatorConfig")(transformer_layer_config=layers, **(keys | changes))
    oracle = randomise(getattr(models, f"{name}DraftModel")(config)).eval()
    ids = torch.arange(224)
    if (size := config.draft_vocab_size) < 224:
        ids = torch.randperm(224)[:size].sort().values
        oracle.d2t, oracle.t2d = ids - torch.arange(size), torch.isin(torch.arange(224), ids)
    tensors = {key: x for key, x in oracle.state_dict().items() if not key.startswith("verifier")}
    for context, anchor, hidden, ours, out in rounds(tmp_path, config.to_json_string(), tensors):
        length, total = context.shape[1], context.shape[1] + BLOCK + 2
        text, taps = anchor.expand(1, total), torch.cat([context, torch.randn(1, BLOCK + 2, 128)], 1)
        chosen = torch.tensor([length]), torch.tensor([True])
        with patch("speculators.models.dflash.core.select_anchors", return_value=chosen):
            theirs, logits, *_ = oracle._backbone_forward(
                taps, text, torch.ones(1, total), torch.randn(1, total, 64), torch.zeros_like(text), max_anchors=1
            )
        close(hidden, theirs)
        first = BLOCK - out.tokens.shape[1]
        assert first == (not getattr(config, "sample_from_anchor", False))
        logits, before = logits[:, first:], torch.cat([anchor[None], out.tokens[:, :-1]], 1)
        if name == "DFlash2":
            selector, candidates = oracle.candidate_selector, out.proposal.ids
            query = tensors["candidate_selector.predecessor_codebook"][before] * selector.hidden_projection(
                theirs[:, 1:]
            )
            pairs = (tensors["candidate_selector.successor_codebook"][candidates] @ query[..., None])[..., 0]
            close(ours.scores, logits.gather(2, candidates) + pairs)
            continue
        if name == "DSpark":
            codes = oracle.markov_head.markov_w1(before)
            logits = logits + oracle.markov_head.markov_w2(codes)
            trust = oracle.confidence_head.proj(torch.cat([theirs[:, first:], codes], 2))
            close(out.confidence, trust[..., 0].sigmoid())
        close(ours.scores, logits)
        assert torch.equal(out.tokens, ids[logits.argmax(2)])
        assert size == 224 or torch.equal(out.proposal.ids[0, 0], ids)


def model_optimizer(module):
    """Its package needs an older torch. Its model files do not."""
    root = Path(find_spec("modelopt").origin).parent
    for path in ("", "torch", "torch/speculative", "torch/speculative/plugins"):
        name = ".".join(["modelopt_models", *filter(None, path.split("/"))])
        sys.modules.setdefault(name, ModuleType(name)).__path__ = [str(root / path)]
    return import_module(f"modelopt_models.torch.speculative.plugins.{module}")


@pytest.mark.parametrize("width", [32, 64])
def test_model_optimizer_lilicorr_with_sinks(tmp_path, width):
    head = {"candidate_topk": 4, "hidden_size": width, "num_layers": 2, "num_heads": 2, "mlp_ratio": 1.5}
    head |= {"factor_dim": 16, "vector_eps": 1e-4, "logit_scale": 8.0}
    keys = {f"lilicorr_{name}": value for name, value in head.items()} | {"conv_kernel_size": 2, "conv_group_size": 8}
    keys |= {"mask_token_id": MASK, "target_layer_ids": [0, 2], "attention_sink_bias": True}
    config = transformers.Qwen3Config(**BACKBONE, **keys, block_size=BLOCK, attn_implementation="sdpa")
    oracle = randomise(model_optimizer("modeling_lilicorr").LiLiCorrModule(config)).eval()
    nested = keys | {"projector_type": "lilicorr", "use_swa": True, "swa_window_size": WINDOW}
    raw = BACKBONE | {"architectures": ["LiLiCorrDraftModel"], "block_size": BLOCK, "dflash_config": nested}
    for context, anchor, hidden, ours, out in rounds(tmp_path, raw, oracle.state_dict()):
        length = context.shape[1]
        theirs = oracle(block_of(anchor), context, positions_of(context), window_mask(length + BLOCK, False))
        close(hidden, theirs)
        log_probs, ids = TARGET.head(theirs[:, 1:]).log_softmax(2).topk(4)
        start, pairs = oracle.score_lattice(
            candidate_token_ids=ids[None],
            candidate_log_probs=log_probs[None],
            pass_hidden=theirs[None, :, 1:],
            embed_tokens=torch.nn.Embedding.from_pretrained(TARGET.embed),
            target_hidden=context,
            anchor_positions=torch.tensor([[length]]),
        )
        rows = [start[0, 0]]
        for edges in pairs[0, 0]:
            rows.append(edges[rows[-1].argmax()])
        close(ours.scores[0], 8 * torch.stack(rows))
        assert torch.equal(out.tokens, ids.gather(2, torch.stack(rows).argmax(1)[None, :, None])[..., 0])


def test_transformers_assistant(tmp_path):
    sizes = {name: value for name, value in BACKBONE.items() if name != "vocab_size"}
    config = transformers.MuseGlimmerAssistantConfig(
        **sizes, block_size=BLOCK, mask_token_id=MASK, target_layer_ids=[0, 2], sliding_window=WINDOW
    )
    oracle = randomise(transformers.MuseGlimmerAssistantModel(config)).eval()
    keyword = (
        "cache" if "cache" in transformers.generation.GenerateDecoderOnlyOutput.__annotations__ else "past_key_values"
    )
    for context, anchor, _, ours, _ in rounds(tmp_path, config.to_json_string(use_diff=False), oracle.state_dict()):
        (cache := transformers.cache_utils.DFlashCache(config=config)).activate_past_recording()
        cache.set_previous_accepted_tokens(context.shape[1])
        hidden = oracle(noise_embeds=block_of(anchor), context_hidden_states=context, **{keyword: cache})
        close(ours.scores, TARGET.head(hidden.last_hidden_state[:, 1:]))


def through_layers(layers, rotation, context, x, mask, context_norm):
    """A backbone from a causal LM's layers, each of which is given the context and the block as one sequence."""
    for layer in layers:
        normed = torch.cat([layer.input_layernorm(context) if context_norm else context, layer.input_layernorm(x)], 1)
        x = x + layer.self_attn(normed, position_embeddings=rotation, attention_mask=mask)[0][:, -BLOCK:]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return x


ROPES = {
    "partial yarn": {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 64,
        "partial_rotary_factor": 0.5,
    },
    "llama3": {
        "rope_type": "llama3",
        "factor": 4.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
    "longrope": {
        "rope_type": "longrope",
        "short_factor": [1.5] * 16,
        "long_factor": [3.0] * 16,
        "original_max_position_embeddings": 64,
    },
    "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    "default": {"rope_type": "default", "partial_rotary_factor": 1.0},
}


@pytest.mark.parametrize(
    ("kind", "rope", "extra"),
    [
        ("laguna", "default", {}),
        ("llama", "llama3", {}),
        ("llama", "longrope", {}),
        ("llama", "proportional", {}),
        ("gemma", "default", {"hidden_act": "silu"}),
        ("glm", "partial yarn", {"is_neox_style": False, "attention_bias": False}),
    ],
)
def test_backbones_from_transformers_layers(tmp_path, kind, rope, extra):
    laguna, settings = kind == "laguna", ROPES[rope] | {"rope_theta": 1e4}
    raw = BACKBONE | extra | {"model_type": kind, "rope_parameters": settings, "rms_norm_eps": 1e-6}
    raw |= SLIDING | {"layer_types": ["sliding_attention"] * 2}
    if laguna:
        raw |= {
            "gating": "per-head",
            "mlp_layer_types": ["dense"] * 2,
            "rope_parameters": {"sliding_attention": settings},
        }
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(raw)))
    body = randomise(transformers.AutoModel.from_config(config, attn_implementation="eager")).eval()
    fc, norms = torch.randn(64, 128) / 11, 1 + 0.2 * torch.randn(3, 64)
    tensors = {name: x for name, x in body.state_dict().items() if "embed" not in name}
    tensors |= {"fc.weight": fc, "hidden_norm.weight": norms[0]}
    for layer in range(2):
        if laguna:
            fused = [tensors.pop(f"layers.{layer}.self_attn.{part}_proj.weight") for part in "qkv"]
            tensors[f"layers.{layer}.self_attn.qkv_proj.weight"] = torch.cat(fused)
            tensors[f"aux_hidden_norms.{layer}.weight"] = norms[1 + layer]
        if kind == "glm":
            parts = zip(("gate", "up"), tensors.pop(f"layers.{layer}.mlp.gate_up_proj.weight").chunk(2), strict=True)
            tensors |= {f"layers.{layer}.mlp.{part}_proj.weight": x for part, x in parts}
    raw |= {"architectures": ["DFlashLagunaForCausalLM" if laguna else "DFlashDraftModel"], "block_size": BLOCK}
    raw |= {"dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 2]}}
    raw |= {"model_type": "llama"} if kind == "glm" else {}
    for context, anchor, _, ours, _ in rounds(tmp_path, raw, tensors):
        if laguna:
            context = (torch.rms_norm(context.unflatten(2, (2, 64)), [64], eps=1e-6) * norms[1:]).flatten(2)
        context, length = torch.rms_norm(context @ fc.T, [64], norms[0], 1e-6), context.shape[1] + BLOCK
        rotation = body.rotary_emb(context, positions_of(context), *["sliding_attention"] * laguna)
        x = through_layers(body.layers, rotation, context, block_of(anchor), window_mask(length, True, length), laguna)
        close(ours.scores, TARGET.head(body.norm(x)[:, 1:]))
