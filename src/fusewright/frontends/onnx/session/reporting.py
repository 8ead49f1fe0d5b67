"""Watches runs of a model, and says in terms of its own nodes what they consist of, and where their time goes."""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fusewright.explain.report import Report, report_of
from fusewright.explain.runs import HostRun, Locate, ModelGraph, ModelNode, ModelStep, PlanRun, RunLog
from fusewright.explain.summary import CallReport, call_bytes, kernel_report
from fusewright.frontends.onnx.nodes import Part, Placeholder
from fusewright.frontends.onnx.operator import op_of
from fusewright.frontends.onnx.session.executable import TraceBinding
from fusewright.frontends.onnx.session.host import full_name
from fusewright.frontends.onnx.session.program import Runner
from fusewright.frontends.onnx.session.weights import LoadedGraph
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ir.types import NO_ARRAY, TensorType
from fusewright.ops.calls import Check
from fusewright.ops.products import Product
from fusewright.schedule.plan import HostCall, Kernel
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Values
from fusewright.targets.common.binding import unrolled
from fusewright.targets.target import ProfilingLaunch, TimedLaunch


class Explainer(Runner):
    """Notes the plans and the host steps of one run, for a `Report`."""

    def __init__(self) -> None:
        self._runs: Counter[tuple[LoadedGraph, TraceBinding | Node]] = Counter()
        self._types: dict[Node, TensorType] = {}

    def kernels(self, loaded: LoadedGraph, bound: TraceBinding, arguments: Sequence[Any]) -> Sequence[Any]:
        self._runs[loaded, bound] += 1
        self._note_types(bound.trace.arguments, arguments)
        return super().kernels(loaded, bound, arguments)

    def on_host(self, loaded: LoadedGraph, node: Node, compute: Callable[[], Any]) -> Any:
        self._runs[loaded, node] += 1
        made = compute()
        self._note_types([node], [made])
        return made

    def report(self, title: str) -> Report:
        parts = [
            _plan_run(loaded, each, runs) if isinstance(each, TraceBinding) else HostRun(each, runs)
            for (loaded, each), runs in self._runs.items()
        ]
        traced = [(each.trace.graph, each.sizes) for _, each in self._runs if isinstance(each, TraceBinding)]
        lowered = {origin.value for graph, _ in traced for origin in graph.origins.values()}
        ran = dict.fromkeys(loaded for loaded, _ in self._runs)
        bodies = (x for loaded in ran for x in loaded.with_bodies() if not lowered.isdisjoint(x.steps))
        graphs = list(ran | dict.fromkeys(bodies))
        made = report_of(title, RunLog(parts, model=partial(_model_graph, graphs, traced, self._types)))
        for (loaded, each), runs in self._runs.items():
            if isinstance(each, Node):
                place = _model_node(loaded, each)
                made.calls.append(CallReport(place.op, place, runs))
        return made

    def _note_types(self, nodes: Sequence[Node], values: Sequence[Any]) -> None:
        pairs = zip(nodes, values, strict=True)
        self._types |= {node: TensorType(x.dtype, x.shape) for node, x in pairs if isinstance(x, np.ndarray)}


def _plan_run(loaded: LoadedGraph, bound: TraceBinding, runs: int) -> PlanRun:
    assert bound.planned
    arguments, results = (list(map(_whole, nodes)) for nodes in (bound.trace.arguments, bound.trace.results))
    return PlanRun(bound.planned, bound.sizes, runs, _locator(loaded, bound), arguments, results)


def _model_graph(
    graphs: Sequence[LoadedGraph], traced: Sequence[tuple[Graph, Values]], seen: Mapping[Node, TensorType]
) -> ModelGraph:
    types = dict(pair for graph, sizes in traced for pair in _result_types(graph, sizes)) | dict(seen)
    inputs = {
        node: ModelStep(ModelNode(_value_name(loaded, node), "input"), (), types.get(node))
        for loaded in graphs
        for node in loaded.graph.inputs
    }
    steps = {
        node: ModelStep(_model_node(loaded, node), list(map(_whole, node.inputs)), types.get(node))
        for loaded in graphs
        for node in loaded.steps
        if _whole(node) is node
    }
    outputs = [(_value_name(loaded, x), _whole(x)) for loaded in graphs for x in loaded.graph.outputs]
    return ModelGraph(inputs, steps, outputs)


def _result_types(traced: Graph, sizes: Values) -> Iterator[tuple[Node, TensorType]]:
    """Types by step. The last pair for a step has that of its result, which comes last among its nodes but checks."""
    results = Graph((), tuple(each for each in traced.outputs if each.type != NO_ARRAY))
    checking = set(traced.nodes).difference(results.nodes)
    for node, origin in traced.origins.items():
        if origin.value and node not in checking and node.type != NO_ARRAY and not hasattr(origin.value.type, "parts"):
            yield origin.value, TensorType(node.dtype, tuple(dims.largest(extent, sizes) for extent in node.shape))


def _whole(node: Node) -> Node:
    """For one output of a node that has several, that node."""
    return node.inputs[0] if isinstance(node.op, Part) else node


def _value_name(loaded: LoadedGraph, node: Node) -> str:
    if isinstance(node.op, Placeholder):
        return node.op.label
    return getattr(loaded.graph.origin(node).value, "name", None) or ""


