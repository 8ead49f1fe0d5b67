"""The files that hold a model's inputs and outputs: NumPy's .npy and .npz, ONNX's .pb, and folders of those."""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError
from onnx import MapProto, OptionalProto, SequenceProto, TensorProto, numpy_helper
from onnx.checker import ValidationError

from fusewright.errors import ModelError
from fusewright.support.records import immutable

_Path: TypeAlias = str | os.PathLike[str]

_UNNAMED = "arr_0"  # as `numpy.savez` has it

# By the first letters of a type, which are alike in `TypeProto` ("sequence_type") and as text ("seq(tensor(float))").
_MESSAGES: dict[str, tuple[Any, Any, Any]] = {
    "ten": (TensorProto, numpy_helper.to_array, numpy_helper.from_array),
    "seq": (SequenceProto, numpy_helper.to_list, numpy_helper.from_list),
    "map": (MapProto, numpy_helper.to_dict, numpy_helper.from_dict),
    "opt": (OptionalProto, numpy_helper.to_optional, numpy_helper.from_optional),
}


def as_message(name: str, kind: str, value: object) -> bytes:
    """The contents of a .pb file. `kind` is the value's type."""
    _, _, encode = _MESSAGES[kind[:3]]
    return bytes(encode(value, name).SerializeToString())


@immutable
class InputFiles:
    """Reads values for one model's inputs, and gives them by name. A model's only input needs no name."""

    kinds: Mapping[str, str]
    """The type of each input, since a .pb file does not say whether it is a tensor or a sequence."""
    required: Sequence[str]

    def read_all(self, path: _Path) -> dict[str, Any]:
        if os.path.isdir(path):
            return self._data_set(Path(path))
        if Path(path).suffix.lower() == ".pb":
            return self.read_one(path)
        arrays = _arrays_in(path)
        if _UNNAMED in arrays and _UNNAMED not in self.kinds:
            arrays.setdefault(self._only_input(), arrays.pop(_UNNAMED))
        return arrays

    def read_one(self, path: _Path, name: str = "") -> dict[str, Any]:
        if os.path.isdir(path):
            raise ModelError(f"{path} is a folder, where the file of one input is expected: give it with --inputs")
        if Path(path).suffix.lower() == ".pb":
            name = name or self._name_in(path) or self._only_input()
            return {name: _value_in(path, self.kinds.get(name, "tensor"))}
        arrays = _arrays_in(path)
        if arrays.keys() != {_UNNAMED}:
            raise ModelError(f"{path} has named arrays: give it with --inputs")
        return {name or self._only_input(): arrays[_UNNAMED]}

    def _data_set(self, folder: Path) -> dict[str, Any]:
        """As in ONNX's test data: input_N.pb is for the input that it names, or else for the one in that place."""
        matches = (re.fullmatch(r"input_([0-9]+)\.pb", each.name) for each in folder.iterdir())
        paths = {int(match[1]): folder / match[0] for match in matches if match}
        if not paths and self.required:
            inner = min(folder.glob("test_data_set_*"), default=None)
            raise ModelError(f"{folder} has no input_0.pb" + (f": did you mean {inner}?" if inner else ""))
        values: dict[str, Any] = {}
        for place, path in sorted(paths.items()):
            name = self._name_in(path) or "".join(self.required[place : place + 1])
            if not name:
                raise ModelError(f"{path} is for no input: the model's are {self._listed}")
            if name in values:
                raise ModelError(f"{path} is for the input {name!r}, and so is an earlier file")
            values |= self.read_one(path, name)
        return values

    def _name_in(self, path: _Path) -> str:
        """The name in a .pb file, if it is that of an input. Otherwise it is empty."""
        data = _bytes_in(path)
        for message, _, _ in _MESSAGES.values():
            try:
                name = message.FromString(data).name
            except DecodeError:
                continue
            if name in self.kinds:
                return str(name)
        return ""

    def _only_input(self) -> str:
        if len(self.required) != 1:
            raise ModelError(f"an array needs the name of its input; the inputs are {self._listed}")
        return self.required[0]

    @property
    def _listed(self) -> str:
        return ", ".join(map(repr, self.required)) or "none"


def _bytes_in(path: _Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None


def _value_in(path: _Path, kind: str) -> Any:
    message, decode, _ = _MESSAGES.get(kind[:3], _MESSAGES["ten"])
    data = _bytes_in(path)
    try:
        return decode(message.FromString(data), base_dir=str(Path(path).parent))
    except (DecodeError, ValidationError, ValueError, TypeError, KeyError, IndexError, OSError):
        raise ModelError(f"{path} is not a whole ONNX {message.DESCRIPTOR.name}") from None


def _arrays_in(path: _Path) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return {_UNNAMED: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise ModelError(
            f"{path} is not an .npz file of plain arrays (write one with numpy.savez), an .npy or a .pb file"
        ) from None
