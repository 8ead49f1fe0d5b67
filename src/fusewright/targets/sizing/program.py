"""A size program, ready to run on the sizes of a call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fusewright.ir.types import Array
from fusewright.symbolic.dims import Values
from fusewright.targets.cpu.runtime.entry import runtime
from fusewright.targets.sizing.instructions import CAPACITY, FAILED

_MOST_GUESSED_WORDS = 1 << 22


class SizeProgram(NamedTuple):
    code: Array
    registers: Array
    """As a run starts, but for those of the symbols."""
    symbols: tuple[str, ...]
    places: Array
    """The symbols' registers."""
    varying: Mapping[str, int]
    """The symbols that change with loops. From that register on, each has where its values start, and then for each
    loop, from the outermost, their count and their stride."""
    depth: int
    """The most loops that there are around anything."""
    repeated: int
    """How many of its words are emitted in loops."""

    def given(self, values: Mapping[str, int]) -> SizeProgram:
        """With some of its symbols fixed."""
        registers, is_fixed = self.registers.copy(), np.array([name in values for name in self.symbols], bool)
        registers[self.places[is_fixed]] = [values[name] for name in self.symbols if name in values]
        rest = tuple(name for name in self.symbols if name not in values)
        return self._replace(registers=registers, symbols=rest, places=self.places[~is_fixed])

    def run(self, sizes: Values, room: int = 0) -> Array | None:
        """The words that it emits, or None if it fails. `room` is for a second try, when loops have emitted more."""
        registers = self._with_varying(sizes) if self.varying else self.registers.copy()
        try:
            registers[self.places] = [sizes[name] for name in self.symbols]
        except OverflowError:
            return None
        registers[CAPACITY] = room = room or self._likely_room(sizes)
        words = np.empty(room, np.int64)
        count = runtime().run_size_program(self.code, registers, words)
        if count == FAILED or count > room:
            return None if count == FAILED else self.run(sizes, count)
        words.resize(count, refcheck=False)
        return words

    def words(self, sizes: Values) -> Array:
        """As `run`, for a program that requires nothing."""
        if (words := self.run(sizes)) is None:
            raise MemoryError("the arrays would be too large to address")
        return words

    def _likely_room(self, sizes: Values) -> int:
        """As if every loop were the longest. Pages that are never touched cost nothing."""
        longest = max(np.size(sizes[name]) for name in self.varying) if self.varying else 0
        return int(self.registers[CAPACITY]) + min(self.repeated * longest, _MOST_GUESSED_WORDS)

    def _with_varying(self, sizes: Values) -> Array:
        tables = [np.asarray(sizes[name], np.int64).T for name in self.varying]
        registers, start = np.concatenate([self.registers, *(each.ravel() for each in tables)]), len(self.registers)
        for place, table in zip(self.varying.values(), tables, strict=True):
            fields, stride = [start], table.size
            for count in (*table.shape, *[1] * (self.depth - table.ndim)):
                stride //= count or 1
                fields += count, stride * (count != 1)
            registers[place : place + len(fields)], start = fields, start + table.size
        return registers
