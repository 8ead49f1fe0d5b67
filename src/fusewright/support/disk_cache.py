"""Bytes that outlast the process, a file for each entry. Whatever goes wrong costs only the caching.

A file is named by its key, the versions of Python, NumPy and llvmlite, and a hash of our own source.
Entries may be machine code, so nothing is read that another user could have written. Processes share the folder
without locks: an entry appears by a rename, and its checksum covers its name.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import llvmlite
import numpy as np
import platformdirs
from blake3 import blake3

from fusewright.errors import SettingError
from fusewright.support.text import printable

_DEFAULT_MEGABYTES = 1024
_CHECKSUM_BYTES = 32
_OUR_FILES = re.compile(r"(?P<kind>[\w-]+)\.[0-9a-f]{64}(\.[0-9a-f]{16}\.part)?")

# Listing the folder would cost a miss more than compiling does. So each write adds a byte to the tally for each of its
# blocks, and the folder is listed only when the tally's length says that it is full.
_TALLY = "fusewright.tally"
_BLOCK = 1 << 14

_OPEN_FLAGS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)  # a pipe in an entry's place must not hang


class NotCached(Exception):
    """The disk cache cannot keep something, or does not have it."""


class CacheFile(NamedTuple):
    last_used: int
    size: int
    kind: str
    path: str


def get(kind: str, key: str) -> bytes | None:
    """What was put under this key by the same fusewright, Python, NumPy and llvmlite, if it is still there intact."""
    with suppress(OSError, MemoryError):
        if path := _path(kind, key):
            with _open(path, "rb") as file:
                checksum, data = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(path, data):
                with suppress(OSError):  # a read-only cache still serves
                    os.utime(path)
                return data
    return None


def put(kind: str, key: str, data: bytes) -> None:
    """`kind` is one word, by which `fusewright cache info` lists entries."""
    with suppress(OSError):
        if path := _path(kind, key):
            _add(path, _checksum(path, data), data)


def get_by_hash(kind: str, name: str, into: memoryview) -> bool:
    """Reads what `put_by_hash` gave this name to, if it is still there intact."""
    with suppress(OSError):
        if path := _path(kind, name):
            with _open(path, "rb") as file:
                file.readinto(into)  # type: ignore[attr-defined]
            if blake3(into).hexdigest() == name:
                with suppress(OSError):
                    os.utime(path)
                return True
            path.unlink()  # or it would never be written again
    return False


def put_by_hash(kind: str, data: memoryview) -> str | None:
    """For large data that several entries share. Its name is its checksum, and is None if it could not be kept."""
    with suppress(OSError):
        name = blake3(data).hexdigest()
        if path := _path(kind, name):
            try:
                _open(path, "rb").close()
                os.utime(path)
            except OSError:
                _add(path, data)
            return name
    return None


def has_room_for(size: int) -> bool:
    """Whether entries of so many bytes in all would stay together when others are removed to make room."""
    with suppress(OSError):
        return _usable_folder() is not None and size <= most_bytes() // 2
    return False


def folder() -> Path:
    if chosen := os.environ.get("FUSEWRIGHT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    with suppress(RuntimeError):
        usual = platformdirs.user_cache_path("fusewright", appauthor=False)
        if usual.is_absolute():
            return usual
    raise SettingError("there is no home folder for the cache; set FUSEWRIGHT_CACHE_DIR")


def most_bytes() -> int:
    """Zero when the cache is turned off."""
    setting = os.environ.get("FUSEWRIGHT_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
    if not re.fullmatch("[0-9]{1,12}", setting):
        raise SettingError(f"FUSEWRIGHT_CACHE_MB must be a whole number of megabytes, or 0 for none, not {setting!r}")
    return int(setting) << 20


def require_private(place: Path) -> None:
    """A folder that is not there yet passes, since it will be made private."""
    with suppress(FileNotFoundError):
        if not _is_private(place.stat()):
            raise SettingError(f"another user owns {place} or may write to it; FUSEWRIGHT_CACHE_DIR chooses another")


def entries(place: Path) -> list[CacheFile]:
    """Least recently used first, with any that are half written. Other files in the folder are not ours."""
    found = []
    with suppress(FileNotFoundError), os.scandir(place) as listing:
        for each in listing:
            with suppress(FileNotFoundError):  # another process may be removing it
                name = _OUR_FILES.fullmatch(each.name)
                if name and not each.is_dir(follow_symlinks=False):
                    status = each.stat(follow_symlinks=False)
                    found.append(CacheFile(status.st_mtime_ns, status.st_size, name["kind"], each.path))
    return sorted(found)


def clear(place: Path) -> list[CacheFile]:
    """Remove every entry, and say which there were."""
    removed = entries(place)
    for path in (place / _TALLY, *(Path(each.path) for each in removed)):
        path.unlink(missing_ok=True)
    return removed


def fingerprint(package: Path) -> bytes:
    """A hash of the source, so that a reinstall or a copied image keeps its cache, and an edited checkout does not."""
    digest = hashlib.sha256(f"{sys.version} {np.__version__} {llvmlite.__version__}".encode())
    for parent, folders, names in os.walk(package):
        folders[:] = sorted({*folders} - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            with suppress(OSError), open(os.path.join(parent, name), "rb", buffering=0) as file:
                digest.update(os.fsencode(name) + file.read())
    return digest.digest()


_FINGERPRINT = fingerprint(Path(__file__).parents[1])  # now, while the files are still those that were imported


def _usable_folder() -> Path | None:
    try:
        if not most_bytes():
            return None
        place = folder()
        require_private(place)
    except SettingError as error:
        _say_once(str(error))
        return None
    return place


def _path(kind: str, key: str) -> Path | None:
    if not (place := _usable_folder()):
        return None
    name = hashlib.sha256(_FINGERPRINT + key.encode(errors="surrogatepass")).hexdigest()
    return place / f"{re.sub('[^A-Za-z0-9_]+', '-', kind) or '-'}.{name}"


@functools.lru_cache(maxsize=16)
def _say_once(reason: str) -> None:
    """Logged, since a filter may turn a warning into an error."""
    logging.getLogger("fusewright").warning("fusewright's disk cache is off: %s", printable(reason))


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # Windows guards a user's folders by access lists
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _open(path: Path, mode: str) -> BinaryIO:
    """Its owner is checked once it is open, so it does not matter if the folder was swapped meanwhile."""

    def opener(name: str, flags: int) -> int:
        descriptor = os.open(name, flags | _OPEN_FLAGS, 0o600)
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and _is_private(status):
            return descriptor
        os.close(descriptor)
        raise PermissionError(name)

    return open(path, mode, opener=opener)  # type: ignore[return-value]


def _checksum(path: Path, data: bytes) -> bytes:
    digest = hashlib.sha256(path.name.encode())
    digest.update(data)
    return digest.digest()


def _add(path: Path, *pieces: bytes | memoryview) -> None:
    blocks, most_blocks = _blocks(sum(map(len, pieces))), most_bytes() // _BLOCK
    if blocks > most_blocks:
        return
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.part")
    try:
        with _open(partial, "xb") as file:
            file.writelines(pieces)
        os.replace(partial, path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    _make_room(path.parent, blocks, most_blocks)


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _tally(place: Path, blocks: int) -> int:
    with _open(place / _TALLY, "ab") as tally:
        tally.write(bytes(blocks))
        return tally.tell()


def _make_room(place: Path, new_blocks: int, most_blocks: int) -> None:
    with suppress(OSError):  # a tally that cannot be kept is made anew
        if _tally(place, new_blocks) <= most_blocks:
            return
    try:
        (place / _TALLY).unlink(missing_ok=True)  # first, so that others' writes are counted twice rather than never
    except PermissionError:  # on Windows, while another process has it open: that one will find it full too
        return
    oldest_first = entries(place)
    blocks = sum(_blocks(each.size) for each in oldest_first)
    for each in oldest_first:
        if blocks <= max(new_blocks, most_blocks * 3 // 4):  # so that the next listing is a good way off
            break
        with suppress(OSError):
            os.unlink(each.path)
        blocks -= _blocks(each.size)
    _tally(place, blocks)
