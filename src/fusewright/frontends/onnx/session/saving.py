"""From what a program has compiled to an entry of the disk cache."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from fusewright.driver.serialization import BlobStore, Reducers, Serialized, SerializedExecutable
from fusewright.frontends.onnx.nodes import ABSENT
from fusewright.frontends.onnx.session.building import CompilingProgram
from fusewright.frontends.onnx.session.cache import CacheEntry, ExecutableKey
from fusewright.frontends.onnx.session.executable import TraceBinding
from fusewright.frontends.onnx.session.host import HostStep
from fusewright.frontends.onnx.session.program import BodyPath, ModelProgram
from fusewright.ir.node import Input, Node
from fusewright.ir.types import Array
from fusewright.support import disk_cache
from fusewright.support.disk_cache import NotCached
from fusewright.support.interpreter import no_full_collections
from fusewright.symbolic.sizes import Guard


@no_full_collections()
def unsaved_entry(program: CompilingProgram, store: BlobStore) -> CacheEntry | None:
    """What it has compiled since the last time, unless the cache cannot keep that."""
    unsaved = program.context.unsaved
    bindings = [unsaved.popleft() for _ in range(len(unsaved))]
    if bindings and disk_cache.has_room_for(sum(each.nbytes for each in program.context.weights.held)):
        with suppress(NotCached):
            return _serialize(program, bindings, store)
    return None


def _serialize(
    program: CompilingProgram, bindings: Sequence[tuple[BodyPath, TraceBinding]], store: BlobStore
) -> CacheEntry:
    serializers = {each.path: _Serializer(each, store) for each in program.with_bodies()}
    executables = {_key_of(path, bound): serializers[path].executable(bound) for path, bound in bindings}
    numbering = hashlib.sha256(repr([each.wiring() for each in serializers.values()]).encode()).hexdigest()
    return CacheEntry(numbering, {path: each.frame() for path, each in serializers.items()}, executables)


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
        trace = replace(bound.trace, graph=None, on_host=step and _detached(step))  # type: ignore[arg-type]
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


def _key_of(path: BodyPath, bound: TraceBinding) -> ExecutableKey:
    trace = bound.trace
    sets = trace.guards, trace.iteration_guards, *([bound.planned.guards] if bound.planned else [])
    conditions = [[x if isinstance(x, Guard) else x.operands for x in each.guards] for each in sets]
    return ExecutableKey(path, trace.start, hashlib.sha256(f"{trace.forms} {conditions}".encode()).digest())
