"""Subscripts and assignments to them, and the functions that read or write elements at given positions."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusewright.frontends.numpy.array import Symbolic, are_equal, new_array
from fusewright.frontends.numpy.context import Context
from fusewright.frontends.numpy.copies import by_array_of_positions, by_position, check_fit, copyto, fitted
from fusewright.frontends.numpy.creation import counting
from fusewright.frontends.numpy.handlers import NeedsValues, translates, unsupported
from fusewright.frontends.numpy.memory_order import Placement
from fusewright.frontends.numpy.operands import as_array, broadcast, flat_sample, operand, sample
from fusewright.frontends.numpy.views import diagonal, in_flat_order, rearranged
from fusewright.ops import joining
from fusewright.ops.broadcasting import renamed
from fusewright.ops.elementwise import bitcast
from fusewright.ops.memory import gather, update
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import broadcast_to, coordinate
from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Polynomial
from fusewright.symbolic.index_map import IndexMap, positions

GIVEN = "given"


@immutable(eq=False)
class Subscript:
    """`array[key]`, as a function of the array and of the integers and arrays in the key.

    Each entry is None, `...`, GIVEN, or a slice as whether it has a start, whether it has a stop, and its step.
    """

    entries: tuple[Any, ...]

    def key(self, given: Sequence[Any]) -> tuple[Any, ...]:
        take = iter(given).__next__
        return tuple(
            slice(take() if each[0] else None, take() if each[1] else None, each[2])
            if type(each) is tuple
            else (take() if each is GIVEN else each)
            for each in self.entries
        )

    @functools.lru_cache(maxsize=4096)  # noqa: B019 (subscripts are few, and shared)
    def for_rank(self, rank: int) -> tuple[Any, ...] | None:
        """The entries with one for every axis, and no `...`. None if they do not fit."""
        entries = self.entries if ... in self.entries else (*self.entries, ...)
        spanned, gap = rank - len(entries) + entries.count(None) + 1, entries.index(...)
        fits = spanned >= 0 and entries.count(...) == 1
        return (*entries[:gap], *[(False, False, None)] * spanned, *entries[gap + 1 :]) if fits else None

    def __call__(self, array: Any, *given: Any) -> Any:
        return array[self.key(given)]


@immutable
class IndexedStore:
    """`array[key] = value`."""

    subscript: Subscript

    def __call__(self, array: Any, value: Any, *given: Any) -> None:
        array[self.subscript.key(given)] = value


@immutable
class FlatStore:
    """`array.flat[key] = value`, for an int or a slice."""

    subscript: Subscript
    __name__ = "assignment to .flat"

    def __call__(self, array: Any, value: Any, *given: Any) -> None:
        array.flat[self.subscript.key(given)[0]] = value


def assign(target: Any, value: Any) -> None:
    target[...] = value


def mask_for(array: Any, mask: Any, axis: int) -> Any:
    """A mask of some of an array's axes, from `axis` on, in the array's whole shape."""
    array[(*[slice(None)] * axis, mask)]
    return np.broadcast_to(mask[(..., *[None] * (array.ndim - axis - mask.ndim))], array.shape).copy()


def places_along(array: Any, axis: int) -> Any:
    """For each element, its index on that axis."""
    return np.indices(array.shape)[axis]


@translates(places_along)
def _places_along(array: Symbolic, axis: int) -> Symbolic:
    return new_array(array.context, coordinate(array.shape, lambda *at: at[axis]))


@translates(FlatStore, numbers="sizes")
def _store_flat(store: FlatStore, array: Symbolic, value: Symbolic, *given: Any) -> None:
    """NumPy would repeat too few values, and would not first copy ones that are about to be overwritten."""
    if array.sizes.is_empty(array.shape) or value.storage is array.storage:
        raise NeedsValues
    target = in_flat_order(array)[(*store.subscript.key(given), ...)]
    if value.ndim and not are_equal(array.sizes, (value.size,), target.shape):
        raise NeedsValues
    target.write(fitted(target, value.reshape(-1) if value.ndim else value, target.shape))


@translates(Subscript, IndexedStore, numbers="sizes")
def _apply_key(function: Subscript | IndexedStore, array: Symbolic, *given: Any) -> Any:
    return function(array, *given)


@translates(assign, numbers="data")
def _assign(target: Symbolic, value: Any) -> None:
    sample(target)[...] = np.ravel(sample(value))[0] if isinstance(value, Symbolic) else sample(value)
    check_fit(target.context, value, target.dtype, by_position)
    target.write(fitted(target, value, target.shape))


@translates(mask_for)
def _mask_for(array: Symbolic, mask: Symbolic, axis: int) -> Symbolic:
    covered = array.shape[axis : axis + mask.ndim]
    if not are_equal(array.sizes, mask.shape, covered):
        shapes = f"the array has shape {array.dummy().shape} and the mask {mask.dummy().shape}"
        raise IndexError(f"boolean index did not match indexed array: {shapes}")
    spread = renamed(mask.tensor, covered)[(..., *[None] * (array.ndim - axis - mask.ndim))]
    return new_array(array.context, broadcast_to(spread, array.shape))


@translates(operator.getitem)
def get_item(array: Symbolic, key: Any) -> Symbolic:
    entries = _entries(array, key)
    if any(isinstance(entry, Symbolic) for entry in entries):
        found = _AdvancedIndex.of(array, entries)
        if not found.indices_are_arrays and found.index_map.shape:
            raise NeedsValues  # NumPy takes its own scalars for ints, and gives a view
        return new_array(array.context, gather(array.tensor, found.index_map, found.checked(array)), found.placement)
    is_element = not isinstance(array.dummy()[_examples(array, entries)], np.ndarray)
    seen = array.viewed(IndexMap.subscript(array.shape, entries, array.sizes.is_nonnegative))
    return new_array(array.context, seen.tensor) if is_element else seen


@translates(operator.setitem)
def set_item(array: Symbolic, key: Any, value: Any) -> None:
    entries = _entries(array, key)
    if not any(isinstance(entry, Symbolic) for entry in entries):
        return _assign(array[entries if ... in entries else (*entries, ...)], value)
    sample(array)[...] = 0
    if array.part is not None:
        raise unsupported("an assignment by an array of indices to .real or .imag")
    found, storage = _AdvancedIndex.of(array, entries), array.storage
    store = by_array_of_positions if found.indices_are_arrays and found.index_map.shape else by_position
    check_fit(array.context, value, array.dtype, store)
    value = bitcast(fitted(array, value, found.index_map.shape), storage.tensor.dtype)
    index_map, indices = found.index_map, found.checked(array)
    if array.index_map:
        if not storage.tensor.shape:
            raise NeedsValues
        index_map, indices = _in_storage(array, array.index_map, index_map, indices)
    storage.is_written = True
    return storage.advance(update(Tensor(storage.settled()), index_map, value, indices).node)


def _entries(array: Symbolic, key: Any) -> tuple[Any, ...]:
    entries = key if type(key) is tuple else (key,)
    entries = tuple(as_array(array.context, x) if isinstance(x, list | np.ndarray) else x for x in entries)
    if any(isinstance(entry, bool | np.bool_) or getattr(entry, "dtype", None) == np.bool_ for entry in entries):
        raise NeedsValues
    return entries


def _examples(array: Symbolic, entries: Sequence[Any]) -> tuple[Any, ...]:
    """A key that NumPy accepts or rejects as it would this one, unless an array in it has a bad index."""

    def example(entry: Any) -> Any:
        if isinstance(entry, slice):
            return slice(example(entry.start), example(entry.stop), entry.step)
        if isinstance(entry, Symbolic):
            return np.zeros((1,) * entry.ndim, entry.dtype)
        return dims.largest(entry, array.sizes.values) if isinstance(entry, Polynomial) else entry

    return tuple(map(example, entries))


class _AdvancedIndex(NamedTuple):
    """A subscript with arrays of integers in it, which NumPy calls advanced indexing."""

    index_map: IndexMap
    """From the result to the array, with 0 on the axes that are indexed by arrays."""
    indices: dict[int, Any]
    placement: Placement
    indices_are_arrays: bool

    @classmethod
    def of(cls, array: Symbolic, entries: tuple[Any, ...]) -> _AdvancedIndex:
        context, arrays = array.context, [entry for entry in entries if isinstance(entry, Symbolic)]
        if any(array.sizes.is_empty(each.shape) for each in (array, *arrays)):
            raise NeedsValues  # which of these are errors differs between versions of NumPy
        array.dummy()[_examples(array, entries)]
        try:
            tensors, outer = broadcast(context, [operand(each) for each in arrays])
        except ValueError as error:
            raise IndexError(f"shape mismatch: indexing arrays{str(error).removeprefix('operands')}") from None
        key = tuple(0 if isinstance(entry, Symbolic) else entry for entry in entries)
        inner = array.viewed(IndexMap.subscript(array.shape, key, array.sizes.is_nonnegative))
        if array.sizes.is_empty(inner.shape):
            raise NeedsValues

        # Ints count as indexing arrays. If they and the arrays stand together, the arrays' axes go in their place.
        spanned = array.ndim - sum(entry is not None and entry is not ... for entry in entries)
        widths = [spanned if entry is ... else 1 for entry in entries]
        places = [n for n, x in enumerate(entries) if not (x is None or x is ... or isinstance(x, slice))]
        first = sum(widths[: places[0]]) if places[-1] - places[0] < len(places) else 0
        shape, count = (*inner.shape[:first], *outer.shape, *inner.shape[first:]), len(outer.shape)
        axes = [
            sum(width for width, before in zip(widths, entries[:n], strict=False) if before is not None)
            for n, entry in enumerate(entries)
            if isinstance(entry, Symbolic)
        ]
        spread = IndexMap(shape, (*positions(shape)[:first], *positions(shape)[first + count :]))
        return cls(
            IndexMap.subscript(array.shape, key, array.sizes.is_nonnegative).then(spread),
            {axis: x[(..., *[None] * (inner.ndim - first))] for axis, x in zip(axes, tensors, strict=True)},
            Placement(shape, "nested", (outer, inner.placement), axes=tuple(range(first, first + count))),
            not all(each.is_scalar for each in arrays),
        )

    def checked(self, array: Symbolic) -> dict[int, Any]:
        """The indices, once the plan has a bounds check for each."""
        for axis, index in self.indices.items():
            index, extent = index.astype(np.int64), as_tensor(array.shape[axis])
            low, high = index.min(), index.max()
            message = f"index {{}} is out of bounds for axis {axis} with size {{}}"
            is_outside, culprit = (low < -extent) | (high >= extent), np.where(high >= extent, high, low)
            array.context.check(is_outside, IndexError, message, culprit, extent)
        return self.indices


def _in_storage(
    array: Symbolic, window: IndexMap, index_map: IndexMap, indices: dict[int, Any]
) -> tuple[IndexMap, dict[int, Any]]:
    """The same elements of a view, in terms of its storage."""
    at: list[Any] = [coordinate(index_map.shape, lambda *_, fixed=position: fixed) for position in index_map.source]
    for axis, index in indices.items():
        index = index.astype(np.int64)
        at[axis] = np.where(index < 0, index + as_tensor(array.shape[axis]), index)
    moved = sorted({moved for axis in indices for moved in window.source_axes(axis)}) or [0]
    found = window.at(at, {name: as_tensor(dims.symbol(name)) for name in window.symbols})
    source = tuple(0 if axis in moved else each for axis, each in enumerate(window(index_map.source)))
    return IndexMap(index_map.shape, source), {axis: found[axis] for axis in moved}


# Functions


_DEFAULT_AXIS = inspect.signature(np.take_along_axis).parameters["axis"].default  # there is none before NumPy 2.3


@translates(np.take)
def take(a: Symbolic, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Symbolic:
    a = a.reshape(-1) if axis is None or not a.ndim else a
    axis, index = normalize_axis_index(0 if axis is None else axis, a.ndim), as_array(a.context, indices)
    is_index = index.dtype.kind in "iu" and np.can_cast(index.dtype, np.intp)
    if not is_index or mode not in ("raise", "clip", "wrap") or a.sizes.is_empty((*a.shape, *index.shape)):
        raise unsupported("np.take with these arguments")
    if mode == "raise":
        entry = indices if type(indices) is int else replace(index, is_scalar=False)
        return new_array(a.context, a[(*[slice(None)] * axis, entry)].tensor)
    at, extent = index.tensor.astype(np.intp), as_tensor(a.shape[axis])
    at = at % extent if mode == "wrap" else np.minimum(np.maximum(at, 0), extent - 1)
    return new_array(a.context, joining.take(a.tensor, at, axis))


def _along_axis(array: Any, indices: Any, axis: int | None) -> tuple[Symbolic, ...]:
    """The key that has the indices on one axis, and every position on each of the others."""
    if not (isinstance(array, Symbolic) and isinstance(indices, Symbolic)) or axis is None:
        raise NeedsValues
    axis = normalize_axis_index(axis, array.ndim)
    np.take_along_axis(sample(array), np.zeros_like(sample(indices)), axis)

    def every_position(own: int) -> Symbolic:
        line = new_array(array.context, counting(array.shape[own]))
        return rearranged(line, [0 if each == own else None for each in range(array.ndim)])

    return tuple(indices if each == axis else every_position(each) for each in range(array.ndim))


@translates(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = _DEFAULT_AXIS) -> Any:
    if axis is None and isinstance(arr, Symbolic):
        arr, axis = arr.reshape(-1), 0
    return arr[_along_axis(arr, indices, axis)]


@translates(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    key = _along_axis(arr, indices, axis)
    if not isinstance(values, Symbolic):
        if not np.isscalar(values):
            raise NeedsValues
        np.put_along_axis(sample(arr), np.zeros_like(sample(indices)), values, axis)
    arr[key] = values


def _require_plain_cast(target: Any, value: Any) -> None:
    """Whether an integer array takes a number of another type depends on its very value."""
    if not isinstance(target, Symbolic) or target.is_scalar:
        raise NeedsValues
    example = sample(value)
    is_sure = type(example) in (int, bool, np.ndarray) or np.can_cast(np.asarray(example).dtype, target.dtype)
    if target.dtype.kind in "iu" and not is_sure:
        raise NeedsValues


@translates(np.fill_diagonal, numbers="data")
def fill_diagonal(a: Symbolic, val: Any, wrap: bool = False) -> None:
    _require_plain_cast(a, val)
    if a.ndim != 2 or wrap is not False or a.sizes.is_empty(a.shape):
        raise NeedsValues
    target = replace(diagonal(a), is_writeable=a.is_writeable)
    if isinstance(val, Symbolic) and val.ndim and not are_equal(a.sizes, val.shape, target.shape):
        raise NeedsValues  # it is repeated or cut short
    np.fill_diagonal(sample(a), sample(val))
    copyto(target, val, "unsafe")


@translates(np.putmask, numbers="data", takes_context=True)
def putmask(context: Context, a: Symbolic, /, mask: Any, values: Any) -> None:
    _require_plain_cast(a, values)
    mask = as_array(context, mask)
    if not are_equal(context.sizes, mask.shape, a.shape):
        raise NeedsValues
    np.putmask(sample(a), sample(mask), flat_sample(values))
    if np.ndim(sample(values)) and not are_equal(context.sizes, values.shape, a.shape):
        values = _repeated(values, new_array(context, counting(a.size))).reshape(a.shape)
    copyto(a, values, "unsafe", mask.astype(bool))


@translates(np.place, numbers="data", takes_context=True)
def place(context: Context, arr: Symbolic, mask: Any, vals: Any) -> None:
    _require_plain_cast(arr, vals)
    mask = as_array(context, mask).astype(bool)
    if not are_equal(context.sizes, mask.shape, arr.shape):
        raise NeedsValues
    np.place(sample(arr), sample(mask), flat_sample(vals))
    if np.ndim(sample(vals)):
        vals = _repeated(vals, np.cumsum(mask) - 1).reshape(arr.shape)
    copyto(arr, vals, "unsafe", mask)


def _repeated(values: Symbolic, positions: Any) -> Symbolic:
    """The elements at these positions of the values, flattened and repeated without end."""
    if values.sizes.is_empty((*values.shape, *positions.shape)):
        raise NeedsValues
    return take(values, positions, mode="wrap")
