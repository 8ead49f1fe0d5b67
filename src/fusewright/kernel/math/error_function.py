"""The error function and its complement."""

from __future__ import annotations

from fusewright.kernel.builder import Value, copysign, lesser, mul_add, select
from fusewright.kernel.math import coefficients
from fusewright.kernel.math.exponential import exp2_normal, exp_extended
from fusewright.kernel.math.floats import scale
from fusewright.kernel.math.pairs import exact_product, ordered_sum
from fusewright.kernel.math.polynomials import polynomial

_ERF_ROUNDS_TO_ONE = {32: 4, 64: 6}
_ERFC_ROUNDS_TO_ZERO = {32: 10.5, 64: 27.5}


def erf(x: Value) -> Value:
    size = lesser(_ERF_ROUNDS_TO_ONE[x.bits], abs(x))
    inner = mul_add(size, polynomial(size * size, coefficients.ERF), size)
    outer = 1 - exp2_normal(polynomial(size - 1, coefficients.ERF_TAIL))
    return copysign(select(size < 1, inner, outer), x)


def erfc(x: Value) -> Value:
    size = lesser(_ERFC_ROUNDS_TO_ZERO[x.bits], abs(x))
    inner = mul_add(-x, polynomial(size * size, coefficients.ERF), 1 - x)
    gaussian, twice_biased = exp_extended(exact_product(size, -size))
    numerator = ordered_sum(1, polynomial((size - 3) / (size + 3), coefficients.ERFC))
    outer = scale((gaussian * numerator / ordered_sum(1, size + size)).rounded(), twice_biased)
    return select(size < 0.5, inner, select(x < 0, 2 - outer, outer))
