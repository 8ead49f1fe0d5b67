"""The table of processors that code is generated for."""

from __future__ import annotations

import ctypes
import functools
import sys
from dataclasses import replace

import llvmlite.binding as llvm

from fusewright.errors import UnsupportedError
from fusewright.support.records import immutable


@immutable
class Processor:
    """What code generation needs to know of a processor.

    `vector_bits` may exceed what `features` provide: LLVM then splits each vector.
    """

    name: str
    triple: str
    cpu: str
    features: str
    vector_bits: int
    vector_registers: int
    has_fma: bool
    masked_load_sizes: tuple[int, ...] = ()
    """The element sizes, in bytes, that can be loaded under a mask."""
    has_quick_masked_stores: bool = False

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_windows(self) -> bool:
        return "-windows-" in self.triple

    @property
    def widens_half(self) -> bool:
        return not self.is_x86 or "+f16c" in self.features

    @property
    def rounds_to_int64(self) -> bool:
        """Whether it converts vectors of floats to int64. If not, floats that fit go by way of int32."""
        return not self.is_x86 or self.name == "AVX-512"

    @property
    def integer_bits(self) -> int:
        """The width of the registers that it really has for arithmetic on bytes, up to `vector_bits`."""
        has_512 = self._has("avx512bw") or self.cpu == "x86-64-v4"
        return min(self.vector_bits, 512 if has_512 else 256 if self._has("avx2") or self.cpu == "x86-64-v3" else 128)

    @property
    def has_dot_products(self) -> bool:
        """Whether one instruction adds four products of bytes to each lane: VNNI's `vpdpbusd`, or Arm's `sdot`."""
        if not self.is_x86:
            return self._has("dotprod")
        return (self._has("avx512vnni") and self._has("avx512vl")) or (self._has("avxvnni") and self.integer_bits < 512)

    @property
    def has_pair_products(self) -> bool:
        """Whether one instruction adds two products of bfloat16 to each lane: `vdpbf16ps`, or Arm's `bfdot`."""
        return self._has("avx512bf16") and self._has("avx512vl") if self.is_x86 else self._has("bf16")

    @property
    def gains_by_bfloat16(self) -> bool:
        """From Sapphire Rapids on, Intel's processors do that more slowly than two fused multiply-adds."""
        return self.has_pair_products and "rapids" not in self.cpu

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_CAPABILITIES = {"dotprod": (_AT_HWCAP, 20), "bf16": (_AT_HWCAP2, 14)}  # where Linux has a bit for each

SSE = Processor("SSE", _X86, "x86-64-v2", "", 128, 16, has_fma=False)
AVX2 = Processor("AVX2", _X86, "x86-64-v3", "", 256, 16, has_fma=True, masked_load_sizes=(4, 8))
AVX512 = Processor(
    "AVX-512", _X86, "x86-64-v4", "", 512, 32, True, masked_load_sizes=(1, 2, 4, 8), has_quick_masked_stores=True
)
NEON = Processor("NEON", _ARM, "generic", "+neon", 128, 32, has_fma=True)


@functools.cache
def host() -> Processor:
    """The widest row of the table that this machine runs, tuned for its own processor."""
    triple = _linkable(llvm.get_process_triple())
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system; the processor's name implies them
        features = llvm.FeatureMap()
    if not triple.startswith("x86_64"):
        family = NEON
        features.update(dict.fromkeys(_unlisted_arm_features(), True))
    elif all(features.get(name) for name in ("avx512f", "avx512bw", "avx512dq", "avx512vl")):
        family = AVX512
    elif features.get("avx2") and features.get("fma"):
        family = AVX2
    else:
        family = SSE
    return replace(family, triple=triple, cpu=llvm.get_host_cpu_name(), features=features.flatten())


def _unlisted_arm_features() -> list[str]:
    """Those that LLVM does not look for. Linux tells, and every Mac with an Arm processor has dot products of bytes."""
    if sys.platform == "linux":
        read = ctypes.CDLL(None).getauxval
        return [name for name, (entry, bit) in _ARM_CAPABILITIES.items() if read(ctypes.c_ulong(entry)) >> bit & 1]
    return ["dotprod"] if sys.platform == "darwin" else []


def _linkable(triple: str) -> str:
    """The triple to generate code with, for a process that has this one."""
    processor = triple.partition("-")[0]
    if processor not in ("x86_64", "aarch64", "arm64"):
        raise UnsupportedError(f"cannot generate machine code for {triple}, only for x86-64 and AArch64")
    if "-windows-" not in triple:
        return triple
    if processor != "x86_64":  # its code reaches constants within 4 GiB, which the linker there does not ensure
        raise UnsupportedError(f"cannot generate machine code for {triple} (use a Python for x86-64)")
    return triple + "-elf"  # LLVM cannot reliably link Windows's own object format in memory
