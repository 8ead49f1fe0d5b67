"""Tracing of indexing and of the functions that rearrange axes. Each gives a view of the same storage."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fusewright.algebra.index_map import IndexMap
from fusewright.trace.memory_order import Placement
from fusewright.trace.proxy import Traced, TracedArray, handles, is_traced, new_array, window_of
from fusewright.trace.scalars import pin_all
from fusewright.trace.storage import Step, Window
from fusewright.trace.tape import unsupported


def _viewable(array: Traced) -> Window:
    """A scalar has no memory to share, so a view of it is a view of a copy."""
    window = window_of(array)
    return window_of(new_array(window.tape, window.tensor, Placement((), "C"))) if array._is_scalar else window


@handles("subscript")
def subscript(array: Traced, key: Any) -> Traced:
    window, key = _viewable(array), pin_all(key)
    for entry in key if isinstance(key, tuple) else (key,):
        if is_traced(entry) or isinstance(entry, list | tuple | range | np.ndarray | bool | np.bool_):
            raise unsupported("indexing by an array, a list or a mask")
    key = tuple(map(_plain_entry, key if isinstance(key, tuple) else (key,)))
    is_element = not isinstance(window.dummy()[key], np.ndarray)
    seen = window.viewed(
        IndexMap.subscript(window.shape, key, window.tape.sizes.is_nonnegative), operator.itemgetter(key)
    )
    return new_array(window.tape, seen.tensor, Placement((), "C")) if is_element else TracedArray(seen)


def _plain_entry(entry: Any) -> Any:
    if not isinstance(entry, slice):
        return entry
    return slice(*(None if bound is None else operator.index(bound) for bound in (entry.start, entry.stop, entry.step)))


def _rearranged(array: Traced, axes: Sequence[int | None], step: Step) -> Traced:
    if array._is_scalar and not axes:
        return array
    window = _viewable(array)
    return TracedArray(window.viewed(IndexMap.rearrange(window.shape, axes), step))


def _permuted(array: Traced, permute: Any, *arguments: Any) -> Traced:
    """Let NumPy permute an array whose strides are its axis numbers, and read off where they went."""
    marked = np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), (1,) * array.ndim, tuple(range(array.ndim)))
    axes = permute(marked, *pin_all(arguments)).strides
    return _rearranged(array, axes, operator.methodcaller("transpose", axes))


@handles(np.transpose)
def transpose(a: Traced, axes: Any = None) -> Traced:
    return _permuted(a, np.transpose, axes)


@handles("transpose")
def transpose_method(array: Traced, *axes: Any) -> Traced:
    return _permuted(array, np.ndarray.transpose, *axes)


@handles(np.swapaxes)
def swapaxes(a: Traced, axis1: int, axis2: int) -> Traced:
    return _permuted(a, np.swapaxes, axis1, axis2)


@handles(np.moveaxis)
def moveaxis(a: Traced, source: Any, destination: Any) -> Traced:
    return _permuted(a, np.moveaxis, source, destination)


@handles(np.expand_dims)
def expand_dims(a: Traced, axis: Any) -> Traced:
    axis = pin_all(axis)
    rank = np.expand_dims(window_of(a).dummy(), axis).ndim
    added, kept = normalize_axis_tuple(axis, rank), iter(range(a.ndim))
    return _rearranged(a, [None if n in added else next(kept) for n in range(rank)], lambda x: np.expand_dims(x, axis))


@handles(np.squeeze)
def squeeze(a: Traced, axis: Any = None) -> Traced:
    window, axis = window_of(a), pin_all(axis)
    window.dummy().squeeze(axis)
    sizes = window.tape.sizes
    candidates = range(a.ndim) if axis is None or not a.ndim else normalize_axis_tuple(axis, a.ndim)
    dropped = [n for n in candidates if not sizes.is_nonnegative(window.shape[n] - 2) and sizes.pin(window.shape[n])]
    if not dropped:
        return a
    return _rearranged(a, [n for n in range(a.ndim) if n not in dropped], operator.methodcaller("squeeze", axis))


@handles("reshape")
def reshape_method(array: Traced, *shape: Any, order: str = "C") -> Traced:
    return reshape(array, shape[0] if len(shape) == 1 else shape, order)


@handles(np.reshape)
def reshape(a: Traced, shape: Any, order: Any = "C") -> Traced:
    """Only the reshapes that add or drop axes of extent 1, to which the order makes no difference."""
    window, wanted = window_of(a), tuple(np.atleast_1d(pin_all(shape)).tolist())
    sizes, before = window.tape.sizes, window.dummy().shape
    after = window.dummy().reshape(wanted, order=order).shape
    if [extent for extent in before if extent != 1] != [extent for extent in after if extent != 1]:
        raise unsupported("a reshape that merges or splits axes")
    moving = iter(axis for axis, extent in enumerate(before) if extent != 1)
    axes = [None if extent == 1 else next(moving) for extent in after]
    inferred = [axis for axis, extent in zip(axes, wanted, strict=True) if extent < 0]
    for axis, extent in enumerate(window.shape):
        if axis not in inferred:
            sizes.pin(extent)
    return _rearranged(a, axes, operator.methodcaller("reshape", wanted))
