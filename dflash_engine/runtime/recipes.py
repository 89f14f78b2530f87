"""What each `quantize` setting stores. It changes the drafts a little and the output not at all."""

from typing import NamedTuple

import torch

from dflash_engine.config import DrafterConfig
from dflash_engine.settings import Precision, Speculation


class Recipe(NamedTuple):
    """None keeps the drafter's own dtype, or for the head the target's own."""

    layers: Precision | None = None
    head: Precision | None = None
    kv: torch.dtype | None = None


def choose_recipe(speculation: Speculation, config: DrafterConfig, dtype: torch.dtype, device: torch.device) -> Recipe:
    return Recipe()
