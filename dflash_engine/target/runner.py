"""One pass of the target over ragged rows, with its K/V in our pages.

Nothing is rolled back: a pass writes its rows after the context, and the next pass overwrites the rejected ones.
"""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, groupby, islice, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dflash_engine.attention.base import AttentionBackend, Layout, Workload
from dflash_engine.attention.paged import PagedPass
from dflash_engine.attention.select import choose_backend
from dflash_engine.cache.pages import PageAllocator
from dflash_engine.cache.pool import KVPool, PoolShape, pool_rows
from dflash_engine.errors import first_line
from dflash_engine.ops.plain import Ops
from dflash_engine.ops.select import native_isa, ops_for
from dflash_engine.runtime.contract import Capacity, Target
from dflash_engine.runtime.graphs import Graphs, Replayer, batch_buckets
from dflash_engine.runtime.recording import Recordings
from dflash_engine.speculation.tree import NO_DRAFTS, Tree
from dflash_engine.target.fused import FusedNetwork, can_fuse
from dflash_engine.target.memory import SourceWeights
from dflash_engine.target.network import TransformersNetwork
from dflash_engine.target.recurrent import Run

log = logging.getLogger(__name__)

type PassOutput = tuple[Tensor, Tensor | None]
"""Logits of the wanted rows, and features [rows, taps * hidden] of all rows."""


class Segment(NamedTuple):
    """One request's rows in a pass."""

    slot: int
    start: int
    tokens: list[int]
    logit_rows: int
    """How many of its last rows need logits."""
    tree: Tree = NO_DRAFTS
    """The drafts that follow its first row."""
    shift: int = 0
    """Its positions start so far from where its K/V go."""

    @classmethod
    def of_tree(cls, slot: int, start: int, anchor: int, tree: Tree) -> "Segment":
        return cls(slot, start, [anchor, *tree.tokens], len(tree.tokens) + 1, tree)


class _Batch(NamedTuple):
    """A run of segments of one width."""

    size: int
    width: int
    bound: int
    trees: bool


