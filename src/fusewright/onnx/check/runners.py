"""The two ways to run a model for the check. Neither applies any rewrite."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from fusewright.errors import ModelError
from fusewright.onnx.files.model import Model
from fusewright.onnx.files.saving import DataFile
from fusewright.onnx.functions import can_inline
from fusewright.onnx.interpreter import interpret
from fusewright.onnx.reader import read
from fusewright.onnx.weights import Weight

Values: TypeAlias = Mapping[str, Any]
Session: TypeAlias = Callable[[Values], dict[str, Any]]


class CannotRun(Exception):
    pass


class Runner(NamedTuple):
    name: str
    load: Callable[[Model], Session]
    """It and its session raise `CannotRun`."""


@contextlib.contextmanager
def best_runner() -> Iterator[Runner]:
    if not importlib.util.find_spec("onnxruntime"):
        yield Runner("fusewright's interpreter", _interpreted)
        return
    with tempfile.TemporaryDirectory(prefix="fusewright-") as folder, open(Path(folder, "weights"), "wb") as file:
        data = DataFile(file, "weights")

        def load(model: Model) -> Session:
            (path := Path(folder, "model.onnx")).write_bytes(data.take_from(model))
            file.flush()
            return _in_onnx_runtime(path)

        yield Runner("ONNX Runtime", load)


def _in_onnx_runtime(path: Path) -> Session:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read on import
    with _reported():
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.enable_cpu_mem_arena = 4, False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    quietly = onnxruntime.RunOptions()
    quietly.log_severity_level = 4

    def run(feeds: Values) -> dict[str, Any]:
        with _reported():
            results = session.run(None, dict(feeds), quietly)
        return {output.name: value for output, value in zip(session.get_outputs(), results, strict=True)}

    return run


def _interpreted(model: Model) -> Session:
    imported = read(model, can_inline(model))
    defaults = {each.name: Weight(each, model.blobs.of(each)) for each in model.proto.graph.initializer}
    names = [each.op.attributes()["label"] for each in imported.graph.inputs]

    def run(feeds: Values) -> dict[str, Any]:
        with _reported():
            results = interpret(imported.graph, [feeds[x] if x in feeds else defaults[x].value for x in names])  # type: ignore[index]
        return {name: value for name, value in zip(imported.names, results, strict=True) if name}

    return run


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # a runtime's exceptions have no common base
        raise CannotRun(" ".join(str(error).split())[:400] or type(error).__name__) from None
