"""Machine code for stages. A stage's text names no size, so it identifies the code, and each is compiled once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

from fusewright.kernel.expr import Buffer, at_first_iteration
from fusewright.kernel.loops import Stage, structural_key, work
from fusewright.schedule.reuse import StageCopy
from fusewright.support.bounded import BoundedDict
from fusewright.support.locks import COMPILING
from fusewright.support.records import immutable
from fusewright.support.threads import allowed_here
from fusewright.symbolic.dims import Dim
from fusewright.targets.common.parameters import ArrayOf, OffsetOf
from fusewright.targets.cpu.codegen import machine
from fusewright.targets.cpu.codegen.generator import CodeGenerator
from fusewright.targets.cpu.codegen.linking import EntryPoint
from fusewright.targets.cpu.codegen.llvm import Module
from fusewright.targets.cpu.codegen.processors import Processor
from fusewright.targets.cpu.codegen.stage import Interface, write_stage

_MOST_STAGES = 4096
_NAME = "stage"


@immutable
class StageCode:
    entry: EntryPoint
    interface: Interface
    work: Dim

    def on(self, others: Mapping[Buffer, Buffer]) -> StageCode:
        """The same code for a stage that differs only in its buffers, which `others` maps these to."""
        parameters = [
            each._replace(buffer=others[each.buffer]) if isinstance(each, ArrayOf | OffsetOf) else each
            for each in self.interface.parameters
        ]
        rows = {others[row]: size for row, size in self.interface.rows.items()}
        return replace(self, interface=self.interface._replace(parameters=parameters, rows=rows))


class CpuCodeCache:
    def __init__(self) -> None:
        self.compiles = 0
        self._entries: BoundedDict[str, EntryPoint] = BoundedDict(_MOST_STAGES)

    def code_for(self, stages: list[Stage], target: Processor) -> dict[Stage, StageCode]:
        """Each stage's code, from this cache, else from the disk, else from LLVM."""
        module = Module(target)
        firsts: dict[Hashable, tuple[Stage, list[Buffer]]] = {}
        likes: dict[Stage, tuple[Stage, dict[Buffer, Buffer]]] = {}
        copies = [stage for stage in stages if isinstance(stage, StageCopy)]
        for stage in dict.fromkeys(x.original if isinstance(x, StageCopy) else x for x in stages):
            key, buffers = structural_key(stage)  # groups that differ may still have come to the same loops
            first, its_buffers = firsts.setdefault(key, (stage, buffers))
            likes[stage] = first, dict(zip(its_buffers, buffers, strict=True))
        written: dict[Stage, tuple[str, Interface]] = {}
        with COMPILING, machine.object_queue(target, allowed_here() - 1) as queue:
            generator = CodeGenerator(module, self._entries, queue)
            for stage, _ in firsts.values():
                function, interface = write_stage(module, stage)
                written[stage] = generator.add(_NAME, function.text(_NAME)), interface
            entries = generator.finish()
            self.compiles += generator.has_compiled
            for symbol, entry in entries.items():
                self._entries.put(symbol, entry)
        codes = {
            stage: StageCode(entries[symbol], interface, at_first_iteration(work(stage.body)))
            for stage, (symbol, interface) in written.items()
        }
        codes = {stage: codes[first].on(buffers) for stage, (first, buffers) in likes.items()}
        return codes | {copy: codes[copy.original].on(copy.renaming) for copy in copies}


def source_of(stages: Iterable[Stage], target: Processor) -> str:
    """Their LLVM IR, without the routines that they call."""
    module = Module(target)
    return "\n\n".join(write_stage(module, stage)[0].text(f"{_NAME}{n}") for n, stage in enumerate(stages))
