"""Linear layers in the forms that the CPU multiplies fastest."""

from functools import cache

import torch
from torch import Tensor, nn


def join_linears(*parts: nn.Linear) -> nn.Linear:
    """One layer whose outputs are those of `parts`, in order."""
    weight = torch.cat([part.weight for part in parts])
    return linear_of(weight, None if parts[0].bias is None else torch.cat([part.bias for part in parts]))


def linear_of(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """A frozen layer over these very tensors."""
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear


class PrepackedLinear(nn.Module):
    """Weights in oneDNN's blocked layout. `nn.Linear` repacks them on every call, which doubles its time."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), None)
        self.offset = None if linear.bias is None else linear.bias.detach().clone()
        self.multiply = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.packed, self.offset, "none", [], "")


@cache
def _can_prepack(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def widened(x: Tensor) -> Tensor:
    """In float32 on a CPU that only emulates products of its dtype, which takes many times longer."""
    return x.float() if x.is_cpu and x.itemsize == 2 and not _can_prepack(x.dtype) else x


def prepack(linear: nn.Linear) -> nn.Module:
    return PrepackedLinear(linear) if linear.weight.is_cpu and _can_prepack(linear.weight.dtype) else linear
