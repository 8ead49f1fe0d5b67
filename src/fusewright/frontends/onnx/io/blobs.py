"""The bytes of a large tensor, wherever they are."""

from __future__ import annotations

import io
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field, replace
from typing import BinaryIO

import numpy as np
from blake3 import blake3

from fusewright.errors import ModelError
from fusewright.ir.types import Array
from fusewright.support.locks import BOOKKEEPING
from fusewright.support.records import immutable
from fusewright.support.threads import map_on_threads

_PIECE = 1 << 19  # small enough to be still in cache when it is used
_HASHED_PIECE = 1 << 22  # a helper thread hashes, and takes the GIL from the compiler twice for each
_BEGINNING = 4096
_NOT_WORTH_A_FILE = 1 << 22  # bytes; a process may have many small models, and only so many open files


@immutable(eq=False)
class Blob:
    """Bytes that can be read any number of times, in pieces so that they need not all be in memory."""

    size: int

    def pieces(self, most: int = _PIECE) -> Iterator[bytes | memoryview]:
        raise NotImplementedError

    def read(self) -> Array:
        """All of it, as bytes in an array."""
        whole, at = np.empty(self.size, np.uint8), 0
        for piece in self.pieces():
            whole[at : at + len(piece)] = np.frombuffer(piece, np.uint8)
            at += len(piece)
        return whole

    def part(self, offset: int, size: int) -> Blob:
        return in_memory(self.tobytes()[offset : offset + size])

    def tobytes(self) -> bytes:
        return b"".join(self.pieces())

    def digest(self, whole: bool) -> bytes:
        """A hash of all of it, or only of its beginning, which tells most weights apart."""
        digest = blake3()
        for piece in self.pieces(_HASHED_PIECE) if whole else itertools.islice(self.pieces(_BEGINNING), 1):
            digest.update(piece)
        return digest.digest()


@immutable(eq=False)
class InFile(Blob):
    """Bytes in a file, read and never mapped: mapped pages count as resident, and a truncated file would crash."""

    path: str
    offset: int
    stamp: tuple[int, int] | None = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stamp", _stamp_of(self.path))

    def pieces(self, most: int = _PIECE) -> Iterator[bytes]:
        self._require_unchanged()
        with open(self.path, "rb", buffering=0) as file:
            yield from _pieces_of(file, self.offset, self.size, most, self.path)
        self._require_unchanged()

    def read(self) -> Array:
        self._require_unchanged()
        whole = np.fromfile(self.path, np.uint8, self.size, offset=self.offset)
        self._require_unchanged()
        if whole.size < self.size:
            raise ModelError(f"{self.path} became shorter while it was being read")
        return whole

    def part(self, offset: int, size: int) -> Blob:
        self._require_unchanged()
        return replace(self, size=size, offset=self.offset + offset)

    def _require_unchanged(self) -> None:
        if _stamp_of(self.path) != self.stamp:
            raise ModelError(
                f"{self.path} has changed since the model was read, so its weights are gone: read it again"
            )


def _stamp_of(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_size, found.st_mtime_ns


@immutable(eq=False)
class InScratch(Blob):
    scratch: Scratch  # which keeps the file open
    file: BinaryIO
    offset: int

    def pieces(self, most: int = _PIECE) -> Iterator[bytes]:
        return _pieces_of(self.file, self.offset, self.size, most, "a temporary file")

    def part(self, offset: int, size: int) -> Blob:
        return replace(self, size=size, offset=self.offset + offset)


@immutable(eq=False)
class Computed(Blob):
    """Bytes that are computed anew whenever they are read."""

    compute: Callable[[], bytes | Array]

    def read(self) -> Array:
        made = self.compute()
        return np.frombuffer(made, np.uint8).copy() if isinstance(made, bytes) else made.reshape(-1).view(np.uint8)

    def pieces(self, most: int = _PIECE) -> Iterator[memoryview]:
        made = self.compute()
        whole = memoryview(made if isinstance(made, bytes) else made.reshape(-1).view(np.uint8).data)
        return (whole[at : at + most] for at in range(0, len(whole), most))


@immutable(eq=False)
class InMemory(Blob):
    data: memoryview

    def pieces(self, most: int = _PIECE) -> Iterator[memoryview]:
        return (self.data[at : at + most] for at in range(0, self.size, most))

    def part(self, offset: int, size: int) -> Blob:
        return InMemory(size, self.data[offset : offset + size])


def in_memory(data: bytes) -> Blob:
    return InMemory(len(data), memoryview(data))


def hash_of(blobs: Sequence[Blob], threads: int) -> str:
    digests = map_on_threads(lambda blob: blob.digest(whole=True), blobs, threads)
    return blake3(b"".join(digests)).hexdigest()


def copied_aside(blobs: Sequence[Blob]) -> list[Blob] | None:
    """Copies that outlast their sources. None if there is no room."""
    if sum(each.size for each in blobs) <= _NOT_WORTH_A_FILE:
        return [in_memory(each.tobytes()) for each in blobs]
    try:
        return list(map(Scratch().keep, blobs))
    except OSError:
        return None


class Scratch:
    """One nameless file for all the results of folding, so that they need not fit in memory together."""

    def __init__(self) -> None:
        self._files: dict[int, BinaryIO] = {}  # by process: a forked child must not write in its parent's

    def keep(self, data: bytes | memoryview | Blob) -> Blob:
        if isinstance(data, InScratch):
            return data
        with BOOKKEEPING:
            if (file := self._files.get(os.getpid())) is None:
                file = self._files[os.getpid()] = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as its blobs do)
            offset = file.seek(0, os.SEEK_END)
            file.writelines(data.pieces() if isinstance(data, Blob) else [data])
            file.flush()
            return InScratch(file.tell() - offset, self, file, offset)

    def __del__(self) -> None:
        for file in self._files.values():
            file.close()


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    """A read that does not depend on the file's position, which threads and forked processes share."""
    if hasattr(os, "pread") and not isinstance(file, io.BytesIO):
        return os.pread(file.fileno(), size, offset)
    with BOOKKEEPING:
        file.seek(offset)
        return file.read(size)


def _pieces_of(file: BinaryIO, offset: int, size: int, most: int, name: str) -> Iterator[bytes]:
    end = offset + size
    while offset < end:
        if not (piece := read_at(file, offset, min(most, end - offset))):
            raise ModelError(f"{name} became shorter while it was being read")
        offset += len(piece)
        yield piece
