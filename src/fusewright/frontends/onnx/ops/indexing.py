"""Ops that read or write elements by their indices, and those that pick them by their values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.facts import INT64, NotKnown
from fusewright.frontends.onnx.nodes import axis_in, has_nan
from fusewright.frontends.onnx.operator import Operator, defines
from fusewright.frontends.onnx.ops.common import SameShape, extents_in
from fusewright.frontends.onnx.ops.views import Movement
from fusewright.ir.node import Node
from fusewright.ir.types import Array, DType, TensorType
from fusewright.ops.comparison import where
from fusewright.ops.dense_calls import call_dense
from fusewright.ops.joining import take
from fusewright.ops.lowering import LoweringContext, NotLowered, empty
from fusewright.ops.memory import gather, update
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import compose_view, coordinate, move_axis
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap, positions
from fusewright.targets.cpu.routines.scattering import scatter_rows
from fusewright.targets.cpu.routines.selection import top_k

_COMBINING: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@defines("Gather")
class OnnxGather(Movement):
    def shape(self, *inputs: Node) -> Shape:
        own = inputs[0].shape
        axis = axis_in(self["axis"], len(own))
        return *own[:axis], *inputs[1].shape, *own[axis + 1 :]

    def evaluate(self, x: Array, indices: Array) -> Any:
        return np.asarray(np.take(x, indices, self["axis"]), x.dtype)

    def lower(self, s: LoweringContext, x: Tensor, indices: Tensor) -> Tensor:
        axis, known = axis_in(self["axis"], x.ndim), indices.constant
        if known is not None and not known.ndim:
            key = (*[slice(None)] * axis, known.item())
            return compose_view(x, IndexMap.subscript(x.shape, key, s.sizes.is_nonnegative))
        s.check_indices(indices, x.shape[axis])
        return take(x, indices, axis=axis)


@defines("GatherElements")
class GatherElements(Movement):
    def shape(self, *inputs: Node) -> Shape:
        return inputs[1].shape

    def evaluate(self, x: Array, indices: Array) -> Any:
        return x[_key_of_elements(indices, self["axis"])]

    def lower(self, s: LoweringContext, x: Tensor, indices: Tensor) -> Tensor:
        return gather(x, *_elements(s, x, indices, self["axis"]))


@defines("GatherND")
class GatherND(Operator):
    is_quick = only_moves = takes_empty = True

    def shape(self, *inputs: Node) -> Shape:
        *outer, depth = inputs[1].shape
        if not isinstance(depth, int):
            raise NotKnown
        return *outer, *inputs[0].shape[(self["batch_dims"] or 0) + depth :]

    def evaluate(self, *arrays: Any) -> Any:
        (x, indices), batch = arrays, self["batch_dims"] or 0
        if x.shape[:batch] != indices.shape[:batch] or not indices.shape[-1]:
            return super().evaluate(*arrays)
        return x[(*np.indices(indices.shape[:-1], sparse=True)[:batch], *np.moveaxis(indices, -1, 0))]

    def lower(self, s: LoweringContext, x: Tensor, indices: Tensor) -> Tensor:
        if 0 in indices.shape[:-1]:
            return empty(x.dtype, self.shape(x.node, indices.node))
        if 0 in (*x.shape, *indices.shape):
            raise NotLowered
        return gather(x, *_slices(s, x, indices, self["batch_dims"] or 0))


def _key_of_elements(indices: Array, axis: int) -> tuple[Array, ...]:
    key: list[Array] = list(np.indices(indices.shape, sparse=True))
    key[axis] = indices
    return tuple(key)


def _elements(s: LoweringContext, x: Tensor, indices: Tensor, axis: int) -> tuple[IndexMap, dict[int, Tensor]]:
    """The map and the positions that `gather` and `update` take, for indices that each pick one element."""
    axis, pairs = axis_in(axis, x.ndim), enumerate(zip(x.shape, indices.shape, strict=False))
    if x.ndim != indices.ndim or not all(n == axis or s.is_at_least(*pair) for n, pair in pairs):
        raise ValueError(f"indices of the shape {s.shown(indices.shape)} do not fit the shape {s.shown(x.shape)}")
    s.check_indices(indices, x.shape[axis])
    others = tuple(0 if n == axis else at for n, at in enumerate(positions(indices.shape)))
    return IndexMap(indices.shape, others), {axis: indices}


def _slices(s: LoweringContext, x: Tensor, indices: Tensor, batch: int) -> tuple[IndexMap, dict[int, Tensor]]:
    """As `_elements`, for rows of indices that each pick a slice."""
    outer, depth = indices.shape[:-1], s.sizes.pin(indices.shape[-1])
    is_batched = 0 <= batch <= len(outer) and all(map(s.is_equal, x.shape[:batch], outer))
    if not is_batched or batch + depth > x.ndim:
        raise ValueError(f"indices of the shape {s.shown(indices.shape)} do not fit the shape {s.shown(x.shape)}")
    inner = x.shape[batch + depth :]
    columns = {batch + n: indices[(..., n, *[None] * len(inner))] for n in range(depth)}
    for axis, column in columns.items():
        s.check_indices(column, x.shape[axis])
    shape = (*outer, *inner)
    at = positions(shape)
    return IndexMap(shape, (*at[:batch], *[0] * depth, *at[len(outer) :])), columns


@defines("Scatter ScatterElements ScatterND")
class Scatter(SameShape):
    takes_empty = True

    def equalities(self, *inputs: Node) -> list[tuple[Dim, Dim]]:
        x, indices, values = (each.shape for each in inputs)
        if self.op_type != "ScatterND":
            return list(zip(indices, values, strict=True))
        depth = indices[-1]
        if not isinstance(depth, int):
            raise NotKnown
        return list(zip((*indices[:-1], *x[depth:]), values, strict=True))

    def evaluate(self, x: Array, indices: Array, values: Array) -> Any:
        reduction, key, result = self._reduction(), self._numpy_key(x, indices, values), x[None].copy()
        if reduction == "none":
            result[key] = values
        elif reduction != "mean":
            _COMBINING[reduction].at(result, key, values)
        else:
            sums, counts = result.astype(float if facts.is_float(x.dtype) else object), np.ones(result.shape, int)
            np.add.at(sums, key, values.astype(sums.dtype))
            np.add.at(counts, key, 1)
            result = (sums / counts if facts.is_float(x.dtype) else sums // counts).astype(x.dtype)
        return result[0, ...]

    def _reduction(self) -> str:
        reduction: str = self["reduction"] or "none"
        if reduction not in ("none", "mean", *_COMBINING) or (reduction == "mean" and self.opset < 29):
            raise ValueError("this opset has no such reduction")
        return reduction

    def _numpy_key(self, x: Array, indices: Array, values: Array) -> tuple[Array, ...]:
        """Into `x[None]`, so that a row of no indices can stand for all of `x`."""
        if self.op_type == "ScatterND":
            if values.shape != (*indices.shape[:-1], *x.shape[indices.shape[-1] :]):
                raise ValueError("the updates do not fit the indices")
            return np.zeros(indices.shape[:-1], int), *np.moveaxis(indices, -1, 0)
        if values.shape != indices.shape or x.ndim != indices.ndim:
            raise ValueError("the updates do not fit the indices")
        return np.zeros((), int), *_key_of_elements(indices, self["axis"])

    def lower(self, s: LoweringContext, x: Tensor, indices: Tensor, values: Tensor) -> Tensor:
        if 0 in indices.shape and 0 in values.shape:
            return x
        reduction, is_sliced = self._reduction(), self.op_type == "ScatterND"
        if 0 in (*x.shape, *indices.shape, *values.shape) or (reduction == "mean" and x.dtype.kind != "f"):
            raise NotLowered
        target, places = _slices(s, x, indices, 0) if is_sliced else _elements(s, x, indices, self["axis"])
        values = s.conform(values, target.shape)
        if reduction == "none":
            return update(x, target, values, places)
        rows = _row_numbers(x.shape[: len(places)] if is_sliced else x.shape, target, places)
        if reduction != "mean":
            return _combined(s, x, rows, values, _COMBINING[reduction])
        ones = (s.expand(as_tensor(np.float64(1)), each.shape) for each in (x, values))
        sums = _combined(s, x.astype(float), rows, values.astype(float), np.add)
        return sums / _combined(s, next(ones), rows, next(ones), np.add)

    def is_settled(self, operands: Sequence[Any], results: Sequence[Any]) -> bool:
        return self["reduction"] in (None, "none") or super().is_settled(operands, results)


def _row_numbers(outer: Shape, target: IndexMap, places: Mapping[int, Tensor]) -> Tensor:
    """Where each update goes, counted in C order over the axes of its target that have the extents `outer`."""
    rows = as_tensor(np.int64(0))
    for axis, extent in enumerate(outer):
        if axis in places:
            at = places[axis].astype(INT64)
            at = where(at < 0, at + as_tensor(extent), at)
        else:
            at = coordinate((target.shape[axis], *[1] * (len(outer) - axis - 1)), lambda *at: at[0])
        rows = rows * as_tensor(extent) + at
    return rows


def _combined(s: LoweringContext, x: Tensor, rows: Tensor, values: Tensor, ufunc: np.ufunc) -> Tensor:
    if x.dtype == bool:
        ufunc = np.maximum if ufunc in (np.add, np.maximum) else np.minimum
        x, values = x.astype(np.uint8), values.astype(np.uint8)
    return call_dense(s, scatter_rows, [x, rows, values], [TensorType(x.dtype, x.shape)], ufunc.__name__)[0]


@defines("OneHot")
class OneHot(Operator):
    is_quick = True
    sizes_at = (1,)

    def dtype(self, *inputs: Node) -> DType:
        return inputs[2].dtype

    def shape(self, *inputs: Node) -> Shape:
        own, (depth,) = inputs[0].shape, extents_in(inputs[1])
        axis = axis_in(self["axis"], len(own) + 1)
        return *own[:axis], depth, *own[axis:]

    def evaluate(self, *arrays: Any) -> Any:
        """The library's reference forgets that floats are first cast to integers."""
        return super().evaluate(arrays[0].astype(INT64), arrays[1].astype(INT64).reshape(()), arrays[2])

    def is_settled(self, operands: Sequence[Any], results: Sequence[Any]) -> bool:
        """Runtimes count negative indices from the end even in the opsets that do not."""
        return (self.opset >= 11 or (operands[0] >= 0).all()) and super().is_settled(operands[:2], ())

    def lower(self, s: LoweringContext, indices: Tensor, depth: Array, values: Tensor) -> Tensor:
        count = int(depth.item()) if depth.dtype.kind == "f" else depth.item()
        axis = axis_in(self["axis"], indices.ndim + 1)
        if not s.is_at_least(count, 1):
            raise ValueError("its depth must be positive")
        chosen, values = np.expand_dims(indices.astype(INT64), axis), s.conform(values, (2,))
        place = coordinate((count, *[1] * (indices.ndim - axis)), lambda *at: at[0])
        return where((chosen == place) | (chosen == place - as_tensor(count)), values[1], values[0])


