"""Ops that work along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.algebra import dims
from fusewright.algebra.dims import Shape
from fusewright.ir.node import Node
from fusewright.onnx import facts
from fusewright.onnx.facts import NotKnown
from fusewright.onnx.operands import axis_in, has_nan
from fusewright.onnx.operator import Operator, defines
from fusewright.onnx.staging import Staging
from fusewright.ops.joining import concatenate
from fusewright.ops.tensor import as_tensor
from fusewright.ops.views import coordinate


def total(x: Any, axes: tuple[int, ...]) -> Any:
    return x.sum(axes, keepdims=True)


def mean(x: Any, axes: tuple[int, ...]) -> Any:
    count = as_tensor(dims.product(x.shape[axis] for axis in axes))
    return total(x, axes) / count.astype(x.dtype if x.dtype.kind == "f" else float)


def norm(x: Any, axes: tuple[int, ...], power: int) -> Any:
    if power < 1:
        raise ValueError("p must be positive")
    if power == 2:
        return np.sqrt(total(x * x, axes))
    return total(abs(x), axes) if power == 1 else total(abs(x) ** power, axes) ** (1 / power)


def _log_sum_exp(x: Any, axes: tuple[int, ...]) -> Any:
    largest = x.max(axes, keepdims=True)
    shift = np.where(np.isfinite(largest), largest, 0)
    return np.log(total(np.exp(x - shift), axes)) + shift


_REDUCTIONS: dict[str, Callable[[Any, tuple[int, ...]], Any]] = {
    "ReduceL1": lambda x, axes: total(abs(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(total(x * x, axes)),
    "ReduceLogSum": lambda x, axes: np.log(total(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: x.max(axes, keepdims=True),
    "ReduceMean": mean,
    "ReduceMin": lambda x, axes: x.min(axes, keepdims=True),
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True),
    "ReduceSum": total,
    "ReduceSumSquare": lambda x, axes: total(x * x, axes),
}


@defines("""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare""")
class Reduction(Operator):
    is_quick = True
    settings_at = (1,)

    @property
    def takes_axes_as_input(self) -> bool:
        return self.opset >= (13 if self.op_type == "ReduceSum" else 18)

    def axes(self, *inputs: Any) -> list[int]:
        rank, axes = len(inputs[0].shape), self.setting("axes", inputs, 1)
        return sorted({axis_in(axis, rank) for axis in axes or range(0 if self["noop_with_empty_axes"] else rank)})

    def shape(self, *inputs: Node) -> Shape:
        axes = self.axes(*inputs)
        return tuple(1 if n in axes else x for n, x in enumerate(inputs[0].shape) if self["keepdims"] or n not in axes)

    def contents(self, *inputs: Node) -> Any:
        if self.op_type not in ("ReduceProd", "ReduceSum") or len(self.axes(*inputs)) != len(inputs[0].shape):
            raise NotKnown
        return (dims.product if self.op_type == "ReduceProd" else sum)(facts.sizes_in(inputs[0]))

    def evaluate(self, *arrays: Any) -> Any:
        x = arrays[0]
        wide = x.astype(float) if x.dtype in facts.FLOATS else x  # a long sum in float32 drifts
        return np.asarray(super().evaluate(wide, *arrays[1:])).astype(x.dtype)

    def is_settled(self, operands: Sequence[Any], results: Sequence[Any]) -> bool:
        x = operands[0]
        if x.size == 0:
            return self.op_type != "ReduceMean"
        if x.dtype.kind in "iu" and self.op_type not in ("ReduceMax", "ReduceMin"):  # some wrap, and some saturate
            return bool((abs(super().evaluate(x.astype(float), *operands[1:]) - results[0]) < 1).all())
        return not has_nan(x, *results)

    def lower(self, s: Staging, *inputs: Any) -> Any:
        x, axes = inputs[0], tuple(self.axes(*inputs))
        kept = _REDUCTIONS[self.op_type](x, axes).astype(x.dtype)
        return s.reshape(kept, self.shape(*inputs))


@defines("Softmax LogSoftmax Hardmax")
class Softmax(Operator):
    is_quick = True

    def shape(self, *inputs: Node) -> Shape:
        return inputs[0].shape

    def evaluate(self, *arrays: Any) -> Any:
        (x,), axis = arrays, self["axis"]
        rows = x.astype(float)
        if self.opset < 13:  # all the axes from this one on count as one
            rows, axis = rows.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), 1
        shifted = rows - rows.max(axis, keepdims=True, initial=-np.inf)
        result = np.zeros_like(rows)
        np.put_along_axis(result, rows.argmax(axis, keepdims=True), 1, axis)
        if self.op_type != "Hardmax":  # the largest term is 1, which would swallow the small ones
            result = shifted - np.log1p((np.exp(shifted) - result).sum(axis, keepdims=True))
        return (np.exp(result) if self.op_type == "Softmax" else result).reshape(x.shape).astype(x.dtype)

    def is_settled(self, operands: Sequence[Any], results: Sequence[Any]) -> bool:
        return not has_nan(*operands, *results)  # a mask of minus infinity is fine

    def lower(self, s: Staging, x: Any) -> Any:
        axis = axis_in(self["axis"], x.ndim)
        axes = tuple(range(axis, x.ndim)) if self.opset < 13 else (axis,)
        if self.op_type == "Hardmax":
            strides = [dims.product(x.shape[n + 1 : axes[-1] + 1]) * (n in axes) for n in range(x.ndim)]
            place = coordinate(x.shape, lambda *at: dims.dot(at, strides))
            return (place == x.argmax(axes, keepdims=True)).astype(x.dtype)
        shifted = x - x.max(axes, keepdims=True)
        powers = np.exp(shifted)
        if self.op_type == "Softmax":
            return powers * (1 / total(powers, axes))
        is_largest = shifted == 0  # its term is 1, which would swallow the small ones
        others = total(np.where(is_largest, 0, powers), axes) + (total(is_largest.astype(x.dtype), axes) - 1)
        return shifted - np.log1p(others)


@defines("ArgMax ArgMin")
class BestPosition(Operator):
    is_quick = True

    def lower(self, s: Staging, x: Any) -> Any:
        axis, find = axis_in(self["axis"], x.ndim), np.argmax if self.op_type == "ArgMax" else np.argmin
        if not self["select_last_index"]:
            return find(x, axis, keepdims=bool(self["keepdims"]))
        return as_tensor(x.shape[axis] - 1) - find(_flipped(s, x, axis), axis, keepdims=bool(self["keepdims"]))


@defines("GlobalAveragePool GlobalLpPool GlobalMaxPool")
class GlobalPool(Operator):
    is_quick = True

    def lower(self, s: Staging, x: Any) -> Any:
        axes = tuple(range(2, x.ndim))
        if self.op_type == "GlobalLpPool":
            return norm(x, axes, self["p"])
        return _REDUCTIONS["ReduceMax" if self.op_type == "GlobalMaxPool" else "ReduceMean"](x, axes)


class SameShape(Operator):
    is_quick = True

    def shape(self, *inputs: Node) -> Shape:
        return inputs[0].shape


@defines("CumProd CumSum")
class Cumulative(SameShape):
    settings_at = (1,)

    def lower(self, s: Staging, x: Any, given: Any) -> Any:
        axis, is_sum = axis_in(given.item(), x.ndim), self.op_type == "CumSum"
        x = _flipped(s, x, axis) if self["reverse"] else x
        if self["exclusive"]:
            start = s.expand(as_tensor(x.dtype.type(not is_sum)), (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
            x = s.slice(concatenate(start, x, axis=axis), axis, 0, x.shape[axis])
        result = (np.cumsum if is_sum else np.cumprod)(x, axis, x.dtype)
        return _flipped(s, result, axis) if self["reverse"] else result


def _flipped(s: Staging, x: Any, axis: int) -> Any:
    return s.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
