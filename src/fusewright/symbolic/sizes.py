"""Symbols whose values in one call are known. Whatever is learnt from the values becomes a guard for later calls."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from fusewright.symbolic import dims
from fusewright.symbolic.dims import SMALL_EXTENT, Dim, Shape, Values

_MOST_ITERATIONS_TRIED = 32


class Irregular(Exception):
    """A question has different answers in different iterations of a loop."""


class Guard(NamedTuple):
    """The condition that a size expression is zero, or that it is at least zero."""

    size: Dim
    is_zero: bool

    def holds(self, sizes: Values) -> bool:
        value = dims.evaluate(self.size, sizes)
        answer = value == 0 if self.is_zero else value >= 0
        return answer if type(answer) is bool else bool(answer.all())


class HasSymbols(Protocol):
    @property
    def symbols(self) -> frozenset[str]: ...

    def substitute(self, sizes: Mapping[str, Dim]) -> object: ...


class PredicateGuard(NamedTuple):
    """The condition that a function returns true, once its operands' symbols are given their values."""

    test: Callable[..., bool]
    operands: tuple[HasSymbols, ...]

    def holds(self, sizes: Values) -> bool:
        names = list(frozenset().union(*(operand.symbols for operand in self.operands)))
        if all(type(sizes[name]) is int for name in names):
            return self.test(*[operand.substitute(sizes) for operand in self.operands])
        columns = np.broadcast_arrays(0, *(sizes[name] for name in names))  # with an element for each iteration
        if columns[0].size > _MOST_ITERATIONS_TRIED:
            return False
        rows = set(zip(*(column.ravel().tolist() for column in columns), strict=True))
        return all(
            self.test(*(operand.substitute(dict(zip(names, row[1:], strict=True))) for operand in self.operands))
            for row in rows
        )


def all_hold(guards: Iterable[Guard | PredicateGuard], sizes: Values) -> bool:
    return all(guard.holds(sizes) for guard in guards)


