"""The exact remainder of a division."""

from __future__ import annotations

import numpy as np

from fusewright.kernel.builder import Value, copysign, mul_add, select, trunc
from fusewright.kernel.math.floats import library_where, mantissa_bits, upper_half


def fmod(x: Value, y: Value) -> Value:
    """C's fmod, bit for bit: what is left of `x`, with its sign, after taking away whole multiples of `y`."""
    if x.bits == 32 and not x.builder.has_fma:  # half of a float32 would make most quotients huge
        return fmod(x.cast(np.float64), y.cast(np.float64)).cast(x.dtype)
    dividend, divisor = abs(x), abs(y)
    quotient = trunc(dividend / divisor)
    if x.builder.has_fma:
        quotient_bits = mantissa_bits(x) + 1
        left = mul_add(-quotient, divisor, dividend)
    else:
        quotient_bits = mantissa_bits(x) // 2
        high = upper_half(divisor)
        left = (dividend - quotient * high) - quotient * (divisor - high)
    left = select(left < 0, left + divisor, left)  # the division may have rounded up to a whole number
    result = select(dividend < divisor, x, copysign(left, x))
    return library_where(quotient >= 2.0**quotient_bits, "fmod", x, y, otherwise=result)
