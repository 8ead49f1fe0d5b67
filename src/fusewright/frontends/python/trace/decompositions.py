"""Calls that are recorded as other calls than the user made, or that need no record at all."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.frontends.numpy.handlers import graph_break, handler_for
from fusewright.frontends.python.trace import selection, subscripts
from fusewright.frontends.python.trace.encoding import NEVER_NESTED
from fusewright.frontends.python.trace.prologue import HostScalar, pin_all
from fusewright.frontends.python.trace.proxy import Keeper, Proxy, is_symbolic
from fusewright.frontends.python.trace.selection import Selection
from fusewright.frontends.python.trace.traced import TapeKeeper, TracedArray, TracedScalar
from fusewright.support.tree import leaves_of, map_leaves

left_to_numpy = subscripts.left_to_numpy

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    operator.getitem: subscripts.get_item,
    operator.setitem: subscripts.set_item,
}
"""By function. Each takes the recorder, and then the function's own arguments."""

FOR_ANY_KEEPER: dict[Any, Callable[..., Any]] = {}
"""Those of them that record nothing themselves, and so serve any kind of proxy."""

CONVERSIONS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray)
_SEQUENCES = (list, tuple, range)
_SEARCHES = (np.argmax, np.argmin, np.nanargmax, np.nanargmin)
_NO_OPERANDS = ("out", "shape", "signature", "axes", "axis", "dtype")


def decompose(recorder: TapeKeeper, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any] | None) -> Any:
    if function in DECOMPOSITIONS:
        return DECOMPOSITIONS[function](recorder, *arguments, **keywords or {})
    if keywords and "dtype" in keywords and recorder.device is not None and function in _SEARCHES:
        return _search_with_dtype(recorder, function, arguments, **keywords)
    return _record(recorder, function, arguments, keywords)


def _record(recorder: TapeKeeper, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any] | None) -> Any:
    """With arrays in place of lists of data, and by way of `selection` if it is given one."""
    if keywords or not NEVER_NESTED.issuperset(map(type, arguments)):
        leaves = leaves_of((arguments, keywords))
        if Selection in map(type, leaves):
            return selection.apply(recorder, function, arguments, keywords or {})
        if (handler := handler_for(function)) and handler.numbers == "data" and function not in CONVERSIONS:
            arguments = tuple(array_from(recorder, x) if type(x) in _SEQUENCES else x for x in arguments)
            keywords = {
                name: array_from(recorder, x) if type(x) in _SEQUENCES and name not in _NO_OPERANDS else x
                for name, x in (keywords or {}).items()
            }
    return recorder.record(function, arguments, keywords)


