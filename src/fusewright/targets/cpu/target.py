"""The CPU as a `Target`."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from fusewright.ir.types import Array
from fusewright.ops.products import TileShape
from fusewright.schedule.plan import Kernel, Plan
from fusewright.schedule.scheduler import Capabilities
from fusewright.support.bounded import BoundedDict
from fusewright.support.interpreter import no_full_collections
from fusewright.symbolic.dims import Values
from fusewright.targets.common.aliasing import check_writes
from fusewright.targets.cpu.codegen import machine, processors
from fusewright.targets.cpu.codegen.code import CpuCodeCache, source_of
from fusewright.targets.cpu.codegen.microkernel import tile_for
from fusewright.targets.cpu.runtime.binder import cpu_program
from fusewright.targets.cpu.runtime.entry import runtime
from fusewright.targets.cpu.runtime.program import CpuProgram
from fusewright.targets.target import NestProgram, WriteCheck

if TYPE_CHECKING:
    from fusewright.kernel.statements import Nest

_MOST_NESTS = 256


class CpuTarget:
    passes = ()
    capabilities = Capabilities(
        has_vector_registers=True, has_caches=True, has_slow_threads=False, takes_empty_loops=True
    )

    def __init__(self, may_round: bool = False) -> None:
        """`may_round` allows the factors of products to be rounded to bfloat16."""
        runtime()  # a system that cannot run generated code says so now, while the caller can still fall back
        self._may_round = may_round
        self._code = CpuCodeCache()
        self._nests: BoundedDict[str, machine.Library] = BoundedDict(_MOST_NESTS)

    @property
    def tile(self) -> TileShape:
        return tile_for(processors.host(), self._may_round)

    @property
    def compiles(self) -> int:
        return self._code.compiles

    @no_full_collections()
    def compile(self, plan: Plan, host_scalars: Collection[int]) -> CpuProgram:
        return cpu_program(plan, self._code.code_for(plan.stages, processors.host()))

    def compile_nest(self, nest: Nest) -> NestProgram:
        from fusewright.targets.cpu.runtime.nest_program import CpuNest  # a model's cold start can do without it

        program = CpuNest(nest, self._nests)
        self._code.compiles += program.was_compiled
        return program

    def write_check(self, examples: Sequence[Array], written: Collection[int], used: Collection[int]) -> WriteCheck:
        return functools.partial(check_writes, written=written, used=used)

    def source(self, kernel: Kernel, plan: Plan, host_scalars: Collection[int], sizes: Values) -> tuple[str, str]:
        return f"LLVM IR for {processors.host().name}", source_of(kernel.stages, processors.host())
