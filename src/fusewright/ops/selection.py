"""Ops that choose between values."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.ir.types import DType
from fusewright.kernel.builder import select
from fusewright.ops.complex_numbers import from_parts, parts_of
from fusewright.ops.composite import composite_definition
from fusewright.ops.elementwise import Elementwise
from fusewright.ops.registry import OPS, Definition
from fusewright.ops.tensor import WEAK_TYPES, Tensor, as_dtype, as_tensor, promotion_class


def _common_dtype(*classes: Any) -> DType:
    return np.result_type(*(each() if isinstance(each, type) else each for each in classes))


def _where_types(classes: tuple[Any, ...]) -> tuple[DType, ...]:
    chosen = _common_dtype(*classes[1:])
    return np.dtype(bool), chosen, chosen, chosen


WHERE = Elementwise("where", np.where, _where_types, select, reads_half_bits=True)


def _where(condition: Any, *choices: Any) -> Tensor:
    zero = np.zeros((), _common_dtype(*map(promotion_class, choices)))
    # `where` converts a literal by a rule of its own, which differs between versions of NumPy.
    typed = (np.where(True, choice, zero) if type(choice) in WEAK_TYPES else choice for choice in choices)
    condition = as_dtype(condition, np.dtype(bool)) if isinstance(condition, Tensor) else condition
    if zero.dtype.kind == "c":
        first, second = (parts_of(as_dtype(choice, zero.dtype)) for choice in typed)
        return from_parts(*(WHERE.build(condition, a, b) for a, b in zip(first, second, strict=True)))
    return WHERE.build(condition, *typed)


_SCALAR_BOUNDS_LOSE_TIES = np.signbit(np.clip(-np.zeros(2), 0.0, 1.0)[0])  # it decides the sign of a zero


def _clip_between(x: Any, low: Any, high: Any) -> Any:
    if low.ndim == high.ndim == 0 and _SCALAR_BOUNDS_LOSE_TIES:
        return np.minimum(high, np.maximum(low, x))
    return np.minimum(np.maximum(x, low), high)


_CLIP_BETWEEN = composite_definition("clip", _clip_between, np.clip)


def _clip(x: Any, low: Any = None, high: Any = None) -> Any:
    x = as_tensor(x)
    if x.dtype.kind in "iu":
        low = None if type(low) is int and low <= np.iinfo(x.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(x.dtype).max else high
    if low is None:
        return np.positive(x) if high is None else np.minimum(x, high)
    if high is None:
        return np.maximum(x, low)
    dtype = _common_dtype(*map(promotion_class, (x, low, high)))
    return _CLIP_BETWEEN.build(*(as_dtype(operand, dtype) for operand in (x, low, high)))


OPS.define(Definition("where", _where, 3, np.where))
OPS.define(Definition("clip", _clip, 3, np.clip))
