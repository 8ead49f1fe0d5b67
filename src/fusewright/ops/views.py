"""Views: every way of looking at the same elements differently is one op with an index map."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import as_strided

from fusewright.algebra import dims
from fusewright.algebra.dims import Dim, Shape
from fusewright.algebra.index_map import IndexMap, broadcast_shapes
from fusewright.ir.node import Node, Op
from fusewright.ir.types import Array, TensorType
from fusewright.ops.registry import define
from fusewright.ops.tensor import Tensor


@dataclass(frozen=True)
class View(Op):
    index_map: IndexMap

    def infer(self, *inputs: Node) -> TensorType:
        (source,) = inputs
        if len(self.index_map.source) != source.type.rank or self.index_map.leaves(source.shape):
            raise ValueError(f"the map {self.index_map} does not index a {source.type}")
        return TensorType(source.dtype, self.index_map.shape)

    def evaluate(self, *arrays: Array) -> Array:
        (source,) = arrays
        shape = dims.evaluate_all(self.index_map.shape, {})
        if 0 in shape:
            return np.empty(shape, source.dtype)
        if self.index_map.leaves(source.shape):
            raise IndexError(f"the map {self.index_map} leaves an array of shape {source.shape}")
        from_first: Any = (*(slice(position, None) for position in self.index_map([0] * len(shape))), ...)
        strides = dims.evaluate_all(self.index_map.strides(source.strides), {})
        return as_strided(source[from_first], shape, strides, writeable=False)

    def sizes(self) -> Shape:
        return *self.index_map.shape, *self.index_map([0] * len(self.index_map.shape))

    def substitute(self, sizes: Mapping[str, Dim]) -> View:
        return View(self.index_map.substitute(sizes))


@define("view")
def view(x: Tensor, index_map: IndexMap) -> Tensor:
    return x if index_map.is_identity(x.shape) else Tensor.of(View(index_map), x)


@define("subscript", is_shorthand=True)
def subscript(x: Tensor, key: Any) -> Any:
    """Basic indexing, which is taken to be within a size that is not yet known."""
    return view(x, IndexMap.subscript(x.shape, key, lambda margin: dims.is_nonnegative(margin) is not False))


@define("transpose", is_shorthand=True)
def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Any:
    order = range(x.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError("axes don't match array")
    return view(x, IndexMap.rearrange(x.shape, order))


@define("expand_dims", is_shorthand=True)
def expand_dims(x: Tensor, axis: int | Sequence[int]) -> Any:
    rank = x.ndim + np.size(axis)
    added, kept = normalize_axis_tuple(axis, rank), iter(range(x.ndim))
    return view(x, IndexMap.rearrange(x.shape, [None if place in added else next(kept) for place in range(rank)]))


@define("broadcast_to", is_shorthand=True)
def broadcast_to(x: Tensor, shape: Shape) -> Any:
    if broadcast_shapes(x.shape, shape) != tuple(shape):
        raise ValueError(f"cannot broadcast {x.shape} to {shape}")
    return view(x, IndexMap.broadcast(x.shape, tuple(shape)))
