"""Powers, roots, and the exact remainder of a division."""

from __future__ import annotations

import math

import numpy as np

from fusewright.kernel import builder
from fusewright.kernel.builder import State, Value, copysign, is_finite, is_nan, mul_add, select, sqrt, trunc
from fusewright.kernel.math import coefficients, floats
from fusewright.kernel.math.exponential import exp2_normal, exp_extended, log_extended, saturating_exponent
from fusewright.kernel.math.floats import LOG_2, DoubleWord, bias, horner, mantissa_bits, polynomial

_CBRT_2, _CBRT_HALF = 1.2599210498948732, 0.7937005259840998


def power(x: Value, y: Value) -> Value:
    """`x**y` with the special values of C's pow."""
    size = abs(x)
    magnitude = _widened_power(size, y) if x.bits == 32 else _extended_power(size, y)

    def repair() -> State:
        at_limit = select((size == 0) ^ (y < 0), 0, x.like(math.inf))
        result = select((size == 0) | (size == math.inf), at_limit, select(size == 1, 1, magnitude))
        whole = trunc(y) == y
        odd = whole & (trunc(y * 0.5) != y * 0.5)
        result = select(odd, copysign(result, x), result)
        undefined = is_nan(x) | is_nan(y) | ((x < 0) & is_finite(x) & ~whole)
        return (select((x == 1) | (y == 0), 1, select(undefined, math.nan, result)),)

    ordinary = (x > 0) & (x + abs(y) < math.inf)
    return x.builder.rarely(~ordinary, repair, (magnitude,))[0]


def fixed_power(x: Value, y: float) -> Value:
    """`x**y` by multiplying, for a small multiple of a half. The product's roundings are carried along beside it."""
    whole, half = divmod(abs(y), 1)
    product = DoubleWord(x if whole else sqrt(x), x.like(0))
    for bit in f"{int(whole):b}"[1:]:
        product = product.squared() * x if bit == "1" else product.squared()
    product = product * sqrt(x) if whole and half else product
    product = product.reciprocal() if y < 0 else product
    size, limit = abs(product.high), 2.0 ** (bias(x) - mantissa_bits(x) - 4)
    ordinary = (size > 1 / limit) & (size < limit)
    result = select(ordinary, product.rounded(), size if half else product.high)
    return builder.select_rarely(~ordinary & (x != 0), lambda: power(x, x.like(y)), result)


def cbrt(x: Value) -> Value:
    m, e = floats.decompose(abs(x))
    third, biased_third = floats.nearest_whole(e, 1 / 3, offset=bias(x))
    leftover, biased_leftover = floats.nearest_whole(mul_add(third, -3, e), offset=bias(x))
    leftover_root = select(leftover > 0, _CBRT_2, select(leftover < 0, _CBRT_HALF, x.like(1)))
    # A guess with a third of the precision has an exact cube, so what it misses is known exactly.
    steps = 2.0 ** ((mantissa_bits(x) + 1) // 3 - 1)
    guess = floats.nearest_whole(polynomial(m, coefficients.CBRT) * leftover_root, steps)[0] * (1 / steps)
    cube = guess * guess * guess
    miss = mul_add(m, floats.power_of_two(biased_leftover), -cube) / cube
    root = mul_add(guess * miss, horner(miss, (1 / 3, -1 / 9, 5 / 81)), guess)  # the series of cbrt(1 + miss)
    return select(is_finite(e), copysign(root * floats.power_of_two(biased_third), x), x)


def hypot(x: Value, y: Value) -> Value:
    x, y = abs(x), abs(y)
    # Scaling by a power of two keeps the squares from overflow and underflow.
    threshold = 2.0 ** (bias(x) * 7 // 20)
    large, small = x + y > threshold, x + y < 1 / threshold

    def factor(if_large: float) -> Value:
        return select(large, if_large, select(small, 1 / if_large, x.like(1)))

    inward = factor(threshold**-2)
    a, b = x * inward, y * inward
    length = sqrt(mul_add(a, a, b * b)) * factor(threshold**2)
    return select((x == math.inf) | (y == math.inf), math.inf, length)


def _widened_power(x: Value, y: Value) -> Value:
    """`x**y` for a positive finite float32 `x`. float64 has the extra bits that the logarithm needs."""
    m, e = floats.decompose_normal(x.cast(np.float64))
    s = (m - 1) / (m + 1)
    logarithm = mul_add(s, polynomial(s * s, coefficients.LOG2_WIDENED), e)
    exponent = floats.clamp(logarithm * y.cast(np.float64), saturating_exponent(x))
    return exp2_normal(exponent, coefficients.EXP2_WIDENED).cast(x.dtype)


def _extended_power(x: Value, y: Value) -> Value:
    """`x**y` for a positive finite float64 `x`."""
    exponent = log_extended(x) * y
    limit = saturating_exponent(x) * LOG_2
    held = DoubleWord(floats.clamp(exponent.high, limit), select(abs(exponent.high) < limit, exponent.low, 0))
    factor, twice_biased = exp_extended(held)
    return floats.scale(factor.high, twice_biased)


def fmod(x: Value, y: Value) -> Value:
    """C's fmod, bit for bit: what is left of `x`, with its sign, after taking away whole multiples of `y`."""
    if x.bits == 32 and not x.builder.has_fma:  # half of a float32 would make most quotients huge
        return fmod(x.cast(np.float64), y.cast(np.float64)).cast(x.dtype)
    dividend, divisor = abs(x), abs(y)
    quotient_bits = mantissa_bits(x) + 1 if x.builder.has_fma else mantissa_bits(x) // 2

    def by_long_division() -> Value:
        """Each step takes away multiples of the divisor times a power of two, so that its quotient is exact."""
        is_odd = ~(is_finite(x) & (divisor >= np.finfo(x.dtype).smallest_normal))

        def step(state: State) -> State:
            gap = (state[0].as_signed() - divisor.as_signed()) >> mantissa_bits(x)
            scaled = divisor.as_signed() + (builder.greater(0, gap - (quotient_bits - 2)) << mantissa_bits(x))
            return (_left_over(state[0], scaled.bitcast(x.dtype))[0],)

        (rest,) = x.builder.repeat(lambda state: ~is_odd & (state[0] >= divisor), step, (select(is_odd, 0, dividend),))
        return builder.select_rarely(is_odd, lambda: x.builder.call_library("fmod", x, y), rest)

    left, quotient = _left_over(dividend, divisor)
    return copysign(builder.select_rarely(quotient >= 2.0**quotient_bits, by_long_division, left), x)


def _left_over(dividend: Value, divisor: Value) -> State:
    """For magnitudes: the remainder, which is exact if the quotient is small enough, and that quotient."""
    quotient = trunc(dividend / divisor)
    if dividend.builder.has_fma:
        left = mul_add(-quotient, divisor, dividend)
    else:
        high = floats.upper_half(divisor)
        left = (dividend - quotient * high) - quotient * (divisor - high)
    left = select(left < 0, left + divisor, left)  # the division may have rounded up to a whole number
    return select(dividend < divisor, dividend, left), quotient
