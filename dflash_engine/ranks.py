"""The processes of a tensor-parallel target. One collective serves every need, so a host lends us only that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    all_reduce: Callable[[Tensor], Tensor]
    """The sum over all ranks of a contiguous floating-point tensor, which it may overwrite."""

    @classmethod
    def of(cls, group: "distributed.ProcessGroup | None" = None) -> Self:
        """A `torch.distributed` group; None is the default one."""

        def all_reduce(x: Tensor) -> Tensor:
            distributed.all_reduce(x, group=group)
            return x

        return cls(distributed.get_rank(group), distributed.get_world_size(group), all_reduce)

    def share(self, total: int) -> slice:
        """This rank's part of `total` items."""
        return slice(total * self.rank // self.size, total * (self.rank + 1) // self.size)

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, stacked."""
        stacked = x.new_zeros((self.size, *x.shape))
        stacked[self.rank] = x
        return self.all_reduce(stacked)

    def agree(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The first rank's `tensors`, on every rank. They travel as float32, which holds any token id."""
        flat = torch.cat([x.flatten().float() for x in tensors])
        parts = self.all_reduce(flat.zero_() if self.rank else flat).split([x.numel() for x in tensors])
        return [part.view(x.shape).to(x.dtype) for part, x in zip(parts, tensors, strict=True)]
