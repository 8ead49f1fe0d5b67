"""What a stage is told at run time. Sizes, strides and addresses are all parameters, so its code names none."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from fusewright.ir.types import DType
from fusewright.kernel.builder import BYTE, INT, FunctionBuilder, Value, greater, lesser, select
from fusewright.kernel.expr import Buffer, Load, Store, axes_in
from fusewright.kernel.loops import Stage, accesses
from fusewright.support.records import memoized
from fusewright.symbolic import dims
from fusewright.symbolic.bounds import by_moving_factors
from fusewright.symbolic.dims import SMALL_EXTENT, Compound, Dim, Factor

LARGEST_BUILT_IN = 8 * SMALL_EXTENT  # a small extent's stride
_FEWEST_IN_STEP = 4  # bases that move alike, to share one index: a pointer for each would spill from the registers


class SizeOf(NamedTuple):
    size: Dim


class ArrayOf(NamedTuple):
    """Which of the call's arrays holds a buffer."""

    buffer: Buffer


class OffsetOf(NamedTuple):
    """Where a byte of a buffer lies in its array."""

    buffer: Buffer
    byte: Dim


class Parameters(ABC):
    """Reads parameters in a stage's prologue as its body asks for them, and lists them for the launch.

    Sizes and indices have the given dtype.
    """

    def __init__(self, f: FunctionBuilder, stage: Stage, dtype: DType = INT) -> None:
        self._f, self.dtype = f, dtype
        self.wanted: list[Hashable] = []
        self._values: dict[tuple[type, Hashable], Value] = {}
        self._bases: dict[OffsetOf, Value] = {}
        # Accesses that differ by a constant, as unrolled ones do, share a base.
        self._lowest: dict[tuple[Buffer, Dim], int] = {}
        for memory in accesses(stage.body):
            constant = dims.constant_term(memory.index)
            key = memory.buffer, memory.index - constant
            self._lowest[key] = min(constant, self._lowest.get(key, constant))
        self._base_counts = Counter(moving for _, moving in set(map(self._base_and_motion, accesses(stage.body))))

    @abstractmethod
    def _word(self, number: int) -> Value:
        """Emit the read of the parameter with this number."""

    @abstractmethod
    def _address_of(self, place: OffsetOf) -> Value: ...

    def read(self, parameter: Hashable, dtype: DType = INT) -> Value:
        key = type(parameter), parameter
        if key not in self._values:
            with self._f.prologue():
                self._values[key] = self._word(len(self.wanted)).cast(dtype)
            self.wanted.append(parameter)
        return self._values[key]

    def size(self, size: Dim, largest_built_in: int = LARGEST_BUILT_IN) -> Value:
        if isinstance(size, int) and abs(size) <= largest_built_in:
            return self._f.constant(size, self.dtype)
        return self.read(SizeOf(size), self.dtype)

    def index(self, index: Dim, axes: Mapping[str, Value]) -> Value:
        """An index expression, given the induction variable of each loop, from the outermost in."""
        return functools.reduce(operator.add, self._by_loop(index, axes) or [self.size(0)])

    def _by_loop(self, index: Dim, axes: Mapping[str, Value]) -> list[Value]:
        """What each loop adds to it. Summed in this order, all that an inner loop leaves alone can be hoisted."""
        terms, sums = _terms(index), dict[int, Value]()
        loops = list(axes) if len(terms) > 1 else []
        for factors, scale, names in terms:
            term = self.size(scale, LARGEST_BUILT_IN if factors else SMALL_EXTENT)
            for factor in factors:
                term = term * self._factor(factor, axes)
            depth = max([place for place, name in enumerate(loops) if name in names], default=-1)
            sums[depth] = sums[depth] + term if depth in sums else term
        return [sums[depth] for depth in sorted(sums)]

    def _factor(self, factor: Factor, axes: Mapping[str, Value]) -> Value:
        if not isinstance(factor, Compound):
            return axes[factor]
        left, right = self.index(factor.left, axes), self.index(factor.right, axes)
        if factor.kind != "floordiv":
            return (lesser if factor.kind == "min" else greater)(left, right)
        return (left if dims.is_nonnegative(factor.left) else select(left < 0, left - right + 1, left)) / right

    def start_and_distance(self, memory: Load | Store, axes: Mapping[str, Value]) -> tuple[Value, Value]:
        """The address in the first iteration of every loop, and its distance in bytes from that in this one."""
        fixed, moving = fixed_and_moving(memory.index)
        return self._base(OffsetOf(memory.buffer, fixed)), self.index(moving, axes)

    def address(self, memory: Load | Store, axes: Mapping[str, Value], scale: int = 1) -> Value:
        base, moving = self._base_and_motion(memory)
        moved, distances = self._base(base), self._by_loop(moving * scale, axes)
        if distances and self._base_counts[moving] >= _FEWEST_IN_STEP:
            distances = [functools.reduce(operator.add, distances)]
        for distance in distances:
            moved = self._f.advance(moved, distance, BYTE)
        nearby = self._displacement(memory)
        return self._f.advance(moved, nearby, BYTE) if nearby else moved

    def _base_and_motion(self, memory: Load | Store) -> tuple[OffsetOf, Dim]:
        fixed, moving = fixed_and_moving(memory.index)
        return OffsetOf(memory.buffer, fixed - self._displacement(memory)), moving

    def _displacement(self, memory: Load | Store) -> int:
        constant = dims.constant_term(memory.index)
        nearby = constant - self._lowest[memory.buffer, memory.index - constant]
        return nearby if nearby <= LARGEST_BUILT_IN else 0

    def start_of(self, buffer: Buffer) -> Value:
        return self._base(OffsetOf(buffer, 0))

    def _base(self, place: OffsetOf) -> Value:
        if place not in self._bases:
            self._bases[place] = self._address_of(place)
        return self._bases[place]


@memoized
def _terms(index: Dim) -> list[tuple[tuple[Factor, ...], Dim, frozenset[str]]]:
    """Each product of factors that move with the loops, its multiplier, and the axes in it."""
    groups = by_moving_factors(index, axes_in(index)).items()
    return [(factors, scale, axes_in(*map(dims.from_factor, factors))) for factors, scale in groups]


@memoized
def fixed_and_moving(index: Dim) -> tuple[Dim, Dim]:
    """The part that the loops leave alone, and the rest."""
    fixed = by_moving_factors(index, axes_in(index)).get((), 0)
    return fixed, index - fixed
