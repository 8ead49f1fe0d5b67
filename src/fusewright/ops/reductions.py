"""Reductions along axes, and the means and spreads that are made of them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fusewright.ir.node import Node, Op
from fusewright.ir.types import Array, DType, TensorType
from fusewright.kernel.builder import State, Value, is_nan, select_each
from fusewright.kernel.expr import Reducer, lift
from fusewright.ops import arithmetic, comparison
from fusewright.ops.complex_numbers import by_parts
from fusewright.ops.composite import composite_definition
from fusewright.ops.registry import OPS, Definition
from fusewright.ops.tensor import Extent, Tensor, as_tensor
from fusewright.ops.views import broadcast_to, view
from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.index_map import IndexMap


@immutable(eq=False)
class Reduction:
    """A kind of reduction: NumPy's function, and the reducer for each dtype."""

    function: Callable[..., Any]
    reducer: Callable[[DType], Reducer]
    takes_dtype: bool = False
    finds_position: bool = False
    """The reducer's state is then a value and its position, and the result is the position."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _kind_of, (self.function,)


_KINDS: dict[Callable[..., Any], Reduction] = {}


def _kind_of(function: Callable[..., Any]) -> Reduction:
    return _KINDS[function]


@immutable
class Reduce(Op):
    """Reduces its input along some axes. The input already has the dtype that is accumulated."""

    kind: Reduction = field(repr=False)
    axis: tuple[int, ...]
    keepdims: bool

    @property
    def name(self) -> str:
        return self.kind.function.__name__

    def infer(self, *inputs: Node) -> TensorType:
        (x,) = inputs
        kept = [1 if axis in self.axis else extent for axis, extent in enumerate(x.shape)]
        shape = tuple(extent for axis, extent in enumerate(kept) if self.keepdims or axis not in self.axis)
        if any(x.shape[axis] == 0 for axis in self.axis):
            self.kind.function(np.empty(0, x.dtype))  # raises if there is no identity
        return TensorType(np.dtype(np.intp) if self.kind.finds_position else x.dtype, shape)

    def evaluate(self, x: Array) -> Any:
        axis = self.axis if not self.kind.finds_position else self.axis[0] if len(self.axis) == 1 else None
        keywords = {"dtype": x.dtype} if self.kind.takes_dtype else {}
        return self.kind.function(x, axis=axis, keepdims=self.keepdims, **keywords)

    def expand(self, *inputs: Node) -> Node | None:
        """Kernels take a reduction that keeps its axes, has elements, and is not in float16."""
        x, result = Tensor(inputs[0]), self.infer(*inputs)
        if any(x.shape[axis] == 0 for axis in self.axis):
            expanded = broadcast_to(as_tensor(np.array(self.kind.reducer(x.dtype).identity[0], x.dtype)), result.shape)
        elif not self.keepdims:
            kept = Tensor.of(replace(self, keepdims=True), x)
            expanded = view(kept, IndexMap.rearrange(kept.shape, [a for a in range(x.ndim) if a not in self.axis]))
        elif x.dtype == np.float16:
            expanded = Tensor.of(self, x.astype(np.float32)).astype(result.dtype)
        elif self.kind.finds_position and x.dtype.kind in "iu" and x.dtype.itemsize <= 2:
            # Two passes are quicker than one that carries a position, of eight bytes, beside each narrow number.
            best = (x.max if self.kind.function is np.argmax else x.min)(self.axis, keepdims=True)
            expanded = Tensor.of(replace(self, kind=_KINDS[np.argmax]), x == best)
        else:
            return None
        return as_tensor(expanded).node


def reduced_axes(axis: Any, rank: int) -> tuple[int, ...]:
    return tuple(range(rank)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, rank)))


def _declare(kind: Reduction) -> None:
    def build(x: Tensor, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
        if not kind.finds_position:
            keywords = {"dtype": dtype} if kind.takes_dtype else {}
            x = x.astype(kind.function(np.zeros(1, x.dtype), **keywords).dtype)
        if x.dtype.kind == "c":
            return by_parts(lambda part: build(part, axis, None, keepdims), x, only_if=kind.function is np.sum)
        return Tensor.of(Reduce(kind, reduced_axes(axis, x.ndim), bool(keepdims)), x)

    _KINDS[kind.function] = kind
    OPS.define(Definition(kind.function.__name__, build, 1, kind.function))


def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest value."""
    if dtype.kind == "f":
        return -np.inf, np.inf
    return (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _sum(dtype: DType) -> Reducer:
    return Reducer("sum", (0,), lift(arithmetic.add), is_float_sum=dtype.kind == "f", stops_early=dtype.kind == "b")


def _prod(dtype: DType) -> Reducer:
    # In another order, 2 * 0.5 * 2 * 0.5 ... becomes infinity times zero.
    return Reducer("prod", (1,), lift(arithmetic.multiply), may_reorder=dtype.kind != "f")


def _extreme(name: str, worst: int, better: Callable[[Value, Value], Value], dtype: DType) -> Reducer:
    """`worst` is a place among the dtype's `limits`."""
    return Reducer(name, (limits(dtype)[worst],), lift(better), stops_early=dtype.kind == "b")


def _position_of(name: str, worst: int, no_better: Callable[[Any, Any], Any], dtype: DType) -> Reducer:
    """Finds the first best value, where NaN is best of all."""

    def append(state: State, item: State) -> State:
        return select_each(no_better(item[0], state[0]) | is_nan(state[0]), state, item)

    def merge(a: State, b: State) -> State:
        a_holds, b_holds = no_better(b[0], a[0]) | is_nan(a[0]), no_better(a[0], b[0]) | is_nan(b[0])
        return select_each(a_holds & (~b_holds | (a[1] < b[1])), a, b)

    return Reducer(name, (limits(dtype)[worst], 0), merge, append, stops_early=dtype.kind == "b")


_declare(Reduction(np.sum, _sum, takes_dtype=True))
_declare(Reduction(np.prod, _prod, takes_dtype=True))
_declare(Reduction(np.max, partial(_extreme, "max", 0, comparison.maximum)))
_declare(Reduction(np.min, partial(_extreme, "min", 1, comparison.minimum)))
_declare(Reduction(np.any, partial(_extreme, "any", 0, operator.or_)))
_declare(Reduction(np.all, partial(_extreme, "all", 1, operator.and_)))
_declare(Reduction(np.argmax, partial(_position_of, "argmax", 0, operator.le), finds_position=True))
_declare(Reduction(np.argmin, partial(_position_of, "argmin", 1, operator.ge), finds_position=True))
OPS.forward({"amax": "max", "amin": "min"})


def sum_in_order(x: Array, axis: tuple[int], dtype: Any = None, keepdims: bool = False) -> Any:
    """From the first term to the last, along one axis, for results that must have the very bits of a plain loop."""
    return np.take(np.cumsum(x, *axis, dtype), [-1] if keepdims else -1, *axis)


_IN_ORDER = _KINDS[sum_in_order] = Reduction(
    sum_in_order, lambda dtype: Reducer("sum_in_order", (0,), lift(arithmetic.add), may_reorder=False), takes_dtype=True
)


def ordered_sum(x: Tensor, axis: int) -> Tensor:
    return Tensor.of(Reduce(_IN_ORDER, reduced_axes(axis, x.ndim), False), x)


def is_in_order(node: Node) -> bool:
    return isinstance(node.op, Reduce) and node.op.kind is _IN_ORDER


# Means and spreads take the steps that NumPy takes, in the same dtypes.


def mean(x: Tensor, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    if dtype is None and x.dtype == np.float16:
        return mean(x, axis, np.float32, keepdims).astype(np.float16)
    return _average(x, axis, dtype, keepdims, _count(x, axis))


def var(x: Tensor, axis: Any = None, dtype: Any = None, ddof: float = 0, keepdims: bool = False) -> Any:
    """Two passes: the mean of squares less the squared mean loses its digits when the data has an offset."""
    count = _count(x, axis)
    deviation = x - _average(x, axis, dtype, True, count)
    squares = np.square(deviation.real) + np.square(deviation.imag) if x.dtype.kind == "c" else np.square(deviation)
    return _average(squares, axis, dtype, keepdims, np.maximum(count - ddof, 0) if ddof else count)


def std(x: Tensor, axis: Any = None, dtype: Any = None, ddof: float = 0, keepdims: bool = False) -> Any:
    variance = var(x, axis, dtype, ddof, keepdims)
    return np.sqrt(variance).astype(variance.dtype)


def _count(x: Tensor, axis: Any) -> Tensor:
    return Tensor.of(Extent(dims.product(x.shape[each] for each in reduced_axes(axis, x.ndim))))


def _average(x: Any, axis: Any, dtype: Any, keepdims: bool, count: Any) -> Any:
    total = x.sum(axis, dtype=np.float64 if dtype is None and x.dtype.kind not in "fc" else dtype, keepdims=keepdims)
    return (total / count).astype(total.dtype)


for _expression in (mean, var, std):
    OPS.define(composite_definition(_expression.__name__, _expression, getattr(np, _expression.__name__)))
