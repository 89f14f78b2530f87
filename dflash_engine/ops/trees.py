"""From each slot's candidates and the text so far to the nodes that are likeliest to pass. The plain definitions.

At each depth a node is one of the drafter's `count` candidates, or the looked-up token, which has column `count`. A
last column stands for every other token. The chances of a node's children are a softmax that is linear in `SIGNS`.
A node's children depend on it through its row: its own column, but in a family with no pair scores all candidates after
the first share one. The last row is the anchor's and that of every node that has followed the lookup from there.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_engine.ops.types import DraftSampling
from dflash_engine.sampling.noise import gumbel
from dflash_kernels.formats import LONGEST_MATCH, LOOKUP_REACH

SIGNS = (
    *("draft", "draft by depth", "draft by surprise", "noise"),
    *("lookup", "lookup by match", "lookup not drafted", "past the block", "past the block by match"),
    *("other", "other by depth", "other by tail", "other by surprise", "other by temperature"),
    "repeats its parent",
)


class Text(NamedTuple):
    history: Tensor
    """[slots, length]: each slot's tokens, up to its anchor."""
    slots: Tensor
    """[batch]. One past the history's rows is padding."""
    lengths: Tensor
    """[batch]: each anchor's position."""

    def at(self, positions: Tensor) -> Tensor:
        """The tokens at `positions` [batch, _]; -1 outside the text."""
        rows, width = self.history.shape
        real = (
            (positions >= 0) & (positions <= self.lengths[:, None].clamp(max=width - 1)) & (self.slots < rows)[:, None]
        )
        tokens = self.history[self.slots.clamp(max=rows - 1)[:, None], positions.clamp(0, width - 1)]
        return tokens.masked_fill(~real, -1).long()


class Forecasts(NamedTuple):
    """What each slot was last offered, which the tokens that follow are then held against."""

    weights: Tensor
    """float32 [2, signs]: for greedy and for sampled requests."""
    tokens: Tensor
    """[slots + 1, depths, count + 1]; -1 is none."""
    slopes: Tensor
    """float16 [slots + 1, depths, rows, count + 2, signs]: the gradient of each child's log-chance."""
    made: Tensor
    """[slots + 1, 3]: the anchor's position, or -1; the anchor; and which weights were used."""


class Nodes(NamedTuple):
    """Each is [batch, nodes], likeliest first, so every prefix is a tree."""

    tokens: Tensor
    parents: Tensor
    """0 is the anchor, and i + 1 is node i."""
    survival: Tensor
    """The chance that the node passes, and so all before it on its path."""


def offered(ids: Tensor, looked: Tensor) -> Tensor:
    """[batch, depths, count + 1]: the candidates, which are -1 past the block, and the looked-up token."""
    return torch.cat([F.pad(ids, (0, 0, 0, looked.shape[1] - ids.shape[1]), value=-1), looked[..., None]], 2)


