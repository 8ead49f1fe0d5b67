"""Concatenation, and taking along an axis."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusewright.ir.node import Node, Op
from fusewright.ir.types import Array, TensorType
from fusewright.ops.comparison import where
from fusewright.ops.memory import Empty, gather, update
from fusewright.ops.registry import define
from fusewright.ops.tensor import Tensor, TensorLike, as_tensor
from fusewright.ops.views import View, nonnegative_at, view
from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim
from fusewright.symbolic.index_map import IndexMap, positions

_MOST_FUSED_PARTS = 6  # each one is another copy of its readers' code


@immutable
class Concatenate(Op):
    """Joins its inputs along an axis. A part whose extent is a symbol must not be empty."""

    axis: int
    may_fuse: bool = True

    def infer(self, *inputs: Node) -> TensorType:
        if len({(x.dtype, x.shape[: self.axis], x.shape[self.axis + 1 :]) for x in inputs}) != 1:
            raise ValueError("concatenated arrays must agree in dtype and in every other axis")
        first, total = inputs[0], sum(x.shape[self.axis] for x in inputs)
        return TensorType(first.dtype, (*first.shape[: self.axis], total, *first.shape[self.axis + 1 :]))

    def evaluate(self, *arrays: Array) -> Array:
        return np.concatenate(arrays, self.axis)

    def starts(self, *inputs: Node) -> list[Dim]:
        return list(itertools.accumulate((x.shape[self.axis] for x in inputs[:-1]), initial=0))

    def expand(self, *inputs: Node) -> Node:
        """A few parts become a choice by position, which fuses into readers. Many are written one by one."""
        whole, axis = self.infer(*inputs), self.axis
        parts = [(start, Tensor(x)) for start, x in zip(self.starts(*inputs), inputs, strict=True) if 0 not in x.shape]
        result = Tensor.of(Empty(whole))
        for number, (start, part) in enumerate(parts):
            if len(parts) > _MOST_FUSED_PARTS or not self.may_fuse:
                place = IndexMap.along(whole.shape, axis, part.shape[axis], functools.partial(operator.add, start))
                result = update(result, place, part)
            else:
                stretched = _stretched(part, axis, start, whole.shape[axis])
                has_begun = nonnegative_at(whole.shape, positions(whole.shape)[axis] - start)
                result = where(has_begun, stretched, result) if number else stretched
        return result.node


def _stretched(part: Tensor, axis: int, start: Dim, total: Dim) -> Tensor:
    """The part in its place, with its ends repeated outside it, so that reading it anywhere is safe."""
    length = part.shape[axis]

    def position(at: Dim) -> Dim:
        at = dims.maximum(at - start, 0)
        return 0 if length == 1 else at if start + length == total else dims.minimum(at, length - 1)

    return view(part, IndexMap.along(part.shape, axis, total, position))


@define("concatenate", arity=None)
def concatenate(*parts: TensorLike, axis: int = 0) -> Tensor:
    tensors = [as_tensor(part) for part in parts]
    op = Concatenate(normalize_axis_index(axis, tensors[0].ndim))
    tensors = _merge_neighbours(tensors, op.axis)
    return Tensor.of(op, *tensors) if len(tensors) > 1 else tensors[0]


def _merge_neighbours(parts: list[Tensor], axis: int) -> list[Tensor]:
    """Single rows that lie a fixed step apart in one array, as the results of a loop's iterations do, are one view."""

    def step(first: Tensor, second: Tensor) -> tuple[int, ...] | None:
        a, b = first.node, second.node
        if not (isinstance(a.op, View) and isinstance(b.op, View) and a.inputs == b.inputs and a.shape == b.shape):
            return None
        gaps: Any = tuple(y - x for x, y in zip(a.op.index_map.source, b.op.index_map.source, strict=True))
        return gaps if a.shape[axis] == 1 and not dims.symbols(*gaps) else None

    steps, merged, start = [*map(step, parts, parts[1:]), None], [], 0
    while start < len(parts):
        first, gaps = parts[start], steps[start]
        count = 1 if gaps is None else next(n for n in itertools.count(1) if steps[start + n] != gaps) + 1
        if gaps is not None and isinstance(first.node.op, View):
            shape = (*first.shape[:axis], count, *first.shape[axis + 1 :])
            row, starts = positions(shape)[axis], first.node.op.index_map.source
            source = tuple(at + gap * row for at, gap in zip(starts, gaps, strict=True))
            first = view(Tensor(first.node.inputs[0]), IndexMap(shape, source))
        merged.append(first)
        start += count
    return merged


@immutable
class Take(Op):
    axis: int

    def infer(self, *inputs: Node) -> TensorType:
        x, indices = inputs
        if indices.dtype.kind not in "iu":
            raise TypeError("indices must be integers")
        return TensorType(x.dtype, (*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :]))

    def evaluate(self, *arrays: Array) -> Any:
        return np.take(arrays[0], arrays[1], self.axis)

    def expand(self, *inputs: Node) -> Node:
        (x, indices), shape = map(Tensor, inputs), self.infer(*inputs).shape
        at, after = positions(shape), x.ndim - self.axis - 1
        index_map = IndexMap(shape, (*at[: self.axis], 0, *at[len(at) - after :]))
        return gather(x, index_map, {self.axis: indices[(..., *[None] * after)]}).node


@define("take", arity=2)
def take(x: Tensor, indices: TensorLike, axis: int) -> Tensor:
    return Tensor.of(Take(normalize_axis_index(axis, x.ndim)), x, as_tensor(indices))
