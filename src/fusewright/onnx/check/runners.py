"""The two ways to run a model for the check. Neither applies any rewrite."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from fusewright.ir.graph import Graph
from fusewright.ir.interpreter import walk
from fusewright.ir.node import Node
from fusewright.onnx.files.model import Model
from fusewright.onnx.files.saving import DataFile
from fusewright.onnx.functions import inlined
from fusewright.onnx.interpreter import evaluate
from fusewright.onnx.ops.control import Control
from fusewright.onnx.protos import dtype_for
from fusewright.onnx.reader import read
from fusewright.onnx.weights import Weight

Values: TypeAlias = Mapping[str, Any]
Session: TypeAlias = Callable[[Values], dict[str, Any]]

MOST_SECONDS = 300
"""For one run. A loop may never end on inputs that are made up."""

# Before the cause, ONNX Runtime gives a code, our temporary path, and a place in its own source.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|\S+\.(cc|h):\d+ [^(]*\(.*?\)( const)? "
)


class CannotRun(Exception):
    pass


class CannotLoad(CannotRun):
    """No inputs would help."""


class TookTooLong(CannotRun):
    def __str__(self) -> str:
        return f"a run took more than {MOST_SECONDS} s"


class Runner(NamedTuple):
    name: str
    load: Callable[[Model], Session]
    """It and its session raise `CannotRun`."""


@contextlib.contextmanager
def runners() -> Iterator[list[Runner]]:
    """The better first."""
    interpreter = Runner("fusewright's interpreter", _interpreted)
    if not importlib.util.find_spec("onnxruntime"):
        yield [interpreter]
        return
    with tempfile.TemporaryDirectory(prefix="fusewright-") as folder, open(Path(folder, "weights"), "wb") as file:
        data = DataFile(file, "weights")

        def load(model: Model) -> Session:
            for each in (*model.proto.graph.input, *model.proto.graph.output):
                if (dtype := dtype_for(each.type.tensor_type.elem_type)).type.__module__ != "numpy":
                    raise CannotLoad(f"it cannot exchange {dtype} with NumPy")
            (path := Path(folder, "model.onnx")).write_bytes(data.take_from(model))
            file.flush()
            return _in_onnx_runtime(path)

        yield [Runner("ONNX Runtime", load), interpreter]


def import_onnx_runtime() -> Any:
    """With its telemetry off."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read on import
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _in_onnx_runtime(path: Path) -> Session:
    with reported(CannotLoad):
        onnxruntime = import_onnx_runtime()
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.enable_cpu_mem_arena = 4, False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(feeds: Values) -> dict[str, Any]:
        control = onnxruntime.RunOptions()
        control.log_severity_level = 4
        with reported(CannotRun), ThreadPoolExecutor(1) as pool:  # this thread stays free to hear Ctrl-C
            try:
                results = pool.submit(session.run, None, dict(feeds), control).result(MOST_SECONDS)
            except TimeoutError:
                raise TookTooLong from None
            finally:
                control.terminate = True
        return {output.name: value for output, value in zip(session.get_outputs(), results, strict=True)}

    return run


def _interpreted(model: Model) -> Session:
    with reported(CannotLoad):
        imported = read(inlined(model))
    defaults = {each.name: Weight(each, model.blobs.of(each)) for each in model.proto.graph.initializer}
    names = [str(each.op.attributes()["label"]) for each in imported.graph.inputs]

    def run(feeds: Values) -> dict[str, Any]:
        deadline = time.monotonic() + MOST_SECONDS

        def step(node: Node, operands: list[Any]) -> Any:
            return evaluate(node, operands, **{"run_body": run_graph} if isinstance(node.op, Control) else {})

        def run_graph(graph: Graph, values: list[Any]) -> list[Any]:
            if time.monotonic() > deadline:
                raise TookTooLong
            return walk(graph, values, step)

        with reported(CannotRun):
            results = run_graph(imported.graph, [feeds[x] if x in feeds else defaults[x].value for x in names])
        return {name: value for name, value in zip(imported.names, results, strict=True) if name}

    return run


@contextlib.contextmanager
def reported(kind: type[CannotRun]) -> Iterator[None]:
    try:
        yield
    except CannotRun:
        raise
    except Exception as error:  # a runtime's exceptions have no common base
        raise kind(_NOISE.sub("", " ".join(str(error).split())).strip()[:400] or type(error).__name__) from None
