"""`fusewright bench`."""

from __future__ import annotations

import argparse
import contextlib
import time
from collections.abc import Callable, Sequence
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
_MOST_SETS, _MOST_BYTES = 1000, 1 << 28  # of inputs whose sizes vary
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def add_to(commands: Commands) -> None:
    summary = "time an ONNX model and its kernels"
    add = feeds.add_command(commands, "bench", summary, _run, makes_up=True, varies=True).add_argument
    add("--runs", type=parse_count, metavar="N", help=f"how many runs to time (default: those of {_SECONDS:.0f} s)")
    add("--top", type=parse_count, metavar="N", default=30, help="how many kernels to list (default: 30)")
    add("--precision", choices=["float32", "bfloat16"], default="float32", help="of the factors of products")
    add("--against", choices=["onnxruntime"], help="time this runtime too, on as many threads")


def _run(given: argparse.Namespace, stop_if_interrupted: Callable[[], None]) -> None:
    from fusewright.cli.made_up import MadeUpFeeds
    from fusewright.frontends.onnx.check.runners import has_onnx_runtime
    from fusewright.frontends.onnx.check.worker import timed_runs
    from fusewright.onnxruntime.session import InferenceSession
    from fusewright.support.threads import thread_count

    if given.against and not has_onnx_runtime():
        raise Error('--against needs ONNX Runtime: pip install "fusewright[check]"')
    session, load_seconds = _timed(lambda: InferenceSession(given.model, precision=given.precision))
    maker = MadeUpFeeds(session, given)
    inputs, (_, first_seconds) = maker.first_that_runs(lambda x: _timed(lambda: session.run(None, x)))
    # The last set warms up, and the others are timed, so the first time at each new size counts.
    sets = [*_varied(maker.another, given.runs or _MOST_SETS), inputs] if given.ranges else [inputs]
    most = given.runs or (len(sets) - 1 if given.ranges else _MOST_RUNS)
    limits, traces = (given.runs or _FEWEST_RUNS, most, _SECONDS), session.cache_info().traces
    times = timed_runs(lambda each: session.run(None, each), sets, *limits)
    summary: dict[str, Any] = {
        "inputs": feeds.shapes_of(inputs),
        "threads": thread_count(),
        "precision": given.precision,
        "load_ms": load_seconds * 1e3,
        "first_run_ms": first_seconds * 1e3,
        "latency_ms": _latency(times),
    }
    if given.ranges:
        summary["varied"] = _variety(sets[: len(times)]) | {"traces": session.cache_info().traces - traces}
        limits = len(times), len(times), 0  # the rival gets the very same sizes
    summary["steps"] = _steps(session, inputs, min(len(times), _MOST_PROFILED_RUNS))
    stop_if_interrupted()
    if given.precision != "float32":
        summary["errors"] = _errors(session, InferenceSession(given.model), inputs)
    if given.against:
        summary["against"] = _in_onnx_runtime(given.model, thread_count(), sets, limits)
    report(
        given,
        summary,
        f"Inputs: {shapes_text(summary['inputs'])}",
        f"{counted(thread_count(), 'thread')}. Loading took {load_seconds * 1e3:,.0f} ms, "
        f"and the first run {first_seconds * 1e3:,.0f} ms.",
        "",
        *_step_lines(summary["steps"], given.top),
        "",
        *(_error_lines(summary["errors"]) if "errors" in summary else ()),
        *(_variety_lines(summary["varied"]) if given.ranges else ()),
        *_latency_lines(summary),
    )


def _timed(call: Callable[[], T]) -> tuple[T, float]:
    started = time.perf_counter()
    return call(), time.perf_counter() - started


