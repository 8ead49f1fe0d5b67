"""How a stage is vectorized: the lanes and unroll factor of each vector loop, and which accesses are interleaved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fusewright.kernel import loops
from fusewright.kernel.builder import BOOL
from fusewright.kernel.expr import Buffer, ChaseExpr, Expr, Load, Number, Store, nonlinear_axes
from fusewright.kernel.loops import ForLoop, Microkernel, Stage, Statement, access, accesses, loops_in, statements
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim
from fusewright.targets.common.lanes import (
    LONGEST_INTERLEAVE,
    can_be_lanes,
    choose_lanes,
    element_stride,
    lanes_to_fill,
)
from fusewright.targets.cpu.codegen.processors import Processor

_NARROWEST_SQUARE = 8
_CHAINS = 16  # in flight: fewer leave cache misses exposed, and more spill from the registers
_CHAINS_IN_TAIL = 4
_MOST_CARRIED_BOOLS = 32  # LLVM takes a longer vector of them apart between iterations
_UNIT_STRIDES = (-1, 0, 1)


class VectorLoop(NamedTuple):
    lanes: int
    """In one register."""
    unroll: int
    """How many registers' worth one iteration takes, to hide the latency of long chains."""

    @property
    def width(self) -> int:
        return self.lanes * self.unroll


class InterleavedGroup(NamedTuple):
    """Loads, or stores, that between them touch neighbouring elements in each lane.

    They move as whole vectors, which are transposed in registers.
    """

    members: list[Expr | Store]
    first: Load | Store
    is_square: bool
    """With as many members as lanes, at any stride. If not, the lanes lie end to end, as points' x, y and z do."""


def choose_vectors(stage: Stage, target: Processor) -> dict[ForLoop, VectorLoop]:
    for tile in (each for each in stage.body if isinstance(each, Microkernel)):  # a row of it is one iteration
        loop = next(each for each in loops_in(stage.body) if each.axis == tile.columns)
        lanes = min(_register_lanes(loop, target), tile.width)
        return {loop: VectorLoop(lanes, tile.width // lanes)}
    if loops.microkernels_in(stage.body):
        outermost = (each for each in stage.body if isinstance(each, ForLoop))
        parts = (Stage(loop.body if loops.microkernels_in(loop.body) else [loop]) for loop in outermost)
        return {loop: vectors for part in parts for loop, vectors in choose_vectors(part, target).items()}
    chosen = choose_lanes(stage, lambda x: _register_lanes(x, target) if can_be_lanes(x) and not x.scans else None)
    return {loop: _vectorized(loop, target) for loop in chosen}


def _register_lanes(loop: ForLoop, target: Processor) -> int:
    """As many as the widest value in the loop allows. Chains of loads run as scalars, so no register limits those."""
    if _chases(loop):
        return lanes_to_fill(loop.axis, _CHAINS if loop.axis.is_small else _CHAINS_IN_TAIL)
    sizes = [each.dtype.itemsize for each in loops.expressions_in(loop.body) if not isinstance(each.form, Number)]
    sizes += [each.buffer.dtype.itemsize for each in accesses(loop.body)]
    return lanes_to_fill(loop.axis, target.vector_bits // (8 * max(sizes, default=8)))


def _chases(loop: ForLoop) -> bool:
    return any(isinstance(each.form, ChaseExpr) for each in loops.expressions_in(loop.body))


def _vectorized(loop: ForLoop, target: Processor) -> VectorLoop:
    lanes, along, nest = _register_lanes(loop, target), loop.axis.name, loops_in([loop])
    if _chases(loop):
        return VectorLoop(lanes, 1 if loop.axis.is_small else _CHAINS // lanes)

    def interleaved_accesses(lanes: int) -> int:
        return sum(len(interleaved_groups(each.body, along, lanes)) for each in nest)

    if lanes > _NARROWEST_SQUARE and interleaved_accesses(lanes // 2) > interleaved_accesses(lanes):
        lanes //= 2  # a square moves in registers only if it has as many lanes as members
    is_strided = any(element_stride(memory, along) not in _UNIT_STRIDES for memory in accesses(loop.body))
    is_gathered = any(along in x.free for each in statements(loop.body) if access(each) for x in loops.offsets_of(each))
    reducers = [each.reducer for inner in nest for each in inner.accumulators]
    cost = sum(each.own_cost for each in loops.expressions_in(loop.body)) + sum(each.cost - 1 for each in reducers)
    if loop.axis.is_small or is_strided or is_gathered or cost > 600:
        return VectorLoop(lanes, 1)
    is_light = cost <= 40 and 4 * sum(len(each.identity) for each in reducers) <= target.vector_registers // 2
    unroll, live = 4 if is_light else 2, _live_across_inner_loops(loop)
    carries_bools = any(each.item[0].dtype == BOOL for inner in nest for each in inner.accumulators)
    most_lanes = _MOST_CARRIED_BOOLS if carries_bools else unroll * lanes
    while unroll > 1 and (unroll * live > 3 * target.vector_registers // 4 or unroll * lanes > most_lanes):
        unroll //= 2
    return VectorLoop(lanes, unroll)


def _live_across_inner_loops(loop: ForLoop) -> int:
    """How many of its vectors an inner loop would best find in registers."""
    inner = loops.expressions_in([each for each in loop.body if isinstance(each, ForLoop)])
    used = {operand for each in inner for operand in each.operands}
    return sum(isinstance(each, Expr) and each in used for each in loop.body)


def interleaved_groups(body: list[Statement], along: str, lanes: int) -> dict[Statement, InterleavedGroup | None]:
    """A group is moved at its first load or its last store. Its other members map to None."""
    by_base: dict[tuple[Buffer, Dim, type], dict[int, Expr | Store]] = defaultdict(dict)
    for statement in body:
        memory = access(statement)
        if not memory or not isinstance(statement, Expr | Store) or loops.offsets_of(statement):
            continue
        if along not in nonlinear_axes(memory.index) and element_stride(memory, along) not in _UNIT_STRIDES:
            constant = dims.constant_term(memory.index)
            by_base[memory.buffer, memory.index - constant, type(memory)][constant] = statement
    found: dict[Statement, InterleavedGroup | None] = {}
    for group in (each for by_offset in by_base.values() for each in _groups_among(by_offset, along, lanes)):
        trigger = (max if isinstance(group.first, Store) else min)(group.members, key=body.index)
        found |= {member: group if member is trigger else None for member in group.members}
    return found


def _groups_among(by_offset: dict[int, Expr | Store], along: str, lanes: int) -> Iterator[InterleavedGroup]:
    taken = min(by_offset)
    first = _memory_of(by_offset[taken])
    stride, itemsize = element_stride(first, along), first.buffer.dtype.itemsize
    is_short = stride in range(2, LONGEST_INTERLEAVE + 1)
    count = int(stride or 0) if is_short else lanes
    if (is_short and len(by_offset) != count) or first.buffer.is_loose_row:
        return
    for start in sorted(by_offset):
        offsets = range(start, start + count * itemsize, itemsize)
        if start >= taken and all(offset in by_offset for offset in offsets):
            yield InterleavedGroup([by_offset[each] for each in offsets], _memory_of(by_offset[start]), not is_short)
            taken = offsets.stop


def _memory_of(statement: Expr | Store) -> Load | Store:
    memory = access(statement)
    assert memory
    return memory