class Sizes:
    """The values of the symbols in one call, and the guards under which every answer given so far still holds."""

    def __init__(self, values: Values, probes: Sequence[Values] = ()) -> None:
        """With `probes`, which are other sizes, the aim is one answer for all calls, even if it is slower for some."""
        self.values, self._probes = dict(values), probes
        self.guards: dict[Guard | PredicateGuard, None] = {}
        self.solved: dict[str, Dim] = {}
        """Symbols that the guards give in terms of the others."""
        self._solved_with: dict[str, set[str]] = defaultdict(set)  # by symbol, those whose solutions may name it
        self._nonnegative: set[Dim] = set()
        self._filled: set[Shape] = set()
        """The sizes that are known to be at least zero, and the shapes that are known not to be empty."""
        self._places: dict[str, int] = {}
        self._named: dict[int, Dim] = {}
        self._induction_variables: set[str] = set()

    # New symbols

    def symbol_for(self, value: int | np.ndarray[Any, Any]) -> Dim:
        """A new symbol for a number, or for an array with a number for each iteration of the enclosing loops."""
        name = f"{'v' if np.ndim(value) else 'k'}{len(self.values)}"
        self.values[name] = value
        return dims.symbol(name)

    def induction_variable(self, trip_count: int, depth: int) -> str:
        """The name of a new symbol that counts the iterations of a loop, which has `depth` others around it."""
        name = f"t{len(self.values)}"
        self._induction_variables.add(name)
        self.values[name] = np.arange(trip_count).reshape(-1, *[1] * depth)
        return name

    def name(self, value: int) -> Dim:
        """A large number as a symbol, so that the graph is the same when the number is another."""
        if abs(value) <= SMALL_EXTENT:
            return value
        if abs(value) not in self._named:
            self._named[abs(value)] = self.symbol_for(abs(value))
        return self._named[abs(value)] * (1 if value > 0 else -1)

    # Questions that must have an answer, and raise `Irregular` if iterations disagree

    def peek(self, size: Dim) -> Any:
        """The value, with no guard: only for what cannot affect the graph."""
        return dims.evaluate(size, self.values)

    def peek_shape(self, shape: Shape) -> tuple[int, ...]:
        """As `peek`. An extent that varies in a loop is given at its largest."""
        return tuple(dims.largest(extent, self.values) for extent in shape)

    def pin(self, size: Dim) -> int:
        """The value, guarded, for Python to use. The graph keeps the symbol, so other sizes share its kernels."""
        value = dims.largest(size, self.values)
        if not self.guard_equal(size, value):
            raise Irregular
        return value

    def is_nonnegative(self, size: Dim) -> bool:
        answer = self.guard_nonnegative(size)
        if not (answer or self.guard_nonnegative(-size - 1)):
            raise Irregular
        return answer

    def is_empty(self, shape: Shape) -> bool:
        if shape not in self._filled and all(self.is_nonnegative(extent - 1) for extent in shape):
            self._filled.add(shape)
        return shape not in self._filled

    def is_one(self, extent: Dim) -> bool:
        return not self.is_nonnegative(extent - 2) and self.pin(extent) == 1

    # Questions to which no is always safe

    def guard_nonnegative(self, size: Dim) -> bool:
        """Whether it is at least zero. A yes adds a guard, as for every `guard_` method."""
        if size in self._nonnegative:
            return True
        if holds := bool(dims.is_nonnegative(size)) or self._assume(Guard(size, is_zero=False)):
            self._nonnegative.add(size)
        return holds

    def guard_robustly(self, size: Dim) -> bool:
        """As `guard_nonnegative`, but not where a division happens to come out even: the next size would not fit."""
        nearby = {name: self.values[name] + 1 for name in dims.symbols(size)} if dims.compounds(size) else None
        return (nearby is None or Guard(size, is_zero=False).holds(nearby)) and self.guard_widely(size)

    def guard_widely(self, size: Dim, is_zero: bool = False) -> bool:
        """Whether it is at least zero, or `is_zero`, at the probes as well."""
        guard = Guard(size, is_zero)
        is_wide = isinstance(size, int) or guard in self.guards or all(map(guard.holds, self._probes))
        return is_wide and (self._assume(guard) if is_zero else self.guard_nonnegative(size))

    def guard_trip_count(self, size: Dim) -> bool:
        """Whether it is positive. With probes it may be zero in some calls, so that the same loops serve them."""
        if not self._probes:
            return self.guard_nonnegative(size - 1)
        return any(map(Guard(size - 1, is_zero=False).holds, (self.values, *self._probes))) and self.guard_widely(size)

    def guard_sign(self, size: Dim) -> bool:
        """Whether it is at least zero, for a choice of method. A no is guarded too, so that a later yes gets its plan.

        With probes neither is. The last one decides, or a result's last bits would depend on which call came first.
        """
        if self._probes:
            return Guard(size, is_zero=False).holds(self._probes[-1])
        answer = self.guard_nonnegative(size)
        if not answer:
            self.guard_nonnegative(-size - 1)
        return answer

    def expects_nonnegative(self, size: Dim) -> bool:
        """As `guard_sign`, for a choice that changes no bit of any result. It always follows this call."""
        return Guard(size, is_zero=False).holds(self.values) if self._probes else self.guard_sign(size)

    def is_nonnegative_by_chance(self, size: Dim) -> bool:
        """Whether it is so only as a division happens to come out, and not at both of the largest probes."""
        if not (self._probes and dims.compounds(size)):
            return False
        guard = Guard(size, is_zero=False)
        return guard.holds(self.values) and not all(map(guard.holds, self._probes[-2:]))

    def may_be_short(self, extent: Dim) -> bool:
        """Whether the outermost loop might have too few iterations for the threads, as one over a batch does."""
        return extent <= SMALL_EXTENT if isinstance(extent, int) else bool(self._probes and dims.symbol_name(extent))

    def guard_equal(self, a: Dim, b: Dim) -> bool:
        return a is b or self._assume(Guard(a - b, is_zero=True))

    def guard_divides(self, divisor: Dim, size: Dim) -> bool:
        return self.guard_widely(divisor - 1) and self.guard_widely(dims.remainder(size, divisor), is_zero=True)

    def guard_that(self, test: Callable[..., bool], *operands: HasSymbols) -> bool:
        return self._assume(PredicateGuard(test, operands))

    def _assume(self, guard: Guard | PredicateGuard) -> bool:
        if guard in self.guards:
            return True
        holds, is_constant = guard.holds(self.values), isinstance(guard, Guard) and isinstance(guard.size, int)
        if holds and not is_constant:
            self.guards[guard] = None
        return holds

    # Equalities

    def resolve(self, size: Dim) -> Dim:
        return dims.substitute(size, self.solved)

    def equate(self, a: Dim, b: Dim) -> bool:
        """Whether two sizes are equal. If they are, they always must be, and one symbol may take the other's place."""
        difference = self.resolve(a - b)
        if not self.guard_equal(difference, 0):
            return False
        depths = {name: np.ndim(self.values[name]) for name in dims.symbols(difference)}
        for name in sorted(depths.keys() - self._induction_variables, key=self._place, reverse=True):
            sign = dims.coefficient(difference, name)
            rest = difference - sign * dims.symbol(name)
            if sign in (1, -1) and name not in dims.symbols(rest) and depths[name] == max(depths.values()):
                self._solve(name, -sign * rest)
                break
        return True

    def _place(self, name: str) -> int:
        """How many symbols were made before this one."""
        newest = itertools.islice(reversed(self.values), len(self.values) - len(self._places))
        self._places.update(zip(newest, itertools.count(len(self.values) - 1, -1), strict=False))
        return self._places[name]

    def _solve(self, name: str, solution: Dim) -> None:
        self.solved[name] = solution
        affected = {name, *self._solved_with.pop(name, ())}
        for each in affected:
            self.solved[each] = dims.substitute(self.solved[each], {name: solution})
        for symbol in dims.symbols(solution):
            self._solved_with[symbol] |= affected
