"""The object code of stages: linked into this process, and kept on disk.

Stages are compiled several to a module, but looked up one by one, since another process may meet them in another
order. So the disk holds each module's object code, and for each stage the name of a module that has it.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from fusewright.support import disk_cache
from fusewright.targets.cpu.codegen import machine


class EntryPoint(NamedTuple):
    symbol: str
    address: int
    library: machine.Library  # which must be kept for as long as the address is


def linked(code: bytes, symbols: Collection[str]) -> dict[str, EntryPoint]:
    library = machine.Library(code, symbols)
    return {symbol: EntryPoint(symbol, library.address(symbol), library) for symbol in symbols}


def to_disk(code: bytes, symbols: Collection[str]) -> None:
    name = hashlib.sha256(code).hexdigest()
    disk_cache.put("module", name, code)
    for symbol in symbols:
        disk_cache.put("stage", symbol, name.encode())


def from_disk(symbols: Collection[str]) -> dict[str, EntryPoint]:
    """Link those of the stages that the disk cache has."""
    by_module: dict[str, list[str]] = defaultdict(list)
    for symbol in symbols:
        if name := disk_cache.get("stage", symbol):
            by_module[name.decode()].append(symbol)
    entries: dict[str, EntryPoint] = {}
    for module, exports in by_module.items():
        if code := disk_cache.get("module", module):
            entries |= linked(code, exports)
    return entries
