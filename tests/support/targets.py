"""Tiny random targets on disk, their plain output, and drafters that know it."""

import json
from dataclasses import replace

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from dflash_engine import LLM, build_model
from dflash_engine.checkpoints.load import resolve_config
from tests.support.drafters import randomise

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 224,
    "max_position_embeddings": 256,
    "eos_token_id": None,
    "bos_token_id": None,
    "pad_token_id": None,
}
_MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"num_experts_per_tok": 2}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 8},
}
TARGETS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 9},
    "qwen2": {"use_sliding_window": True, **_MIXED},
    "qwen3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "rope_theta": 1e4,
            "original_max_position_embeddings": 64,
        }
    },
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32, "mlp_only_layers": [1], **_EXPERTS},
    "mixtral": {"num_local_experts": 4, **_EXPERTS},
    "gemma2": {"attn_logit_softcapping": 3.0, **_MIXED},
    "gemma3_text": _MIXED,
    "gpt_oss": {"num_local_experts": 4, **_EXPERTS, **_MIXED},
    "phi3": {},
    "qwen3_5_text": _HYBRID,
    "qwen3_next": _HYBRID
    | {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, **_EXPERTS},
}


def save_target(folder, kind="qwen3", **changes):
    config = AutoConfig.for_model(kind, **(SIZES | TARGETS.get(kind, {}) | changes))
    model = randomise(AutoModelForCausalLM.from_config(config, attn_implementation="eager")).eval()
    model.save_pretrained(folder)
    return model


def save_byte_tokenizer(folder, template="{{ messages[-1].content }}{{ '?' if enable_thinking else ':' }}"):
    backend = Tokenizer(
        models.BPE({byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(folder)


def raw_config(family="dflash", **changes):
    """A drafter's config.json, in Z Lab's format."""
    keys = {"mask_token_id": 5, "target_layer_ids": [0, 3]}
    if family == "dflash2":
        keys |= {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 32, "selector_top_k": 4}
    return SIZES | {
        "architectures": ["DFlash2DraftModel" if family == "dflash2" else "DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": 2,
        "num_target_layers": 4,
        "block_size": 4,
        "rope_theta": 10000.0,
        **changes,
        "dflash_config": keys | changes.get("dflash_config", {}),
    }


def save_drafter(folder, family="dflash", edit=None, **changes):
    """`edit` may change the dict of tensors before it is written."""
    raw = raw_config(family, **changes)
    tensors = {name: x.clone() for name, x in randomise(build_model(resolve_config(raw))).checkpoint_tensors().items()}
    if edit:
        edit(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(raw))
    return folder


def plain_greedy(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return out[0, len(prompt) :].tolist()


def prompts(*lengths, vocab=224):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(vocab, (length,), generator=generator).tolist() for length in lengths]


def tiny_llm(target, drafter, **options):
    defaults = {"dtype": "float32", "device": "cpu", "speculation": "published", "max_num_seqs": 4}
    return LLM(str(target), drafter and str(drafter), **(defaults | options))


def script_drafts(llm, answers, correct):
    """Replaces the drafts by each prompt's true answer, wrong at slot `next(correct)`. The real step still runs."""
    drafter, vocab = llm.drafter, llm.drafter.config.vocab_size
    real = type(drafter).step

    def step(inputs):
        out, rows = real(drafter, inputs), []
        running = {request.slot: request.result for request in llm.engine.scheduler.running}
        for slot in inputs.slots.tolist():
            result, right = running[slot], next(correct)
            truth = answers[tuple(result.prompt_token_ids)][len(result.token_ids) :] + [0] * drafter.draft_tokens
            rows.append([(truth[index] + (index == right)) % vocab for index in range(drafter.draft_tokens)])
        return replace(out, tokens=out.tokens.new_tensor(rows), proposal=None, parents=None)

    drafter.step = step
