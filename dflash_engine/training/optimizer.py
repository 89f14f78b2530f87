"""AdamW, and Muon for the layers' matrices."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dflash_engine.training.options import Training

_WARM_UP, _DECAY, _TABLE_PACE, _TABLE_EPS = 0.04, 0.1, 5, 1e-5


def _orthogonal(x: Tensor) -> Tensor:
    """Newton-Schulz steps. torch.optim.Muon takes them in bfloat16 always, which many CPUs can only emulate."""
    tall = x.shape[0] > x.shape[1]
    x = (x.T if tall else x).to(torch.bfloat16 if x.is_cuda else x.dtype)
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x


class Optimizer:
    def __init__(self, model: nn.Module, options: Training) -> None:
        self._weights = {name: x for name, x in model.named_parameters() if x.requires_grad}
        self._peak = options.learning_rate
        matrices = [name for name, x in self._weights.items() if x.dim() == 2 and name.startswith(("layers.", "fc."))]
        self._momenta = {
            name: torch.zeros_like(self._weights[name]) for name in matrices if options.optimizer == "muon"
        }
        self._others = {name: x for name, x in self._weights.items() if name not in self._momenta}
        tables = [name for name in self._others if "markov_w" in name or "codebook" in name]
        groups = [
            {"params": [x for name, x in self._others.items() if name not in tables], "pace": 1},
            # A token's row is seldom touched, so it takes long steps, but not on the faint push of every softmax.
            # Decay removes the first noise from the rows that no text touches.
            {
                "params": [self._others[name] for name in tables],
                "pace": _TABLE_PACE,
                "eps": _TABLE_EPS,
                "weight_decay": _DECAY,
            },
        ]
        self._adam = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0, fused=True)

    @torch.no_grad()
    def step(self, progress: float) -> None:
        """`progress` runs from 0 to 1, for a warm-up and then a cosine."""
        rate = self._peak * min((progress + 0.002) / _WARM_UP, 1) * (1 + math.cos(math.pi * progress)) / 2
        nn.utils.clip_grad_norm_(self._weights.values(), 1.0)
        for group in self._adam.param_groups:
            group["lr"] = rate * group["pace"]
        self._adam.step()
        for name, momentum in self._momenta.items():
            weight = self._weights[name]
            assert weight.grad is not None
            update = _orthogonal(weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95))
            weight.mul_(1 - _DECAY * rate).add_(update, alpha=-rate * 0.2 * max(weight.shape) ** 0.5)
        for weight in self._weights.values():
            weight.grad = None

    def state(self) -> dict[str, Tensor]:
        """With the weights themselves."""
        adam = {
            f"{key}/{name}": x for name, weight in self._others.items() for key, x in self._adam.state[weight].items()
        }
        return adam | {f"momentum/{name}": x for name, x in self._momenta.items()} | self._weights

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor]) -> None:
        for key, x in state.items():
            kind, _, name = key.rpartition("/")
            if kind in ("", "momentum"):
                (self._momenta if kind else self._weights)[name].copy_(x)
            else:
                self._adam.state[self._weights[name]][kind] = x.to(self._weights[name].device, copy=True)
