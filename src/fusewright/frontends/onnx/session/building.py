"""From a model to a program that compiles as it runs. A run that the disk cache serves never imports this."""

from __future__ import annotations

import weakref
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from onnx import ValueInfoProto, helper

from fusewright.driver.compiler import Planner
from fusewright.driver.pipeline import Planned
from fusewright.driver.specialization import dense_key
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx import library
from fusewright.frontends.onnx.facts import UNKNOWN_DTYPE, proto_from
from fusewright.frontends.onnx.io.edits import inlined
from fusewright.frontends.onnx.io.model import Model
from fusewright.frontends.onnx.io.reader import read
from fusewright.frontends.onnx.nodes import ABSENT, Part
from fusewright.frontends.onnx.operator import Extension, Foreign, Operator
from fusewright.frontends.onnx.passes.pipeline import Settings, optimize
from fusewright.frontends.onnx.session import program
from fusewright.frontends.onnx.session.executable import Environment, ModelExecutable, ModelTrace, TraceBinding
from fusewright.frontends.onnx.session.host import CustomOps, unsupported
from fusewright.frontends.onnx.session.narrowing import narrow_products
from fusewright.frontends.onnx.session.paging import paged
from fusewright.frontends.onnx.session.program import BodyPath
from fusewright.frontends.onnx.session.tracing import TraceAttempt, traces
from fusewright.frontends.onnx.session.weights import LoadedGraph, Weights
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.support.interpreter import no_full_collections
from fusewright.symbolic.dims import Values

_SETTINGS = Settings(budget=1 << 24, patience=50)
_MOST_UNSAVED = 4096
_MOST_PLANS = 32  # of one trace
_DOMAIN = "expansion"


class BuildContext(NamedTuple):
    """What a model's graph and all its bodies share."""

    planner: Planner
    weights: Weights
    custom_ops: CustomOps
    counts: program.Counts
    unsaved: deque[tuple[BodyPath, TraceBinding]]
    """A binding for each pair of a trace and a plan that the disk cache has yet to be given."""


@no_full_collections()
def build(
    model: Model, planner: Planner, weights: Weights, custom_ops: CustomOps, counts: program.Counts, is_cached: bool
) -> CompilingProgram:
    imported = read(model, custom=custom_ops)
    written_out = replace(imported, graph=expanded(imported.graph))
    narrowing = "narrowing products", partial(narrow_products, tile=weights.tile)
    graph = optimize(written_out, _SETTINGS, lambda text: None, [narrowing])
    if missing := Counter(unsupported(graph, custom_ops)):
        listed = ", ".join(f"{name!r}" + f" ({count} nodes)" * (count > 1) for name, count in missing.items())
        raise UnsupportedError(f"the model has ops that cannot be run: {listed}; see load's custom_ops")
    names = {node: node.op.label for node in graph.inputs}  # type: ignore[attr-defined]
    context = BuildContext(planner, weights, custom_ops, counts, deque(maxlen=_MOST_UNSAVED if is_cached else 0))
    return CompilingProgram(LoadedGraph(paged(graph), weights, names), context)


class CompilingProgram(program.ModelProgram):
    """It traces each stretch of its graph when a run first needs it."""

    def __init__(self, loaded: LoadedGraph, context: BuildContext, path: BodyPath = ()) -> None:
        graph = loaded.graph
        frame = program.Frame(graph.inputs, loaded.names, graph.outputs, loaded.constants, len(loaded.steps))
        super().__init__(frame, context.custom_ops)
        self.loaded, self.context, self.path = loaded, context, path
        self._plans_seen: weakref.WeakKeyDictionary[ModelTrace, set[Planned | None]] = weakref.WeakKeyDictionary()
        self._own_bodies = {
            (place, n): CompilingProgram(body, context, (*path, place, n))
            for place, node in enumerate(loaded.steps)
            for n, body in enumerate(loaded.bodies.get(node, ()))
        }
        self.bodies.update(self._own_bodies.items())

    def with_bodies(self) -> Iterator[CompilingProgram]:
        yield self
        for body in self._own_bodies.values():
            yield from body.with_bodies()

    def without(self, unwanted: Container[int]) -> CompilingProgram:
        """A program on the same weights, which leaves out the outputs at these places and all that only they need."""
        graph, context = self.loaded.graph, self.context
        outputs = tuple(ABSENT if place in unwanted else each for place, each in enumerate(graph.outputs))
        names = dict(zip(graph.inputs, self.loaded.names, strict=True))
        loaded = LoadedGraph(replace(graph, outputs=outputs), context.weights, names)
        return CompilingProgram(loaded, context._replace(unsaved=deque(maxlen=context.unsaved.maxlen)))

    def binding(self, start: int, values: Environment) -> TraceBinding:
        bound = super().binding(start, values)
        seen = self._plans_seen.setdefault(bound.trace, set())
        if bound.planned not in seen:
            seen.add(bound.planned)
            self.context.unsaved.append((self.path, bound))
        return bound

    @no_full_collections()
    def _trace(self, start: int, values: Environment) -> TraceBinding:
        self.context.counts.traces += 1
        for attempt in traces(self.loaded, start, values):
            plans = _plans_for(attempt, self.context.planner) if attempt.trace.graph.outputs else None
            executable = ModelExecutable(attempt.trace, plans)
            if bound := executable.bind(values, is_traced_on=attempt.supposed is None):
                self._use(start, executable)
                return bound
        raise AssertionError("a trace does not serve the values that it was made on")


