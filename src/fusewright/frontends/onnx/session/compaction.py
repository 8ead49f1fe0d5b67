"""Weights in fewer bytes, where that loses nothing. A product of few rows takes as long as reading its weights does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from fusewright.ir.graph import Graph
from fusewright.ir.node import Node, Op
from fusewright.ir.types import Array
from fusewright.kernel.encodings import Halves
from fusewright.ops.elementwise import Cast
from fusewright.ops.products import WHOLE, Decoded, TileShape

_SAMPLED = 1024  # elements, which mostly show that a weight cannot be narrowed
_WORTH_WIDENING = 1 << 16  # elements; fewer stay in the cache as they are


class Compacted(NamedTuple):
    array: Array
    widening: Op | None
    """What gives the weights back from it."""


Compaction: TypeAlias = Callable[[Array], Compacted | None]


def compactions_for(weight: Node, tile: TileShape) -> list[Compaction]:
    """Those to try on what is made of a weight. A GPU's library would have each run widen bfloat16 into memory."""
    is_narrow = any(x.dtype.itemsize <= 2 for x in Graph((), (weight,)).nodes if x.is_constant)
    return [each for each, suits in ((_narrowest, is_narrow), (_as_halves, tile != WHOLE)) if suits]


def compacted(value: Array, compactions: Sequence[Compaction]) -> Compacted:
    """By the first that loses nothing."""
    return next(filter(None, (each(value) for each in compactions)), Compacted(value, None))


def _as_halves(value: Array) -> Compacted | None:
    """The upper halves of float32 weights, if their lower halves are zero, as those of a bfloat16 checkpoint are."""
    if value.dtype != np.float32 or value.size < _WORTH_WIDENING:
        return None
    bits = value.view(np.uint32)
    if any(np.bitwise_or.reduce(each, axis=None) & 0xFFFF for each in (bits.flat[:_SAMPLED], bits)):
        return None
    halves = np.right_shift(bits, 16, out=np.empty_like(bits, np.uint16), casting="unsafe")
    return Compacted(halves, Decoded(Halves(are_paired=False)))


def _narrowest(value: Array) -> Compacted | None:
    """Weights that the file has in 8 or 16 bits stay so."""
    for dtype in (np.int8, np.int16, np.float16) if value.dtype.itemsize > 2 else ():
        sample = value.flat[:_SAMPLED]
        if _is_exact(sample.astype(dtype), sample) and _is_exact(narrow := value.astype(dtype), value):
            return Compacted(narrow, Cast(value.dtype))
    return None


def _is_exact(narrow: Array, value: Array) -> bool:
    return narrow.astype(value.dtype).tobytes() == value.tobytes()
