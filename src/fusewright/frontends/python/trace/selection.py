"""`array[mask]`, whose length depends on the data.

It is kept at the array's full shape for as long as it meets only numbers and selections by the same mask, so that
`a[mask] = g(a[mask])` needs no length at all. The indices that `np.nonzero(mask)` gives are selections too, and in a
subscript they stand for their mask. Any other use is left to NumPy.
"""

from __future__ import annotations

import bisect
import operator
from collections.abc import Hashable
from typing import Any

import numpy as np

from fusewright.frontends.numpy.copies import SCALAR_TYPES
from fusewright.frontends.numpy.elementwise import op_for
from fusewright.frontends.numpy.handlers import Method, graph_break
from fusewright.frontends.numpy.indexing import mask_for, places_along
from fusewright.frontends.numpy.operators import POWERS
from fusewright.frontends.python.tape.tape import Tape
from fusewright.frontends.python.trace.prologue import HostScalar
from fusewright.frontends.python.trace.proxy import ArrayMethods
from fusewright.frontends.python.trace.traced import Recorded, TapeKeeper, TracedArray, TracedScalar
from fusewright.ir.types import DType
from fusewright.support.tree import leaves_of, map_leaves

_DEEPEST_COMPARED = 6
_ELEMENTWISE = (operator.pow, operator.ipow, np.clip, np.where, np.round, np.around, Method("astype"), Method("copy"))


class _Mask:
    """As it was when it was used."""

    def __init__(self, recorder: TapeKeeper, array: Any, mask: Any, axis: int) -> None:
        mask = recorder.record(np.array, (mask,)) if type(mask) is np.ndarray else mask
        self.spread = recorder.record(mask_for, (array, mask, axis))
        self.axes = tuple(range(axis, axis + mask.ndim))
        self.identity = self.spread._geometry.shape, self.axes, _identity(recorder, mask)


class Selection(Recorded, ArrayMethods):
    __slots__ = ("_axis", "_full", "_mask")

    def __init__(self, recorder: TapeKeeper, full: Any, mask: _Mask, axis: int | None = None) -> None:
        """With an axis, it holds the indices on that axis of the mask's true elements."""
        self._keeper, self._full, self._mask, self._axis = recorder, full, mask, axis

    @property
    def dtype(self) -> DType:
        return self._full.dtype  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return self._full.ndim - len(self._mask.axes) + 1  # type: ignore[no-any-return]

    shape = size = property(lambda self: forced(self))


def forced(value: Any) -> Any:
    """For a use that takes a length."""
    if type(value) is Selection:
        raise graph_break("this use of x[mask], whose length depends on the data (np.where keeps the shape)")
    return value


def select(recorder: TapeKeeper, array: Any, mask: Any, axis: int) -> Any:
    return Selection(recorder, recorder.record(np.copy, (array,)), _Mask(recorder, array, mask, axis))


def places_of(recorder: TapeKeeper, mask: Any) -> tuple[Selection, ...]:
    used = _Mask(recorder, mask, mask, 0)
    return tuple(Selection(recorder, recorder.record(places_along, (mask, axis)), used, axis) for axis in used.axes)


def with_mask_for_places(array: Any, key: Any) -> Any:
    """The key with a mask in place of the indices of its true elements, where that means the same."""
    entries = key if type(key) is tuple else (key,)
    first = next((place for place, each in enumerate(entries) if type(each) is Selection), None)
    if first is None or not all(type(each) is slice for each in entries[:first]):
        return key
    mask = entries[first]._mask
    span = slice(first, first + len(mask.axes))
    axes = tuple(
        each._axis
        for each in entries[span]
        if type(each) is Selection and each._mask is mask and not each._full._state.is_written
    )
    if axes != mask.axes or array._geometry.shape[span] != mask.spread._geometry.shape:
        return key
    return (*entries[:first], mask.spread, *entries[span.stop :])


def assign_selected(recorder: TapeKeeper, array: Any, mask: Any, axis: int, value: Any) -> bool:
    """Assign to a selection, if that takes no length."""
    if not (_is_number(value) or type(value) is Selection):
        return False
    used = _Mask(recorder, array, mask, axis)
    if type(value) is Selection and value._mask.identity != used.identity:
        return False
    filled = np.empty_like(array)
    if type(value) is TracedScalar:  # a mask takes it as an array of positions does, and not as a slice does
        filled[...] = recorder.apply(np.asarray, (value,))
    else:
        filled[...] = value._full if type(value) is Selection else value
    np.copyto(array, filled, where=used.spread)
    return True