def _varied(another: Callable[[], dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """They are made beforehand, so that making them does not disturb the runs. Large ones are fewer."""
    sets: list[dict[str, Any]] = []
    size = 0
    while len(sets) < count and (size < _MOST_BYTES or len(sets) < _FEWEST_RUNS):
        sets.append(another())
        size += sum(getattr(each, "nbytes", 0) for each in sets[-1].values())
    return sets


def _variety(sets: Sequence[dict[str, Any]]) -> dict[str, Any]:
    shapes = list(map(feeds.shapes_of, sets))

    def bound(of: Callable[..., int]) -> dict[str, list[int]]:
        return {name: list(map(of, zip(*(each[name] for each in shapes), strict=True))) for name in shapes[0]}

    return {"sizes": len(set(map(str, shapes))), "smallest": bound(min), "largest": bound(max)}


def _latency(times: Sequence[float]) -> dict[str, float]:
    import numpy as np

    percentiles = {name: float(np.percentile(times, at)) * 1e3 for name, at in _PERCENTILES.items()}
    return {"runs": len(times), "mean": sum(times) / len(times) * 1e3} | percentiles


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


def _errors(session: InferenceSession, exact: InferenceSession, inputs: dict[str, Any]) -> dict[str, Any]:
    """For each output, how far it is from the exact session's."""
    names = (each.name for each in session.get_outputs())
    return dict(zip(names, map(_error, session.run(None, inputs), exact.run(None, inputs)), strict=True))


def _error(got: Any, want: Any) -> dict[str, float] | None:
    """None if they are not arrays of one shape. Only floats that are finite in both have a distance."""
    import numpy as np

    if not isinstance(want, np.ndarray) or got.shape != want.shape:
        return None
    differs = (got != want) & ((got == got) | (want == want))
    error = {"changed": int(np.count_nonzero(differs)) / max(want.size, 1)}
    if want.dtype.kind == "f":
        got, want = (each[np.isfinite(got) & np.isfinite(want)].astype(float) for each in (got, want))
        error["largest"] = float(abs(got - want).max(initial=0))
        error["relative"] = float(np.linalg.norm(got - want) / (np.linalg.norm(want) or 1))
    return error


def _in_onnx_runtime(path: str, threads: int, sets: list[dict[str, Any]], limits: Sequence[float]) -> dict[str, Any]:
    """In a process of its own, where a crash does no harm, and where `install` has not put us in its place."""
    from fusewright.frontends.onnx.check.runners import CannotRun, IsolatedRuntime

    try:
        with contextlib.closing(IsolatedRuntime()) as runtime:
            version, times = runtime.time(path, threads, sets, *limits)
    except CannotRun as error:
        raise Error(f"ONNX Runtime cannot run the model: {error}") from None
    return {"name": f"onnxruntime {version}", "latency_ms": _latency(times)}


def _error_lines(errors: dict[str, Any]) -> list[str]:
    if all(each and not each["changed"] for each in errors.values()):
        return ["The outputs are those of float32. Products are rounded only on a processor that is quicker so.", ""]
    rows = [["Against float32", "changed", "largest error", "relative error"]]
    for name, error in errors.items():
        distances = (f"{error[key]:.2g}" if key in (error or ()) else "" for key in ("largest", "relative"))
        rows.append([name, f"{error['changed']:.1%}" if error else "not compared", *distances])
    return [*_aligned(rows, "<>>>"), ""]


def _variety_lines(varied: dict[str, Any]) -> list[str]:
    spans = {
        name: [
            low if low == high else f"{low}..{high}" for low, high in zip(shape, varied["largest"][name], strict=True)
        ]
        for name, shape in varied["smallest"].items()
    }
    sizes, traces = counted(varied["sizes"], "size"), counted(varied["traces"], "new trace")
    return [f"Those are the kernels of the first run. The timed runs had {sizes}, and {traces}: {shapes_text(spans)}"]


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
        median, mean = (rival["latency_ms"][key] / own[key] for key in ("p50", "mean"))
        lines.append(f"At the median, fusewright is {median:.2f} times as fast, and over all runs {mean:.2f} times.")
    return lines


def _aligned(rows: Sequence[Sequence[str]], sides: str, widest: int = 40) -> list[str]:
    """The lines of a table. A cell that is wider than `widest` pushes the rest of its row along."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [min(max(map(len, column)), widest) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)).rstrip()
        for row in rows
    ]
