"""Loops whose scan outputs have a length that the body decides, as those of a decoder do.

A plan's memory is fixed before it runs, and the trip count is no bound to go by: exporters write the largest int64.
So such a Loop is cut into pages of a fixed length. Each page is one launch, and the host joins their rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusewright.frontends.onnx.facts import BOOL, INT64, Unranked
from fusewright.frontends.onnx.nodes import Body, Part, Placeholder, optional
from fusewright.frontends.onnx.operator import Operator
from fusewright.frontends.onnx.ops.control import Control, OnnxLoop, RunBody
from fusewright.frontends.onnx.ops.slicing import END
from fusewright.ir.graph import Graph, Origin
from fusewright.ir.node import Node
from fusewright.ir.types import TensorType
from fusewright.support.records import immutable

PAGE_LENGTH = 64


class LoopPage(OnnxLoop):
    """Some iterations of a Loop, at least one. It takes the number to stop before, the first one's, and the state.

    It gives the number that follows its last iteration, the condition, the state and the scan outputs. Those may have
    more rows than there were iterations.
    """

    first_state = 2

    def types(self, *inputs: Node) -> list[TensorType]:
        return [TensorType(INT64, ()), Unranked(BOOL), *super().types(*inputs)]

    def run(self, run_body: RunBody, operands: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
        stop, first, *state = operands
        count, flag, results = self.iterate(run_body, range(first.item(), stop.item()), state, captured)
        return [np.array(first + count), flag, *results]


@immutable(eq=False)
class PagedLoop(Control):
    """Stands for a Loop. Its body is one `LoopPage`."""

    outline: Operator | None = None
    """The Loop itself, with only the types of its body, for what it gives if it runs no iteration."""

    def types(self, *inputs: Node) -> list[TensorType]:
        return [each.type for each in self.bodies[0].graph.outputs[2:]]

    def run(self, run_body: RunBody, operands: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
        most, flag, state = optional(operands, 0), optional(operands, 1), operands[2:]
        stop, goes_on = END if most is None else most.item(), flag is None or flag.item()
        first, pages = 0, []
        while goes_on and first < stop:
            bounds = np.array(min(first + PAGE_LENGTH, stop), INT64), np.array(first, INT64)
            end, flag, *results = run_body(self.bodies[0].graph, [*bounds, *state, *captured])
            state, goes_on = results[: len(state)], flag.item()
            pages.append([table[: end.item() - first] for table in results[len(state) :]])
            first = end.item()
        if not pages:
            assert isinstance(self.outline, OnnxLoop)
            return self.outline.run(run_body, operands, captured)
        return [*state, *map(np.concatenate, zip(*pages, strict=True))]


def paged(graph: Graph) -> Graph:
    """With a `PagedLoop` for each Loop that needs one, in its bodies too."""

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if not isinstance(op := node.op, Control):
            return None
        bodies = tuple(each._replace(graph=paged(each.graph)) for each in op.bodies)
        op = op if bodies == op.bodies else replace(op, bodies=bodies)
        if isinstance(op, OnnxLoop) and not op.never_stops_itself and op.scan_outputs:
            op = _in_pages(op, graph.origin(node))
        return None if op is node.op else Node(op, *inputs)

    return graph.rebuild(visit) if any(isinstance(node.op, Control) for node in graph.nodes) else graph


def _in_pages(loop: OnnxLoop, origin: Origin) -> PagedLoop:
    types = [TensorType(INT64, ())] * 2 + [each.type for each in loop.bodies[0].graph.inputs[2:]]
    inputs, outputs = tuple(Node(Placeholder("", each)) for each in types), (True, True, *loop.outputs)
    page = Node(LoopPage(loop.dialect, loop.op_type, {}, outputs, loop.bodies, loop.captures, loop.source), *inputs)
    graph = Graph(inputs, tuple(Node(Part(place), page) for place in range(len(outputs))), origins={page: origin})
    bodies = (Body("body", graph),)
    outline = loop.detached()
    return PagedLoop(loop.dialect, loop.op_type, {}, loop.outputs, bodies, loop.captures, loop.source, outline=outline)
