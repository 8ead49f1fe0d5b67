"""Working on a float's exponent and mantissa, with only the instructions that every vector unit has."""

from __future__ import annotations

import math

import numpy as np

from fusewright.kernel.builder import State, Value, greater, lesser, mul_add, select

LOG_2 = 0.6931471805599453
LOG2_E = 1.4426950408889634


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


def library_where(needed: Value, name: str, *operands: Value, otherwise: Value) -> Value:
    """The C library's function `name` in the rare lanes where it is `needed`."""
    builder = needed.builder
    return builder.rarely(
        needed, lambda: (select(needed, builder.call_library(name, *operands), otherwise),), (otherwise,)
    )[0]


def _bits_of(number: float, like: Value) -> int:
    return int(np.array(number, like.dtype).view(f"u{like.dtype.itemsize}"))
