"""The base class of these ops."""

from __future__ import annotations

from typing import ClassVar

import onnx_ir as ir

from fusewright.frontends.onnx.extensions import MICROSOFT
from fusewright.frontends.onnx.operator import Extension
from fusewright.frontends.onnx.ops.common import DefinedByLowering
from fusewright.ir.node import Node
from fusewright.symbolic.dims import Shape


class FusedOp(Extension, DefinedByLowering):
    """An op of ONNX Runtime's own domain. Its result is like its first operand, unless a subclass says otherwise."""

    domain = MICROSOFT
    needs: ClassVar[tuple[int, ...]] = ()
    """The inputs that must be given, though optional ones come before them."""

    @classmethod
    def fits(cls, source: ir.Node) -> bool:
        return super().fits(source) and _places_given(source).issuperset(cls.needs)

    def shape(self, *inputs: Node) -> Shape:
        return inputs[0].shape

    def is_given(self, *places: int) -> bool:
        """Whether the file's node has any of these inputs."""
        return self.source is not None and not _places_given(self.source).isdisjoint(places)


def _places_given(source: ir.Node) -> set[int]:
    return {place for place, each in enumerate(source.inputs) if each is not None}
