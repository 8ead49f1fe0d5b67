"""Functions of statistics: the normal distribution and its inverse, the logit, and the logarithm of gamma.

Most are the product of a factor that has the function's zeros and its growth, and of a polynomial that varies little.
So the tails are as accurate as the middle. The bound is 6 ULP, in float32 and in float64.
"""

from __future__ import annotations

import math

from fusewright.kernel.builder import State, Value, is_finite, is_nan, lesser, mul_add, select, select_rarely, sqrt
from fusewright.kernel.math import coefficients, floats
from fusewright.kernel.math.exponential import exp_extended, log, log1p, log_of_pair, logaddexp, saturating_exponent
from fusewright.kernel.math.floats import LOG_2, DoubleWord, exact_product, ordered_sum, polynomial

# Where one polynomial takes over from another
_INVERSE_TAIL, _STIRLING = 6, 8


def erfcx(x: Value) -> Value:
    """exp(x**2) * erfc(x)."""
    scaled = _scaled_erfc(abs(x))
    held = lesser(math.sqrt(saturating_exponent(x) * LOG_2), -x)
    return select_rarely(x < 0, lambda: mul_add(_gaussian(held, 1, x.like(1)), 2, -scaled), scaled)


def ndtr(x: Value) -> Value:
    """The standard normal distribution function."""
    tail = _normal_tail(x, _scaled_normal_tail(x))
    return select(x < 0, tail, 1 - tail)


def log_ndtr(x: Value) -> Value:
    scaled = _scaled_normal_tail(x)
    tail = _normal_tail(x, scaled)
    logarithm = log_of_pair(floats.select_pair(x < 0, DoubleWord(scaled, x.like(0)), ordered_sum(1, -tail)))
    return -abs(select(x < 0, mul_add(x * -0.5, x, logarithm), logarithm))


def _scaled_erfc(x: Value) -> Value:
    """erfcx(x), for x >= 0."""
    held = lesser(2.0**60, x)
    t = held / (held + 3)
    return mul_add(t, polynomial(mul_add(t, 2, -1), coefficients.ERFCX), 0.5) / (x + 0.5)


def _scaled_normal_tail(x: Value) -> Value:
    return 0.5 * _scaled_erfc(abs(x) * math.sqrt(0.5))


def _normal_tail(x: Value, scaled: Value) -> Value:
    return _gaussian(lesser(math.sqrt(2 * saturating_exponent(x) * LOG_2), abs(x)), -0.5, scaled)


def _gaussian(x: Value, rate: float, factor: Value) -> Value:
    """factor * exp(rate * x**2), where the rate is a power of two. Rounding the square would cost hundreds of ULP."""
    near_one, twice_biased = exp_extended(exact_product(x, x * rate))
    return floats.scale(mul_add(near_one.high, factor, near_one.low * factor), twice_biased)


def erfinv(y: Value) -> Value:
    return mul_add(y, _inverse_ratio((1 - y) * (1 + y)), 0.0)  # in SciPy no zero is negative


def erfcinv(q: Value) -> Value:
    return -(q - 1) * _inverse_ratio(q * (2 - q))


def ndtri(p: Value) -> Value:
    """The inverse of `ndtr`."""
    high, low = coefficients.SQRT_8[p.bits]
    return mul_add(p - 0.5, high, (p - 0.5) * low) * _inverse_ratio(4 * p * (1 - p))


def _inverse_ratio(gap: Value) -> Value:
    """erfinv(y) / y, from `1 - y**2`. The variable is that of Giles, "Approximating the erfinv function"."""
    w = -log(gap)
    return select_rarely(w > _INVERSE_TAIL, lambda: _tail_ratio(gap, w), polynomial(w - 1, coefficients.ERFINV))


def _tail_ratio(gap: Value, w: Value) -> Value:
    """By Newton's method on log(erfc), from an asymptotic guess that has three digits."""
    y = sqrt(1 - gap)

    def improved(state: State) -> State:
        x, steps = state
        scaled = _scaled_erfc(x)
        miss = log(scaled * (1 + y)) + mul_add(x, -x, w)
        return mul_add(miss, scaled * (math.sqrt(math.pi) / 2), x), steps - 1

    guess = sqrt(w - 0.5 * log(w * (math.pi / 4)))
    x, _ = w.builder.repeat(lambda state: state[1] > 0, improved, (guess, w.like(2 if w.bits == 32 else 3)))
    return select(gap == 0, math.inf, x / y)


def logit(p: Value) -> Value:
    return log_of_pair(DoubleWord(p, p.like(0)) / ordered_sum(1, -p))


def log_expit(x: Value) -> Value:
    return -logaddexp(x.like(0), -x)


def xlogy(x: Value, y: Value) -> Value:
    return select((x == 0) & ~is_nan(y), 0, x * log(y))


def xlog1py(x: Value, y: Value) -> Value:
    return select((x == 0) & ~is_nan(y), 0, x * log1p(y))


def gammaln(x: Value) -> Value:
    """log(abs(gamma(x))). Below zero it is a difference of two terms, and its error is relative to those."""
    is_reflected = x < 0.5
    direct = _log_gamma(select(is_reflected, 1 - x, x))

    def reflected() -> Value:
        r = abs(x - x.apply("rint"))
        sine = floats.odd_polynomial(r, coefficients.SINC)
        return select(is_finite(x), select(r == 0, math.inf, -log(sine) - direct), x)

    return select_rarely(is_reflected, reflected, direct)


def _log_gamma(x: Value) -> Value:
    """For x >= 1/2."""
    logarithm, inverse = log(x), 1 / x
    small = mul_add((x - 2) * logarithm, polynomial(logarithm, coefficients.LOG_GAMMA), 0.0)  # 0 turns -0 into +0
    series = mul_add(inverse, polynomial(inverse * inverse, coefficients.STIRLING), (math.log(math.tau) - 1) / 2)
    return select(x < _STIRLING, small, mul_add(x - 0.5, logarithm - 1, series))
