"""The walk over a stage's statements, which every target's code generator shares.

It evaluates expressions and threads the loop-carried state of reductions and scans. A target supplies the rest: how an
index is computed, how an element is loaded and stored, and how a loop's iterations are spread over lanes or threads.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from fusewright.kernel.builder import FunctionBuilder, LoopBody, State, Value, is_finite, lesser, select
from fusewright.kernel.expr import (
    Apply,
    ChaseExpr,
    Combine,
    Expr,
    Load,
    Number,
    Position,
    ScanExpr,
    StateField,
    Store,
    SymbolicNumber,
    TableRef,
)
from fusewright.kernel.loops import ForLoop, Reload, Statement
from fusewright.symbolic.dims import Dim
from fusewright.targets.common.chains import LaneTable, follow_chains

_SUM_BLOCK = 16  # as many additions in a row as NumPy's pairwise sum has

CountedLoop = Callable[[Value, Value, int, LoopBody, State], State]
"""Emits a loop from its start, stop, stride, body and initial state, and returns its final state."""

Active = TypeVar("Active")
"""A target's description of the lanes or threads that execute a statement."""


class StageEmitter(ABC, Generic[Active]):
    """A loop's state is one flat tuple: the states of its reductions end to end, and then those of its scans."""

    def __init__(self, f: FunctionBuilder) -> None:
        self._f = f
        self._counters: dict[str, Value] = {}  # the induction variables, by the names of their axes
        self._values: dict[Expr, Value] = {}
        self._states: dict[Expr, State] = {}  # of reductions and scans
        self._tables: dict[Expr, list[LaneTable]] = {}

    @abstractmethod
    def _index(self, index: Dim, active: Active) -> Value:
        """The value of an index expression in the current iteration."""

    @abstractmethod
    def _load(self, load: Load, offsets: State, active: Active) -> Value:
        """The offsets are in bytes, and are added to the load's index."""

    @abstractmethod
    def _store(self, store: Store, value: Value, offsets: State, active: Active) -> None: ...

    @abstractmethod
    def _table(self, table: TableRef, active: Active) -> list[LaneTable]:
        """One for each lane, or one that they share."""

    @abstractmethod
    def _loop(self, loop: ForLoop, active: Active) -> State:
        """Emit the loop, and return its final state."""

    def _counter(self, loop: ForLoop, index: Value, active: Active) -> Value:
        """What a loop's body sees as its induction variable."""
        return index

    def _lanes_of(self, value: Value) -> State:
        return (value,)

    def _from_lanes(self, values: State) -> Value:
        return values[0]

    def _long_count(self, loop: ForLoop) -> CountedLoop:
        """How a loop that may be long is emitted."""
        return self._f.count

    def _scan(self, scan: ScanExpr, state: State, item: State) -> tuple[Value, State]:
        """The scan's value in this iteration, and its state for the next."""
        state = scan.reducer.step(state, item)
        return state[0], state

    # Statements

    def _block(self, body: list[Statement], active: Active) -> None:
        for statement in body:
            self._statement(statement, active)

    def _statement(self, statement: Statement, active: Active) -> None:
        if isinstance(statement, Expr):
            self._expression(statement, active)
        elif isinstance(statement, Store):
            self._store(statement, self._values[statement.value], self._values_of(statement.operands[1:]), active)
        elif isinstance(statement, Reload):
            self._values[statement.expr] = self._load(statement.source, (), active)
        else:
            assert isinstance(statement, ForLoop), "a target that asks for microkernels emits them itself"
            states = split_state(statement, self._loop(statement, active))
            self._states |= zip((each.result for each in statement.accumulators), states, strict=True)

    def _expression(self, expr: Expr, active: Active) -> None:
        values, states = self._values, self._states
        operands = () if isinstance(expr.form, StateField | ChaseExpr) else self._values_of(expr.operands)
        match expr.form:
            case Apply(op):
                values[expr] = op.emit(*operands)
            case ChaseExpr(op):
                tables = [self._tables[each] for each in expr.operands[:-3]]
                starts, blind, most = map(self._lanes_of, self._values_of(expr.operands[-3:]))
                values[expr] = self._from_lanes(follow_chains(self._f, op, tables, starts, blind, most))
            case TableRef() as table:
                self._tables[expr] = self._table(table, active)
            case Load() as load:
                values[expr] = self._load(load, operands, active)
            case Number(value):
                values[expr] = self._f.constant(value, expr.dtype)
            case SymbolicNumber(bits):
                values[expr] = self._index(bits, active).cast(f"i{expr.dtype.itemsize}").bitcast(expr.dtype)
            case Position(index):
                position = self._index(index, active)
                values[expr] = position >= 0 if expr.dtype.kind == "b" else position.cast(expr.dtype)
            case StateField(place):
                values[expr] = states[expr.operands[0]][place]
            case ScanExpr() as scan:
                values[expr], states[expr] = self._scan(scan, states[expr], operands)
            case Combine(reducer):
                width = len(reducer.identity)
                states[expr] = reducer.start(operands[:width])
                for first in range(0, len(operands), width):
                    states[expr] = reducer.step(states[expr], operands[first : first + width])
            case _:
                raise AssertionError("a reduction is computed by its loop")

    def _values_of(self, exprs: Iterable[Expr]) -> State:
        return tuple(map(self._values.__getitem__, exprs))

    # Loops

    def _initial_state(self, loop: ForLoop) -> State:
        state = [
            self._values[value] if each.reducer.is_given_start else self._f.constant(number, value.dtype)
            for each in loop.accumulators
            for number, value in zip(each.reducer.identity, each.item, strict=False)
        ]
        for scan in loop.scans:
            assert isinstance(scan.form, ScanExpr)
            state.append(self._f.constant(scan.form.reducer.identity[0], scan.dtype))
        return tuple(state)

    def _iteration(self, loop: ForLoop, active: Active) -> LoopBody:
        """A function that emits the loop's body once."""
        scans = loop.scans

        def iteration(index: Value, state: State) -> State:
            for scan, value in zip(scans, state[len(state) - len(scans) :], strict=True):
                self._states[scan] = (value,)
            self._counters.pop(loop.axis.name, None)  # so that it comes after those of the loops around it
            self._counters[loop.axis.name] = self._counter(loop, index, active)
            self._block(loop.body, active)
            following: State = ()
            for each, own in zip(loop.accumulators, split_state(loop, state), strict=True):
                following += each.reducer.step(own, self._values_of(each.item))
            return *following, *(self._states[scan][0] for scan in scans)

        return iteration

    def _for(self, loop: ForLoop, start: Value, stop: Value, stride: int, body: LoopBody, state: State) -> State:
        if loop.axis.is_small:
            return self._f.count(start, stop, stride, body, state)
        return self._long_for(loop, start, stop, stride, body, state)

    def _long_for(self, loop: ForLoop, start: Value, stop: Value, stride: int, body: LoopBody, state: State) -> State:
        """Float sums are taken in short blocks, which are added with Kahan's compensation."""
        is_sum = [each.reducer.is_float_sum for each in loop.accumulators for _ in each.reducer.identity]
        sums = list(itertools.compress(itertools.count(), is_sum))
        if not sums:
            return self._long_count(loop)(start, stop, stride, body, state)

        def block(first: Value, carried: State) -> State:
            before, errors = carried[: len(state)], list(carried[len(state) :])
            fresh = tuple(state[place] if place in sums else value for place, value in enumerate(before))
            after = list(self._f.count(first, lesser(first + stride * _SUM_BLOCK, stop), stride, body, fresh))
            for number, place in enumerate(sums):
                addend = after[place] - errors[number]
                after[place] = before[place] + addend
                error = (after[place] - before[place]) - addend
                errors[number] = select(is_finite(error), error, 0)
            return *after, *errors

        no_errors = (state[place] for place in sums)
        return self._long_count(loop)(start, stop, stride * _SUM_BLOCK, block, (*state, *no_errors))[: len(state)]


def split_state(loop: ForLoop, state: Sequence[Value]) -> list[State]:
    """The state of each of the loop's reductions."""
    values = iter(state)
    return [tuple(itertools.islice(values, len(each.reducer.identity))) for each in loop.accumulators]
