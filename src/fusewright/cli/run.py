"""`fusewright run`."""

from __future__ import annotations

import argparse
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from fusewright.cli import feeds
from fusewright.cli.text import Commands, report, shape_text
from fusewright.errors import ModelError

if TYPE_CHECKING:
    from fusewright.frontends.onnx.session.signature import ValueInfo
    from fusewright.ir.types import Array


def add_to(commands: Commands) -> None:
    parser = feeds.add_command(commands, "run", "run an ONNX model on inputs from files", _run, makes_up=False)
    output_help = "where to write the outputs by name, as an .npz file; or the only one, as an .npy or a .pb file"
    parser.add_argument("--output", metavar="FILE", help=output_help)


def _run(given: argparse.Namespace, stop_if_interrupted: Callable[[], None]) -> None:
    import numpy as np

    from fusewright.frontends.onnx.io import saving, values
    from fusewright.onnxruntime.session import load

    if given.output is not None:
        feeds.check_output("--output", given.output, given.model)
    session = load(given.model)
    declared, suffix = session.get_outputs(), Path(given.output or "").suffix.lower()
    _require_room(given.output, suffix, declared)
    results = session.run(None, feeds.from_files(session, given))
    named = {output.name: value for output, value in zip(declared, results, strict=True)}
    pairs = [pair for name, value in named.items() for pair in _plain_arrays(name, value)]
    arrays = dict(pairs)
    if len(arrays) < len(pairs):
        raise ModelError("an output has the name that an item of another would be saved under")
    stop_if_interrupted()
    if given.output is not None:
        with saving.replacing(Path(given.output)) as file:
            if suffix == ".pb":
                file.write(values.as_message(declared[0].name, declared[0].type, results[0]))
            elif suffix == ".npy":
                np.save(file, arrays[declared[0].name], allow_pickle=False)
            else:
                _write_archive(file, arrays)
    outputs = {name: {"dtype": each.dtype.name, "shape": each.shape} for name, each in arrays.items()}
    lines = [f"{name}: {each.dtype.name}{shape_text(each.shape)}" for name, each in arrays.items()]
    ending = f"Wrote {given.output}." if given.output else "Nothing was written: give --output FILE to keep them."
    report(given, {"outputs": outputs, "file": given.output}, *lines, ending)


def _require_room(path: str, suffix: str, outputs: Sequence[ValueInfo]) -> None:
    """An .npy file holds one tensor, and a .pb file one value of any type."""
    if suffix in (".npy", ".pb") and len(outputs) > 1:
        listed = ", ".join(repr(each.name) for each in outputs)
        raise ModelError(f"cannot write {path}: it holds one output, and the model has {listed}; name an .npz file")
    if suffix == ".npy" and not outputs[0].type.startswith("tensor"):
        raise ModelError(f"cannot write {path}: the output is a {outputs[0].type}; name an .npz or a .pb file")


def _plain_arrays(name: str, value: object) -> Iterator[tuple[str, Array]]:
    """An output as named arrays that `numpy.load` reads without pickles. An optional that is empty gives none."""
    import numpy as np

    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _plain_arrays(f"{name}/{key}", item)
    elif value is not None:
        array = np.asarray(value)
        is_foreign = array.dtype.type.__module__ != "numpy"  # such as bfloat16; float32 holds all of them
        yield name, array.astype(str) if array.dtype == object else array.astype(np.float32) if is_foreign else array


def _write_archive(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    """`numpy.savez` takes the names as keywords, and has keywords of its own."""
    from numpy.lib.format import write_array

    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy".replace("\0", r"\x00"), "w", force_zip64=True) as member:
                write_array(member, array, allow_pickle=False)
