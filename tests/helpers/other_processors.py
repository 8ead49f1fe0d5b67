"""Runs the kernels of processors that have other vector instructions than the host, with their own tiles and masks.

An instruction that the host has runs for real. For any other, plain arithmetic does what the maker's manual says.
"""

import operator
from dataclasses import fields

import numpy as np

from fusewright.support.records import immutable
from fusewright.targets.cpu.codegen import dot_products, llvm, processors

HOST = processors.host()

_AVX512 = "avx2 avx512bw avx512vl"
if HOST.is_x86:
    PROCESSORS = {
        "AVX2": (processors.AVX2, "avx2"),
        "AVX-VNNI": (processors.AVX2, "avx2 avxvnni"),
        "AVX-512": (processors.AVX512, _AVX512),
        "AVX-512 VNNI BF16": (processors.AVX512, f"{_AVX512} avx512vnni avx512bf16"),
    }
else:
    PROCESSORS = {"NEON": (processors.NEON, ""), "NEON DotProd BF16": (processors.NEON, "dotprod bf16")}

WITH_BFLOAT16 = [*PROCESSORS][-1]


@immutable
class Pretender(processors.Processor):
    """Code is written for the features that it claims, and LLVM compiles that for the host."""

    claimed: str = ""

    def _has(self, feature):
        return feature in self.claimed.split()

    @property
    def gains_by_bfloat16(self):
        return self.has_pair_products


def pretend(monkeypatch, name):
    """Gives a set, which comes to hold the names of the processor's own instructions as kernels use them."""
    row, claimed = PROCESSORS[name]
    own = {each.name: getattr(row, each.name) for each in fields(row)}
    processor = Pretender(**own | {"triple": HOST.triple, "cpu": HOST.cpu, "features": HOST.features}, claimed=claimed)
    call, used = llvm.Function.call, set()

    def call_or_emulate(f, callee, result, *operands, lanes=1):
        if isinstance(callee, str) and (known := INTRINSICS.get(callee.removeprefix("llvm."))):
            definition, *ways = known
            used.add(definition.__name__)
            if not any(all(map(HOST._has, features.split())) for features in ways):
                return definition(f, *operands)
        return call(f, callee, result, *operands, lanes=lanes)

    monkeypatch.setattr(processors, "host", lambda: processor)
    monkeypatch.setattr(llvm.Function, "call", call_or_emulate)
    if processor.integer_bits > HOST.integer_bits:  # it only orders instructions, and names registers to do so
        monkeypatch.setattr(dot_products, "_finish", lambda f, vector: None)
    return used


def _products(f, a, b, dtype, kinds):
    """Those that share a lane of the dtype. Each operand is taken as signed or as unsigned, by its letter."""
    bits, size = 8 * np.dtype(dtype).itemsize, a.bits
    lanes = [dot_products._regrouped(f, x, np.dtype(f"{k}{bits // 8}")) for x, k in zip((a, b), kinds, strict=True)]
    for start in range(0, bits, size):
        x, y = ((each << bits - size - start >> bits - size).as_signed() for each in lanes)
        yield x * y


def vpdpbusd(f, total, a, b):
    return sum(_products(f, a, b, np.int32, "ui"), total)


def sdot(f, total, a, b):
    return sum(_products(f, a, b, np.int32, "ii"), total)


def pmaddubsw(f, a, b):
    return f.call(
        f"llvm.sadd.sat.v{a.lanes // 2}i16", np.dtype(np.int16), *_products(f, a, b, np.int16, "ui"), lanes=a.lanes // 2
    )


def pmaddwd(f, a, b):
    return operator.add(*_products(f, a, b, np.int32, "ii"))


def pair_products(f, total, a, b):
    """As `vdpbf16ps`, which takes the upper halves first, but for subnormals. `bfdot` rounds otherwise."""
    a, b = (dot_products._regrouped(f, each, np.dtype(np.uint32)) for each in (a, b))
    for x, y in (a & 0xFFFF0000, b & 0xFFFF0000), (a << 16, b << 16):
        total += x.bitcast(np.float32) * y.bitcast(np.float32)
    return total


# Each has its definition, and the sets of features that give a processor the instruction.
INTRINSICS = {
    "x86.avx2.pmadd.ub.sw": (pmaddubsw, "avx2"),
    "x86.avx2.pmadd.wd": (pmaddwd, "avx2"),
    "x86.avx512.pmaddubs.w.512": (pmaddubsw, "avx512bw"),
    "x86.avx512.pmaddw.d.512": (pmaddwd, "avx512bw"),
    "x86.avx512.vpdpbusd.256": (vpdpbusd, "avxvnni", "avx512vnni avx512vl"),
    "x86.avx512.vpdpbusd.512": (vpdpbusd, "avx512vnni"),
    "x86.avx512bf16.dpbf16ps.512": (pair_products, "avx512bf16"),
    "aarch64.neon.sdot.v4i32.v16i8": (sdot, "dotprod"),
    "aarch64.neon.bfdot.v4f32.v16i8": (pair_products, "bf16"),
}
