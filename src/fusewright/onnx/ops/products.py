"""Matrix products."""

from __future__ import annotations

from fusewright.algebra.dims import Dim, Shape
from fusewright.ir.node import Node
from fusewright.ir.types import DType
from fusewright.onnx import facts
from fusewright.onnx.operator import Operator, defines


@defines("MatMul MatMulInteger")
class MatMul(Operator):
    def dtype(self, *inputs: Node) -> DType:
        return inputs[0].dtype if self.op_type == "MatMul" else facts.INT32

    def shape(self, *inputs: Node) -> Shape:
        a, b = inputs[0].shape, inputs[1].shape
        return *facts.broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:]

    def equalities(self, *inputs: Node) -> list[tuple[Dim, Dim]]:
        return [(inputs[0].shape[-1], inputs[1].shape[-2:][0])]


@defines("Gemm")
class Gemm(Operator):
    def shape(self, *inputs: Node) -> Shape:
        return *self._left(inputs[0])[:-1], inputs[1].shape[0 if self["transB"] else 1]

    def equalities(self, *inputs: Node) -> list[tuple[Dim, Dim]]:
        return [(self._left(inputs[0])[-1], inputs[1].shape[1 if self["transB"] else 0])]

    def _left(self, a: Node) -> Shape:
        """From opset 29 it may have any rank."""
        return (*a.shape[:-2], *a.shape[-2:][::-1]) if self["transA"] else a.shape
