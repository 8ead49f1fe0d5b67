"""Bitwise ops, and the integer arithmetic that the hardware would trap on or does not have."""

from __future__ import annotations

import numpy as np

from fusewright.kernel.builder import State, Value, lesser, select, select_each
from fusewright.ops.elementwise import elementwise


@elementwise(np.logical_and, commutative=True)
def logical_and(a: Value, b: Value) -> Value:
    return a.cast(bool) & b.cast(bool)


@elementwise(np.logical_or, commutative=True)
def logical_or(a: Value, b: Value) -> Value:
    return a.cast(bool) | b.cast(bool)


@elementwise(np.logical_xor, commutative=True)
def logical_xor(a: Value, b: Value) -> Value:
    return a.cast(bool) ^ b.cast(bool)


@elementwise(np.logical_not)
def logical_not(x: Value) -> Value:
    return ~x.cast(bool)


elementwise(np.bitwise_and, commutative=True)(Value.__and__)
elementwise(np.bitwise_or, commutative=True)(Value.__or__)
elementwise(np.bitwise_xor, commutative=True)(Value.__xor__)
elementwise(np.invert)(Value.__invert__)


@elementwise(np.left_shift, cost=2)
def left_shift(x: Value, count: Value) -> Value:
    return select(count.as_unsigned() < x.bits, x << (count & (x.bits - 1)), 0)


@elementwise(np.right_shift, cost=2)
def right_shift(x: Value, count: Value) -> Value:
    shifted = x >> lesser(x.bits - 1, count.as_unsigned()).cast(x.dtype)
    return shifted if x.is_signed else select(count < x.bits, shifted, 0)


@elementwise(np.bitwise_count, cost=6)
def bitwise_count(x: Value) -> Value:
    return abs(x).apply("count_ones").cast(np.uint8)


@elementwise(np.gcd, cost=200, commutative=True)
def gcd(a: Value, b: Value) -> Value:
    def step(pair: State) -> State:
        return select_each(pair[1] != 0, (pair[1], truncate_divide(*pair)[1]), pair)

    magnitudes = abs(a).as_unsigned(), abs(b).as_unsigned()
    return a.builder.repeat(lambda pair: pair[1] != 0, step, magnitudes)[0].cast(a.dtype)


@elementwise(np.lcm, cost=220, commutative=True)
def lcm(a: Value, b: Value) -> Value:
    return truncate_divide(abs(a).as_unsigned(), gcd(a, b).as_unsigned())[0].cast(a.dtype) * abs(b)


def integer_power(base: Value, exponent: Value) -> Value:
    """By repeated squaring. A negative exponent gives some value; the front end reports it."""

    def step(state: State) -> State:
        result, square, bits = state
        return select((bits & 1) != 0, result * square, result), square * square, bits >> 1

    return base.builder.repeat(lambda state: state[2] != 0, step, (base.like(1), base, exponent.as_unsigned()))[0]


def truncate_divide(a: Value, b: Value) -> State:
    """C's quotient and remainder, without the traps: by zero both are 0, and overflow wraps."""
    negates = (b == -1) if b.is_signed else b.builder.constant(False, bool)
    divisor = select((b == 0) | negates, 1, b)
    if a.bits < 64 and b.number is None:  # floats divide in all lanes at once, and exactly at these widths
        exact = np.float32 if a.bits <= 16 else np.float64
        quotient = (a.cast(exact) / divisor.cast(exact)).cast(a.dtype)
    else:
        quotient = a / divisor
    return select(b == 0, 0, select(negates, -a, quotient)), a - quotient * divisor


def floor_divide_integers(a: Value, b: Value) -> State:
    quotient, rest = truncate_divide(a, b)
    if not a.is_signed:
        return quotient, rest
    return select_each((rest != 0) & ((rest ^ b) < 0), (quotient - 1, rest + b), (quotient, rest))
