"""Gated DeltaNet layers, as in Qwen3.5, on ragged rows and with exact rollback.

A verify pass leaves the state as it was, and keeps its rows. The next pass says where it starts, and so how many
of them were accepted, and applies just those first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_CHUNK = 64


class Run(NamedTuple):
    """Requests with the same number of rows."""

    slots: Tensor
    starts: Tensor
    width: int


class Rows(NamedTuple):
    """Each is float32 [batch, heads, rows, _]."""

    k: Tensor
    v: Tensor
    log_decay: Tensor
    rate: Tensor


def _updates(state: Tensor, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """What each row adds along its key; the decay up to each row; and that from each row to each later one."""
    total = rows.log_decay.cumsum(2)
    decay, between = total.exp(), (total - total.mT).tril().exp().tril()
    misses = rows.rate * (rows.v - decay * (rows.k @ state))
    overlaps = rows.rate * between * (rows.k @ rows.k.mT)
    return torch.linalg.solve_triangular(overlaps, misses, upper=False, unitriangular=True), decay, between


def _advance(state: Tensor, k: Tensor, updates: Tensor, decay: Tensor, between: Tensor) -> Tensor:
    return decay[:, :, -1:] * state + (k.mT * between[:, :, -1:]) @ updates


def is_delta_net(module: nn.Module) -> bool:
    return type(module).__name__ in ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet")


class DeltaNet(nn.Module):
    """Stands in for transformers' layer, whose projections and norm it calls."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.source: Any = source
        self.runs: Sequence[Run] = ()
        self._back = source.conv_kernel_size - 1

    @property
    def slot_bytes(self) -> int:
        return 4 * self.source.num_v_heads * self.source.head_k_dim * self.source.head_v_dim

    def allocate(self, slots: int, block: int) -> None:
        """Runs of more than `block` rows are prefills, of which every row is kept."""
        source, weight = self.source, self.source.conv1d.weight
        heads, keys, values = source.num_v_heads, source.head_k_dim, source.head_v_dim
        self._block, self._state = block, weight.new_zeros((slots, heads, keys, values), dtype=torch.float32)
        self._pending = Rows(*(self._state.new_zeros((slots, heads, block, size)) for size in (keys, values, 1, 1)))
        self._inputs = weight.new_zeros((slots, self._back + block, len(weight)))
        """The convolution's, for the pending rows and a few before them."""
        self._covered = weight.new_zeros(slots, dtype=torch.long)
        """The tokens that the state holds."""

    def _project(self, x: Tensor) -> Sequence[Tensor]:
        source = self.source
        if hasattr(source, "in_proj_qkv"):
            return [layer(x)[0] for layer in (source.in_proj_qkv, source.in_proj_z, source.in_proj_b, source.in_proj_a)]
        *qkv, z, b, a = source.fix_query_key_value_ordering(source.in_proj_qkvz(x), source.in_proj_ba(x))
        return torch.cat([part[0].flatten(1) for part in qkv], 1), z, b[0], a[0]

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        if not self.runs:  # The pass that only finds the attention layers.
            return torch.zeros_like(hidden_states)
        source, (qkv, z, b, a) = self.source, self._project(hidden_states)
        log_decay = -source.A_log.float().exp() * F.softplus(a.float() + source.dt_bias)
        sizes = [len(run.slots) * run.width for run in self.runs]
        parts = zip(self.runs, *(x.split(sizes) for x in (qkv, log_decay, b.sigmoid().float())), strict=True)
        outs = [self._mix(run, *(x.unflatten(0, (-1, run.width)) for x in rest)) for run, *rest in parts]
        out = source.norm(*(x.reshape(-1, source.head_v_dim) for x in (torch.cat(outs).to(qkv.dtype), z)))
        return source.out_proj(out.view(*hidden_states.shape[:2], -1))

    def _resume(self, slots: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """The state after `starts` tokens, and the convolution's inputs just before. A start of 0 is a new request."""
        fresh, steps = starts == 0, torch.arange(max(self._block, self._back), device=slots.device)
        accepted = torch.where(fresh, 0, starts - self._covered[slots])
        unused = (steps[: self._block] >= accepted[:, None])[:, None, :, None]
        pending = Rows(*(x[slots].masked_fill(unused, 0) for x in self._pending))
        state = self._state[slots].masked_fill(fresh[:, None, None, None], 0)
        before = self._inputs[slots[:, None], accepted[:, None] + steps[: self._back]]
        return _advance(state, pending.k, *_updates(state, pending)), before.masked_fill(fresh[:, None, None], 0)

    def _mix(self, run: Run, qkv: Tensor, log_decay: Tensor, rate: Tensor) -> Tensor:
        source, slots, starts = self.source, run.slots.to(qkv.device), run.starts.to(qkv.device)
        state, before = self._resume(slots, starts)
        inputs = torch.cat([before, qkv], 1)
        mixed = F.silu(F.conv1d(inputs.mT, source.conv1d.weight, source.conv1d.bias, groups=inputs.shape[2])).mT
        q, k, v = mixed.float().split([source.key_dim, source.key_dim, source.value_dim], 2)
        q, k = (self._unit_heads(x) for x in (q, k))
        q, v = q * source.head_k_dim**-0.5, v.unflatten(2, (source.num_v_heads, -1)).transpose(1, 2)
        rows, outs = Rows(k, v, log_decay.mT[..., None], rate.mT[..., None]), []
        prefill = run.width > self._block
        size = _CHUNK if prefill else run.width
        for queries, *parts in zip(*(x.split(size, 2) for x in (q, *rows)), strict=True):
            updates, decay, between = _updates(state, chunk := Rows(*parts))
            outs.append(decay * (queries @ state) + (between * (queries @ chunk.k.mT)) @ updates)
            if prefill:
                state = _advance(state, chunk.k, updates, decay, between)
        self._state[slots], self._covered[slots] = state, starts + run.width * prefill
        if prefill:
            self._inputs[slots, : self._back] = inputs[:, run.width :]
        else:
            self._inputs[slots, : inputs.shape[1]] = inputs
            for kept, x in zip(self._pending, rows, strict=True):
                kept[slots, :, : run.width] = x
        return torch.cat(outs, 2).transpose(1, 2).flatten(0, 1)

    def _unit_heads(self, x: Tensor) -> Tensor:
        source = self.source
        x = x.unflatten(2, (source.num_k_heads, -1)).transpose(1, 2)
        x = x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt()
        return x[:, :, None].expand(-1, -1, source.num_v_heads // source.num_k_heads, -1, -1).flatten(1, 2)