@defines("TopK")
class TopK(Operator):
    sizes_at = (1,)

    def types(self, *inputs: Node) -> list[TensorType]:
        shape = list(inputs[0].shape)
        (shape[self["axis"]],) = (self["k"],) if self.opset < 10 else extents_in(inputs[1])
        return [TensorType(dtype, tuple(shape)) for dtype in (inputs[0].dtype, INT64)]

    def may_fold(self, *inputs: Node) -> bool:
        return super().may_fold(*inputs) and self["sorted"] != 0  # the order is then up to each runtime

    def evaluate(self, *arrays: Any) -> Any:
        x, axis, count = arrays[0], self["axis"], self["k"] if self.opset < 10 else arrays[1].item()
        if not 0 <= count <= x.shape[axis]:
            raise ValueError(f"it cannot take {count} of {x.shape[axis]} elements")
        rows, wants_largest = np.moveaxis(x, axis, -1), self["largest"] != 0
        if rows.size and 0 < count < rows.shape[-1] and x.dtype.kind in "iuf" and not has_nan(x):
            best = _best_places(rows, count, wants_largest)
            order = np.take_along_axis(best, _ranking(np.take_along_axis(rows, best, -1), wants_largest), -1)
        else:
            order = _ranking(rows, wants_largest)[..., :count]
        chosen = np.moveaxis(order, -1, axis)
        return np.take_along_axis(x, chosen, axis), chosen

    def lower(self, s: LoweringContext, x: Tensor, given: Array | None = None) -> list[Tensor]:
        axis, count = axis_in(self["axis"], x.ndim), self["k"] if given is None else given.item()
        if not (s.is_at_least(count, 1) and s.is_at_least(x.shape[axis], count)) or x.dtype.kind not in "iuf":
            raise NotLowered
        rows = move_axis(x, axis, -1)
        types = [TensorType(dtype, (*rows.shape[:-1], count)) for dtype in (x.dtype, INT64)]
        return [move_axis(each, -1, axis) for each in call_dense(s, top_k, [rows], types, self["largest"] != 0)]


