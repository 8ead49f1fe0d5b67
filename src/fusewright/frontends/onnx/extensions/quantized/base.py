"""What the quantized ops of ONNX Runtime's domain have in common."""

from __future__ import annotations

from typing import Any

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.attributes import with_changes
from fusewright.frontends.onnx.extensions import MICROSOFT
from fusewright.frontends.onnx.operator import Dialect, Extension, Operator, class_of
from fusewright.frontends.onnx.ops.common import DefinedByLowering
from fusewright.ir.node import Node
from fusewright.ir.types import DType, TensorType
from fusewright.ops.lowering import LoweringContext, NotLowered
from fusewright.ops.nn.quantization import dequantize, quantize
from fusewright.ops.tensor import Numeric, Tensor


class QuantizedOp(Extension, DefinedByLowering):
    """Its `dtype` must answer for any operands, since that is known even where no shape is."""

    domain = MICROSOFT

    def weaker_types(self, *inputs: Node) -> list[TensorType]:
        return [facts.Unranked(self.dtype(*inputs)) for _ in self.outputs]

    def primitives(self, s: LoweringContext, *inputs: Any) -> Any:
        try:
            return super().primitives(s, *inputs)
        except NotLowered:  # a standard layer leaves it to its op's reference to say what is wrong
            shapes = " and ".join(str(s.shown(each.shape)) for each in inputs if each is not None and each.ndim > 1)
            raise ValueError(f"its attributes do not fit operands of the shapes {shapes}") from None

    def standard(self, op_type: str, opset: int = 18) -> Operator:
        """The standard op that it is a form of, with its own attributes and their defaults."""
        return class_of(op_type)(Dialect(opset), op_type, with_changes({}, self.defaults) | dict(self.given))


def scalar(s: LoweringContext, parameter: Tensor | None) -> Any:
    """A scale or a zero point that serves a whole tensor. None stays None."""
    return None if parameter is None else s.reshape(parameter, ())


def to_floats(s: LoweringContext, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return dequantize(x, scalar(s, scale), scalar(s, zero))


def to_integers(s: LoweringContext, dtype: DType, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Numeric:
    return quantize(x / scalar(s, scale), scalar(s, zero), dtype)
