"""The base class of these ops."""

from __future__ import annotations

from fusewright.frontends.onnx.extensions import MICROSOFT
from fusewright.frontends.onnx.nodes import optional
from fusewright.frontends.onnx.operator import Extension
from fusewright.frontends.onnx.ops.common import DefinedByLowering
from fusewright.ir.node import Node
from fusewright.symbolic.dims import Shape


class FusedOp(Extension, DefinedByLowering):
    """An op of ONNX Runtime's own domain. Its result is like its first operand, unless a subclass says otherwise."""

    domain = MICROSOFT

    def shape(self, *inputs: Node) -> Shape:
        return inputs[0].shape

    def is_given(self, *places: int) -> bool:
        """Whether the file's node has any of these inputs."""
        return self.source is not None and any(optional(self.source.inputs, place) is not None for place in places)