class TargetRunner:
    """Takes `model` over. Call `allocate` before `run`.

    `borrowed` weights are someone else's too, and are never freed. `repack=False` runs its modules as they are.
    """

    def __init__(self, model: Any, taps: Sequence[int], borrowed: bool = False, repack: bool = True) -> None:
        self.device, self.dtype = model.device, model.dtype
        text, embed, head = model.config.get_text_config(), model.get_input_embeddings(), model.get_output_embeddings()
        dense_head = head.weight if type(head) is nn.Linear and head.bias is None else None
        if self.device.type == "cpu" and dense_head is not embed.weight and not borrowed:
            dense_head = None  # Packing replaces it, and a second copy is not worth its memory.
        self.products = model.num_parameters() - embed.weight.numel() * (
            getattr(head, "weight", None) is not embed.weight
        )
        """About how many multiplications a row takes."""
        self._spread = len({weight.device for weight in model.parameters()}) > 1
        if self._spread:
            # The drafter needs both tables on its own device.
            repack, dense_head = False, None if dense_head is None else dense_head.to(self.device)
        ops, weights = ops_for(self.device, self.dtype), SourceWeights(None if borrowed else model)
        self._network: FusedNetwork | TransformersNetwork
        if repack and can_fuse(model):
            _pack_projections([model], ops, weights)
            self._network = FusedNetwork(model, taps, ops, weights)
        else:
            self._network = TransformersNetwork(model, taps)
            _pack_projections(list(model.modules()) if repack else [], ops, weights)
        self.parts = Target(
            embed=embed.weight.detach().to(self.device),
            head=(lambda x: head(x).to(x.device)) if self._spread else model.get_output_embeddings(),
            hidden_size=text.hidden_size,
            vocab_size=text.vocab_size,
            num_layers=text.num_hidden_layers,
            dtype=self.dtype,
            device=self.device,
            embedding_scale=float(getattr(embed, "embed_scale", 1.0)),
            head_weight=dense_head,
        )
        self.ops = ops
        self._graphs: Replayer[PassOutput] | None = None

    @property
    def token_bytes(self) -> int:
        """K/V bytes for one token."""
        return sum(2 * spec.kv_heads * spec.head_dim for spec in self._network.specs) * self.dtype.itemsize

    @property
    def takes_trees(self) -> bool:
        """A recurrent layer has one state, so it verifies chains."""
        return not self._network.recurrent

    @property
    def slot_bytes(self) -> int:
        """Recurrent state for one request."""
        return sum(layer.slot_bytes for layer in self._network.recurrent)

    def allocate(self, capacity: Capacity, block_size: int, causal: bool = True) -> None:
        """A verify pass has up to `block_size` rows a request, which may overhang the length limit.

        Unless `causal`, a segment's rows all see each other.
        """
        self._network.specs = [replace(spec, mask=replace(spec.mask, causal=causal)) for spec in self._network.specs]
        specs, self._limit = tuple(self._network.specs), capacity.max_length
        shape = PoolShape(
            layers=tuple(spec.kind for spec in specs),
            dtype=self.dtype,
            page_size=capacity.page_size,
            slots=capacity.max_requests,
            max_length=capacity.max_length + block_size,
            tokens=capacity.pool_tokens + block_size,
            step_rows=capacity.max_step_rows,
        )
        workload = Workload(
            specs=specs,
            device=self.device,
            dtype=self.dtype,
            kv_dtype=self.dtype,
            page_size=shape.page_size,
            max_requests=shape.slots,
            max_length=shape.max_length,
            block_size=block_size,
        )
        self._backend, self._graphs = _backend_for(workload), None
        self._pool = KVPool(shape, self.device)
        for layer in self._network.recurrent:
            layer.allocate(shape.slots + 1, block_size)
        self.pages = PageAllocator(self._pool)
        if isinstance(network := self._network, TransformersNetwork):
            tokens = network.probe_tokens
            if len(tokens) <= self._limit and self.pages.reserve(0, 0, len(tokens)):
                self.run([Segment(0, 0, tokens[:-2], 0)])
                network.check(self.run([Segment(0, len(tokens) - 2, tokens[-2:], 1)])[0][0])
            self.pages.release(0)

    def capture(self, widths: Sequence[int], trees: bool = False, most_rows: int | None = None) -> None:
        """Captures the passes in which every request has one of these numbers of rows, where that is possible."""
        self._keys = set[tuple[int, int]]()
        slots, on_gpu = self._pool.shape.slots, self.device.type == "cuda"
        if self._spread or self._backend.pays_for_bound or not (on_gpu or self._network.has_fixed_shapes):
            return
        # On a CPU, padding is work and a recording is free.
        graphs: Replayer[PassOutput] = Graphs(self.device) if on_gpu else Recordings()
        self._buckets = batch_buckets(slots) if on_gpu else range(1, slots + 1)
        self._buffer = torch.zeros(slots * (3 * max(widths) + 2), dtype=torch.long, device=self.device)
        try:
            for width in sorted(widths, reverse=True):
                for size in reversed(self._buckets):
                    if width > 1 and most_rows is not None and size * width > most_rows:
                        continue
                    self._keys.add((size, width))
                    packed = self._load([], size, width) if on_gpu else self._buffer[: size * (3 * width + 2)]
                    batches = [_Batch(size, width, self._pool.shape.max_length, trees and width > 2)]
                    graphs.capture((size, width), partial(self._forward, packed, batches, None))
        except RuntimeError as error:
            log.warning("the target runs without CUDA graphs, since capturing it failed: %s", first_line(error))
        else:
            self._graphs = graphs

    def run(self, segments: Sequence[Segment]) -> PassOutput:
        """Neighbours of equal width share an attention call. The result lasts until the next pass."""
        runs = [(width, list(run)) for width, run in groupby(segments, lambda segment: len(segment.tokens))]
        ends = list(accumulate(len(segment.tokens) for segment in segments))
        wanted = [row for end, part in zip(ends, segments, strict=True) for row in range(end - part.logit_rows, end)]
        everything, width = len(wanted) == ends[-1], runs[0][0]
        size = self._buckets[bisect_left(self._buckets, len(segments))] if self._graphs else 0
        if self._graphs and everything and len(runs) == 1 and (size, width) in self._keys:
            self._load(segments, size, width)
            logits, features = self._graphs.replay((size, width))
            return logits[: ends[-1]], None if features is None else features[: ends[-1]]
        batches = [
            _Batch(len(run), width, max(each.start for each in run), any(each.tree.parents for each in run))
            for width, run in runs
        ]
        # A head needs at least one row.
        rows = None if everything else torch.tensor(wanted or [0], device=self.device)
        logits, features = self._forward(_pack(segments).to(self.device), batches, rows)
        return logits[: len(wanted)], features

    def commit(self, segments: Sequence[Segment], paths: Sequence[Sequence[int]]) -> None:
        """Moves the K/V of the rows that each segment keeps to follow its context."""
        moves = [
            (segment.slot, segment.start + row, segment.start + depth)
            for segment, path in zip(segments, paths, strict=True)
            if segment.tree.parents
            for depth, row in enumerate(path)
            if row != depth
        ]
        self.move(moves)

    def move(self, moves: Sequence[tuple[int, int, int]]) -> None:
        """Copies K/V, for each (slot, from, to)."""
        if moves:
            table = torch.tensor(moves, device=self.device).T
            for group in self._pool.groups:
                source, destination = pool_rows(group.tables, table[0], table[1:], group.page_size)
                group.kv.index_copy_(1, destination, group.kv.index_select(1, source))

    def _load(self, segments: Sequence[Segment], size: int, width: int) -> Tensor:
        padding = Segment(self._pool.shape.slots, 0, [0] * width, width)
        packed = _pack([*segments, *[padding] * (size - len(segments))])
        return self._buffer[: len(packed)].copy_(packed, non_blocking=True)

    def _forward(self, packed: Tensor, batches: list[_Batch], rows: Tensor | None) -> PassOutput:
        sizes, pool = [batch.size for batch in batches], self._pool
        slots, starts, rest = packed.tensor_split([sum(sizes), 2 * sum(sizes)])
        ids, *shape = rest.view(3, -1)
        trees = zip(*(x.split([batch.size * batch.width for batch in batches]) for x in shape), strict=True)
        layouts: dict[Any, list[Layout]] = {group: [] for group in pool.groups}
        all_positions, runs = [], []
        for batch, owners, lengths, tree in zip(batches, slots.split(sizes), starts.split(sizes), trees, strict=True):
            depths, paths = (x.view(batch.size, -1) for x in tree)
            places = lengths[:, None] + torch.arange(batch.width, device=self.device)
            all_positions.append((lengths[:, None] + depths).view(-1))
            runs.append(Run(owners, lengths, batch.width))
            for group, parts in layouts.items():
                layout = Layout(
                    tables=group.tables,
                    owners=owners,
                    lengths=lengths,
                    block_rows=pool_rows(group.tables, owners[:, None], places, group.page_size),
                    tree=(depths, paths) if batch.trees else None,
                    page_size=group.page_size,
                    bound=batch.bound,
                )
                parts.append(layout)
        for layer in self._network.recurrent:
            layer.runs = runs
        paged = PagedPass(self._backend, self._network.specs, pool, layouts)
        # Rows past the limit are thrown away, but they must not index past a table of positions.
        logits, taps = self._network(ids, torch.cat(all_positions).clamp_(max=self._limit - 1), rows, paged)
        return logits, torch.cat(taps, 1) if taps else None


