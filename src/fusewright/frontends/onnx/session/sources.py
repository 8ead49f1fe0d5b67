"""What a loaded model is made from. A file is hashed as it is, and is parsed only if the disk cache cannot serve."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from fusewright.errors import ModelError
from fusewright.frontends.onnx.io.blobs import Blob, copied_aside, hash_of, in_memory
from fusewright.frontends.onnx.io.files import ModelFiles, data_file, whole_file
from fusewright.support.locks import IMPORTING

if TYPE_CHECKING:
    from fusewright.frontends.onnx.io.loading import Source
    from fusewright.frontends.onnx.io.model import Model

_SAMPLED = 1 << 16  # bytes at each end of a file
_HASHED_TOGETHER = 1 << 24  # bytes, so that threads can share a file


class ModelSource(Protocol):
    @property
    def size(self) -> int:
        """About that of its weights."""

    def model(self) -> Model:
        """Parsed on the first call."""

    def outline(self) -> str | None:
        """A quick hash, which tells most models apart. None if it can have no key."""

    def hash(self, threads: int) -> str:
        """Of all that the outline leaves out. The bytes are read anew each time."""

    def locations(self) -> Sequence[str]:
        """Of its files of external data. It may have to be parsed for them."""

    def suppose(self, locations: Sequence[str]) -> bool:
        """Have the hash cover these files, without parsing. False if they are not there."""

    def copy_aside(self) -> bool:
        """So that the user may change or remove the original. False if there is no room."""


def source_for(source: Source) -> ModelSource:
    if isinstance(source, bytes):
        return SavedModel(in_memory(source), source)
    if isinstance(source, str | os.PathLike):
        with suppress(OSError):
            if os.path.isfile(source) and os.access(source, os.R_OK):
                return SavedModel(whole_file(source), source)
    parsed = ParsedModel(_parsed(source))
    # Weights may be read again later, and an edit to a message, unlike one to a file, could not be noticed.
    if not parsed.copy_aside():
        parsed.model().blobs.copy_to_memory()
    return parsed


def _parsed(source: Source | ModelFiles) -> Model:
    with IMPORTING:
        from fusewright.frontends.onnx.io.edits import inlined
        from fusewright.frontends.onnx.io.loading import load
    return inlined(load(source))


class ParsedModel:
    """A ModelProto, a pickled model, or one from a file that cannot be read twice."""

    def __init__(self, model: Model) -> None:
        self._model, self.size = model, model.blobs.size

    def model(self) -> Model:
        return self._model

    def outline(self) -> str | None:
        return self._model.hash_of_structure()

    def hash(self, threads: int) -> str:
        return self._model.blobs.hash(threads)

    def locations(self) -> Sequence[str]:
        return ()

    def suppose(self, locations: Sequence[str]) -> bool:
        return not locations

    def copy_aside(self) -> bool:
        return self._model.blobs.copy_aside()


class SavedModel:
    """A file, or its bytes."""

    def __init__(self, message: Blob, source: str | os.PathLike[str] | bytes) -> None:
        self._files = ModelFiles(message, {})
        self._source: Source | ModelFiles = source
        self._model: Model | None = None

    @property
    def size(self) -> int:
        return sum(each.size for each in self._blobs())

    def model(self) -> Model:
        if self._model is None:
            self._model = _parsed(self._source)
            self._files = self._files._replace(data_files=self._model.data_files)
        return self._model

    def outline(self) -> str:
        message = self._files.message
        ends = [message.part(at, min(_SAMPLED, message.size)) for at in (0, max(message.size - _SAMPLED, 0))]
        return f"{message.size} {hashlib.sha256(b''.join(each.tobytes() for each in ends)).hexdigest()}"

    def hash(self, threads: int) -> str:
        blobs, most = self._blobs(), _HASHED_TOGETHER
        parts = [each.part(at, min(most, each.size - at)) for each in blobs for at in range(0, each.size, most)]
        return f"{hash_of(parts, threads)} {[*self._files.data_files]} {[each.size for each in blobs]}"

    def locations(self) -> Sequence[str]:
        return list(self.model().data_files)

    def suppose(self, locations: Sequence[str]) -> bool:
        if not isinstance(self._source, str | os.PathLike):
            return not locations
        try:
            self._files = self._files._replace(data_files={x: data_file(Path(self._source), x) for x in locations})
        except (ModelError, OSError):
            return False
        return True

    def copy_aside(self) -> bool:
        if not isinstance(self._source, str | os.PathLike):
            return True
        if (copies := copied_aside(self._blobs())) is None:
            return False
        self._source = self._files = ModelFiles(copies[0], dict(zip(self._files.data_files, copies[1:], strict=True)))
        self._model = None
        return True

    def _blobs(self) -> list[Blob]:
        return [self._files.message, *self._files.data_files.values()]
