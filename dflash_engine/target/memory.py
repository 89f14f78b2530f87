"""Keeps a target's weights in memory once while they are packed."""

import ctypes
import mmap
import sys
from collections import Counter

from torch import nn


class SourceWeights:
    """Loaded weights are views of one mapped file, so a weight that is dropped stays resident until all are."""

    def __init__(self, model: nn.Module | None) -> None:
        """None owns no weights, and frees none."""
        weights = () if model is None else model.named_parameters(remove_duplicate=False)
        self._users = Counter(weight.data_ptr() for _, weight in weights)

    def discard(self, linear: nn.Linear) -> None:
        """Returns a replaced layer's memory to the system, unless another layer shares it. Its weight is then void."""
        weight = linear.weight
        if sys.platform == "linux" and weight.is_cpu and weight.is_contiguous() and self._users[weight.data_ptr()] == 1:
            start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
            size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
            if size > 0:
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
