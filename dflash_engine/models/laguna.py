"""Laguna's DFlash: a norm on each tap, each layer's own norm on the context, and a gate on each head."""

from typing import Any

import torch
from torch import Tensor, nn

from dflash_engine.config import DrafterConfig
from dflash_engine.models.drafter import DraftModel
from dflash_engine.models.layers import Norm
from dflash_engine.ops.plain import Ops, rms_norm
from dflash_engine.settings import Precision


class LagunaModel(DraftModel):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        taps = config.target_layer_ids
        self.aux_hidden_norms: Any = nn.ModuleList(Norm(torch.ones(config.target_hidden_size)) for _ in taps)
        self._tap_weights: Tensor | None = None
        layers: Any = self.layers
        for layer in layers:
            layer.self_attn.g_proj = nn.Linear(config.hidden_size, config.num_heads, bias=False)

    def _joined_norms(self) -> Tensor:
        return torch.stack([norm.weight for norm in self.aux_hidden_norms])

    def freeze(self, ops: Ops, precision: Precision | None = None) -> None:
        super().freeze(ops, precision)
        self._tap_weights = self._joined_norms()

    def project(self, features: Tensor, operand: bool = False) -> Tensor:
        """The layers' norms share their division, which is done here. Their weights join the K/V projection."""
        weights, eps = (
            self._joined_norms() if self._tap_weights is None else self._tap_weights,
            self.config.rms_norm_eps,
        )
        taps = rms_norm(features.unflatten(1, weights.shape), None, eps) * weights
        return rms_norm(super().project(taps.flatten(1)), None, eps)

    def _context_weights(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = super()._context_weights()
        norms = torch.stack([layer.get_parameter("input_layernorm.weight") for layer in self.layers])
        return (weight.unflatten(0, (len(norms), -1)) * norms[:, None]).flatten(0, 1), bias
