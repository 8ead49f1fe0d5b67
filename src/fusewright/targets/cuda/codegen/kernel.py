"""Writes one stage as a CUDA kernel, for a given mapping of its loops to threads."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Hashable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.kernel.builder import INT, State, Value, lesser
from fusewright.kernel.expr import NOWHERE, Buffer, ConcurrentStore, Load, ScanExpr, Store, TableRef
from fusewright.kernel.loops import ForLoop, Stage, accesses, overwrites_loads
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim
from fusewright.targets.common.chains import LaneTable
from fusewright.targets.common.emitter import StageEmitter, split_state
from fusewright.targets.cuda.codegen.c import CFunction
from fusewright.targets.cuda.codegen.elements import Elements, KernelParameters, fragment_key, type_in_memory
from fusewright.targets.cuda.codegen.mapping import TILE, Fragment, ThreadMapping, crossing_loads, point_body
from fusewright.targets.cuda.codegen.thread_group import ThreadGroup

NAME = "fused_kernel"
_MOST_WORDS = 4095  # CUDA's limit on the parameters of a kernel


class KernelSource(NamedTuple):
    text: str
    """It names no size, so it identifies the code."""
    helpers: dict[str, str]
    parameters: list[Hashable]
    points: Dim
    rows: dict[Buffer, Dim]
    """How many bytes of each one block needs in the arena."""


class _Active(NamedTuple):
    """The threads that execute a statement."""

    are_uniform: bool = True
    """Whether all the members of a group are doing the same."""
    predicates: State = ()
    """What must hold for a thread to store anything."""


def write_kernel(stage: Stage, threads: ThreadMapping, numbers: Collection[Buffer] = ()) -> KernelSource:
    """`numbers` are the inputs of one element that the host passes by value."""
    return _KernelEmitter(stage, threads, numbers).write()


class _KernelEmitter(StageEmitter[_Active]):
    _f: CFunction

    def __init__(self, stage: Stage, threads: ThreadMapping, numbers: Collection[Buffer]) -> None:
        super().__init__(CFunction({}))
        self._threads, self._sweeps, self._body = threads, dict(threads.sweeps), point_body(stage)
        self._parameters = KernelParameters(self._f, stage, INT if threads.has_long_indices else np.dtype(np.int32))
        self._group = ThreadGroup(self._f, threads, self._parameters.dtype)
        self._elements = Elements(self._parameters, self._group, stage, set(numbers), self._counters)
        self._shares_memory = self._sweeps and (self._elements.row_bytes or overwrites_loads(accesses(stage.body)))

    def write(self) -> KernelSource:
        f, threads, parameters = self._f, self._threads, self._parameters
        points = dims.product(each.how_many(loop.axis.extent) for loop, each in threads.fragments.items())
        first, stride = (f.emit(parameters.dtype, x) * threads.groups_per_block for x in ("blockIdx.x", "gridDim.x"))
        f.count(first, parameters.size(points), stride, functools.partial(self._points, parameters.size(points)))
        words = len(parameters.wanted) or 1
        if words > _MOST_WORDS:
            raise UnsupportedError(f"cannot compile a GPU kernel that reads more than {_MOST_WORDS:,} places")
        header = f'extern "C" __global__ void __launch_bounds__({threads.block}) {NAME}(const Words<{words}> words)'
        return KernelSource(f.text(header), f.helpers, parameters.wanted, points, self._elements.row_bytes)

    # Points

    def _points(self, count: Value, first: Value, state: State) -> State:
        """One iteration of the grid-stride loop, in which each group of the block takes a point."""
        point = first + self._group.number
        if self._threads.is_by_rows:
            return self._f.branch(point < count, lambda: self._point(point, _Active()))
        # A group that has no point must still come to the block's barriers.
        return self._point(lesser(count - 1, point), _Active(predicates=(point < count,)))

    def _point(self, number: Value, active: _Active) -> State:
        threads, rest = self._threads, number.as_unsigned()
        for loop, fragment in reversed(threads.fragments.items()):
            count = self._parameters.size(fragment.how_many(loop.axis.extent)).as_unsigned()
            own, rest = (rest, rest) if loop is threads.points[0] else (rest % count, rest / count)
            self._counters[loop.axis.name] = fragment.first_iteration(own.as_signed())
        if threads.across:
            self._transposed(threads.across, threads.points[-1])
        elif threads.fragment.width > 1:
            along = ForLoop(threads.points[-1].axis, self._body)
            self._fragment(along, threads.fragment, active, self._counters[along.axis.name], ())
        else:
            self._block(self._body, active)
        return ()

    def _transposed(self, across: ForLoop, along: ForLoop) -> None:
        """A square of points. It is read with the threads along one side, and computed with them along the other."""
        f, corner = self._f, dict(self._counters)
        far, near = self._group.rank / TILE, self._group.rank % TILE
        loads = [each.form for each in crossing_loads(self._body, across, along) if isinstance(each.form, Load)]
        # The spare column puts the elements of a column in different banks.
        tiles = {x: f.declare("tile", f"__shared__ {type_in_memory(x)} {{}}[{TILE}][{TILE + 1}]") for x in loads}
        lines = self._group.size // TILE

        def visit(is_reading: bool, step: Value, state: State) -> State:
            line = step * lines + far
            offsets = {across: near, along: line} if is_reading else {across: line, along: near}
            self._counters |= {loop.axis.name: corner[loop.axis.name] + offset for loop, offset in offsets.items()}
            inside = [self._counters[loop.axis.name] < self._elements.index(loop.axis.extent) for loop in offsets]
            cells = {x: f"{tile}[{offsets[along].text}][{offsets[across].text}]" for x, tile in tiles.items()}
            with f.block(f"if ({(inside[0] & inside[1]).text})"):
                if is_reading:
                    for load, cell in cells.items():
                        f.statement(f"{cell} = {self._elements.place(load)};")
                else:
                    with self._elements.having({fragment_key(load): cell for load, cell in cells.items()}):
                        self._block(self._body, _Active(are_uniform=False))
            return state

        for is_reading in (True, False):
            f.unrolled(TILE // lines, near.dtype, functools.partial(visit, is_reading))
            self._group.barrier()

    # Statements

    def _index(self, index: Dim, active: _Active) -> Value:
        return self._elements.index(index)

    def _load(self, load: Load, offsets: State, active: _Active) -> Value:
        return self._elements.load(load, offsets)

    def _table(self, table: TableRef, active: _Active) -> list[LaneTable]:
        f, address = self._f, self._parameters.address(table, self._counters)
        return [LaneTable(f, table.buffer.dtype, address, f.constant(0), self._parameters.size(table.stride).cast(INT))]

    def _store(self, store: Store, value: Value, offsets: State, active: _Active) -> None:
        predicates = [*active.predicates]
        predicates += [self._counters[loop.axis.name] == 0 for loop in self._elements.loops_beside(store)]
        if active.are_uniform and self._group.size > 1:
            self._order_memory(active)
            predicates.append(self._group.rank == 0)
        if isinstance(store, ConcurrentStore):
            predicates.append(offsets[0] != NOWHERE)
        is_atomic = isinstance(store, ConcurrentStore) and store.keeps_greatest
        with self._f.block(f"if ({functools.reduce(operator.and_, predicates).text})") if predicates else nullcontext():
            place = self._elements.place(store, offsets)
            self._f.statement(f"atomicMax(&{place}, {value.text});" if is_atomic else f"{place} = {value.text};")

    def _scan(self, scan: ScanExpr, state: State, item: State) -> tuple[Value, State]:
        if not any(loop.axis == scan.axis for loop in self._sweeps):
            return super()._scan(scan, state, item)
        (value,), state = self._group.scan(state, item[:1], scan.reducer.merge)
        return value, state

    def _order_memory(self, active: _Active) -> None:
        """One member may be about to load what another has stored, or to replace what another has yet to load."""
        if self._shares_memory and active.are_uniform:
            self._group.barrier()

    # Loops

    def _loop(self, loop: ForLoop, active: _Active) -> State:
        stop = self._elements.index(loop.axis.extent)
        self._order_memory(active)
        if loop in self._sweeps:
            shares = split_state(loop, self._sweep(loop, stop, active._replace(are_uniform=False)))
            pairs = zip(loop.accumulators, shares, strict=True)
            state = tuple(value for each, own in pairs for value in self._group.reduce(own, each.reducer.merge))
        else:
            state = self._for(loop, stop.like(0), stop, 1, self._iteration(loop, active), self._initial_state(loop))
        self._order_memory(active)
        return state

    def _sweep(self, loop: ForLoop, stop: Value, active: _Active) -> State:
        """This member's share of the iterations."""
        f, group, sweep, initial = self._f, self._group, self._sweeps[loop], self._initial_state(loop)
        fragment = functools.partial(self._fragment, loop, sweep.fragment, active)
        own, stride = sweep.fragment.first_iteration(group.rank), group.size * sweep.fragment.width

        def in_lockstep(first: Value, state: State) -> State:
            """Members past the end take part in the scan too, which changes nothing before them."""
            in_range = active._replace(predicates=(*active.predicates, first + group.rank < stop))
            return self._iteration(loop, in_range)(lesser(stop - 1, first + group.rank), state)

        def for_each_slot(step: Callable[[Value, State, Value], State], state: State) -> State:
            def one(slot: Value, state: State) -> State:
                self._counters[loop.axis.name] = first = slot * stride + own
                return f.branch(first < stop, lambda: step(first, state, slot), state)

            return f.unrolled(sweep.kept, stop.dtype, one, state)

        def fill(first: Value, state: State, slot: Value) -> State:
            for load in loads:
                self._elements.fill(load, loop.axis, sweep.fragment, slot)
            return state

        if loop.scans:
            return f.count(stop.like(0), stop, group.size, in_lockstep, initial)
        if not sweep.kept:
            body = fragment if sweep.fragment.width > 1 else self._iteration(loop, active)
            return self._long_for(loop, own, stop, stride, body, initial)
        if loads := self._elements.keep(loop, sweep):  # all at once, so that they overlap
            for_each_slot(fill, ())
        return for_each_slot(fragment, initial)

    def _fragment(
        self, loop: ForLoop, shape: Fragment, active: _Active, first: Value, state: State, slot: Value | None = None
    ) -> State:
        """Several iterations, between all their loads and all their stores."""
        self._counters[loop.axis.name], apart = first, shape.apart
        count, body = self._elements.index(loop.axis.extent) - first, self._iteration(loop, active)

        def one(lane: Value, state: State) -> State:
            with self._elements.having({key: f"{name}.at[{lane.text}]" for key, name in names.items()}):
                return self._f.branch(lane * apart < count, lambda: body(first + lane * apart, state), state)

        with self._elements.in_fragments(loop.body, loop.axis, shape, slot) as names:
            return self._f.unrolled(shape.width, first.dtype, one, state)