def _backend_for(workload: Workload) -> AttentionBackend:
    if workload.specs[0].mask.causal and (isa := native_isa(workload.device, workload.dtype)):
        from dflash_engine.attention.native_backend import NativeCausalBackend

        return NativeCausalBackend(workload, isa)
    return choose_backend("AUTO", workload, "target").backend


def _pack(segments: Sequence[Segment]) -> Tensor:
    """Slots and starts, and each row's token, depth and path, in one tensor for one copy to the device."""
    tokens, depths, paths = [token for segment in segments for token in segment.tokens], [], []
    for segment in segments:
        if segment.tree.parents:
            depths += [len(path) - 1 for path in segment.tree.paths]
            paths += [sum(1 << row for row in path) for path in segment.tree.paths]
        else:
            depths += range(segment.shift, segment.shift + len(segment.tokens))
            paths += islice(chain(_CHAIN_PATHS, repeat(0)), len(segment.tokens))
    return torch.tensor([each.slot for each in segments] + [each.start for each in segments] + tokens + depths + paths)


_CHAIN_PATHS = [(2 << row) - 1 for row in range(63)]


def _pack_projections(parents: list[nn.Module], ops: Ops, weights: SourceWeights) -> None:
    """Packs the layers that models only ever call. Some read the weights of routers and other small layers."""
    for parent in parents:
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear and name in _CALLED_ONLY and child.weight.is_cpu:
                setattr(parent, name, packed := ops.pack(child))
                if packed is not child:
                    packed.weight = child.weight.new_empty(0)  # Models ask it for its dtype.
                    weights.discard(child)


_CALLED_ONLY = (
    {f"{name}_proj" for name in ("q", "k", "v", "o", "qkv", "gate", "up", "gate_up", "down")}
    | {"in_proj_qkv", "in_proj_z"}
    | {"lm_head"}
)
