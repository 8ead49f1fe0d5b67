"""Machine code for stages. A stage's text names no size, so it identifies the code, and each is compiled once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.algebra.dims import Dim
from fusewright.cpu import machine
from fusewright.cpu.llvm import Module
from fusewright.cpu.stage import Interface, write_stage
from fusewright.cpu.target import Target
from fusewright.kernel.expr import at_first_turn
from fusewright.kernel.loops import Stage, work
from fusewright.support.bounded import BoundedDict
from fusewright.support.locks import COMPILING

_MOST_STAGES = 4096
_NAME = "stage"


class Entry(NamedTuple):
    address: int
    library: machine.Library  # which must be kept for as long as the address is


@dataclass(frozen=True)
class StageCode:
    entry: Entry
    interface: Interface
    work: Dim


class CodeStore:
    def __init__(self) -> None:
        self.compiles = 0
        self._entries: BoundedDict[tuple[Target, str], Entry] = BoundedDict(_MOST_STAGES)

    def code_for(self, stages: list[Stage], target: Target, show: Callable[[str], None]) -> dict[Stage, StageCode]:
        """Whatever is new is compiled as one module, whose text is shown."""
        module = Module(target)
        written = {stage: write_stage(module, stage) for stage in stages}
        texts = {stage: function.text(_NAME) for stage, (function, _) in written.items()}
        with COMPILING:
            entries = {text: self._entries.get((target, text)) for text in texts.values()}
            if symbols := {text: f"{_NAME}{n}" for n, (text, entry) in enumerate(entries.items()) if entry is None}:
                module.definitions |= {name: text.replace(_NAME, name, 1) for text, name in symbols.items()}
                show(module.text())
                library = machine.Library(machine.object_code(module.text(), target), symbols.values())
                self.compiles += 1
                for text, name in symbols.items():
                    entries[text] = self._entries.put((target, text), Entry(library.address(name), library))
        return {
            stage: StageCode(entry, interface, at_first_turn(work(stage.body)))
            for stage, (_, interface) in written.items()
            if (entry := entries[texts[stage]])
        }
