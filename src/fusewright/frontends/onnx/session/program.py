"""Runs a graph: stretches of its steps as executables, and the steps between them in Python.

The executables are traced as runs reach them (`building.py`), or deserialized from the disk cache (`cache.py`).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from fusewright.frontends.onnx.session.executable import MAY_ASSUME, Environment, ModelExecutable, TraceBinding
from fusewright.frontends.onnx.session.growing import launch_growing
from fusewright.ir.types import Array
from fusewright.support.cancellation import raise_if_cancelled
from fusewright.support.disk_cache import NotCached

if TYPE_CHECKING:
    from fusewright.frontends.onnx.session.host import CustomOps, HostStep
    from fusewright.frontends.onnx.session.weights import LoadedGraph
    from fusewright.ir.graph import Graph
    from fusewright.ir.node import Node

_MOST_TRACES = 64  # from one step

BodyPath: TypeAlias = tuple[int, ...]
"""Leads to a subgraph: the place of its step and its number there, for each level. The main graph's is empty."""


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
        self.executables: dict[int, Sequence[ModelExecutable]] = {}
        """By the step at which they start. The last to be used comes first."""

    def run_on(self, feeds: Mapping[str, Any], may_assume: bool, runner: Runner | None = None) -> list[Any]:
        return self.run([feeds.get(name) for name in self.frame.names], runner, {MAY_ASSUME: np.array(may_assume)})

    def run(self, inputs: Sequence[Any], runner: Runner | None, settings: Environment) -> list[Any]:
        """The results may be the inputs themselves, or constants."""
        frame, place = self.frame, 0
        values: dict[Node, Any] = {**frame.constants, **settings}
        values.update(zip(frame.inputs, inputs, strict=True))
        while place < frame.steps:
            bound = self.binding(place, values)
            trace, place = bound.trace, bound.trace.end
            values |= bound.known
            if bound.launch:
                launch = functools.partial(runner.kernels, self.loaded, bound) if runner else bound.launch
                arguments, pasts = [values[node] for node in trace.arguments], sum(x.caches for x in bound.growths)
                arguments[pasts:] = map(dense, arguments[pasts:])
                results = launch_growing(launch, bound.growths, arguments) if pasts else launch(arguments)
                values.update(zip(trace.results, results, strict=False))
            if trace.on_host:
                self.run_on_host(trace.on_host, values, runner)
            for node in trace.dying if place < frame.steps else ():
                values.pop(node, None)
        return [values[node] for node in frame.outputs]

    def run_on_host(self, step: HostStep, values: dict[Node, Any], runner: Runner | None) -> None:
        def run_body(graph: Graph, given: Sequence[Any]) -> list[Any]:
            raise_if_cancelled()
            number = next(number for number, body in enumerate(step.op.bodies) if body.graph is graph)
            return self.bodies[step.place, number].run(given, runner, {})

        raise_if_cancelled()
        operands = [dense(values.get(x)) for x in step.operands]
        options = {"run_body": run_body} if step.op.bodies else {}
        compute = functools.partial(step.run, operands, self._custom_ops, **options)
        made = values[step.result] = dense(runner.on_host(self.loaded, step.result, compute) if runner else compute())
        for node, place in step.parts.items():
            values[node] = dense(made[place])

    def binding(self, start: int, values: Environment) -> TraceBinding:
        for executable in self.executables.get(start, ()):
            with suppress(ZeroDivisionError):  # in a guard, at sizes that are far from its trace's
                if bound := executable.bind(values):
                    self._use(start, executable)
                    return bound
        return self._trace(start, values)

    def _trace(self, start: int, values: Environment) -> TraceBinding:
        raise NotCached

    def _use(self, start: int, executable: ModelExecutable) -> None:
        known = self.executables.get(start, ())
        if not known or known[0] is not executable:
            others = [each for each in known if each is not executable]
            self.executables[start] = executable, *others[: max(len(known) - 1, _MOST_TRACES - 1)]


def dense(value: Any) -> Any:
    """An array in C order, or any other value as it is."""
    is_ready = not isinstance(value, np.ndarray) or ((flags := value.flags).c_contiguous and flags.aligned)
    return value if is_ready else np.array(value, order="C")
