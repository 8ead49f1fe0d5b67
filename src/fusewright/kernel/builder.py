"""Machine arithmetic, written once and emitted by any back end.

An op's scalar body is an ordinary Python function over `Value`s. Running it makes the back end's
`Builder` emit one instruction per operator, so the same body serves one lane or sixty-four.
Nothing here promotes: operands share a dtype, and a Python number takes that of the other operand.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from fusewright.ir.types import Array, DType

Operand: TypeAlias = "Value | float"
State: TypeAlias = "tuple[Value, ...]"
LoopBody: TypeAlias = "Callable[[Value, State], State]"

Primitive: TypeAlias = Literal[
    "add", "subtract", "multiply", "divide", "remainder", "negate", "and", "or", "xor", "shift_left", "shift_right",
    "equal", "not_equal", "less", "less_equal", "select", "cast", "bitcast",
    "abs", "sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fma", "count_ones",
]  # fmt: skip

BOOL: DType = np.dtype(np.bool_)
POINTER: DType = np.dtype(object)
INT: DType = np.dtype(np.int64)
BYTE: DType = np.dtype(np.uint8)


class Builder(ABC):
    """What a back end provides for scalar bodies to run on."""

    has_fma: bool
    """Whether the target multiplies and adds with a single rounding."""

    @abstractmethod
    def constant(self, number: float, dtype: DTypeLike) -> Value:
        """`number` rounded to a float dtype, or wrapped to an integer one."""

    @abstractmethod
    def primitive(self, name: Primitive, dtype: DType, *operands: Value) -> Value:
        """Emit one instruction whose result has `dtype`."""

    @abstractmethod
    def lookup(self, table: Array, index: Value) -> Value:
        """`table[index]` for a constant table. Every lane's index must be in range."""

    @abstractmethod
    def call_library(self, name: str, *operands: Value) -> Value:
        """Apply a function of the C math library, by its double-precision name, to each lane. This is slow."""

    @abstractmethod
    def call_outlined(self, body: Callable[..., Value], *operands: Value) -> Value:
        """`body(*operands)`, a lane at a time, from one copy of its code. For long code that seldom runs.

        The result has the first operand's dtype.
        """

    @abstractmethod
    def rarely(self, needed: Value, repair: Callable[[], State], otherwise: State) -> State:
        """`repair()` if `needed` holds in any lane, else `otherwise`. The repair runs on all lanes."""

    @abstractmethod
    def repeat(self, unfinished: Callable[[State], Value], step: Callable[[State], State], state: State) -> State:
        """Apply `step` while any lane is `unfinished`. Finished lanes take the step too."""


class FunctionBuilder(Builder):
    """A whole function under construction: a `Builder` that also has counted loops and addresses."""

    @abstractmethod
    def count(self, start: Value, stop: Value, stride: int, step: LoopBody, state: State = ()) -> State:
        """`for index in range(start, stop, stride): state = step(index, state)`."""

    @abstractmethod
    def advance(self, address: Value, count: Value | int, dtype: DType) -> Value:
        """The address `count` elements further on."""

    @abstractmethod
    def load(self, address: Value, dtype: DType) -> Value:
        """One element, which is no bool."""

    @abstractmethod
    def prologue(self) -> AbstractContextManager[None]:
        """Emit straight-line code at the start of the function, wherever the rest has got to."""


def _instruction(name: Primitive) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.builder.primitive(name, self.dtype, self, self.like(other))


def _comparison(name: Primitive) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.builder.primitive(name, BOOL, self, self.like(other))


