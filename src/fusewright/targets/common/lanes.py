"""Chooses the loops whose iterations become the lanes of a vector or a warp: one on each path through a nest.

A cost model picks the innermost loop for rows, and an outer one for columns and tiny inner axes. It looks only at
strides and small extents, so the choice holds for every size that the code will serve.
"""

from __future__ import annotations

from collections.abc import Callable

from fusewright.kernel.expr import Axis, ChaseExpr, Expr, Load, Store, is_small, nonlinear_axes
from fusewright.kernel.loops import ForLoop, Stage, Statement, access, loops_in, offsets_of
from fusewright.symbolic import dims

_TYPICAL_EXTENT = 256
_HORIZONTAL_COST = 20  # merging the lanes of one accumulator
_OUTER_PENALTY = 1.25  # an outer loop may turn out short, so it must be clearly better
_DIVISION_COST = 4
LONGEST_INTERLEAVE = 4


def choose_lanes(stage: Stage, lanes_for: Callable[[ForLoop], int | None]) -> list[ForLoop]:
    """`lanes_for` gives the number of lanes that a loop would have, or None if it must be sequential."""
    return _cheapest(stage.body, lanes_for)[1]


def can_be_lanes(loop: ForLoop) -> bool:
    """Whether its iterations may run side by side. Whether it has scans is for the target to judge."""
    inner = loops_in(loop.body)
    shapes_inner_loops = any(loop.axis.name in dims.symbols(each.axis.extent) for each in inner)
    is_ordered = loop.scatters and any(each.scatters for each in inner)
    return not (shapes_inner_loops or is_ordered) and all(each.reducer.may_reorder for each in loop.accumulators)


def lanes_to_fill(axis: Axis, most: int) -> int:
    """`most`, or for a small extent the least power of two that covers it."""
    return min(most, 1 << (_trip_count(axis) - 1).bit_length())


def element_stride(memory: Load | Store, axis_name: str) -> float | None:
    """How many elements an access moves with each iteration, if that is known at compile time."""
    stride = dims.coefficient(memory.index, axis_name)
    is_known = axis_name not in nonlinear_axes(memory.index)
    return stride / memory.buffer.dtype.itemsize if isinstance(stride, int) and is_known else None


def _cheapest(body: list[Statement], lanes_for: Callable[[ForLoop], int | None]) -> tuple[float, list[ForLoop]]:
    total, chosen = 0.0, []
    for statement in body:
        if not isinstance(statement, ForLoop):
            total += _cost(statement, None, 1)
            continue
        inner_cost, inner_choice = _cheapest(statement.body, lanes_for)
        best = _trip_count(statement.axis) * (inner_cost + statement.accumulating_cost), inner_choice
        if lanes := lanes_for(statement):
            cost = -(-_trip_count(statement.axis) // lanes) * _body_cost(statement, statement.axis, lanes)
            cost += _HORIZONTAL_COST * len(statement.accumulators)
            is_only_chance = not inner_choice and not statement.axis.is_small
            if is_only_chance or cost * (_OUTER_PENALTY if inner_choice else 1) < best[0]:
                best = cost, [statement]
        total += best[0]
        chosen += best[1]
    return total, chosen


def _trip_count(axis: Axis) -> int:
    return axis.extent if is_small(axis.extent) else _TYPICAL_EXTENT


def _body_cost(loop: ForLoop, along: Axis, lanes: int) -> float:
    cost: float = loop.accumulating_cost
    for each in loop.body:
        if isinstance(each, ForLoop):
            cost += _trip_count(each.axis) * _body_cost(each, along, lanes)
        else:
            cost += _cost(each, along, lanes)
    return cost


def _cost(statement: Statement, along: Axis | None, lanes: int) -> float:
    if along and isinstance(statement, Expr) and isinstance(statement.form, ChaseExpr):
        # Chains that start apart share no cache lines, and wait for the longest among them.
        return statement.own_cost * (2 if along.name in statement.operands[-3].free else 1)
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
