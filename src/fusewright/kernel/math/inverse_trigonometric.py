"""Inverse trigonometric functions. Each is a multiple of pi/4 plus an odd polynomial of a number within 1/2 of 0."""

from __future__ import annotations

import math

from fusewright.kernel.builder import Value, copysign, lesser, mul_add, select, sqrt
from fusewright.kernel.math import coefficients
from fusewright.kernel.math.coefficients import Table
from fusewright.kernel.math.polynomials import polynomial


def arcsin(x: Value) -> Value:
    size = abs(x)
    outer, square = size > 0.5, _folded_square(size)
    t = select(outer, sqrt(square) * -2, size)
    return copysign(_angle(select(outer, 2, x.like(0)), t, square, coefficients.ARCSIN), x)


def arccos(x: Value) -> Value:
    size = abs(x)
    outer, square = size > 0.5, _folded_square(size)
    t = select(outer, sqrt(square) * copysign(2, x), -x)
    return _angle(select(outer, 2 - copysign(2, x), 2), t, square, coefficients.ARCSIN)


def arctan(x: Value) -> Value:
    octants, t = _nearest_octant(abs(x), x.like(1))
    return copysign(_angle(octants, t, t * t, coefficients.ARCTAN), x)


def arctan2(y: Value, x: Value) -> Value:
    """The angle of the point (x, y), with the special values of C's atan2."""
    rise, run = abs(y), abs(x)
    shrink = select(lesser(rise, run) > 1, 0.5, x.like(1))  # so that their sum cannot overflow
    # Two zeros lie along the x axis, and two infinities on a diagonal.
    both_zero, both_infinite = rise + run == 0, (rise == math.inf) & (run == math.inf)
    rise, run = select(both_infinite, 1, rise * shrink), select(both_infinite | both_zero, 1, run * shrink)
    octants, t = _nearest_octant(rise, run)
    leftward = x.as_signed() < 0
    octants, t = select(leftward, 4 - octants, octants), select(leftward, -t, t)
    return copysign(_angle(octants, t, t * t, coefficients.ARCTAN), y)


def _folded_square(size: Value) -> Value:
    """The square of `size` up to 1/2, and beyond it that of s, where arcsin(size) = pi/2 - 2*arcsin(s)."""
    return lesser(size * size, mul_add(size, -0.5, 0.5))


def _nearest_octant(rise: Value, run: Value) -> tuple[Value, Value]:
    """k and t with arctan(rise / run) = k*pi/4 + arctan(t) and |t| <= 1/2, for operands that are not negative."""
    steep, shallow = rise > run + run, run >= rise + rise
    numerator = select(steep, -run, select(shallow, rise, rise - run))
    denominator = select(steep, rise, select(shallow, run, rise + run))
    return select(steep, 2, select(shallow, 0, rise.like(1))), numerator / denominator


def _angle(octants: Value, t: Value, square: Value, table: Table) -> Value:
    """`octants * pi/4 + t + t * square * P(square)`."""
    high, low = coefficients.QUARTER_PI[t.bits]
    small_terms = mul_add(t * square, polynomial(square, table), octants * low)
    # Most of pi/4 is added last, so that no other rounding is of the result's size.
    most = 5 / 8
    return mul_add(octants, most, mul_add(octants, high - most, t) + small_terms)
