"""The memory of caches that grow from run to run, as a decoder's keys and values do.

Kernels write only a cache's new rows, into a buffer that holds the old ones already (`appending.py`). A result that the
caller feeds back is given a buffer with spare room, so the next runs need not copy it. None of this can be seen in the
values of any array:

- A row is written once, before any array shows it. Only a buffer's longest view is extended, and only by one run. Any
  other past, or that view for the second time, is copied.
- Views that share a buffer are read-only.
- A caller gets such views only after it has fed back the very arrays that it was given. One that converts them, or
  passes their addresses around, keeps getting writable arrays in C order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.ir.types import Array

_WORTH_SHARING = 1 << 16  # bytes; a smaller cache is copied in no time, and stays an ordinary array
_FEWEST_SPARE_ROWS = 64


class CacheBuffer(np.ndarray[Any, Any]):
    """NumPy makes it the `base` of the arrays that a run gives, but not of any view that is taken of those."""

    extensible: dict[tuple[int, ...], tuple[int, ...]]
    """The shape and the strides of its longest view, until a run takes them, which is atomic."""


def is_cache(value: Any) -> bool:
    """Whether a run has given this very array as a cache."""
    return type(getattr(value, "base", None)) is CacheBuffer


def spare_rows(length: int) -> int:
    """At least one. Capacities grow geometrically, so that a row is copied only a few times in all."""
    step = max(1 << length.bit_length() >> 2, _FEWEST_SPARE_ROWS)
    return step - length % step


class Growth(NamedTuple):
    """What one run does to caches of one shape."""

    caches: int
    axis: int
    length: int
    """Afterwards."""
    room: int
    """The rows that their buffers have beyond that."""

    def buffers(self, pasts: Sequence[Array]) -> list[Array]:
        """Each starts with the rows of its past. No array shows the others."""
        first, capacity = pasts[0], self._shape(pasts[0], self.length + self.room)
        is_large = math.prod(capacity) * first.itemsize >= _WORTH_SHARING
        kind, old = CacheBuffer if is_large or self.room else np.ndarray, tuple(map(slice, first.shape))

        def buffer_for(past: Any) -> Array:
            own = past.base
            fits = self.room and type(own) is CacheBuffer and own.shape == capacity and own.dtype == past.dtype
            if fits and own.extensible.pop(past.shape, None) == past.strides:
                return own  # type: ignore[no-any-return]
            buffer = kind(capacity, past.dtype)
            buffer[old] = past
            return buffer

        return list(map(buffer_for, pasts))

    def presents(self, buffers: list[Any]) -> list[Array]:
        """Once the new rows have been written."""
        first = buffers[0]
        if type(first) is not CacheBuffer:
            return buffers
        shape, strides = self._shape(first, self.length), first.strides
        for buffer in buffers:
            buffer.setflags(write=not self.room)  # or the caller could make a view writable again
            buffer.extensible = {shape: strides}
        return [np.ndarray(shape, first.dtype, buffer, 0, strides) for buffer in buffers]

    def _shape(self, like: Array, length: int) -> tuple[int, ...]:
        return *like.shape[: self.axis], length, *like.shape[self.axis + 1 :]


def launch_growing(
    launch: Callable[[Sequence[Any]], Sequence[Any]], growths: Sequence[Growth], arguments: Sequence[Any]
) -> list[Any]:
    """The first arguments are the pasts, and the first results their presents."""
    buffers, start = [], 0
    for each in growths:
        buffers.append(each.buffers(arguments[start : start + each.caches]))
        start += each.caches
    made = launch([*(buffer for own in buffers for buffer in own), *arguments[start:]])
    return [*(x for each, own in zip(growths, buffers, strict=True) for x in each.presents(own)), *made]
