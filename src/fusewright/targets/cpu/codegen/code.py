"""Machine code for stages. A stage's text names no size, so it identifies the code, and each is compiled once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable

from fusewright.kernel.expr import Buffer, at_first_iteration
from fusewright.kernel.loops import Stage, structural_key, work
from fusewright.schedule.reuse import StageCopy
from fusewright.support.bounded import BoundedDict
from fusewright.support.locks import COMPILING
from fusewright.support.records import immutable
from fusewright.support.threads import allowed_here
from fusewright.symbolic.dims import Dim
from fusewright.targets.cpu.codegen import machine
from fusewright.targets.cpu.codegen.cold_stages import cold_stages
from fusewright.targets.cpu.codegen.generator import CodeGenerator
from fusewright.targets.cpu.codegen.linking import EntryPoint
from fusewright.targets.cpu.codegen.llvm import Module
from fusewright.targets.cpu.codegen.processors import Processor
from fusewright.targets.cpu.codegen.stage import Interface, write_stage
from fusewright.targets.cpu.codegen.templates import Instance, as_instances

_MOST_STAGES = 4096
_NAME = "stage"


@immutable
class StageCode:
    entry: EntryPoint
    interface: Interface
    work: Dim

    def of(self, instance: Instance, work: Dim) -> StageCode:
        """Given that this is the code of its template."""
        own, (parameters, grid, rows) = instance.own, self.interface
        grid, rows = {own(axis): each for axis, each in grid.items()}, {own(x): own(size) for x, size in rows.items()}
        return StageCode(self.entry, Interface(list(map(own, parameters)), grid, rows), work)


class CpuCodeCache:
    def __init__(self) -> None:
        self.compiles = 0
        self._entries: BoundedDict[str, EntryPoint] = BoundedDict(_MOST_STAGES)

    def code_for(self, stages: list[Stage], target: Processor) -> dict[Stage, StageCode]:
        """Each stage's code, from this cache, else from the disk, else from LLVM."""
        module = Module(target)
        copies = _copies_among(stages)
        uses = Counter(copies[each].template if each in copies else each for each in stages)
        instances = dict(as_instances(uses))
        works = {stage: at_first_iteration(work(stage.body)) for stage in uses}
        cold = cold_stages(uses)
        hot = dict.fromkeys(each.template for stage, each in instances.items() if stage not in cold)
        written: dict[Stage, tuple[str, Interface]] = {}
        with COMPILING, machine.object_queue(target, allowed_here() - 1) as queue:
            generator = CodeGenerator(module, self._entries, queue)
            for template in hot | dict.fromkeys(each.template for each in instances.values()):  # the slowest first
                function, interface = write_stage(module, template, is_cold=template not in hot)
                written[template] = generator.add(_NAME, function.text(_NAME)), interface
            entries = generator.finish()
            self.compiles += generator.has_compiled
            for symbol, entry in entries.items():
                self._entries.put(symbol, entry)
        shared = {template: StageCode(entries[symbol], each, 0) for template, (symbol, each) in written.items()}
        codes = {stage: shared[each.template].of(each, works[stage]) for stage, each in instances.items()}
        return codes | {copy: codes[each.template].of(each, works[each.template]) for copy, each in copies.items()}


def _copies_among(stages: list[Stage]) -> dict[Stage, Instance]:
    """Those that differ from an earlier one only in their buffers. The scheduler knows of most."""
    firsts: dict[Hashable, tuple[Stage, list[Buffer]]] = {}
    found: dict[Stage, Instance] = {}
    for stage in dict.fromkeys(x.original if isinstance(x, StageCopy) else x for x in stages):
        key, buffers = structural_key(stage)
        first, its_buffers = firsts.setdefault(key, (stage, buffers))
        found[stage] = Instance(first, dict(zip(its_buffers, buffers, strict=True)), {})
    for copy in (each for each in stages if isinstance(each, StageCopy)):
        first, parts, _ = found[copy.original]
        found[copy] = Instance(first, {theirs: copy.renaming[own] for theirs, own in parts.items()}, {})
    return {stage: each for stage, each in found.items() if each.template is not stage}


def source_of(stages: Iterable[Stage], target: Processor) -> str:
    """Their LLVM IR, without the routines that they call."""
    module = Module(target)
    return "\n\n".join(write_stage(module, stage)[0].text(f"{_NAME}{n}") for n, stage in enumerate(stages))