def _ranking(rows: Array, wants_largest: bool) -> Array:
    """Of equal elements, the first comes first."""
    if wants_largest:
        return np.asarray(rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], kind="stable")[..., ::-1])
    return np.argsort(rows, kind="stable")


def _best_places(rows: Array, count: int, wants_largest: bool) -> Array:
    """Of the best elements of each row, from left to right."""
    rank = -count if wants_largest else count - 1
    worst = np.partition(rows, rank)[..., rank, None]
    is_chosen = rows >= worst if wants_largest else rows <= worst
    if np.count_nonzero(is_chosen) > count * worst.size:  # of those that tie for the last place, the first ones stay
        is_tied = rows == worst
        is_chosen ^= is_tied
        is_chosen |= is_tied & (is_tied.cumsum(-1) <= count - is_chosen.sum(-1, keepdims=True))
    return np.asarray(np.flatnonzero(is_chosen).reshape(*rows.shape[:-1], count) % rows.shape[-1])


@defines("NonZero")
class NonZero(Operator):
    def evaluate(self, *arrays: Any) -> Any:
        return np.array(np.nonzero(arrays[0]), INT64) if arrays[0].ndim else super().evaluate(*arrays)


@defines("Compress")
class Compress(Operator):
    def evaluate(self, x: Array, condition: Array) -> Any:
        return np.compress(condition, x, self["axis"])
