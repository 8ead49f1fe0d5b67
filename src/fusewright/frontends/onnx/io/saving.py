"""Writes a model so that what was there before stays whole until all of the new one is on disk."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from onnx import TensorProto

from fusewright.errors import ModelError
from fusewright.frontends.onnx.io import wire
from fusewright.frontends.onnx.io.blobs import Blob, in_memory
from fusewright.frontends.onnx.io.encoding import array_from, raw_data_of
from fusewright.frontends.onnx.io.model import Model, without_data
from fusewright.support.processes import can_start_python, removed_afterwards
from fusewright.support.records import immutable

_LARGEST_MESSAGE = 2**31 - 1
_SMALLEST_EXTERNAL = 1024  # as in `onnx.save`; shape inference cannot see the contents of external tensors
_PAGE, _SMALLEST_PAGED = 4096, 1 << 20  # runtimes map large tensors
_OPEN_FILES = Path("/proc/self/fd")


def _serialized(model: Model) -> list[wire.Piece]:
    """The bytes of the model as one file."""
    data, mark = model.proto.SerializeToString(), model.blobs.mark.encode()

    def embedded(field: wire.Field) -> list[wire.Piece]:
        tensor = TensorProto.FromString(data[field.payload : field.end])
        blob = model.blobs.of(tensor)
        assert blob
        return [without_data(tensor).SerializeToString(), *wire.sized(wire.RAW_DATA, [blob])]

    return wire.with_tensors_edited(
        io.BytesIO(data), len(data), lambda field: data.find(mark, field.payload, field.end) >= 0, embedded
    )


def size_in_one_file(model: Model) -> int:
    return wire.size_of(_serialized(model))


class DataFile:
    """External data. `placed` has the location and offset of each blob that is written, here or in another file."""

    def __init__(self, file: BinaryIO, location: str, placed: dict[Blob, tuple[str, int]]) -> None:
        self._file, self._location, self._placed = file, location, placed

    def take_from(self, model: Model, smaller_ones_too: bool = False) -> bytes:
        """The model, serialized with references to this file."""
        model = model.copy()
        for tensor in model.tensors():
            if blob := model.blobs.of(tensor) or (_worth_moving(tensor) if smaller_ones_too else None):
                without_data(tensor).data_location = TensorProto.EXTERNAL
                location, offset = self._put(blob)
                for key, value in ("location", location), ("offset", offset), ("length", blob.size):
                    tensor.external_data.add(key=key, value=str(value))
        return bytes(model.proto.SerializeToString())

    def _put(self, blob: Blob) -> tuple[str, int]:
        if blob not in self._placed:
            self._file.write(bytes(-self._file.tell() % (_PAGE if blob.size >= _SMALLEST_PAGED else 16)))
            self._placed[blob] = self._location, self._file.tell()
            _write(self._file, [blob])
        return self._placed[blob]


def save(model: Model, path: Path, external: bool, spared: Iterable[str] = ()) -> list[Path]:
    """Returns the files. Data goes beside the model if asked, or if it must, but never to a path that is `spared`."""
    pieces, drafts = _serialized(model), {}
    with _errors_in_writing(path), contextlib.ExitStack() as stack:
        has_data = external and any(model.blobs.of(each) or _worth_moving(each) for each in model.tensors())
        if has_data or wire.size_of(pieces) > _LARGEST_MESSAGE:
            names = (path.with_name(f"{path.name}{f'.{n}' if n else ''}.data") for n in itertools.count())
            data_path = next(name for name in names if os.path.realpath(name) not in spared)
            drafts[data_path] = stack.enter_context(_draft_of(data_path))
            pieces = [DataFile(drafts[data_path].file, data_path.name, {}).take_from(model, smaller_ones_too=True)]
        drafts[path] = stack.enter_context(_draft_of(path))
        _write(drafts[path].file, pieces)
        for draft in drafts.values():
            draft.sync()
        with _uninterrupted():
            for draft in drafts.values():
                draft.publish()
    return list(drafts)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once all of it is written."""
    with _errors_in_writing(path), _draft_of(path) as draft:
        yield draft.file
        draft.sync()
        draft.publish()


@contextlib.contextmanager
def _errors_in_writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror or error}") from None


def check_target(path: Path) -> None:
    """Refuse what cannot be replaced by a file. Commands ask before they do any work."""
    if path.exists() and not path.is_file():
        raise ModelError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'not a regular file'}")


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A model and its data must be replaced together. An interruption that comes this late is ignored."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _worth_moving(tensor: TensorProto) -> Blob | None:
    if tensor.data_type == TensorProto.STRING or tensor.ByteSize() < _SMALLEST_EXTERNAL:
        return None
    data = tensor.raw_data or raw_data_of(array_from(tensor))
    return in_memory(data) if len(data) >= _SMALLEST_EXTERNAL else None


def _write(file: BinaryIO, pieces: Iterable[wire.Piece]) -> None:
    for piece in pieces:
        file.writelines(piece.pieces() if isinstance(piece, Blob) else [piece])


@immutable
class Draft:
    """A file that takes its target's place only when it is whole, and leaves nothing if the process is killed."""

    file: BinaryIO
    target: Path
    path: Path
    """Where it is before it is published. If it is nameless, it is there for only a moment."""
    is_nameless: bool

    def sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def publish(self) -> None:
        if self.is_nameless:  # without a `src_dir_fd`, Python would link the symbolic link itself
            os.link(_OPEN_FILES / str(self.file.fileno()), self.path, src_dir_fd=self.file.fileno())
        self.file.close()
        os.replace(self.path, self.target)


@contextlib.contextmanager
def _draft_of(target: Path) -> Iterator[Draft]:
    """A file without a name, where the system has those. Elsewhere a helper process stands by to remove it."""
    check_target(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    path = target.absolute().with_name(f".fusewright-{secrets.token_hex(4)}.partial")
    with contextlib.ExitStack() as stack:
        descriptor = _nameless_in(path.parent)
        if descriptor is None and can_start_python():
            stack.enter_context(removed_afterwards(path))
        stack.callback(path.unlink, missing_ok=True)
        with open(path if descriptor is None else descriptor, "xb") as file:
            if target.exists():
                shutil.copymode(target, path if descriptor is None else _OPEN_FILES / str(descriptor))
            yield Draft(file, target, path, is_nameless=descriptor is not None)


def _nameless_in(folder: Path) -> int | None:
    if not hasattr(os, "O_TMPFILE") or not _OPEN_FILES.is_dir():
        return None
    try:
        return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except OSError:  # not every file system has them
        return None
