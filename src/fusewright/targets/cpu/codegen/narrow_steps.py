"""One step of a microkernel whose factors are narrow. It unpacks them in registers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fusewright.ir.types import DType
from fusewright.kernel.builder import BYTE, State, Value, mul_add
from fusewright.kernel.encodings import WORD_BYTES, Blocks, Grade, Quads
from fusewright.targets.cpu.codegen.dot_products import add_dot_products, add_pair_products
from fusewright.targets.cpu.codegen.llvm import Function

_FLOAT = np.dtype(np.float32)
_FEWEST_GRADED_ROWS = 3
_QUADS_IN_16_BITS = 8  # of signed bytes and 4-bit codes: 8 * 2 * 128 * 15 is less than 2 ** 15


class NarrowStep(NamedTuple):
    """Where the step's factors begin."""

    f: Function
    rows: Sequence[Value]
    row_dtype: DType
    stride: Value
    """From one element of a row to the next."""
    panel: Value
    width: int

    def add_pairs(self, totals: State) -> State:
        columns, words = self._panel_row(0, np.uint32), self._row_words(self.f.constant(0), np.uint32)
        return tuple(add_pair_products(self.f, *pair, columns) for pair in zip(totals, words, strict=True))

    def add_quads(self, form: Quads, totals: State, grade: Value | None) -> State:
        """A few rows do without the grade: they would lose more to mispredicted branches than they gain."""
        f, worst = self.f, Grade.PAIRS if form.is_reduced else Grade.NONE
        if grade is None or len(totals) < _FEWEST_GRADED_ROWS:
            return self._add_quads(form, totals, worst)

        def slowly(totals: State) -> State:
            if form.is_reduced:
                return self._add_quads(form, totals, Grade.PAIRS)
            totals = f.branch(grade == Grade.PAIRS, partial(self._add_quads, form, totals, Grade.PAIRS), totals)
            return f.branch(grade == Grade.NONE, partial(self._add_quads, form, totals, Grade.NONE), totals)

        totals = f.branch(grade == Grade.FOURS, partial(self._add_fours, totals), totals)
        return f.branch(grade != Grade.FOURS, partial(slowly, totals), totals, rare=True)

    def _add_quads(self, form: Quads, totals: State, grade: Grade) -> State:
        steps = ((self._quads(n), self._panel_row(n, np.int32)) for n in range(form.panel_step))
        return tuple(add_dot_products(self.f, totals, steps, steps_in_16_bits=int(grade == Grade.PAIRS)))

    def _add_fours(self, totals: State) -> State:
        """A row at a time, and each loads the second columns again, or there would be too few registers."""
        first, sums = self._panel_row(0, np.int32), list[Value]()
        for row, total in zip(self.rows, totals, strict=True):
            alone = self._replace(rows=[row])
            steps = ((alone._quads(n), self._panel_row(n, np.int32) if n else first) for n in range(2))
            sums += add_dot_products(self.f, [total], steps, steps_in_16_bits=2)
        return tuple(sums)

    def _quads(self, number: int) -> Iterator[Value]:
        return self._row_words(self.f.constant(number * WORD_BYTES), f"{self.row_dtype.kind}4")

    def block_sums(self, form: Blocks) -> Iterator[tuple[Value, Value]]:
        """For each row, the sums over one block, and the scales that they have yet to be multiplied by."""
        sums = self._byte_sums(form) if form.has_byte_rows else self._float_sums(form)
        for row, total in zip(self.rows, sums, strict=True):
            scales = self._panel_row(form.words, _FLOAT)
            if form.has_byte_rows:
                scale, row_sum = (self._word(row, self.f.constant(form.length + n), _FLOAT) for n in (0, WORD_BYTES))
                total, scales = mul_add(row_sum, -self._zeros(form), total.cast(_FLOAT)), scales * scale
            yield total, scales

    def _byte_sums(self, form: Blocks) -> State:
        """Of the codes themselves, with no zero point."""
        f, together = self.f, math.gcd(form.words, _QUADS_IN_16_BITS // form.planes if form.bits < 8 else 1)
        is_signed = form.is_signed or (form.bits < 8 and not f.module.target.is_x86)  # small codes may pass for either

        def quads(first: Value) -> Iterator[tuple[Iterator[Value], Value]]:
            for word in (first + n for n in range(together)):
                stored = self._panel_row(word, np.uint32)
                for plane in range(form.planes):
                    codes = (stored >> plane * form.bits) & ((1 << form.bits) - 1) * 0x01010101
                    words = self._row_words((word * form.planes + plane) * WORD_BYTES, np.int32)
                    yield words, codes.as_signed() if is_signed else codes

        def iteration(first: Value, totals: State) -> State:
            return tuple(add_dot_products(f, totals, quads(first), together * form.planes if form.bits < 8 else 0))

        if together == form.words:
            return iteration(f.constant(0), self._cleared(np.int32))
        return f.count(f.constant(0), f.constant(form.words), together, iteration, self._cleared(np.int32))

    def _float_sums(self, form: Blocks) -> State:
        f, count = self.f, form.planes * WORD_BYTES

        def iteration(word: Value, totals: State) -> State:
            stored, zeros = self._panel_row(word, np.int32), self._zeros(form)
            for n in range(count):
                plane, byte = divmod(n, WORD_BYTES)
                columns = ((stored >> 8 * byte + plane * form.bits) & ((1 << form.bits) - 1)).cast(_FLOAT) - zeros
                factors = (f.load(f.advance(row, (word * count + n) * self.stride, BYTE), _FLOAT) for row in self.rows)
                totals = tuple(map(mul_add, factors, [columns] * len(totals), totals))
            return totals

        return f.count(f.constant(0), f.constant(form.words), 1, iteration, self._cleared(_FLOAT))

    def _cleared(self, dtype: DTypeLike) -> State:
        return (self.f.spread(self.f.constant(0, dtype), self.width),) * len(self.rows)

    def _zeros(self, form: Blocks) -> Value:
        return self._panel_row(form.words + 1, _FLOAT) if form.zero is None else self.f.constant(form.zero, _FLOAT)

    def _panel_row(self, number: Value | int, dtype: DTypeLike) -> Value:
        return self.f.load(self.f.advance(self.panel, number * self.width, _FLOAT), np.dtype(dtype), self.width)

    def _row_words(self, first: Value, dtype: DTypeLike) -> Iterator[Value]:
        """Each is loaded only when it is wanted."""
        return (self._word(row, first, dtype) for row in self.rows)

    def _word(self, row: Value, first: Value, dtype: DTypeLike) -> Value:
        """As many elements of a row as fill it."""
        f, part = self.f, np.dtype(f"u{self.row_dtype.itemsize}")
        if self.stride.number == part.itemsize:
            return f.load(f.advance(row, first, part), np.dtype(dtype))
        places = (f.advance(row, (first + n) * self.stride, BYTE) for n in range(WORD_BYTES // part.itemsize))
        shifted = (f.load(place, part).cast(np.uint32) << 8 * part.itemsize * n for n, place in enumerate(places))
        return sum(shifted, f.constant(0, np.uint32)).bitcast(dtype)