class TreeOps:
    def look_up(self, text: Text, depths: int, bound: int) -> tuple[Tensor, Tensor]:
        """What followed the latest of the longest earlier matches of the text's end, or -1; and that match's length."""
        span = max(min(bound, LOOKUP_REACH), 1)
        back = torch.arange(max(span + LONGEST_MATCH, depths), device=text.slots.device)
        tokens = text.at(text.lengths[:, None] - back[: span + LONGEST_MATCH])
        end = tokens[:, None, :LONGEST_MATCH]
        sizes = ((tokens[:, 1:].unfold(1, LONGEST_MATCH, 1) == end) & (end >= 0)).cumprod(2, dtype=torch.int8).sum(2)
        size, nearer = sizes.max(1, keepdim=True)
        # The match may overlap the end, and then the text repeats.
        return tokens.gather(1, nearer - back[:depths] % (nearer + 1)).masked_fill(size == 0, -1), size[:, 0]

    def forecast(
        self,
        ids: Tensor,
        pairs: Tensor,
        found: tuple[Tensor, Tensor],
        sampling: DraftSampling | None,
        slots: Tensor,
        state: Forecasts,
    ) -> tuple[Tensor, Tensor]:
        """Tokens [batch, depths, count + 1] and log-chances [batch, depths, rows, count + 1], which `state` remembers.

        `ids` is [batch, drafts, count]. `pairs` [batch, drafts, 1 or count, count] scores them after each candidate.
        """
        (looked, match), (_, drafts, count), (depths, rows) = found, ids.shape, state.slopes.shape[1:3]
        steps = torch.arange(max(depths, rows), device=ids.device)
        tokens = offered(ids, looked)
        pairs = F.pad(pairs.nan_to_num(-1e4, 1e4, -1e4), (0, 0, 0, 0, 0, depths - drafts))
        ids, inside = tokens[..., :-1], (steps[:depths] < drafts)[:, None, None]
        twins = (ids == looked[..., None]) & (ids >= 0)
        drafted, column = twins.max(2, keepdim=True)
        column = column.masked_fill(~drafted, count - 1)

        # From here on, tensors broadcast to [batch, depths, rows, columns].
        on_path = (steps[:rows] == rows - 1)[:, None]
        parent = torch.where(on_path[:, 0], F.pad(column[:, :-1], (0, 0, 1, 0)), steps[:rows])
        own = pairs.gather(2, parent.clamp(max=pairs.shape[2] - 1)[..., None].expand(-1, -1, -1, count))
        own = own.log_softmax(3).clamp(min=-16) * inside
        behind = (pairs[:, :-1, 0] - pairs[:, :-1, 0].amax(2, keepdim=True)).clamp(min=-8)
        surprise = F.pad(behind, (0, 0, 1, 0)).gather(2, parent)[..., None] * inside / 4
        draft = torch.cat([own, own.gather(3, column[..., None].expand(-1, -1, rows, 1))], 3) / 2
        depth, reach = steps[:depths, None, None].log1p() * inside, (match[:, None] + steps[:depths]).clamp(1, 32).log()
        reach, heat = reach[..., None, None], draft.new_zeros((len(ids), 1, 1, 1))

        signs = draft.new_zeros((len(SIGNS), *draft.shape[:3], count + 2))
        if sampling is not None:
            heat = sampling.temperature.clamp(max=2).view_as(heat)
            signs[3, ..., :-1] = gumbel(sampling.seeds[:, None], sampling.positions, tokens)[:, :, None] * heat
        for sign, value in enumerate((draft, draft * depth, draft * surprise)):
            signs[sign, ..., :-1] = value
        for sign, value in enumerate(
            (inside, reach * inside, inside & ~drafted[..., None], ~inside, reach * ~inside), 4
        ):
            signs[sign, ..., -2:-1] = value
        for sign, value in enumerate((inside, depth, own.amin(3, keepdim=True) / 4, surprise, heat), 9):
            signs[sign, ..., -1:] = value

        signs[14, ..., :-1] = (
            tokens[:, :, None] == F.pad(ids[:, :-1], (0, 0, 1, 0), value=-2).gather(2, parent)[..., None]
        )
        signs[14] *= inside

        kind = (heat.view(-1) > 0).long()
        absent = torch.cat([twins[:, :, None] & on_path | ~inside, ~on_path | (looked < 0)[..., None, None]], 3)
        scores = (signs * state.weights[kind].T[..., None, None, None]).sum(0)
        chances = scores.masked_fill(F.pad(absent, (0, 1)), -torch.inf).log_softmax(3)
        state.slopes[slots] = (signs - (signs * chances.exp()).sum(4, keepdim=True)).movedim(0, 4).half()
        state.tokens[slots], state.made[slots, 2] = tokens, kind
        return tokens, chances[..., :-1].contiguous()

    def learn(self, text: Text, starts: Tensor, state: Forecasts, rate: float) -> Tensor:
        """Moves the weights toward the tokens that followed the forecasts made at `starts`.

        Returns the rank of each among the drafter's candidates: `count` if it was none of them, and -1 if unknown.
        """
        slots, (_, depths, rows, columns, _) = text.slots, state.slopes.shape
        steps, count, (made, anchors, kind) = (
            torch.arange(depths + 1, device=slots.device),
            columns - 2,
            state.made[slots].T,
        )
        text_on = text.at(starts[:, None] + steps)
        # An unfinished prefill has no true anchor.
        truth, sound = text_on[:, 1:], (made == starts) & (anchors == text_on[:, 0])
        known, same = (truth >= 0) & sound[:, None], state.tokens[slots] == truth[..., None]
        drafted, rank = same[..., :count].max(2)
        followed = same[..., count].cumprod(1).bool()
        column = torch.where(followed, count, rank.masked_fill(~drafted, count + 1))
        before = F.pad(column[:, :-1], (1, 0), value=count)
        row = torch.where(before == count, rows - 1, before.clamp(max=rows - 2))
        counted = known & (before <= count).cumprod(1).bool()
        slopes = state.slopes[slots[:, None], steps[:-1], row, column].float()
        state.weights.index_add_(0, kind, (slopes * counted[..., None]).sum(1), alpha=rate)
        return rank.masked_fill(~drafted, count).masked_fill(~known, -1)

    def grow(self, tokens: Tensor, chances: Tensor, nodes: int, chain: bool) -> Nodes:
        """Takes the likeliest child of any node so far, or with `chain` of the last one, `nodes` times."""
        batch, depths, rows, columns = chances.shape
        requests, chances = (
            torch.arange(batch, device=tokens.device),
            F.pad(chances, (0, 0, 0, 0, 0, 1), value=-torch.inf),
        )
        frontier, levels = (
            chances.new_full((batch, nodes + 1, columns), -torch.inf),
            tokens.new_zeros((batch, nodes + 1)),
        )
        frontier[:, 0], grown = chances[:, 0, -1], []
        for node in range(1, nodes + 1):
            total, best = frontier.flatten(1).max(1)
            parent, column = torch.where(total > -torch.inf, best // columns, node - 1), best % columns
            frontier.flatten(1).scatter_(1, best[:, None], -torch.inf)
            if chain:
                frontier[:, node - 1].fill_(-torch.inf)
            level = levels[requests, parent].clamp(max=depths - 1)
            row = torch.where(column == columns - 1, rows - 1, column.clamp(max=rows - 2))
            levels[:, node], frontier[:, node] = level + 1, total[:, None] + chances[requests, level + 1, row]
            grown.append((tokens[requests, level, column].clamp(min=0), parent, total.exp()))
        return Nodes(*(torch.stack(column, 1) for column in zip(*grown, strict=True)))
