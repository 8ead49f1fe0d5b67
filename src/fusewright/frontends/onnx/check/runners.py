"""The two ways to run a model for the check: ONNX Runtime, and our interpreter. Neither applies any rewrite.

ONNX Runtime runs in a child process, so that its crash is only an error here.
"""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import math
import pickle
import re
import secrets
import signal
import subprocess
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from fusewright.frontends.onnx.check import worker
from fusewright.frontends.onnx.facts import dtype_for
from fusewright.frontends.onnx.interpreter import evaluate
from fusewright.frontends.onnx.io.blobs import Blob
from fusewright.frontends.onnx.io.edits import inlined
from fusewright.frontends.onnx.io.model import Model
from fusewright.frontends.onnx.io.reader import read
from fusewright.frontends.onnx.io.saving import DataFile
from fusewright.frontends.onnx.nodes import Weight
from fusewright.frontends.onnx.ops.control import Control
from fusewright.ir.graph import Graph
from fusewright.ir.interpreter import walk
from fusewright.ir.node import Node
from fusewright.support.processes import can_start_python, removed_afterwards, start_python

Values: TypeAlias = Mapping[str, Any]

MOST_SECONDS = 300
"""For one run. A loop may never end on inputs that are made up."""

_POLL_SECONDS = 0.1  # on Windows, Ctrl-C does not end a wait

# Before the cause, ONNX Runtime gives a code, our temporary path, and a place in its own source.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|\S+\.(cc|h):\d+ [^(]*\(.*?\)( const)? "
)


class CannotRun(Exception):
    """A runner fails on a model, or on its inputs."""


class CannotLoad(CannotRun):
    """A runner rejects the model itself, so no other inputs would help."""


class Crashed(CannotRun):
    """The runtime's process died."""


class TookTooLong(CannotRun):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"a run took more than {seconds:g} s")


def _cause_in(message: str) -> str:
    """One line of a runtime's error."""
    return _NOISE.sub("", " ".join(message.split())).strip()[:400]


@contextlib.contextmanager
def reported(kind: type[CannotRun]) -> Iterator[None]:
    """Any other error in the block becomes one of this kind."""
    try:
        yield
    except CannotRun:
        raise
    except Exception as error:  # a runtime's exceptions have no common base
        raise kind(_cause_in(str(error)) or type(error).__name__) from None


class Runnable(Protocol):
    def __call__(self, feeds: Values, seconds: float | None = None) -> dict[str, Any]:
        """The outputs by name. It gives up after so many `seconds`, or after `MOST_SECONDS`."""


class Evaluator(NamedTuple):
    name: str
    load: Callable[[Model], Runnable]
    """It, and the function that it gives, raise `CannotRun`."""


def has_onnx_runtime() -> bool:
    """The real one. What `fusewright.onnxruntime.install` puts in its place has an origin only if that is there."""
    spec = importlib.util.find_spec("onnxruntime")
    return bool(spec and spec.origin)


@contextlib.contextmanager
def runners() -> Iterator[list[Evaluator]]:
    """The available runners, the better first. Enter it early, so that ONNX Runtime starts up meanwhile."""
    interpreter = Evaluator("fusewright's interpreter", _interpreted)
    if not has_onnx_runtime() or not can_start_python():
        yield [interpreter]
        return
    folder = Path(tempfile.gettempdir(), f"fusewright-{secrets.token_hex(8)}")
    with removed_afterwards(folder):
        folder.mkdir(0o700)
        with contextlib.closing(IsolatedRuntime()) as runtime:
            yield [Evaluator("ONNX Runtime", _Loader(runtime, folder)), interpreter]


class _Loader:
    """Hands models to ONNX Runtime through files, in which they share their weights."""

    def __init__(self, runtime: IsolatedRuntime, folder: Path) -> None:
        self._runtime, self._folder, self._numbers = runtime, folder, itertools.count()
        self._placed: dict[Blob, tuple[str, int]] = {}

    def __call__(self, model: Model) -> Runnable:
        _require_numpy_dtypes(model)
        path = self._folder / f"{next(self._numbers)}.onnx"
        weights = path.with_suffix(".data")  # a new file, since on Windows none is both written and mapped
        with open(weights, "wb") as file:
            path.write_bytes(DataFile(file, weights.name, self._placed).take_from(model))
        self._runtime.load(path)

        def run(feeds: Values, seconds: float | None = None) -> dict[str, Any]:
            return self._runtime.run(path, feeds, seconds or MOST_SECONDS)

        weakref.finalize(run, path.unlink, missing_ok=True)
        return run


