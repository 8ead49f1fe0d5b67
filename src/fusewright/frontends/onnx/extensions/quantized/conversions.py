"""The standard's QuantizeLinear and DequantizeLinear, for 4-bit and 16-bit integers in opsets that lack them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.extensions import MICROSOFT
from fusewright.frontends.onnx.operator import Dialect, Extension, extends
from fusewright.frontends.onnx.ops.common import SameShape
from fusewright.frontends.onnx.ops.quantization import Dequantize, Quantization, Quantize
from fusewright.ir.node import Node
from fusewright.ir.types import DType, TensorType

_OPSET_WITH_ALL_TYPES = 21


class BackportedConversion(Extension, SameShape):
    domain, takes = MICROSOFT, range(2, 4)
    default_values: ClassVar[Mapping[str, Any]] = {"axis": 1}

    def weaker_types(self, *inputs: Node) -> list[TensorType]:
        return [facts.Unranked(self.dtype(*inputs))]

    def evaluate(self, *arrays: Any) -> Any:
        return Quantization(Dialect(_OPSET_WITH_ALL_TYPES), self.op_type, self.given).evaluate(*arrays)


@extends("QuantizeLinear")
class BackportedQuantize(BackportedConversion, Quantize):
    pass


@extends("DequantizeLinear")
class BackportedDequantize(BackportedConversion, Dequantize):
    def dtype(self, *inputs: Node) -> DType:
        return inputs[1].dtype
