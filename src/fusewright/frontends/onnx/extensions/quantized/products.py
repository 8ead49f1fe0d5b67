"""Products of matrices of bytes, fused with the scaling of their exact sums."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from fusewright.frontends.onnx.extensions.quantized.base import QuantizedOp, scalar
from fusewright.frontends.onnx.nodes import optional
from fusewright.frontends.onnx.operator import Operator, extends
from fusewright.frontends.onnx.ops.quantization import IntegerMatrices
from fusewright.ir.node import Node
from fusewright.ir.types import DType
from fusewright.ops.lowering import LoweringContext, Prepared
from fusewright.ops.nn.integer_products import dynamic_matmul, integer_matmul, scaled_matmul
from fusewright.ops.nn.quantization import per_axis, requantize
from fusewright.ops.tensor import Numeric, Tensor
from fusewright.symbolic.dims import Dim, Shape


class ScaledProduct(QuantizedOp, IntegerMatrices):
    """It has the shapes of a standard op. Its second matrix may have a scale and a zero point for each column."""

    weights_at: ClassVar[int] = 1
    shaped_as: ClassVar[str] = "MatMul"

    @property
    def _shaping(self) -> Operator:
        return self.standard(self.shaped_as)

    def shape(self, *inputs: Node) -> Shape:
        return self._shaping.shape(inputs[0], inputs[self.weights_at])

    def equalities(self, *inputs: Node) -> list[tuple[Dim, Dim]]:
        return list(self._shaping.equalities(inputs[0], inputs[self.weights_at]))


@extends("MatMulIntegerToFloat")
class MatMulIntegerToFloat(ScaledProduct):
    takes, weights_with = range(4, 8), (5,)

    def dtype(self, *inputs: Node) -> DType:
        return inputs[2].dtype

    def lower(self, s: LoweringContext, *inputs: Any) -> Tensor:
        a, b, a_scale, b_scale, zero, _, bias = (optional(inputs, place) for place in range(7))
        return _plus(s, scaled_matmul(s, a, a_scale, zero, b, b_scale), bias)


@extends("DynamicQuantizeMatMul")
class DynamicQuantizeMatMul(ScaledProduct):
    takes, weights_with = range(3, 6), (3,)

    def lower(self, s: LoweringContext, *inputs: Any) -> Tensor:
        return _plus(s, dynamic_matmul(s, *inputs[:3]), optional(inputs, 4))


@extends("QGemm")
class QGemm(ScaledProduct):
    """Its bias is added to the integer sums. Without a scale for the result, that is a float."""

    takes = range(6, 10)
    default_values: ClassVar[Mapping[str, Any]] = {"alpha": 1.0, "transA": 0, "transB": 0}
    weights_at, weights_with, shaped_as = 3, (5,), "Gemm"

    def dtype(self, *inputs: Node) -> DType:
        return inputs[0].dtype if optional(inputs, 7) else np.dtype(np.float32)

    def prepare(self, s: LoweringContext, weights: Tensor, *others: Any) -> Prepared:
        return super().prepare(s, weights.T if self["transB"] else weights, *others)

    def lower(self, s: LoweringContext, *inputs: Any) -> Numeric:
        a, a_scale, a_zero, b, b_scale, _, bias, scale, zero = (optional(inputs, place) for place in range(9))
        if a.ndim != 2 or len(b.shape) != 2 or (scale is None) != (zero is None):
            raise ValueError("it needs two matrices, and for its result both a scale and a zero point or neither")
        sums = _plus(s, integer_matmul(s, a.T if self["transA"] else a, scalar(s, a_zero), b), bias)
        scales = self["alpha"] * scalar(s, a_scale) * per_axis(s, b_scale, sums, -1)
        if scale is None:
            return sums.astype(np.float32) * scales
        return requantize(sums, scales, scalar(s, scale), scalar(s, zero))


def _plus(s: LoweringContext, x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + s.toward(bias, x.shape)
