"""Comparisons, and the larger or smaller of two."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.kernel.builder import Value, greater, is_nan, lesser, select
from fusewright.ops.elementwise import Elementwise, elementwise, ufunc_type_rule
from fusewright.ops.registry import OPS, Definition
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import broadcast_to


def _comparison(ufunc: np.ufunc, compare: Callable[[Any, Any], Any], *, commutative: bool = False) -> None:
    def body(a: Value, b: Value) -> Value:
        if a.dtype == b.dtype:
            return compare(a, b)  # type: ignore[no-any-return]
        # int64 against uint64, which no third dtype can hold both of
        by_bits = compare(a.as_unsigned(), b.as_unsigned())
        return select(a < 0, compare(-1, 0), by_bits) if a.is_signed else select(b < 0, compare(0, -1), by_bits)

    op = Elementwise(ufunc.__name__, ufunc, ufunc_type_rule(ufunc), body)

    def build(a: Any, b: Any) -> Any:
        if _is_beyond(b, a):
            return broadcast_to(as_tensor(compare(0, b)), a.shape)
        if _is_beyond(a, b):
            return broadcast_to(as_tensor(compare(a, 0)), b.shape)
        return op.build(a, b)

    OPS.define(Definition(op.name, build, 2, ufunc, commutative))


def _is_beyond(number: Any, array: Any) -> bool:
    """Comparisons alone accept a Python int that the array's dtype cannot hold."""
    if type(number) is not int or not isinstance(array, Tensor) or array.dtype.kind not in "iu":
        return False
    return not np.iinfo(array.dtype).min <= number <= np.iinfo(array.dtype).max


_comparison(np.equal, operator.eq, commutative=True)
_comparison(np.not_equal, operator.ne, commutative=True)
_comparison(np.less, operator.lt)
_comparison(np.less_equal, operator.le)
_comparison(np.greater, operator.gt)
_comparison(np.greater_equal, operator.ge)


@elementwise(np.maximum, cost=2, commutative=True)
def maximum(a: Value, b: Value) -> Value:
    return select(is_nan(a), a, greater(a, b)) if a.is_float else greater(a, b)


@elementwise(np.minimum, cost=2, commutative=True)
def minimum(a: Value, b: Value) -> Value:
    return select(is_nan(a), a, lesser(a, b)) if a.is_float else lesser(a, b)


@elementwise(np.fmax, cost=2, commutative=True)
def fmax(a: Value, b: Value) -> Value:
    return select(is_nan(b), a, greater(a, b)) if a.is_float else greater(a, b)


@elementwise(np.fmin, cost=2, commutative=True)
def fmin(a: Value, b: Value) -> Value:
    return select(is_nan(b), a, lesser(a, b)) if a.is_float else lesser(a, b)
