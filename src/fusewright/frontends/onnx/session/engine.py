"""A model that is ready to run, and when each of its programs is built or deserialized."""

from __future__ import annotations

import functools
import operator
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import ModelProto

from fusewright.driver.compiler import CacheInfo, Compiler
from fusewright.driver.pipeline import Options
from fusewright.errors import InputError, UnsupportedError
from fusewright.frontends.onnx.io.edits import inlined, with_opset
from fusewright.frontends.onnx.io.loading import Source, load
from fusewright.frontends.onnx.io.model import Model
from fusewright.frontends.onnx.library import OLDEST_OPSET
from fusewright.frontends.onnx.session.cache import ModelCache, ModelKey, knows_structure, structure_of
from fusewright.frontends.onnx.session.host import CustomOps
from fusewright.frontends.onnx.session.program import Counts, ModelProgram, Runner
from fusewright.frontends.onnx.session.signature import Metadata, ProgramKey, Signature, ValueInfo, hint
from fusewright.frontends.onnx.session.weights import Weights
from fusewright.ir.types import Array
from fusewright.ops.lowering import Inaccurate
from fusewright.support import disk_cache
from fusewright.support.bounded import BoundedDict
from fusewright.support.debug import Debug
from fusewright.support.locks import IMPORTING
from fusewright.support.threads import allowed_here, map_on_threads
from fusewright.targets.lookup import DEVICES, Device
from fusewright.targets.target import NotCached

if TYPE_CHECKING:
    from fusewright.explain.report import Report
    from fusewright.frontends.onnx.session.building import CompilingProgram

_MOST_PROGRAMS = 4


class Engine:
    """A loaded model, behind the public `Session`. Several threads may run it at once."""

    def __init__(self, model: Model, custom_ops: CustomOps, device: str) -> None:
        self._as_loaded, self._custom_ops, self.device = model, custom_ops, device
        graph = model.proto.graph
        weights = {each.name for each in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
        inputs = [each for each in graph.input if each.name not in weights or model.proto.ir_version >= 4]
        overridable = frozenset(each.name for each in inputs if each.name in weights)
        self.inputs = [ValueInfo.of(each) for each in inputs if each.name not in overridable]
        self.overridable = [ValueInfo.of(each) for each in inputs if each.name in overridable]
        self.outputs, self.metadata = list(map(ValueInfo.of, graph.output)), Metadata.of(model.proto)
        self._signature = Signature(inputs, overridable)
        self._places = {each.name: place for place, each in enumerate(graph.output)}
        self._programs = _Programs(model, overridable, custom_ops, DEVICES[device])
        self._counts = self._programs.counts

    @classmethod
    def load(cls, source: Source, custom_ops: CustomOps, device: str) -> Engine:
        if device not in DEVICES:
            known = " and ".join(map(repr, DEVICES))
            raise UnsupportedError(f"there is no back end for the device {device!r}; there are for {known}")
        model = inlined(load(source))
        # Weights may be read again later, and an edit to a message, unlike one to a file, could not be noticed.
        if isinstance(source, ModelProto) and not model.blobs.copy_aside():
            model.blobs.copy_to_memory()
        return cls(model, dict(custom_ops), device)

    def arguments(self) -> tuple[Model, CustomOps, str]:
        """What makes the same engine in another process. Plans and code stay behind, since they fit only this one."""
        return self._as_loaded, self._custom_ops, self.device

    def explain(self, input_feed: Mapping[str, Any]) -> Report:
        """Runs the model, and reports the kernels of that run and the ops that ran in NumPy."""
        with IMPORTING:
            from fusewright.frontends.onnx.session.reporting import Explainer

        explainer = Explainer()
        self.run(None, input_feed, explainer)
        return explainer.report(self.metadata.graph_name or "the model")

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self._counts.hits, self._counts.traces, self._programs.compiler.compiles)

    def run(
        self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], runner: Runner | None = None
    ) -> list[Any]:
        """The outputs that are named, or all of them. A runner observes each step."""
        if output_names is not None and isinstance(output_names, str | Mapping):
            raise TypeError("the first argument is a list of output names, or None for all")
        for name in output_names or ():
            if name not in self._places:
                raise InputError(f"the model has no output {name!r}; {hint(name, list(self._places))}")
        feeds = self._signature.checked(feeds)
        traces = self._counts.traces
        key = self._signature.program_key(feeds)
        try:
            results = self._programs.run(feeds, key, runner)
        except Inaccurate:
            results = self._programs.run(feeds, key._replace(has_failed_speculation=True), runner)
        self._counts.hits += traces == self._counts.traces
        wanted = (
            [results[self._places[name]] for name in output_names] if output_names else results[: len(self.outputs)]
        )
        taken = {id(item) for each in feeds.values() for item in (each if isinstance(each, list) else [each])}
        return [_unshared(each, taken) for each in wanted]


