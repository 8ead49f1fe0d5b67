"""Ops that read or write elements by their indices, or find indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.algebra.dims import Shape
from fusewright.algebra.index_map import IndexMap
from fusewright.ir.node import Node
from fusewright.ir.types import DType, TensorType
from fusewright.onnx.facts import INT64, NotKnown
from fusewright.onnx.operator import Operator, axis_in, defines
from fusewright.onnx.ops.views import Movement, extents_in
from fusewright.onnx.staging import Staging
from fusewright.ops.joining import take
from fusewright.ops.views import compose_view


@defines("Gather")
class Gather(Movement):
    def shape(self, *inputs: Node) -> Shape:
        own = inputs[0].shape
        axis = axis_in(self["axis"], len(own))
        return *own[:axis], *inputs[1].shape, *own[axis + 1 :]

    def evaluate(self, *arrays: Any) -> Any:
        return np.asarray(np.take(arrays[0], arrays[1], self["axis"]), arrays[0].dtype)

    def lower(self, s: Staging, x: Any, indices: Any) -> Any:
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

    def evaluate(self, *arrays: Any) -> Any:
        index = list(np.indices(arrays[1].shape, sparse=True))
        index[self["axis"]] = arrays[1]
        return arrays[0][tuple(index)]


@defines("GatherND")
class GatherND(Operator):
    only_moves = True

    def shape(self, *inputs: Node) -> Shape:
        *outer, depth = inputs[1].shape
        if not isinstance(depth, int):
            raise NotKnown
        return *outer, *inputs[0].shape[(self["batch_dims"] or 0) + depth :]


@defines("Scatter ScatterElements ScatterND")
class Scatter(Operator):
    def shape(self, *inputs: Node) -> Shape:
        return inputs[0].shape

    def evaluate(self, *arrays: Any) -> Any:
        if self.op_type == "Scatter":  # the library knows it only by its later name
            return self.in_opset(11, "ScatterElements").evaluate(*arrays)
        if self["reduction"] == "mean" and self.opset < 29:
            raise ValueError("this opset has no such reduction")
        return super().evaluate(*arrays)

    def is_settled(self, operands: Sequence[Any], results: Sequence[Any]) -> bool:
        return self["reduction"] in (None, "none") or super().is_settled(operands, results)


@defines("OneHot")
class OneHot(Operator):
    is_quick = True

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


@defines("TopK")
class TopK(Operator):
    def types(self, *inputs: Node) -> list[TensorType]:
        shape = list(inputs[0].shape)
        (shape[self["axis"]],) = (self["k"],) if self.opset < 10 else extents_in(inputs[1])
        return [TensorType(dtype, tuple(shape)) for dtype in (inputs[0].dtype, INT64)]

    def may_fold(self, *inputs: Node) -> bool:
        return super().may_fold(*inputs) and self["sorted"] != 0  # the order is then up to each runtime
