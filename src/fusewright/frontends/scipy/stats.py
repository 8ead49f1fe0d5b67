"""The methods of `scipy.stats.norm`. Each formula serves whole arrays, and the numbers of a nest."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri

from fusewright.frontends.numpy.array import new_array
from fusewright.frontends.numpy.context import Context
from fusewright.frontends.numpy.handlers import unsupported
from fusewright.frontends.numpy.operands import as_arrays
from fusewright.frontends.scipy import replaces
from fusewright.ops.tensor import Numeric

_SQRT_TAU = math.sqrt(math.tau)
_LOG_SQRT_TAU = math.log(_SQRT_TAU)


def _standardized(x: Numeric, loc: Numeric, scale: Numeric) -> Numeric:
    """SciPy divides in the operands' dtype, and goes on in float64."""
    return (x - loc) / scale * np.float64(1)


def pdf(x: Numeric, loc: Numeric, scale: Numeric) -> Numeric:
    z = _standardized(x, loc, scale)
    return np.exp(-0.5 * (z * z)) / _SQRT_TAU / scale


def logpdf(x: Numeric, loc: Numeric, scale: Numeric) -> Numeric:
    z = _standardized(x, loc, scale)
    return -0.5 * (z * z) - _LOG_SQRT_TAU - np.log(scale)


def cdf(x: Numeric, loc: Numeric, scale: Numeric) -> Numeric:
    return ndtr(_standardized(x, loc, scale))


def sf(x: Numeric, loc: Numeric, scale: Numeric) -> Numeric:
    return ndtr(-_standardized(x, loc, scale))


def logcdf(x: Numeric, loc: Numeric, scale: Numeric) -> Numeric:
    return _log_cdf(_standardized(x, loc, scale))


def logsf(x: Numeric, loc: Numeric, scale: Numeric) -> Numeric:
    return _log_cdf(-_standardized(x, loc, scale))


def _log_cdf(z: Numeric) -> Numeric:
    return log_ndtr(z) * (1 - 2 * (z == np.inf))  # there the zero is positive


def ppf(q: Numeric, loc: Numeric, scale: Numeric) -> Numeric:
    return ndtri(q) * scale + loc


def isf(q: Numeric, loc: Numeric, scale: Numeric) -> Numeric:
    return -ndtri(q) * scale + loc


def _declare(formula: Callable[..., Any]) -> None:
    @replaces(f"stats.norm.{formula.__name__}", 40_000, numbers="data")
    def on_arrays(context: Context, x: Any, /, loc: Any = 0, scale: Any = 1) -> Any:
        x, loc, scale = operands = as_arrays(context, (x, loc, scale))
        if any(each.dtype.kind not in "iuf" for each in operands):
            raise unsupported(f"norm.{formula.__name__} of these dtypes")
        result: Any = np.where(scale > 0, formula(x, loc, scale), np.nan)
        return new_array(context, result.tensor.astype(np.float64))


FORMULAS = {each.__name__: each for each in (pdf, logpdf, cdf, sf, logcdf, logsf, ppf, isf)}
for _formula in FORMULAS.values():
    _declare(_formula)
