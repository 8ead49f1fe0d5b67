"""Checks the arrays that SciPy's functions are given."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.frontends.numpy.array import Symbolic
from fusewright.frontends.numpy.handlers import unsupported


def float_array(x: Any, purpose: str) -> Any:
    """`x`, if it has floats and axes, and is not empty. SciPy's rules for the rest differ from version to version."""
    is_array = isinstance(x, Symbolic) and x.ndim and not x.sizes.is_empty(x.shape)
    if not is_array or x.dtype not in (np.float32, np.float64):
        raise unsupported(f"{purpose} of anything but a float32 or float64 array with elements")
    return x
