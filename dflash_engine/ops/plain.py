"""The plain definition of each operation. It runs on any device, and every kernel is tested against it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dflash_engine.cache.pool import PageGroup, pool_rows
from dflash_engine.ops.linear import linear_of, prepack, widened
from dflash_engine.ops.quantize import FP8, narrow, operand_dtype, quantize
from dflash_engine.ops.trees import TreeOps
from dflash_engine.ops.types import (
    BlockShape,
    Candidates,
    Convolution,
    DraftSampling,
    Heads,
    Markov,
    Projection,
    Requests,
    Selection,
    StepRows,
)
from dflash_engine.sampling.noise import draw
from dflash_engine.settings import Precision

_TILE = 128


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return torch.rms_norm(x, x.shape[-1:], weight, eps)


def convolve(x: Tensor, conv: Convolution) -> Tensor:
    """Mixes each row of `x` [rows, hidden] with the rows just before it in its block."""
    taps, groups = conv.dynamic.shape[1:]
    blocks = x.view(-1, conv.block_size, groups, x.shape[1] // groups)
    kernel = conv.base.view(taps, groups, -1) + conv.dynamic.reshape(-1, conv.block_size, taps, groups, 1)
    out = kernel[:, :, 0] * blocks
    for tap in range(1, min(taps, conv.block_size)):
        out[:, tap:].addcmul_(kernel[:, tap:, tap], blocks[:, :-tap])
    return out.view(x.shape)


def rotate(x: Tensor, rotary: tuple[Tensor, Tensor]) -> Tensor:
    """Rotates `x` [rows, heads, size], pairing channel i with i + size / 2."""
    cos, signed_sin = rotary
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), signed_sin)


def split_qkv(qkv: Tensor, heads: Heads, rotary: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, each [rows, heads, size], with q and k normed and rotated."""
    qk, v = qkv.view(qkv.shape[0], -1, heads.size).split_with_sizes((heads.queries + heads.kv, heads.kv), 1)
    if heads.q_norm is not None and heads.k_norm is not None:
        weights = torch.cat([heads.q_norm.expand(heads.queries, -1), heads.k_norm.expand(heads.kv, -1)])
        qk = rms_norm(qk, None, heads.eps) * weights
    q, k = rotate(qk, rotary).split_with_sizes((heads.queries, heads.kv), 1)
    return q, k, v


