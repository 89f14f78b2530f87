"""`DiffusionLLM` against Fast-dLLM v2's own algorithm on transformers, on random weights of SmolLM2's size."""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, Qwen2Config, Qwen2ForCausalLM

from benchmarks.machine import describe_machine
from dflash_engine import DiffusionLLM, SamplingParams
from dflash_engine.devices import resolve_device

_SIZES: dict[str, Any] = {
    **{"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True, "initializer_range": 0.05},
    **{"bd_size": 32, "mask_token_id": 3, "max_position_embeddings": 1024},
}
_SHARPNESS = 14
"""Scales the logits, so that some slots pass the threshold as a trained model's do."""


def save_as_fast_dllm(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    own = {"model_type": "Fast_dLLM_Qwen", "architectures": ["Fast_dLLM_QwenForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))


def block_logits(model: Any, ids: Tensor, cache: DynamicCache | None = None) -> Tensor:
    """Of every row of `ids`, under the block-causal mask. The mask token cannot be picked."""
    past = 0 if cache is None else cache.get_seq_length()
    blocks = torch.arange(past + ids.shape[1], device=ids.device) // model.config.bd_size
    mask = {"full_attention": (blocks <= blocks[past:, None])[None, None]}
    logits = model(ids, attention_mask=mask, past_key_values=cache, use_cache=cache is not None).logits
    logits[..., model.config.mask_token_id] = -math.inf
    return logits


@torch.inference_mode()
def lockstep(model: Any, prompts: Sequence[list[int]], count: int, threshold: float, sub: int = 8) -> list[list[int]]:
    """Greedy answers of `count` tokens. Rows move through the blocks together, with full logits and a growing cache."""
    size, device, answers = model.config.bd_size, model.device, {}
    width, lengths = -(-(max(map(len, prompts)) + count) // size) * size, torch.tensor(list(map(len, prompts)))
    x = torch.tensor([each + [model.config.mask_token_id] * (width - len(each)) for each in prompts], device=device)
    masked, live, cache = (torch.arange(width) >= lengths[:, None]).to(device), list(range(len(x))), DynamicCache()
    start = int(lengths.min()) // size * size
    while live:
        if start:
            last = block_logits(model, x[:, cache.get_seq_length() : start], cache)[:, -1].argmax(1)
            x[:, start], masked[:, start] = last.where(masked[:, start], x[:, start]), False
        for first in range(start, start + size, sub):
            here = slice(first, min(first + sub, start + size))
            while masked[:, here].any():
                logits = block_logits(model, x[:, start : start + size], cache).roll(1, 1)
                cache.crop(-size)
                confidence, tokens = logits[:, first - start : here.stop - start].float().softmax(2).max(2)
                confidence = confidence.where(masked[:, here], -1)
                fill = (confidence > threshold).scatter(1, confidence.argmax(1, keepdim=True), True) & masked[:, here]
                x[:, here], masked[:, here] = tokens.where(fill, x[:, here]), masked[:, here] & ~fill
        start += size
        answers |= {index: x[row, len(prompts[index]) :][:count].tolist() for row, index in enumerate(live)}
        rows = [row for row, index in enumerate(live) if len(prompts[index]) + count > start]
        x, masked, live = x[rows], masked[rows], [live[row] for row in rows]
        cache.batch_select_indices(torch.tensor(rows, dtype=torch.long, device=device))
    return [answers[index] for index in range(len(prompts))]


def _compare(model: Any, llm: DiffusionLLM, requests: int, options: argparse.Namespace) -> dict[str, Any]:
    prompts = [torch.randint(4, 49152, (int(length),)).tolist() for length in torch.randint(20, 120, (requests,))]
    params, ours, theirs = SamplingParams(temperature=0, max_tokens=options.max_tokens, ignore_eos=True), [], []
    for _ in range(options.repeats):
        started = perf_counter()
        states = [each for each in llm.stream(prompts, params, threshold=options.threshold) if each.result]
        middle = perf_counter()
        expected = lockstep(model, prompts, options.max_tokens, options.threshold)
        ours.append(middle - started)
        theirs.append(perf_counter() - middle)
    tokens = requests * options.max_tokens
    return {
        "requests": requests,
        "tok_s": round(tokens / median(ours), 1),
        "baseline_tok_s": round(tokens / median(theirs), 1),
        "tokens_a_pass": round(tokens / sum(each.passes for each in states), 2),
        "same_answers": sum(list(each.token_ids) == expected[each.index] for each in states),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.diffusion", description=__doc__)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--threshold", type=float, default=0.9)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    options, device = parser.parse_args(), resolve_device("auto")
    torch.manual_seed(0)
    model: Any = Qwen2ForCausalLM(Qwen2Config(**_SIZES)).eval().requires_grad_(False)
    model.model.norm.weight.mul_(_SHARPNESS)
    with TemporaryDirectory() as folder:
        save_as_fast_dllm(model, Path(folder))
        llm = DiffusionLLM(folder, dtype=options.dtype, max_num_seqs=max(options.requests))
        model = Qwen2ForCausalLM.from_pretrained(folder, config=model.config, dtype=llm.dtype)
        model.to(device)
        print(json.dumps(describe_machine()), file=sys.stderr)
        for requests in options.requests:
            print(json.dumps(_compare(model, llm, requests, options)), flush=True)


if __name__ == "__main__":
    main()
