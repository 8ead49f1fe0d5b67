"""Matrix products through cuBLAS. It is called directly, since CuPy's calls cannot be recorded in a CUDA graph."""

from __future__ import annotations

import ctypes
import functools
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from ctypes import c_int, c_longlong, c_void_p
from typing import NamedTuple

import numpy as np

from fusewright.errors import DeviceError
from fusewright.targets.common.table import BoundCall, Window
from fusewright.targets.cuda.codegen.nvrtc import INSTALL
from fusewright.targets.cuda.runtime.driver import OUT_OF_MEMORY

_MATRIX = (c_void_p, c_int, c_int, c_longlong)  # address, dtype, leading dimension, stride of the batch
_SCALED_FACTORS, _SCALED_RESULT = (c_void_p, *_MATRIX, *_MATRIX), (c_void_p, *_MATRIX)  # alpha, A, B; beta, C
_SIGNATURES = {
    "cublasCreate_v2": (c_void_p,),
    "cublasSetMathMode": (c_void_p, c_int),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasGemmStridedBatchedEx": (c_void_p, *[c_int] * 5, *_SCALED_FACTORS, *_SCALED_RESULT, *[c_int] * 3),
}
_DATA_TYPES = {"f": 0, "d": 1, "e": 2, "F": 4, "D": 5}
_IN_FLOAT32, _IN_FLOAT64, _ANY_ALGORITHM, _ALLOCATION_FAILED = 68, 70, -1, 3
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16  # or the parts of a split float16 product may be added in float16
_SUMS = {"e": "f"}
_ZERO_AND_ONE = {char: np.array([0, 1], char) for char in "fdFD"}


class _Matrix(NamedTuple):
    """As cuBLAS sees it, which is column by column."""

    window: Window
    is_transposed: bool
    leading: int


class GemmCall(NamedTuple):
    """`c = a @ b`, as one batched call for each of `starts`, which are the offsets of the three matrices."""

    matrices: tuple[_Matrix, ...]
    extents: tuple[int, int, int]
    batch: int
    batch_strides: tuple[int, ...]
    starts: list[tuple[int, ...]]

    def enqueue(self, addresses: Sequence[int], handle: c_void_p) -> None:
        char = self.matrices[0].window.dtype.char
        numbers, precision = _ZERO_AND_ONE[_SUMS.get(char, char)], _IN_FLOAT64 if char in "dD" else _IN_FLOAT32
        zero, one = numbers.ctypes.data, numbers.ctypes.data + numbers.itemsize
        for start in self.starts:
            a, b, c = (
                (addresses[x.window.place] + x.window.offset + moved, _DATA_TYPES[char], x.leading, stride)
                for x, moved, stride in zip(self.matrices, start, self.batch_strides, strict=True)
            )
            shapes = (*(x.is_transposed for x in self.matrices[:2]), *self.extents)
            rest = (self.batch, precision, _ANY_ALGORITHM)
            _call("cublasGemmStridedBatchedEx", handle, *shapes, one, *a, *b, zero, *c, *rest)


