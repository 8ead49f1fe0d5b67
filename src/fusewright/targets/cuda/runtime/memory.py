"""The GPU's memory. It all comes from CuPy's pool, which hands a block out again only to the stream that had it.

So a block may be dropped while kernels that use it are still queued, but only if they are all on that stream.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fusewright.ir.types import Array
from fusewright.support.devices import cupy
from fusewright.support.locks import COMPILING
from fusewright.support.records import immutable
from fusewright.targets.common.table import Window
from fusewright.targets.cuda.runtime import driver

Pointer: TypeAlias = Any
"""A `cupy.cuda.MemoryPointer`, which keeps its block alive."""

_PER_THREAD_STREAM = 2  # one handle, by which each thread means a stream of its own


def stream_key(stream: int) -> Hashable:
    return (stream, threading.current_thread()) if stream == _PER_THREAD_STREAM else stream


def allocate(byte_count: int) -> Pointer:
    try:
        return cupy().cuda.alloc(byte_count)
    except MemoryError as error:  # it keeps CuPy's type, which the caller may be catching
        error.add_note(driver.OUT_OF_MEMORY)
        raise


def upload(array: Array, to: Pointer, stream: int) -> None:
    """The array is dense. Since its memory is pageable, the driver may wait for the stream first."""
    if array.size:
        driver.call("cuMemcpyHtoDAsync", to.ptr, array.ctypes.data, array.nbytes, stream)


def direct_copy(array: Array) -> Pointer:
    """Of a dense array, on the current stream. It may wait, but pins none of the host's memory, as weights must not."""
    copy = allocate(array.nbytes)
    upload(array, copy, cupy().cuda.get_current_stream().ptr)
    return copy


def staged_copy(array: Array) -> Pointer:
    """Of a dense array, on the current stream. It does not wait, since CuPy sends it by way of pinned memory."""
    return cupy().asarray(array.ravel("K").view(np.uint8)).data


class Mirror:
    """The GPU's copy of one input that the host has. It is made anew when the bytes or the stream change."""

    def __init__(self) -> None:
        self._last: tuple[bytes, Hashable, Pointer] | None = None

    def of(self, array: Array, stream: Hashable) -> Pointer:
        """The place of its first element. The strides stay as they are."""
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        contents, last = bytes((ctypes.c_char * (high - low)).from_address(low)), self._last
        if last is None or last[:2] != (contents, stream):
            last = self._last = contents, stream, staged_copy(np.frombuffer(contents, np.uint8))
        return last[2] + (array.ctypes.data - low)


def download(memory: Pointer, into: Array, stream: int) -> None:
    """`into` is dense, and is filled by the time that the stream has been waited for."""
    if into.size:
        driver.call("cuMemcpyDtoHAsync", into.ctypes.data, memory.ptr, into.nbytes, stream)


def array_in(memory: Pointer, window: Window) -> Any:
    if isinstance(memory, np.ndarray):  # a number, which stays on the host
        return window.of({window.place: memory})  # type: ignore[arg-type]
    if 0 in window.shape:
        return cupy().ndarray(window.shape, window.dtype)
    return cupy().ndarray(window.shape, window.dtype, memory + window.offset, window.strides)


@immutable(eq=False)
class Copy:
    original: Array  # so that its address stays its own
    pointer: Pointer


class Constants:
    """Copies on the GPU, each made once for each stream that reads it, and kept for as long as something uses it."""

    def __init__(self) -> None:
        self._copies: weakref.WeakValueDictionary[Hashable, Copy] = weakref.WeakValueDictionary()

    def on(self, device: int, arrays: Sequence[Array], make_copy: Callable[[Array], Pointer]) -> list[Copy]:
        """For the current stream alone. The arrays are dense and never change."""
        stream, copies = stream_key(cupy().cuda.get_current_stream().ptr), []
        with COMPILING:
            for array in arrays:
                key = device, stream, array.ctypes.data, array.nbytes
                if (copy := self._copies.get(key)) is None:
                    copy = self._copies[key] = Copy(array, make_copy(array))
                copies.append(copy)
        return copies
