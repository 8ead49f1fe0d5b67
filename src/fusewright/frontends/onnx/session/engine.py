"""A model that is ready to run, and whether a run is served from the disk cache or by the compiler.

One that the cache serves imports neither onnx nor the compiler.
"""

from __future__ import annotations

import functools
import operator
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from fusewright.driver.executable import CacheInfo
from fusewright.errors import Inaccurate, InputError, WrongAssumption
from fusewright.frontends.onnx.session.cache import ModelCache, ModelKey
from fusewright.frontends.onnx.session.program import Counts, ModelProgram, Runner
from fusewright.frontends.onnx.session.shortcuts import Shortcut, shortcut_for, unshared
from fusewright.frontends.onnx.session.signature import ModelInterface, ProgramKey, hint
from fusewright.frontends.onnx.session.sources import ModelSource, ParsedModel, source_for
from fusewright.ir.types import Array
from fusewright.support import disk_cache
from fusewright.support.bounded import BoundedDict
from fusewright.support.debug import Debug
from fusewright.support.disk_cache import NotCached
from fusewright.support.interpreter import no_full_collections
from fusewright.support.locks import IMPORTING
from fusewright.support.memory import release_freed_memory
from fusewright.support.threads import allowed_here, map_on_threads, meanwhile
from fusewright.targets.lookup import Device, device_named, link_runtime

if TYPE_CHECKING:
    from fusewright.explain.report import Report
    from fusewright.frontends.onnx.io.loading import Source
    from fusewright.frontends.onnx.io.model import Model
    from fusewright.frontends.onnx.session.host import CustomOps
    from fusewright.frontends.onnx.session.variants import Variants

_MOST_DESERIALIZED = 32
_MOST_SHORTCUTS = 256

_GEOMETRY = operator.attrgetter("__class__", "dtype", "shape", "strides")


class Engine:
    """A loaded model, behind the public `InferenceSession`. Several threads may run it at once."""

    def __init__(self, source: ModelSource, custom_ops: CustomOps, device: str, precision: str) -> None:
        """Whatever is wrong with the model or the device is raised here, and not by the first run."""
        self._source, self._custom_ops, self.device, self._precision = source, custom_ops, device, precision
        self._programs = _Programs(source, custom_ops, device_named(device, precision))
        self.inputs, self.overridable, self.outputs, self.metadata, self._signature = self._programs.interface
        self._places = {each.name: place for place, each in enumerate(self.outputs)}
        self._counts, self._may_assume = self._programs.counts, True
        self._shortcuts: BoundedDict[Hashable, Shortcut | bool] = BoundedDict(_MOST_SHORTCUTS)
        """The dispatch fast path, by the names and geometry of a run's feeds. True if they have come just once, and
        False if they can have none."""

    @classmethod
    def load(cls, source: Source, custom_ops: CustomOps, device: str, precision: str) -> Engine:
        with no_full_collections():  # it may import the compiler
            return cls(source_for(source), dict(custom_ops), device, precision)

    @classmethod
    def restore(cls, model: Model, custom_ops: CustomOps, device: str, precision: str = "float32") -> Engine:
        return cls(ParsedModel(model), custom_ops, device, precision)

    def arguments(self) -> tuple[Model, CustomOps, str, str]:
        """For `restore` in another process. Plans and code stay behind, since they fit only this one."""
        return self._source.model(), self._custom_ops, self.device, self._precision

    def explain(self, input_feed: Mapping[str, Any]) -> Report:
        """Runs the model, and reports the kernels of that run and the ops that ran in NumPy."""
        with IMPORTING:
            from fusewright.frontends.onnx.session.reporting import Explainer

        explainer = Explainer()
        self.run(None, input_feed, explainer)
        return explainer.report(self.metadata.graph_name or "the model")

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self._counts.hits, self._counts.traces, self._programs.compiles)

    def run(
        self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], runner: Runner | None = None
    ) -> list[Any]:
        """The outputs that are named, or all of them. A runner observes each step."""
        if hasattr(output_names, "__next__"):  # they are gone through more than once
            output_names = list(output_names or ())
        try:
            geometry: Any = type(output_names), *(output_names or ()), None, *feeds, *map(_GEOMETRY, feeds.values())
            shortcut = None if runner else self._shortcuts.get(geometry)
        except (AttributeError, TypeError):  # a feed is no array, or the arguments are wrong
            return self._run(output_names, feeds, runner, None)
        if not callable(shortcut):
            return self._run(output_names, feeds, runner, None if runner or shortcut is False else geometry)
        try:
            results = shortcut(feeds)
        except Inaccurate:
            return self._run(output_names, feeds, None, None, has_failed_speculation=True)
        except WrongAssumption:
            self._stop_assuming()
            results = None
        if results is None:
            return self._run(output_names, feeds, None, None)
        self._counts.hits += 1
        return results

    def _run(
        self,
        output_names: Sequence[str] | None,
        given: Mapping[str, Any],
        runner: Runner | None,
        geometry: Hashable,
        has_failed_speculation: bool = False,
    ) -> list[Any]:
        """The second run with some `geometry` leaves a shortcut for it, if it can."""
        places, feeds, traces = self._places_of(output_names), self._signature.checked(given), self._counts.traces
        key, subset = self._signature.program_key(feeds), tuple(sorted(set(places)))
        if len(subset) < len(self.outputs):
            key = key._replace(outputs=subset)
        if has_failed_speculation:
            key = key._replace(has_failed_speculation=True)
        try:
            program, results = self._programs.run(feeds, key, may_assume := self._may_assume, runner)
        except Inaccurate:
            return self._run(output_names, given, runner, None, has_failed_speculation=True)
        except WrongAssumption:
            self._stop_assuming()
            return self._run(output_names, given, runner, None, has_failed_speculation)
        self._counts.hits += traces == self._counts.traces
        if geometry in self._shortcuts:
            is_as_given = all(feeds.get(name) is value for name, value in given.items())
            shortcut = is_as_given and shortcut_for(program, feeds, places, may_assume)
            self._shortcuts.put(geometry, shortcut or False)
        elif geometry:
            self._shortcuts.put(geometry, True)
        return unshared([results[place] for place in places], feeds)

    def _stop_assuming(self) -> None:
        """For good, since data that was unusual once is likely to be so again, and each failure costs a run."""
        self._may_assume = False
        self._shortcuts.clear()

    def _places_of(self, output_names: Sequence[str] | None) -> Sequence[int]:
        if output_names is not None and isinstance(output_names, str | Mapping):
            raise TypeError("the first argument is a list of output names, or None for all")
        for name in output_names or ():
            if name not in self._places:
                raise InputError(f"the model has no output {name!r}; {hint(name, list(self._places))}")
        return [self._places[name] for name in output_names] if output_names else range(len(self.outputs))


