"""`fusewright bench`."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fusewright.cli import feeds
from fusewright.cli.text import Commands, parse_count, report, shape_text, shapes_text
from fusewright.errors import Error
from fusewright.support.text import counted, printable, tally

if TYPE_CHECKING:
    from fusewright.onnxruntime.session import InferenceSession

T = TypeVar("T")

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 2.0, 5, 10_000
_MOST_PROFILED_RUNS = 50
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def add_to(commands: Commands) -> None:
    add = feeds.add_command(commands, "bench", "time an ONNX model and its kernels", _run, makes_up=True).add_argument
    add("--runs", type=parse_count, metavar="N", help=f"how many runs to time (default: those of {_SECONDS:.0f} s)")
    add("--top", type=parse_count, metavar="N", default=30, help="how many kernels to list (default: 30)")
    add("--against", choices=["onnxruntime"], help="time this runtime too, on as many threads")


def _run(given: argparse.Namespace, stop_if_interrupted: Callable[[], None]) -> None:
    from fusewright.onnxruntime.session import InferenceSession
    from fusewright.support.threads import thread_count

    if given.against and not importlib.util.find_spec("onnxruntime"):
        raise Error('--against needs ONNX Runtime: pip install "fusewright[check]"')
    session, load_seconds = _timed(lambda: InferenceSession(given.model))
    inputs, (_, first_seconds) = feeds.first_that_runs(session, given, lambda x: _timed(lambda: session.run(None, x)))
    latency = _latency(lambda: session.run(None, inputs), given.runs)
    summary: dict[str, Any] = {
        "inputs": feeds.shapes_of(inputs),
        "threads": thread_count(),
        "load_ms": load_seconds * 1e3,
        "first_run_ms": first_seconds * 1e3,
        "latency_ms": latency,
        "steps": _steps(session, inputs, min(int(latency["runs"]), _MOST_PROFILED_RUNS)),
    }
    stop_if_interrupted()
    if given.against:  # last, since its threads go on spinning after a run
        summary["against"] = _in_onnx_runtime(given.model, inputs, given.runs, thread_count())
    report(
        given,
        summary,
        f"Inputs: {shapes_text(summary['inputs'])}",
        f"{counted(thread_count(), 'thread')}. Loading took {load_seconds * 1e3:,.0f} ms, "
        f"and the first run {first_seconds * 1e3:,.0f} ms.",
        "",
        *_step_lines(summary["steps"], given.top),
        "",
        *_latency_lines(summary),
    )


def _timed(call: Callable[[], T]) -> tuple[T, float]:
    started = time.perf_counter()
    return call(), time.perf_counter() - started


def _latency(run: Callable[[], object], runs: int | None) -> dict[str, float]:
    import numpy as np

    run()
    seconds: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    fewest, most = runs or _FEWEST_RUNS, runs or _MOST_RUNS
    while len(seconds) < fewest or (len(seconds) < most and time.perf_counter() < deadline):
        seconds.append(_timed(run)[1])
    return {"runs": len(seconds)} | {name: float(np.percentile(seconds, at)) * 1e3 for name, at in _PERCENTILES.items()}


def _steps(session: InferenceSession, inputs: dict[str, Any], runs: int) -> list[dict[str, Any]]:
    from fusewright.frontends.onnx.session.reporting import Profiler
    from fusewright.onnxruntime.session import run_watched

    profiler = Profiler()
    for _ in range(runs):
        run_watched(session, profiler, inputs)
        profiler.end_run()

    def rate(amount: int, seconds: float) -> float | None:
        return amount / seconds / 1e9 if amount and seconds > 0 else None

    return [
        {
            "runs_in": "kernel" if each.work.is_kernel else "numpy",
            "ops": each.work.ops,
            "shape": each.work.shape,
            "nodes": each.nodes,
            "calls": each.calls,
            "ms": each.seconds * 1e3,
            "gflops": rate(each.work.flops * each.calls, each.seconds),
            "gb_per_s": rate(each.work.bytes * each.calls, each.seconds),
        }
        for each in profiler.costs()
    ]


def _in_onnx_runtime(path: str, inputs: dict[str, Any], runs: int | None, threads: int) -> dict[str, Any]:
    from fusewright.frontends.onnx.check.runners import CannotRun, IsolatedRuntime, reported
    from fusewright.frontends.onnx.check.worker import import_onnx_runtime

    try:
        with contextlib.closing(IsolatedRuntime()) as trial:  # a crash on these inputs must not take this process along
            trial.run(Path(path), inputs, math.inf)
        with reported(CannotRun):
            onnxruntime = import_onnx_runtime()
            options = onnxruntime.SessionOptions()
            options.log_severity_level, options.intra_op_num_threads = 4, threads
            session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            latency = _latency(lambda: session.run(None, inputs), runs)
    except CannotRun as error:
        raise Error(f"ONNX Runtime cannot run the model: {error}") from None
    return {"name": f"onnxruntime {onnxruntime.__version__}", "latency_ms": latency}


def _step_lines(steps: Sequence[dict[str, Any]], top: int) -> list[str]:
    total = sum(each["ms"] for each in steps)

    def cost(some: Sequence[dict[str, Any]]) -> list[str]:
        ms = sum(each["ms"] for each in some)
        return [f"{ms:.3f}", f"{ms / (total or 1):.1%}", f"{sum(each['calls'] for each in some):,}"]

    rows = [["ms", "share", "calls", "GFLOP/s", "GB/s", "result", "ops", "nodes"]]
    for step in steps[:top]:
        rates = ["" if step[name] is None else f"{step[name]:.1f}" for name in ("gflops", "gb_per_s")]
        ops = "NumPy: " * (step["runs_in"] == "numpy") + (tally(step["ops"]) or "copy")
        nodes = "".join(step["nodes"][:1]) + f" +{len(step['nodes']) - 1}" * (len(step["nodes"]) > 1)
        rows.append([*cost([step]), *rates, "" if step["shape"] is None else shape_text(step["shape"]), ops, nodes])
    groups = {
        "those not listed": steps[top:],
        "all kernels": [each for each in steps if each["runs_in"] == "kernel"],
        "all in NumPy": [each for each in steps if each["runs_in"] == "numpy"],
    }
    rows += [[*cost(some), "", "", "", label, ""] for label, some in groups.items() if some]
    return _aligned(rows, ">>>>><<<")


def _latency_lines(summary: dict[str, Any]) -> list[str]:
    own, rival = summary["latency_ms"], summary.get("against")
    timed = {"fusewright": own} | ({rival["name"]: rival["latency_ms"]} if rival else {})
    rows = [
        [name, *(f"{x:,}" if key == "runs" else f"{x:.3f}" for key, x in row.items())] for name, row in timed.items()
    ]
    lines = _aligned([["Milliseconds", *own], *rows], "<" + ">" * len(own))
    if rival:
        lines.append(f"At the median, fusewright is {rival['latency_ms']['p50'] / own['p50']:.2f} times as fast.")
    return lines


def _aligned(rows: Sequence[Sequence[str]], sides: str, widest: int = 40) -> list[str]:
    """The lines of a table. A cell that is wider than `widest` pushes the rest of its row along."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [min(max(map(len, column)), widest) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)).rstrip()
        for row in rows
    ]
