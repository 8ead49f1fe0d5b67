"""Writes one stage as an LLVM function that does one task: a box of the stage's parallel loops.

The code names no size and holds no address. All come from the stage's row of the launch table, so its text
identifies it. A vector loop takes two or four registers' worth of lanes as one wide vector, which LLVM splits into
interleaved chains, and masks its tail.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable
from typing import NamedTuple

from fusewright.kernel import expr
from fusewright.kernel.builder import BOOL, BYTE, INT, POINTER, LoopBody, State, Value, lesser, select
from fusewright.kernel.expr import Axis, Buffer, Expr, Load, Store, TableRef
from fusewright.kernel.loops import (
    ForLoop,
    Microkernel,
    Stage,
    Statement,
    accesses,
    loops_in,
    microkernels_in,
    statements,
)
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim
from fusewright.targets.common.chains import LaneTable
from fusewright.targets.common.emitter import CountedLoop, StageEmitter, split_state
from fusewright.targets.common.parameters import ArrayOf, OffsetOf, Parameters
from fusewright.targets.cpu.codegen import vector_memory
from fusewright.targets.cpu.codegen.llvm import Function, Module
from fusewright.targets.cpu.codegen.microkernel import call_microkernel, prefetch_for_epilogue
from fusewright.targets.cpu.codegen.safe_points import SafePoints, loops_that_poll
from fusewright.targets.cpu.codegen.skipping import Arms, is_hit, is_search, reduced_mask, skippable_arms
from fusewright.targets.cpu.codegen.templates import is_static
from fusewright.targets.cpu.codegen.vector_memory import CACHE_LINE, Lanes
from fusewright.targets.cpu.codegen.vectorization import InterleavedGroup, choose_vectors, interleaved_groups

FRACTION_BITS = 24

_SIGNATURE = (POINTER, POINTER, INT, INT, POINTER)
"""The call's arrays, the stage's parameters, the task's number, the thread's, and its state for `SafePoints`."""

_ONE_LANE = Lanes(1)
_WORD = 64  # bits
_MOST_STRENGTH_REDUCED = 4  # accesses; the search grows steeply with them, and what it saves counts ever less
_LARGEST_DISPLACEMENT = 1 << 24  # between the tables of two lanes, if it is to be part of an instruction


class PiecesOf(NamedTuple):
    """Into how many even pieces the tasks cut a grid axis."""

    axis: Axis


class LengthOfPiece(NamedTuple):
    """In units of the axis's multiple, as a fixed-point number, rounded up. It spares each task two divisions."""

    axis: Axis


class ThreadStride(NamedTuple):
    """The distance between the rows of one thread and those of the next."""


class _TaskParameters(Parameters):
    _f: Function

    def __init__(self, f: Function, stage: Stage) -> None:
        super().__init__(f, stage)
        self._arrays, self._table, self.task, self._thread, self.poll = f.parameters

    def _word(self, number: int) -> Value:
        return self._f.load_word(self._table, number)

    def _address_of(self, place: OffsetOf) -> Value:
        f, array, offset = self._f, self.read(ArrayOf(place.buffer)), self.read(place)
        stride = self.read(ThreadStride()) if place.buffer.kind == "row" else f.constant(0)
        with f.prologue():
            return f.advance(f.load_word(self._arrays, array, POINTER), offset + stride * self._thread, BYTE)


class Interface(NamedTuple):
    """What launching a stage's code takes."""

    parameters: list[Hashable]
    grid: dict[Axis, int]
    """The axes that tasks may divide, each with the number that a piece must be a multiple of."""
    rows: dict[Buffer, Dim]
    """Each row's size in bytes."""


def write_stage(module: Module, stage: Stage, is_cold: bool = False) -> tuple[Function, Interface]:
    f = Function(module, _SIGNATURE, None, is_cold)
    return f, _TaskEmitter(f, stage).write()


