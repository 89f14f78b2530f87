"""What a `Speculation` means for one drafter in one host."""

import logging
from dataclasses import replace

from dflash_engine.config import DrafterConfig
from dflash_engine.errors import UsageError
from dflash_engine.models.drafter import DraftModel
from dflash_engine.settings import Speculation

log = logging.getLogger(__name__)

MOST_NODES = 62
"""A node's path is the bits of one integer."""
_ADAPTIVE_NODES = 31
_USUAL_LENGTH = 4096
"""Published drafters were trained on about so many tokens."""


def count_drafts(config: DrafterConfig, speculation: Speculation) -> int:
    """The width of the step's output, for a resolved `speculation`."""
    wanted, block = speculation.draft_tokens, config.draft_tokens
    most = MOST_NODES if speculation.shape == "tree" else 2 * block + 1 if speculation.lookup else block
    if not isinstance(wanted, int):
        return min(_ADAPTIVE_NODES if wanted is None and speculation.shape == "tree" else block, most)
    if wanted > most:
        log.warning("%d drafts are cut to %d, all that this drafter gives in this shape", wanted, most)
    return min(wanted, most)


def _scores_its_pairs(model: DraftModel) -> bool:
    scorer, picker = (
        next(kind for kind in type(model).__mro__ if name in vars(kind)) for name in ("pair_scores", "select")
    )
    return issubclass(scorer, picker)


def resolve(speculation: Speculation, model: DraftModel, trees: bool) -> Speculation:
    """With a definite shape and sampling rule. `trees` says whether the host can verify one."""
    if speculation.shape == "tree" and not (trees and _scores_its_pairs(model)):
        culprit = "this family drafts" if trees else "this host or target verifies"
        raise UsageError(f"shape='tree' is not possible: {culprit} chains only")
    planned = replace(
        speculation, shape="tree" if trees and speculation.shape != "chain" else "chain", sample_drafts=False
    )
    if plans_nodes(planned) and not speculation.sample_drafts and _scores_its_pairs(model):
        return planned
    sampled = model.samples_well if speculation.sample_drafts is None else speculation.sample_drafts
    drafts = speculation.draft_tokens or "block"
    return replace(speculation, shape="chain", lookup=False, draft_tokens=drafts, sample_drafts=sampled)


def plans_nodes(resolved: Speculation) -> bool:
    return resolved.shape == "tree" or resolved.lookup or resolved.draft_tokens is None


def draft_window(config: DrafterConfig, speculation: Speculation) -> int | None:
    """By default, the trained length; beside sliding layers, a full one needs three of their windows."""
    if speculation.window != "auto":
        return speculation.window
    sliding = [window for window in config.windows if window]
    if len(sliding) == config.num_layers:
        return None
    return config.trained_length or max(_USUAL_LENGTH, 3 * max(sliding, default=0))
