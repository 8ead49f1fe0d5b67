"""Emits pointer chasing: the chains of all lanes as scalars, stepped in turn so that their loads overlap."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from fusewright.ir.types import DType
from fusewright.kernel.builder import BOOL, BYTE, INT, FunctionBuilder, State, Value, greater
from fusewright.kernel.expr import ChasingOp
from fusewright.support.records import immutable


@immutable
class LaneTable:
    """One lane's table in memory."""

    f: FunctionBuilder
    dtype: DType
    address: Value
    distance: Value
    """Of this lane's from the first lane's. It is added last, so that a constant one needs no register."""
    stride: Value

    def __getitem__(self, index: Value) -> Value:
        element = self.f.advance(self.address, index * self.stride, BYTE)
        return self.f.load(self.f.advance(element, self.distance, BYTE), self.dtype)


def follow_chains(
    f: FunctionBuilder, op: ChasingOp, tables: Sequence[Sequence[LaneTable]], starts: State, blind: State, most: State
) -> State:
    """Each lane's result. An operand has an entry for each lane, or one that they share."""
    lanes = max(map(len, (*tables, starts, blind, most)))
    *links, results = ([each[lane % len(each)] for lane in range(lanes)] for each in tables)
    unchecked = functools.reduce(greater, blind).cast(INT)

    def step(positions: State) -> State:
        return tuple(map(op.step, positions, *links))

    def checked_step(state: State) -> State:
        count, _, *positions = state
        following = step(tuple(positions))
        moves = functools.reduce(operator.or_, map(operator.xor, positions, following))
        return count + 1, moves != 0, *following

    positions = tuple(starts[lane % len(starts)].cast(INT) for lane in range(lanes))
    positions = f.count(f.constant(0, INT), unchecked, 1, lambda _, state: step(state), positions)
    if [each.text for each in blind] != [each.text for each in most]:
        limit, state = functools.reduce(greater, most).cast(INT), (unchecked, f.constant(True, BOOL), *positions)
        positions = f.repeat(lambda state: (state[0] < limit) & state[1], checked_step, state)[2:]
    return tuple(map(operator.getitem, results, positions))
