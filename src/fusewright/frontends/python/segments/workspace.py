"""What all the segments of one jitted function share: its compiler, its counts, and what its user has been told.

A call *falls back* if it has left array work to Python and has launched nothing. Only at its end is that known, so
sites note their refusals as they go, and the residual function asks for a verdict if there were any.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any, Protocol

import numpy as np

from fusewright.driver.compiler import Compiler
from fusewright.driver.executable import CacheInfo
from fusewright.driver.pipeline import Options
from fusewright.errors import FallbackWarning, RetraceWarning, SourceLine, UnsupportedError
from fusewright.frontends.numpy.handlers import GraphBreak, unsupported
from fusewright.frontends.python.segments.launching import Executables, TapeBinding
from fusewright.frontends.python.tape.tape import CallSite
from fusewright.frontends.python.trace.known import is_suspendable
from fusewright.frontends.python.trace.recording import Recording, Start
from fusewright.kernel.statements import Nest

FRONT_END = os.path.dirname(os.path.dirname(__file__)) + os.sep
"""A line in this folder is none of the user's."""


class Observer(Protocol):
    """Is told of all that happens in a call, for `explain`."""

    def visiting(self, start: Start) -> None: ...

    def recorded(
        self, start: Start, recording: Recording, binding: TapeBinding | None, failure: UnsupportedError | None
    ) -> None:
        """A recording that has steps, and neither a binding nor a failure, was too small."""

    def launching(self, binding: TapeBinding) -> None: ...

    def looping(self, line: SourceLine) -> None:
        """Now and then, while a nest runs."""

    def captured(self, code: CodeType, loop: ast.stmt, captured: Any, scheduled: Nest | None) -> None:
        """Of a loop, which has no scheduled nest unless it was compiled."""


class _Nesting(threading.local):
    depth = 0
    """How many of its calls are being learned, one inside another."""


class Workspace:
    def __init__(self, function: Callable[..., object], options: Options, is_strict: bool) -> None:
        self.options, self.is_strict = options, is_strict
        self._raises = is_strict
        self.compiler = Compiler(options)
        self.executables = Executables(self.compiler)
        self.package = (getattr(function, "__module__", None) or "").partition(".")[0]
        self.volatile: dict[CallSite, UnsupportedError] = {}
        """The expressions whose values are no longer built into a trace, each with the reason."""
        self.names_cupy = False
        """Whether the function has a name for CuPy, and so means the host where it has NumPy make an array."""
        self.observer: Observer | None = None
        self.calls = 0
        self.direct_calls = np.zeros((), np.int64)
        """Those that the native entry has served, which `calls` leaves out."""
        self.launches = itertools.count()
        """It moves on with each segment that has array work, even one that is too small to be launched."""
        self.refusals: dict[int, dict[object, UnsupportedError]] = {}
        """By thread, and then by text and line: why its call has left array work to Python."""
        self._latest_cause: UnsupportedError | None = None
        code = getattr(function, "__code__", None)
        self.definition = SourceLine(code.co_filename, code.co_firstlineno) if code else _calling_line()
        self.name = getattr(function, "__name__", "the function")
        self._is_suspendable = bool(code and is_suspendable(code))
        self._traced_calls, self._latest_traced, self.has_segments = 0, -1, False
        self._told: set[object] = set()
        self._thread = _Nesting()

    def fresh(self, function: Callable[..., object]) -> Workspace:
        """One that has no segments yet, and shares this one's compiled code."""
        other = Workspace(function, self.options, self.is_strict)
        other.compiler, other.executables, other.volatile = self.compiler, self.executables, dict(self.volatile)
        other.definition = self.definition
        return other

    def cache_info(self) -> CacheInfo:
        direct = int(self.direct_calls)
        hits = self.calls + direct - self._traced_calls if self.has_segments else 0
        return CacheInfo(hits, self._traced_calls, self.compiler.compiles)

    def count_recording(self, is_compiled: bool) -> None:
        self.has_segments |= is_compiled
        if self._latest_traced != self.calls:
            self._traced_calls, self._latest_traced = self._traced_calls + 1, self.calls

    # Falling back

    def begin_learning(self, stack: contextlib.ExitStack) -> None:
        """A call in the learning form, in which every refusal counts, until the stack is closed."""
        stack.callback(setattr, self._thread, "depth", self._thread.depth)
        self._thread.depth += 1
        if self._is_suspendable:
            self.refuse(unsupported("a generator or a coroutine (jit a function that it calls for its array work)"))

    @property
    def is_learning(self) -> bool:
        return self._thread.depth > 0

    @property
    def fallback(self) -> UnsupportedError | None:
        """Of the latest call that fell back."""
        cause = self._latest_cause
        return cause and UnsupportedError(cause.reason, self.users_line(cause.where))

    def refuse(self, cause: UnsupportedError) -> None:
        self.refusals.setdefault(threading.get_ident(), {})[cause.args] = cause

    def conclude(self, launches_before: int, depth: int) -> None:
        """From the `finally` of a residual function. `depth` is 1 in the learning form, and otherwise 0."""
        if self._thread.depth > depth:  # it is recursive, and the outermost call will be judged
            return
        causes = self.refusals.pop(threading.get_ident(), None)
        if not causes or next(self.launches) > launches_before + 1:
            return
        cause, *others = causes.values()
        if others:
            cause = min(cause, *others, key=lambda each: isinstance(each, GraphBreak))  # the first fault, if any
        self._latest_cause = cause
        if not self._raises and self._told.issuperset(causes):
            return
        traceback = getattr(sys.exception(), "__traceback__", None)
        if traceback and traceback.tb_frame is sys._getframe(1):  # it was cut short, and might have compiled more
            return
        self.fall_back(cause)
        self._told.update(causes)  # a later call like this one may note only some of them

    def fall_back(self, cause: UnsupportedError) -> None:
        self._latest_cause, where = cause, self.users_line(cause.where)
        if self._raises and not isinstance(cause, GraphBreak):
            raise UnsupportedError(cause.reason, where)
        self._warn_once(cause.args, FallbackWarning(f"{self.fallback}; {self.name} runs in plain NumPy"), where)

    def users_line(self, where: SourceLine | None) -> SourceLine:
        return where if where and not where.file.startswith(FRONT_END) else self.definition

    def report_slow_loop(self, cause: UnsupportedError) -> None:
        """It is a better reason than those that a segment has given for the same call."""
        if others := self.refusals.get(threading.get_ident()):
            self._told.update(others.keys() - {cause.args})
            self.refusals[threading.get_ident()] = {cause.args: cause, **others}
        where = self.users_line(cause.where)
        message = f"{UnsupportedError(cause.reason, where)}; this loop over elements runs in plain Python"
        self._warn_once(cause.args, FallbackWarning(message), where)

    def report_retracing(self, cause: str, where: SourceLine) -> None:
        warning = RetraceWarning(f"{self.name} keeps being traced: {cause}")
        self._warn_once(RetraceWarning, warning, self.users_line(where))

    def _warn_once(self, key: object, warning: Warning, where: SourceLine) -> None:
        if key not in self._told and not self.observer:
            self._told.add(key)
            warnings.warn_explicit(warning, type(warning), *where)


def _calling_line() -> SourceLine:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(FRONT_END):
        frame = frame.f_back
    return SourceLine(frame.f_code.co_filename, frame.f_lineno)
