"""Dot products of the four bytes or the two bfloat16 in each 32-bit lane, by a processor's best instructions.

Those of bytes are exact. A word of the dtype uint32 holds unsigned bytes, and one of int32 signed bytes. x86's
instructions want one operand of each kind, and Arm's want two signed ones. Any other pair is widened to 16 bits first.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from fusewright.ir.types import DType
from fusewright.kernel.builder import BYTE, Value
from fusewright.targets.cpu.codegen.llvm import Function
from fusewright.targets.cpu.codegen.ssa import type_text, typed

_SHORT, _WORD = np.dtype(np.int16), np.dtype(np.int32)

# By the bits of a register.
_SDOT = {128: "aarch64.neon.sdot.v4i32.v16i8"}
_VPDPBUSD = {bits: f"x86.avx512.vpdpbusd.{bits}" for bits in (128, 256, 512)}
_PMADDUBSW = {128: "x86.ssse3.pmadd.ub.sw.128", 256: "x86.avx2.pmadd.ub.sw", 512: "x86.avx512.pmaddubs.w.512"}
_PMADDWD = {128: "x86.sse2.pmadd.wd", 256: "x86.avx2.pmadd.wd", 512: "x86.avx512.pmaddw.d.512"}
# These two are given integers, as their first signatures had it. LLVM's parser adds the casts to bfloat.
_BFDOT = {128: "aarch64.neon.bfdot.v4f32.v16i8"}
_VDPBF16PS = {bits: f"x86.avx512bf16.dpbf16ps.{bits}" for bits in (128, 256, 512)}


def add_dot_products(
    f: Function, totals: Sequence[Value], steps: Iterable[tuple[Iterable[Value], Value]], steps_in_16_bits: int
) -> list[Value]:
    """Each step has a word for each of the totals, which meets every lane of its vector of columns.

    The products of half a word, over `steps_in_16_bits` steps, must have a sum of 16 bits, or `pmaddubsw` would
    saturate. Unless that is none, the steps must come in whole runs of so many.
    """
    target, totals, shorts = f.module.target, list(totals), dict[int, Value]()
    for number, (words, columns) in enumerate(steps, 1):
        for row, word in enumerate(words):
            pair = sorted((f.spread(word, columns.lanes), columns), key=lambda each: each.is_signed)
            is_native = pair[1].is_signed and pair[0].is_signed != target.is_x86
            operands = (_regrouped(f, each, BYTE) for each in pair)
            if is_native and target.has_dot_products:
                totals[row] = _by_registers(f, _VPDPBUSD if target.is_x86 else _SDOT, _WORD, totals[row], *operands)
            elif is_native and target.is_x86 and steps_in_16_bits:
                sums = _by_registers(f, _PMADDUBSW, _SHORT, *operands)
                shorts[row] = shorts[row] + sums if row in shorts else sums
                if number % steps_in_16_bits == 0:
                    totals[row] += _sums_of_pairs(f, shorts.pop(row), f.spread(sums.like(1), sums.lanes))
            else:
                for halves in zip(*(_even_and_odd_bytes(f, each) for each in pair), strict=True):
                    totals[row] += _sums_of_pairs(f, *halves)
            _finish(f, shorts.get(row, totals[row]))
    return totals


def add_pair_products(f: Function, total: Value, word: Value, columns: Value) -> Value:
    """The word meets every lane of the columns. Subnormal numbers count as zero, and Arm rounds the sums to odd."""
    intrinsics, dtype = (_VDPBF16PS, _WORD) if f.module.target.is_x86 else (_BFDOT, BYTE)
    operands = (_regrouped(f, each, dtype) for each in (columns, f.spread(word, columns.lanes)))
    return _by_registers(f, intrinsics, total.dtype, total, *operands)


def _finish(f: Function, vector: Value) -> None:
    """No later load starts before it is computed. LLVM would begin all the rows at once, and spill their sums."""
    if f.module.target.is_x86 and not f.module.target.has_dot_products:
        pieces = _registers(f, vector)
        constraints, operands = ",".join("v" * len(pieces)), ", ".join(map(typed, pieces))
        f.statement(f'call void asm sideeffect "", "{constraints}"({operands})')


def _even_and_odd_bytes(f: Function, words: Value) -> tuple[Value, Value]:
    """Each widened to 16 bits."""
    shorts = _regrouped(f, words, np.dtype(f"{words.dtype.kind}2"))
    return ((shorts << 8) >> 8).as_signed(), (shorts >> 8).as_signed()


def _sums_of_pairs(f: Function, a: Value, b: Value) -> Value:
    """Of neighbouring products, each of which has 16 bits, as int32."""
    if f.module.target.is_x86:
        return _by_registers(f, _PMADDWD, _WORD, a, b)
    products = _regrouped(f, a * b, _WORD)
    return ((products << 16) >> 16) + (products >> 16)


def _regrouped(f: Function, vector: Value, dtype: DType) -> Value:
    """The same bits in lanes of another size."""
    lanes = vector.lanes * vector.dtype.itemsize // dtype.itemsize
    return f.emit(dtype, lanes, f"bitcast {typed(vector)} to {type_text(dtype, lanes)}")


def _by_registers(f: Function, intrinsics: dict[int, str], dtype: DType, *operands: Value) -> Value:
    """LLVM splits a long vector for its own instructions, but not for those of one processor."""
    parts = []
    for pieces in zip(*(_registers(f, each) for each in operands), strict=True):
        bits = pieces[0].lanes * pieces[0].bits
        parts.append(f.call(f"llvm.{intrinsics[bits]}", dtype, *pieces, lanes=bits // (8 * dtype.itemsize)))
    while len(parts) > 1:
        parts = [f.shuffle(a, range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _registers(f: Function, vector: Value) -> list[Value]:
    lanes = min(vector.lanes, f.module.target.integer_bits // vector.bits)
    return [f.shuffle(vector, range(start, start + lanes)) for start in range(0, vector.lanes, lanes)]
