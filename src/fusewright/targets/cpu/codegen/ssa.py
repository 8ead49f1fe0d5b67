"""The body of an LLVM function as text in SSA form: values, basic blocks, and the control flow between them.

Common subexpressions are shared, and invariant ones hoisted out of loops, as they are written.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fusewright.ir.types import DType, canonical
from fusewright.kernel.builder import BOOL, INT, POINTER, FunctionBuilder, LoopBody, State, Value


@functools.lru_cache(maxsize=256)
def type_text(dtype: DType, lanes: int = 1) -> str:
    """float16 travels as its bits, because not every processor converts it."""
    element = {"O": "ptr", "?": "i1", "f": "float", "d": "double"}.get(canonical(dtype).char)
    element = element or f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def typed(value: Value) -> str:
    return f"{type_text(value.dtype, value.lanes)} {value.text}"


def _number_text(number: float, dtype: DType) -> str:
    if dtype == POINTER:
        return "null"
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype.kind != "f":
        half_range = 1 << (8 * dtype.itemsize - 1)
        return str((int(number) + half_range) % (2 * half_range) - half_range)
    if dtype.itemsize < 8:
        with np.errstate(over="ignore"):
            rounded = dtype.type(number)
        if dtype.itemsize == 2:
            return str(rounded.view(np.int16))
        number = float(rounded)
    return "0x" + struct.pack(">d", number).hex()


def _phi_text(first: Value, first_block: str, second: Value, second_block: str) -> str:
    edges = f"[{first.text}, %{first_block}], [{second.text}, %{second_block}]"
    return f"phi {type_text(first.dtype, first.lanes)} {edges}"


def _weights(taken: int, not_taken: int) -> str:
    return f', !prof !{{!"branch_weights", i32 {taken}, i32 {not_taken}}}'


class _HoistingPoint(NamedTuple):
    preheader: list[str]
    scope: list[str]
    """The one around its loop."""


class _Cursor:
    """Where lines are being written, and what is known there."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self.available: dict[str, str] = {}
        """Pure instructions that dominate this point, and their names."""
        self.scope: list[str] = []
        """Those among them that the innermost scope has added."""
        self.loops: list[_HoistingPoint] = []


