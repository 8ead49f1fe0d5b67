"""Writes a size program. Arithmetic on its registers appends instructions; that on plain numbers is done now."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Factor
from fusewright.targets.sizing.instructions import CAPACITY, END, INSTRUCTION_LENGTH, ZERO, Opcode
from fusewright.targets.sizing.program import SizeProgram

Word: TypeAlias = "int | SizeRegister"

_LEAST, _MOST = -(1 << 63), (1 << 63) - 1

_ON_NUMBERS: dict[Opcode, Callable[[int, int], int]] = {
    Opcode.ADD: operator.add,
    Opcode.SUBTRACT: operator.sub,
    Opcode.MULTIPLY: operator.mul,
    Opcode.DIVIDE: operator.floordiv,
    Opcode.MINIMUM: min,
    Opcode.MAXIMUM: max,
    Opcode.LESS: lambda a, b: int(a < b),
    Opcode.GCD: math.gcd,
}
_COMPOUNDS = {"floordiv": Opcode.DIVIDE, "min": Opcode.MINIMUM, "max": Opcode.MAXIMUM}


class SizeRegister:
    """An integer that is known only when the program runs. `depth` counts the loops that it changes with."""

    __slots__ = ("depth", "number", "writer")

    def __init__(self, writer: SizeWriter, number: int, depth: int = 0) -> None:
        self.writer, self.number, self.depth = writer, number, depth

    def __add__(self, other: Word) -> Word:
        return self if other == 0 else self.writer.apply(Opcode.ADD, self, other)

    def __mul__(self, other: Word) -> Word:
        return self if other == 1 else 0 if other == 0 else self.writer.apply(Opcode.MULTIPLY, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Word) -> Word:
        return self if other == 0 else self.writer.apply(Opcode.SUBTRACT, self, other)

    def __rsub__(self, other: Word) -> Word:
        return self.writer.apply(Opcode.SUBTRACT, other, self)

    def __neg__(self) -> Word:
        return 0 - self

    def __floordiv__(self, divisor: Word) -> Word:
        return self if divisor == 1 else self.writer.apply(Opcode.DIVIDE, self, divisor)

    def __rfloordiv__(self, dividend: Word) -> Word:
        return self.writer.apply(Opcode.DIVIDE, dividend, self)

    def __bool__(self) -> bool:
        raise TypeError("a register is not known while its program is written; use select()")


def apply(opcode: Opcode, a: Word, b: Word) -> Word:
    if isinstance(a, SizeRegister):
        return a.writer.apply(opcode, a, b)
    return b.writer.apply(opcode, a, b) if isinstance(b, SizeRegister) else _ON_NUMBERS[opcode](a, b)


minimum, maximum, less, gcd = (
    functools.partial(apply, each) for each in (Opcode.MINIMUM, Opcode.MAXIMUM, Opcode.LESS, Opcode.GCD)
)


def select(condition: Word, if_one: Word, if_zero: Word) -> Word:
    return if_zero + condition * (if_one - if_zero)


def ceil_divide(dividend: Word, divisor: Word) -> Word:
    return (dividend + (divisor - 1)) // divisor


class _Level:
    """The top of a program, or the body of a loop."""

    def __init__(self, counter: Word = 0) -> None:
        self.counter = counter
        self.code: list[int] = []
        self.known: dict[Hashable, Word] = {}


class SizeWriter:
    """Each value is computed once, in the outermost loop that allows it."""

    def __init__(self, varying: Mapping[str, int]) -> None:
        self._varying, self._depth = varying, max(varying.values(), default=0)
        self._registers, self._constants = [0, 0], {0: ZERO}
        self._symbols: dict[str, SizeRegister] = {}
        self._tables: dict[str, int] = {}
        self._levels, self._repeated = [_Level()], 0
        self._live_blocks = self._allocate(0)

    def finished(self) -> SizeProgram:
        (top,) = self._levels
        code, registers = np.array([*top.code, Opcode.STOP], np.int32), np.array(self._registers, np.int64)
        places = np.array([each.number for each in self._symbols.values()], np.intp)
        return SizeProgram(code, registers, tuple(self._symbols), places, self._tables, self._depth, self._repeated)

    # Values

    def symbol(self, name: str) -> Word:
        if name in self._varying:
            return self._element_of(name)
        if name not in self._symbols:
            self._symbols[name] = SizeRegister(self, self._allocate(0))
        return self._symbols[name]

    def size(self, size: Dim) -> Word:
        """In the present iteration of each loop."""
        if isinstance(size, int):
            return size
        known = self._levels[0 if size.symbols.isdisjoint(self._varying) else -1].known
        if (word := known.get(size)) is None:
            terms = (math.prod(map(self._factor, factors)) * self._fitted(count) for factors, count in size.terms)
            word = known[size] = functools.reduce(operator.add, terms)
        return word

    def largest(self, size: Dim) -> Word:
        """Over all iterations."""
        if not (names := sorted(dims.symbols(size).intersection(self._varying))):
            return self.size(size)
        inner, self._levels = self._levels, self._levels[:1]
        if (word := inner[0].known.get(("largest", size))) is None:
            word = inner[0].known["largest", size] = SizeRegister(self, self._allocate(_LEAST))
            self._maximize(word, size, names)
        self._levels = inner
        return word

    def smallest(self, size: Dim) -> Word:
        return self.size(size) if dims.symbols(size).isdisjoint(self._varying) else -self.largest(-size)

    def changes_with_loop(self, word: Word) -> bool:
        """With the innermost one."""
        return isinstance(word, SizeRegister) and word.depth == len(self._levels) - 1

    def apply(self, opcode: Opcode, a: Word, b: Word) -> SizeRegister:
        depth = max(getattr(a, "depth", 0), getattr(b, "depth", 0))
        level, key = self._levels[depth], (opcode, self._number(a), self._number(b))
        if (result := level.known.get(key)) is None:
            result = level.known[key] = SizeRegister(self, self._allocate(0), depth)
            level.code += opcode, result.number, key[1], key[2]
        return result  # type: ignore[return-value]

    def fit(self, size: Word, span: range) -> tuple[Word, Word]:
        """The start and the end of a block, in the first gap that it fits. Blocks come in the order of their births."""
        block = self._allocate(0, 0, 0, span.start, span.stop)
        self._levels[0].code += Opcode.FIT, block, self._number(size), self._live_blocks
        return SizeRegister(self, block), SizeRegister(self, block + END)

    # Effects

    def require(self, nonnegative: Word) -> None:
        if isinstance(nonnegative, SizeRegister) or nonnegative < 0:
            self._levels[-1].code.extend([Opcode.REQUIRE, ZERO, self._number(nonnegative), ZERO])

    def emit(self, words: Iterable[Word], before_loop: bool = False) -> None:
        """`before_loop` is for words that the innermost loop does not change: they come once, before all of its own."""
        numbers = list(map(self._number, words))
        self._levels[-1 - before_loop].code += Opcode.EMIT, len(numbers), ZERO, ZERO, *numbers
        self._registers[CAPACITY] += len(numbers)
        self._repeated += len(numbers) * (len(self._levels) - before_loop > 1)

    def patch(self, back: Word, value: Word) -> None:
        """Overwrite the word that was emitted so many words ago."""
        operands = self._number(back), self._number(value)
        self._levels[-1].code += Opcode.PATCH, ZERO, *operands

    @contextmanager
    def loop(self, trip_count: Word) -> Iterator[None]:
        counter = self._allocate(0)
        self._levels.append(_Level(SizeRegister(self, counter, len(self._levels))))
        yield
        body = self._levels.pop().code
        length = len(body) + 2 * INSTRUCTION_LENGTH
        self._levels[-1].code += (
            *(Opcode.ADD, counter, ZERO, ZERO),
            *(Opcode.JUMP_UNLESS_LESS, length, counter, self._number(trip_count)),
            *body,
            *(Opcode.ADD, counter, counter, self._number(1)),
            *(Opcode.JUMP_UNLESS_LESS, -length - INSTRUCTION_LENGTH, ZERO, ZERO),
        )

    def _maximize(self, result: SizeRegister, size: Dim, names: list[str]) -> None:
        if (depth := len(self._levels) - 1) == self._depth:
            value = self._number(self.size(size))
            self._levels[-1].code += Opcode.MAXIMUM, result.number, result.number, value
            return
        counts = [SizeRegister(self, self._table_of(name) + 1 + 2 * depth) for name in names]
        with self.loop(functools.reduce(maximum, counts)):  # type: ignore[arg-type]
            self._maximize(result, size, names)

    def _factor(self, factor: Factor) -> Word:
        if isinstance(factor, str):
            return self.symbol(factor)
        return apply(_COMPOUNDS[factor.kind], self.size(factor.left), self.size(factor.right))

    def _element_of(self, name: str) -> Word:
        table, loops = self._table_of(name), self._levels[1 : 1 + self._depth]
        steps = (each.counter * SizeRegister(self, table + 2 + 2 * depth) for depth, each in enumerate(loops))
        return self.apply(Opcode.LOAD, sum(steps, SizeRegister(self, table)), 0)

    def _table_of(self, name: str) -> int:
        if name not in self._tables:
            self._tables[name] = self._allocate(*[0] * (1 + 2 * self._depth))
        return self._tables[name]

    def _fitted(self, number: int) -> Word:
        """One that no register can hold makes the program fail."""
        if _LEAST <= number <= _MOST:
            return number
        self.require(-1)
        return 0

    def _number(self, word: Word) -> int:
        if isinstance(word, SizeRegister):
            return word.number
        if (number := self._constants.get(word)) is None:
            number = self._constants[word] = self._allocate(self._fitted(word))  # type: ignore[arg-type]
        return number

    def _allocate(self, *values: int) -> int:
        self._registers += values
        return len(self._registers) - len(values)
