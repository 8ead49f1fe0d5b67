"""Runs tapes as machine code. A tape finds its translation, which is an `Executable`, and that does the rest."""

from __future__ import annotations

import operator
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from fusewright.driver.compiler import Compiler
from fusewright.driver.executable import Binding, Executable
from fusewright.driver.pipeline import Planned
from fusewright.driver.specialization import classify
from fusewright.frontends.python.segments.exits import GiveUp
from fusewright.frontends.python.tape.tape import Given
from fusewright.frontends.python.tape.translation import Segment, Translation, input_sizes, translate
from fusewright.ir.types import Array
from fusewright.support.backups import Backup
from fusewright.support.bounded import Candidates
from fusewright.support.devices import host_alias
from fusewright.support.guard_program import GuardProgram, Slot
from fusewright.support.interpreter import is_from_a_signal
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Values
from fusewright.targets.common.aliasing import (
    NeedsAnotherTrace,
    Overlap,
    find_aliases,
    overlaps_itself,
    write_checks,
)
from fusewright.targets.lookup import target_for_arrays
from fusewright.targets.sizing.guards import GuardSet
from fusewright.targets.target import InlineLaunch

_MOST_TAPES = 256


class Tables:
    """The inputs that a tape's data fill. Those that hold none of the call's scalars are made only once."""

    def __init__(self, translation: Translation, data: Sequence[Any]) -> None:
        self._items = [([data[place] for place in places.flat], places.shape) for places in translation.tables]
        self._fixed = [None if Given in map(type, items) else _table(items, shape) for items, shape in self._items]

    def filled(self, scalars: Sequence[Any]) -> list[Array]:
        return [
            _table(_resolved(items, scalars), shape) if fixed is None else fixed
            for fixed, (items, shape) in zip(self._fixed, self._items, strict=True)
        ]

    def write(self, guards: GuardProgram, scalars: Sequence[object]) -> list[Array | Slot]:
        """As `filled`, for the slots of the scalars."""
        return [
            _write_table(guards, _resolved(items, scalars), shape) if fixed is None else fixed
            for fixed, (items, shape) in zip(self._fixed, self._items, strict=True)
        ]


def _write_table(guards: GuardProgram, items: list[object], shape: tuple[int, ...]) -> Slot:
    return guards.call(_table, guards.pack(items), shape) if shape else guards.scalar_array(items[0])


def _resolved(items: list[Any], scalars: Sequence[object]) -> list[object]:
    return [scalars[each.number] if type(each) is Given else each for each in items]


def _table(items: Sequence[object], shape: tuple[int, ...]) -> Array:
    if not shape:
        return np.asarray(items[0])
    table = np.array(items)
    return table.reshape(shape + table.shape[1:])


class TapeExecutable(Executable[Sequence[Array], "TapeBinding"]):
    """A translation. Its inputs are the tape's arrays, and then its tables."""

    def __init__(self, compiler: Compiler, translation: Translation) -> None:
        super().__init__(GuardSet(translation.guards, dims.varying_in(translation.values)))
        self._planner = compiler.planner(target_for_arrays(translation.device))
        self.translation, graph = translation, translation.graph
        self._array_count = len(graph.inputs) - len(translation.tables)
        nodes = set(graph.nodes) if graph.written else set()
        self.used = [place for place, node in enumerate(graph.inputs[: self._array_count]) if node in nodes]
        """The places of the arrays that a write must not overlap."""

    def signature(self, inputs: Sequence[Array]) -> Hashable:
        return tuple([(array.shape, array.strides) for array in inputs])

    def measure(self, inputs: Sequence[Array]) -> Values:
        return {**input_sizes([array.shape for array in inputs[: self._array_count]]), **self.translation.values}

    def specialize(self, inputs: Sequence[Array], sizes: Values) -> TapeBinding | None:
        translation, graph = self.translation, self.translation.graph
        orders = translation.memory_orders.for_call([array.strides for array in inputs[: self._array_count]], sizes)
        if orders is None:
            return None
        if any(overlaps_itself(inputs[place]) for place in graph.written):
            raise Overlap("cannot compile a write to an array whose elements share memory (pass a copy)")
        scalars = tuple(place for place in range(self._array_count, len(inputs)) if not inputs[place].shape)
        key, sizes = classify(graph, inputs, orders, sizes, scalars)
        planned = self._planner(key, sizes)
        return (TapeBinding if translation.flag is None else _WatchedBinding)(self, planned, sizes, inputs)


