"""Filters as sums of shifted views of a padded array, which the scheduler treats like any stencil."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.frontends.numpy.handlers import unsupported
from fusewright.frontends.numpy.operands import as_array

MOST_TAPS = 49  # beyond that, compiling takes seconds


def padded(x: Any, widths: Sequence[tuple[int, int]], mode: Any, modes: Mapping[str, Any], filling: Any) -> Any:
    """`modes` gives the mode of `np.pad` for each of SciPy's."""
    filling = as_array(x.context, filling)
    if mode not in modes or filling.ndim or filling.dtype.kind not in "iuf":
        raise unsupported("a filter with this boundary")
    return np.pad(x, widths, modes[mode], **{"constant_values": filling} if modes[mode] == "constant" else {})


def window_shape(weights: Any, ndim: int) -> tuple[int, ...]:
    shape = tuple(map(weights.sizes.pin, weights.shape))
    if len(shape) != ndim or weights.dtype.kind not in "iuf":
        raise unsupported("a filter with these weights")
    return shape


def taps(x: Any, window: tuple[int, ...]) -> dict[tuple[int, ...], Any]:
    """For each place in a window that slides inside `x`, in C order, all that comes to lie there."""
    if not 0 < math.prod(window) <= MOST_TAPS:
        raise unsupported(f"a filter of no weights, or of more than {MOST_TAPS}")
    return {
        place: x[tuple(slice(at, at + 1 - extent or None) for at, extent in zip(place, window, strict=True))]
        for place in np.ndindex(window)
    }
