"""Arithmetic on every real dtype. All of it is bit-identical to NumPy's."""

from __future__ import annotations

import numpy as np

from fusewright.kernel import builder, math
from fusewright.kernel.builder import State, Value, copysign, select
from fusewright.ops.elementwise import elementwise, elementwise_pair
from fusewright.ops.integers import floor_divide_integers, truncate_divide


@elementwise(np.add, commutative=True)
def add(a: Value, b: Value) -> Value:
    return a | b if a.is_bool else a + b


@elementwise(np.subtract)
def subtract(a: Value, b: Value) -> Value:
    return a - b


@elementwise(np.multiply, commutative=True)
def multiply(a: Value, b: Value) -> Value:
    return a & b if a.is_bool else a * b


@elementwise(np.divide, cost=8)
def divide(a: Value, b: Value) -> Value:
    return a / b


@elementwise(np.negative)
def negative(x: Value) -> Value:
    return -x


@elementwise(np.conjugate, cost=0)
@elementwise(np.positive, cost=0)
def positive(x: Value) -> Value:
    return x


@elementwise(np.fabs)
@elementwise(np.absolute)
def absolute(x: Value) -> Value:
    return abs(x)


@elementwise(np.sign, cost=3)
def sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, abs(x)))  # what is left is zero or NaN


@elementwise(np.square)
def square(x: Value) -> Value:
    return x * x


@elementwise(np.sqrt, cost=12)
def sqrt(x: Value) -> Value:
    return builder.sqrt(x)


@elementwise(np.reciprocal, cost=8)
def reciprocal(x: Value) -> Value:
    if x.is_float:
        return 1 / x
    with np.errstate(all="ignore"):  # NumPy's answer for zero depends on the processor
        return select(x == 0, np.reciprocal(np.zeros(1, x.dtype)).item(), select(abs(x) == 1, x, 0))


@elementwise(np.fmod, cost=20)
def fmod(a: Value, b: Value) -> Value:
    return math.fmod(a, b) if a.is_float else truncate_divide(a, b)[1]


@elementwise(np.floor_divide, cost=30)
def floor_divide(a: Value, b: Value) -> Value:
    return _divmod(a, b)[0]


@elementwise(np.remainder, cost=24)
def remainder(a: Value, b: Value) -> Value:
    return _divmod(a, b)[1]


elementwise_pair(np.divmod, floor_divide, remainder, cost=30)


def _divmod(a: Value, b: Value) -> State:
    """Python's division: the quotient rounds down, and the remainder has the divisor's sign."""
    if not a.is_float:
        return floor_divide_integers(a, b)
    rest = math.fmod(a, b)
    overshot = (rest != 0) & ((rest < 0) ^ (b < 0))
    nearly_whole = (a - rest) / b
    nearly_whole = select(overshot, nearly_whole - 1, nearly_whole)
    whole = builder.floor(nearly_whole)
    whole = select(nearly_whole - whole > 0.5, whole + 1, whole)
    quotient = select(b == 0, a / b, select(nearly_whole == 0, copysign(0, a / b), whole))
    return quotient, select(overshot, rest + b, select(rest == 0, copysign(0, b), rest))
