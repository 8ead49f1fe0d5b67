"""Lowers as many steps of a graph as it can, from some step on, for the values that one run has by then.

It stops before an op that has no kernel, or one that needs the value of something that kernels have yet to compute.
Each dynamic extent of those values is a symbol, and so is each integer that decides a shape.

An extent of 1 would let everything around it specialize, and the next size would need new code. So it is first traced
as if it were larger. If the guards of that trace hold for 1 too, it serves all sizes. Likewise the length of a
decoder's empty cache is first left a symbol, so that the trace of its prompt serves its steps.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Hashable, Iterable, Iterator, Set
from typing import Any, NamedTuple

import numpy as np

from fusewright.errors import InputError
from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.facts import SizeTensor
from fusewright.frontends.onnx.nodes import Part
from fusewright.frontends.onnx.operator import Operator, op_of
from fusewright.frontends.onnx.ops.control import If
from fusewright.frontends.onnx.ops.creation import ShapeOf
from fusewright.frontends.onnx.ops.slicing import FAR
from fusewright.frontends.onnx.session.appending import LikeCaches, append_in_place, find_caches
from fusewright.frontends.onnx.session.carrying import NeedsValue
from fusewright.frontends.onnx.session.control_flow import LOWERINGS
from fusewright.frontends.onnx.session.executable import (
    MAY_ASSUME,
    CacheForm,
    Environment,
    KnownForm,
    ModelTrace,
    elements_of,
    forms_of,
)
from fusewright.frontends.onnx.session.host import HostStep
from fusewright.frontends.onnx.session.scopes import GraphScope, MustSpecialize, TraceState, are_few_integers
from fusewright.frontends.onnx.session.versioning import versioned_attention
from fusewright.frontends.onnx.session.weights import LoadedGraph, kernels_hold
from fusewright.ir.graph import Graph
from fusewright.ir.node import Input, Node
from fusewright.ir.types import Array, TensorType
from fusewright.ops.loops import unrolled_loops
from fusewright.ops.lowering import NotLowered, last_check
from fusewright.ops.memory import Empty
from fusewright.ops.products import WHOLE
from fusewright.ops.tensor import Tensor
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape, Values
from fusewright.symbolic.sizes import Guard, PredicateGuard
from fusewright.targets.sizing.guards import GuardSet
from fusewright.targets.sizing.writer import SizeWriter

_SUPPOSED_EXTENT = 11  # no usual constant of a model, with which it might be found equal
_PROBED_EXTENTS = 1, 2, 7, 32, 33, 96
_MOST_ELEMENTS = 1 << 44  # no machine has the memory, and offsets in bytes stay far from overflow


class TraceAttempt(NamedTuple):
    trace: ModelTrace
    supposed: Values | None
    """The sizes that it was traced on, unless they are the run's own."""
    probes: list[Values]
    """Other sizes that it serves, and that its plan should."""


def traces(loaded: LoadedGraph, start: int, values: Environment) -> Iterator[TraceAttempt]:
    """Traces to try on these values, the most general first. The last has supposed nothing, so it serves them."""
    specialized: set[str] = set()
    while True:
        tracer = _ModelTracer(loaded, values, specialized)
        supposed, empty = tracer.shared.supposed, tracer.shared.maybe_empty
        try:
            traced = tracer.run(start)
        except MustSpecialize as verdict:
            specialized |= tracer.named_like(verdict.args[0])
            continue
        except (InputError, MemoryError):
            if not (supposed or empty):
                raise
        else:
            if not ((supposed or empty) and traced.on_host and traced.on_host.op.has_kernel):  # it may have one then
                yield TraceAttempt(traced, tracer.sizes.values if supposed else None, list(tracer.probes(traced)))
            if not (supposed or empty):
                return
        lengths = {x for x in supposed if not x.endswith("_0")}  # a batch goes last
        specialized |= tracer.named_like(lengths or dims.symbols(*empty) or supposed)


