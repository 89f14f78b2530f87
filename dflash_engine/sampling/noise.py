"""Noise that is a pure function of seed, position and token, so a draw depends on no batch and no history."""

import torch
from torch import Tensor

# The multipliers of MurmurHash3's finaliser and the golden ratio, as signed 32-bit integers.
_MIX_A, _MIX_B, _GOLDEN = -2048144789, -1028477387, -1640531527


def _mix(x: Tensor) -> Tensor:
    """Scrambles int32 values in place. The masks turn arithmetic shifts into logical ones."""
    x ^= (x >> 16).bitwise_and_(0xFFFF)
    x *= _MIX_A
    x ^= (x >> 13).bitwise_and_(0x7FFFF)
    x *= _MIX_B
    x ^= (x >> 16).bitwise_and_(0xFFFF)
    return x


def gumbel(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """Standard Gumbel noise, float32 [..., n], for int64 `seeds` and `positions` [...] and `tokens` [..., n] or [n]."""
    low, high = seeds.to(torch.int32), (seeds >> 32).to(torch.int32)
    place = positions.to(torch.int32) * _GOLDEN
    # Two keys: with one, the noise of two rows would be the same values in another order.
    first = _mix(_mix(low + _GOLDEN) ^ _mix(high + place))
    second = _mix(_mix(high ^ _MIX_A) + _mix(first ^ low) + place)
    bits = _mix((_mix(tokens.to(torch.int32) + _GOLDEN) ^ first[..., None]).mul_(_MIX_B).add_(second[..., None]))
    # Winners have the smallest uniforms, and float32 is finest near zero.
    uniform = bits.bitwise_and_(0x7FFFFFFF).float().add_(0.5).mul_(-(2.0**-31)).clamp_(min=2.0**-24 - 1)
    return uniform.log1p_().neg_().log_().neg_()


def draw(scores: Tensor, seeds: Tensor, positions: Tensor, tokens: Tensor | None = None) -> Tensor:
    """An index [...] distributed as softmax(`scores` [..., n]). `tokens` names the columns, if not 0 to n - 1."""
    if tokens is None:
        tokens = torch.arange(scores.shape[-1], device=scores.device, dtype=torch.int32)
    return gumbel(seeds, positions, tokens).add_(scores).max(-1).indices
