"""The registry of drafter families."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dflash_engine.config import DrafterConfig
from dflash_engine.models.dflash2 import DFlash2Model
from dflash_engine.models.drafter import DraftModel
from dflash_engine.models.dspark import DSparkModel
from dflash_engine.models.laguna import LagunaModel
from dflash_engine.models.lilicorr import LiLiCorrModel
from dflash_engine.registry import Registry

type ModelFactory = Callable[[DrafterConfig], DraftModel]


class Family(NamedTuple):
    build: ModelFactory
    architectures: tuple[str, ...]


FAMILIES = Registry[Family]("drafter family")


def register_draft_model[F: ModelFactory](name: str, architectures: Sequence[str] = ()) -> Callable[[F], F]:
    """A decorator that adds a family, for checkpoints whose `architectures` holds one of these names."""

    def register(build: F) -> F:
        FAMILIES.add(name, Family(build, tuple(architectures)))
        return build

    return register


def build_model(config: DrafterConfig) -> DraftModel:
    """The network of `config`, untrained."""
    return FAMILIES.find(config.family)[1].build(config)


# Their architecture names are shared by other families, so the config's keys tell these apart.
register_draft_model("dflash")(DraftModel)
register_draft_model("dflash2")(DFlash2Model)
register_draft_model("dspark")(DSparkModel)
register_draft_model("laguna")(LagunaModel)
register_draft_model("lilicorr")(LiLiCorrModel)
