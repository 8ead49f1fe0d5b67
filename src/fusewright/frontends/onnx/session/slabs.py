"""The memory of a model's packed weights. Touching new pages, and copying into them, is most of what packing costs."""

from __future__ import annotations

import numpy as np

from fusewright.ir.types import Array
from fusewright.support.alignment import ALIGNMENT, aligned_array
from fusewright.support.locks import BOOKKEEPING

_SMALLEST_CUT = 1 << 14  # models share small constants, and one of those must not keep a slab alive
_LARGEST_SLAB = 1 << 26
_ALIASING_STRIDE = 2048  # bytes; addresses that are a multiple of it apart compete for a few of the cache's lines
_WAYS = 8
_FITS_IN_CACHE = 1 << 18


class Slabs:
    """Cuts arrays from blocks that are large enough to be given huge pages, which are several times quicker to touch.

    No array is freed before the others are. Slabs grow with what has been asked for, so a small model's stay small.
    """

    def __init__(self) -> None:
        self._free: Array = np.empty(0, np.uint8)
        self._total = 0

    def copy_of(self, value: Array) -> Array:
        """In C order, and aligned."""
        if value.nbytes < _SMALLEST_CUT:
            copy = aligned_array(value.shape, value.dtype)
        else:
            copy = np.ndarray(value.shape, value.dtype, self._cut(-(-value.nbytes // ALIGNMENT) * ALIGNMENT))
        _fill(copy, value)
        return copy

    def _cut(self, size: int) -> Array:
        with BOOKKEEPING:
            self._total += size
            if size > len(self._free):
                self._free = aligned_array((max(size, min(self._total, _LARGEST_SLAB)),), np.dtype(np.uint8))
            memory, self._free = self._free[:size], self._free[size:]
        return memory


def _fill(target: Array, source: Array) -> None:
    """A transpose reads a line of the source for each column. Where those would evict each other, it goes in strips."""
    if source.ndim < 3 or not source.size or source.strides[-1] % _ALIASING_STRIDE:
        target[...] = source
        return
    step = max(_FITS_IN_CACHE // target[0].nbytes, 1)
    for first in range(0, len(target), step):
        for column in range(0, target.shape[-1], _WAYS):
            strip = slice(first, first + step), ..., slice(column, column + _WAYS)
            target[strip] = source[strip]
