"""Reductions and scans, and the functions that are a little arithmetic around one."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fusewright.frontends.numpy.array import Symbolic, are_equal, call, compiled_dtype, new_array
from fusewright.frontends.numpy.context import Context
from fusewright.frontends.numpy.copies import like
from fusewright.frontends.numpy.handlers import Axes, DTypeArg, NeedsValues, translates, unsupported
from fusewright.frontends.numpy.memory_order import Placement, contiguity
from fusewright.frontends.numpy.operands import as_array, as_arrays, sample
from fusewright.frontends.numpy.views import rearranged
from fusewright.ops.reductions import reduced_axes
from fusewright.ops.registry import OPS
from fusewright.ops.tensor import WEAK_TYPES

_NEED_AN_ELEMENT = (np.min, np.max, np.amin, np.amax, np.argmin, np.argmax)


def _declare_reduction(function: Callable[..., Any]) -> None:
    signature = inspect.signature(function)

    @translates(function, role="pure")
    def reduce(*arguments: Any, **keywords: Any) -> Symbolic:
        given = signature.bind(*arguments, **keywords).arguments
        settings = {key: value for key, value in given.items() if value is not None}
        array = settings.pop("a")
        if "correction" in settings and "ddof" not in settings:
            settings["ddof"] = settings.pop("correction")
        if others := settings.keys() - {"axis", "dtype", "keepdims", "ddof"}:
            raise unsupported(f"np.{function.__name__} with {min(others)}=")
        # NumPy raises here if the axis or the dtype does not fit.
        compiled_dtype(function(sample(array), **{key: settings[key] for key in settings.keys() - {"ddof"}}).dtype)
        if "axis" in settings:
            axis = settings["axis"] if array.ndim else None
            settings["axis"] = tuple(map(operator.index, axis)) if isinstance(axis, tuple) else axis
        axes = reduced_axes(settings.get("axis"), array.ndim)
        if function in _NEED_AN_ELEMENT and array.sizes.is_empty(tuple(array.shape[axis] for axis in axes)):
            function(np.empty(0))  # raises
        result = OPS[function.__name__].build(array.tensor, **settings)
        if function in (np.argmin, np.argmax):
            return new_array(array.context, result)
        kept = tuple(axis for axis in range(array.ndim) if result.ndim == array.ndim or axis not in axes)
        return new_array(array.context, result, Placement(result.shape, "reduction", (array.placement,), axes=kept))


def _declare_scan(function: Callable[..., Any]) -> None:
    @translates(function, role="pure")
    def scan(a: Any, axis: int | None = None, dtype: DTypeArg = None) -> Symbolic:
        if compiled_dtype(function(sample(a), axis, dtype).dtype) == np.float16 and not a.context.on_gpu:
            raise unsupported("a scan in float16, which NumPy rounds more quickly")
        a, axis = (np.ravel(a), 0) if axis is None or not a.ndim else (a, operator.index(axis))
        result = OPS[function.__name__].build(a.tensor, axis, dtype)
        return new_array(a.context, result, a.placement_like("operands"))


for _function in (np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all, *_NEED_AN_ELEMENT):
    _declare_reduction(_function)
_declare_scan(np.cumsum)
_declare_scan(np.cumprod)


# Those that pass over NaNs


def _may_hold_nan(a: Symbolic) -> bool:
    return a.dtype.kind in "fc"


def _filled(a: Symbolic, filling: float) -> Any:
    return like(a, np.where(np.isnan(a.tensor), filling, a.tensor), "K") if _may_hold_nan(a) else a


def _in_place_of(result: Symbolic, value: Any) -> Any:
    """A value, with the dtype and the memory order of an earlier result."""
    return new_array(result.context, value.tensor.astype(result.dtype), result.placement)


def _declare_nan_total(function: Callable[..., Any], plain: Callable[..., Any], identity: int) -> None:
    @translates(function)
    def total(a: Symbolic, axis: Axes = None, dtype: DTypeArg = None, *, keepdims: bool = False) -> Any:
        return plain(_filled(a, identity), axis, dtype, keepdims=keepdims)


def _declare_nan_scan(function: Callable[..., Any], plain: Callable[..., Any], identity: int) -> None:
    @translates(function)
    def scan(a: Symbolic, axis: int | None = None, dtype: DTypeArg = None) -> Any:
        return plain(_filled(a, identity), axis, dtype)


def _declare_nan_extreme(function: Callable[..., Any], plain: Callable[..., Any], worst: float) -> None:
    @translates(function)
    def extreme(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
        best = plain(_filled(a, worst), axis, keepdims=keepdims)
        if not _may_hold_nan(a):
            return best
        return _in_place_of(best, np.where(np.isnan(a).all(axis, keepdims=keepdims), np.nan, best))


def _declare_nan_position(function: Callable[..., Any], plain: Callable[..., Any], worst: float) -> None:
    @translates(function)
    def position(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
        found = plain(_filled(a, worst), axis, keepdims=keepdims)
        if _may_hold_nan(a) and not a.sizes.is_empty(a.shape):
            a.context.check(np.isnan(a).all(axis).any().tensor, ValueError, "All-NaN slice encountered")
        return found


_declare_nan_total(np.nansum, np.sum, 0)
_declare_nan_total(np.nanprod, np.prod, 1)
_declare_nan_scan(np.nancumsum, np.cumsum, 0)
_declare_nan_scan(np.nancumprod, np.cumprod, 1)
_declare_nan_extreme(np.nanmin, np.min, np.inf)
_declare_nan_extreme(np.nanmax, np.max, -np.inf)
_declare_nan_position(np.nanargmin, np.argmin, np.inf)
_declare_nan_position(np.nanargmax, np.argmax, -np.inf)


@translates(np.nanmean)
def nanmean(a: Any, axis: Axes = None, dtype: DTypeArg = None, *, keepdims: bool = False) -> Any:
    if not _may_hold_nan(a):
        return a.mean(axis, dtype, keepdims=keepdims)
    if dtype is not None and np.dtype(dtype).kind not in "fc":
        raise TypeError("If a is inexact, then dtype must be inexact")
    total = _filled(a, 0).sum(axis, dtype, keepdims=keepdims)
    return _in_place_of(total, total / (~np.isnan(a)).sum(axis, keepdims=keepdims))


@translates(np.nanvar)
def nanvar(a: Any, axis: Axes = None, dtype: DTypeArg = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    if not _may_hold_nan(a):
        return a.var(axis, dtype, ddof=ddof, keepdims=keepdims)
    if a.dtype.kind == "c":
        raise unsupported("the variance of complex numbers with NaNs")
    is_nan, deviation = np.isnan(a), (a - nanmean(a, axis, dtype, keepdims=True)).astype(a.dtype)
    squares = like(a, np.where(is_nan, 0, deviation * deviation).tensor, "K")  # type: ignore[attr-defined]
    total, freedom = squares.sum(axis, dtype, keepdims=keepdims), (~is_nan).sum(axis, keepdims=keepdims) - ddof
    return _in_place_of(total, np.where(freedom > 0, total / freedom, np.nan))


@translates(np.nanstd)
def nanstd(a: Any, axis: Axes = None, dtype: DTypeArg = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    variance = nanvar(a, axis, dtype, ddof=ddof, keepdims=keepdims)
    if variance.dtype.kind != "f":
        raise unsupported(f"a standard deviation in {variance.dtype}")
    return np.sqrt(variance)


# Counts, ranges, weighted means and norms


_COUNTS_IN_PYTHON_INTS = not isinstance(np.count_nonzero(np.ones(1)), np.generic)  # before NumPy 2.3
_NORMS_OF_MAGNITUDES: dict[Any, Any] = {1: np.sum, np.inf: np.max, -np.inf: np.min}


@translates(np.count_nonzero)
def count_nonzero(a: Symbolic, axis: Axes = None, *, keepdims: bool = False) -> Any:
    if _COUNTS_IN_PYTHON_INTS and axis is None and not keepdims:
        raise NeedsValues
    return a.astype(bool, copy=False).sum(axis, np.intp, keepdims=keepdims)


@translates(np.ptp)
def ptp(a: Symbolic, axis: Axes = None, *, keepdims: bool = False) -> Any:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@translates(np.average, takes_context=True)
def average(context: Context, a: Any, axis: Axes = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    a = as_array(context, a)
    axis = None if axis is None else normalize_axis_tuple(axis, a.ndim)
    if context.sizes.is_empty(a.shape):
        raise unsupported("the average of nothing")
    if weights is None:
        return a.mean(axis, keepdims=keepdims)
    weights = as_array(context, weights)
    if axis and weights.ndim == len(axis) < a.ndim and are_equal(a.sizes, weights.shape, [a.shape[n] for n in axis]):
        weights = rearranged(weights, [axis.index(n) if n in axis else None for n in range(a.ndim)])
    elif not are_equal(a.sizes, weights.shape, a.shape):
        raise unsupported("weights of this shape")
    dtype = np.result_type(a.dtype, weights.dtype, *[np.float64] * (a.dtype.kind in "biu"))
    scale = weights.sum(axis, dtype, keepdims=keepdims)
    context.check((scale == 0).any().tensor, ZeroDivisionError, "Weights sum to zero, can't be normalized")
    return np.multiply(a, weights, dtype=dtype).sum(axis, keepdims=keepdims) / scale


@translates(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Any:
    x = _inexact(x)
    rank = x.ndim if axis is None else len(axis) if isinstance(axis, tuple) else 1
    is_frobenius = rank == 2 and (ord is None or (isinstance(ord, str) and ord in ("fro", "f")))
    if axis is None and (ord is None or is_frobenius or (rank == 1 and ord == 2)):
        wide = x.astype(np.float32) if x.dtype == np.float16 else x  # as a dot product is
        return np.sqrt(_squares(wide).sum(keepdims=keepdims).astype(np.finfo(x.dtype).dtype))
    if not (rank == 1 or is_frobenius) or not x.ndim or isinstance(axis, float):
        raise unsupported("this norm of a matrix")
    return _vector_norm(x, 2 if ord is None or is_frobenius else ord, axis, keepdims)


@translates(np.linalg.vector_norm)
def vector_norm(x: Symbolic, /, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> Any:
    # NumPy merges the axes first, and whether that takes a copy decides the result's memory order.
    if isinstance(axis, tuple) and x.ndim - len(axis) > 1 and "C" not in x.context.ask(contiguity, x.placement):
        raise unsupported("a norm over several axes of an array that is not in C order")
    if not x.ndim:
        raise unsupported("the norm of a number")
    return _vector_norm(_inexact(x), ord, axis, keepdims)


def _inexact(x: Symbolic) -> Any:
    return x if x.dtype.kind in "fc" else x.astype(float)


def _squares(x: Any) -> Any:
    return np.square(np.real(x)) + np.square(np.imag(x)) if x.dtype.kind == "c" else np.square(x)


def _vector_norm(x: Any, order: Any, axis: Axes, keepdims: bool) -> Any:
    if not isinstance(order, int | float | np.number) or (np.isinf(order) and x.sizes.is_empty(x.shape)):
        raise unsupported("a norm of this order")
    if order == 2:
        return np.sqrt(_squares(x).sum(axis, keepdims=keepdims))
    if order == 0:
        return (x != 0).astype(np.finfo(x.dtype).dtype).sum(axis, keepdims=keepdims)
    magnitudes = abs(x)
    if order in _NORMS_OF_MAGNITUDES:
        return _NORMS_OF_MAGNITUDES[order](magnitudes, axis, keepdims=keepdims)
    total = (magnitudes**order).astype(magnitudes.dtype).sum(axis, keepdims=keepdims)
    return total ** np.reciprocal(order, dtype=total.dtype)


# The methods of ufuncs


_OUTER_KEEPS_NUMBERS_WEAK = np.add.outer(np.ones(1, np.float32), 1.0).dtype == np.float32  # from NumPy 2.6 on


def _declare_reduce(ufunc: np.ufunc, function: Callable[..., Any]) -> None:
    @translates(ufunc.reduce)
    def reduce(array: Symbolic, axis: Axes = 0, dtype: DTypeArg = None, *, keepdims: bool = False) -> Any:
        if dtype is None:
            return function(array, axis, keepdims=keepdims)
        if function not in (np.sum, np.prod):
            raise unsupported(f"np.{ufunc.__name__}.reduce with dtype=")
        return function(array, axis, dtype, keepdims=keepdims)


def _declare_accumulate(ufunc: np.ufunc, function: Callable[..., Any]) -> None:
    @translates(ufunc.accumulate)
    def accumulate(array: Symbolic, axis: int = 0, dtype: DTypeArg = None) -> Any:
        if not (array.ndim and isinstance(axis, int | np.integer)):
            raise unsupported(f"np.{ufunc.__name__}.accumulate without one axis")
        return function(array, axis, dtype)


def _declare_outer(ufunc: np.ufunc) -> None:
    @translates(ufunc.outer, takes_context=True)
    def outer(context: Context, a: Any, b: Any, /, *, dtype: DTypeArg = None) -> Any:
        if _OUTER_KEEPS_NUMBERS_WEAK and (type(a) in WEAK_TYPES or type(b) in WEAK_TYPES):
            return call(context, ufunc, a, b, dtype=dtype)
        a, b = as_arrays(context, (a, b))
        return call(context, ufunc, a[(..., *[None] * b.ndim)], b, dtype=dtype)


_declare_reduce(np.add, np.sum)
_declare_reduce(np.multiply, np.prod)
_declare_reduce(np.maximum, np.max)
_declare_reduce(np.minimum, np.min)
_declare_reduce(np.logical_and, np.all)
_declare_reduce(np.logical_or, np.any)
_declare_accumulate(np.add, np.cumsum)
_declare_accumulate(np.multiply, np.cumprod)
for _each in vars(np).values():
    if isinstance(_each, np.ufunc) and _each.nin == 2 and _each.signature is None:
        _declare_outer(_each)
