"""transformers' decoding loop, with its processors, criteria and random stream, over logits computed ahead."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from dflash_engine.checkpoints.files import Source
from dflash_engine.engine.lookahead import Lookahead, Row
from dflash_engine.errors import UsageError
from dflash_engine.hosts.transformers.prepared import lookahead_for

_ROW_WISE = (
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.NoBadWordsLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
)
"""Processors that keep no state and treat each row alone."""
_UNDERSTOOD = {"attention_mask", "position_ids", "cache", "past_key_values", "use_cache", "logits_to_keep"}

type Column = tuple[Tensor, Tensor | None, Tensor | None]
"""The next token of every row, with their scores and logits if they are wanted."""


def _prompts(ids: Tensor, config: Any, inputs: Mapping[str, Any]) -> list[list[int]]:
    """The rows without their padding. Anything that would make `generate` compute something else is refused."""
    given = {name: value for name, value in inputs.items() if value is not None and value != {}}
    refused = sorted(given.keys() - _UNDERSTOOD)
    refused += [name for name in ("output_attentions", "output_hidden_states") if getattr(config, name)]
    refused += [name for name, value in given.items() if getattr(value, "_is_user_defined", False)]
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample", "assisted_generation"):
        refused.append(mode)
    if refused:
        raise UsageError(f"speculative_generate does not take {', '.join(refused)}")
    real = given.get("attention_mask", torch.ones_like(ids)).bool()
    if not real.numel() or not real[:, -1].all() or (real[:, :-1] > real[:, 1:]).any():
        raise UsageError("speculative_generate needs prompts that are not empty, padded on the left only")
    if "position_ids" in given and ((given["position_ids"] != real.cumsum(1) - 1) & real).any():
        raise UsageError("speculative_generate takes no position_ids but those that count the tokens from 0")
    return [row[mask].tolist() for row, mask in zip(ids, real, strict=True)]


class _Decoding:
    """Whoever takes the columns keeps `ids` and `live` up to date."""

    def __init__(self, lookahead: Lookahead, rows: list[Row], ids: Tensor, processors: Any, config: Any) -> None:
        self._lookahead, self._rows, self._processors, self._config = lookahead, rows, processors, config
        self.ids, self.live = ids, [True] * len(rows)

    def _extend(self, rows: list[Row]) -> None:
        if needy := [row for row in rows if row.logits is None]:
            self._lookahead.extend(needy)

    def together(self) -> Iterator[Column]:
        """Processors and the sampler see the whole batch at each position, exactly as in `generate`."""
        blank = torch.zeros_like(self._rows[0].all_logits[0])
        while True:
            self._extend([row for row in self._rows if self.live[row.slot]])
            logits = torch.stack(
                [row.logits if self.live[row.slot] and row.logits is not None else blank for row in self._rows]
            )
            scores = self._processors(self.ids, logits := logits.to(self.ids.device))
            tokens = torch.multinomial(scores.softmax(1), 1)[:, 0] if self._config.do_sample else scores.max(1).indices
            for row, token in zip(self._rows, tokens.tolist(), strict=True):
                if self.live[row.slot]:
                    row.push(token)
            yield tokens, scores, logits

    def apart(self, stops: set[int]) -> Iterator[Column]:
        """Greedy rows run ahead of one another, so that every pass serves them all."""
        padded, picked = self.ids.tolist(), [deque[int]() for _ in self._rows]
        active = list(self._rows)
        while True:
            while any(live and not queue for live, queue in zip(self.live, picked, strict=True)):
                self._extend(active := [row for row in active if self.live[row.slot]])
                for row in list(active):
                    ids = padded[row.slot]
                    while row.logits is not None and row in active:
                        token = self._pick(ids, row.logits)
                        for each in (ids, picked[row.slot]):
                            each.append(token)
                        row.push(token)
                        if token in stops or len(ids) >= self._config.max_length:
                            active.remove(row)
            yield self.ids.new_tensor([queue.popleft() if queue else 0 for queue in picked]), None, None

    def _pick(self, ids: list[int], logits: Tensor) -> int:
        if not self._processors:
            return int(logits.max(0).indices)
        scores = self._processors(self.ids.new_tensor([ids]), logits[None].to(self.ids.device, copy=True))
        return int(scores.max(1).indices)


def _decode(decoding: _Decoding, processors: Any, criteria: Any, config: Any, streamer: Any) -> Any:
    detailed, pad = config.return_dict_in_generate, config._pad_token_tensor
    scores, logits = (() if detailed and wanted else None for wanted in (config.output_scores, config.output_logits))
    stops = [each.eos_token_id for each in criteria if type(each) is transformers.EosTokenCriteria]
    pads = any(hasattr(each, "eos_token_id") for each in criteria)
    # Without a stop token, `generate` lets a finished row run on.
    independent = not config.do_sample and scores is None and logits is None and (pads or len(criteria) == 1)
    if independent and len(decoding.live) > 1 and all(type(each) in _ROW_WISE for each in processors):
        columns = decoding.apart({token for each in stops for token in each.tolist()})
    else:
        columns = decoding.together()
    finished = torch.zeros(len(decoding.ids), dtype=torch.bool, device=decoding.ids.device)
    for tokens, new_scores, new_logits in columns:
        scores = None if scores is None else (*scores, new_scores)
        logits = None if logits is None else (*logits, new_logits)
        if not all(decoding.live):
            tokens = torch.where(finished, pad.to(tokens.device), tokens)
        decoding.ids = torch.cat([decoding.ids, tokens[:, None]], 1)
        if streamer is not None:
            streamer.put(tokens.cpu())
        finished |= criteria(decoding.ids, scores)
        if all(done := finished.tolist()):
            break
        decoding.live = [not (pads and flag) for flag in done]
    if not detailed:
        return decoding.ids
    outputs: dict[str, Any] = {"sequences": decoding.ids, "scores": scores, "logits": logits}
    return GenerateDecoderOnlyOutput(**outputs)


def speculative_generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    drafter: Source = "auto",
    drafter_options: Mapping[str, Any] | None = None,
    **model_kwargs: Any,
) -> Any:
    """The `custom_generate` of `model.generate`, which hands it `drafter` and `drafter_options`."""
    # `generate` gives its streamer the prompt, and then does not pass it on.
    caller = sys._getframe(1)
    streamer = caller.f_locals.get("streamer") if caller.f_code.co_name == "generate" else None
    try:
        prompts = _prompts(input_ids, generation_config, model_kwargs)
        length = generation_config.max_length - input_ids.shape[1] + max(map(len, prompts))
        with torch.no_grad(), lookahead_for(model, drafter, drafter_options, len(prompts), length) as lookahead:
            decoding = _Decoding(lookahead, lookahead.start(prompts), input_ids, logits_processor, generation_config)
            return _decode(decoding, logits_processor, stopping_criteria, generation_config, streamer)
    finally:
        if streamer is not None:
            streamer.end()