class TapeBinding(Binding[Planned]):
    """It also checks what a call writes, and picks the tape's values from the launch's results."""

    def __init__(self, executable: TapeExecutable, planned: Planned, sizes: Values, inputs: Sequence[Array]) -> None:
        self.executable, self.translation, self._used = executable, executable.translation, executable.used
        super().__init__(planned, sizes, self.translation.device)
        self.check = planned.target.write_check(inputs, self.translation.graph.written, self._used)
        self._has_rows = any(row is not None for _, row in self.translation.results)

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """The wanted values, perhaps with other arrays after them. The inputs must have passed `check`."""
        made = self.link()(inputs)
        return self._wanted(made) if self._has_rows else made

    def write(self, guards: GuardProgram, inputs: Sequence[Any], examples: Sequence[Array]) -> list[Slot]:
        """Have a guard program do what `check` and `run` do, for inputs with the geometry of the examples."""
        if not isinstance(launch := self.link(), InlineLaunch):
            guards.call(self.check, given := guards.pack(inputs), misses_on=(Overlap, NeedsAnotherTrace))
            values = guards.call(self.run if self._has_rows else launch, given)
            return [guards.call(operator.getitem, values, place) for place in range(len(self.translation.results))]
        written = self.translation.graph.written
        write_checks(guards, inputs, examples, written, self._used)
        made = launch.emit(guards, inputs)
        if self._has_rows:
            return [made[x] if row is None else guards.call(_row, made[x], row) for x, row in self.translation.results]
        return made

    def _wanted(self, made: Sequence[Array]) -> list[Array]:
        return [made[place] if row is None else _row(made[place], row) for place, row in self.translation.results]


class _WatchedBinding(TapeBinding):
    """Of a tape with traps. If NumPy might raise anything, it leaves its inputs as they were and raises `GiveUp`."""

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        assert self.translation.flag is not None
        launch = self.link()
        backup = Backup(inputs[place] for place in self.translation.graph.written)
        try:
            made = launch(inputs)
            if not made[self.translation.flag]:
                return self._wanted(made)
        except Exception as error:  # a warning may have been due before it
            if is_from_a_signal(error):
                raise
        backup.restore()
        raise GiveUp


def _row(array: Array, row: int) -> Array:
    return array[row, ...].copy("K")


class Executables:
    """One function's, by the tapes that they were translated from."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._by_tape: Candidates[Hashable, TapeExecutable] = Candidates(_MOST_TAPES)

    def bind(self, segment: Segment, arrays: Sequence[Array]) -> TapeBinding:
        """For a tape that was just recorded on these arrays."""

        def binding_of(executable: TapeExecutable) -> TapeBinding | None:
            return executable.bind(
                [*arrays, *Tables(executable.translation, segment.tape.data).filled(segment.scalars)]
            )

        key = segment.key()
        found = next(filter(None, map(binding_of, self._by_tape.get(key, ()))), None)
        found = found or binding_of(self._by_tape.add(key, TapeExecutable(self._compiler, translate(segment))))
        assert found
        return found


def aliases_among(written: Collection[int], *inputs: Array) -> dict[int, int]:
    """The inputs that are the same view as a written one. Like `written`, it has places among the inputs."""
    return find_aliases(list(map(host_alias, inputs)), written)