class SsaWriter(FunctionBuilder):
    """It knows where an instruction goes. What the instructions are is left to `Function`."""

    def __init__(self) -> None:
        self._block = "entry"
        self._prologue: list[str] = []
        self._here = _Cursor([])
        self._asides: list[str] = []
        self._names = 0
        self._depths: dict[str, int] = {}  # how many loops are around each value's definition

    def lines(self, ending: str) -> list[str]:
        """`ending` closes the block that is open."""
        return ["entry:", *self._prologue, *self._here.lines, ending, *self._asides]

    def statement(self, text: str) -> None:
        self._here.lines.append(text)

    def emit(self, dtype: DType, lanes: int, text: str) -> Value:
        self._names += 1
        name, here = f"%v{self._names}", self._here
        here.lines.append(f"{name} = {text}")
        self._depths[name] = len(here.loops)
        return Value(self, dtype, name, lanes)

    def _pure(self, dtype: DType, lanes: int, text: str, *operands: Value) -> Value:
        """Emit an instruction unless an equal one dominates it (CSE), so that sine and cosine share their work.

        If its `operands` are given, it goes ahead of all the loops that leave them alone (LICM).
        """
        here = self._here
        if not (name := here.available.get(text)):
            depth = max([self._depths.get(each.text, 0) for each in operands]) if operands else len(here.loops)
            lines, scope = here.loops[depth] if depth < len(here.loops) else (here.lines, here.scope)
            self._names += 1
            name = here.available[text] = f"%v{self._names}"
            self._depths[name] = depth
            lines.append(f"{name} = {text}")
            scope.append(text)
        return Value(self, dtype, name, lanes)

    def label(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def constant(self, number: float, dtype: DTypeLike = INT) -> Value:
        if dtype is INT and type(number) is int and abs(number) < 1 << 63:  # as most are
            return Value(self, INT, str(number), 1, number)
        dtype = np.dtype(dtype)
        return Value(self, dtype, _number_text(number, dtype), number=number)

    @contextmanager
    def prologue(self) -> Iterator[None]:
        saved, self._here = self._here, _Cursor(self._prologue)
        yield
        self._here = saved

    def spread(self, value: Value, lanes: int) -> Value:
        """A one-lane value repeated in every lane."""
        if value.lanes == lanes:
            return value
        assert value.lanes == 1
        if value.number is not None:
            return Value(self, value.dtype, f"splat ({typed(value)})", lanes, value.number)
        dtype, kind = value.dtype, type_text(value.dtype, lanes)
        first = self._pure(dtype, lanes, f"insertelement {kind} poison, {typed(value)}, i32 0", value)
        mask = f"<{lanes} x i32> zeroinitializer"
        return self._pure(dtype, lanes, f"shufflevector {typed(first)}, {kind} poison, {mask}", first)

    # Control flow

    def leave(self, value: Value | None = None) -> None:
        """Return from the function."""
        self.statement("ret void" if value is None else f"ret {typed(value)}")
        self.begin(self.label("unreached"))

    def leave_if(self, condition: Value, value: Value | None = None) -> None:
        with self.when(condition):
            self.leave(value)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, after = self.label("then"), self.label("after")
        self.statement(f"br {typed(condition)}, label %{then}, label %{after}")
        with self._conditional(then):
            yield
        self.jump(after)
        self.begin(after)

    def branch(self, condition: Value, taken: Callable[[], State], otherwise: State, *, rare: bool = False) -> State:
        """`taken() if condition else otherwise`; the two agree in dtypes and lanes."""
        if condition.number is not None:
            return taken() if condition.number else otherwise
        origin, then, after = self._block, self.label("then"), self.label("after")
        weights = _weights(1, 2000) if rare else ""
        self.statement(f"br {typed(condition)}, label %{then}, label %{after}{weights}")
        with self._conditional(then):
            results = [self.spread(new, old.lanes) for new, old in zip(taken(), otherwise, strict=True)]
        end = self.jump(after)
        self.begin(after)
        return tuple(
            self.emit(old.dtype, old.lanes, _phi_text(old, origin, new, end))
            for old, new in zip(otherwise, results, strict=True)
        )

    def loop(self, goes_on: Callable[[State], Value], step: Callable[[State], State], state: State) -> State:
        """`while goes_on(state): state = step(state)`."""
        with self._looping(goes_on, state) as (current, following):
            following += step(current)
        return current

    @contextmanager
    def _looping(self, goes_on: Callable[[State], Value], state: State) -> Iterator[tuple[State, list[Value]]]:
        """Gives the state of an iteration, and a list in which the body puts that of the next."""
        head, body, after = self.label("head"), self.label("body"), self.label("after")
        here, origin, following = self._here, self.jump(head), list[Value]()
        entering = len(here.lines) - 1
        here.loops.append(_HoistingPoint([], here.scope))
        self.begin(head)
        first_phi = len(here.lines)
        current = tuple(self.emit(value.dtype, value.lanes, "") for value in state)  # completed below
        self.statement(f"br {typed(goes_on(current))}, label %{body}, label %{after}")
        with self._conditional(body):
            yield current, following
            following = [self.spread(new, old.lanes) for new, old in zip(following, state, strict=True)]
        end = self.jump(head)
        for line, (old, new) in enumerate(zip(state, following, strict=True), first_phi):
            here.lines[line] += _phi_text(old, origin, new, end)
        here.lines[entering] = "\n".join([*here.loops.pop().preheader, here.lines[entering]])
        self.begin(after)

    def count(self, start: Value, stop: Value, stride: int, step: LoopBody, state: State = ()) -> State:
        def advance(carried: State) -> State:
            following = step(carried[0], carried[1:])
            return self.emit(INT, 1, f"add nsw {typed(carried[0])}, {stride}"), *following

        return self.loop(lambda carried: carried[0] < stop, advance, (start, *state))[1:]

    @contextmanager
    def each(self, stop: Value | int) -> Iterator[Value]:
        """`for index in range(stop)`, for a body that carries nothing from one iteration to the next."""
        with self._looping(lambda state: state[0] < stop, (self.constant(0),)) as ((index,), following):
            yield index
            following.append(index + 1)

    # Unstructured control flow

    def begin(self, block: str) -> None:
        self.statement(f"{block}:")
        self._block = block

    @contextmanager
    def _conditional(self, block: str) -> Iterator[None]:
        self.begin(block)
        with self.scope():
            yield

    @contextmanager
    def scope(self) -> Iterator[None]:
        """For code that may be skipped: what it computes is forgotten afterwards."""
        here = self._here
        outer, here.scope = here.scope, []
        yield
        for text in here.scope:
            del here.available[text]
        here.scope = outer

    @contextmanager
    def aside(self) -> Iterator[str]:
        """Write a block that is only jumped to, out of line, and give its label. It must not fall through."""
        saved, self._here = (self._here, self._block), _Cursor([])
        self.begin(label := self.label("aside"))
        yield label
        self._asides += [*self._here.lines, "unreachable"]
        self._here, self._block = saved

    def jump(self, block: str) -> str:
        """End the current block with a jump, and return its name."""
        self.statement(f"br label %{block}")
        return self._block

    def jump_if(self, condition: Value, block: str, *, rare: bool = False, likely: bool = False) -> None:
        following = self.label("next")
        weights = _weights(1, 2000) if rare else _weights(2000, 1) if likely else ""
        self.statement(f"br {typed(condition)}, label %{block}, label %{following}{weights}")
        self.begin(following)
