"""Range analysis: the bounds of an index as its axes run through their extents, and what they let us simplify."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Mapping

from fusewright.support.records import immutable, memoized
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Compound, Dim, Factor, Term


def is_surely_nonnegative(size: Dim) -> bool:
    return dims.is_nonnegative(size) is True


def _surely_divides(divisor: Dim, size: Dim) -> bool:
    return dims.exact_quotient(size, divisor) is not None


def by_moving_factors(index: Dim, axes: Container[str]) -> Mapping[tuple[Factor, ...], Dim]:
    """The terms of an index, grouped by their factors that vary with `axes`, each with its invariant multiplier."""
    if isinstance(index, int):
        return {(): index} if index else {}
    return _grouped(index, frozenset(filter(axes.__contains__, index.symbols)))


@memoized
def _grouped(index: Dim, axes: frozenset[str]) -> Mapping[tuple[Factor, ...], Dim]:
    groups: dict[tuple[Factor, ...], list[Term]] = defaultdict(list)
    for factors, count in dims.terms(index):
        moving, fixed = _separated(factors, axes)
        groups[moving].append((fixed, count))
    return {factors: scale for factors, terms in groups.items() if (scale := dims.from_terms(terms)) != 0}


@memoized
def _separated(factors: tuple[Factor, ...], axes: frozenset[str]) -> tuple[tuple[Factor, ...], tuple[Factor, ...]]:
    moving = tuple(factor for factor in factors if not axes.isdisjoint(dims.factor_symbols(factor)))
    return moving, tuple(factor for factor in factors if factor not in moving)


@immutable
class Domain:
    """An iteration domain: axes with extents that are not zero, and two provers for facts about sizes."""

    extents: Mapping[str, Dim]
    proves_nonnegative: Callable[[Dim], bool] = is_surely_nonnegative
    divides: Callable[[Dim, Dim], bool] = _surely_divides

    def bounds(self, index: Dim) -> tuple[Dim, Dim] | None:
        """A lowest and a highest value, which an affine index does reach."""
        if dims.symbols(index).isdisjoint(self.extents):
            return index, index
        lowest: Dim = 0
        highest: Dim = 0
        for factors, scale in by_moving_factors(index, self.extents).items():
            if not factors:
                lowest, highest = lowest + scale, highest + scale
                continue
            span = self._factor_bounds(factors[0]) if len(factors) == 1 else None
            if span and self.proves_nonnegative(scale):
                lowest, highest = lowest + span[0] * scale, highest + span[1] * scale
            elif span and self.proves_nonnegative(-scale):
                lowest, highest = lowest + span[1] * scale, highest + span[0] * scale
            else:
                return None
        return lowest, highest

    def is_nonnegative(self, index: Dim) -> bool | None:
        """Yes at every position, no at every position, or None."""
        if (span := self.bounds(index)) is None:
            return None
        return True if self.proves_nonnegative(span[0]) else False if self.proves_nonnegative(-span[1] - 1) else None

    def simplify(self, index: Dim) -> Dim:
        """Without the divisions and clamps whose outcome is the same throughout the domain."""
        if dims.nonlinear_symbols(index).isdisjoint(self.extents):
            return index
        groups = by_moving_factors(index, self.extents)
        return dims.dot((dims.product(map(self._simplify_factor, factors)) for factors in groups), groups.values())

    def _factor_bounds(self, factor: Factor) -> tuple[Dim, Dim] | None:
        if isinstance(factor, str):
            return 0, self.extents[factor] - 1
        left, right = self.bounds(factor.left), self.bounds(factor.right)
        if left is None or right is None:
            return None
        return dims.combine(factor.kind, left[0], right[0]), dims.combine(factor.kind, left[1], right[1])

    def _simplify_factor(self, factor: Factor) -> Dim:
        if not isinstance(factor, Compound):
            return dims.symbol(factor)
        left, right = self.simplify(factor.left), self.simplify(factor.right)
        if factor.kind == "floordiv":
            return self._quotient(left, right)
        for smaller, larger in ((left, right), (right, left)):
            if self.is_nonnegative(larger - smaller):
                return smaller if factor.kind == "min" else larger
        return dims.combine(factor.kind, left, right)

    def _quotient(self, dividend: Dim, divisor: Dim) -> Dim:
        whole: Dim = 0
        for factors, scale in by_moving_factors(dividend, self.extents).items():
            whole = whole + dims.product(map(dims.from_factor, factors)) * (dims.exact_quotient(scale, divisor) or 0)
        rest = dividend - whole * divisor
        if span := self.bounds(rest):
            for guess in (0, 1, -1, span[0] // divisor):
                start = guess * divisor
                if self.proves_nonnegative(span[0] - start) and self.proves_nonnegative(start + divisor - 1 - span[1]):
                    return whole + guess
        return whole + self._without_low_digits(rest, divisor) // divisor

    def _without_low_digits(self, dividend: Dim, divisor: Dim) -> Dim:
        """An axis cannot change the quotient if its whole run lies between two multiples of the divisor."""
        for name in sorted(self.extents.keys() & dims.symbols(dividend) - dims.nonlinear_symbols(dividend)):
            step = dims.coefficient(dividend, name)
            run, rest = step * self.extents[name], dividend - step * dims.symbol(name)
            is_fixed = dims.symbols(run, divisor).isdisjoint(self.extents) and is_surely_nonnegative(step)
            strides = divisor, *by_moving_factors(rest, self.extents).values()
            if is_fixed and all(self.divides(run, each) for each in strides):
                return self._without_low_digits(rest, divisor)
        return dividend
