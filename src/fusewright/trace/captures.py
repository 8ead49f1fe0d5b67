"""Everything that a function takes from its surroundings: globals, closures, defaults and the functions it calls.

Arrays there become hidden arguments, and all else is guarded by identity. If any of it is not on the allow-list,
no trace of the function is reused: it is traced on every call, and finds its kernels by its graph.
"""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from fusewright.ir.types import Array
from fusewright.ops.registry import Definition
from fusewright.trace.bytecode import Read, summarize
from fusewright.trace.purity import is_fixed
from fusewright.trace.tape import is_library

Reader: TypeAlias = Callable[[], Any]

MISSING = object()
AN_ARRAY = object()
"""Stands for a captured array, which may be another one on each call."""


class Inlined:
    """A callable that tracing looks through, to the function in `__wrapped__`."""

    __wrapped__: Callable[..., Any]


class Captures:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.is_pure = True
        self.numbers: set[float] = set()
        self.sees: dict[FunctionType, list[Any]] = {}
        """The values that each of the user's functions reads."""
        self._guards: list[tuple[Reader, Any]] = []
        self._arrays: list[Reader] = []
        self._package = _package(function)
        self._pending: list[Any] = [function]
        while self._pending:
            self._visit(self._pending.pop())

    def arrays(self) -> list[Array] | None:
        """The captured arrays as they are now, or None if the surroundings have changed otherwise."""
        for read, expected in self._guards:
            if read() is not expected:
                return None
        if not self._arrays:
            return []
        arrays = [read() for read in self._arrays]
        if any(type(array) is not np.ndarray for array in arrays):
            return None
        return arrays if self.is_pure else []

    def _visit(self, value: Any) -> None:
        if isinstance(value, Inlined):
            self._pending.append(value.__wrapped__)
        elif isinstance(value, Definition):
            self._pending += [value.on_arrays] if value.is_composite and not _is_ours(value.on_arrays) else []
        elif type(value) is FunctionType and (_package(value) == self._package or not _is_installed(value)):
            if value not in self.sees:
                self._scan(value)
        elif not is_fixed(value):
            self.is_pure = False

    def _scan(self, function: FunctionType) -> None:
        summary = summarize(function.__code__)
        self.is_pure &= not summary.has_effects
        self.numbers |= summary.numbers
        self.sees[function] = []
        self._guard(functools.partial(getattr, function, "__code__"))
        if defaults := function.__defaults__:
            self._guard(functools.partial(getattr, function, "__defaults__"))
            self._pending += defaults
        for name in function.__kwdefaults__ or ():
            self._pending.append(self._guard(lambda name=name: (function.__kwdefaults__ or {}).get(name, MISSING)))  # type: ignore[misc]
        for read in summary.reads:
            self.sees[function].append(self._follow(function, read))

    def _follow(self, function: FunctionType, read: Read) -> Any:
        """Guard a name and the modules' attributes after it, and return the value at the end."""
        if read.in_closure:
            assert function.__closure__
            reader = functools.partial(contents, function.__closure__[function.__code__.co_freevars.index(read.name)])
        else:
            reader = functools.partial(function.__globals__.get, read.name, MISSING)
        if type(value := reader()) is np.ndarray:
            self._arrays.append(reader)
            return AN_ARRAY
        if self._guard(reader) is MISSING and not read.in_closure:
            value = getattr(builtins, read.name, MISSING)
        attributes = list(read.attributes)
        while attributes and isinstance(value, ModuleType):
            reader = functools.partial(getattr, value, attributes.pop(0), MISSING)
            value = reader() if value is np else self._guard(reader)
        if attributes and not is_fixed(value):  # such as a counter kept on a function
            self.is_pure = False
        self._pending.append(value)
        return value

    def _guard(self, reader: Reader) -> Any:
        value = reader()
        if reader() is value:
            self._guards.append((reader, value))
        else:  # a module that makes its attributes on demand
            self.is_pure = False
        return value


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _package(function: Any) -> str:
    return (getattr(function, "__module__", None) or "").partition(".")[0]


def _is_ours(function: Any) -> bool:
    return _package(function) in ("fusewright", "numpy")


def _is_installed(function: FunctionType) -> bool:
    """Whether it belongs to a library, which tracing runs but does not look into."""
    return _is_ours(function) or is_library(function.__code__.co_filename)
