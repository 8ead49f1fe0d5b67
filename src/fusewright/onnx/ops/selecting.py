"""Ops that pick elements by their values. They run in NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.ir.node import Node
from fusewright.ir.types import TensorType
from fusewright.onnx.facts import INT64
from fusewright.onnx.operator import (
    Operator,
    defines,
)
from fusewright.onnx.ops.views import extents_in


@defines("TopK")
class TopK(Operator):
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
        if self["largest"] == 0:
            order = np.argsort(x, axis, kind="stable")
        else:  # of equal elements, the first comes first
            order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
        chosen = np.take(order, np.arange(count), axis)
        return np.take_along_axis(x, chosen, axis), chosen


@defines("NonZero")
class NonZero(Operator):
    def evaluate(self, *arrays: Any) -> Any:
        return np.array(np.nonzero(arrays[0]), INT64) if arrays[0].ndim else super().evaluate(*arrays)


@defines("Compress")
class Compress(Operator):
    def evaluate(self, *arrays: Any) -> Any:
        return np.compress(arrays[1], arrays[0], self["axis"])
