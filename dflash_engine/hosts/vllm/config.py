"""What vLLM learns of the drafter before it starts its workers."""

import copy
import logging
from dataclasses import replace
from typing import Any

from dflash_engine.checkpoints.known import known_drafter
from dflash_engine.checkpoints.load import read_config
from dflash_engine.errors import UsageError
from dflash_engine.hosts.options import drafter_options
from dflash_engine.hosts.vllm import METHOD, metrics
from dflash_engine.hosts.vllm.seam import using_seam
from dflash_engine.runtime.levers import count_drafts
from dflash_engine.runtime.load import check_target

with using_seam():
    from vllm.v1.worker.gpu.spec_decode.speculator_config import DraftModelSpeculatorConfig

_FOREIGN = {"attention_backend": "attention_backend", "quantization": "quantize", "kv_cache_dtype": "quantize"}
"""vLLM's own settings for a drafter, which we would ignore, and the option that does their job."""


def log_through_vllm() -> None:
    ours, theirs = logging.getLogger("dflash_engine"), logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), False
        ours.setLevel(theirs.getEffectiveLevel())


def source_of(spec: Any) -> str:
    return f"{spec.model}@{spec.revision}" if spec.revision else spec.model


def _refuse_unsupported(spec: Any, given: dict[str, Any]) -> None:
    parallel = spec.target_parallel_config
    for name in ("pipeline_parallel_size", "decode_context_parallel_size", "prefill_context_parallel_size"):
        if getattr(parallel, name) > 1:
            raise UsageError(f"{METHOD} needs {name}=1: use tensor or data parallelism")
    for name, option in _FOREIGN.items():
        if getattr(spec, name) is not None:
            raise UsageError(f"{METHOD} does not read {name}: set {option} in speculator_options")
    if given.get("shape") == "tree":
        raise UsageError("vLLM verifies chains only, so shape cannot be 'tree'")
    sampled = spec.draft_sample_method == "probabilistic"
    if given.get("sample_drafts") not in (None, sampled):
        wanted = "greedy" if sampled else "probabilistic"
        raise UsageError(f'in vLLM, sample_drafts={given["sample_drafts"]} needs "draft_sample_method": "{wanted}"')
    if len({given.get("draft_tokens"), spec.num_speculative_tokens} - {None, "block"}) > 1:
        raise UsageError("draft_tokens and num_speculative_tokens differ: give one of them")


class Config(DraftModelSpeculatorConfig):
    speculator_class = "dflash_engine.hosts.vllm.speculator.Speculator"
    supported_options = frozenset({"speculator_options", "draft_temperature_scale"})
    uses_target_hidden_states = prefer_dense_token_history = True
    adaptive_verification_uses_draft_logits = False
    uses_aux_hidden_states = True
    max_model_len = None
    num_prefill_lookahead_tokens = 0

    @classmethod
    def default_model(cls, spec: Any) -> str:
        return "auto"

    @classmethod
    def configure(cls, spec: Any) -> None:
        """vLLM never opens the checkpoint. It gets the target's config, with the layers to tap."""
        log_through_vllm()
        target, given = spec.target_model_config, spec.speculator_options or {}
        options = drafter_options(given)
        _refuse_unsupported(spec, given)
        if spec.model == "auto":
            spec.model = str(known_drafter(target.model))
        config = read_config(source_of(spec), options.get("overrides"))
        check_target(config, target.get_hidden_size(), target.get_vocab_size(), target.get_total_num_hidden_layers())
        wanted = spec.num_speculative_tokens
        chain = replace(options["speculation"], shape="chain", draft_tokens=wanted or given.get("draft_tokens"))
        lookup = chain.lookup and spec.draft_sample_method != "probabilistic"
        spec.num_speculative_tokens = count_drafts(config, replace(chain, lookup=lookup))
        spec.prompt_lookup_max = spec.prompt_lookup_min = 0
        spec.draft_parallel_config, spec.draft_model_config = spec.target_parallel_config, copy.copy(target)
        spec.draft_model_config.hf_config = hf_config = copy.copy(target.hf_config)
        hf_config.eagle_aux_hidden_state_layer_ids = sorted({tap + 1 for tap in config.target_layer_ids})
        metrics.listen()
