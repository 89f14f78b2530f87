"""What each `quantize` setting stores. It changes the drafts a little and the output not at all."""

from typing import NamedTuple

import torch

from dflash_engine.errors import UsageError
from dflash_engine.ops.quantize import FP8
from dflash_engine.ops.select import has_triton, native_isa
from dflash_engine.settings import Precision, Speculation


class Recipe(NamedTuple):
    """None keeps the drafter's own dtype, or for the head the target's own."""

    layers: Precision | None = None
    head: Precision | None = None
    kv: torch.dtype | None = None

    @property
    def setting(self) -> str | None:
        """The `quantize` that gives it."""
        return next((name for name, recipe in _RECIPES.items() if recipe == self), "auto")

    def weight_bytes(self, dtype: torch.dtype) -> float:
        return dtype.itemsize if self.layers is None else 0.5 if self.layers == "int4" else 1


_RECIPES = {
    None: Recipe(),
    "int8": Recipe("int8", "int8"),
    "fp8": Recipe("fp8", "int4", FP8),
    "int4": Recipe("int4", "int4", FP8),
}


def choose_recipe(speculation: Speculation, dtype: torch.dtype, device: torch.device, backend: str) -> Recipe:
    """The automatic choice never takes 4-bit layers: what they cost a large drafter's acceptance is not known."""
    lacks_fp8 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9)
    if speculation.quantize == "auto":
        if has_triton(device):
            recipe = _RECIPES["int8" if lacks_fp8 else "fp8"]
            # A backend that was asked for by name may not read fp8.
            return recipe if backend.upper() in ("AUTO", "TRITON") else recipe._replace(kv=None)
        # With AVX2 a block's product is bound by arithmetic, and widening the weights only adds to it.
        return Recipe() if native_isa(device, dtype) in (None, "avx2") else Recipe(head="int8")
    if lacks_fp8 and speculation.quantize in ("fp8", "int4"):
        raise UsageError(f"quantize={speculation.quantize!r} needs fp8 tensor cores, which this GPU lacks: use 'int8'")
    return _RECIPES[speculation.quantize]
