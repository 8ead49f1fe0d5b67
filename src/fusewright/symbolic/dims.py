"""Sizes and indices that are not known until a call: integer polynomials over symbols that are never negative.

A `Dim` is a plain `int` wherever it can be, and equal polynomials are one object. The algebra is small on purpose: a
general algebra system would take most of the compile time.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from fusewright.support.dag import InternTable
from fusewright.support.records import memoized

Dim: TypeAlias = "int | Polynomial"
Shape: TypeAlias = "tuple[Dim, ...]"
Values: TypeAlias = Mapping[str, Any]
"""Each symbol's value. One that varies in loops has an array, with an axis for each loop and the innermost first."""

SMALL_EXTENT = 16
"""Code is specialized on extents up to this one; larger ones are arguments."""

_NO_SYMBOLS: frozenset[str] = frozenset()


class Compound(NamedTuple):
    """A factor that no polynomial can express."""

    kind: Literal["floordiv", "min", "max"]
    left: Dim
    right: Dim

    @memoized
    def __str__(self) -> str:
        if self.kind == "floordiv":
            return f"({_grouped(self.left)}//{_grouped(self.right)})"
        return f"{self.kind}({self.left}, {self.right})"


Factor: TypeAlias = "str | Compound"
Term: TypeAlias = "tuple[tuple[Factor, ...], int]"


class Polynomial:
    """A sum of terms, each a product of factors with an integer coefficient. Start from `symbol`.

    Polynomials are interned, so equality is identity, and looking up a result is much quicker than any arithmetic.
    """

    __slots__ = ("__weakref__", "_text", "nonlinear_symbols", "outermost_compounds", "symbols", "terms")
    _table: ClassVar[InternTable[Polynomial]] = InternTable()

    terms: tuple[Term, ...]
    symbols: frozenset[str]
    nonlinear_symbols: frozenset[str]
    outermost_compounds: tuple[Compound, ...]
    _text: str

    def __new__(cls, terms: tuple[Term, ...]) -> Polynomial:
        return cls._table.get(terms, _new_polynomial, terms)

    def __reduce__(self) -> tuple[object, ...]:
        return Polynomial, (self.terms,)

    @memoized
    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else from_terms((*self.terms, *terms(other)))

    @memoized
    def __mul__(self, other: Dim) -> Dim:
        return self if other == 1 else from_terms(_multiplied(self.terms, terms(other)))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    @memoized
    def __sub__(self, other: Dim) -> Dim:
        return from_terms((*self.terms, *[(factors, -count) for factors, count in terms(other)]))

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    @memoized
    def __floordiv__(self, divisor: Dim) -> Dim:
        """The divisor must be positive."""
        if not isinstance(divisor, int):
            return exact_quotient(self, divisor) or from_factor(Compound("floordiv", self, divisor))
        whole = from_terms([(factors, count // divisor) for factors, count in self.terms if count % divisor == 0])
        rest = from_terms([(factors, count) for factors, count in self.terms if count % divisor])
        return whole + (rest // divisor if isinstance(rest, int) else from_factor(Compound("floordiv", rest, divisor)))

    def __rfloordiv__(self, dividend: int) -> Dim:
        return dividend and from_factor(Compound("floordiv", dividend, self))

    def __repr__(self) -> str:
        if not self._text:
            products = ("*".join(map(str, (count,) * (count != 1 or not fs) + fs)) for fs, count in self.terms)
            self._text = " + ".join(products).replace("-1*", "-").replace("+ -", "- ")
        return self._text


def _new_polynomial(terms: tuple[Term, ...]) -> Polynomial:
    made = object.__new__(Polynomial)
    names: list[str] = []
    inner: list[Compound] = []
    for factors, _ in terms:
        for factor in factors:
            if isinstance(factor, str):
                names.append(factor)
            else:
                inner.append(factor)
    made.terms, made.outermost_compounds, made._text = terms, tuple(inner), ""
    made.nonlinear_symbols = _NO_SYMBOLS.union(*map(factor_symbols, inner))
    made.symbols = made.nonlinear_symbols.union(names)
    return made


def _multiplied(left: Sequence[Term], right: Sequence[Term]) -> list[Term]:
    return [(_sorted(fs + gs) if fs and gs else fs or gs, x * y) for fs, x in left for gs, y in right]


@memoized
def symbol(name: str) -> Polynomial:
    return from_factor(name)


def terms(dim: Dim) -> tuple[Term, ...]:
    return dim.terms if isinstance(dim, Polynomial) else (((), dim),)


@memoized
def from_factor(factor: Factor) -> Polynomial:
    return Polynomial((((factor,), 1),))


def from_terms(parts: Iterable[Term]) -> Dim:
    totals: dict[tuple[Factor, ...], int] = {}
    for factors, count in parts:
        totals[factors] = totals.get(factors, 0) + operator.index(count)  # equal results are shared
    constant = totals.pop((), 0)
    kept = [(factors, count) for factors in sorted(totals, key=_texts) if (count := totals[factors])]
    return Polynomial((*kept, ((), constant)) if constant else tuple(kept)) if kept else constant


@memoized
def symbols(*dims: Dim) -> frozenset[str]:
    found = [dim.symbols for dim in dims if isinstance(dim, Polynomial)]
    return found[0] if len(found) == 1 else _NO_SYMBOLS.union(*found)


@memoized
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
    return _dot(tuple(left), tuple(right))


@memoized
def _dot(left: Shape, right: Shape) -> Dim:
    return from_terms([term for a, b in zip(left, right, strict=True) for term in terms(a * b)])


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


@memoized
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


@memoized
def compounds(dim: Dim) -> tuple[Compound, ...]:
    """The factors that are not symbols, each after those that it holds."""
    outermost = dim.outermost_compounds if isinstance(dim, Polynomial) else ()
    return tuple(each for factor in outermost for each in (*compounds(factor.left), *compounds(factor.right), factor))


@memoized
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

    parts: list[Term] = []
    for factors, count in dim.terms:
        if values.keys().isdisjoint(_symbols_among(factors)):
            parts.append((factors, count))
        else:
            parts += terms(math.prod(map(replace, factors), start=count))
    return from_terms(parts)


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
    return max(terms(dim), key=lambda term: (len(term[0]), _texts(term[0])))


@memoized
def _texts(factors: tuple[Factor, ...]) -> tuple[str, ...]:
    """What terms are sorted by."""
    return tuple(map(str, factors))


@memoized
def _symbols_among(factors: tuple[Factor, ...]) -> frozenset[str]:
    return _NO_SYMBOLS.union(*map(factor_symbols, factors))


@memoized
def _sorted(factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
    return tuple(sorted(factors, key=str))


def _grouped(dim: Dim) -> str:
    return str(dim) if isinstance(dim, int) or symbol_name(dim) else f"({dim})"


def factor_symbols(factor: Factor) -> Collection[str]:
    return (factor,) if isinstance(factor, str) else symbols(factor.left, factor.right)


def _factor_is_nonnegative(factor: Factor) -> bool:
    if isinstance(factor, str):
        return True
    sides = (is_nonnegative(factor.left), is_nonnegative(factor.right))
    return any(sides) if factor.kind == "max" else all(sides)
