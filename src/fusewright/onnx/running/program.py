"""Runs a graph: stretches of it as kernels, and the steps between them in Python."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fusewright.compiler import Compiler
from fusewright.cpu.program import Launch
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ir.types import Array
from fusewright.onnx.operator import Operator
from fusewright.onnx.running.arrays import dense
from fusewright.onnx.running.counts import Counts
from fusewright.onnx.running.host import CustomOps, run_on_host
from fusewright.onnx.running.outline import Outline
from fusewright.onnx.running.records import OneLaunch
from fusewright.onnx.running.segments import Bound, Segment
from fusewright.onnx.running.weights import Weights
from fusewright.onnx.wiring import Part


class Shared(NamedTuple):
    """By a model's graph and all its bodies."""

    compiler: Compiler
    weights: Weights
    custom_ops: CustomOps
    counts: Counts


class Runner:
    """Does the two kinds of work that a run consists of. Another one may also watch them."""

    def kernels(self, outline: Outline, bound: Bound, arguments: Sequence[Any]) -> Sequence[Any]:
        assert bound.launch
        return bound.launch(arguments)

    def on_host(self, outline: Outline, node: Node, compute: Callable[[], Any]) -> Any:
        return compute()


_PLAIN = Runner()


class Program:
    def __init__(self, graph: Graph, shared: Shared, names: Mapping[Node, str]) -> None:
        self._outline, self._shared = Outline(graph, shared.weights, names), shared
        self._names = names
        self._segments: dict[int, Segment] = {}
        self._dying: dict[tuple[int, int], list[Node]] = {}
        self._by_last_read = sorted(self._outline.last_read, key=self._outline.last_read.__getitem__)
        self._bodies = {
            (node, body.graph): Program(_with_captured_constants(node, body.graph), shared, {})
            for node in self._outline.steps
            for body in getattr(node.op, "bodies", ())
        }

    @property
    def weights(self) -> list[Array]:
        return self._shared.weights.held

    @property
    def may_be_one_launch(self) -> bool:
        """As far as can be told before a run."""
        operators = (node.op for node in self._outline.steps if isinstance(node.op, Operator))
        return all(op.has_kernel for op in operators) and self._outline.steering.isdisjoint(self._names)

    def run_on(self, feeds: Mapping[str, Any], runner: Runner | None) -> list[Any]:
        return self.run([feeds.get(name) for name in self._names.values()], runner or _PLAIN)

    def as_one_launch(self, feeds: Mapping[str, Any]) -> OneLaunch | None:
        """A run that it has just made, if that was all on the CPU's kernels and depended only on the feeds' shapes."""
        outline, places = self._outline, {name: place for place, name in enumerate(feeds)}
        if not outline.steps or not all(name in places for name in self._names.values()):
            return None
        bound = self._segments[0].bound_to(outline.constants | {x: feeds[name] for x, name in self._names.items()})
        trace = bound.trace
        if trace.end < len(outline.steps) or trace.inspected or not isinstance(bound.launch, Launch):
            return None
        held = {**outline.constants, **bound.known}
        fixed = {x: array for x in (*trace.arguments, *outline.graph.outputs) if (array := held.get(x)) is not None}
        numbers = {node: places[name] for node, name in self._names.items()}
        numbers |= {node: number for number, node in enumerate((*fixed, *trace.results), len(feeds))}
        if not all(node in numbers for node in outline.graph.outputs):
            return None
        arguments, outputs = ([numbers[node] for node in nodes] for nodes in (trace.arguments, outline.graph.outputs))
        return OneLaunch(bound.launch, list(fixed.values()), arguments, outputs)

    def run(self, inputs: Sequence[Any], runner: Runner) -> list[Any]:
        """The results may be the inputs themselves, or constants."""
        outline, place = self._outline, 0
        values: dict[Node, Any] = outline.constants | dict(zip(outline.graph.inputs, map(dense, inputs), strict=True))
        while place < len(outline.steps):
            if (start := place) not in self._segments:
                self._segments[start] = Segment(outline, start, self._shared.compiler, self._shared.counts)
            bound = self._segments[start].bound_to(values)
            trace, place = bound.trace, bound.trace.end
            values |= bound.known
            if bound.launch:
                arguments = [values[node] for node in trace.arguments]
                values.update(zip(trace.results, runner.kernels(outline, bound, arguments), strict=False))
            if trace.ends_on_host:
                place = self._run_on_host(place, values, runner)
            for node in self._dying_between(start, place):
                values.pop(node, None)
        return [values[node] for node in outline.graph.outputs]

    def _run_on_host(self, place: int, values: dict[Node, Any], runner: Runner) -> int:
        outline, steps = self._outline, self._outline.steps
        node, op = steps[place], steps[place].op
        assert isinstance(op, Operator)
        operands = [values.get(x) for x in node.inputs]
        options = {"run_body": lambda body, given: self._bodies[node, body].run(given, runner)} if op.bodies else {}
        packed = [place for place, x in enumerate(op.operands(node.inputs)) if x not in values]
        compute = functools.partial(
            run_on_host, node, operands, packed, outline.label, self._shared.custom_ops, **options
        )
        made = values[node] = dense(runner.on_host(outline, node, compute))
        while (place := place + 1) < len(steps) and isinstance(part := steps[place].op, Part):
            values[steps[place]] = dense(made[part.place])
        return place

    def _dying_between(self, start: int, end: int) -> list[Node]:
        if (start, end) not in self._dying:
            nodes, last_read = self._by_last_read, self._outline.last_read.__getitem__
            first, stop = (bisect.bisect_left(nodes, place, key=last_read) for place in (start, end))
            self._dying[start, end] = nodes[first:stop]
        return self._dying[start, end]


def _with_captured_constants(owner: Node, body: Graph) -> Graph:
    """So that the weights of an outer scope are packed once, like any others."""
    pairs = zip(reversed(body.inputs), reversed(owner.inputs[len(owner.op.operands(owner.inputs)) :]), strict=False)
    constants = {inner: outer for inner, outer in pairs if outer.is_constant}
    return replace(body.rebuild(lambda node, _: constants.get(node)), inputs=body.inputs) if constants else body
