"""What a training run is asked for. Importing it loads no torch."""

from dataclasses import dataclass, field, fields
from typing import Any

from dflash_engine.checks import check_choice, check_int, check_number
from dflash_engine.config import MAX_LAYERS
from dflash_engine.errors import UsageError

_MOST = {"layers": MAX_LAYERS, "taps": MAX_LAYERS, "answers": 64, "documents": 2**16}


def _option(default: Any, kind: type, meaning: str, choices: tuple[str, ...] | None = None) -> Any:
    return field(default=default, metadata={"type": kind, "help": meaning, "choices": choices})


@dataclass(frozen=True, kw_only=True)
class Training:
    """A default of None is chosen from the target and the device."""

    family: str = _option(None, str, "by default that of --init, or dflash", ("dflash", "dflash2", "dspark"))
    init: str | None = _option(None, str, "start from this drafter, with its sizes")
    layers: int | None = _option(None, int, "5, or 2 for a small target")
    mlp: int | None = _option(None, int, "the MLP's width")
    block_size: int | None = _option(None, int, "16, or 8 for a small target")
    taps: int | None = _option(None, int, "how many of the target's layers it reads")
    rank: int | None = _option(None, int, "of DFlash2's or DSpark's head: 256, or 64 for a small target")
    window: int | None = _option(None, int, "make every layer slide over so many tokens")

    minutes: float | None = _option(None, float, "end after so long, with the writing of answers")
    steps: int | None = _option(None, int, "end after so many steps; without either, after six passes over the data")
    max_tokens: int = _option(None, int, "of an answer: 1024, or 128 on a CPU")
    answers: int = _option(1, int, "for each prompt; all but the first open with a few sampled tokens")
    temperature: float = _option(0.0, float, "of the answers")
    features: str = _option("auto", str, "auto keeps them while they take under 8 GiB", ("auto", "cached", "online"))

    scheme: str = _option("anchors", str, "where blocks start", ("anchors", "grid"))
    documents: int = _option(16, int, "in a step, over all processes")
    anchors: int = _option(None, int, "the most blocks of one document in a step: 128, or 16 on a CPU")
    short_blocks: float = _option(
        0.0, float, "the share of the run in which most steps have half blocks, twice as many"
    )
    loss: str = _option(
        "ce", str, "kl and tv distil the target's likeliest tokens", ("ce", "kl", "tv", "ce+kl", "ce+tv")
    )
    weighting: str = _option("decay", str, "of a block's slots", ("decay", "dpace"))
    softmax: int = _option(None, int, "tokens in the loss's softmax; 0 is all, the default on a GPU")
    optimizer: str = _option("muon", str, "for the layers' matrices", ("muon", "adamw"))
    learning_rate: float = _option(None, float, "at its peak: 6e-4, or 3e-3 for a small target")
    seed: int = _option(0, int, "of the weights and the batches")

    def __post_init__(self) -> None:
        for each in fields(self):
            name, value = each.name.replace("_", "-"), getattr(self, each.name)
            if value is None:
                continue
            if choices := each.metadata["choices"]:
                check_choice(name, value, choices)
            elif each.metadata["type"] is int:
                check_int(name, value, int(each.name not in ("softmax", "seed")), _MOST.get(each.name, 2**31 - 1))
            elif each.metadata["type"] is float:
                check_number(name, value, 0, above=each.name not in ("temperature", "short_blocks"))
        check_number("short-blocks", self.short_blocks, 0, 1)
        if self.minutes and self.steps:
            raise UsageError("give minutes or steps, not both")
        if self.init and any((self.layers, self.mlp, self.block_size, self.taps)):
            raise UsageError("a drafter that starts from another has that one's sizes")
