"""Finds what one NumPy call does to arrays that are not in memory, by recording and translating it alone."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.errors import SourceLine, UnsupportedError
from fusewright.frontends.numpy.handlers import NeedsValues, handler_for
from fusewright.frontends.python.segments.launching import Tables
from fusewright.frontends.python.tape.forms import Geometry
from fusewright.frontends.python.tape.tape import CallSite, TapeStep
from fusewright.frontends.python.tape.translation import Segment, input_sizes, translate
from fusewright.frontends.python.trace.prologue import HostValue, Prologue
from fusewright.frontends.python.trace.proxy import Proxy
from fusewright.frontends.python.trace.recorder import Recorder
from fusewright.frontends.python.trace.traced import State, Traced, TracedArray, TracedScalar
from fusewright.ir.graph import Graph
from fusewright.ir.types import Array
from fusewright.passes.decompose import decompose
from fusewright.support.tree import Outline, flatten, unflatten

_MOST_STATEMENTS = 20_000


class FlatCall(NamedTuple):
    """A call with its arguments and keywords flattened to leaves. Those at `places` are proxies: its operands."""

    function: Any
    outline: Outline
    leaves: Sequence[Any]
    places: Sequence[int]

    def filled(self, operands: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        given = dict(zip(self.places, operands, strict=True))
        return unflatten(self.outline, (given.get(place, leaf) for place, leaf in enumerate(self.leaves)))  # type: ignore[no-any-return]

    def run(self, operands: Sequence[Any]) -> Any:
        arguments, keywords = self.filled(operands)
        return self.function(*arguments, **keywords)

    @property
    def operands(self) -> list[Any]:
        return [self.leaves[place] for place in self.places]


class ResultArray(NamedTuple):
    """An array among a call's results."""

    geometry: Geometry
    operand: int | None
    """The one that it is, or is a view of."""
    output: int | None
    """Its place among the graph's outputs, unless it is that operand itself."""


class TranslatedCall(NamedTuple):
    """One call as a graph."""

    graph: Graph
    """Of primitives, with every size known."""
    inputs: list[int | Array]
    """For each input of the graph, an operand's number or a copy of plain data."""
    outline: Outline
    results: list[Any]
    may_raise: bool

    @property
    def written(self) -> list[int]:
        """The operands whose new contents are the graph's first outputs."""
        return [self.inputs[place] for place in self.graph.written]  # type: ignore[misc]


class _Probe(Recorder):
    """A recorder of arrays that are not there."""

    tries_libraries = False  # that would take an array of the full size

    def __init__(self) -> None:
        super().__init__(Prologue(CallSite(SourceLine("", 0), ()), {}))

    def operand(self, geometry: Geometry) -> Traced:
        return (TracedScalar if geometry.is_scalar else TracedArray)(self, geometry, State(None, HostValue(None, None)))

    def shape_of(self, array: Traced) -> tuple[int, ...]:
        return array._geometry.shape

    def _hoistable(self, value: int) -> None:
        return None

    def _append(self, step: TapeStep, arrays: Sequence[Traced], leaves: Sequence[Any]) -> Any:
        touched = [*step.form.written, *(each.leaf for each in step.form.outcomes if each.leaf is not None)]
        if any(type(leaves[place]) is np.ndarray for place in touched):
            raise NeedsValues
        return super()._append(step, arrays, leaves)


def translate_alone(call: FlatCall, literals: Collection[complex]) -> TranslatedCall | None:
    """None if it depends on the data, or cannot be compiled. Raises what NumPy would for these shapes and dtypes."""
    if (handler := handler_for(call.function)) and handler.family == "searching":  # its tables cannot be split
        return None
    probe = _Probe()
    by_id = {id(proxy): probe.operand(proxy._geometry) for proxy in call.operands}
    operands = [by_id[id(proxy)] for proxy in call.operands]
    numbers = {id(operand._state): number for number, operand in enumerate(operands)}
    wanted: list[int] = []

    def described(result: Any) -> Any:
        if not issubclass(type(result), Traced):
            if issubclass(type(result), Proxy):  # such as `x[mask]`
                raise NeedsValues
            return result
        state = result._state
        if id(state) in numbers:
            return ResultArray(result._geometry, numbers[id(state)], None)
        wanted.append((probe.record(np.copy, (result,))._state if state.owner else state).number)
        return ResultArray(result._geometry, numbers.get(id(state.owner)), len(wanted) - 1)

    try:
        leaves: list[Any] = []
        outline = flatten(probe.apply(call.function, *call.filled(operands)), leaves)
        results, tape = list(map(described, leaves)), probe.tape
        translation = translate(Segment(tape, wanted, (), literals, {}, _MOST_STATEMENTS))
    except (NeedsValues, UnsupportedError):
        return None
    if any(row is not None for _, row in translation.results):
        return None
    graph = translation.graph.substitute({**input_sizes([each.shape for each in tape.inputs]), **translation.values})
    outputs = [len(graph.written) + place for place, _ in translation.results]
    for place, x in enumerate(results):
        if type(x) is ResultArray and x.output is not None:
            results[place] = x._replace(output=outputs[x.output])
    inputs: list[int | Array] = [numbers[id(state)] for state in probe.inputs]
    inputs += map(np.copy, Tables(translation, tape.data).filled(()))
    return TranslatedCall(decompose(graph), inputs, outline, results, tape.can_fail())
