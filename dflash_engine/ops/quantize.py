"""Quantisation: the one definition of what each precision stores."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_engine.settings import Precision
from dflash_kernels.formats import INT4_GROUP, INT4_LEVELS

FP8 = torch.float8_e4m3fn
_TOP_LEVELS = (1, 0, -1, -2, -3)
"""Where a group's top level is tried, in e4m3 steps from its largest weight."""
_CHUNK = 2**24


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` in an 8-bit float type. The cast alone would overflow to NaN."""
    limit = torch.finfo(dtype).max
    return x.clamp(-limit, limit).to(dtype)


def operand_dtype(precision: Precision | None, dtype: torch.dtype) -> torch.dtype:
    """What inputs are rounded to before a product. e5m2 has the range of float16, so it needs no scale."""
    return torch.float8_e5m2 if precision in ("fp8", "int4") else dtype


def _magnitudes(shifts: Tensor) -> Tensor:
    """The eight levels [..., 8] of groups with these `shifts` [...]."""
    return (shifts[..., None] + shifts.new_tensor(INT4_LEVELS)).view(FP8).float()


class Quantized(NamedTuple):
    values: Tensor
    """[outputs, inputs]: int8, e4m3, or for int4 a uint8 that holds a sign bit and then three bits of level."""
    scales: Tensor
    """float32 [outputs]"""
    shifts: Tensor | None = None
    """For int4, uint8 [outputs, groups]."""

    def dense(self) -> Tensor:
        if self.shifts is None:
            return self.values.float() * self.scales[:, None]
        levels, inputs = _magnitudes(self.shifts), self.values.shape[1]
        values = torch.cat([levels, -levels], 2).gather(2, _groups(self.values).long())
        return values.flatten(1)[:, :inputs] * self.scales[:, None]


def _groups(x: Tensor) -> Tensor:
    return F.pad(x, (0, -x.shape[1] % INT4_GROUP)).unflatten(1, (-1, INT4_GROUP))


def quantize(weight: Tensor, precision: Precision) -> Quantized:
    """Rows go in chunks, which bounds the float32 copies."""
    parts = [_quantize(rows.float(), precision) for rows in weight.detach().split(max(_CHUNK // weight.shape[1], 1))]
    return Quantized(*(torch.cat(column) for column in zip(*parts, strict=True) if column[0] is not None))


def _quantize(weight: Tensor, precision: Precision) -> Quantized:
    scales = weight.abs().amax(1).clamp(min=1e-30) / (127 if precision == "int8" else 416)
    scaled = (weight / scales[:, None]).nan_to_num_()
    if precision != "int4":
        return Quantized(narrow(scaled, FP8) if precision == "fp8" else scaled.round_().to(torch.int8), scales)
    sizes = _groups(scaled).abs()
    largest = narrow(sizes.amax(2), FP8).view(torch.uint8).int() - INT4_LEVELS[-1]

    def nearest(shifts: Tensor) -> tuple[Tensor, Tensor]:
        levels = _magnitudes(shifts)
        chosen = torch.searchsorted((levels[..., 1:] + levels[..., :-1]) / 2, sizes)
        return chosen, levels.gather(2, chosen).sub_(sizes).square_().sum(2)

    choices = torch.stack([(largest + step).clamp(0, 126 - INT4_LEVELS[-1]).byte() for step in _TOP_LEVELS])
    errors = torch.stack([nearest(shifts)[1] for shifts in choices])
    shifts = choices.gather(0, errors.min(0, keepdim=True).indices)[0]
    levels = nearest(shifts)[0].flatten(1)[:, : weight.shape[1]].byte()
    return Quantized(levels | ((scaled < 0).byte() << 3), scales, shifts)
