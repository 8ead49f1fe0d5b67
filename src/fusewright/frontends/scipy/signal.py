"""The direct convolution of `scipy.signal` in two dimensions."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.frontends.numpy.array import new_array
from fusewright.frontends.numpy.context import Context
from fusewright.frontends.numpy.handlers import unsupported
from fusewright.frontends.numpy.operands import as_array
from fusewright.frontends.scipy import replaces, windows
from fusewright.frontends.scipy.operands import float_array

_BOUNDARIES = {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}
_WIDTHS = {"full": lambda n: (n - 1, n - 1), "same": lambda n: (n // 2, (n - 1) // 2), "valid": lambda n: (0, 0)}


@replaces("signal.convolve2d", 4_000, numbers="data")
def convolve2d(
    context: Context, in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Any:
    weights = as_array(context, in2)
    window, dtype = windows.window_shape(weights, 2), np.result_type(float_array(in1, "a filter").dtype, weights.dtype)
    fits = in1.ndim == 2 and all(context.sizes.is_nonnegative(a - b) for a, b in zip(in1.shape, window, strict=True))
    if mode not in _WIDTHS or not fits:
        raise unsupported("convolve2d in this mode, or with these shapes")
    image = windows.padded(in1.astype(dtype), list(map(_WIDTHS[mode], window)), boundary, _BOUNDARIES, fillvalue)
    taps, weights = windows.taps(image, window).values(), weights.astype(dtype)
    total: Any = sum(weights[place] * tap for place, tap in zip(np.ndindex(window), reversed(taps), strict=True))
    return new_array(context, total.tensor)
