"""The functions of `scipy.special` that reduce along axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.frontends.numpy.context import Context
from fusewright.frontends.numpy.handlers import Axes
from fusewright.frontends.scipy import replaces
from fusewright.frontends.scipy.operands import float_array


@replaces("special.logsumexp", 60_000)
def logsumexp(context: Context, a: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """The largest terms are counted and not added, so that a 1 does not swallow the others."""
    largest = float_array(a, "logsumexp").max(axis, keepdims=True)
    is_largest = a == largest
    ties = is_largest.astype(a.dtype).sum(axis, keepdims=keepdims) - 1
    others = np.where(is_largest, 0, np.exp(a - largest)).sum(axis, keepdims=keepdims)
    return np.log1p(others + ties) + a.max(axis, keepdims=keepdims)


@replaces("special.softmax", 8_000)
def softmax(context: Context, x: Any, axis: Axes = None) -> Any:
    weights = np.exp(x - float_array(x, "softmax").max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


@replaces("special.log_softmax", 12_000)
def log_softmax(context: Context, x: Any, axis: Axes = None) -> Any:
    largest = float_array(x, "log_softmax").max(axis, keepdims=True)
    shifted = x - np.where(np.isfinite(largest), largest, 0)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
