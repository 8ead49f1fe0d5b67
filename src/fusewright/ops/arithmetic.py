"""Arithmetic and bitwise ops on every real dtype. All are bit-identical to NumPy's, and none traps."""

from __future__ import annotations

import operator

import numpy as np

from fusewright.kernel import builder
from fusewright.kernel.builder import State, Value, copysign, lesser, select, select_each
from fusewright.kernel.math import floats, powers
from fusewright.ops.elementwise import ScalarBody, elementwise, elementwise_pair


@elementwise(np.add, commutative=True, onnx="Add")
def add(a: Value, b: Value) -> Value:
    return a | b if a.is_bool else a + b


@elementwise(np.multiply, commutative=True, onnx="Mul")
def multiply(a: Value, b: Value) -> Value:
    return a & b if a.is_bool else a * b


elementwise(np.subtract, onnx="Sub")(operator.sub)
elementwise(np.divide, cost=8)(operator.truediv)
elementwise(np.negative, onnx="Neg")(operator.neg)
elementwise(np.sqrt, cost=12, onnx="Sqrt")(builder.sqrt)


@elementwise(np.fabs, reads_half_bits=True)
@elementwise(np.absolute, reads_half_bits=True, onnx="Abs")
def absolute(x: Value) -> Value:
    return (x.as_unsigned() & 0x7FFF).bitcast(x.dtype) if floats.is_half(x) else abs(x)


@elementwise(np.conjugate, cost=0)
@elementwise(np.positive, cost=0)
def positive(x: Value) -> Value:
    return x


@elementwise(np.sign, cost=3, onnx="Sign")
def sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, abs(x)))  # what is left is zero or NaN


@elementwise(np.square)
def square(x: Value) -> Value:
    return x * x


@elementwise(np.reciprocal, cost=8, onnx="Reciprocal")
def reciprocal(x: Value) -> Value:
    if x.is_float:
        return 1 / x
    with np.errstate(all="ignore"):  # NumPy's answer for zero depends on the processor
        return select(x == 0, np.reciprocal(np.zeros(1, x.dtype)).item(), select(abs(x) == 1, x, 0))


@elementwise(np.fmod, cost=20)
def fmod(a: Value, b: Value) -> Value:
    return powers.fmod(a, b) if a.is_float else truncate_divide(a, b)[1]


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
    rest = powers.fmod(a, b)
    overshot = (rest != 0) & ((rest < 0) ^ (b < 0))
    nearly_whole = (a - rest) / b
    nearly_whole = select(overshot, nearly_whole - 1, nearly_whole)
    whole = nearly_whole.apply("floor")
    whole = select(nearly_whole - whole > 0.5, whole + 1, whole)
    quotient = select(b == 0, a / b, select(nearly_whole == 0, copysign(0, a / b), whole))
    return quotient, select(overshot, rest + b, select(rest == 0, copysign(0, b), rest))


def _on_truth_values(bitwise: ScalarBody) -> ScalarBody:
    return lambda *operands: bitwise(*(each.cast(bool) for each in operands))


elementwise(np.logical_and, commutative=True, onnx="And")(_on_truth_values(operator.and_))
elementwise(np.logical_or, commutative=True, onnx="Or")(_on_truth_values(operator.or_))
elementwise(np.logical_xor, commutative=True, onnx="Xor")(_on_truth_values(operator.xor))
elementwise(np.logical_not, onnx="Not")(_on_truth_values(operator.invert))
elementwise(np.bitwise_and, commutative=True, onnx="BitwiseAnd")(operator.and_)
elementwise(np.bitwise_or, commutative=True, onnx="BitwiseOr")(operator.or_)
elementwise(np.bitwise_xor, commutative=True, onnx="BitwiseXor")(operator.xor)
elementwise(np.invert, onnx="BitwiseNot")(operator.invert)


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
