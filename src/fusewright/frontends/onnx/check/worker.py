"""The script of the child process in which ONNX Runtime runs, since some inputs crash it. It imports nothing of ours.

A request is the name of a method of the server, and its arguments. The reply is the text of an error, or the number of
results and then each with its name. All are pickles.
"""

from __future__ import annotations

import os
import pickle
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn


def timed_runs(
    run: Callable[[Any], object], feeds: Sequence[Any], fewest: int, most: int, seconds: float
) -> list[float]:
    """The time of each run, on one of the feeds after another, until `seconds` have passed. Both runtimes use it."""
    run(feeds[-1])
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < fewest or (len(times) < most and time.perf_counter() < deadline):
        each, started = feeds[len(times) % len(feeds)], time.perf_counter()
        run(each)
        times.append(time.perf_counter() - started)
    return times


def _import_onnx_runtime() -> Any:
    """The real one, with its telemetry off."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read on import
    if stand_in := sys.modules.get("fusewright.onnxruntime"):  # a sitecustomize may have installed it
        stand_in.uninstall()
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


class _Server:
    """Answers requests. It holds one model at a time, to spare memory."""

    def __init__(self) -> None:
        self._runtime = _import_onnx_runtime()
        self._path: str | None = None
        self._session: Any = None

    def run(self, path: str, feeds: dict[str, Any] | None) -> dict[str, Any]:
        """Without feeds it is only loaded."""
        if path != self._path:
            self._path = self._session = None
            self._session, self._path = self._load(path), path
        if feeds is None:
            return {}
        names = [each.name for each in self._session.get_outputs()]
        return dict(zip(names, self._session.run(None, feeds), strict=True))

    def time(self, path: str, threads: int, feeds: Sequence[Any], *limits: Any) -> dict[str, Any]:
        """With its optimizations on."""
        options = self._runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads
        session = self._runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        times = timed_runs(lambda each: session.run(None, each), feeds, *limits)
        return {"version": self._runtime.__version__, "times": times}

    def _load(self, path: str) -> Any:
        options = self._runtime.SessionOptions()
        options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.enable_cpu_mem_arena = 4, False
        options.enable_mem_reuse = False  # it takes extents that share a name to be equal
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return self._runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _listen(requests: queue.SimpleQueue[Any]) -> NoReturn:
    """The input ends with the parent, and so does this process, even in the middle of a run."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def main() -> NoReturn:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # ONNX Runtime prints some of its complaints
    server = _Server()  # before the thread: on Windows, loading a library may wait for a read of the input to end
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    while True:
        try:
            method, *arguments = requests.get()
            outputs = getattr(server, method)(*arguments)
        except Exception as error:  # its exceptions have no common base
            pickle.dump(str(error) or type(error).__name__, replies)
        else:
            pickle.dump(len(outputs), replies)
            for name in list(outputs):  # each is freed once it is sent, or both processes would hold them all
                pickle.dump((name, outputs.pop(name)), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    main()
