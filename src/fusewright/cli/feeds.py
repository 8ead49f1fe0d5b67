"""The model and the inputs that `run`, `bench` and `explain` are given."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusewright.cli.text import Commands, parse_ranges, parse_shape
from fusewright.errors import ModelError

if TYPE_CHECKING:
    from fusewright.onnxruntime.session import InferenceSession


def add_command(
    commands: Commands, name: str, summary: str, run: Callable[..., None], makes_up: bool, varies: bool = False
) -> argparse.ArgumentParser:
    """Add a subcommand that takes a model. `run` takes the arguments, and a function that raises after an interrupt."""
    description = f"{summary[0].upper()}{summary[1:]}.{' Inputs that are not given are made up.' * makes_up}"
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=description, usage="%(prog)s MODEL [options]", allow_abbrev=False
    )
    parser.set_defaults(run=lambda given, stop: run(_completed(parser, given, varies), stop), input_shape=[])
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help="an ONNX file")
    add("--inputs", metavar="PATH", help="the inputs: an .npz file, or a folder with input_0.pb and so on")
    add("--input", metavar="NAME=FILE", action="append", default=[], help="one input, as an .npy or a .pb file")
    if makes_up:
        shape_help = "the extents of an input that is made up, as in x:1,3,224,224"
        shape_help += "; a range, as in x:1..8,3,32..512/32,224, is drawn from anew for each run" * varies
        add("--input-shape", "--input-shapes", metavar="NAME:SHAPE", nargs="+", action="extend", help=shape_help)
    add("--json", action="store_true", help="print the report as JSON")
    return parser


def _completed(parser: argparse.ArgumentParser, given: argparse.Namespace, varies: bool) -> argparse.Namespace:
    if given.model is None and len(given.input_shape) > 1 and os.path.isfile(given.input_shape[-1]):
        given.model = given.input_shape.pop()  # an option that takes several values swallows the path that follows it
    if given.model is None:
        parser.error("MODEL is needed")
    texts, given.input_shape, given.ranges = given.input_shape, {}, {}
    try:
        for text, ranges in (parse_ranges(each) if varies else (each, {}) for each in texts):
            name, given.input_shape[name] = parse_shape(text)
            given.ranges |= {(name, axis): extents for axis, extents in ranges.items()}
    except argparse.ArgumentTypeError as error:
        parser.error(str(error))
    return given


def file_path(option: str, path: str) -> Path:
    if path.endswith(("/", os.sep)):
        raise ModelError(f"cannot write {path}: {option} is the name of a file, not of a folder")
    return Path(path)


def check_output(option: str, path: str, model: str) -> None:
    """Refuse a path that cannot be written, or that holds the model, before any work is done."""
    from fusewright.frontends.onnx.io import loading, saving

    saving.check_target(file_path(option, path))
    if os.path.realpath(path) in {os.path.realpath(model), *loading.load(model).data_paths}:
        raise ModelError(f"cannot write {path}: it holds the model")


def from_files(session: InferenceSession, given: argparse.Namespace) -> dict[str, Any]:
    from fusewright.frontends.onnx.io.values import InputFiles

    required = session.get_inputs()
    kinds = {each.name: each.type for each in (*required, *session.get_overridable_initializers())}
    files = InputFiles(kinds, [each.name for each in required])
    feeds = files.read_all(given.inputs) if given.inputs else {}
    for text in given.input:
        name, path = _name_and_path(text, list(kinds))
        feeds |= files.read_all(path) if not name and os.path.isdir(path) else files.read_one(path, name)
    return feeds


def _name_and_path(text: str, names: Sequence[str]) -> tuple[str, str]:
    """Either may have an equals sign of its own."""
    if name := max((each for each in names if text.startswith(f"{each}=")), key=len, default=""):
        return name, text[len(name) + 1 :]
    name, has_name, path = text.partition("=")
    return (name, path) if has_name and not os.path.exists(text) else ("", text)


def shapes_of(feeds: dict[str, Any]) -> dict[str, list[int]]:
    return {name: list(value.shape) for name, value in feeds.items() if hasattr(value, "shape")}