def finish_context(
    kv: Tensor, shape: tuple[int, int], k_norms: Tensor | None, eps: float, rotary: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """Normed, rotated keys and values, each [rows, layers, heads, size], from the projection of all layers."""
    layers, size = shape
    k, v = kv.unflatten(1, (layers, 2, -1, size)).unbind(2)
    if k_norms is not None:
        k = rms_norm(k, None, eps) * k_norms[:, None]
    return rotate(k.flatten(1, 2), rotary).view(v.shape), v


def write_rows(pool: Tensor, rows: Tensor, k: Tensor, v: Tensor, dim: int = 0) -> None:
    """Stores `k` and `v` [..., heads, size] at `rows` along `dim` of `pool` [..., 2, heads, size]."""
    kv = torch.stack([k, v], -3)
    if pool.dtype == FP8:
        pool, kv = pool.view(torch.uint8), narrow(kv, FP8).view(torch.uint8)
    pool.index_copy_(dim, rows, kv)


def top_columns(x: Tensor, count: int) -> Tensor:
    """The columns of the `count` largest values in each row, largest first."""
    if x.shape[-1] % _TILE or x.shape[-1] < 4 * count * _TILE:
        return x.max(-1, keepdim=True).indices if count == 1 else x.topk(count).indices
    # On a CPU only the search for a maximum's value is vectorised, and the best values lie in the best tiles.
    tiles = top_columns(x.unflatten(-1, (-1, _TILE)).amax(-1), count)
    columns = (tiles[..., None] * _TILE + torch.arange(_TILE, device=x.device)).flatten(-2)
    return columns.gather(-1, top_columns(x.gather(-1, columns), count))


def pick(scores: Tensor, ids: Tensor | None, sampling: DraftSampling | None) -> Tensor:
    """A column [batch, drafts] of `scores` [batch, drafts, count]: the best, or a draw where a request samples."""
    best = scores.max(-1).indices
    if sampling is None:
        return best
    drawn = draw(sampling.scale(scores), sampling.seeds[:, None], sampling.positions, ids)
    return torch.where(sampling.temperature[:, None] > 0, drawn, best)


def pick_tokens(scores: Tensor, ids: Tensor | None, sampling: DraftSampling | None) -> Tensor:
    """`pick`, as tokens. `ids` broadcasts to `scores`."""
    columns = pick(scores, ids, sampling)
    return columns if ids is None else ids.expand_as(scores).gather(2, columns[..., None])[..., 0]


def parent_ids(ids: Tensor, anchors: Tensor, limit: int) -> Tensor:
    """For each slot of `ids` [batch, drafts, count], the candidates before it. A padding anchor may be anything."""
    return torch.cat([anchors.clamp(0, limit - 1)[:, None, None].expand(-1, 1, ids.shape[2]), ids[:, :-1]], 1)


def pair_scores(
    ids: Tensor, scores: Tensor, gates: Tensor, anchors: Tensor, codebooks: tuple[Tensor, Tensor]
) -> Tensor:
    """[batch, drafts, the candidate before, count]: a candidate's logit + sum(predecessor * gate * its successor)."""
    predecessors, successors = codebooks
    queries = predecessors[parent_ids(ids, anchors, len(predecessors))].float() * gates[:, :, None].float()
    return queries @ successors[ids].float().mT + scores[:, :, None]


def markov_query(head: Markov, code: Tensor, state: Tensor, drive: Tensor | None) -> tuple[Tensor, Tensor]:
    """What DSpark's head makes of the previous token's `code`, and its next state."""
    if head.mixer is None or drive is None:
        return code, state
    if head.kind == "gated":
        return code * (F.linear(code, head.mixer.float()) + drive).sigmoid(), state
    keep, fresh, out = (F.linear(torch.cat([state, code], -1), head.mixer.float()) + drive).chunk(3, -1)
    return out.tanh(), torch.lerp(fresh.tanh(), state, keep.sigmoid())


class Ops:
    """The operations of a pass. A subclass replaces them with kernels, and may pass its own forms between them."""

    operand: torch.dtype | None = None
    """The type in which packed layers take their input, if they take any but their own."""
    trees = TreeOps()
    packs_in_place = False
    """Packing without a precision copies nothing."""
    row_classes: tuple[int, ...] = ()
    """A pass with each of these numbers of rows compiles every kernel that any number needs."""

    def pack(self, linear: nn.Linear, precision: Precision | None = None, *, gated: bool = False) -> nn.Module:
        """The inference form of `linear`. With `gated`, it is for `gated` alone. Here `precision` only rounds."""
        if precision is None:
            return prepack(linear)
        dtype = linear.weight.dtype
        packed = prepack(linear_of(quantize(linear.weight, precision).dense().to(dtype), linear.bias))
        if (operand := operand_dtype(precision, dtype)) != dtype:
            packed.register_forward_pre_hook(lambda _, inputs: narrow(inputs[0], operand).to(dtype))
        return packed

    def project(self, x: Tensor, projection: Projection) -> Tensor:
        """A product whose result goes to another of these operations and nowhere else."""
        return projection(x)

    def settle(self, projected: Tensor, like: Tensor) -> Tensor:
        """A result of `project` as an ordinary tensor, of `like`'s dtype."""
        return projected

    def gated(self, x: Tensor, gate_up: Projection) -> Tensor:
        """silu(gate) * up, from a projection whose outputs are the gate and then up."""
        gate, up = gate_up(x).chunk(2, -1)
        return F.silu(gate) * up

    def gate_heads(self, x: Tensor, gates: Tensor) -> Tensor:
        """Multiplies each head of `x` [rows, heads * size] by the softplus of `gates` [rows, heads], from `project`."""
        return (x.view(*gates.shape, -1) * F.softplus(gates.float()).to(x.dtype)[..., None]).view(x.shape)

    def add_norm(
        self,
        update: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        conv: Convolution | None = None,
        operand: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Adds `update` [rows, hidden], convolved first if asked, to the residual. Returns its norm, and it.

        `operand` says that the norm goes to packed layers and nowhere else.
        """
        if conv is not None:
            update = convolve(update, conv)
        residual = update if residual is None else residual + update
        return rms_norm(residual, weight, eps), residual

    def open_convolution(self, x: Tensor, base: Tensor, weight: Tensor, block_size: int) -> tuple[Tensor, Convolution]:
        """Applies the first stage of `base` [2, taps, hidden] to `x`, and returns the second for `add_norm`."""
        kernels = F.linear(widened(x), widened(weight)).to(x.dtype)
        first, second = kernels.unflatten(1, (2, base.shape[1], -1)).unbind(1)
        return convolve(x, Convolution(base[0], first, block_size)), Convolution(base[1], second, block_size)

    def rotary(self, positions: Tensor, frequencies: Tensor, scale: float, dtype: torch.dtype) -> Any:
        """Prepares the rotation of rows at `positions` [rows], once for all layers."""
        angles = positions[:, None, None] * frequencies
        cos, sin = (angles.cos() * scale).to(dtype), (angles.sin() * scale).to(dtype)
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def store_block(self, qkv: Tensor, heads: Heads, rotary: Any, pool: Tensor, rows: Tensor) -> Tensor:
        """Norms and rotates, stores K/V at `rows` of one layer's `pool`, and returns q [rows, heads, size]."""
        q, k, v = split_qkv(qkv, heads, rotary)
        write_rows(pool, rows, k, v)
        return q

    def store_context(
        self,
        kv: Tensor,
        k_norms: Tensor | None,
        eps: float,
        frequencies: Tensor,
        scale: float,
        step: StepRows,
        targets: list[tuple[PageGroup, Tensor]],
        owners: Tensor,
    ) -> None:
        """Finishes the projected context `kv` [rows, layers * 2 * heads * size] and stores the kept rows.

        Request b's pages are in row `owners[b]` of the tables that come with each group. Other rows go to scratch.
        """
        offsets = torch.arange(kv.shape[0], device=kv.device)[:, None] - step.row_starts
        kept, request = ((offsets >= 0) & (offsets < step.kept)).max(1)
        positions = (step.lengths - step.kept)[request] + offsets.gather(1, request[:, None])[:, 0]
        shape = sum(len(group.layer_ids) for group, _ in targets), 2 * len(frequencies)
        k, v = finish_context(kv, shape, k_norms, eps, self.rotary(positions, frequencies, scale, kv.dtype))
        for group, tables in targets:
            rows = pool_rows(tables, owners[request], positions, group.page_size)
            rows = torch.where(kept, rows, group.scratch_page * group.page_size)
            parts = (x.transpose(0, 1).index_select(0, group.layer_index) for x in (k, v))
            write_rows(group.kv, rows, *parts, dim=1)

    def begin_step(
        self, requests: Requests, stored: Tensor, shape: BlockShape, embed: Tensor | Callable[[Tensor], Tensor]
    ) -> StepRows:
        """Advances `stored` [slots + 1], each slot's context length, and lays out the blocks.

        `requests.starts` replaces the stored lengths. The last slot is scratch, and keeps nothing.
        """
        slots, row_starts, keep, anchors, starts, budget = requests
        live = slots < len(stored) - 1
        before = (stored[slots] if starts is None else starts.long().clamp(max=shape.max_length)) * live
        kept = torch.minimum(keep, shape.max_length - before) * live
        lengths = before + kept
        stored[slots] = lengths
        drafts = torch.full_like(lengths, shape.drafts) if budget is None else budget.long().clamp(max=shape.drafts)
        columns = torch.arange(shape.size, device=slots.device)
        ids = torch.where((columns == 0) & live[:, None], anchors[:, None], shape.mask_token_id)
        embeddings = F.embedding(ids, embed) if isinstance(embed, Tensor) else embed(ids)
        return StepRows(row_starts[: len(slots)], kept, lengths, drafts, lengths[:, None] + columns, embeddings)

    def top_candidates(self, logits: Tensor, count: int) -> Candidates:
        """The `count` best of `logits` [batch, drafts, vocab]."""
        ids = top_columns(logits, count)
        return Candidates(ids, logits.gather(-1, ids).float())

    def rescored_candidates(
        self, hidden: Tensor, slots: range, cheap: Projection, exact: Tensor, shortlist: int, count: int
    ) -> Candidates:
        """Shortlists tokens by the `cheap` head, and returns the `count` best by the `exact` weights [vocab, width].

        It does so for these `slots` of `hidden` [batch, block, width].
        """
        hidden = hidden[:, slots.start : slots.stop]
        ids = self.top_candidates(cheap(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2]), shortlist).ids
        assert ids is not None
        scores, order = (exact[ids].float() @ hidden[..., None].float())[..., 0].topk(count)
        return Candidates(ids.gather(2, order), scores)

    def walk(
        self,
        ids: Tensor,
        scores: Tensor,
        gates: Tensor,
        first: int,
        anchors: Tensor,
        codebooks: tuple[Tensor, Tensor],
        sampling: DraftSampling | None,
        names: Tensor | None = None,
    ) -> Selection:
        """DFlash2's left-to-right walk through the candidates `ids` [batch, drafts, count].

        `gates` comes from `project`, with a row for every slot of every block; the drafts start at slot `first`.
        `names` are the candidates' tokens, if `ids` are only rows of the codebooks.
        """
        gates = gates.unflatten(0, (len(ids), -1)).narrow(1, first, ids.shape[1])
        edges = pair_scores(ids, scores, gates, anchors, codebooks)
        requests = torch.arange(len(ids), device=ids.device)
        column = torch.zeros_like(requests)
        names, columns, rows = ids if names is None else names, [], []
        for slot in range(ids.shape[1]):
            here = slice(slot, slot + 1)
            rows.append(edges[requests, slot, column])
            noise = sampling and sampling._replace(positions=sampling.positions[:, here])
            column = pick(rows[-1][:, None], names[:, here], noise)[:, 0]
            columns.append(column)
        return Selection(names.gather(2, torch.stack(columns, 1)[..., None])[..., 0], torch.stack(rows, 1))

    def markov_walk(
        self,
        candidates: Candidates,
        drive: Tensor | None,
        anchors: Tensor,
        head: Markov,
        sampling: DraftSampling | None,
    ) -> Selection:
        """DSpark's walk: a candidate gains following[candidate] . z, where z comes from the token before.

        `drive` is float32 [batch, drafts, the mixer's outputs]. It gives the code's part of the confidence's logit.
        """
        (ids, scores), steps = candidates, []
        token = anchors.clamp(0, len(head.previous) - 1)
        following = widened(head.following) if ids is None else head.following
        state = scores.new_zeros((len(scores), head.previous.shape[1]))
        for slot in range(scores.shape[1]):
            code = head.previous[token].float()
            query, state = markov_query(head, code, state, None if drive is None else drive[:, slot])
            if ids is None:
                bias = F.linear(query.to(following.dtype), following)
                rows = torch.arange(len(head.following), device=token.device)
            else:
                rows = ids[:, slot : slot + 1]
                bias = (following[rows[:, 0]].float() * query[:, None]).sum(2)
            row = scores[:, slot] + bias
            noise = sampling and sampling._replace(positions=sampling.positions[:, slot : slot + 1])
            token = pick_tokens(row[:, None], rows if head.d2t is None else rows + head.d2t[rows], noise)[:, 0]
            steps.append((token, row) if head.trust is None else (token, row, code @ head.trust.float()))
        return Selection(*(torch.stack(column, 1) for column in zip(*steps, strict=True)))


PLAIN = Ops()
