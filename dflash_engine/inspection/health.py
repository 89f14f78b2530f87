"""Scores a drafter as it is read, and under each of the usual misreadings undone."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from dflash_engine.checkpoints.files import Source
from dflash_engine.checkpoints.load import read_config
from dflash_engine.config import DrafterConfig
from dflash_engine.errors import UsageError
from dflash_engine.inspection.probe import Score, answer, score
from dflash_engine.prompts import Messages, encode_chats
from dflash_engine.runtime.contract import Target
from dflash_engine.runtime.load import DrafterWeights, check_target
from dflash_engine.target.load import eos_tokens, load_config, load_tokenizer, load_weights
from dflash_engine.target.runner import TargetRunner

_COLLAPSED = 1.1
_BETTER_READING, _BETTER_TEXT = (0.98, 1.03), (0.92, 1.08)
"""The most loss and the least reach, over the present ones, that count as better. Other text differs by chance too."""


def _readings(config: DrafterConfig, target: Target) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each usual misreading, with an override that would undo it."""
    for shift in (-1, 1):
        taps = [tap + shift for tap in config.target_layer_ids]
        if min(taps) >= -1 and max(taps) < target.num_layers:
            yield "taps off by one", {"target_layer_ids": taps}
    if config.family != "lilicorr" and config.block_size > 1:
        yield "slot layout", {"shifted": not config.shifted}
    sliding = tuple(window is not None for window in config.windows)
    for causal in dict.fromkeys([(False,) * config.num_layers, (True,) * config.num_layers, sliding]):
        if causal != config.causal:
            yield "causality", {"causal": list(causal)}
    yield "rotary style", {"rope_interleaved": not config.rope_interleaved}
    if config.partial_rotary_factor != 1:
        yield "rotary style", {"partial_rotary_factor": 1}
    for scale in dict.fromkeys([1.0, config.hidden_size**0.5]):
        if abs(scale / (config.input_embedding_scale or target.embedding_scale) - 1) > 0.01:
            yield "embedding scale", {"input_embedding_scale": scale}


def _encode(tokenizer: Any, chats: Sequence[Messages], template: Mapping[str, Any] | None) -> list[list[int]]:
    if template is not None:
        return encode_chats(tokenizer, chats, template)
    return [tokenizer.encode("\n".join(str(message["content"]) for message in chat)) for chat in chats]


def _texts(tokenizer: Any, template: Mapping[str, Any] | None) -> Iterator[tuple[str, str, Mapping[str, Any] | None]]:
    """Other ways to prompt: what each is, the option that gives it, and its template's keywords."""
    if not tokenizer.chat_template:
        return
    if template is None:
        yield "chat template", "leave --raw out", {"enable_thinking": False}
        return
    yield "chat template", "--raw", None
    other = {**template, "enable_thinking": not template.get("enable_thinking")}
    yield "thinking mode", f"--chat-template-kwargs '{json.dumps(other)}'", other


@torch.no_grad()
def examine(
    drafter: Source,
    target: Source,
    chats: Sequence[Messages],
    *,
    overrides: Mapping[str, Any],
    template: Mapping[str, Any] | None,
    dtype: torch.dtype,
    device: torch.device,
    tokens: int = 40,
    device_map: Any = None,
) -> dict[str, Any]:
    """`template` holds the chat template's keywords; None uses no template."""
    config, target_config, tokenizer = read_config(drafter, overrides), load_config(target), load_tokenizer(target)
    text = target_config.get_text_config()
    check_target(config, text.hidden_size, text.vocab_size, text.num_hidden_layers)
    if tokenizer is None:
        raise UsageError(f"the target {target} has no tokenizer, so it cannot be prompted")
    near = {tap + shift for tap in config.target_layer_ids for shift in (-1, 0, 1)}
    taps = sorted(near.intersection(range(-1, text.num_hidden_layers)))
    model = load_weights(target, target_config, dtype, device, device_map)
    stops, runner = eos_tokens(model), TargetRunner(model, taps)

    def weights(change: Mapping[str, Any]) -> DrafterWeights:
        return DrafterWeights(drafter, runner.parts, speculation="published", overrides={**overrides, **change})

    template = template if tokenizer.chat_template else None
    answers = answer(runner, prompts := _encode(tokenizer, chats, template), tokens, stops)
    present, tried = score(as_read := weights({}), answers, taps), list[dict[str, Any]]()

    def record(name: str, fix: str, found: Score, bars: tuple[float, float], counts: bool = True) -> None:
        better = counts and found.loss < bars[0] * present.loss and found.reach > bars[1] * present.reach
        tried.append({"misreading": name, "fix": fix, "loss": found.loss, "tau": found.tau, "better": better})

    for name, change in _readings(config, runner.parts):
        [(key, value)] = change.items()
        fix = f"--override {key}={json.dumps(value, separators=(',', ':'))}"
        record(name, fix, score(weights(change), answers, taps), _BETTER_READING)
        tried[-1]["override"] = change
    for name, fix, other in _texts(tokenizer, template):
        if (others := _encode(tokenizer, chats, other)) != prompts:
            texts = answer(runner, others, tokens, stops)
            if any(len(each.tokens) > each.prompt_length + 1 for each in texts):
                # A chat model without its template repeats itself, which flatters any drafter.
                fair = other is not None or present.tau < _COLLAPSED
                record(name, fix, score(as_read, texts, taps), _BETTER_TEXT, fair)
    better = sorted((each for each in tried if each["better"]), key=lambda each: each["loss"])
    return {
        "healthy": present.tau >= _COLLAPSED and not better,
        "tau": present.tau,
        "loss": present.loss,
        "acceptance_by_slot": present.by_slot,
        "tried": tried,
        "better": better,
    }
