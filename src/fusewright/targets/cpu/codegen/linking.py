"""The object code of stages, and of the routines that they share: linked into this process, and kept on disk.

Functions are compiled several to a module, but looked up one by one, since another process may meet them in another
order. So the disk holds each module's object code, and for each function the name of a module that has it.
"""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Mapping
from typing import NamedTuple

from fusewright.support import disk_cache
from fusewright.targets.cpu.codegen import machine


class EntryPoint(NamedTuple):
    symbol: str
    address: int
    libraries: frozenset[machine.Library]
    """Its own and those that it calls into, which must be kept for as long as the address is."""


class ObjectModule(NamedTuple):
    code: bytes
    defines: tuple[str, ...]
    calls: tuple[str, ...]
    """Functions of other modules."""

    def save(self) -> None:
        name = hashlib.sha256(self.code).hexdigest()
        disk_cache.put("module", name, pickle.dumps(tuple(self)))
        for symbol in self.defines:
            disk_cache.put("stage", symbol, name.encode())


class Linker:
    """For one program. It links each module once."""

    def __init__(self, known: Mapping[str, EntryPoint]) -> None:
        self._known, self._linked = known, dict[str, EntryPoint]()
        self._tried: set[bytes] = set()

    def find(self, symbol: str) -> EntryPoint | None:
        """In memory, or else on disk."""
        if entry := self._linked.get(symbol) or self._known.get(symbol):
            return self._linked.setdefault(symbol, entry)
        if (name := disk_cache.get("stage", symbol)) and name not in self._tried:
            self._tried.add(name)
            if stored := disk_cache.get("module", name.decode()):
                self.link(ObjectModule(*pickle.loads(stored)))
        return self._linked.get(symbol)

    def link(self, module: ObjectModule) -> None:
        """Unless something that it calls is gone."""
        callees = [entry for entry in map(self.find, module.calls) if entry]
        if len(callees) == len(module.calls):
            library = machine.Library(module.code, module.defines, {each.symbol: each.address for each in callees})
            libraries = frozenset([library]).union(*(each.libraries for each in callees))
            self._linked |= {each: EntryPoint(each, library.address(each), libraries) for each in module.defines}
