"""float16 by integer arithmetic, for any processor. As in NumPy, it is computed in float32 and rounded back."""

from __future__ import annotations

import numpy as np

from fusewright.kernel.builder import Value, greater, is_nan, lesser, select

_BIAS_GAP = 2.0 ** (127 - 15)
_FRACTION_GAP = 23 - 10
_INFINITY, _NAN, _SIGN = 0x7C00, 0x7E00, 0x8000


def is_half(x: Value) -> bool:
    return x.dtype.char == "e"


def widen(x: Value) -> Value:
    """A float16 as float32; any other value as it is."""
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
