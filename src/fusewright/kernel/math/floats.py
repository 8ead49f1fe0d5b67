"""What the elementary functions are built from, with only the instructions that every vector unit has.

That is work on exponents and mantissas, double-word arithmetic, polynomials, and conversions of float16.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fusewright.kernel.builder import Operand, State, Value, greater, is_nan, lesser, mul_add, select, sqrt
from fusewright.kernel.math.coefficients import Table
from fusewright.support.records import immutable

LOG_2 = 0.6931471805599453
LOG2_E = 1.4426950408889634

_LONGEST_CHAIN = 7  # of multiply-adds in a polynomial

# float16, and how it differs from float32.
_BIAS_GAP = 2.0 ** (127 - 15)
_FRACTION_GAP = 23 - 10
_INFINITY, _NAN, _SIGN = 0x7C00, 0x7E00, 0x8000


def mantissa_bits(x: Value) -> int:
    """How many bits follow the binary point."""
    return int(np.finfo(x.dtype).nmant)


def bias(x: Value) -> int:
    """What the exponent field holds for 1.0. It is also the largest exponent."""
    return int(np.finfo(x.dtype).maxexp) - 1


def clamp(x: Value, limit: float) -> Value:
    """`x` held between `-limit` and `limit`. NaN passes through."""
    return greater(-limit, lesser(limit, x))


def unless_tiny(x: Value, result: Value) -> Value:
    """`result`, or `x` where a function that starts as x + c*x**2 rounds to it. That covers -0 and subnormals."""
    return select(abs(x) < 2.0 ** -(mantissa_bits(x) + 2), x, result)


def upper_half(x: Value) -> Value:
    """`x` cut to half of its precision, so that the product of two such numbers is exact."""
    return (x.as_unsigned() & -(1 << (mantissa_bits(x) // 2 + 1))).bitcast(x.dtype)


def nearest_whole(x: Value, factor: float = 1, *, offset: int = 0) -> tuple[Value, Value]:
    """The whole number n nearest to `x * factor`: as a float, and as an integer whose low bits are `n + offset`.

    n must be well within the range where floats still have a fraction.
    """
    shifter = 1.5 * 2.0 ** mantissa_bits(x) + offset  # a sum this large has no bits left for a fraction
    shifted = x + shifter if factor == 1 else mul_add(x, factor, shifter)
    return shifted - shifter, shifted.as_unsigned()


def power_of_two(biased: Value) -> Value:
    """The normal float 2**n, from an integer whose low bits are `n + bias`."""
    dtype = np.dtype(f"f{biased.dtype.itemsize}")
    return (biased << int(np.finfo(dtype).nmant)).bitcast(dtype)


def scale(x: Value, twice_biased: Value) -> Value:
    """`x * 2**n`, from an integer whose low bits are `n + 2 * bias`. Two factors reach subnormals and overflow."""
    half = twice_biased >> 1
    return x * power_of_two(half) * power_of_two(twice_biased - half)


def decompose_normal(x: Value) -> tuple[Value, Value]:
    """Floats m and e with `x == m * 2**e` and sqrt(1/2) <= m < sqrt(2), for a positive normal `x`."""
    width = mantissa_bits(x)
    lowest = _bits_of(math.sqrt(0.5), x)
    carried = x.as_unsigned() + (_bits_of(1, x) - lowest)  # mantissas from sqrt(2) up carry into the exponent
    mantissa = (carried & ((1 << width) - 1)) + lowest
    shifted_exponent = (carried >> width) | _bits_of(2.0**width, x)
    return mantissa.bitcast(x.dtype), shifted_exponent.bitcast(x.dtype) - (2.0**width + bias(x))


def decompose(x: Value) -> tuple[Value, Value]:
    """`decompose_normal` for any `x`. Where log(x) is infinite or NaN, e is that value and m stays in its range."""
    smallest = 2.0 ** (1 - bias(x))
    mantissa, exponent = decompose_normal(x)

    def repair() -> State:
        subnormal, lift = x < smallest, mantissa_bits(x)
        m, e = decompose_normal(select(subnormal, x * 2.0**lift, x))
        e = select(x < math.inf, select(subnormal, e - lift, e), x)
        return m, select(x == 0, -math.inf, select(x < 0, math.nan, e))

    abnormal = x.as_unsigned() - _bits_of(smallest, x) >= _bits_of(math.inf, x) - _bits_of(smallest, x)
    mantissa, exponent = x.builder.rarely(abnormal, repair, (mantissa, exponent))
    return mantissa, exponent


def _bits_of(number: float, like: Value) -> int:
    return int(np.array(number, like.dtype).view(f"u{like.dtype.itemsize}"))


@immutable
class DoubleWord:
    """Nearly twice a float's precision, for the few steps whose rounding would show in a result.

    It is the sum `high + low`, where `low` is far smaller. Arithmetic that makes `high` infinite makes `low` NaN.
    """

    high: Value
    low: Value

    def rounded(self) -> Value:
        return self.high + self.low

    def plus_smaller(self, other: DoubleWord) -> DoubleWord:
        """The sum, under the condition of `ordered_sum`."""
        total = ordered_sum(self.high, other.high)
        return DoubleWord(total.high, total.low + (self.low + other.low))

    def __mul__(self, other: DoubleWord | Value) -> DoubleWord:
        if isinstance(other, Value):
            product = exact_product(self.high, other)
            return DoubleWord(product.high, mul_add(self.low, other, product.low))
        product = self * other.high
        return DoubleWord(product.high, mul_add(self.high, other.low, product.low))

    def __truediv__(self, other: DoubleWord) -> DoubleWord:
        quotient = self.high / other.high
        remainder = mul_add(-quotient, other.low, _residual(self.high, quotient, other.high) + self.low)
        return DoubleWord(quotient, remainder / other.high)

    def squared(self) -> DoubleWord:
        product = exact_product(self.high, self.high)
        return DoubleWord(product.high, mul_add(self.high + self.high, self.low, product.low))

    def reciprocal(self) -> DoubleWord:
        one = self.high.like(1)
        inverse = one / self.high
        return DoubleWord(inverse, mul_add(-inverse, self.low, _residual(one, inverse, self.high)) * inverse)

    def sqrt(self) -> DoubleWord:
        root = sqrt(self.high)
        correction = (_residual(self.high, root, root) + self.low) / (root + root)
        return DoubleWord(root, select(root == 0, 0, correction))


def select_pair(condition: Value, if_true: DoubleWord, if_false: DoubleWord) -> DoubleWord:
    return DoubleWord(select(condition, if_true.high, if_false.high), select(condition, if_true.low, if_false.low))


def ordered_sum(larger: Operand, smaller: Value) -> DoubleWord:
    """Fast2Sum. It is exact if `larger` is a multiple of the ULP of `smaller`, as 0 and all larger floats are."""
    total = smaller + larger
    return DoubleWord(total, (larger - total) + smaller)


def exact_sum(a: Value, b: Operand) -> DoubleWord:
    total = a + b
    share_of_b = total - a
    return DoubleWord(total, (a - (total - share_of_b)) + (b - share_of_b))


def exact_product(a: Value, b: Value) -> DoubleWord:
    product = a * b
    if a.builder.has_fma:
        return DoubleWord(product, mul_add(a, b, -product))
    a_high, b_high = upper_half(a), upper_half(b)
    a_low, b_low = a - a_high, b - b_high
    return DoubleWord(product, (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low)


def _residual(target: Value, a: Value, b: Value) -> Value:
    """`target - a * b`, for a product so near the target that rounding it would lose the difference."""
    if a.builder.has_fma:
        return mul_add(-a, b, target)
    product = exact_product(a, b)
    return (target - product.high) - product.low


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


def is_half(x: Value) -> bool:
    return x.dtype.char == "e"


def widen(x: Value) -> Value:
    """A float16 as float32, in which NumPy too computes with it. Any other value stays as it is."""
    if not is_half(x):
        return x
    bits = x.as_unsigned().cast(np.uint32)
    shifted = (bits & 0x7FFF) << _FRACTION_GAP
    finite = (shifted.bitcast(np.float32) * _BIAS_GAP).as_unsigned()
    magnitude = select((bits & _INFINITY) == _INFINITY, shifted | 0x7F800000, finite)
    return (magnitude | (bits & _SIGN) << 16).bitcast(np.float32)


def narrow(x: Value) -> Value:
    """A float32 or float64 rounded, once, to float16."""
    magnitude = lesser(2.0**16, abs(x))
    binade = (magnitude.as_unsigned() & x.like(np.inf).as_unsigned()).bitcast(x.dtype)
    # Adding a number whose last bit is worth one float16 step makes the hardware do the rounding.
    rounder = greater(2.0**-14, binade) * 2.0 ** (np.finfo(x.dtype).nmant - 10)
    rounded = (magnitude + rounder - rounder).cast(np.float32)
    bits = ((rounded * (1 / _BIAS_GAP)).as_unsigned() >> _FRACTION_GAP).cast(np.uint16)
    sign = (x.as_unsigned() >> (x.bits - 16)).cast(np.uint16) & _SIGN
    return (select(is_nan(x), _NAN, bits) | sign).bitcast(np.float16)
