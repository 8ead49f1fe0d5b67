"""Machine code for stages. A stage's text names no size, so it identifies the code, and each is compiled once."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

from fusewright.kernel.expr import Buffer, at_first_iteration
from fusewright.kernel.loops import Stage, structural_key, work
from fusewright.support.bounded import BoundedDict
from fusewright.support.dag import postorder
from fusewright.support.interpreter import no_full_collections
from fusewright.support.locks import COMPILING
from fusewright.support.records import immutable
from fusewright.support.threads import MOST_HELPERS, allowed_here
from fusewright.symbolic.dims import Dim
from fusewright.targets.common.parameters import ArrayOf, OffsetOf
from fusewright.targets.cpu.codegen import machine
from fusewright.targets.cpu.codegen.linking import EntryPoint, from_disk, linked, to_disk
from fusewright.targets.cpu.codegen.llvm import Module
from fusewright.targets.cpu.codegen.processors import Processor
from fusewright.targets.cpu.codegen.stage import Interface, write_stage
from fusewright.targets.target import show_code

_MOST_STAGES = 4096
_TEXT_PER_THREAD = 30_000  # tens of milliseconds, against one or two to set a thread up
_NAME = "stage"
_REFERENCE = re.compile(r"@([-\w.$]+)")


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

    @no_full_collections()
    def code_for(self, stages: list[Stage], target: Processor) -> dict[Stage, StageCode]:
        """Each stage's code, from this cache, else from the disk, else from LLVM."""
        module = Module(target)
        firsts: dict[Hashable, tuple[Stage, list[Buffer]]] = {}
        likes: dict[Stage, tuple[Stage, dict[Buffer, Buffer]]] = {}
        for stage in stages:
            key, buffers = structural_key(stage)
            first, its_buffers = firsts.setdefault(key, (stage, buffers))
            likes[stage] = first, dict(zip(its_buffers, buffers, strict=True))
        written = {stage: write_stage(module, stage) for stage, _ in firsts.values()}
        texts = {stage: function.text(_NAME) for stage, (function, _) in written.items()}
        symbols = {text: _symbol(text, module) for text in dict.fromkeys(texts.values())}
        with COMPILING:
            entries = {symbol: entry for symbol in symbols.values() if (entry := self._entries.get(symbol))}
            if new := {symbol: text for text, symbol in symbols.items() if symbol not in entries}:
                show_code("LLVM", _module_text(module, new))
                entries |= from_disk(new)
                if missing := {symbol: text for symbol, text in new.items() if symbol not in entries}:
                    entries |= _compiled(module, missing)
                    self.compiles += 1
                for symbol in new:
                    self._entries.put(symbol, entries[symbol])
        codes = {
            stage: StageCode(entries[symbols[texts[stage]]], interface, at_first_iteration(work(stage.body)))
            for stage, (_, interface) in written.items()
        }
        return {stage: codes[first].on(buffers) for stage, (first, buffers) in likes.items()}


def source_of(stages: Iterable[Stage], target: Processor) -> str:
    """Their LLVM IR, without the routines that they call."""
    module = Module(target)
    return "\n\n".join(write_stage(module, stage)[0].text(f"{_NAME}{n}") for n, stage in enumerate(stages))


def _symbol(text: str, module: Module) -> str:
    """A name for all that decides a stage's code: the target, its text, and the routines that it calls.

    Tables are named by their contents already.
    """
    whole = "\n".join([machine.identity(module.target), *_with_callees([text], module)])
    return f"{_NAME}.{hashlib.sha256(whole.encode()).hexdigest()[:32]}"


def _with_callees(functions: Iterable[str], routines: Module) -> list[str]:
    def callees(caller: str) -> list[str]:
        return [routines.definitions[name] for name in _REFERENCE.findall(caller) if name in routines.definitions]

    return postorder(functions, callees)


def _module_text(routines: Module, stages: dict[str, str]) -> str:
    return routines.text(_with_callees((text.replace(_NAME, symbol, 1) for symbol, text in stages.items()), routines))


def _compiled(routines: Module, stages: dict[str, str]) -> dict[str, EntryPoint]:
    """If there is much text, it is dealt out into a module for each thread."""
    count = min(sum(map(len, stages.values())) // _TEXT_PER_THREAD, len(stages), allowed_here(), MOST_HELPERS) or 1
    longest_first = sorted(stages.items(), key=lambda item: -len(item[1]))
    parts = [dict(longest_first[first::count]) for first in range(count)]
    codes = machine.object_codes([_module_text(routines, part) for part in parts], routines.target)
    entries: dict[str, EntryPoint] = {}
    for part, code in zip(parts, codes, strict=True):
        entries |= linked(code, part)
        to_disk(code, part)
    return entries