def decomposes(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(decomposition: Callable[..., Any]) -> Callable[..., Any]:
        DECOMPOSITIONS.update(dict.fromkeys(functions, decomposition))
        return decomposition

    return register


def decomposes_for_any_keeper(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(decomposition: Callable[..., Any]) -> Callable[..., Any]:
        FOR_ANY_KEEPER.update(dict.fromkeys(functions, decomposition))
        return decomposes(*functions)(decomposition)

    return register


def array_from(recorder: TapeKeeper, sequence: Any) -> Any:
    return recorder.apply(np.array, (sequence,)) if is_symbolic(sequence) else np.array(sequence)


def as_array(keeper: Keeper, value: Any) -> Any:
    if type(value := selection.forced(value)) is TracedArray:
        return value
    return keeper.apply(np.asarray, (value,)) if is_symbolic(value) else keeper.apply(np.array, (np.asarray(value),))


def _search_with_dtype(
    recorder: TapeKeeper, search: Any, arguments: tuple[Any, ...], /, dtype: Any, **keywords: Any
) -> Any:
    """CuPy's `argmax` and its relatives take the dtype of their result."""
    places = decompose(recorder, search, arguments, keywords)
    return places if dtype is None or keywords.get("out") is not None else places.astype(dtype)


# Questions about types and shapes


def _stand_in_for_type(value: Any) -> Any:
    if issubclass(type(value), Proxy):
        example = np.ones((1,) * value.ndim, value.dtype)
        return example[()] if value._is_scalar else example
    return value.__class__(1) if type(value) is HostScalar else value


def _about_types(function: Callable[..., Any]) -> None:
    decomposes_for_any_keeper(function)(
        lambda keeper, *arguments, **keywords: function(*map_leaves(_stand_in_for_type, arguments), **keywords)
    )


for _function in (
    np.ndim,
    np.result_type,
    np.can_cast,
    np.iscomplexobj,
    np.isrealobj,
    np.common_type,
    np.isscalar,
    np.iterable,
):
    _about_types(_function)


@decomposes_for_any_keeper(np.shape)
def _shape(keeper: Keeper, a: Any) -> Any:
    return a.shape


@decomposes_for_any_keeper(np.size)
def _size(keeper: Keeper, a: Any, axis: Any = None) -> Any:
    return np.size(np.broadcast_to(0, a.shape), pin_all(axis))


@decomposes(np.broadcast_to)
def _broadcast_to(recorder: TapeKeeper, array: Any, *arguments: Any, **keywords: Any) -> Any:
    """A scalar has no memory to be viewed, until it is an array."""
    array = recorder.apply(np.asarray, (array,)) if type(array) is TracedScalar else selection.forced(array)
    return recorder.record(np.broadcast_to, (array, *arguments), keywords)


@decomposes(np.array)
def _array(recorder: TapeKeeper, *arguments: Any, ndmin: Any = 0, **keywords: Any) -> Any:
    array = _record(recorder, np.array, arguments, keywords)
    return array[(None,) * (ndmin - array.ndim)] if ndmin > array.ndim else array


@decomposes(np.where)
def _where(recorder: TapeKeeper, condition: Any, /, *choices: Any) -> Any:
    return _record(recorder, np.where, (condition, *choices), None) if choices else np.nonzero(condition)


@decomposes(np.nonzero)
def _nonzero(recorder: TapeKeeper, a: Any) -> tuple[Selection, ...]:
    if type(a) is not TracedArray or not a.ndim:
        raise left_to_numpy(np.nonzero)
    return selection.places_of(recorder, a.astype(bool, copy=False))


@decomposes(np.flatnonzero)
def _flatnonzero(recorder: TapeKeeper, a: Any) -> Any:
    return _nonzero(recorder, np.ravel(a))[0]


@decomposes(np.delete)
def _delete(recorder: TapeKeeper, arr: Any, obj: Any, axis: Any = None) -> Any:
    array = as_array(recorder, arr)
    return recorder.record(np.delete, (array, _known_places(recorder, array, obj, axis), axis))


@decomposes(np.insert)
def _insert(recorder: TapeKeeper, arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    array = as_array(recorder, arr)
    places = _known_places(recorder, array, obj, axis)
    return recorder.record(np.insert, (array, places, subscripts.converted(recorder, values, array.dtype), axis))


def _known_places(recorder: TapeKeeper, array: Any, places: Any, axis: Any) -> Any:
    """An int or a list of them, or the range that a slice means."""
    if type(places) is slice:
        return range(array.size if axis is None else array.shape[axis])[pin_all(places)]
    if issubclass(type(places), Proxy):
        return recorder.value_of(places).tolist()
    return list(places) if type(places) is range else places


@decomposes(np.putmask)
def _putmask(recorder: TapeKeeper, a: Any, /, mask: Any, values: Any) -> None:
    _record(recorder, np.putmask, (a, mask, _converted_for(recorder, a, values)), None)


@decomposes(np.place)
def _place(recorder: TapeKeeper, arr: Any, mask: Any, vals: Any) -> None:
    _record(recorder, np.place, (arr, mask, _converted_for(recorder, arr, vals)), None)


@decomposes(np.fill_diagonal)
def _fill_diagonal(recorder: TapeKeeper, a: Any, val: Any, wrap: Any = False) -> None:
    _record(recorder, np.fill_diagonal, (a, _converted_for(recorder, a, val), wrap), None)


@decomposes(np.put, np.shares_memory, np.may_share_memory)
def _needs_real_arrays(*_: Any, **__: Any) -> None:
    """Unlike an assignment, `put` has written the elements before a bad index by the time that it raises."""
    raise graph_break("np.put, or a question about memory (assign to x[indices] instead)")


@decomposes(*(each.at for each in vars(np).values() if isinstance(each, np.ufunc)))
def _updates_in_place(*_: Any) -> None:
    """As a call inside the plan it would have to work on a copy, however few elements it changes."""
    raise graph_break("a ufunc's `at`, which writes in place")


def _converted_for(recorder: TapeKeeper, target: Any, values: Any) -> Any:
    """A list of values goes straight to its target's dtype, with none of its own in between."""
    if type(values) not in _SEQUENCES:
        return values
    return subscripts.from_sequence(recorder, values, getattr(target, "dtype", None))
