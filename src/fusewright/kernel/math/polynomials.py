"""Evaluating the polynomials of `coefficients`."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.kernel.builder import Value, mul_add
from fusewright.kernel.math.coefficients import Table

_LONGEST_CHAIN = 7


def horner(x: Value, coefficients: Sequence[Value | float]) -> Value:
    """The polynomial with these coefficients, lowest degree first, as one chain of multiply-adds."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = mul_add(total, x, coefficient)
    return total


def polynomial(x: Value, table: Table) -> Value:
    """The table's polynomial for the width of `x`."""
    coefficients = table[x.bits]
    if len(coefficients) <= _LONGEST_CHAIN:
        return horner(x, coefficients)
    # Even and odd terms run side by side. The constant comes last, so that only one rounding is of its size.
    square = x * x
    return horner(x, (coefficients[0], horner(square, coefficients[1::2]), horner(square, coefficients[2::2])))


def odd_polynomial(x: Value, table: Table) -> Value:
    """`x + x**3 * P(x**2)`, with the sign of a zero kept."""
    square = x * x
    excess = mul_add(square, polynomial(square, table), 0.0)  # adding 0 turns -0 into +0
    return mul_add(x, excess, x)
