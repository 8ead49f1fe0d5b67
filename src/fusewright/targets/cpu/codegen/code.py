"""Machine code for stages. A stage's text names no size, so it identifies the code, and each is compiled once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

from fusewright.kernel.expr import Buffer, at_first_iteration
from fusewright.kernel.loops import ForLoop, Microkernel, Stage, Statement, structural_key, work
from fusewright.schedule.reuse import StageCopy
from fusewright.support.bounded import BoundedDict
from fusewright.support.locks import COMPILING
from fusewright.support.records import immutable
from fusewright.support.threads import allowed_here
from fusewright.symbolic import dims
from fusewright.symbolic.dims import SMALL_EXTENT, Dim
from fusewright.targets.common.parameters import ArrayOf, OffsetOf
from fusewright.targets.cpu.codegen import machine
from fusewright.targets.cpu.codegen.generator import CodeGenerator
from fusewright.targets.cpu.codegen.linking import EntryPoint
from fusewright.targets.cpu.codegen.llvm import Module
from fusewright.targets.cpu.codegen.processors import Processor
from fusewright.targets.cpu.codegen.stage import Interface, write_stage

_MOST_STAGES = 4096
_NAME = "stage"
_MOSTLY = 0.8  # of a plan's work
_COLD_SHARE = 1 / 64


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
        originals = [x.original if isinstance(x, StageCopy) else x for x in stages]
        for stage in dict.fromkeys(originals):
            key, buffers = structural_key(stage)  # groups that differ may still have come to the same loops
            first, its_buffers = firsts.setdefault(key, (stage, buffers))
            likes[stage] = first, dict(zip(its_buffers, buffers, strict=True))
        works = {stage: at_first_iteration(work(stage.body)) for stage, _ in firsts.values()}
        cold = _cold_stages(Counter(likes[stage][0] for stage in originals), works)
        written: dict[Stage, tuple[str, Interface]] = {}
        with COMPILING, machine.object_queue(target, allowed_here() - 1) as queue:
            generator = CodeGenerator(module, self._entries, queue)
            for stage in sorted(works, key=cold.__contains__):  # the slow ones are compiled while the rest are written
                function, interface = write_stage(module, stage, stage in cold)
                written[stage] = generator.add(_NAME, function.text(_NAME)), interface
            entries = generator.finish()
            self.compiles += generator.has_compiled
            for symbol, entry in entries.items():
                self._entries.put(symbol, entry)
        codes = {
            stage: StageCode(entries[symbol], interface, works[stage]) for stage, (symbol, interface) in written.items()
        }
        codes = {stage: codes[first].on(buffers) for stage, (first, buffers) in likes.items()}
        return codes | {copy: codes[copy.original].on(copy.renaming) for copy in copies}


def _cold_stages(uses: Mapping[Stage, int], works: Mapping[Stage, Dim]) -> set[Stage]:
    """Those that are not worth optimizing: the lighter ones of a plan whose work is mostly done by microkernels.

    Code serves all sizes, so they are taken to be small, where products count for least.
    """
    sizes = defaultdict[str, int](lambda: SMALL_EXTENT)

    def in_microkernels(part: Statement) -> int:
        if isinstance(part, ForLoop):
            return int(dims.evaluate(at_first_iteration(part.axis.extent), sizes)) * sum(
                map(in_microkernels, part.body)
            )
        return dims.evaluate(work([part]), sizes) if isinstance(part, Microkernel) else 0

    each = {stage: dims.evaluate(works[stage], sizes) for stage in uses}
    own = {stage: count * (each[stage] - sum(map(in_microkernels, stage.body))) for stage, count in uses.items()}
    total = sum(count * each[stage] for stage, count in uses.items())
    is_mostly_products = sum(own.values()) < (1 - _MOSTLY) * total
    return {stage for stage in uses if is_mostly_products and own[stage] < _COLD_SHARE * total}


def source_of(stages: Iterable[Stage], target: Processor) -> str:
    """Their LLVM IR, without the routines that they call."""
    module = Module(target)
    return "\n\n".join(write_stage(module, stage)[0].text(f"{_NAME}{n}") for n, stage in enumerate(stages))