def apply(recorder: TapeKeeper, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    leaves = leaves_of((arguments, keywords))
    selections = [leaf for leaf in leaves if type(leaf) is Selection]
    mask = selections[0]._mask
    if all(each._mask.identity == mask.identity for each in selections):
        if function in (np.sum, np.mean) and selections[0].dtype != np.float16 and keywords.keys() <= {"axis"}:
            axis = keywords.get("axis", arguments[1] if len(arguments) == 2 else None)
            if len(arguments) <= 2 and (axis is None or (type(axis) is int and axis == mask.axes[0])):
                return _total(function, selections[0]._full, mask.spread, None if axis is None else mask.axes)
        if _is_elementwise(function, arguments, keywords):
            given = {id(each._full): each for each in selections}
            if recorder.traps and (isinstance(function, np.ufunc) or function is operator.pow):
                arguments = tuple(_harmless(x) if type(x) is Selection else x for x in arguments)
            result = recorder.apply(
                function, *map_leaves(lambda x: x._full if type(x) is Selection else x, (arguments, keywords))
            )
            return map_leaves(
                lambda full: given[id(full)] if id(full) in given else Selection(recorder, full, mask), result
            )
    return recorder.apply(function, *map_leaves(forced, (arguments, keywords)))


def _harmless(selection: Selection) -> Any:
    """At the full shape, with ones for the elements that are left out, so that those do not look like errors."""
    return np.where(selection._mask.spread, selection._full, selection.dtype.type(1))


def _total(function: Any, full: Any, spread: Any, axes: tuple[int, ...] | None) -> Any:
    chosen = np.where(spread, full, full.dtype.type(0))
    if function is np.sum:
        return chosen.sum(axes)
    total = chosen.sum(axes, dtype=None if full.dtype.kind in "fc" else np.float64)
    return (total / spread.sum(axes)).astype(total.dtype)


def _is_elementwise(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """No other operand may have a length, since that would have to be the selection's."""
    given = (*arguments, *(y for name, x in keywords.items() for y in (leaves_of(x) if name == "out" else [x])))
    if not all(type(each) is Selection or _has_no_length(each) for each in given):
        return False
    if function in POWERS and not any(getattr(each, "dtype", np.dtype(int)).kind == "f" for each in arguments):
        return type(arguments[1]) in (int, float)  # an integer exponent may raise for an element that is not selected
    is_by_element = (isinstance(function, np.ufunc) and op_for(function) is not None) or function in _ELEMENTWISE
    return is_by_element or function in SCALAR_TYPES


def _has_no_length(value: Any) -> bool:
    return value is None or _is_number(value) or isinstance(value, str | type | np.dtype)


def _is_number(value: Any) -> bool:
    return type(value) in (TracedScalar, HostScalar) or isinstance(value, int | float | complex | np.number | np.bool_)


def _identity(recorder: TapeKeeper, mask: TracedArray) -> Hashable:
    """Equal for masks that were computed alike from the same elements, as those of `x[x > 0] = f(x[x > 0])` are."""
    tape = recorder.tape
    return tape, _history(tape, mask._state.number, len(tape), _DEEPEST_COMPARED)


def _history(tape: Tape, value: int, moment: int, depth: int) -> Hashable:
    """A value as it was at a moment. Inputs may be one another's memory, so a write to any counts for all."""
    owner, writes = tape.owner(value), tape.writes
    earlier = (writes[n] for n in reversed(range(bisect.bisect(writes, (moment, -np.inf)))))
    last_write = next((at for at, written in earlier if at < owner or written == owner or max(written, owner) < 0), -1)
    last_write = last_write if last_write > owner else -1
    if value < 0 or not depth:
        return value, last_write
    step = tape.steps[value]
    data = (tape.data[place] for place in step.data)
    return (
        step.form.template,
        last_write,
        step.sizes,
        tuple((each.shape, each.tobytes()) if type(each) is np.ndarray else repr(each) for each in data),
        tuple(_history(tape, each, value, depth - 1) for each in tape.operands[value]),
    )
