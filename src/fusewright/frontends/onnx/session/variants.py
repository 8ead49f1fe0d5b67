"""The programs that a model compiles: one for each `ProgramKey`, built when a run first needs it."""

from __future__ import annotations

from fusewright.driver.compiler import Compiler
from fusewright.driver.pipeline import Options
from fusewright.frontends.onnx.io.edits import with_opset
from fusewright.frontends.onnx.io.model import Model
from fusewright.frontends.onnx.library import OLDEST_OPSET
from fusewright.frontends.onnx.session import building
from fusewright.frontends.onnx.session.building import CompilingProgram
from fusewright.frontends.onnx.session.cache import ModelCache
from fusewright.frontends.onnx.session.host import CustomOps
from fusewright.frontends.onnx.session.interface import interface_of
from fusewright.frontends.onnx.session.program import Counts
from fusewright.frontends.onnx.session.saving import unsaved_entry
from fusewright.frontends.onnx.session.signature import ProgramKey
from fusewright.frontends.onnx.session.sources import ModelSource
from fusewright.frontends.onnx.session.weights import Weights
from fusewright.support.bounded import BoundedDict
from fusewright.targets.lookup import Device

_MOST_BUILDS = 4  # each has weights of its own
_MOST_PROGRAMS = 32


class Variants:
    def __init__(self, source: ModelSource, custom_ops: CustomOps, device: Device, counts: Counts, is_cached: bool):
        self._source, self._custom_ops, self._counts, self._is_cached = source, custom_ops, counts, is_cached
        self.interface, self._locations = interface_of(source.model().proto), source.locations()
        self.compiler = Compiler(Options())
        self._tile, self._planner = self.compiler.target(device.target).tile, self.compiler.planner(device.target)
        self._builds: BoundedDict[ProgramKey, CompilingProgram] = BoundedDict(_MOST_BUILDS)
        self.programs: BoundedDict[ProgramKey, CompilingProgram] = BoundedDict(_MOST_PROGRAMS)

    def build(self, key: ProgramKey, cache: ModelCache | None) -> CompilingProgram:
        """Programs that differ only in their outputs share their weights."""
        whole = key._replace(outputs=())
        if (program := self._builds.get(whole)) is None:
            program = self._builds.put(whole, self._build(whole, cache))
            for each in [each for each in self.programs if each._replace(outputs=()) not in self._builds]:
                del self.programs[each]
        unwanted = set(range(len(self.interface.outputs))).difference(key.outputs)
        return self.programs.put(key, program.without(unwanted) if key.outputs else program)

    def save(self, key: ProgramKey, program: CompilingProgram, cache: ModelCache) -> None:
        if entry := unsaved_entry(program, cache.store):
            cache.add(key, entry, self.interface, self._locations)

    def _build(self, key: ProgramKey, cache: ModelCache | None) -> CompilingProgram:
        model = self._source.model()
        model = with_opset(model, OLDEST_OPSET) if (model.opset or OLDEST_OPSET) < OLDEST_OPSET else model
        model = _as_fed(model, frozenset(each.name for each in self.interface.overridable), key)
        weights = Weights(self._tile, may_speculate=not key.has_failed_speculation)
        program = building.build(model, self._planner, weights, self._custom_ops, self._counts, self._is_cached)
        if cache and self._builds:  # or other weights would be saved under this model's hash
            cache.key.require_unchanged(self._source)
        if weights.are_speculative:
            self._source.copy_aside()  # the file may be gone when a run needs the program without such methods
        return program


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