def _unshared(value: Any, taken: set[int]) -> Any:
    """The caller may write to a result, so it must not be a feed, a weight or another result."""
    if isinstance(value, list):
        return [_unshared(each, taken) for each in value]
    if not isinstance(value, np.ndarray):
        return value
    is_own = value.flags.owndata and value.flags.writeable and id(value) not in taken
    taken.add(id(value))
    return value if is_own else value.copy()


class _Programs:
    """A model's programs, one for each `ProgramKey`, each built when a run first needs it.

    With the disk cache, a deserialized program serves until a run fails all its guards. What is compiled from then on
    is saved.
    """

    def __init__(self, model: Model, overridable: frozenset[str], custom_ops: CustomOps, device: Device) -> None:
        """Whatever is wrong with the model or the device is raised here, and not by the first run."""
        self._as_loaded, self._overridable, self._custom_ops = model, overridable, custom_ops
        self._model = with_opset(model, OLDEST_OPSET) if (model.opset or OLDEST_OPSET) < OLDEST_OPSET else model
        self.compiler, self.counts = Compiler(Options()), Counts()
        self._target, self._planner = self.compiler.target(device.target), self.compiler.planner(device.target)
        self._built: BoundedDict[ProgramKey, CompilingProgram] = BoundedDict(_MOST_PROGRAMS)
        self._deserialized: BoundedDict[ProgramKey, ModelProgram | None] = BoundedDict(_MOST_PROGRAMS)
        self._read_ahead: list[Array | None] = []
        self._locks: dict[int, threading.RLock] = {}

        may_cache = not custom_ops and disk_cache.has_room_for(model.blobs.size) and not Debug.from_environment().prints
        structure = structure_of(model, self._target) if may_cache else None
        self._is_cached, self._cache = structure is not None, None
        build = functools.partial(self._build, ProgramKey())
        if structure is None:
            build()
        elif not knows_structure(structure):  # then it has no entries, whatever its weights
            self._cache = ModelCache(ModelKey.found_during(build, model, structure))
        else:
            self._cache = ModelCache(ModelKey.of(model, structure))
            if not self._can_put_off_building(self._cache):
                build()

    def run(self, feeds: Mapping[str, Any], key: ProgramKey, runner: Runner | None) -> list[Any]:
        program, cache = self._built.get(key), self._cache
        if not program:
            if cache and not runner and (results := self._run_deserialized(cache, key, feeds)):
                return results
            with self._lock():
                program = self._built.get(key) or self._build(key)
        if cache and not self.counts.traces:
            with cache.writing_ahead(program.context.weights.held):
                results = program.run_on(feeds, runner)
        else:
            results = program.run_on(feeds, runner)
        if cache and program.context.unsaved:
            with self._lock():
                cache.save(key, program)
        return results

    def _lock(self) -> threading.RLock:
        """So that threads do not each load the weights. A forked child must not wait for its parent's threads."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _build(self, key: ProgramKey) -> CompilingProgram:
        with IMPORTING:
            from fusewright.frontends.onnx.session.building import build

        self._read_ahead = []  # or the weights would be held twice
        self._deserialized.clear()
        model = _as_fed(self._model, self._overridable, key)
        weights = Weights(self._target.tile, may_speculate=not key.has_failed_speculation)
        program = build(model, self._planner, weights, self._custom_ops, self.counts, self._is_cached)
        if self._cache and self._built:  # or other weights would be saved under this model's hash
            self._cache.key.require_unchanged(self._as_loaded)
        return self._built.put(key, program)

    def _can_put_off_building(self, cache: ModelCache) -> bool:
        """A model that has cache entries has been built before, so building reports no fault.

        The weights of its latest executables are read now, so that forked children share them. Its own are copied,
        since the user may change or remove the model meanwhile.
        """
        if (reads := cache.reads_of_weights()) is None:
            return False
        jobs: list[Callable[[], Any]] = [self._as_loaded.blobs.copy_aside, *reads]
        is_copied, *self._read_ahead = map_on_threads(operator.call, jobs, allowed_here())
        return is_copied and all(each is not None for each in self._read_ahead)

    def _run_deserialized(self, cache: ModelCache, key: ProgramKey, feeds: Mapping[str, Any]) -> list[Any] | None:
        if key not in self._deserialized:
            with self._lock():
                if key not in self._deserialized and key not in self._built:
                    self._deserialized.put(key, cache.load(key))
        with suppress(NotCached):
            if program := self._deserialized.get(key):
                return program.run_on(feeds)
        return None


def _as_fed(model: Model, overridable: frozenset[str], key: ProgramKey) -> Model:
    """With the inputs that the feeds have. An initializer that is not fed is a constant, to be packed and folded."""
    model, unfed, ranks = model.copy(), overridable.difference(key.overridden), dict(key.ranks)
    inputs = [each for each in model.proto.graph.input if each.name not in unfed]
    for each in inputs:
        for _ in range(ranks.get(each.name, 0)):
            each.type.tensor_type.shape.dim.add()
    model.proto.graph.ClearField("input")
    model.proto.graph.input.extend(inputs)
    return model