class Value:
    """A number in a register, in one lane or in several."""

    __slots__ = ("builder", "dtype", "lanes", "number", "text")

    def __init__(self, builder: Builder, dtype: DType, text: str, lanes: int = 1, number: float | None = None) -> None:
        self.builder, self.dtype, self.text, self.lanes = builder, dtype, text, lanes
        self.number = number  # set for constants

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    @property
    def is_bool(self) -> bool:
        return self.dtype.kind == "b"

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    def like(self, operand: Operand) -> Value:
        """`operand` as a value of this dtype."""
        return operand if isinstance(operand, Value) else self.builder.constant(operand, self.dtype)

    def cast(self, dtype: DTypeLike) -> Value:
        """Convert as C does. A float out of an integer's range gives some value, never a trap."""
        target = np.dtype(dtype)
        if target == self.dtype:
            return self
        return self != 0 if target == BOOL else self.builder.primitive("cast", target, self)

    def bitcast(self, dtype: DTypeLike) -> Value:
        """The same bits read as another dtype of the same width."""
        return self.builder.primitive("bitcast", np.dtype(dtype), self)

    def as_signed(self) -> Value:
        return self.bitcast(f"i{self.dtype.itemsize}")

    def as_unsigned(self) -> Value:
        return self.bitcast(f"u{self.dtype.itemsize}")

    def apply(self, name: Primitive, *others: Operand) -> Value:
        return self.builder.primitive(name, self.dtype, self, *map(self.like, others))

    __add__ = __radd__ = _instruction("add")
    __sub__ = _instruction("subtract")
    __mul__ = __rmul__ = _instruction("multiply")
    __truediv__ = _instruction("divide")  # on integers as in C: it truncates, and traps on zero and on overflow
    __mod__ = _instruction("remainder")  # C's, of integers, with the traps of its division
    __and__ = __rand__ = _instruction("and")
    __or__ = __ror__ = _instruction("or")
    __xor__ = __rxor__ = _instruction("xor")
    __lshift__ = _instruction("shift_left")  # in both shifts, the count must be less than the width
    __rshift__ = _instruction("shift_right")  # arithmetic on signed dtypes, logical on unsigned ones
    __eq__ = _comparison("equal")  # type: ignore[assignment]
    __ne__ = _comparison("not_equal")  # type: ignore[assignment]
    __lt__ = _comparison("less")
    __le__ = _comparison("less_equal")

    def __rsub__(self, other: Operand) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: Operand) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.apply("negate") if self.is_float else 0 - self

    def __abs__(self) -> Value:
        if self.is_float:
            return self.apply("abs")
        return select(self < 0, -self, self) if self.is_signed else self

    def __invert__(self) -> Value:
        return self ^ -1

    def __gt__(self, other: Operand) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Value:
        return self.like(other) <= self

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is not known while its code is generated; use select()")


def in_memory(dtype: DType) -> DType:
    """The dtype that is loaded and stored. To NumPy any byte but zero is true, which a machine's bool cannot hold."""
    return BYTE if dtype == BOOL else dtype


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """Choose lane by lane. At least one choice must be a `Value`, to give the dtype."""
    typed = if_true if isinstance(if_true, Value) else if_false
    assert isinstance(typed, Value)
    return typed.builder.primitive("select", typed.dtype, condition, typed.like(if_true), typed.like(if_false))


def select_rarely(needed: Value, slow: Callable[[], Value], otherwise: Value) -> Value:
    """`select(needed, slow(), otherwise)`, but the code of `slow` runs only if some lane needs it."""
    return needed.builder.rarely(needed, lambda: (select(needed, slow(), otherwise),), (otherwise,))[0]


def select_each(condition: Value, if_true: Sequence[Value], if_false: Sequence[Value]) -> State:
    return tuple(select(condition, a, b) for a, b in zip(if_true, if_false, strict=True))


def lesser(a: Operand, b: Value) -> Value:
    """`a if a < b else b`: one instruction, which gives `b` when either is NaN."""
    return select(b.like(a) < b, a, b)


def greater(a: Operand, b: Value) -> Value:
    """`a if a > b else b`: one instruction, which gives `b` when either is NaN."""
    return select(b.like(a) > b, a, b)


def is_nan(x: Value) -> Value:
    return x != x


def is_finite(x: Value) -> Value:
    return abs(x) < np.inf


def sqrt(x: Value) -> Value:
    return x.apply("sqrt")


def trunc(x: Value) -> Value:
    return x.apply("trunc")


def copysign(magnitude: Operand, sign: Value) -> Value:
    return sign.like(magnitude).apply("copysign", sign)


def mul_add(a: Value, b: Operand, c: Operand) -> Value:
    """`a * b + c`, rounded once where the builder `has_fma` and twice elsewhere."""
    return a.apply("fma", b, c) if a.builder.has_fma else a * b + c
