"""Weights in fewer bytes, where that loses nothing. A product of few rows takes as long as reading its weights does."""

from __future__ import annotations

import numpy as np

from fusewright.ir.types import Array

_SAMPLED = 1024  # elements, which mostly show that a weight cannot be narrowed
_WORTH_WIDENING = 1 << 16  # elements; fewer stay in the cache as they are


def as_bfloat16(value: Array) -> Array:
    """The upper halves of float32 weights, if their lower halves are zero, as those of a bfloat16 checkpoint are."""
    if value.dtype != np.float32 or value.size < _WORTH_WIDENING:
        return value
    bits = value.view(np.uint32)
    if any(np.bitwise_or.reduce(each, axis=None) & 0xFFFF for each in (bits.flat[:_SAMPLED], bits)):
        return value
    return np.right_shift(bits, 16, out=np.empty_like(bits, np.uint16), casting="unsafe")


def narrowest(value: Array) -> Array:
    """Weights that the file has in 8 or 16 bits stay so, wherever that loses nothing."""
    for dtype in (np.int8, np.int16, np.float16) if value.dtype.itemsize > 2 else ():
        sample = value.flat[:_SAMPLED]
        if _is_exact(sample.astype(dtype), sample) and _is_exact(narrow := value.astype(dtype), value):
            return narrow
    return value


def _is_exact(narrow: Array, value: Array) -> bool:
    return narrow.astype(value.dtype).tobytes() == value.tobytes()