def _require_numpy_dtypes(model: Model) -> None:
    for each in (*model.proto.graph.input, *model.proto.graph.output):
        if each.type.HasField("sparse_tensor_type"):
            raise CannotLoad("it cannot exchange a sparse tensor with NumPy")
        dtype = dtype_for(each.type.tensor_type.elem_type)
        if dtype.type.__module__ != "numpy":
            raise CannotLoad(f"it cannot exchange {dtype} with NumPy")


def _interpreted(model: Model) -> Runnable:
    with reported(CannotLoad):
        imported = read(inlined(model))
    defaults = {each.name: Weight(each, model.blobs.of(each)) for each in model.proto.graph.initializer}
    names = [str(each.op.attributes()["label"]) for each in imported.graph.inputs]

    def run(feeds: Values, seconds: float | None = None) -> dict[str, Any]:
        started, limit = time.monotonic(), seconds or MOST_SECONDS

        def step(node: Node, operands: list[Any]) -> Any:
            return evaluate(node, operands, **{"run_body": run_graph} if isinstance(node.op, Control) else {})

        def run_graph(graph: Graph, values: list[Any]) -> list[Any]:
            if time.monotonic() > started + limit:
                raise TookTooLong(limit)
            return walk(graph, values, step)

        with reported(CannotRun):
            results = run_graph(imported.graph, [feeds[x] if x in feeds else defaults[x].value for x in names])
        return {name: value for name, value in zip(imported.names, results, strict=True) if name}

    return run


class IsolatedRuntime:
    """ONNX Runtime in a child process, which does its imports while the caller works, and is replaced if it crashes."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = start_python(worker.__file__)

    def load(self, path: Path) -> None:
        try:
            self._ask(("run", str(path), None), math.inf)
        except CannotRun as error:
            raise CannotLoad(str(error)) from None

    def run(self, path: Path, feeds: Mapping[str, Any], seconds: float) -> dict[str, Any]:
        self.load(path)  # if it has to be loaded again, that is not held against the run
        return self._ask(("run", str(path), dict(feeds)), seconds)

    def time(self, path: str, threads: int, feeds: Sequence[Values], *limits: float) -> tuple[str, list[float]]:
        """Its version, and what `worker.timed_runs` gives within these limits."""
        reply = self._ask(("time", path, threads, feeds, *limits), math.inf)
        return reply["version"], reply["times"]

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(OSError), child:  # closing flushes a pipe that is broken
                child.kill()

    def _ask(self, request: tuple[object, ...], seconds: float) -> dict[str, Any]:
        child = self._child = self._child or start_python(worker.__file__)
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor(1) as pool:  # this thread stays free to hear Ctrl-C
            try:
                exchange = pool.submit(_exchange, child, request)
                while not wait([exchange], _POLL_SECONDS).done:
                    if time.monotonic() > deadline:
                        raise TookTooLong(seconds)
                reply = exchange.result()
            except BaseException:
                child.kill()
                pool.shutdown()
                self.close()
                raise
        if isinstance(reply, str):
            raise CannotRun(_cause_in(reply))
        return reply


def _exchange(child: subprocess.Popen[bytes], request: object) -> dict[str, Any] | str:
    assert child.stdin and child.stdout
    try:
        pickle.dump(request, child.stdin, pickle.HIGHEST_PROTOCOL)
        child.stdin.flush()
        head: int | str = pickle.load(child.stdout)
        return head if isinstance(head, str) else dict(pickle.load(child.stdout) for _ in range(head))
    except (OSError, EOFError, pickle.UnpicklingError):
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(1)
        raise Crashed(f"it crashed{_status_text(child.returncode)}") from None


def _status_text(status: int | None) -> str:
    if status is None:
        return ""
    names = {-each.value: each.name for each in signal.Signals}
    return f" with {names.get(status) or f'the exit status {status:#x}'}"
