"""Sizes and indices that are not known until a call: integer polynomials over symbols that are never negative.

A `Dim` is a plain `int` wherever it can be, and equal polynomials compare equal. The algebra is small on purpose: a
general algebra system would take most of the compile time.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

Dim: TypeAlias = "int | Polynomial"
Shape: TypeAlias = "tuple[Dim, ...]"
Values: TypeAlias = Mapping[str, Any]
"""Each symbol's value. One that varies in loops has an array, with an axis for each loop and the innermost first."""

SMALL_EXTENT = 16
"""Code is specialized on extents up to this one; larger ones are arguments."""

memoized = functools.lru_cache(maxsize=4096, typed=True)  # repeated layers do the same arithmetic

_NO_SYMBOLS: frozenset[str] = frozenset()


class Compound(NamedTuple):
    """A factor that no polynomial can express."""

    kind: Literal["floordiv", "min", "max"]
    left: Dim
    right: Dim

    def __str__(self) -> str:
        if self.kind == "floordiv":
            return f"({_grouped(self.left)}//{_grouped(self.right)})"
        return f"{self.kind}({self.left}, {self.right})"


Factor: TypeAlias = "str | Compound"
Term: TypeAlias = "tuple[tuple[Factor, ...], int]"


class Polynomial:
    """A sum of terms, each a product of factors with an integer coefficient. Start from `symbol`."""

    __slots__ = ("_hash", "_text", "nonlinear_symbols", "outermost_compounds", "symbols", "terms")

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms
        names: list[str] = []
        inner: list[Compound] = []
        for factors, _ in terms:
            for factor in factors:
                if isinstance(factor, str):
                    names.append(factor)
                else:
                    inner.append(factor)
        self.outermost_compounds = tuple(inner)
        self.nonlinear_symbols = symbols(*[side for x in inner for side in (x.left, x.right)]) if inner else _NO_SYMBOLS
        self.symbols: frozenset[str] = self.nonlinear_symbols.union(names)
        self._hash = hash(terms)
        self._text = ""  # terms are sorted by it, so it is asked for again and again

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __reduce__(self) -> tuple[object, ...]:
        return Polynomial, (self.terms,)  # a string has another hash in each process

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _sum(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return self if other == 1 else _product(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, divisor: Dim) -> Dim:
        """The divisor must be positive."""
        return _quotient(self, divisor)

    def __rfloordiv__(self, dividend: int) -> Dim:
        return dividend and from_factor(Compound("floordiv", dividend, self))

    def __repr__(self) -> str:
        if not self._text:
            products = ("*".join(map(str, (count,) * (count != 1 or not fs) + fs)) for fs, count in self.terms)
            self._text = " + ".join(products).replace("-1*", "-").replace("+ -", "- ")
        return self._text


@memoized
def _sum(a: Polynomial, b: Dim) -> Dim:
    return from_terms((*a.terms, *terms(b)))


@memoized
def _product(a: Polynomial, b: Dim) -> Dim:
    return from_terms((_sorted(fs + gs), x * y) for fs, x in a.terms for gs, y in terms(b))


@memoized
def _quotient(dividend: Polynomial, divisor: Dim) -> Dim:
    if not isinstance(divisor, int):
        return exact_quotient(dividend, divisor) or from_factor(Compound("floordiv", dividend, divisor))
    whole = from_terms((factors, count // divisor) for factors, count in dividend.terms if count % divisor == 0)
    rest = dividend - whole * divisor
    return whole + (rest // divisor if isinstance(rest, int) else from_factor(Compound("floordiv", rest, divisor)))


@memoized
def symbol(name: str) -> Polynomial:
    return from_factor(name)


def terms(dim: Dim) -> tuple[Term, ...]:
    return dim.terms if isinstance(dim, Polynomial) else (((), dim),)


def from_factor(factor: Factor) -> Polynomial:
    return Polynomial((((factor,), 1),))


def from_terms(parts: Iterable[Term]) -> Dim:
    totals: dict[tuple[Factor, ...], int] = {}
    for factors, count in parts:
        totals[factors] = totals.get(factors, 0) + operator.index(count)  # equal results are shared
    constant = totals.pop((), 0)
    kept = [term for term in totals.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: [*map(str, term[0])])
    return Polynomial((*kept, ((), constant)) if constant else tuple(kept)) if kept else constant


def symbols(*dims: Dim) -> frozenset[str]:
    found = [dim.symbols for dim in dims if isinstance(dim, Polynomial)]
    return found[0] if len(found) == 1 else _NO_SYMBOLS.union(*found)


def symbol_name(dim: Dim) -> str | None:
    """The name, if `dim` is one symbol and nothing more."""
    match terms(dim):
        case (((str(name),), 1),):
            return name
    return None


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def may_equal(first: Sequence[object], second: Sequence[object]) -> bool:
    """Whether two shapes have one rank, and agree wherever both extents are numbers."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))


def dot(left: Iterable[Dim], right: Iterable[Dim]) -> Dim:
    return from_terms(term for a, b in zip(left, right, strict=True) for term in terms(a * b))


def ceil_divide(dividend: Dim, divisor: Dim) -> Dim:
    return (dividend + divisor - 1) // divisor


def remainder(dividend: Dim, divisor: Dim) -> Dim:
    return dividend - divisor * (dividend // divisor)


@memoized
def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The polynomial that gives `dividend` when it is multiplied by `divisor`, if there is one."""
    factors, count = _leading_term(divisor)
    quotient: Dim = 0
    while dividend != 0:
        own_factors, own_count = _leading_term(dividend)
        if not count or own_count % count or Counter(factors) - Counter(own_factors):
            return None
        part = from_terms([(_sorted(tuple((Counter(own_factors) - Counter(factors)).elements())), own_count // count)])
        quotient, dividend = quotient + part, dividend - part * divisor
    return quotient


def minimum(a: Dim, b: Dim) -> Dim:
    a_is_larger = is_nonnegative(a - b)
    return from_factor(Compound("min", a, b)) if a_is_larger is None else b if a_is_larger else a


def maximum(a: Dim, b: Dim) -> Dim:
    a_is_larger = is_nonnegative(a - b)
    return from_factor(Compound("max", a, b)) if a_is_larger is None else a if a_is_larger else b


def is_nonnegative(dim: Dim) -> bool | None:
    """Yes, no, or None where that depends on the symbols or is too hard to tell."""
    if isinstance(dim, int):
        return dim >= 0
    if not all(_factor_is_nonnegative(factor) for factors, _ in dim.terms for factor in factors):
        return None
    if all(count > 0 for _, count in dim.terms):
        return True
    return False if all(count < 0 for _, count in dim.terms) and constant_term(dim) < 0 else None


def constant_term(dim: Dim) -> int:
    factors, count = terms(dim)[-1]
    return 0 if factors else count


@memoized
def coefficient(dim: Dim, name: str) -> Dim:
    """How much `dim` grows with each step of a symbol in which it is linear."""
    return from_terms((tuple(f for f in fs if f != name), count) for fs, count in terms(dim) if name in fs)


def compounds(dim: Dim) -> list[Compound]:
    """The factors that are not symbols, each after those that it holds."""
    outermost = dim.outermost_compounds if isinstance(dim, Polynomial) else ()
    return [each for factor in outermost for each in (*compounds(factor.left), *compounds(factor.right), factor)]


def nonlinear_symbols(*dims: Dim) -> frozenset[str]:
    """The symbols that are divided or clamped, so that `coefficient` does not give their whole effect."""
    return _NO_SYMBOLS.union(*[dim.nonlinear_symbols for dim in dims if isinstance(dim, Polynomial)])


def combine(kind: str, left: Dim, right: Dim) -> Dim:
    return _COMBINE[kind](left, right)


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """Replace symbols, all at once."""
    if isinstance(dim, int):
        return dim
    replaced = [(name, values[name]) for name in dim.symbols if name in values]
    return _substituted(dim, *replaced) if replaced else dim


@memoized
def _substituted(dim: Polynomial, *replaced: tuple[str, Dim]) -> Dim:
    values = dict(replaced)

    def replace(factor: Factor) -> Dim:
        if isinstance(factor, str):
            return values[factor] if factor in values else symbol(factor)
        return combine(factor.kind, substitute(factor.left, values), substitute(factor.right, values))

    return dot((product(map(replace, factors)) for factors, _ in dim.terms), (count for _, count in dim.terms))


def evaluate(dim: Dim, sizes: Values) -> Any:
    """The value of `dim`, given every one of its symbols: an int, or an array if it changes with a loop."""
    if isinstance(dim, int):
        return dim
    total = 0
    for factors, count in dim.terms:
        for factor in factors:
            if isinstance(factor, str):
                count = count * sizes[factor]
            else:
                left, right = evaluate(factor.left, sizes), evaluate(factor.right, sizes)
                count = count * _COMPUTE[factor.kind][type(left) is type(right) is int](left, right)
        total = total + count
    return total


def largest(dim: Dim, sizes: Values) -> int:
    """The value of `dim`, in the iteration where it is largest."""
    value = evaluate(dim, sizes)
    return value if type(value) is int else int(value.max())


def varying_in(sizes: Values) -> dict[str, int]:
    """The symbols that change with loops, each with the number of those."""
    return {name: value.ndim for name, value in sizes.items() if isinstance(value, np.ndarray)}


def evaluate_all(dims: Iterable[Dim], sizes: Values) -> tuple[int, ...]:
    return tuple([dim if type(dim) is int else evaluate(dim, sizes) for dim in dims])


_COMBINE: dict[str, Callable[[Dim, Dim], Dim]] = {"floordiv": operator.floordiv, "min": minimum, "max": maximum}
_COMPUTE: dict[str, tuple[Callable[[Any, Any], Any], ...]] = {  # on arrays, and on ints
    "floordiv": (operator.floordiv, operator.floordiv),
    "min": (np.minimum, min),
    "max": (np.maximum, max),
}


def _leading_term(dim: Dim) -> Term:
    return max(terms(dim), key=lambda term: (len(term[0]), [str(factor) for factor in term[0]]))


def _sorted(factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
    return tuple(sorted(factors, key=str)) if len(factors) > 1 else factors


def _grouped(dim: Dim) -> str:
    return str(dim) if isinstance(dim, int) or symbol_name(dim) else f"({dim})"


def factor_symbols(factor: Factor) -> Iterable[str]:
    return (factor,) if isinstance(factor, str) else symbols(factor.left, factor.right)


def _factor_is_nonnegative(factor: Factor) -> bool:
    if isinstance(factor, str):
        return True
    sides = (is_nonnegative(factor.left), is_nonnegative(factor.right))
    return any(sides) if factor.kind == "max" else all(sides)
