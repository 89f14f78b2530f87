"""One request's state."""

from collections import Counter, deque
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from dflash_engine.engine.proposer import Wish
from dflash_engine.engine.results import Result, Update
from dflash_engine.engine.text import TextStream
from dflash_engine.settings import SamplingParams
from dflash_engine.speculation.tree import NO_DRAFTS
from dflash_engine.speculation.verify import Case


class Request:
    def __init__(
        self,
        index: int,
        prompt: list[int],
        params: SamplingParams,
        max_length: int,
        eos: Collection[int],
        tokenizer: Any,
        updates: deque[Update],
    ) -> None:
        self.params = params
        self.result = Result(prompt_token_ids=prompt, logprobs=None if params.logprobs is None else [])
        self.tokens = list(prompt)
        self.slot = -1
        self.computed = 0
        """Leading tokens whose K/V is stored."""
        self.tree = NO_DRAFTS
        # With one seed the drafter and the target share their noise, so that they tend to draw the same token.
        # The ratio rule needs the opposite: independent noise.
        self.seed = self.draft_seed = params.seed or 0
        if params.seed is None and not params.greedy:
            self.seed, self.draft_seed = torch.randint(2**62, (2,)).tolist()
        self._end = min(max_length, len(prompt) + (params.max_tokens or max_length))
        self._stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos)}
        self._prompt_set = set(prompt) if params.penalised else set()
        self._counts = Counter[int]()
        self._text = None if tokenizer is None else TextStream(tokenizer, prompt, params.stop_strings)
        self._index, self._updates = index, updates

    @property
    def finished(self) -> bool:
        return self.result.finish_reason is not None

    @property
    def remaining(self) -> int:
        """Tokens that it may still return."""
        return self._end - len(self.tokens)

    @property
    def unread(self) -> int:
        """Tokens left to prefill. Once there is output, the newest token is the anchor and waits for a verify pass."""
        return len(self.tokens) - self.computed - bool(self.result.token_ids)

    def rows(self, prefill_budget: int) -> int:
        """In its next pass."""
        return min(self.unread, prefill_budget) if self.unread else len(self.tree.tokens) + 1

    def rewind(self) -> None:
        """Its slot and its K/V are gone."""
        self.slot, self.computed, self.tree = -1, 0, NO_DRAFTS

    def case(self) -> Case:
        # A seeded request takes the target's own draw, so its text depends on no drafter.
        tree = replace(self.tree, proposal=None) if self.tree.proposal and self.params.seed is not None else self.tree
        return Case(self.params, self.seed, len(self.tokens), tree, self._prompt_set, self._counts)

    def wish(self, shares_noise: bool = False) -> Wish:
        temperature = 0.0 if self.params.greedy else self.params.temperature
        return Wish(self.slot, self.tokens, self.remaining, temperature, self.seed if shares_noise else self.draft_seed)

    def emit(self, tokens: list[int], logprobs: list[dict[int, float]]) -> int:
        """Appends accepted drafts and then the target's token, up to a stop. Returns how many it took."""
        result, verified = self.result, bool(self.result.token_ids)
        if verified:
            result.accept_lengths.append(0)
        for count, token in enumerate(tokens, 1):
            self.tokens.append(token)
            self._counts[token] += 1
            result.token_ids.append(token)
            if verified:
                result.accept_lengths[-1] = count
            if result.logprobs is not None:
                result.logprobs.append(logprobs[count - 1])
            text = self._advance(token)
            result.text += text
            last = result if self.finished else None
            self._updates.append(
                Update(index=self._index, token_id=token, text=text, drafted=count < len(tokens), result=last)
            )
            if last:
                return count
        return len(tokens)

    def _advance(self, token: int) -> str:
        """Settles whether `token` ends the request, and returns the text that it releases."""
        stream, stops = self._text, token in self._stop_ids
        text = stream.push(token) if stream and not stops else ""
        if stops or (stream and stream.stopped):
            self.result.finish_reason = "stop"
        elif not self.remaining:
            self.result.finish_reason = "length"
        return text + stream.flush() if stream and self.finished else text
