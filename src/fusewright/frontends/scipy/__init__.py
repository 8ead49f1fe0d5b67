"""What some of SciPy's Python functions mean, as handlers like those of `frontends.numpy`.

A module here is named after the subpackage that it serves, and imports it. So it is itself imported only when a program
calls into that subpackage. A handler declares the arguments that it covers, and SciPy runs any other call. SciPy's
ufuncs need no handlers: they are ops, in `ops/special.py`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from fusewright.frontends.numpy.handlers import F, NumberKind, translates
from fusewright.support.records import immutable

SUBPACKAGES = ("ndimage", "signal", "special", "stats")


@immutable
class SciPyRoutine:
    """What a tape records in place of a function, or of a method of one of SciPy's own objects."""

    __name__: str
    function: Callable[..., Any]
    overhead: int
    """What SciPy takes for tiny arrays, in nanoseconds."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


ROUTINES: dict[object, SciPyRoutine] = {}
"""By the Python function behind each."""


def replaces(name: str, overhead: int, numbers: NumberKind = "settings") -> Callable[[F], F]:
    """Register a handler for what has this name inside `scipy`. Its first parameter is the `Context`."""
    function: Any = importlib.import_module("scipy")
    for part in name.split("."):
        function = getattr(function, part)
    routine = SciPyRoutine(f"scipy.{name}", function, overhead)
    ROUTINES[function.__func__ if type(function) is MethodType else function] = routine
    return translates(routine, numbers=numbers, takes_context=True)


def routine_for(function: FunctionType, first: object) -> tuple[SciPyRoutine, int] | None:
    """For a function of SciPy's and its first argument: the routine, and how many arguments that has bound already."""
    subpackage = function.__globals__["__name__"].split(".")[1]
    if subpackage in SUBPACKAGES:
        importlib.import_module(f"{__name__}.{subpackage}")
    if (routine := ROUTINES.get(function)) is None:
        return None
    if type(routine.function) is not MethodType:
        return routine, 0
    return (routine, 1) if type(first) is type(routine.function.__self__) else None
