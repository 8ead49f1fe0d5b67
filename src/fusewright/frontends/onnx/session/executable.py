"""A trace of a model, and the way from a run's values to its launch. None of this needs the compiler."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from fusewright.driver.executable import Binding, Compiled, Executable
from fusewright.frontends.onnx.session.growing import Growth, is_cache, spare_rows
from fusewright.ir.node import Input, Node
from fusewright.ir.types import Array, DType, TensorType
from fusewright.support.records import immutable
from fusewright.symbolic.dims import Values
from fusewright.targets.sizing.guards import GuardSet
from fusewright.targets.sizing.program import SizeProgram

if TYPE_CHECKING:
    from fusewright.frontends.onnx.session.host import HostStep
    from fusewright.ir.graph import Graph
    from fusewright.targets.target import Launch

Environment: TypeAlias = "Mapping[Node, Any]"
"""The values that a run has so far. The nodes only name them, so a deserialized program has numbers in their place."""

MAY_ASSUME = Node(Input("whether ops may assume", TensorType(np.dtype(bool), ())))
"""A value that the main graph has beside its inputs. A trace that would assume something of its data inspects it."""


class KnownForm(NamedTuple):
    """A result that needs no kernel: some sizes, or a tensor that is empty."""

    dtype: DType
    rank: int
    elements: int


class CacheForm(NamedTuple):
    """Caches of one shape, to which a trace appends."""

    pasts: tuple[Node, ...]
    axis: int
    room: str
    """The symbol for the spare rows of their buffers."""

    def are_fed_back(self, values: Environment) -> bool:
        return all(map(is_cache, map(values.__getitem__, self.pasts)))


@immutable(eq=False)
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
    symbols: tuple[str, ...]
    """For all those extents, and then all those elements."""
    guards: GuardSet
    counters: tuple[str, ...]
    """The induction variables of the graph's loops."""
    iteration_guards: GuardSet
    """Those that name a counter. It is given values only once the other guards have bounded its trip count."""
    known: Mapping[Node, KnownForm]
    caches: tuple[CacheForm, ...]
    """Their pasts are the first arguments, and their presents the first results."""
    numbers: SizeProgram
    """Emits the trip counts, the shape and the elements of each known result, and the new lengths of the caches."""
    graph: Graph
    """A deserialized trace has none."""
    arguments: tuple[Node, ...]
    results: tuple[Node, ...]
    """What the graph's inputs and outputs stand for."""
    on_host: HostStep | None
    """Its last step, if that is left to its reference."""
    dying: Sequence[Node]
    """The values that nothing reads afterwards."""


@immutable(eq=False)
class TraceBinding:
    trace: ModelTrace
    sizes: Values
    known: Mapping[Node, Array]
    growths: Sequence[Growth] = ()
    launch: Launch | None = None
    """None if the trace has nothing for kernels to do."""
    planned: Any = None
    """The launch's plan, which is `Planned` unless it was deserialized."""


class ModelExecutable(Executable[Environment, TraceBinding]):
    most_bindings = 256

    def __init__(self, trace: ModelTrace, plan_for: Callable[[Values], Compiled | None] | None) -> None:
        """`plan_for` gives a plan whose guards hold, if it can. A trace that has no kernels needs none."""
        super().__init__(trace.guards)
        self.trace, self._plan_for = trace, plan_for

    def signature(self, inputs: Environment) -> Hashable:
        shapes = [(x.shape, x.dtype) if type(x := inputs[n]) is np.ndarray else None for n in self.trace.measured]
        contents = [x.tobytes() if type(x := inputs[n]) is np.ndarray else None for n in self.trace.inspected]
        return *shapes, *contents, *(each.are_fed_back(inputs) for each in self.trace.caches)

    def measure(self, inputs: Environment) -> Values | None:
        trace = self.trace
        if trace.forms != forms_of(trace.measured, trace.inspected, inputs):
            return None
        numbers = [x.shape for x in map(inputs.__getitem__, trace.measured) if type(x) is np.ndarray]
        numbers += [elements_of(inputs[node]) for node in trace.inspected]
        return dict(zip(trace.symbols, itertools.chain.from_iterable(numbers), strict=True))

    def specialize(self, inputs: Environment, sizes: Values) -> TraceBinding | None:
        trace = self.trace
        numbers = iter(trace.numbers.words(sizes).tolist() if trace.counters or trace.known or trace.caches else ())
        if trace.counters:
            sizes = {**sizes, **{name: np.arange(next(numbers)) for name in trace.counters}}
            if not trace.iteration_guards.hold(sizes):
                return None
        known = {node: _known_array(form, numbers) for node, form in trace.known.items()}
        if not self._plan_for:
            return TraceBinding(trace, sizes, known)
        growths = []
        for each, length in zip(trace.caches, numbers, strict=True):
            growths.append(Growth(len(each.pasts), each.axis, length, spare_rows(length) * each.are_fed_back(inputs)))
            sizes = {**sizes, each.room: growths[-1].room}
        if (planned := self._plan_for(sizes)) is None:
            return None
        return TraceBinding(trace, sizes, known, growths, Binding(planned, sizes).link(), planned)


def forms_of(measured: Sequence[Node], inspected: Sequence[Node], values: Environment) -> Hashable:
    ranks = [(x.ndim, x.dtype) if type(x) is np.ndarray else None for x in map(values.__getitem__, measured)]
    return *ranks, *(getattr(values[node], "shape", None) for node in inspected)


def elements_of(value: Array) -> list[int]:
    """A float counts by its bits."""
    integers = value.view(f"i{value.itemsize}") if value.dtype.kind == "f" else value
    return list(map(int, integers.ravel().tolist()))


def _known_array(form: KnownForm, numbers: Iterable[int]) -> Array:
    shape, elements = (list(itertools.islice(numbers, count)) for count in (form.rank, form.elements))
    array = np.array(elements, np.int64).astype(form.dtype).reshape(shape)
    array.flags.writeable = False
    return array
