"""What the quantized ops of ONNX Runtime's domain have in common."""

from __future__ import annotations

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.extensions import MICROSOFT
from fusewright.frontends.onnx.operator import Extension
from fusewright.frontends.onnx.ops.common import DefinedByLowering
from fusewright.ir.node import Node
from fusewright.ir.types import TensorType


class QuantizedOp(Extension, DefinedByLowering):
    """Its `dtype` must answer for any operands, since that is known even where no shape is."""

    domain = MICROSOFT

    def weaker_types(self, *inputs: Node) -> list[TensorType]:
        return [facts.Unranked(self.dtype(*inputs)) for _ in self.outputs]
