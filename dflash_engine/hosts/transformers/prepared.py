"""What is kept for a model between calls: its repacked weights, the drafter and their pools."""

from collections.abc import Generator, Hashable, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from dflash_engine.checkpoints.files import Source
from dflash_engine.checkpoints.known import known_drafter
from dflash_engine.checkpoints.load import read_config
from dflash_engine.engine.lookahead import Lookahead
from dflash_engine.engine.proposer import Proposer
from dflash_engine.hosts.options import drafter_options
from dflash_engine.runtime.contract import Capacity
from dflash_engine.runtime.load import DrafterWeights, check_target
from dflash_engine.target.borrow import borrow, fingerprint
from dflash_engine.target.load import length_limit

_STEP = 512
"""Pools grow by so many tokens a row, so that calls of like lengths share them."""


class _Prepared:
    def __init__(self, model: Any, source: Source, options: dict[str, Any], key: Hashable) -> None:
        config, text = read_config(source, options.get("overrides")), model.config.get_text_config()
        check_target(config, text.hidden_size, text.vocab_size, text.num_hidden_layers)
        self.key, self._limit = key, length_limit(model.config)
        self._runner = borrow(model, config.target_layer_ids)
        self._weights = DrafterWeights(source, self._runner.parts, trees=self._runner.takes_trees, **options)
        self._lookahead: Lookahead | None = None

    def fit(self, rows: int, length: int) -> Lookahead:
        length = min(-(-length // _STEP) * _STEP, self._limit)
        if self._lookahead is not None:
            held = self._lookahead.capacity
            if held.max_requests >= rows and held.max_length >= length:
                return self._lookahead
        self._lookahead, on_gpu = None, self._runner.device.type == "cuda"
        page, block = 64 if on_gpu else 16, self._weights.draft_tokens + 1
        capacity = Capacity(
            max_requests=rows, max_length=length, pool_tokens=rows * (length + block + page), page_size=page
        )
        self._lookahead = Lookahead(self._runner, Proposer(self._weights, self._runner, capacity))
        return self._lookahead


_IDLE = WeakKeyDictionary[Any, _Prepared]()


@contextmanager
def lookahead_for(
    model: Any, drafter: Source, options: Mapping[str, Any] | None, rows: int, length: int
) -> Generator[Lookahead]:
    """Calls that overlap, as from two threads, each get their own."""
    source = known_drafter(model.name_or_path) if drafter == "auto" else drafter
    keywords = drafter_options(options)
    key = str(source), repr(keywords), fingerprint(model)
    prepared = _IDLE.pop(model, None)
    if prepared is None or prepared.key != key:
        del prepared
        prepared = _Prepared(model, source, keywords, key)
    yield prepared.fit(rows, length)
    _IDLE[model] = prepared


def release(model: Any) -> None:
    """Frees what `speculative_generate` keeps for `model`. Deleting the model does so too."""
    _IDLE.pop(model, None)
