"""Ops from bytes to bytes that dequantize, compute in floats, and quantize. Each tensor has its own scale."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.extensions.quantized.base import QuantizedOp, scalar, to_floats, to_integers
from fusewright.frontends.onnx.io.source import SourceNode
from fusewright.frontends.onnx.nodes import optional
from fusewright.frontends.onnx.operator import extends
from fusewright.frontends.onnx.ops.elementwise import FORMULAS
from fusewright.ir.node import Node
from fusewright.ir.types import DType
from fusewright.ops.comparison import where
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.nn.quantization import quantize
from fusewright.ops.tensor import Numeric, Tensor
from fusewright.symbolic.dims import Shape


class QLinearUnary(QuantizedOp):
    """It takes one operand, its scale and zero point, and those of the result."""

    takes, needs = range(2, 6), (3,)

    def shape(self, *inputs: Node) -> Shape:
        return inputs[0].shape


@extends("QLinearLeakyRelu QLinearSigmoid")
class QLinearActivation(QLinearUnary):
    default_values: ClassVar[Mapping[str, Any]] = {"alpha": 0.01}

    def lower(self, s: LoweringContext, *inputs: Any) -> Numeric:
        x = to_floats(s, *inputs[:3])
        result = FORMULAS["Sigmoid"](x) if self.op_type == "QLinearSigmoid" else FORMULAS["LeakyRelu"](x, self["alpha"])
        return to_integers(s, inputs[0].dtype, result, *inputs[3:])


@extends("QLinearSoftmax")
class QLinearSoftmax(QLinearUnary):
    """As in ONNX Runtime, a probability of 1 is a whole number of steps."""

    required = ("opset",)
    default_values: ClassVar[Mapping[str, Any]] = {"axis": -1}

    def lower(self, s: LoweringContext, *inputs: Any) -> Numeric:
        softmax = self.standard("Softmax", 11 if self["opset"] < 13 else 13)
        steps = softmax.lower(s, to_floats(s, *inputs[:3])) * np.floor(1 / scalar(s, inputs[3]))
        return quantize(steps, scalar(s, optional(inputs, 4)), inputs[0].dtype)


@extends("QLinearReduceMean")
class QLinearReduceMean(QLinearUnary):
    required = ("axes", "keepdims")

    def shape(self, *inputs: Node) -> Shape:
        return self.standard("ReduceMean", 13).shape(inputs[0])

    def lower(self, s: LoweringContext, *inputs: Any) -> Numeric:
        means = self.standard("ReduceMean", 13).lower(s, to_floats(s, *inputs[:3]))
        return to_integers(s, inputs[0].dtype, means, *inputs[3:])


@extends("QLinearAdd QLinearMul")
class QLinearArithmetic(QuantizedOp):
    takes, needs = range(2, 9), (3, 4, 6)

    def shape(self, *inputs: Node) -> Shape:
        return facts.broadcast(inputs[0].shape, inputs[3].shape)

    def lower(self, s: LoweringContext, *inputs: Any) -> Numeric:
        a, b = s.broadcast(to_floats(s, *inputs[:3]), to_floats(s, *inputs[3:6]))
        result = a + b if self.op_type == "QLinearAdd" else a * b
        return quantize(result * (1 / scalar(s, inputs[6])), scalar(s, optional(inputs, 7)), inputs[0].dtype)


@extends("QLinearWhere")
class QLinearWhere(QuantizedOp):
    takes = range(9, 10)

    def dtype(self, *inputs: Node) -> DType:
        return inputs[1].dtype

    def shape(self, *inputs: Node) -> Shape:
        return facts.broadcast(inputs[0].shape, inputs[1].shape, inputs[4].shape)

    def lower(self, s: LoweringContext, *inputs: Any) -> Numeric:
        chosen = where(*s.broadcast(inputs[0], to_floats(s, *inputs[1:4]), to_floats(s, *inputs[4:7])))
        return to_integers(s, inputs[1].dtype, chosen, *inputs[7:])


@extends("QLinearConcat")
class QLinearConcat(QuantizedOp):
    """The result's scale and zero point come first."""

    required, takes_empty = ("axis",), True
    takes = range(5, 1 << 31, 3)

    @classmethod
    def fits(cls, source: SourceNode) -> bool:
        return super().fits(source) and None not in source.inputs

    def dtype(self, *inputs: Node) -> DType:
        return inputs[1].dtype

    def shape(self, *inputs: Node) -> Shape:
        return self.standard("Concat").shape(*inputs[2::3])

    def lower(self, s: LoweringContext, scale: Tensor, zero: Tensor, *operands: Tensor) -> Any:
        return self.standard("Concat").lower(s, *self._parts(s, scale, zero, operands))

    def primitives(self, s: LoweringContext, *inputs: Any) -> Any:
        """The standard op has no kernel for an empty part that does not fit the others."""
        parts = self._parts(s, inputs[0], inputs[1], inputs[2:])
        return self.standard("Concat").lower(s, *(each for each in parts if 0 not in each.shape))

    def _parts(self, s: LoweringContext, scale: Tensor, zero: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        triples = zip(operands[::3], operands[1::3], operands[2::3], strict=True)
        return [
            x if 0 in x.shape else to_integers(s, x.dtype, to_floats(s, x, *own), scale, zero) for x, *own in triples
        ]
