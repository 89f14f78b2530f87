"""Turns a request's tokens into text as they come, and finds its stop strings."""

from typing import Any

from tokenizers.decoders import DecodeStream

_CONTEXT_TOKENS = 8


class TextStream:
    def __init__(self, tokenizer: Any, prompt: list[int], stops: tuple[str, ...]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # The prompt's end decides whether the first token starts with a space.
        context = prompt[-_CONTEXT_TOKENS:]
        whole = not tokenizer.decode(context).endswith("\ufffd")
        self._stream = DecodeStream(ids=context if whole else [], skip_special_tokens=True)
        self._undecoded: list[int] = []
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        """The text that is now certain."""
        piece = self._stream.step(self._tokenizer.backend_tokenizer, token)
        if piece is None:
            self._undecoded.append(token)
            return ""
        self._undecoded.clear()
        text = self._held + piece
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        certain = next(starts, len(text))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        return self._held + self._tokenizer.decode(self._undecoded, skip_special_tokens=True)
