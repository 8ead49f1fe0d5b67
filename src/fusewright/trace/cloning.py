"""Copies of the user's functions that see stand-ins for what they capture. NumPy itself is never patched.

A function is copied only if it needs to be: it reads a captured array, or calls something that would not hand a
traced array back to us, such as `np.asarray`.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fusewright.ops.registry import Definition
from fusewright.trace.bytecode import summarize
from fusewright.trace.captures import AN_ARRAY, Captures, Inlined, contents
from fusewright.trace.copies import CONVERSIONS
from fusewright.trace.proxy import is_traced
from fusewright.trace.scalars import ScalarArgument


class _Numpy(ModuleType):
    def __getattr__(self, name: str) -> Any:
        value = getattr(np, name)
        return _STAND_INS.get(id(value), value)


class _TypeOf(type):
    def __call__(cls, *arguments: Any) -> Any:
        is_stand_in = len(arguments) == 1 and (is_traced(arguments[0]) or type(arguments[0]) is ScalarArgument)
        return arguments[0].__class__ if is_stand_in else type(*arguments)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)


class _Type(metaclass=_TypeOf):
    """`type`, answering for a stand-in as for what it stands for."""


_STAND_INS: dict[int, Any] = {id(function): ours for function, ours in CONVERSIONS.items()} | {id(type): _Type}
_NUMPY = _Numpy("numpy")


class _Globals(dict[str, Any]):
    """A live view of a module's globals."""

    def __init__(self, function: FunctionType, replace: Callable[[Any], Any]) -> None:
        super().__init__({key: value for key, value in function.__globals__.items() if key.startswith("__")})
        self._scopes = function.__globals__, vars(builtins)
        self._replace = replace

    def __missing__(self, name: str) -> Any:
        return self._replace((self._scopes[0] if name in self._scopes[0] else self._scopes[1])[name])


def with_stand_ins(function: Callable[..., Any], captures: Captures, arrays: Mapping[int, Any]) -> Any:
    """`arrays` holds the stand-in for each captured array, by the array's id."""
    return _Cloner(captures, arrays).replace(function)


class _Cloner:
    def __init__(self, captures: Captures, arrays: Mapping[int, Any]) -> None:
        self._stand_ins = {**_STAND_INS, **arrays}
        self._needy = _needy(captures)
        self._clones: dict[FunctionType, FunctionType] = {}

    def replace(self, value: Any) -> Any:
        if value is np:
            return _NUMPY
        if (inner := _function_in(value)) and inner in self._needy:
            return self._clones.get(inner) or self._clone(inner)
        return self._stand_ins.get(id(value), value)

    def _clone(self, original: FunctionType) -> FunctionType:
        shared_cells = original.__closure__ or ()
        cells = tuple(CellType() if self._is_replaced(contents(cell)) else cell for cell in shared_cells)
        scope = _Globals(original, self.replace)
        clone = FunctionType(original.__code__, scope, original.__name__, original.__defaults__, cells)
        clone.__kwdefaults__, clone.__dict__ = original.__kwdefaults__, original.__dict__
        self._clones[original] = clone  # before its cells are filled, since it may call itself
        for cell, shared in zip(cells, shared_cells, strict=True):
            if cell is not shared:
                cell.cell_contents = self.replace(shared.cell_contents)
        return clone

    def _is_replaced(self, value: Any) -> bool:
        return value is np or id(value) in self._stand_ins or _function_in(value) in self._needy


def _function_in(value: Any) -> FunctionType | None:
    while isinstance(value, Inlined | Definition):
        value = value.__wrapped__ if isinstance(value, Inlined) else value.on_arrays
    return value if type(value) is FunctionType else None


def _needy(captures: Captures) -> set[FunctionType]:
    """Functions that read something with a stand-in, and their callers. A copy could not rebind a global."""
    candidates = {each: seen for each, seen in captures.sees.items() if not summarize(each.__code__).rebinds_outside}
    needy: set[FunctionType] = set()

    def has_stand_in(value: Any) -> bool:
        return (value is AN_ARRAY and captures.is_pure) or id(value) in _STAND_INS or _function_in(value) in needy

    while found := {each for each, seen in candidates.items() if any(map(has_stand_in, seen))} - needy:
        needy |= found
    return needy
