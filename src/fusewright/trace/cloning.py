"""Copies of the user's functions that see stand-ins for what they capture. NumPy itself is never patched.

A function is copied only if it needs to be: it reads a captured array, or calls something that would not hand a
traced array back to us, such as `np.asarray`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fusewright.ops.registry import Definition
from fusewright.trace.bytecode import summarize
from fusewright.trace.captures import MISSING, Captures, Inlined, contents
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
        self._scopes = function.__globals__, function.__builtins__  # type: ignore[attr-defined]
        self._replace = replace

    def __missing__(self, name: str) -> Any:
        return self._replace((self._scopes[0] if name in self._scopes[0] else self._scopes[1])[name])


def with_stand_ins(function: Callable[..., Any], captures: Captures, arrays: Mapping[int, Any]) -> Callable[..., Any]:
    """`arrays` holds the stand-in for each captured array, by the array's id."""
    stand_ins = {**_STAND_INS, **arrays}
    needy = _needy(captures, stand_ins)
    clones: dict[FunctionType, FunctionType] = {}

    def replace(value: Any) -> Any:
        if value is np:
            return _NUMPY
        if (inner := _function_in(value)) in needy:
            return clone(inner)
        return stand_ins.get(id(value), value)

    def clone(original: Any) -> FunctionType:
        if original not in clones:
            cells = [cell if contents(cell) is MISSING else _own_cell(cell) for cell in original.__closure__ or ()]
            scope = _Globals(original, replace)
            copy = FunctionType(original.__code__, scope, original.__name__, original.__defaults__, tuple(cells))
            copy.__kwdefaults__, copy.__dict__ = original.__kwdefaults__, original.__dict__
            clones[original] = copy  # before its cells are filled, since it may call itself
            for cell, shared in zip(cells, original.__closure__ or (), strict=True):
                if cell is not shared:
                    cell.cell_contents = replace(shared.cell_contents)
        return clones[original]

    def _own_cell(cell: CellType) -> CellType:
        value = cell.cell_contents
        return CellType() if value is np or id(value) in stand_ins or _function_in(value) in needy else cell

    return replace(function)  # type: ignore[no-any-return]


def _function_in(value: Any) -> FunctionType | None:
    while isinstance(value, Inlined | Definition):
        value = value.__wrapped__ if isinstance(value, Inlined) else value.on_arrays
    return value if type(value) is FunctionType else None


def _needy(captures: Captures, stand_ins: Mapping[int, Any]) -> set[FunctionType]:
    """Functions that read something with a stand-in, and their callers. A copy could not rebind a global."""
    candidates = {each: seen for each, seen in captures.sees.items() if not summarize(each.__code__).rebinds_outside}
    needy: set[FunctionType] = set()
    while found := {
        function
        for function, seen in candidates.items()
        if function not in needy and any(id(value) in stand_ins or _function_in(value) in needy for value in seen)
    }:
        needy |= found
    return needy
