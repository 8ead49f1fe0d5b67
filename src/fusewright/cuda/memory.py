"""The GPU's memory. It all comes from CuPy's pool, which hands a block out again only to the stream that had it."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fusewright.codegen.host_calls import Window
from fusewright.cuda import driver
from fusewright.ir.types import Array
from fusewright.support.devices import cupy
from fusewright.support.locks import COMPILING

Pointer: TypeAlias = Any
"""A `cupy.cuda.MemoryPointer`, which keeps its block alive."""


def allocate(byte_count: int) -> Pointer:
    try:
        return cupy().cuda.alloc(byte_count)
    except MemoryError as error:  # it keeps CuPy's type, which the caller may be catching
        error.add_note(driver.OUT_OF_MEMORY)
        raise


def upload(array: Array, to: Pointer, stream: int) -> Pointer:
    """The array is dense, and must stay as it is until the stream gets there, unless its memory is pageable."""
    if array.size:
        driver.call("cuMemcpyHtoDAsync", to.ptr, array.ctypes.data, array.nbytes, stream)
    return to


class Mirror:
    """The GPU's copy of one input that the host has. It is made anew when the bytes or the stream change."""

    def __init__(self) -> None:
        self._last: tuple[bytes, int, Pointer] | None = None

    def of(self, array: Array, stream: int) -> Pointer:
        """The place of its first element. The strides stay as they are."""
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        contents, last = bytes((ctypes.c_char * (high - low)).from_address(low)), self._last
        if last is None or last[:2] != (contents, stream):
            last = self._last = (
                contents,
                stream,
                upload(np.frombuffer(contents, np.uint8), allocate(high - low), stream),
            )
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


@dataclass(frozen=True, eq=False)
class Copy:
    original: Array  # so that its address stays its own
    pointer: Pointer


class Constants:
    """Copies on the GPU, each made once and kept for as long as something uses it."""

    def __init__(self) -> None:
        self._copies: weakref.WeakValueDictionary[Hashable, Copy] = weakref.WeakValueDictionary()

    def on(self, device: int, arrays: Sequence[Array]) -> list[Copy]:
        """The arrays are dense and never change."""
        stream, copies = cupy().cuda.get_current_stream().ptr, []
        with COMPILING:
            for array in arrays:
                if (copy := self._copies.get(key := (device, array.ctypes.data, array.nbytes))) is None:
                    copy = self._copies[key] = Copy(array, upload(array, allocate(array.nbytes), stream))
                    driver.call("cuStreamSynchronize", stream)  # other streams will read it
                copies.append(copy)
        return copies