def _model_node(loaded: LoadedGraph, node: Node) -> ModelNode:
    """A node that has no name goes by that of its result."""
    op = op_of(node)
    return ModelNode(getattr(op.source, "name", None) or _value_name(loaded, node), full_name(op))


def _locator(loaded: LoadedGraph, bound: TraceBinding) -> Locate:
    """Equal stretches of a model share a plan, whose lines are those of the first. Their graphs have the same nodes."""
    assert bound.planned
    own, first = bound.trace.graph, bound.planned.traced
    nodes = *(x for x in own.origins if x in first.origins), *own.nodes  # those of loops' bodies are not its own
    steps = {first.origin(node).line: own.origin(node).value for node in nodes}
    homes = {step: graph for graph in loaded.with_bodies() for step in graph.steps}
    return lambda line: _model_node(homes[step], step) if (step := steps.get(line)) else None


class Work(NamedTuple):
    """What a step does. A profile adds up the steps that agree in this. The figures are for one call."""

    is_kernel: bool
    ops: tuple[str, ...]
    shape: tuple[int, ...] | None
    """Of its last result, as that is stored."""
    flops: int = 0
    """Of its products."""
    bytes: int = 0


@dataclass
class Cost:
    """The time that all the steps with the same `Work` take in one run."""

    work: Work
    nodes: list[str] = field(default_factory=list)
    calls: int = 0
    seconds: float = 0.0


class Profiler(Runner):
    """Times each kernel and host step. Each run that it watches must be followed by `end_run`."""

    def __init__(self) -> None:
        self._timed: dict[TraceBinding, tuple[LoadedGraph, TimedLaunch]] = {}
        self._described: dict[Hashable, tuple[Work, Sequence[ModelNode]]] = {}
        self._runs: list[list[tuple[Hashable, float]]] = []
        self._steps: list[tuple[Hashable, float]] = []
        self._accounted = 0.0

    def kernels(self, loaded: LoadedGraph, bound: TraceBinding, arguments: Sequence[Any]) -> Sequence[Any]:
        assert isinstance(bound.launch, ProfilingLaunch) and bound.planned
        started = time.perf_counter()
        if bound not in self._timed:
            steps = unrolled(bound.planned.plan.steps, bound.sizes)
            self._timed[bound] = loaded, bound.launch.timed([len(x.stages) if type(x) is Kernel else 1 for x in steps])
        made, seconds = self._timed[bound][1](arguments)
        self._steps += [((bound, place), each) for place, each in seconds]
        self._accounted += time.perf_counter() - started
        return made

    def on_host(self, loaded: LoadedGraph, node: Node, compute: Callable[[], Any]) -> Any:
        accounted, started = self._accounted, time.perf_counter()
        made = compute()
        seconds = time.perf_counter() - started - (self._accounted - accounted)  # a body's steps count for themselves
        self._accounted += seconds
        shape = getattr(made[0] if isinstance(made, tuple) else made, "shape", None)
        key = loaded, node, shape
        if key not in self._described:
            place = _model_node(loaded, node)
            self._described[key] = Work(False, (place.op,), shape), [place]
        self._steps.append((key, seconds))
        return made

    def end_run(self) -> None:
        self._runs.append(self._steps)
        self._steps = []

    def costs(self) -> list[Cost]:
        """The slowest first. Each is the median of the runs."""
        described = dict(self._described)
        for bound, (loaded, _) in self._timed.items():
            assert bound.planned
            locate, ran = _locator(loaded, bound), unrolled(bound.planned.plan.steps, bound.sizes)
            described |= {(bound, n): _described(step, bound.sizes, locate) for n, step in enumerate(ran) if step}
        seen: dict[Work, list[Cost]] = defaultdict(list)
        for steps in self._runs:
            totals: dict[Work, Cost] = {}
            for key, seconds in steps:
                work, nodes = described[key]
                total = totals.setdefault(work, Cost(work))
                total.calls, total.seconds = total.calls + 1, total.seconds + seconds
                total.nodes += [each.name for each in nodes]
            for work, total in totals.items():
                seen[work].append(total)
        costs = [
            Cost(work, list(dict.fromkeys(each[0].nodes)), each[0].calls, statistics.median(x.seconds for x in each))
            for work, each in seen.items()
        ]
        return sorted(costs, key=lambda each: -each.seconds)


def _described(step: Kernel | HostCall, sizes: Values, locate: Locate) -> tuple[Work, list[ModelNode]]:
    if isinstance(step, HostCall):
        nodes = [each for each in [locate(step.line)] if isinstance(each, ModelNode)]
        shape = dims.evaluate_all(step.results[0].type.shape, sizes) if step.results else None
        name = "the check of indices" if isinstance(step.op, Check) else step.op.name
        return Work(False, (name,), shape, bytes=call_bytes(step, sizes) if step.results else 0), nodes
    report = kernel_report(step, sizes, 1, locate)
    nodes = [each for each in report.lines if isinstance(each, ModelNode)]
    products = (dims.product((*x.op.index_map.shape, x.op.columns)) for x in step.nodes if isinstance(x.op, Product))
    flops = 2 * sum(dims.evaluate(each, sizes) for each in products)
    shape = dims.evaluate_all([*step.nodes][-1].shape, sizes)
    return Work(True, tuple(report.ops), shape, flops, report.bytes_read + report.bytes_written), nodes
