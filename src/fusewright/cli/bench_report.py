"""What `fusewright bench` says."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusewright.cli.text import say, shape_text, shapes_text
from fusewright.support.text import counted, printable, tally


def show(summary: dict[str, Any], top: int) -> None:
    say(
        f"Inputs: {shapes_text(summary['inputs'])}",
        f"{counted(summary['threads'], 'thread')}. Loading took {summary['load_ms']:,.0f} ms, "
        f"and the first run {summary['first_run_ms']:,.0f} ms.",
        "",
        *_step_lines(summary["steps"], top),
        "",
        *_latency_lines(summary),
    )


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
    """A cell that is wider pushes the rest of its row along."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [min(max(map(len, column)), widest) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)).rstrip()
        for row in rows
    ]