def _plans_for(attempt: TraceAttempt, planner: Planner) -> Callable[[Values], Planned]:
    """A graph that was traced on supposed sizes is planned on them first, for the same reason."""
    (trace, supposed, probes), plans = attempt, list[Planned]()
    key = dense_key(trace.graph)

    def plan_for(sizes: Values) -> Planned:
        if supposed and not plans:
            plans.append(planner(key, supposed, probes))
        for planned in plans:
            if planned.guards.hold(sizes):
                return planned
        planned = planner(key, sizes, probes)
        plans[:] = planned, *plans[: _MOST_PLANS - 1]
        return planned

    return plan_for


def expanded(graph: Graph) -> Graph:
    """Writes out the ops that have no kernel, where the standard defines them by a function of other ops."""
    results: dict[Node, Sequence[Node]] = {}

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        op = node.op
        if isinstance(op, Part) and node.inputs[0] in results:
            return results[node.inputs[0]][op.place]
        if isinstance(op, Extension):
            found = op.written_out(*inputs)
        elif not isinstance(op, Operator) or isinstance(op, Foreign) or op.has_kernel or op.is_distinct:
            return None
        elif op.bodies:
            bodies = tuple(each._replace(graph=expanded(each.graph)) for each in op.bodies)
            return None if bodies == op.bodies else Node(replace(op, bodies=bodies), *inputs)
        else:
            found = _definition(op, inputs)
        if not found:
            return None
        results[node] = found
        return found[0] if len(found) == 1 else None

    return graph.rebuild(visit)


def _definition(op: Operator, inputs: Sequence[Node]) -> list[Node] | None:
    """Its results, computed from these inputs by other ops."""
    call, given = op.proto([each is not ABSENT for each in inputs]), [each for each in inputs if each is not ABSENT]
    if any(x.dtype == UNKNOWN_DTYPE for x in given) or not (function := library.function_for(call, op.opset, inputs)):
        return None
    # Read in the model's own opset, since rules take all the nodes of a graph to be of one.
    imports = [helper.make_opsetid("", op.opset), helper.make_opsetid(_DOMAIN, 1)]
    function.ClearField("opset_import")
    call.domain = function.domain = _DOMAIN
    formals = [
        ValueInfoProto(name=name, type=proto_from(each.type, str))
        for name, each in zip(filter(None, call.input), given, strict=True)
    ]
    body = helper.make_graph([call], "", formals, [ValueInfoProto(name=name) for name in call.output if name])
    try:
        graph = read(inlined(Model(helper.make_model(body, functions=[function], opset_imports=imports)))).graph
    except ModelError:
        return None
    if any(isinstance(node.op, Foreign) for node in graph.nodes):
        return None
    outputs = iter(_adopted(expanded(graph), op, dict(zip(graph.inputs, given, strict=True))).outputs)
    return [next(outputs) if is_present else ABSENT for is_present in op.outputs]


def _adopted(graph: Graph, owner: Operator, actuals: dict[Node, Node]) -> Graph:
    """Move an expansion's nodes into the owner's model, where errors call them by the owner's name."""

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        op = node.op
        if not isinstance(op, Operator):
            return actuals.get(node)
        bodies = tuple(each._replace(graph=_adopted(each.graph, owner, {})) for each in op.bodies)
        return Node(replace(op, dialect=owner.dialect, source=owner.source, bodies=bodies), *inputs)

    return graph.rebuild(visit)
