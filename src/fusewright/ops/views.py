"""Views: every way of looking at the same elements differently is one op with an index map."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import as_strided

from fusewright.ir.node import Node, Op
from fusewright.ir.types import Array, DType, TensorType
from fusewright.ops.registry import define
from fusewright.ops.tensor import Tensor
from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap, broadcast_shapes, positions


@immutable
class Mapped(Op):
    """An op whose attribute is an index map."""

    index_map: IndexMap

    def sizes(self) -> Shape:
        return tuple(map(dims.symbol, self.index_map.symbols))

    def substitute(self, sizes: Mapping[str, Dim]) -> Mapped:
        return replace(self, index_map=self.index_map.substitute(sizes))


def coordinates(index_map: IndexMap) -> tuple[Array, ...]:
    """A map that has no symbols, as the arrays of NumPy's advanced indexing."""
    shape = dims.evaluate_all(index_map.shape, {})
    return tuple(np.broadcast_to(position, shape) for position in index_map.at(np.indices(shape, sparse=True), {}))


@immutable
class View(Mapped):
    def infer(self, *inputs: Node) -> TensorType:
        (source,) = inputs
        if len(self.index_map.source) != source.type.rank or self.index_map.leaves(source.shape):
            raise ValueError(f"the map {self.index_map} does not index a {source.type}")
        return TensorType(source.dtype, self.index_map.shape)

    def evaluate(self, source: Array) -> Array:
        shape = dims.evaluate_all(self.index_map.shape, {})
        if 0 in shape:
            return np.empty(shape, source.dtype)
        if self.index_map.leaves(source.shape):
            raise IndexError(f"the map {self.index_map} leaves an array of shape {source.shape}")
        strides = self.index_map.strides(source.strides)
        if strides is None or not self.index_map.is_affine:
            return source.reshape(shape) if self._reshapes(source) else source[coordinates(self.index_map)]
        from_first: Any = (*(slice(position, None) for position in self.index_map([0] * len(shape))), ...)
        return as_strided(source[from_first], shape, dims.evaluate_all(strides, {}), writeable=False)

    def _reshapes(self, source: Array) -> bool:
        """NumPy does that many times faster than it indexes, which counts when weights are unpacked."""
        shape = self.index_map.shape
        is_as_large = dims.product(shape) == source.size
        return is_as_large and self.index_map == IndexMap.reshape(source.shape, shape, operator.eq)


@immutable
class Coordinate(Mapped):
    """The map's one expression at each position: as an int64, or as a bool that says it is at least zero."""

    dtype: DType

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType(self.dtype, self.index_map.shape)

    def evaluate(self, *arrays: Array) -> Any:
        (values,) = coordinates(self.index_map)
        return values >= 0 if self.dtype.kind == "b" else values.astype(self.dtype)


def coordinate(shape: Shape, expression: Callable[..., Dim]) -> Tensor:
    """The value of an expression over the position, at each position of a shape."""
    return Tensor.of(Coordinate(IndexMap(shape, (expression(*positions(shape)),)), np.dtype(np.int64)))


def nonnegative_at(shape: Shape, margin: Dim) -> Tensor:
    """Whether an expression over the shape's `positions` is at least zero. Loops are split where that changes."""
    return Tensor.of(Coordinate(IndexMap(shape, (margin,)), np.dtype(bool)))


@define("view")
def view(x: Tensor, index_map: IndexMap) -> Tensor:
    return x if index_map.is_identity(x.shape) else Tensor.of(View(index_map), x)


def compose_view(x: Tensor, index_map: IndexMap) -> Tensor:
    """A view that does not stand on another, unless both divide a great deal."""
    if isinstance(x.node.op, View) and x.node.op.index_map.composes_with(index_map):
        return view(Tensor(x.node.inputs[0]), x.node.op.index_map.then(index_map))
    return view(x, index_map)


def behind_strides(node: Node) -> Node:
    """What a strided view looks at. Any other node is itself."""
    return node.inputs[0] if isinstance(node.op, View) and node.op.index_map.is_affine else node


@define("subscript", is_shorthand=True)
def subscript(x: Tensor, key: Any) -> Tensor:
    """Basic indexing, which is taken to be within a size that is not yet known."""
    return view(x, IndexMap.subscript(x.shape, key, lambda margin: dims.is_nonnegative(margin) is not False))


@define("transpose", is_shorthand=True)
def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    order = range(x.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError("axes don't match array")
    return view(x, IndexMap.rearrange(x.shape, order))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(destination % x.ndim, order.pop(source))
    return transpose(x, order)


@define("expand_dims", is_shorthand=True)
def expand_dims(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    rank = x.ndim + np.size(axis)
    added, kept = normalize_axis_tuple(axis, rank), iter(range(x.ndim))
    return view(x, IndexMap.rearrange(x.shape, [None if place in added else next(kept) for place in range(rank)]))


@define("broadcast_to", is_shorthand=True)
def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    if broadcast_shapes(x.shape, shape) != tuple(shape):
        raise ValueError(f"cannot broadcast {x.shape} to {shape}")
    return view(x, IndexMap.broadcast(x.shape, tuple(shape)))