class _Programs:
    """Finds the program for a run, in the disk cache or by compiling it.

    A deserialized program serves until a run fails all its guards. What is compiled from then on is saved.
    """

    interface: ModelInterface

    def __init__(self, source: ModelSource, custom_ops: CustomOps, device: Device) -> None:
        self._source, self._custom_ops, self._device, self.counts = source, custom_ops, device, Counts()
        self._variants: Variants | None = None
        self._deserialized: BoundedDict[ProgramKey, ModelProgram | None] = BoundedDict(_MOST_DESERIALIZED)
        self._read_ahead: list[Array | None] = []
        self._locks: dict[int, threading.RLock] = {}

        outline = self._outline()
        self._is_cached, self._cache = outline is not None, None
        if outline and (key := ModelKey.if_outline_is_known(source, outline)):
            self._cache = ModelCache(key)
            if self._can_put_off_building(self._cache):
                return
        self._build(outline)

    @property
    def compiles(self) -> int:
        return self._variants.compiler.compiles if self._variants else 0

    def run(
        self, feeds: Mapping[str, Any], key: ProgramKey, may_assume: bool, runner: Runner | None
    ) -> tuple[ModelProgram, list[Any]]:
        """With the program that has served."""
        program, cache = self._variants and self._variants.programs.get(key), self._cache
        if not program:
            if cache and not runner and (served := self._run_deserialized(cache, key, feeds, may_assume)):
                return served
            with self._lock():
                variants = self._compiling()
                program = variants.programs.get(key) or variants.build(key, cache)
        traces = self.counts.traces
        with cache.writing_ahead(program.context.weights.held) if cache and not traces else nullcontext():
            results = program.run_on(feeds, may_assume, runner)
        if cache and program.context.unsaved:
            with self._lock():
                self._compiling().save(key, program, cache)
        if self.counts.traces > traces:
            release_freed_memory()
        return program, results

    def _build(self, outline: str | None) -> None:
        """A spare core compiles the runtime and hashes the model, while this one imports the compiler."""
        self._source.model()  # which finds its files of external data
        is_kept = outline and disk_cache.has_room_for(self._source.size)
        key = functools.cache(lambda: ModelKey.of(self._source, outline) if outline and is_kept else None)
        with meanwhile(link_runtime, key):
            self.interface = self._compiling().interface
            self._compiling().build(ProgramKey(), None)
        self._cache = ModelCache(found) if (found := key()) else None

    def _outline(self) -> str | None:
        """None if the model is not to be cached."""
        if self._custom_ops or not self._device.cache_key or Debug.from_environment().prints:
            return None
        outline = self._source.outline() if disk_cache.has_room_for(self._source.size) else None
        return outline and f"{outline} {self._device.cache_key()}"

    def _lock(self) -> threading.RLock:
        """So that threads do not each load the weights. A forked child must not wait for its parent's threads."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _compiling(self) -> Variants:
        if not self._variants:
            with IMPORTING:
                from fusewright.frontends.onnx.session.variants import Variants

            self._read_ahead = []  # or the weights would be held twice
            self._deserialized.clear()
            self._variants = Variants(self._source, self._custom_ops, self._device, self.counts, self._is_cached)
        return self._variants

    def _can_put_off_building(self, cache: ModelCache) -> bool:
        """A model that has cache entries has been built before, so building reports no fault.

        The weights of its latest executables are read now, so that forked children share them. Its own are copied,
        since the user may change or remove the model meanwhile.
        """
        if (record := cache.record()) is None:
            return False
        self.interface = record.interface
        jobs: list[Callable[[], Any]] = [self._source.copy_aside]
        jobs += [functools.partial(cache.store.read, each) for each in record.blobs]
        is_copied, *self._read_ahead = map_on_threads(operator.call, jobs, allowed_here())
        return is_copied and all(each is not None for each in self._read_ahead)

    def _run_deserialized(
        self, cache: ModelCache, key: ProgramKey, feeds: Mapping[str, Any], may_assume: bool
    ) -> tuple[ModelProgram, list[Any]] | None:
        if key not in self._deserialized:
            with self._lock():
                if key not in self._deserialized and not (self._variants and key.outputs):
                    self._deserialized.put(key, cache.load(key))
        with suppress(NotCached):
            if program := self._deserialized.get(key):
                return program, program.run_on(feeds, may_assume)
        return None
