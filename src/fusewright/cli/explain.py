"""`fusewright explain`."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Callable
from pathlib import Path

from fusewright.cli import feeds
from fusewright.cli.text import Commands, report, shapes_text


def add_to(commands: Commands) -> None:
    summary = "show the kernels of an ONNX model, and what runs in NumPy"
    parser = feeds.add_command(commands, "explain", summary, _run, makes_up=True)
    parser.add_argument("--html", metavar="FILE", help="write the report as one self-contained page")


def _run(given: argparse.Namespace, stop_if_interrupted: Callable[[], None]) -> None:
    from fusewright.cli.made_up import MadeUpFeeds
    from fusewright.explain.report import page_of
    from fusewright.frontends.onnx.io import saving
    from fusewright.onnxruntime.session import load

    if given.html is not None:
        feeds.check_output("--html", given.html, given.model)
    session = load(given.model)
    inputs, found = MadeUpFeeds(session, given).first_that_runs(session.explain)
    stop_if_interrupted()
    lines = repr(found).split("\n")
    if given.html is not None:
        page = page_of(found, Path(given.model).name)
        with saving.replacing(Path(given.html)) as file:
            file.write(page.encode())
        lines[1:] = [f"Wrote {given.html}."]
    shapes = feeds.shapes_of(inputs)
    report(given, {"inputs": shapes, **dataclasses.asdict(found)}, f"Inputs: {shapes_text(shapes)}", *lines)
