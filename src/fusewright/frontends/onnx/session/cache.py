"""A model's executables in the disk cache, so that a later process runs it without optimizing, tracing or planning.

A model has one cache entry for each of its programs, under a hash of the whole model and of the target. An entry holds
serialized executables, each with one plan. None depends on another, and its guards say which runs it serves, so any
process may add to an entry. Packed weights are blobs, which entries share.
"""

from __future__ import annotations

import functools
import hashlib
import pickle
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import onnx

from fusewright.driver.serialization import BlobRef, BlobStore, Reducers, Serialized, SerializedExecutable
from fusewright.errors import ModelError
from fusewright.frontends.onnx.io.model import Model
from fusewright.frontends.onnx.nodes import ABSENT
from fusewright.frontends.onnx.session.host import HostStep
from fusewright.frontends.onnx.session.program import BodyPath, ModelExecutable, ModelProgram, TraceBinding
from fusewright.frontends.onnx.session.signature import ProgramKey
from fusewright.ir.graph import Graph
from fusewright.ir.node import Input, Node
from fusewright.ir.types import Array, is_compiled
from fusewright.support import disk_cache
from fusewright.support.interpreter import no_full_collections
from fusewright.support.threads import allowed_here, meanwhile
from fusewright.symbolic.sizes import Guard, PredicateGuard
from fusewright.targets.target import NotCached, Target

if TYPE_CHECKING:
    from fusewright.frontends.onnx.session.building import CompilingProgram

_MOST_EXECUTABLES = 4096
_WORTH_A_THREAD = 1 << 20


def structure_of(model: Model, target: Target) -> str | None:
    """All of the key but the weights, which take long to hash. None if the model can have no key."""
    if (machine := target.cache_key) is None or (structure := model.hash_of_structure()) is None:
        return None
    return f"{structure} {onnx.__version__} {machine}"


def knows_structure(structure: str) -> bool:
    return disk_cache.get("structure", structure) is not None


class ModelKey(NamedTuple):
    structure: str
    weights: str

    @classmethod
    def of(cls, model: Model, structure: str) -> ModelKey:
        return cls(structure, model.blobs.hash(allowed_here()))

    @classmethod
    def found_during(cls, work: Callable[[], object], model: Model, structure: str) -> ModelKey:
        """Compute the key while `work` runs, by hashing the weights on a spare core if there is one."""
        found: list[ModelKey] = []

        def find_if_it_can(threads: int) -> None:
            with suppress(Exception):  # this thread will meet it again
                found.append(cls(structure, model.blobs.hash(threads)))

        with meanwhile(find_if_it_can, [1] * (allowed_here() > 1)):
            work()
        return found[0] if found else cls.of(model, structure)

    def __str__(self) -> str:
        return f"{self.structure} {self.weights}"

    def require_unchanged(self, model: Model) -> None:
        """Check the weights' hash after they were read again: a file can change and keep its size and time."""
        if self != ModelKey.of(model, self.structure):
            raise ModelError("the model's file has changed since it was read, so its weights are gone: read it again")


class _ExecutableKey(NamedTuple):
    """Identifies an executable within a cache entry. A new one replaces an old one with the same key."""

    path: BodyPath
    start: int
    guards: bytes
    """Their hash."""


class _CacheEntry(NamedTuple):
    numbering: str
    """A hash of the graphs. Only executables that agree in this give the same numbers to the same values."""
    frames: dict[BodyPath, Serialized]
    executables: dict[_ExecutableKey, SerializedExecutable]
    """The newest come last."""


class ModelCache:
    """The entries of one model, for one target."""

    def __init__(self, key: ModelKey) -> None:
        self.key, self._store = key, BlobStore()
        self._blobs: dict[BlobRef, None] = {}

    def reads_of_weights(self) -> list[Callable[[], Array | None]] | None:
        """A job for each blob of the executables that were saved last. None if there are none."""
        if (text := disk_cache.get("model", str(self.key))) is None:
            return None
        return [functools.partial(self._store.read, each) for each in pickle.loads(text)]

    def load(self, key: ProgramKey) -> ModelProgram | None:
        with suppress(NotCached):
            if entry := self._read(key):
                return _deserialize(entry, self._store)
        return None

    def writing_ahead(self, weights: Sequence[Array]) -> AbstractContextManager[None]:
        """Puts a spare core to use while the first run is compiled."""
        if allowed_here() == 1 or not disk_cache.has_room_for(sum(each.nbytes for each in weights)):
            return nullcontext()
        large = (x for x in weights if x.nbytes >= _WORTH_A_THREAD and is_compiled(x.dtype))
        return meanwhile(self._store.write, sorted(large, key=lambda each: -each.nbytes))

    @no_full_collections()
    def save(self, key: ProgramKey, program: CompilingProgram) -> None:
        """Adds what it has compiled since the last time to what any process has left."""
        unsaved = program.context.unsaved
        bindings = [unsaved.popleft() for _ in range(len(unsaved))]
        if not bindings or not disk_cache.has_room_for(sum(each.nbytes for each in program.context.weights.held)):
            return
        try:
            new = _serialize(program, bindings, self._store)
        except NotCached:
            return
        pickles = (*new.frames.values(), *(each for pair in new.executables.values() for each in pair if each))
        self._blobs |= dict.fromkeys(blob for each in pickles for blob in each.blobs)
        disk_cache.put("run", f"{self.key} {key}", pickle.dumps(_merged(self._read(key), new)))
        disk_cache.put("model", str(self.key), pickle.dumps(list(self._blobs)))
        disk_cache.put("structure", self.key.structure, b"")

    def _read(self, key: ProgramKey) -> _CacheEntry | None:
        text = disk_cache.get("run", f"{self.key} {key}")
        return pickle.loads(text) if text else None


