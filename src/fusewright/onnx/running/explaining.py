"""What one run of a model consists of, in terms of the model's own nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from fusewright import explain
from fusewright.explain import CallReport, Locate, ModelNode, Report
from fusewright.ir.node import Node
from fusewright.onnx.operator import op_of
from fusewright.onnx.running.host import full_name
from fusewright.onnx.running.outline import Outline
from fusewright.onnx.running.program import Runner
from fusewright.onnx.running.segments import Bound


class Explainer(Runner):
    def __init__(self) -> None:
        self._launches: Counter[tuple[Outline, Bound]] = Counter()
        self._on_host: Counter[tuple[Outline, Node]] = Counter()

    def kernels(self, outline: Outline, bound: Bound, arguments: Sequence[Any]) -> Sequence[Any]:
        self._launches[outline, bound] += 1
        return super().kernels(outline, bound, arguments)

    def on_host(self, outline: Outline, node: Node, compute: Callable[[], Any]) -> Any:
        self._on_host[outline, node] += 1
        return compute()

    def report(self, title: str) -> Report:
        made = Report(title)
        for (outline, bound), count in self._launches.items():
            assert bound.planned
            explain.add_plan(made, bound.planned, bound.sizes, count, locator(outline, bound))
        for (outline, node), count in self._on_host.items():
            place = model_node(outline, node)
            made.calls.append(CallReport(place.op, place, count))
        return made


def model_node(outline: Outline, node: Node) -> ModelNode:
    """A node that has no name goes by that of its result."""
    op, value = op_of(node), outline.graph.origin(node).value
    return ModelNode(getattr(op.source, "name", None) or getattr(value, "name", None) or "", full_name(op))


def locator(outline: Outline, bound: Bound) -> Locate:
    """Like stretches of a model share a plan, whose lines are those of the first. Their graphs have the same nodes."""
    assert bound.planned
    own, first = bound.trace.graph, bound.planned.traced
    steps = {first.origin(node).line: own.origin(node).value for node in own.nodes}
    return lambda line: model_node(outline, step) if (step := steps.get(line)) else None