class _ModelTracer(GraphScope):
    def __init__(self, loaded: LoadedGraph, values: Environment, specialized: Container[str]) -> None:
        """The extents that are `specialized` stay 0 or 1 if they are."""
        super().__init__(loaded, TraceState(LOWERINGS), checks=[], carrier=None)
        self._values, self._specialized = values, specialized
        self._may_append = MAY_ASSUME in values and loaded.weights.tile != WHOLE  # a GPU would write to its own copy
        self._sizes_by_name: dict[str, Dim] = {}
        self._extents: list[str] = []
        self._elements: list[str] = []
        self._measured: dict[Node, Tensor | None] = {}
        self._inspected: dict[Node, Any] = {}
        self._symbols: dict[Hashable, Dim] = {}
        """By value, for elements; by what the model calls it and its value, for extents."""

    def run(self, start: int) -> ModelTrace:
        steps, end, ends_on_host = self.loaded.steps, start, False
        try:
            for end in range(start, len(steps)):
                self.lower(steps[end])
            end = len(steps)
        except (NotLowered, NeedsValue) as reason:
            ends_on_host = isinstance(reason, NotLowered) or end == start
        live = {x: self.lowered[x] for x in steps[start:end] if self.loaded.last_read.get(x, -1) >= end}
        known = {node: x if isinstance(x, SizeTensor) else x.node.type for node, x in live.items() if not _is_data(x)}
        results = {node: x.node for node, x in live.items() if node not in known}
        fed = {x.node: node for node, x in self._measured.items() if x is not None}
        caches = self._caches(fed, results)
        presents = {past: present for each in caches for past, present in each.presents.items()}
        read = {x for step in steps[start:end] if not isinstance(step.op, ShapeOf) for x in step.inputs}
        self._specialize_if_empty(x for x, node in fed.items() if node in read and x not in presents)
        named = {x: node for node, x in results.items() if node in self.loaded.graph.outputs}
        results = {named[x]: x for x in presents.values()} | results
        # Checks come before the others, so that each runs as soon as it can, and its operands need not be kept.
        outputs = [*results.values()]
        outputs[len(presents) : len(presents)] = last_check(self.checks)
        needed = set(Graph((), tuple(outputs)).nodes)
        arguments = {fed[x]: x for x in (*presents, *fed) if x in needed}
        graph = Graph(tuple(arguments.values()), tuple(outputs), origins=self.shared.origins)
        measured, inspected = tuple(self._measured), tuple(self._inspected)
        on_host = self._host_step(end) if ends_on_host else None
        end += 1 + len(on_host.parts) if on_host else 0
        self._guard_memory(graph)
        trip_counts = self.shared.trip_counts | {each.counter: each.trip_count for each in unrolled_loops(graph)}
        in_loops = dict.fromkeys(each for each in self.sizes.guards if not _symbols_in(each).isdisjoint(trip_counts))
        graph = self._for_caches(graph, caches)
        numbers = SizeWriter({})
        numbers.emit(map(numbers.size, trip_counts.values()))
        numbers.emit(numbers.size(size) for of in known.values() for size in (*of.shape, *getattr(of, "contents", ())))
        numbers.emit(numbers.size(each.length) for each in caches)
        return ModelTrace(
            start=start,
            end=end,
            measured=measured,
            inspected=inspected,
            forms=forms_of(measured, inspected, self._values),
            symbols=(*self._extents, *self._elements),
            guards=GuardSet([each for each in self.sizes.guards if each not in in_loops], {}),
            counters=tuple(trip_counts),
            iteration_guards=GuardSet(in_loops, dict.fromkeys(trip_counts, 1)),
            known={node: KnownForm(x.dtype, x.rank, len(getattr(x, "contents", ()))) for node, x in known.items()},
            caches=tuple(CacheForm(tuple(map(fed.__getitem__, x.presents)), x.axis, x.room) for x in caches),
            numbers=numbers.finished(),
            graph=graph,
            arguments=tuple(arguments),
            results=tuple(results),
            on_host=on_host,
            dying=self.loaded.dying_between(start, end),
        )

    def _caches(self, fed: dict[Node, Node], results: dict[Node, Node]) -> list[LikeCaches]:
        graph = self.loaded.graph
        inputs = (x for x, node in fed.items() if self._may_append and node in graph.inputs)
        caches = find_caches(inputs, (x for node, x in results.items() if node in graph.outputs), self.sizes)
        self.sizes.values |= {each.room: _SUPPOSED_EXTENT for each in caches}
        return caches

    def _for_caches(self, graph: Graph, caches: list[LikeCaches]) -> Graph:
        """Kernels cannot take an empty array, so a cache that may be one must be read only through its buffer.

        Attention that is not given a version for one query is guarded against it.
        """
        versioned: Container[Node] = ()
        if caches:
            factors = {node: each for node, each in self.shared.factors.items() if node in self.shared.queries}
            graph, versioned = versioned_attention(graph, factors)
            graph = append_in_place(graph, caches)
        for queries in (each for node, each in self.shared.queries.items() if node not in versioned):
            self.sizes.guard_nonnegative(dims.product(map(dims.symbol, queries)) - 2)
        self._specialize_if_empty((*graph.inputs, *graph.nodes))
        return graph

    def _specialize_if_empty(self, nodes: Iterable[Node]) -> None:
        """An op that has a case for empty operands does not see that a symbol is 0."""
        empty = self.shared.maybe_empty
        if empty and any(not empty.isdisjoint(node.shape) for node in nodes):
            raise MustSpecialize(dims.symbols(*empty))

    def _may_be_a_cache(self, node: Node) -> bool:
        """Whether its elements are read only by steps that give outputs, and that can take an empty tensor."""
        return self._may_append and node in self.loaded.graph.inputs and node not in self._read_within

    @functools.cached_property
    def _read_within(self) -> set[Node]:
        givers = (x.inputs[0] if isinstance(x.op, Part) else x for x in self.loaded.graph.outputs)
        last = {x for x in givers if isinstance(x.op, Operator) and (x.op.takes_empty or isinstance(x.op, If))}
        inner = (x for x in self.loaded.steps if not (x in last or isinstance(x.op, ShapeOf)))
        return {operand for step in inner for operand in step.inputs}

    def probes(self, traced: ModelTrace) -> Iterator[Values]:
        """Sizes that its plan should serve: those that it was traced on, and some with all the symbols equal.

        A past is longer, since a step has to follow a prompt.
        """
        free = dims.symbols(*self._sizes_by_name.values())
        pasts = dims.symbols(*(x.shape[each.axis] for each in traced.caches for x in map(self.operand, each.pasts)))
        solutions = _solutions(self.sizes.guards, free) if pasts else {}
        yield self.sizes.values
        for extent in _PROBED_EXTENTS if free else ():
            values = dict.fromkeys(free, extent) | dict.fromkeys(pasts, 3 * extent)
            for name, solution in solutions.items():
                values[name] = dims.evaluate(solution, values)
            sizes = {name: dims.evaluate(size, values) for name, size in self._sizes_by_name.items()}
            sizes |= {each.room: extent - 1 for each in traced.caches}
            if traced.guards.hold(sizes):
                counts = traced.numbers.words(sizes).tolist()
                yield sizes | {name: np.arange(count) for name, count in zip(traced.counters, counts, strict=False)}

    def named_like(self, symbols: Container[str]) -> set[str]:
        """The extents that these symbols stand for."""
        return {name for name, size in self._sizes_by_name.items() if dims.symbol_name(size) in symbols}

    def _guard_memory(self, graph: Graph) -> None:
        for shape in dict.fromkeys(node.shape for node in graph.nodes):
            if not self.sizes.guard_nonnegative(_MOST_ELEMENTS - dims.product(shape)):
                raise MemoryError(f"the model would make a tensor of the shape {list(self.sizes.peek_shape(shape))}")

    def _host_step(self, place: int) -> HostStep:
        node, parts = self.loaded.steps[place], dict[Node, int]()
        for later in self.loaded.steps[place + 1 :]:
            if not isinstance(later.op, Part):
                break
            parts[later] = later.op.place
        op = op_of(node)
        operands = enumerate(op.operands(node.inputs))
        packed = {n: x for n, x in operands if x not in self._values and x not in self.lowered}
        return HostStep(place, self.loaded.label(node), op, node.type, node.inputs, packed, node, parts)

    # What earlier steps of the run have left

    def _from_outside(self, node: Node, by_value: bool) -> Any:
        if node not in self._values:
            raise NotLowered
        value = self._values[node]
        is_held = type(value) is np.ndarray and kernels_hold(value.dtype)
        if node not in self._measured:
            names = [f"n{len(self._measured)}_{axis}" for axis in range(value.ndim if type(value) is np.ndarray else 0)]
            self._extents += names
            self._measured[node] = self._argument(node, value, names) if is_held else None
        if not is_held:
            raise NotLowered
        return self._by_value(node, value) if by_value else self._measured[node]

    def _is_size_outside(self, node: Node, may_inspect: bool) -> bool:
        if not (may_inspect and node in self._values):
            return False
        self.operand(node)  # the answer depends on its dtype and shape
        return are_few_integers(self._values[node])

    def _may_assume(self) -> bool:
        return self._may_append and self.sizes.pin(*self.elements(MAY_ASSUME)) == 1

    def _argument(self, node: Node, value: Array, names: list[str]) -> Tensor:
        """Equal extents that are named alike share a symbol. Code is specialized on fixed ones, and mostly on 0."""
        declared: Shape = facts.shape_if_known(node.type) or ()
        shape = []
        for axis, (name, extent) in enumerate(zip(names, value.shape, strict=True)):
            meaning = facts.by_names(declared[axis]) if len(declared) == value.ndim else dims.symbol(name)
            is_supposed = extent == 1 and not isinstance(meaning, int) and name not in self._specialized
            extent = _SUPPOSED_EXTENT if is_supposed else extent
            is_open = extent == 0 and name not in self._specialized and self._may_be_a_cache(node)
            key = "empty" if is_open else (meaning, extent, is_supposed)  # exporters may name each cache's length apart
            shape.append(size := self._size(name, extent, extent == meaning, key, is_open))
            if is_supposed:
                self.shared.supposed |= dims.symbols(size)
            elif size == dims.symbol(name):
                self._symbols.setdefault(extent, size)
        return Tensor.of(Input(f"value{len(self._measured)}", TensorType(value.dtype, tuple(shape))))

    def _by_value(self, node: Node, value: Array) -> Any:
        if node not in self._inspected:
            if value.size > facts.MOST_CONTENTS:
                raise NotLowered
            argument = self._measured[node]
            assert argument is not None
            if supposed := dims.symbols(*argument.shape) & self.shared.supposed:
                raise MustSpecialize(supposed)
            shape, is_float = tuple(map(self.sizes.pin, argument.shape)), value.dtype.kind == "f"
            elements = {f"e{len(self._inspected)}_{place}": x for place, x in enumerate(elements_of(value))}
            self._elements += elements
            by_chance = bool(self.shared.maybe_empty)  # with an empty past, a total length equals that of the prompt
            contents = tuple(self._size(n, x, is_float or x >= FAR, n if by_chance else x) for n, x in elements.items())
            self._inspected[node] = value.copy() if is_float else SizeTensor(value.dtype, shape, contents)
        return self._inspected[node]

    def _size(self, name: str, value: int, is_fixed: bool, key: Hashable, may_be_zero: bool = False) -> Dim:
        self.sizes.values[name], own = value, dims.symbol(name)
        is_fixed = is_fixed or (value < 2 and not may_be_zero)
        size = self._sizes_by_name[name] = value if is_fixed else self._symbols.setdefault(key, own)
        if size == own and may_be_zero:
            self.shared.maybe_empty.add(own)
        elif size == own:
            self.sizes.guard_nonnegative(own - 1)
        else:
            self.sizes.guard_equal(own, size)
        return size


def _solutions(guards: Iterable[Guard | PredicateGuard], free: Set[str]) -> dict[str, Dim]:
    """The symbols that must be a constant, as a head's size is, or the sum of others, as a mask's length is."""
    solutions = {}
    for size in (x.size for x in guards if isinstance(x, Guard) and x.is_zero and dims.symbols(x.size) <= free):
        for name in dims.symbols(size):
            others = dims.symbol(name) - size * dims.coefficient(size, name)
            if dims.is_nonnegative(others) and not dims.symbol_name(others) and name not in dims.symbols(others):
                solutions[name] = others
    return solutions


def _symbols_in(guard: Guard | PredicateGuard) -> frozenset[str]:
    if isinstance(guard, Guard):
        return dims.symbols(guard.size)
    return frozenset().union(*(each.symbols for each in guard.operands))


def _is_data(x: Tensor | SizeTensor) -> bool:
    return isinstance(x, Tensor) and not (isinstance(x.node.op, Empty) and 0 in x.shape)
