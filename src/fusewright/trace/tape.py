"""What is recorded while a function is traced."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple, ParamSpec, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from fusewright.errors import SourceLine, UnsupportedError
from fusewright.ir.graph import Origin
from fusewright.ir.node import Node
from fusewright.support.dag import postorder
from fusewright.trace.sizes import Sizes

P = ParamSpec("P")
R = TypeVar("R")

_OUR_FOLDERS = tuple(os.path.dirname(path) + os.sep for path in (np.__file__, os.path.dirname(__file__)))
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

MOST_OPERATIONS = 20_000

_OUT_OF_PLACE = "a traced value that is used outside its call or its thread"


class Check(NamedTuple):
    """An error that depends on the data: raised after the run, if `failed` came out true."""

    failed: Node
    error: type[Exception]
    message: str


class ScalarStep(NamedTuple):
    """Python's own arithmetic on scalar arguments, repeated for each call."""

    function: Callable[..., Any]
    operands: tuple[tuple[int | None, Any], ...]  # an earlier scalar's number, or None and a constant
    result: Any
    is_guard: bool  # the result must come out the same, and not just of the same type


class Tape:
    def __init__(self) -> None:
        self.sizes = Sizes()
        self.origins: dict[Node, Origin] = {}
        self.checks: list[Check] = []
        self.scalars: list[Any] = []
        self.scalar_steps: list[ScalarStep] = []
        self.scalar_inputs: dict[int, Node] = {}
        self.stand_ins: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.is_reusable = True
        self.refusal: UnsupportedError | None = None
        self.error_state = np.geterr()

    def note(self, node: Node) -> None:
        """Credit new nodes to the user's current line."""
        origin = Origin(users_line())
        for made in postorder([node], lambda each: () if each in self.origins else each.inputs):
            self.origins.setdefault(made, origin)
        if len(self.origins) > MOST_OPERATIONS:
            raise unsupported(f"a trace of more than {MOST_OPERATIONS:,} operations (loops are unrolled)")


ACTIVE: ContextVar[Tape | None] = ContextVar("tape", default=None)


def users_line(frames: Iterable[tuple[FrameType, int]] | None = None) -> SourceLine | None:
    """The innermost line of the traced code that is the user's own, or failing that a library's."""
    found = None
    for frame, line in frames or traceback.walk_stack(sys._getframe(1)):
        path = frame.f_code.co_filename
        if not path.startswith(_OUR_FOLDERS):
            if not is_library(path):
                return SourceLine(path, line)
            found = found or SourceLine(path, line)
        elif found and frame.f_code.co_name == "trace":
            break
    return found


def is_library(path: str) -> bool:
    return f"{os.sep}site-packages{os.sep}" in path or path.startswith((_STANDARD_LIBRARY, "<frozen"))


def unsupported(what: str, where: SourceLine | None = None) -> UnsupportedError:
    """The error to raise. The tape keeps it, so that an `except` in the user's code cannot hide it."""
    error = UnsupportedError(f"cannot compile {what}", where or users_line())
    if tape := ACTIVE.get():
        tape.refusal = tape.refusal or error
    return error


def current_tape() -> Tape:
    if (tape := ACTIVE.get()) is None:
        raise unsupported(_OUT_OF_PLACE)
    return tape


def recording(owner: Tape) -> Tape:
    if ACTIVE.get() is not owner:
        owner.refusal = owner.refusal or unsupported(_OUT_OF_PLACE)
        raise owner.refusal
    return owner


def operation(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a way into the tracer. An error that the user's code may catch holds for this call's values only."""

    @functools.wraps(function)
    def entered(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return function(*arguments, **keywords)
        except Exception:
            if tape := ACTIVE.get():
                tape.is_reusable = False
            raise

    return entered
