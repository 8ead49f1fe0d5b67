"""What is settled about a graph when it is loaded, whatever the sizes: its order, its constants, its lifetimes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ir.types import Array
from fusewright.onnx import facts
from fusewright.onnx.operator import ABSENT, Operator, Part, Placeholder
from fusewright.onnx.ops.creation import ShapeOf
from fusewright.onnx.running.values import kernels_hold
from fusewright.onnx.running.weights import Weights
from fusewright.onnx.staging import Prepared


class Outline:
    def __init__(self, graph: Graph, weights: Weights, names: Mapping[Node, str]) -> None:
        """`names` has those of its inputs that the user gives."""
        self.graph, self.weights = graph, weights
        self.steps = _in_order(graph)
        self.last_read = {operand: place for place, node in enumerate(self.steps) for operand in node.inputs}
        self.last_read |= dict.fromkeys(graph.outputs, len(self.steps))

        self.prepared: dict[Node, Prepared] = {}
        """By the node that reads them."""
        self.constants: dict[Node, Array | None] = {ABSENT: None}
        for node in self.steps:
            self._take_constants(node)
        self.constants |= {node: weights.plain(node) for node in graph.outputs if node.is_constant}

        self.steering: set[Node] = set()
        """Values that decide shapes and settings, and those that they are computed from."""
        for node in reversed(self.steps):
            self.steering.update(_steering_inputs(node, node in self.steering))
        self.sources: dict[Node, tuple[str, ...]] = {node: (name,) for node, name in names.items()}
        for node in self.steps:
            read = () if isinstance(node.op, ShapeOf) else (x for x in node.inputs if x.dtype.kind in "iu")
            self.sources[node] = tuple(dict.fromkeys(name for x in read for name in self.sources.get(x, ())))

    def label(self, node: Node) -> str:
        op, value = node.op, self.graph.origin(node).value
        name = getattr(getattr(op, "source", None), "name", None) or (value.name if value else "")
        return f"the {getattr(op, 'op_type', op.name)} node" + (f" {name!r}" if name else "")

    def _take_constants(self, node: Node) -> None:
        op = node.op
        for place, operand in enumerate(node.inputs):
            if not operand.is_constant or (isinstance(op, Operator) and place >= len(op.operands(node.inputs))):
                continue  # a body takes the constants that it captures for itself
            is_weights = isinstance(op, Operator) and place == op.weights_at and kernels_hold(operand.dtype)
            if is_weights and 0 not in operand.shape and (prepared := self.weights.prepared(op, operand)):  # type: ignore[arg-type]
                self.prepared[node] = prepared
            else:
                self.constants[operand] = self.weights.plain(operand)


def _in_order(graph: Graph) -> list[Node]:
    """The parts of a node come right after it, so that no step lies between."""
    parts = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, Part):
            parts[node.inputs[0]].append(node)
    given = (Placeholder, Part)
    whole = (x for x in graph.nodes if not (x.is_constant or x is ABSENT or isinstance(x.op, given)))
    return [each for node in whole for each in (node, *parts[node])]


def _steering_inputs(node: Node, is_steering: bool) -> list[Node]:
    op = node.op
    places = (*op.sizes_at, *op.settings_at) if isinstance(op, Operator) else ()
    is_large = (facts.static_size(node.type) or 0) > facts.MOST_CONTENTS
    passes_on = is_steering and not is_large and not isinstance(op, ShapeOf)
    return [x for place, x in enumerate(node.inputs) if place in places or (passes_on and x.dtype.kind in "iub")]