class _TaskEmitter(StageEmitter[Lanes]):
    _f: Function

    def __init__(self, f: Function, stage: Stage) -> None:
        super().__init__(f)
        self._stage, self._parameters = stage, _TaskParameters(f, stage)
        self._vectors = choose_vectors(stage, f.module.target)
        self._safe_points, self._polling = SafePoints(f, self._parameters.poll), loops_that_poll(stage)
        self._microkernels = microkernels_in(stage.body)
        self._accumulated = {x for loop in loops_in(stage.body) for each in loop.accumulators for x in each.item}
        self._bounds: dict[ForLoop, tuple[Value, Value]] = {}  # this task's part of each parallel loop
        self._along = ""  # the axis that the lanes now lie along
        self._inside: tuple[Axis, ...] = ()  # the loops within that axis's
        self._streams = [
            each
            for loop, vectors in self._vectors.items()
            for each in (loop.body if f.module.target.is_x86 and not loop.accumulators else ())
            if isinstance(each, Store) and each.streams and vectors.width * each.buffer.dtype.itemsize >= CACHE_LINE
        ]
        # A row that is filled inside a vector loop holds a whole vector for each of its elements.
        self._wide_rows = {
            each.buffer: vectors.width
            for loop, vectors in self._vectors.items()
            for each in statements(loop.body)
            if isinstance(each, Store) and each.buffer.is_loose_row and each not in loop.body
        }

    def write(self) -> Interface:
        grid = [loop for loop in self._stage.grid if not (loop in self._vectors and loop.axis.is_small)]
        multiples = {x: 4 * self._vectors[x].width if x in self._vectors else 1 for x in grid if x.axis.extent != 1}
        task = self._parameters.task.as_unsigned()
        for loop, multiple in reversed(multiples.items()):
            piece, length = task, self._parameters.read(LengthOfPiece(loop.axis))
            if loop is not next(iter(multiples)):
                pieces = self._parameters.read(PiecesOf(loop.axis)).as_unsigned()
                piece, task = task % pieces, task / pieces
            ends = piece.as_signed() * length, piece.as_signed() * length + length
            start, stop = ((each >> FRACTION_BITS) * multiple for each in ends)
            self._bounds[loop] = start, stop
        self._block(self._stage.body, _ONE_LANE)
        if self._streams:  # other threads must see them before they hear that the task is done
            self._f.call_void("llvm.x86.sse.sfence")
        padding = max([self._f.module.target.vector_bits // 8, *(8 * each.lanes for each in self._vectors.values())])
        rows = [each for each in self._stage.buffers if each.kind == "row"]
        row_bytes = {row: expr.at_first_iteration(row.nbytes) * self._wide_rows.get(row, 1) + padding for row in rows}
        return Interface(self._parameters.wanted, {loop.axis: each for loop, each in multiples.items()}, row_bytes)

    def _block(self, body: list[Statement], lanes: Lanes) -> None:
        groups = interleaved_groups(body, self._along, lanes.width) if lanes.width > 1 else {}
        skippable = skippable_arms(body, self._accumulated)
        for statement in body:
            if statement in skippable:
                if arms := skippable[statement]:
                    self._where(statement, arms, lanes)
            elif isinstance(statement, Microkernel):
                prefetch_for_epilogue(self._f, self._parameters, statement, accesses(body[1:]), self._counters)
                call_microkernel(self._f, self._parameters, statement, self._counters)
            elif statement not in groups:
                self._statement(statement, lanes)
            elif group := groups[statement]:
                self._move_group(group, lanes)

    def _where(self, where: Statement, arms: Arms, lanes: Lanes) -> None:
        """Each arm runs only if some lane takes it."""
        assert isinstance(where, Expr)
        f, condition = self._f, self._values[where.operands[0]]

        def computed(place: int) -> State:
            self._block(arms[place], lanes)
            return (self._values[where.operands[place]],)

        for place in arms:
            is_taken = f.any_lane(condition if place == 1 else ~condition)
            unused = f.spread(f.constant(0, where.dtype), lanes.width)
            (self._values[where.operands[place]],) = f.branch(is_taken, functools.partial(computed, place), (unused,))
        self._statement(where, lanes)

    def _index(self, index: Dim, lanes: Lanes) -> Value:
        return self._parameters.index(index, self._counters_by_lane(lanes))

    def _counters_by_lane(self, lanes: Lanes) -> dict[str, Value]:
        """Lanes out of range repeat the last one that is in it."""
        if lanes.width == 1:
            return self._counters
        numbers = self._f.lane_numbers(lanes.width)
        numbers = numbers if lanes.active is None else lesser(lanes.active - 1, numbers)
        return {**self._counters, self._along: self._counters[self._along] + numbers}

    # Memory

    def _scattered(self, memory: Load | Store, offsets: State, lanes: Lanes) -> tuple[Value, Value] | None:
        """An address and each lane's distance from it, if the lanes are not a fixed stride apart."""
        is_uneven = self._along in expr.nonlinear_axes(memory.index) or any(each.lanes > 1 for each in offsets)
        collides = isinstance(memory, Store) and memory.may_collide_along(self._along)
        if lanes.width == 1 or not (is_uneven or collides):
            return None
        start, distance = self._parameters.start_and_distance(memory, self._counters_by_lane(lanes))
        return start, self._f.spread(sum(offsets, distance), lanes.width)

    def _strided(self, memory: Load | Store, offsets: State, lanes: Lanes) -> tuple[Value, Value, Lanes]:
        """The first lane's address, the stride between lanes, and the lanes to touch."""
        if memory.buffer in self._wide_rows:
            address = self._parameters.address(memory, self._counters, self._wide_rows[memory.buffer])
            return address, self._f.constant(memory.buffer.dtype.itemsize), Lanes(lanes.width)
        address = self._parameters.address(memory, self._counters)
        for offset in offsets:
            address = self._f.advance(address, offset, BYTE)
        stride = self._parameters.size(dims.coefficient(memory.index, self._along))
        # Rows are padded, so their tails need no mask; a load would wait for stores that were made in pieces.
        return address, stride, Lanes(lanes.width) if memory.buffer.is_loose_row else lanes

    def _store(self, store: Store, value: Value, offsets: State, lanes: Lanes) -> None:
        if scattered := self._scattered(store, offsets, lanes):
            vector_memory.scatter(self._f, *scattered, value, lanes)
        elif store in self._streams and lanes.active is None:
            value = vector_memory.as_stored(self._f, value, lanes)
            vector_memory.store_streaming(self._f, self._strided(store, (), lanes)[0], value)
        else:
            address, stride, used = self._strided(store, offsets, lanes)
            vector_memory.store(self._f, address, value, stride, used)

    def _load(self, load: Load, offsets: State, lanes: Lanes) -> Value:
        if scattered := self._scattered(load, offsets, lanes):
            return vector_memory.gather(self._f, *scattered, load.buffer.dtype)
        address, stride, used = self._strided(load, offsets, lanes)
        if down := self._walks_down(load, stride):
            step = dims.coefficient(load.index, down.name)
            chunk = expr.at_first_iteration(down.extent * step) if expr.axes_in(down.extent) else 0
            byte_count = used.width * load.buffer.dtype.itemsize
            vector_memory.prefetch_ahead(self._f, address, byte_count, self._parameters.size(chunk))
        return vector_memory.load(self._f, address, load.buffer.dtype, stride, used)

    def _table(self, table: TableRef, lanes: Lanes) -> list[LaneTable]:
        f, distances = self._f, [self._f.constant(0)]
        if scattered := self._scattered(table, (), lanes):
            address, distances = scattered[0], list(self._lanes_of(scattered[1]))
        else:
            address = self._parameters.address(table, self._counters)
            if lanes.width > 1 and (apart := dims.coefficient(table.index, self._along)) != 0:
                stride = self._parameters.size(apart, _LARGEST_DISPLACEMENT)
                distances += [stride * number for number in vector_memory.later_lanes(f, lanes)]
        stride = self._parameters.size(table.stride)
        return [LaneTable(f, table.buffer.dtype, address, each, stride) for each in distances]

    def _lanes_of(self, value: Value) -> State:
        return tuple(self._f.extract(value, lane) for lane in range(value.lanes))

    def _from_lanes(self, values: State) -> Value:
        return self._f.assemble(values)

    def _walks_down(self, load: Load, stride: Value) -> Axis | None:
        """The loop in which a load goes down a strip of columns, in steps that the processor cannot foresee."""
        axes = (axis for axis in self._inside if stride.number == load.buffer.dtype.itemsize and not axis.is_small)
        return next((axis for axis in axes if not is_static(dims.coefficient(load.index, axis.name))), None)

    def _move_group(self, group: InterleavedGroup, lanes: Lanes) -> None:
        f, dtype = self._f, group.first.buffer.dtype
        address, stride, _ = self._strided(group.first, (), lanes)
        stored = [self._values[each.value] for each in group.members if isinstance(each, Store)]
        loads = [each for each in group.members if isinstance(each, Expr)]
        if stored and group.is_square:
            vector_memory.store_square(f, address, stored, stride, lanes)
        elif stored:
            vector_memory.store_interleaved(f, address, stored, lanes)
        elif group.is_square:
            self._values |= zip(loads, vector_memory.load_square(f, address, dtype, stride, lanes), strict=True)
        else:
            values = vector_memory.load_interleaved(f, address, dtype, len(loads), lanes)
            self._values |= zip(loads, values, strict=True)

    # Loops

    def _loop(self, loop: ForLoop, lanes: Lanes) -> State:
        start, stop = self._f.constant(0), self._index(loop.axis.extent, _ONE_LANE)
        if loop in self._bounds:
            start, stop = self._bounds[loop][0], lesser(self._bounds[loop][1], stop)
        if loop in self._vectors:
            self._along = loop.axis.name
            state = self._vector_loop(loop, start, stop)
            self._along = ""
            return state
        outside = self._inside
        self._inside = (*outside, loop.axis) if self._along else ()
        state, body = self._initial_vectors(loop, lanes.width), self._iteration(loop, lanes)
        is_once = loop.axis.extent == 1 and not state
        state = body(start, state) if is_once else self._for(loop, start, stop, 1, body, state)
        self._inside = outside
        return state

    def _long_count(self, loop: ForLoop) -> CountedLoop:
        return self._safe_points.count if loop in self._polling else self._f.count

    def _long_for(self, loop: ForLoop, start: Value, stop: Value, stride: int, body: LoopBody, state: State) -> State:
        run = self._search if is_search(loop) and loop not in self._polling else super()._long_for
        return run(loop, start, stop, stride, body, state)

    def _search(self, loop: ForLoop, start: Value, stop: Value, stride: int, body: LoopBody, state: State) -> State:
        """Ends once each reduction has a hit: in any lane if the lanes share it, and otherwise in all."""
        f = self._f

        def goes_on(carried: State) -> Value:
            hits = map(is_hit, loop.accumulators, (own[0] for own in split_state(loop, carried[1:])))
            are_open = (~f.any_lane(each) if loop in self._vectors else f.any_lane(~each) for each in hits)
            return (carried[0] < stop) & functools.reduce(operator.or_, are_open)

        return f.loop(goes_on, lambda x: (x[0] + stride, *body(x[0], x[1:])), (start, *state))[1:]

    def _sweep_mask(self, loop: ForLoop, mask: list[Expr], start: Value, stop: Value) -> State:
        """Take a mask as words of bits. Without the positions or the totals beside them, many more lanes fit.

        Gives the range that is left, which is the word with a search's first hit or else the tail, and a count.
        """
        f, (accumulator,) = self._f, loop.accumulators

        def take_word(state: State) -> State:
            at, count, _ = state
            self._counters[loop.axis.name] = at
            self._block([*mask], Lanes(_WORD))
            bits = f.lane_bits(f.spread(is_hit(accumulator, self._values[mask[-1]]), _WORD))
            if not accumulator.reducer.stops_early:
                return at + _WORD, count + bits.apply("count_ones"), state[2]
            return at + _WORD, count, bits != 0

        first = start, f.constant(0), f.constant(False, BOOL)
        end, count, has_hit = f.loop(lambda state: (state[0] + _WORD <= stop) & ~state[2], take_word, first)
        return select(has_hit, end - _WORD, end), select(has_hit, end, stop), count

    def _vector_loop(self, loop: ForLoop, start: Value, stop: Value) -> State:
        """Whole iterations of several vectors, and then single vectors under a mask."""
        lanes, width = self._vectors[loop].lanes, self._vectors[loop].width
        known = loop.axis.extent if expr.is_small(loop.axis.extent) else None
        whole, masked = self._iteration(loop, Lanes(width)), self._masked_iteration(loop, stop)
        if loop.axis.extent == width and any(loop.axis == each.columns for each in self._microkernels):
            return whole(start, ())
        if streamed := next((each for each in self._streams if each in loop.body), None):
            start = self._peel_for_alignment(loop, streamed, start, stop)
        state = self._initial_vectors(loop, width)
        if mask := reduced_mask(loop):
            start, stop, count = self._sweep_mask(loop, mask, start, stop)
            if not is_search(loop):
                state = (select(self._f.lane_numbers(width) == 0, count, 0),)
        end_of_whole = stop - ((stop - start) & (width - 1))
        if known is None or known >= width:
            state = self._for(loop, start, end_of_whole, width, whole, state)
        state = self._merge_lanes(loop, state, lanes)
        if known is None or known % width > lanes:
            state = self._f.count(end_of_whole, stop, lanes, masked, state)
        elif known % width:
            state = masked(self._f.constant(known - known % width), state)
        return self._merge_lanes(loop, state, 1)

    def _peel_for_alignment(self, loop: ForLoop, store: Store, start: Value, stop: Value) -> Value:
        """Emit masked iterations until the store is at the start of a cache line, and return where they end."""
        self._counters[loop.axis.name] = start
        gap = -self._parameters.address(store, self._counters).bitcast(INT) & (CACHE_LINE - 1)
        end = lesser(stop, start + gap / store.buffer.dtype.itemsize)
        self._f.count(start, end, self._vectors[loop].lanes, self._masked_iteration(loop, end))
        return end

    def _masked_iteration(self, loop: ForLoop, stop: Value) -> LoopBody:
        width = self._vectors[loop].lanes

        def iteration(index: Value, state: State) -> State:
            lanes = Lanes(width, lesser(width, stop - index))
            following = self._iteration(loop, lanes)(index, state)
            masks = (vector_memory.in_range(self._f, lanes, value.dtype.itemsize) for value in state)
            return tuple(map(select, masks, following, state))

        return iteration

    def _counter(self, loop: ForLoop, index: Value, lanes: Lanes) -> Value:
        """Only the counters of short inner loops are shown to LLVM, which saves two fifths of its time."""
        is_hot = lanes.active is None and not any(isinstance(each, ForLoop | Microkernel) for each in loop.body)
        return index if is_hot and len(accesses(loop.body)) <= _MOST_STRENGTH_REDUCED else self._f.opaque(index)

    def _initial_vectors(self, loop: ForLoop, lanes: int) -> State:
        return tuple(self._f.spread(value, lanes) for value in self._initial_state(loop))

    def _merge_lanes(self, loop: ForLoop, state: State, lanes: int) -> State:
        """A horizontal reduction: merge halves until `lanes` are left."""
        while state and state[0].lanes > lanes:
            half = state[0].lanes // 2
            low, high = ([self._f.shuffle(x, range(first, first + half)) for x in state] for first in (0, half))
            halves = zip(loop.accumulators, split_state(loop, low), split_state(loop, high), strict=True)
            state = tuple(value for each, a, b in halves for value in each.reducer.merge(a, b))
        return state
