"""Casts, copies and conversions to an array, and the checks on a scalar that is stored in one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from fusewright.frontends.numpy.array import Symbolic, compiled_dtype, new_array
from fusewright.frontends.numpy.context import Context
from fusewright.frontends.numpy.handlers import (
    Casting,
    DTypeArg,
    MemoryOrder,
    Method,
    NeedsValues,
    translates,
    unsupported,
)
from fusewright.frontends.numpy.memory_order import contiguity
from fusewright.frontends.numpy.operands import (
    RuntimeNumber,
    as_array,
    flat_sample,
    operand,
    sample,
    shape_text,
    stretched_to,
)
from fusewright.ir.types import Array, DType
from fusewright.ops.calls import LibraryCall
from fusewright.ops.tensor import as_tensor
from fusewright.support.records import immutable
from fusewright.support.tree import leaves_of


def like(array: Symbolic, contents: Any, order: Any, as_scalar: bool = False) -> Symbolic:
    """A new array with these contents, laid out as by `np.empty_like(array, order=order)`."""
    np.empty_like(sample(array), order=order)
    rule: Any = (order or "K").upper()
    return new_array(array.context, contents, array.placement_like(rule), as_scalar=as_scalar)


def _has_order(array: Symbolic, order: Any) -> bool:
    order = (order or "K").upper()
    return order == "K" or any(order in (each, "A") for each in array.context.ask(contiguity, array.placement))


@translates(Method("astype"))
def astype(
    array: Symbolic,
    dtype: DTypeArg,
    order: MemoryOrder = "K",
    casting: Casting = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Symbolic:
    dtype = compiled_dtype(sample(array).astype(dtype, casting=casting).dtype)
    if not copy and dtype == array.dtype and _has_order(array, order):
        return array
    return like(array, array.tensor.astype(dtype), order, array.is_scalar)


@translates(np.astype)
def astype_function(x: Symbolic, dtype: DTypeArg, /, *, copy: bool = True) -> Symbolic:
    return astype(x, dtype, copy=copy)


@translates(Method("copy"))
def copy_method(array: Symbolic, order: MemoryOrder = "C") -> Symbolic:
    return like(array, array.tensor, order, array.is_scalar)


@translates(np.copy)
def copy(a: Symbolic, order: MemoryOrder = "K", subok: bool = False) -> Symbolic:
    return like(a, a.tensor, order)


@translates(np.array, numbers="data", takes_context=True)
def array(
    context: Context, object: Any, dtype: DTypeArg = None, *, copy: bool | None = True, order: MemoryOrder = "K"
) -> Symbolic:
    if copy is False:
        raise unsupported("a conversion that may not copy")
    if dtype is not None:
        for leaf in leaves_of(object):
            _check_element(context, leaf, np.dtype(dtype), np.array if leaf is object else _from_a_list)
    source = as_array(context, object)
    wanted = compiled_dtype(source.dtype if dtype is None else dtype)
    may_be_itself = wanted == source.dtype and not (copy or source.is_scalar)
    if may_be_itself and ((order or "K") in "KA" or _has_order(source, order)):
        return source
    return like(source, source.tensor.astype(wanted), order)


def _check_element(context: Context, element: Any, dtype: Any, store: ScalarStore) -> None:
    if not isinstance(element, Symbolic):
        store(type(element.example)(1) if _is_unchecked_number(element) else sample(element), dtype)
    check_fit(context, element, dtype, store)


@translates(np.asarray, np.asanyarray, numbers="data", takes_context=True)
def asarray(
    context: Context, a: Any, dtype: DTypeArg = None, order: MemoryOrder = None, *, copy: bool | None = None
) -> Symbolic:
    return array(context, a, dtype, copy=copy, order=order)


@translates(np.ascontiguousarray, numbers="data", takes_context=True)
def ascontiguousarray(context: Context, a: Any, dtype: DTypeArg = None) -> Symbolic:
    result = asarray(context, a, dtype, "C")
    return result if result.ndim else result[None]


@translates(np.asfortranarray, numbers="data", takes_context=True)
def asfortranarray(context: Context, a: Any, dtype: DTypeArg = None) -> Symbolic:
    result = asarray(context, a, dtype, "F")
    return result if result.ndim else result[None]


def _declare_cast(kind: type[np.generic]) -> None:
    @translates(kind, takes_context=True)
    def cast(context: Context, x: Any, /) -> Symbolic:
        """Some types ask Python to convert it first, which in some versions of NumPy takes any single element."""
        source = as_array(context, x)
        may_be_a_number = issubclass(kind, float | complex) and source.ndim and context.sizes.is_one(source.size)
        if context.on_gpu or may_be_a_number or (source.dtype.kind == "c" and np.dtype(kind).kind in "iuf"):
            raise NeedsValues
        result = asarray(context, x, kind)
        return result if result.ndim else result[()]


SCALAR_TYPES = tuple({np.dtype(code).type for code in "?bBhHiIlLqQefdFD"})
for _kind in SCALAR_TYPES:
    _declare_cast(_kind)


@translates(np.copyto, numbers="data")
def copyto(dst: Symbolic, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if not getattr(dst, "is_writeable", True):
        raise NeedsValues  # NumPy raises, unless the source is that very view
    np.copyto(flat_sample(dst), flat_sample(src), casting=casting, where=flat_sample(where))
    value = fitted(dst, src, dst.shape)
    dst.write(value if where is True else np.where(fitted(dst, where, dst.shape, bool), value, dst.tensor))


def fitted(target: Symbolic, value: Any, shape: Any, dtype: DTypeArg = None) -> Any:
    """A value as an assignment takes it: cast, and with extents that are 1 or those of `shape`."""
    dtype, given = np.dtype(dtype or target.dtype), operand(value).value
    tensor = as_tensor(given if hasattr(given, "node") else np.array(given).astype(dtype)).astype(dtype)
    if (stretched := stretched_to(target.context, tensor, shape)) is None:
        own, wanted = shape_text(target.context, tensor.shape), shape_text(target.context, shape)
        raise ValueError(f"could not broadcast input array from shape {own} into shape {wanted}")
    return stretched


# NumPy refuses some scalars that do not fit an integer array, where it would wrap the elements of an array.


ScalarStore: TypeAlias = Callable[[Any, DType], object]
"""Has NumPy take a scalar into a scratch array of that dtype. Each way of doing so has rules of its own."""


def by_position(scalar: Any, dtype: DType) -> None:
    np.empty(1, dtype)[0] = scalar


def by_array_of_positions(scalar: Any, dtype: DType) -> None:
    np.empty(1, dtype)[[0]] = scalar


def _from_a_list(scalar: Any, dtype: DType) -> None:
    np.array([scalar], dtype)


def check_fit(context: Context, value: Any, dtype: DType, store: ScalarStore) -> None:
    """If the value is a scalar that NumPy might refuse, have the plan try the store first, to get NumPy's error."""
    is_scalar = _is_unchecked_number(value) or (isinstance(value, Symbolic) and value.is_scalar)
    if not is_scalar or context.on_gpu or dtype.kind not in "iu" or value.tensor.dtype.kind not in "iuf":
        return
    trial = _TrialStore(store, dtype, value.tensor.weak)
    if _may_refuse(trial, value.tensor.dtype):
        context.attempt(LibraryCall(f"check for {dtype}", trial, ()), value.tensor.node)


def _is_unchecked_number(value: Any) -> bool:
    """A Python int's example tells which dtypes hold it. That of any other number tells only its type."""
    return isinstance(value, RuntimeNumber) and type(value.example) is not int


@immutable
class _TrialStore:
    store: ScalarStore
    dtype: DType
    is_python_number: bool

    def __call__(self, value: Array) -> tuple[()]:
        self.store(value.item() if self.is_python_number else value[()], self.dtype)
        return ()


@functools.cache
def _may_refuse(trial: _TrialStore, source: DType) -> bool:
    extremes = (np.inf, np.nan) if source.kind == "f" else (np.iinfo(source).min, np.iinfo(source).max)
    try:
        with np.errstate(all="ignore"):
            for each in extremes:
                trial(np.array(each, source))
    except (OverflowError, ValueError):
        return True
    return False
