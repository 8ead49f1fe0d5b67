"""Runs a graph: stretches of its steps as executables, and the steps between them in Python.

The executables are traced as runs reach them (`building.py`), or deserialized from the disk cache (`cache.py`).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusewright.driver.executable import Binding, Executable, Planner
from fusewright.driver.pipeline import Planned
from fusewright.driver.specialization import dense_key
from fusewright.frontends.onnx.facts import SizeTensor
from fusewright.frontends.onnx.session.host import CustomOps, HostStep, run_on_host
from fusewright.frontends.onnx.session.weights import LoadedGraph
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ir.types import Array, TensorType
from fusewright.support.cancellation import raise_if_cancelled
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape, Values
from fusewright.symbolic.sizes import Guard, PredicateGuard, all_hold
from fusewright.targets.target import Launch, NotCached

_MOST_TRACES = 64  # from one step
_MOST_ELEMENTS = 1 << 44  # no machine has the memory, and offsets in bytes stay far from overflow

Environment: TypeAlias = Mapping[Node, Any]
"""The values that a run has so far. The nodes only name them, so a deserialized program has numbers in their place."""

BodyPath: TypeAlias = tuple[int, ...]
"""Leads to a subgraph: the place of its step and its number there, for each level. The main graph's is empty."""


@dataclass(frozen=True, eq=False)
class ModelTrace:
    """A stretch of steps, lowered to a graph of primitives, and the values for which that holds."""

    start: int
    end: int
    """The step at which the next trace starts."""
    measured: tuple[Node, ...]
    """The values whose shapes it depends on."""
    inspected: tuple[Node, ...]
    """Those whose elements it depends on."""
    forms: Hashable
    """Their ranks and dtypes, which must agree before the guards can be evaluated."""
    guards: tuple[Guard | PredicateGuard, ...]
    graph: Graph
    arguments: tuple[Node, ...]
    results: tuple[Node, ...]
    """What the graph's inputs and outputs stand for."""
    shapes: Collection[Shape]
    """Of the graph's nodes."""
    trip_counts: Mapping[str, Dim]
    """Of the graph's loops, by their induction variables."""
    known: Mapping[Node, TensorType]
    """Results that need no kernel: sizes, and tensors that are empty."""
    on_host: HostStep | None
    """Its last step, if that is left to its reference."""
    dying: Sequence[Node]
    """The values that nothing reads afterwards."""


@dataclass(frozen=True, eq=False)
class TraceBinding:
    trace: ModelTrace
    sizes: Values
    known: Mapping[Node, Array]
    launch: Launch | None = None
    """None if the trace has nothing for kernels to do."""
    planned: Planned | None = None
    """None also if it was deserialized."""


class ModelExecutable(Executable[Environment, TraceBinding]):
    most_bindings = 256

    def __init__(self, trace: ModelTrace, planner: Planner, has_kernels: bool) -> None:
        # Induction variables are given values only once the other guards have bounded their trip counts.
        self._iteration_guards = dict.fromkeys(x for x in trace.guards if _symbols_in(x) & trace.trip_counts.keys())
        super().__init__([each for each in trace.guards if each not in self._iteration_guards], planner)
        self._trace, self._has_kernels = trace, has_kernels

    def signature(self, inputs: Environment) -> Hashable:
        shapes = [(x.shape, x.dtype) if type(x := inputs[n]) is np.ndarray else None for n in self._trace.measured]
        contents = [x.tobytes() if type(x := inputs[n]) is np.ndarray else None for n in self._trace.inspected]
        return *shapes, *contents

    def measure(self, inputs: Environment) -> Values | None:
        trace, sizes = self._trace, dict[str, int]()
        if trace.forms != forms_of(trace.measured, trace.inspected, inputs):
            return None
        for number, node in enumerate(trace.measured):
            sizes.update(named_extents(number, inputs[node]))
        for number, node in enumerate(trace.inspected):
            sizes.update(named_elements(number, inputs[node]))
        return sizes

    def specialize(self, inputs: Environment, sizes: Values) -> TraceBinding | None:
        trace = self._trace
        for shape in trace.shapes:
            extents = dims.evaluate_all(shape, sizes)
            if math.prod(map(int, extents)) > _MOST_ELEMENTS:
                raise MemoryError(f"the model would make a tensor of the shape {list(extents)}")
        counters = {name: np.arange(dims.evaluate(count, sizes)) for name, count in trace.trip_counts.items()}
        sizes = {**sizes, **counters}
        if not all_hold(self._iteration_guards, sizes):
            return None
        known = {node: _known_array(of, sizes) for node, of in trace.known.items()}
        if not self._has_kernels:
            return TraceBinding(trace, sizes, known)
        if (planned := self._planner(dense_key(trace.graph), sizes)) is None:
            return None
        launch = Binding(planned, sizes).link()
        return TraceBinding(trace, sizes, known, launch, planned if isinstance(planned, Planned) else None)


def _symbols_in(guard: Guard | PredicateGuard) -> frozenset[str]:
    if isinstance(guard, Guard):
        return dims.symbols(guard.size)
    return frozenset().union(*(each.symbols for each in guard.operands))


def forms_of(measured: Sequence[Node], inspected: Sequence[Node], values: Environment) -> Hashable:
    ranks = [(x.ndim, x.dtype) if type(x) is np.ndarray else None for x in map(values.__getitem__, measured)]
    return *ranks, *(getattr(values[node], "shape", None) for node in inspected)