def _merged(old: _CacheEntry | None, new: _CacheEntry) -> _CacheEntry:
    if not old or old.numbering != new.numbering:
        return new
    kept = [each for each in old.executables.items() if each[0] not in new.executables]
    return new._replace(executables=dict([*kept, *new.executables.items()][-_MOST_EXECUTABLES:]))


@no_full_collections()
def _deserialize(entry: _CacheEntry, store: BlobStore) -> ModelProgram:
    programs = {path: ModelProgram(store.deserialize(frame), {}) for path, frame in entry.frames.items()}
    for key, serialized in reversed(entry.executables.items()):
        with suppress(NotCached):  # the others still serve
            (trace, constants), planner = store.deserialize_executable(serialized)
            program = programs[key.path]
            program.frame.constants.update(constants)
            executable = ModelExecutable(trace, planner, has_kernels=serialized.program is not None)
            program.deserialized.setdefault(key.start, []).append(executable)
    for path, program in programs.items():
        if path:
            programs[path[:-2]].bodies[path[-2:]] = program
    return programs[()]


def _serialize(
    program: CompilingProgram, bindings: Sequence[tuple[BodyPath, TraceBinding]], store: BlobStore
) -> _CacheEntry:
    serializers = {each.path: _Serializer(each, store) for each in program.with_bodies()}
    executables = {_key_of(path, bound): serializers[path].executable(bound) for path, bound in bindings}
    numbering = hashlib.sha256(repr([each.wiring() for each in serializers.values()]).encode()).hexdigest()
    return _CacheEntry(numbering, {path: each.frame() for path, each in serializers.items()}, executables)


class _Serializer:
    """For one graph. It leaves out all that a run does not need, and writes each node as its number."""

    def __init__(self, program: ModelProgram, store: BlobStore) -> None:
        self._graph, self._frame, self._store = program.loaded.graph, program.frame, store
        nodes = dict.fromkeys((ABSENT, *self._graph.inputs, *self._graph.nodes))
        numbers = self._numbers = {node: number for number, node in enumerate(nodes)}
        self._reducers: Reducers = {Node: lambda x: (Node, (x.op,)) if type(x.op) is Input else (int, (numbers[x],))}

    def wiring(self) -> object:
        numbers, origin = self._numbers, self._graph.origin
        return [(x.op.name, getattr(origin(x).value, "name", ""), *map(numbers.get, x.inputs)) for x in numbers]

    def frame(self) -> Serialized:
        frame = self._frame._replace(constants=self._constants_among(self._frame.outputs))
        return self._store.serialize(frame, self._reducers)

    def executable(self, bound: TraceBinding) -> SerializedExecutable:
        step = bound.trace.on_host
        trace = replace(bound.trace, graph=Graph((), ()), on_host=step and _detached(step))
        constants = self._constants_among((*trace.measured, *(step.operands if step else ())))
        return self._store.serialize_executable((trace, constants), bound.planned, self._reducers)

    def _constants_among(self, nodes: Iterable[Node]) -> dict[Node, Array | None]:
        return {node: self._frame.constants[node] for node in nodes if node in self._frame.constants}


def _detached(step: HostStep) -> HostStep:
    """Without references to the model's other nodes."""
    # The sequence of a seeded op would start again if a later run had to be compiled.
    if step.packed or (step.op.is_distinct and step.op["seed"] is not None):
        raise NotCached
    return step._replace(op=step.op.detached())


def _key_of(path: BodyPath, bound: TraceBinding) -> _ExecutableKey:
    def text(guards: Iterable[Guard | PredicateGuard]) -> str:
        return repr([each if isinstance(each, Guard) else each.operands for each in guards])

    trace = bound.trace
    conditions = f"{trace.forms} {text(trace.guards)} {text(bound.planned.guards if bound.planned else ())}"
    return _ExecutableKey(path, trace.start, hashlib.sha256(conditions.encode()).digest())
