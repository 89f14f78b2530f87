"""Weight quantisation: the one definition of what each precision stores."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dflash_engine.settings import Precision

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
_INT4_CLIPS = (1.0, 0.93, 0.86, 0.79)
_CHUNK = 2**24


class Quantized(NamedTuple):
    values: Tensor
    """[outputs, inputs]: e4m3 for fp8, else int8; int4 takes -8 to 7."""
    scales: Tensor
    """float32 [outputs, groups]. The 8-bit precisions have one group."""

    def dense(self) -> Tensor:
        return (self.values.float().unflatten(1, (self.scales.shape[1], -1)) * self.scales[..., None]).flatten(1)


def quantize(weight: Tensor, precision: Precision, group: int) -> Quantized:
    """`group` inputs share a scale under int4. Rows go in chunks, which bounds the float32 copies."""
    parts = [
        _quantize(rows.float(), precision, group) for rows in weight.detach().split(max(_CHUNK // weight.shape[1], 1))
    ]
    return Quantized(*(torch.cat(column) for column in zip(*parts, strict=True)))


def _quantize(weight: Tensor, precision: Precision, group: int) -> Quantized:
    if precision != "int4":
        scales = weight.abs().amax(1, keepdim=True).clamp(min=1e-30) / (FP8_MAX if precision == "fp8" else 127)
        scaled = weight / scales
        return Quantized(
            scaled.clamp(-FP8_MAX, FP8_MAX).to(FP8) if precision == "fp8" else scaled.round().to(torch.int8), scales
        )
    groups = weight.unflatten(1, (-1, math.gcd(group, weight.shape[1])))
    high, low = groups.amax(2, keepdim=True), groups.amin(2, keepdim=True)
    # The range has one more negative step, so the scale takes the sign that sends the extreme weight to -8.
    extreme = torch.where(high > -low, high, low)
    extreme = extreme.masked_fill(extreme.abs() < 1e-30, 1e-30)

    def steps(scales: Tensor) -> Tensor:
        return (groups / scales).round_().clamp_(-8, 7)

    # Scales are exact in bfloat16, the type in which a GPU applies them.
    choices = torch.stack([(extreme * clip / -8).bfloat16().float() for clip in _INT4_CLIPS])
    errors = torch.stack([(steps(scales) * scales - groups).square_().sum(2, keepdim=True) for scales in choices])
    scales = choices.gather(0, errors.min(0, keepdim=True).indices)[0]
    return Quantized(steps(scales).flatten(1).to(torch.int8), scales[..., 0])


def pack_nibbles(low: Tensor, high: Tensor) -> Tensor:
    """Two int4 values to a byte."""
    return (low & 15) | (high << 4)
