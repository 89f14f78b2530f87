"""Other implementations on the same weights, dtype and threads."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import batched
from time import perf_counter
from typing import Any

import torch
import transformers

from benchmarks.measure import Run
from dflash_engine import LLM, SamplingParams
from dflash_engine.checkpoints.files import Source, require_file
from dflash_engine.cli.options import host_options
from dflash_engine.hosts.transformers import speculative_generate

type Contender = Callable[[list[list[int]]], Run]


def _stops(target: Any, params: SamplingParams) -> list[int]:
    eos = None if params.ignore_eos else target.generation_config.eos_token_id
    return [eos] if isinstance(eos, int) else list(eos or ())


@torch.inference_mode()
def _generate(target: Any, params: SamplingParams, size: int, prompts: list[list[int]], **options: Any) -> Run:
    stops, answers = _stops(target, params), []
    if not params.greedy:
        options |= {name: getattr(params, name) for name in ("temperature", "top_p", "top_k", "min_p")}
    options |= {"do_sample": not params.greedy, "repetition_penalty": params.repetition_penalty, "pad_token_id": 0}
    started = perf_counter()
    for batch in batched(prompts, size):
        width = max(map(len, batch))
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in batch], device=target.device)
        inputs = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
        out = target.generate(**inputs, max_new_tokens=params.max_tokens, eos_token_id=stops or None, **options)
        for row in out[:, width:].tolist():
            answers.append(row[: next((at + 1 for at, token in enumerate(row) if token in stops), None)])
    return Run(seconds=perf_counter() - started, tokens=sum(map(len, answers)), answers=answers)


def _dflash_package(name: str = "dflash.model") -> Any:
    return import_module(name)


def _dflash(drafter: Any, target: Any, params: SamplingParams, prompts: list[list[int]]) -> Run:
    dflash_generate = _dflash_package().dflash_generate

    arguments = (
        params.max_tokens,
        _stops(target, params) or None,
        params.temperature,
        params.top_p,
        max(params.top_k, 0),
    )
    started = perf_counter()
    runs = [
        dflash_generate(drafter, target, torch.tensor([prompt], device=target.device), *arguments, return_stats=True)
        for prompt in prompts
    ]
    seconds, answers = perf_counter() - started, [run.output_ids[0, run.num_input_tokens :].tolist() for run in runs]
    lengths = [length for run in runs for length in run.acceptance_lengths] or [1]
    return Run(seconds=seconds, tokens=sum(map(len, answers)), answers=answers, tau=sum(lengths) / len(lengths))


def _assistant(llm: LLM, source: Source) -> Any:
    """The drafter as transformers' own DFlash model, which has other names for the same weights."""
    from safetensors.torch import load_file

    assert llm.drafter is not None
    config = llm.drafter.config
    assistant = transformers.MuseGlimmerAssistantModel(
        transformers.MuseGlimmerAssistantConfig(
            **{name: getattr(config, name) for name in ("hidden_size", "intermediate_size", "head_dim", "block_size")},
            **{name: getattr(config, name) for name in ("vocab_size", "mask_token_id", "rms_norm_eps")},
            target_layer_ids=list(config.target_layer_ids),
            num_hidden_layers=config.num_layers,
            num_attention_heads=config.num_heads,
            num_key_value_heads=config.num_kv_heads,
            layer_types=["full_attention"] * config.num_layers,
            rope_parameters={"rope_type": "default", "rope_theta": config.rope_theta, **config.rope_scaling},
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        )
    )
    names = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
    weights = load_file(require_file(source, "model.safetensors"))
    assistant.load_state_dict({names.get(name, name): weight for name, weight in weights.items()})
    return assistant.to(llm.device, llm.dtype).eval()


def python_peers(llm: LLM, source: Source, options: argparse.Namespace, params: SamplingParams) -> dict[str, Contender]:
    """A peer that cannot run this case is named on stderr and left out."""
    assert llm.drafter is not None
    target = transformers.AutoModelForCausalLM.from_pretrained(options.target, dtype=llm.dtype).to(llm.device)
    peers: dict[str, Contender] = {"transformers, plain": partial(_generate, target, params, options.concurrency)}
    ours = {"custom_generate": speculative_generate, "drafter": source, "drafter_options": host_options(options)}
    peers["dflash-engine, in transformers"] = partial(_generate, target, params, options.concurrency, **ours)
    config = llm.drafter.config
    if options.concurrency > 1:
        print("the peers that draft are left out: they take one request at a time", file=sys.stderr)
        return peers
    if config.family == "dflash" and not any(config.windows) and hasattr(transformers, "MuseGlimmerAssistantModel"):
        assisted = {"assistant_model": _assistant(llm, source), "speculation_type": "dflash"}
        peers["transformers, DFlash"] = partial(_generate, target, params, 1, **assisted)
    else:
        print("transformers' DFlash is left out: it lacks this family or these masks", file=sys.stderr)
    if find_spec("dflash") is None:
        print("dflash is left out: install it with pip install --no-deps dflash==0.1.0", file=sys.stderr)
        return peers
    if config.family not in ("dflash", "dflash2"):
        print("dflash is left out: it lacks this family", file=sys.stderr)
        return peers
    package = _dflash_package()
    if llm.device.type != "cuda":
        package._cuda_time = perf_counter
    kind = package.DFlash2DraftModel if config.family == "dflash2" else package.DFlashDraftModel
    drafter = kind.from_pretrained(str(source), dtype=llm.dtype).to(llm.device).eval()
    return peers | {"dflash": partial(_dflash, drafter, target, params)}