def as_gemm(call: BoundCall) -> GemmCall | None:
    """None if cuBLAS cannot follow the strides."""
    windows = (*call.operands, *call.results)
    shape, itemsize = windows[2].shape, windows[2].dtype.itemsize
    if any(0 in each.shape or any(stride % itemsize for stride in each.strides) for each in windows):
        return None
    *stack, rows = _coalesced([(n, _strides_along(windows, axis - len(shape))) for axis, n in enumerate(shape[:-1])])
    depth, columns = windows[0].shape[-1], shape[-1]
    a, b, c = (each.strides[-2:] for each in windows)
    sides = [
        ((rows[0], rows[1][0]), (depth, a[1])),
        ((depth, b[0]), (columns, b[1])),
        ((rows[0], rows[1][2]), (columns, c[1])),
    ]
    result = _matrix(windows[2], *sides[2])
    is_swapped = result is None or result.is_transposed  # cuBLAS cannot transpose its result, but c.T = b.T @ a.T
    if is_swapped:
        sides = [side[::-1] for side in sides]
    order = (1, 0, 2) if is_swapped else (0, 1, 2)
    matrices = [_matrix(windows[n], *sides[n]) for n in order]
    stack.sort(key=lambda axis: axis[0] * (min(axis[1]) >= 0))
    batch, strides = stack.pop() if stack and min(stack[-1][1]) >= 0 else (1, (0, 0, 0))
    extents = (sides[2][0][0], sides[2][1][0], depth)
    if None in matrices or max(batch, *extents, *(x.leading for x in matrices if x)) >= 2**31:
        return None
    starts = [
        tuple(sum(at * axis[1][n] for at, axis in zip(index, stack, strict=True)) for n in order)
        for index in itertools.product(*(range(extent) for extent, _ in stack))
    ]
    return GemmCall(tuple(filter(None, matrices)), extents, batch, tuple(strides[n] // itemsize for n in order), starts)


_Axis = tuple[int, tuple[int, ...]]  # an extent, and the stride of each matrix


def _strides_along(windows: Sequence[Window], axis: int) -> tuple[int, ...]:
    """The axis counts from the end of the result. The right factor does not move with the rows."""
    moves = (len(x.shape) >= -axis and x.shape[axis] > 1 and (n, axis) != (1, -2) for n, x in enumerate(windows))
    return tuple(x.strides[axis] if does else 0 for x, does in zip(windows, moves, strict=True))


def _coalesced(axes: list[_Axis]) -> list[_Axis]:
    """Coalesce neighbouring axes that walk memory as one. The last, the rows, is always kept."""
    joined = axes[-1:]
    for extent, strides in (each for each in reversed(axes[:-1]) if each[0] > 1):
        inner_extent, inner_strides = joined[0]
        if inner_extent == 1 and not strides[1]:
            joined[0] = extent, strides
        elif inner_extent > 1 and strides == tuple(inner_extent * each for each in inner_strides):
            joined[0] = extent * inner_extent, inner_strides
        else:
            joined.insert(0, (extent, strides))
    return joined


def _matrix(window: Window, rows: tuple[int, int], columns: tuple[int, int]) -> _Matrix | None:
    """Each side is an extent and a stride."""
    itemsize = window.dtype.itemsize
    for is_transposed, (length, step), (count, apart) in ((False, rows, columns), (True, columns, rows)):
        if (length == 1 or step == itemsize) and (count == 1 or apart >= length * itemsize):
            return _Matrix(window, is_transposed, length if count == 1 else apart // itemsize)
    return None


class _ThreadHandle:
    """A thread's handle. It is never destroyed, which would wait for the whole device, but left for the next thread."""

    def __init__(self, device: int) -> None:
        try:
            self.handle = _spare[device].pop()
        except IndexError:
            self.handle = c_void_p()
            _call("cublasCreate_v2", ctypes.byref(self.handle))
            _call("cublasSetMathMode", self.handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)
        weakref.finalize(self, _spare[device].append, self.handle)


_spare: dict[int, list[c_void_p]] = defaultdict(list)
_of_this_thread = threading.local()


def handle_for(device: int, stream: int) -> c_void_p:
    """The device must be the current one."""
    handles: dict[int, _ThreadHandle] = vars(_of_this_thread).setdefault("handles", {})
    handle = (handles.get(device) or handles.setdefault(device, _ThreadHandle(device))).handle
    _call("cublasSetStream_v2", handle, stream)
    return handle


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        raise DeviceError(f"cuBLAS cannot be loaded: {INSTALL} ({str(error).splitlines()[0]})") from None
    for name, parameters in _SIGNATURES.items():
        getattr(library, name).argtypes = parameters
    return library


def _call(name: str, *arguments: object) -> None:
    status = getattr(_library(), name)(*arguments)
    if status == _ALLOCATION_FAILED:
        raise MemoryError(f"{name} failed. {OUT_OF_MEMORY}")
    if status:
        raise DeviceError(f"{name} failed with cuBLAS's status {status}")
