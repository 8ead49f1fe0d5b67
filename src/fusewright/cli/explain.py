"""`fusewright explain`."""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Callable
from typing import Any

from fusewright.cli import feeds
from fusewright.cli.text import say, shapes_text


def add_to(commands: Any) -> None:
    summary = "show the kernels of an ONNX model, and what runs in NumPy"
    feeds.add_command(commands, "explain", summary, _run, makes_up=True)


def _run(given: argparse.Namespace, stop_if_interrupted: Callable[[], None]) -> None:
    from fusewright.loading import load

    session = load(given.model)
    inputs, report = feeds.first_that_runs(session, given, session.explain)
    stop_if_interrupted()
    if given.json:
        print(json.dumps({"inputs": feeds.shapes_of(inputs), **dataclasses.asdict(report)}))
    else:
        say(f"Inputs: {shapes_text(feeds.shapes_of(inputs))}", *repr(report).split("\n"))
