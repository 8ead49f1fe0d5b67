"""Ops that a graph can hold, interpret and fold, but that no kernel computes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusewright.algebra import dims
from fusewright.algebra.dims import Dim, Shape
from fusewright.algebra.index_map import broadcast_shapes
from fusewright.ir.node import Node, Op
from fusewright.ir.types import Array, TensorType
from fusewright.ops.registry import define
from fusewright.ops.tensor import Tensor, as_tensor

_unknown_sizes = itertools.count()


@dataclass(frozen=True, eq=False)
class Opaque(Op):
    """A routine known only by its result's type. Each instance is distinct, so it is never merged or folded."""

    label: str
    type: TensorType = field(repr=False)
    has_reference = False

    def infer(self, *inputs: Node) -> TensorType:
        return self.type

    def substitute(self, sizes: Mapping[str, Dim]) -> Op:
        return self if self.type.substitute(sizes) == self.type else replace(self, type=self.type.substitute(sizes))


@dataclass(frozen=True)
class Concatenate(Op):
    axis: int

    def infer(self, *inputs: Node) -> TensorType:
        if len({(x.dtype, x.shape[: self.axis], x.shape[self.axis + 1 :]) for x in inputs}) != 1:
            raise ValueError("concatenated arrays must agree in dtype and in every other axis")
        first, total = inputs[0], sum(x.shape[self.axis] for x in inputs)
        return TensorType(first.dtype, (*first.shape[: self.axis], total, *first.shape[self.axis + 1 :]))

    def evaluate(self, *arrays: Array) -> Array:
        return np.concatenate(arrays, self.axis)


@dataclass(frozen=True)
class Take(Op):
    axis: int

    def infer(self, *inputs: Node) -> TensorType:
        x, indices = inputs
        if indices.dtype.kind not in "iu":
            raise TypeError("indices must be integers")
        return TensorType(x.dtype, (*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :]))

    def evaluate(self, *arrays: Array) -> Any:
        return np.take(arrays[0], arrays[1], self.axis)


@dataclass(frozen=True)
class Matmul(Op):
    def infer(self, *inputs: Node) -> TensorType:
        a, b = inputs
        if min(a.type.rank, b.type.rank) < 2 or a.shape[-1] != b.shape[-2] or a.dtype != b.dtype:
            raise ValueError(f"cannot multiply {a.type} by {b.type}")
        return TensorType(a.dtype, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def evaluate(self, *arrays: Array) -> Any:
        return np.matmul(*arrays)


@dataclass(frozen=True)
class Reshape(Op):
    """The new shape is the second input."""

    def infer(self, *inputs: Node) -> TensorType:
        x, target = inputs
        shape = _shape_in(target)
        if -1 in shape:
            missing = dims.product(x.shape) // dims.product(extent for extent in shape if extent != -1)
            shape = tuple(missing if extent == -1 else extent for extent in shape)
        return TensorType(x.dtype, shape)

    def evaluate(self, *arrays: Array) -> Array:
        return arrays[0].reshape(arrays[1].tolist())


@dataclass(frozen=True)
class Full(Op):
    """The inputs are a shape and a scalar."""

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType(inputs[1].dtype, _shape_in(inputs[0]))

    def evaluate(self, *arrays: Array) -> Array:
        return np.full(arrays[0].tolist(), arrays[1])


_unknown_shapes: WeakKeyDictionary[Node, Shape] = WeakKeyDictionary()


def _shape_in(node: Node) -> Shape:
    """The shape that an integer vector holds: symbols, until folding makes it a constant."""
    if node.constant is not None:
        return tuple(node.constant.tolist())
    (rank,) = dims.evaluate_all(node.shape, {})
    return _unknown_shapes.setdefault(node, tuple(dims.symbol(f"u{next(_unknown_sizes)}") for _ in range(rank)))


@define("concatenate", arity=None)
def concatenate(*parts: Any, axis: int = 0) -> Tensor:
    tensors = [as_tensor(part) for part in parts]
    return Tensor.of(Concatenate(normalize_axis_index(axis, tensors[0].ndim)), *tensors)


@define("take", arity=2)
def take(x: Any, indices: Any, axis: int) -> Tensor:
    return Tensor.of(Take(normalize_axis_index(axis, x.ndim)), as_tensor(x), as_tensor(indices))


@define("reshape", arity=2)
def reshape(x: Any, shape: Any) -> Tensor:
    return Tensor.of(Reshape(), as_tensor(x), as_tensor(shape))


@define("full", arity=2)
def full(shape: Any, value: Any = None) -> Tensor:
    return Tensor.of(Full(), as_tensor(shape), as_tensor(np.float32(0) if value is None else value))


@define("matmul", arity=2)
def matmul(a: Any, b: Any) -> Tensor:
    return Tensor.of(Matmul(), as_tensor(a), as_tensor(b))
