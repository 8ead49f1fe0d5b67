"""A model's executables in the disk cache, so that a later process runs it without optimizing, tracing or planning.

A model has one cache entry for each of its programs, under a hash of the whole model and of the target. An entry holds
serialized executables, each with one plan. None depends on another, and its guards say which runs it serves, so any
process may add to an entry. Packed weights are blobs, which entries share.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple

from fusewright.driver.serialization import BlobRef, BlobStore, Serialized, SerializedExecutable, StoredPlan
from fusewright.errors import ModelError
from fusewright.frontends.onnx.session.executable import ModelExecutable
from fusewright.frontends.onnx.session.program import BodyPath, ModelProgram
from fusewright.frontends.onnx.session.signature import ModelInterface, ProgramKey
from fusewright.frontends.onnx.session.sources import ModelSource
from fusewright.ir.types import Array, is_compiled
from fusewright.support import disk_cache
from fusewright.support.disk_cache import NotCached
from fusewright.support.interpreter import no_full_collections
from fusewright.support.threads import allowed_here, meanwhile
from fusewright.symbolic.dims import Values

_MOST_EXECUTABLES = 4096
_WORTH_A_THREAD = 1 << 20


class ModelKey(NamedTuple):
    outline: str
    """What is quick to find, with the target."""
    contents: str

    @classmethod
    def of(cls, source: ModelSource, outline: str) -> ModelKey:
        return cls(outline, source.hash(allowed_here()))

    @classmethod
    def if_outline_is_known(cls, source: ModelSource, outline: str) -> ModelKey | None:
        """If it is not, the model has no entries, whatever its weights. The key may lack a file that parsing finds."""
        locations = disk_cache.get("outline", outline)
        return cls.of(source, outline) if locations and source.suppose(pickle.loads(locations)) else None

    def __str__(self) -> str:
        return f"{self.outline} {self.contents}"

    def require_unchanged(self, source: ModelSource) -> None:
        """Check the hash after the weights were read again: a file can change and keep its size and time."""
        if self != ModelKey.of(source, self.outline):
            raise ModelError("the model's file has changed since it was read, so its weights are gone: read it again")


class ModelRecord(NamedTuple):
    """What loading needs of a model that has entries."""

    interface: ModelInterface
    blobs: list[BlobRef]
    """Of the executables that were saved last."""


class ExecutableKey(NamedTuple):
    """Identifies an executable within a cache entry. A new one replaces an old one with the same key."""

    path: BodyPath
    start: int
    guards: bytes
    """Their hash."""


class CacheEntry(NamedTuple):
    numbering: str
    """A hash of the graphs. Only executables that agree in this give the same numbers to the same values."""
    frames: dict[BodyPath, Serialized]
    executables: dict[ExecutableKey, SerializedExecutable]
    """The newest come last."""


class ModelCache:
    """The entries of one model, for one target."""

    def __init__(self, key: ModelKey) -> None:
        self.key, self.store = key, BlobStore()
        self._blobs: dict[BlobRef, None] = {}

    def record(self) -> ModelRecord | None:
        text = disk_cache.get("model", str(self.key))
        return pickle.loads(text) if text else None

    def load(self, key: ProgramKey) -> ModelProgram | None:
        with suppress(NotCached):
            if entry := self._read(key):
                return _deserialize(entry, self.store)
        return None

    def writing_ahead(self, weights: Sequence[Array]) -> AbstractContextManager[None]:
        """Puts a spare core to use while the first run is compiled."""
        if not disk_cache.has_room_for(sum(each.nbytes for each in weights)):
            return nullcontext()
        large = (x for x in weights if x.nbytes >= _WORTH_A_THREAD and is_compiled(x.dtype))
        return meanwhile(*(functools.partial(self.store.write, x) for x in sorted(large, key=lambda x: -x.nbytes)))

    def add(self, key: ProgramKey, new: CacheEntry, interface: ModelInterface, locations: Sequence[str]) -> None:
        """To what any process has left."""
        pickles = (*new.frames.values(), *(each for pair in new.executables.values() for each in pair if each))
        self._blobs |= dict.fromkeys(blob for each in pickles for blob in each.blobs)
        disk_cache.put("run", f"{self.key} {key}", pickle.dumps(_merged(self._read(key), new)))
        disk_cache.put("model", str(self.key), pickle.dumps(ModelRecord(interface, list(self._blobs))))
        disk_cache.put("outline", self.key.outline, pickle.dumps(locations))

    def _read(self, key: ProgramKey) -> CacheEntry | None:
        text = disk_cache.get("run", f"{self.key} {key}")
        return pickle.loads(text) if text else None


def _merged(old: CacheEntry | None, new: CacheEntry) -> CacheEntry:
    if not old or old.numbering != new.numbering:
        return new
    kept = [each for each in old.executables.items() if each[0] not in new.executables]
    return new._replace(executables=dict([*kept, *new.executables.items()][-_MOST_EXECUTABLES:]))


@no_full_collections()
def _deserialize(entry: CacheEntry, store: BlobStore) -> ModelProgram:
    programs = {path: ModelProgram(store.deserialize(frame), {}) for path, frame in entry.frames.items()}
    for key, serialized in reversed(entry.executables.items()):
        with suppress(NotCached):  # the others still serve
            (trace, constants), plan = store.deserialize_executable(serialized)
            program = programs[key.path]
            program.frame.constants.update(constants)
            executable = ModelExecutable(trace, functools.partial(_if_it_holds, plan) if plan else None)
            program.executables[key.start] = *program.executables.get(key.start, ()), executable
    for path, program in programs.items():
        if path:
            programs[path[:-2]].bodies[path[-2:]] = program
    return programs[()]


def _if_it_holds(plan: StoredPlan, sizes: Values) -> StoredPlan | None:
    return plan if plan.guards.hold(sizes) else None
