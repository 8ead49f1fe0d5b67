"""Chooses the loops whose turns become vector lanes: one on each path through a nest.

The choice rests on strides and on small extents only, so it holds for every size that the code will serve.
"""

from __future__ import annotations

from typing import NamedTuple

from fusewright.algebra import dims
from fusewright.cpu.target import Target
from fusewright.kernel.expr import Axis, Expr, Load, Number, Store, is_small, nonlinear_axes
from fusewright.kernel.loops import Loop, Stage, Statement, access, accesses, offsets_of, statements, tiles_in

_TYPICAL_EXTENT = 256
_HORIZONTAL_COST = 20  # merging the lanes of one accumulator
_OUTER_PENALTY = 1.25  # an outer loop may turn out short, so it must be clearly better
_DIVISION_COST = 4
LONGEST_INTERLEAVE = 4


class Vectors(NamedTuple):
    lanes: int
    """In one register."""
    copies: int
    """How many registers' worth one turn takes, to hide the latency of long chains."""


def choose_vectors(stage: Stage, target: Target) -> dict[Loop, Vectors]:
    for tile in tiles_in(stage.body):  # a row of it is one turn
        loop = next(x for x in statements(stage.body) if isinstance(x, Loop) and x.axis == tile.columns)
        lanes = min(_register_lanes(loop, target), tile.width)
        return {loop: Vectors(lanes, tile.width // lanes)}
    return {loop: _vectors(loop, target) for loop in _cheapest(stage.body, target)[1]}


def element_stride(memory: Load | Store, axis_name: str) -> float | None:
    """How many elements an access moves with each turn, if that is known now."""
    stride = dims.coefficient(memory.index, axis_name)
    is_known = axis_name not in nonlinear_axes(memory.index)
    return stride / memory.buffer.dtype.itemsize if isinstance(stride, int) and is_known else None


def _cheapest(body: list[Statement], target: Target) -> tuple[float, list[Loop]]:
    total, chosen = 0.0, []
    for statement in body:
        if not isinstance(statement, Loop):
            total += _cost(statement, None, 1)
            continue
        inner_cost, inner_choice = _cheapest(statement.body, target)
        best = _turns(statement.axis) * (inner_cost + statement.accumulating_cost), inner_choice
        if _can_be_lanes(statement):
            lanes = _register_lanes(statement, target)
            cost = -(-_turns(statement.axis) // lanes) * _turn_cost(statement, statement.axis, lanes)
            cost += _HORIZONTAL_COST * len(statement.accumulators)
            is_only_chance = not inner_choice and not statement.axis.is_small
            if is_only_chance or cost * (_OUTER_PENALTY if inner_choice else 1) < best[0]:
                best = cost, [statement]
        total += best[0]
        chosen += best[1]
    return total, chosen


def _turns(axis: Axis) -> int:
    return axis.extent if is_small(axis.extent) else _TYPICAL_EXTENT


def _can_be_lanes(loop: Loop) -> bool:
    inner = [each for each in statements(loop.body) if isinstance(each, Loop)]
    shapes_inner_loops = any(loop.axis.name in dims.symbols(each.axis.extent) for each in inner)
    is_ordered = loop.scans or (loop.scatters and any(each.scatters for each in inner))
    return not (shapes_inner_loops or is_ordered) and all(each.reducer.may_reorder for each in loop.accumulators)


def _turn_cost(loop: Loop, along: Axis, lanes: int) -> float:
    return loop.accumulating_cost + sum(
        _turns(each.axis) * _turn_cost(each, along, lanes) if isinstance(each, Loop) else _cost(each, along, lanes)
        for each in loop.body
    )


def _cost(statement: Statement, along: Axis | None, lanes: int) -> float:
    if (memory := access(statement)) is None:
        return statement.own_cost if isinstance(statement, Expr) else 0
    if along and along.name in nonlinear_axes(memory.index):
        return _DIVISION_COST * lanes
    if along and any(along.name in offset.free for offset in offsets_of(statement)):
        return lanes
    stride = element_stride(memory, along.name) if along else 0
    if stride in (-1, 0, 1):
        return 1
    return 3 if stride in range(2, LONGEST_INTERLEAVE + 1) else lanes


def _register_lanes(loop: Loop, target: Target) -> int:
    """As many as the widest value in the loop allows, and no more than a small extent fills."""
    values = [each for each in statements(loop.body) if isinstance(each, Expr) and not isinstance(each.form, Number)]
    sizes = [each.dtype.itemsize for each in values] + [m.buffer.dtype.itemsize for m in accesses(loop.body)]
    lanes = target.vector_bits // (8 * max(sizes, default=8))
    return min(lanes, 1 << (_turns(loop.axis) - 1).bit_length())


def _vectors(loop: Loop, target: Target) -> Vectors:
    lanes = _register_lanes(loop, target)
    is_strided = any(element_stride(memory, loop.axis.name) not in (-1, 0, 1) for memory in accesses(loop.body))
    is_strided |= any(
        loop.axis.name in x.free for each in statements(loop.body) if access(each) for x in offsets_of(each)
    )
    loops = [loop, *(each for each in statements(loop.body) if isinstance(each, Loop))]
    cost = sum(each.own_cost for each in statements(loop.body) if isinstance(each, Expr))
    cost += sum(each.reducer.cost - 1 for inner in loops for each in inner.accumulators)
    accumulators = sum(len(each.reducer.identity) for inner in loops for each in inner.accumulators)
    if loop.axis.is_small or is_strided or cost > 600:
        return Vectors(lanes, 1)
    is_light = cost <= 40 and 4 * accumulators <= target.vector_registers // 2
    return Vectors(lanes, 4 if is_light else 2)
