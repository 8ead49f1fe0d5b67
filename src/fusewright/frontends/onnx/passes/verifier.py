"""The IR's invariants as they apply to an ONNX graph, whose types are only partly known and whose ops have schemas."""

from __future__ import annotations

from collections.abc import Iterable

from fusewright.frontends.onnx import facts, library
from fusewright.frontends.onnx.facts import UNKNOWN_DTYPE, Several
from fusewright.frontends.onnx.nodes import ABSENT, Body
from fusewright.frontends.onnx.operator import Extension, Foreign, Operator, bodies_in
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ir.types import TensorType
from fusewright.ir.verifier import Verifier
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Shape


class OnnxVerifier(Verifier):
    def fault(self, node: Node) -> str | None:
        """Inference accepts any node, and gives it an unknown type. So the schema is what tells a malformed one."""
        op = node.op
        if isinstance(op, Operator):
            operands = op.operands(node.inputs)
            for body in op.bodies:
                if not self._is_wired(body, node.inputs[len(operands) :]):
                    return f"no longer fits the inputs and outputs of its {body.attribute}"
            attributes = library.attribute_types(op.given, [body.attribute for body in op.bodies])
            present = tuple(each is not ABSENT for each in operands)
            is_standard = not isinstance(op, Foreign | Extension)
            if is_standard and not library.fits(op.op_type, op.opset, present, op.outputs, attributes):
                return f"does not fit any schema of opset {op.opset}"
        return super().fault(node)

    def _is_wired(self, body: Body, captured: tuple[Node, ...]) -> bool:
        """The body of a foreign op may have further outputs, which keep unread nodes alive."""
        assert body.source
        own = len(body.source.required_inputs)
        return self.all_agree(body.graph.inputs[own:], captured) and len(body.graph.outputs) >= len(body.source.outputs)

    def subgraphs(self, node: Node) -> Iterable[Graph]:
        return [body.graph for body in bodies_in(node)]

    def extents(self, of: TensorType) -> Shape:
        return facts.shape_if_known(of) or ()

    def agree(self, first: TensorType, second: TensorType) -> bool:
        """A pass may learn or forget facts, and gives dynamic extents new symbols. It may not contradict a fact."""
        if isinstance(first, Several) and isinstance(second, Several):
            return len(first.parts) == len(second.parts) and all(map(self.agree, first.parts, second.parts))
        if first.dtype != second.dtype and UNKNOWN_DTYPE not in (first.dtype, second.dtype):
            return False
        one, other = facts.shape_if_known(first), facts.shape_if_known(second)
        return one is None or other is None or dims.may_equal(one, other)
