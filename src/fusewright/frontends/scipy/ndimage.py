"""The linear filters of `scipy.ndimage`.

Like SciPy, they add in float64 and round to the image's dtype after each axis. They also add in its order.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusewright.frontends.numpy.array import new_array
from fusewright.frontends.numpy.context import Context
from fusewright.frontends.numpy.handlers import unsupported
from fusewright.frontends.numpy.operands import as_array
from fusewright.frontends.scipy import replaces, windows
from fusewright.frontends.scipy.operands import float_array

_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}
_OVERHEAD = 8_000


def _padded(image: Any, widths: Sequence[tuple[int, int]], mode: str, cval: Any) -> Any:
    return windows.padded(float_array(image, "a filter").astype(np.float64), widths, mode, _MODES, cval)


def _like(image: Any, value: Any) -> Any:
    return new_array(image.context, value.tensor.astype(image.dtype))


def _declare_weighted(name: str, is_flipped: bool) -> None:
    @replaces(f"ndimage.{name}", _OVERHEAD, numbers="data")
    def weighted(context: Context, input: Any, weights: Any, *, mode: str = "reflect", cval: Any = 0.0) -> Any:
        weights = as_array(context, weights)
        window = windows.window_shape(weights, float_array(input, "a filter").ndim)
        widths = [((n - 1) // 2, n // 2) if is_flipped else (n // 2, (n - 1) // 2) for n in window]
        weights = (np.flip(weights) if is_flipped else weights).astype(np.float64)
        total: Any = 0.0
        for place, tap in windows.taps(_padded(input, widths, mode, cval), window).items():
            # SciPy skips a weight this small, and with it any NaN under it.
            total = total + np.where(abs(weights[place]) > np.finfo(np.float64).eps, weights[place] * tap, 0.0)
        return _like(input, total)


_declare_weighted("correlate", is_flipped=False)
_declare_weighted("convolve", is_flipped=True)


# Filters that take one axis at a time


def _line(image: Any, axis: int, length: int, mode: str, cval: Any) -> list[Any]:
    """The taps of a window along one axis."""
    window = tuple(length if each == axis else 1 for each in range(image.ndim))
    return list(windows.taps(_padded(image, [(n // 2, (n - 1) // 2) for n in window], mode, cval), window).values())


def _mirrored(image: Any, axis: int, half: Sequence[float], mode: str, cval: Any, pair: Any = operator.add) -> Any:
    """With the weights up to the middle one. The others are their mirror image, and `pair` gives its sign."""
    taps = _line(image, axis, 2 * len(half) - 1, mode, cval)
    terms = (pair(taps[at], taps[-1 - at]) * weight for at, weight in enumerate(half[:-1]))
    return _like(image, sum(terms, taps[len(half) - 1] * half[-1]))


def _for_each_axis(image: Any, setting: Any, kinds: Any) -> list[Any]:
    rank = float_array(image, "a filter").ndim
    settings = list(setting) if type(setting) in (list, tuple) else [setting] * rank
    if len(settings) != rank or not all(isinstance(each, kinds) for each in settings):
        raise unsupported("a filter of this size")
    return settings


@replaces("ndimage.gaussian_filter", 3 * _OVERHEAD)
def gaussian_filter(
    context: Context, input: Any, sigma: Any, *, mode: str = "reflect", cval: Any = 0.0, truncate: float = 4.0
) -> Any:
    for axis, width in enumerate(_for_each_axis(input, sigma, int | float)):
        if width > 1e-15:
            radius = min(int(truncate * width + 0.5), windows.MOST_TAPS)
            bell = np.exp(-0.5 / (width * width) * np.arange(-radius, radius + 1) ** 2)
            input = _mirrored(input, axis, (bell / bell.sum())[: radius + 1].tolist(), mode, cval)
    return _like(input, input)


@replaces("ndimage.uniform_filter", _OVERHEAD)
def uniform_filter(context: Context, input: Any, size: Any = 3, *, mode: str = "reflect", cval: Any = 0.0) -> Any:
    """By a running sum, as in SciPy, where a NaN therefore spoils the rest of its line."""
    for axis, length in enumerate(_for_each_axis(input, size, int)):
        if length > 1:
            taps, before = _line(input, axis, length, mode, cval), (slice(None),) * axis
            first = sum(tap[*before, :1] for tap in taps)
            changes = taps[-1][*before, 1:] - taps[0][*before, :-1]
            input = _like(input, np.cumsum(np.concatenate([first, changes], axis), axis) / length)
    return _like(input, input)


@replaces("ndimage.laplace", 2 * _OVERHEAD)
def laplace(context: Context, input: Any, *, mode: str = "reflect", cval: Any = 0.0) -> Any:
    axes = range(float_array(input, "a filter").ndim)
    return functools.reduce(operator.add, (_mirrored(input, axis, (1, -2), mode, cval) for axis in axes))


@replaces("ndimage.sobel", 2 * _OVERHEAD)
def sobel(context: Context, input: Any, axis: int = -1, *, mode: str = "reflect", cval: Any = 0.0) -> Any:
    axis = normalize_axis_index(axis, float_array(input, "a filter").ndim)
    result = _mirrored(input, axis, (-1, 0), mode, cval, operator.sub)
    for other in range(input.ndim):
        result = result if other == axis else _mirrored(result, other, (1, 2), mode, cval)
    return result
