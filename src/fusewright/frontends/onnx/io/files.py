"""The files of a saved model, as bytes. Nothing here parses them, so it needs no onnx."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fusewright.errors import ModelError
from fusewright.frontends.onnx.io.blobs import Blob, InFile


class ModelFiles(NamedTuple):
    message: Blob
    data_files: Mapping[str, Blob]
    """By the locations that name them."""


def whole_file(path: str | os.PathLike[str]) -> InFile:
    return InFile(os.stat(path).st_size, os.path.realpath(path), 0)


def data_file(model_path: Path, location: str) -> InFile:
    """A file of external data, which must be in the model's folder."""
    relative = location.replace("\\", "/")  # as written on Windows
    # An absolute one is not even resolved: on Windows it may name another machine, which would then be contacted.
    path = None if Path(relative).anchor else Path(os.path.realpath(model_path.parent / relative))
    # A download cache links the model and its data to files in one other folder.
    folders = os.path.realpath(model_path.parent), os.path.dirname(os.path.realpath(model_path))
    if path is None or not any(map(path.is_relative_to, folders)):
        raise ModelError(f"the external data {location!r} is outside the model's folder")
    if not path.is_file():
        raise ModelError(f"the data file {location!r} is missing from {model_path.parent.absolute()}")
    return whole_file(path)
