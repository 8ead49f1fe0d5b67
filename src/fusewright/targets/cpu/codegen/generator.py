"""From the text of functions to their entry points. Each is named by a hash of its text, and is compiled only once.

That holds for the routines that stages call too, such as microkernels. If there is much text, helper threads compile it
in modules while the rest is still being written.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping

from fusewright.targets.cpu.codegen import machine
from fusewright.targets.cpu.codegen.linking import EntryPoint, Linker, ObjectModule
from fusewright.targets.cpu.codegen.llvm import Module
from fusewright.targets.target import show_code

_TEXT_PER_MODULE = 40_000  # tens of milliseconds, against a few to set a module up
_REFERENCE = re.compile(r"@([-\w.$]+)")


class CodeGenerator:
    def __init__(self, module: Module, known: Mapping[str, EntryPoint], queue: machine.ObjectQueue) -> None:
        """The module has the routines and the declarations that the functions use."""
        self._module, self._linker, self._queue = module, Linker(known), queue
        self._machine = machine.identity(module.target)
        self._routines: dict[str, str] = {}
        """The symbol of each."""
        self._symbols: set[str] = set()
        self._texts: dict[str, str] = {}
        self._callees: dict[str, str] = {}
        """Of the module that is being filled: its functions by their symbols, and the routines that they call."""
        self._queued: list[tuple[tuple[str, ...], tuple[str, ...]]] = []

    @property
    def has_compiled(self) -> bool:
        return bool(self._queued)

    def add(self, name: str, text: str) -> str:
        """The symbol for a function whose text calls it by this name. Tables are named by their contents already."""
        definitions = self._module.definitions
        callees = {x: self._routine(x) for x in _REFERENCE.findall(text) if x in definitions and x != name}
        if callees:
            text = _REFERENCE.sub(lambda found: "@" + callees.get(found[1], found[1]), text)
        symbol = f"{name}.{hashlib.sha256(f'{self._machine} {text}'.encode()).hexdigest()[:32]}"
        if symbol not in self._symbols:
            self._symbols.add(symbol)
            text = text.replace(f"@{name}(", f"@{symbol}(", 1)
            show_code("LLVM", text)
            if not self._linker.find(symbol):
                self._texts[symbol] = text
                self._callees |= callees
                if self._queue.has_helpers and sum(map(len, self._texts.values())) >= _TEXT_PER_MODULE:
                    self._queue.add(self._take_module())
        return symbol

    def finish(self) -> dict[str, EntryPoint]:
        """The entry point of every symbol."""
        codes = self._queue.finish(self._take_module() if self._texts else None)
        for code, symbols in zip(codes, self._queued, strict=True):  # each calls only into those before it
            self._linker.link(module := ObjectModule(code, *symbols))
            module.save()
        return {symbol: entry for symbol in self._symbols if (entry := self._linker.find(symbol))}

    def _routine(self, name: str) -> str:
        if name not in self._routines:
            self._routines[name] = self.add(name, self._module.definitions[name])
        return self._routines[name]

    def _take_module(self) -> str:
        elsewhere = {name: symbol for name, symbol in self._callees.items() if symbol not in self._texts}
        declared = [self._module.declarations[x].replace(f"@{x}(", f"@{symbol}(") for x, symbol in elsewhere.items()]
        text = self._module.text([*declared, *self._texts.values()])
        self._queued.append((tuple(self._texts), tuple(elsewhere.values())))
        self._texts, self._callees = {}, {}
        return text