def named_extents(number: int, value: object) -> Iterator[tuple[str, int]]:
    return ((f"n{number}_{axis}", extent) for axis, extent in enumerate(getattr(value, "shape", ())))


def named_elements(number: int, value: Array) -> Iterator[tuple[str, int]]:
    """A float counts by its bits."""
    integers = value.view(f"i{value.itemsize}") if value.dtype.kind == "f" else value
    return ((f"e{number}_{place}", int(each)) for place, each in enumerate(integers.flat))


def as_array(known: SizeTensor, sizes: Values) -> Array:
    elements = [dims.evaluate(each, sizes) for each in known.contents]  # type: ignore[arg-type]
    return np.array(elements, np.int64).astype(known.dtype).reshape(dims.evaluate_all(known.shape, {}))


def _known_array(of: TensorType, sizes: Values) -> Array:
    shape = dims.evaluate_all(of.shape, sizes)
    array = as_array(of, sizes) if isinstance(of, SizeTensor) else np.empty(shape, of.dtype)
    array.flags.writeable = False
    return array


class Frame(NamedTuple):
    """What all runs of a graph have in common."""

    inputs: tuple[Node, ...]
    names: tuple[str, ...]
    """Of the inputs, if the user gives them."""
    outputs: tuple[Node, ...]
    constants: dict[Node, Array | None]
    steps: int


@dataclass
class Counts:
    """A loaded model's hits and traces, for `cache_info`."""

    hits: int = 0
    traces: int = 0


class Runner:
    """Launches a run's executables and calls its host steps. Subclasses observe both, for reports."""

    def kernels(self, loaded: LoadedGraph, bound: TraceBinding, arguments: Sequence[Any]) -> Sequence[Any]:
        assert bound.launch
        return bound.launch(arguments)

    def on_host(self, loaded: LoadedGraph, node: Node, compute: Callable[[], Any]) -> Any:
        return compute()


class ModelProgram:
    """One graph: the model's, or the body of an If, a Loop or a Scan.

    As it stands it has only the executables that it is given. A run that none of them serves raises `NotCached`, and
    has had no effect. `CompilingProgram` traces instead.
    """

    loaded: LoadedGraph
    """Only a `CompilingProgram` has one, so only that can be given a runner."""

    def __init__(self, frame: Frame, custom_ops: CustomOps) -> None:
        self.frame, self._custom_ops = frame, custom_ops
        self.bodies: dict[BodyPath, ModelProgram] = {}
        self.deserialized: dict[int, list[ModelExecutable]] = {}
        self._used: dict[int, tuple[ModelExecutable, ...]] = {}
        """Both go by the step at which their executables start."""

    def run_on(self, feeds: Mapping[str, Any], runner: Runner | None = None) -> list[Any]:
        return self.run([feeds.get(name) for name in self.frame.names], runner)

    def run(self, inputs: Sequence[Any], runner: Runner | None) -> list[Any]:
        """The results may be the inputs themselves, or constants."""
        frame, place = self.frame, 0
        values: dict[Node, Any] = frame.constants.copy()
        values.update(zip(frame.inputs, map(_dense, inputs), strict=True))
        while place < frame.steps:
            bound = self._binding(place, values)
            trace, place = bound.trace, bound.trace.end
            values |= bound.known
            if bound.launch:
                arguments = [values[node] for node in trace.arguments]
                results = runner.kernels(self.loaded, bound, arguments) if runner else bound.launch(arguments)
                values.update(zip(trace.results, results, strict=False))
            if trace.on_host:
                self._run_on_host(trace.on_host, values, runner)
            for node in trace.dying:
                values.pop(node, None)
        return [values[node] for node in frame.outputs]

    def _run_on_host(self, step: HostStep, values: dict[Node, Any], runner: Runner | None) -> None:
        def run_body(graph: Graph, given: Sequence[Any]) -> list[Any]:
            raise_if_cancelled()
            number = next(number for number, body in enumerate(step.op.bodies) if body.graph is graph)
            return self.bodies[step.place, number].run(given, runner)

        raise_if_cancelled()
        operands, options = [values.get(x) for x in step.operands], {"run_body": run_body} if step.op.bodies else {}
        compute = functools.partial(run_on_host, step, operands, self._custom_ops, **options)
        made = values[step.result] = _dense(runner.on_host(self.loaded, step.result, compute) if runner else compute())
        for node, place in step.parts.items():
            values[node] = _dense(made[place])

    def _binding(self, start: int, values: Environment) -> TraceBinding:
        for executable in self._used.get(start, ()):
            if bound := executable.cached(values):
                return bound
        return self._bind(start, values)

    def _bind(self, start: int, values: Environment) -> TraceBinding:
        for executable in self.deserialized.get(start) or self._used.get(start, ()):
            with suppress(ZeroDivisionError):  # in a guard, at sizes that are far from its trace's
                if bound := executable.bind(values):
                    self._use(start, executable)
                    return bound
        return self._trace(start, values)

    def _trace(self, start: int, values: Environment) -> TraceBinding:
        raise NotCached

    def _use(self, start: int, executable: ModelExecutable) -> None:
        used = self._used.get(start, ())
        if executable not in used:
            self._used[start] = (executable, *used)[:_MOST_TRACES]


def _dense(value: Any) -> Any:
    """An array in C order, or any other value as it is."""
    is_ready = not isinstance(value, np.ndarray) or ((flags := value.flags).c_contiguous and flags.aligned)
    return value if is_ready else np.array(value, order="C")
