"""Tracing of casts, copies, arrays shaped like another, and questions about an array's type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import broadcast_to
from fusewright.trace.memory_order import Placement
from fusewright.trace.operands import compiled_dtype, operand, sample
from fusewright.trace.proxy import Traced, handles, is_traced, new_array, window_of
from fusewright.trace.scalars import pin_all
from fusewright.trace.tape import operation, unsupported
from fusewright.trace.tree import map_leaves


def _like(array: Traced, contents: Tensor, order: Any, as_scalar: bool = False) -> Traced:
    window = window_of(array)
    np.empty_like(sample(array), order=order)
    order = (order or "K").upper()
    placement = Placement(window.shape, order, (window.placement,))
    return new_array(window.tape, contents, placement, as_scalar=as_scalar)


@handles("astype")
def astype(
    array: Traced, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
) -> Traced:
    dtype = compiled_dtype(sample(array).astype(dtype, casting=casting).dtype)
    if not copy and dtype == array.dtype:
        if order != "K":
            raise unsupported("a conversion that copies only if the memory order differs")
        return array
    return _like(array, window_of(array).tensor.astype(dtype), order, array._is_scalar)


@handles(np.astype)
def astype_function(x: Traced, dtype: Any, /, *, copy: bool = True) -> Traced:
    return astype(x, dtype, copy=copy)


@handles("copy")
def copy_method(array: Traced, order: Any = "C") -> Traced:
    return _like(array, window_of(array).tensor, order, array._is_scalar)


@handles(np.copy)
def copy(a: Traced, order: Any = "K") -> Traced:
    return _like(a, window_of(a).tensor, order)


@handles(np.full_like)
def full_like(a: Traced, fill_value: Any, dtype: Any = None, order: Any = "K") -> Traced:
    dtype, value = compiled_dtype(a.dtype if dtype is None else dtype), operand(fill_value)
    if value.shape:
        raise unsupported("np.full_like with an array as its value")
    filling = value.value if isinstance(value.value, Tensor) else np.full_like(np.empty((), dtype), value.value)
    return _like(a, broadcast_to(as_tensor(filling).astype(dtype), window_of(a).shape), order)


@handles(np.zeros_like)
def zeros_like(a: Traced, dtype: Any = None, order: Any = "K") -> Traced:
    return full_like(a, 0, dtype, order)


@handles(np.ones_like)
def ones_like(a: Traced, dtype: Any = None, order: Any = "K") -> Traced:
    return full_like(a, 1, dtype, order)


@handles(np.real)
def real(val: Traced) -> Traced:
    return val


@handles(np.shape)
def shape(a: Traced) -> tuple[int, ...]:
    return a.shape


@handles(np.size)
def size(a: Traced, axis: Any = None) -> int:
    return np.size(np.broadcast_to(0, a.shape), pin_all(axis))


def _about_types(function: Callable[..., Any]) -> None:
    handles(function)(lambda *arguments, **keywords: function(*map_leaves(sample, arguments), **keywords))


for _function in (np.ndim, np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj):
    _about_types(_function)


def _conversion(original: Callable[..., Any], copies: bool) -> Callable[..., Any]:
    @operation
    def convert(value: Any, dtype: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if not is_traced(value):
            return original(value, dtype, *arguments, **keywords)
        if arguments or keywords.keys() - {"copy"} or keywords.get("copy") is False:
            raise unsupported(f"np.{original.__name__} with arguments other than the dtype")
        wanted = compiled_dtype(value.dtype if dtype is None else dtype)
        if wanted == value.dtype and not keywords.get("copy", copies) and not value._is_scalar:
            return value
        return _like(value, window_of(value).tensor.astype(wanted), "K")

    return convert


CONVERSIONS: dict[Any, Callable[..., Any]] = {
    function: _conversion(function, copies=function is np.array) for function in (np.array, np.asarray, np.asanyarray)
}
"""NumPy never hands these to a stand-in, so the traced function is given our own."""
