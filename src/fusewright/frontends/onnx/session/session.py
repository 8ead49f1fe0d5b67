"""What `fusewright.load` gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from fusewright.errors import UnsupportedError
from fusewright.frontends.onnx.session.engine import Engine
from fusewright.pickling import stable

if TYPE_CHECKING:
    from fusewright.driver.compiler import CacheInfo
    from fusewright.explain.report import Report
    from fusewright.frontends.onnx.io.loading import Source
    from fusewright.frontends.onnx.io.model import Model
    from fusewright.frontends.onnx.session.host import CustomOps
    from fusewright.frontends.onnx.session.program import Runner
    from fusewright.frontends.onnx.session.signature import Metadata, ValueInfo


@stable
class Session:
    """Its methods are those of `onnxruntime.InferenceSession`."""

    def __init__(self, source: Source, custom_ops: CustomOps, device: str = "cpu") -> None:
        self._engine = Engine.load(source, custom_ops, device)

    def __getstate__(self) -> tuple[Model, CustomOps, str]:
        return self._engine.arguments()

    def __setstate__(self, state: tuple[Model, CustomOps, str]) -> None:
        self._engine = Engine(*state)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: None = None
    ) -> list[Any]:
        """The outputs that are named, or all of them. Several threads may call it at once."""
        if run_options is not None:
            raise UnsupportedError("ONNX Runtime's run options do not apply: leave them out")
        return self._engine.run(output_names, input_feed)

    def get_inputs(self) -> list[ValueInfo]:
        return deepcopy(self._engine.inputs)

    def get_overridable_initializers(self) -> list[ValueInfo]:
        return deepcopy(self._engine.overridable)

    def get_outputs(self) -> list[ValueInfo]:
        return deepcopy(self._engine.outputs)

    def get_modelmeta(self) -> Metadata:
        return deepcopy(self._engine.metadata)

    def explain(self, input_feed: Mapping[str, Any]) -> Report:
        """Runs the model, and reports the kernels of that run and the ops that ran in NumPy."""
        return self._engine.explain(input_feed)

    def cache_info(self) -> CacheInfo:
        return self._engine.cache_info()


def run_watched(session: Session, runner: Runner, feeds: Mapping[str, Any]) -> list[Any]:
    """`Session.run` through a runner that observes each step. It is no method, since those are public."""
    return session._engine.run(None, feeds, runner)
