"""The little of CPython's and NumPy's C APIs that the runtime needs."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.ir.types import DType
from fusewright.kernel.builder import BYTE, POINTER, Value
from fusewright.targets.cpu.codegen.llvm import Function

C_INT: DType = np.dtype(np.int32)

_METH_KEYWORDS, _METH_FASTCALL = 0x03, 0x80
_BASIC_SIZE = 2  # a type's `tp_basicsize`, in words after the header that all objects have


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def python_function(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    """With a prototype of our own, rather than the one that all users of `ctypes.pythonapi` share."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def python_symbols(*names: str) -> dict[str, int]:
    return {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in names}


def capsule_pointer(capsule: object, name: bytes | None) -> int:
    unwrap = python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(unwrap(capsule, name))


def numpy_api() -> Any:
    """NumPy's table of C functions. The places in it are part of its ABI."""
    table = capsule_pointer(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    return ctypes.cast(table, ctypes.POINTER(ctypes.c_void_p))


def array_data(f: Function, array: Value) -> Value:
    """In native code, the address of an ndarray's first element."""
    return f.load(f.advance(array, object.__basicsize__, BYTE), POINTER)


def data_of(f: Function, holder: Value) -> Value:
    """As `array_data`, but also for a NumPy scalar. That is smaller, and has its value in place of the address."""
    place = f.advance(holder, object.__basicsize__, BYTE)
    size = f.load_word(f.advance(f.load_word(place, -1, POINTER), object.__basicsize__, BYTE), _BASIC_SIZE)
    return f.branch(size >= np.ndarray.__basicsize__, lambda: (f.load(place, POINTER),), (place,))[0]


def keep_forever(value: object) -> None:
    python_function("Py_IncRef", None, ctypes.py_object)(value)


def builtin_function(
    name: bytes, address: int, first_argument: object, takes_keywords: bool = False
) -> Callable[..., Any]:
    """Native code as a Python function: a call costs tens of nanoseconds, where one through ctypes costs thousands.

    The code is given a C array of arguments and their number, or if it `takes_keywords` a tuple and a dict or null.
    """
    create = python_function("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return create(ctypes.addressof(_definition(name, address, takes_keywords)), first_argument, None)  # type: ignore[no-any-return]


@functools.cache
def _definition(name: bytes, address: int, takes_keywords: bool) -> _MethodDefinition:
    signature = name + b"(*args, **kwargs)\n--\n\n"
    definition = _MethodDefinition(name, address, _METH_KEYWORDS if takes_keywords else _METH_FASTCALL, signature)
    keep_forever(definition)
    return definition
