"""What a call to a jitted function goes to. No frame of ours may lie between the caller and the user's function.

At first that is the residual function, which is looked up before each call. Once whole calls keep being served by one
segment, it is a native entry that follows that segment's exact programs straight from the positional arguments, and
turns to the residual function only if they miss.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

from fusewright.frontends.python.residual.functions import Functions, Root
from fusewright.frontends.python.segments.exits import GLOBALS
from fusewright.ir.types import Array
from fusewright.support.guard_program import GuardProgram, Slot
from fusewright.support.locks import BOOKKEEPING
from fusewright.targets.cpu.runtime.fast_path import native_entry

CALLS_BETWEEN_LOOKS = 16
"""How often the residual function's callers look for new programs to link."""


class _ThisThread(threading.local):
    runs_uncompiled = False


_this_thread = _ThisThread()
_uncompiled = {"calls": 0}  # in all threads; a guard program reads this more quickly than `_this_thread`


def call_uncompiled(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Every jitted function that this thread calls meanwhile runs as plain Python."""
    outer, _this_thread.runs_uncompiled = _this_thread.runs_uncompiled, True
    with BOOKKEEPING:
        _uncompiled["calls"] += 1
    try:
        return function(*args, **kwargs)
    finally:
        _this_thread.runs_uncompiled = outer
        with BOOKKEEPING:
            _uncompiled["calls"] -= 1


class _LookedUp:
    """An attribute that is computed on each use, until the instance has one of its own."""

    def __get__(self, dispatcher: Dispatcher, owner: type | None = None) -> Callable[..., Any]:
        return dispatcher.residual()


class Dispatcher:
    entry: Any = _LookedUp()

    def __init__(self, function: Callable[..., Any], functions: Functions) -> None:
        self._function, self._root, self.workspace = function, Root(function, functions), functions.workspace
        self._linked: list[GuardProgram] = []
        self._countdown = CALLS_BETWEEN_LOOKS

    def residual(self) -> Callable[..., Any]:
        if _this_thread.runs_uncompiled:
            return self._function
        self.workspace.calls += 1
        self._countdown -= 1
        if self._countdown <= 0:
            self._link()
        return self._root.residual_of(self._root.function)

    def _link(self) -> None:
        function = self._root.function
        code, programs = function.__code__, self._root.whole_call_programs()
        self._countdown = CALLS_BETWEEN_LOOKS if programs else CALLS_BETWEEN_LOOKS**2
        if programs == self._linked or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            return
        counts = range(code.co_argcount - len(function.__defaults__ or ()), code.co_argcount + 1)
        is_callable = len(function.__kwdefaults__ or ()) == code.co_kwonlyargcount and counts.start >= 0
        by_count = {
            code.co_varnames[:count]: [_direct(each, function, count, self.workspace.direct_calls) for each in programs]
            for count in (counts if is_callable else ())
        }
        if by_count and (entry := native_entry(by_count, self.residual)):
            self.entry, self._linked = entry, programs


def _direct(program: GuardProgram, function: FunctionType, count: int, calls: Array) -> GuardProgram:
    """A segment's program, for a call with so many positional arguments and no frame to read the rest from."""
    code, direct = function.__code__, GuardProgram()
    direct.require_item(_uncompiled, "calls", 0)
    direct.require_code(function, code)
    if count < code.co_argcount:
        direct.require_same(direct.call(getattr, function, "__defaults__"), function.__defaults__)
    if code.co_kwonlyargcount:
        direct.require_same(direct.call(getattr, function, "__kwdefaults__"), function.__kwdefaults__)

    def source_of(name: str) -> object:
        if name == GLOBALS:
            return function.__globals__
        if name in code.co_freevars:
            cell = (function.__closure__ or ())[code.co_freevars.index(name)]
            return direct.call(getattr, cell, "cell_contents", misses_on=(ValueError,))
        place = code.co_varnames.index(name)
        if place >= code.co_argcount:
            return direct.call(dict.__getitem__, function.__kwdefaults__, name, misses_on=(KeyError,))
        return direct.variable(name) if place < count else (function.__defaults__ or ())[place - code.co_argcount]

    *steps, exit_and_result = program.steps
    actual: dict[Slot, object] = {x.results[0]: source_of(x.operands[0]) for x in steps if x.name == "variable"}
    rest = GuardProgram(step for step in steps if step.name != "variable")
    rest.count(calls)
    rest.result = exit_and_result.operands[1]
    direct.extend(rest, actual)
    direct.kept = program.kept
    return direct
