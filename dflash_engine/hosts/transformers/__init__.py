"""`model.generate(ids, custom_generate=speculative_generate, drafter=...)`"""

from dflash_engine.hosts.transformers.generate import speculative_generate
from dflash_engine.hosts.transformers.prepared import release

__all__ = ["release", "speculative_generate"]
