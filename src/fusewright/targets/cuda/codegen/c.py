"""CUDA C as text: the GPU's `Builder`. Each value is one thread's, and is assigned once unless a loop carries it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from fusewright.ir.types import Array, DType
from fusewright.kernel.builder import BOOL, BYTE, INT, POINTER, FunctionBuilder, LoopBody, Primitive, State, Value

_OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "remainder": "%", "and": "&", "or": "|", "xor": "^",
    "shift_right": ">>", "equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=",
}  # fmt: skip
_WRAPPING = ("add", "subtract", "multiply", "shift_left")


def type_text(dtype: DType) -> str:
    """float16 travels as its bits."""
    named = {"O": "char*", "?": "bool", "e": "u16", "f": "float", "d": "double"}
    return named.get(dtype.char) or f"{dtype.kind}{8 * dtype.itemsize}"


def _number_text(number: float, dtype: DType) -> str:
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype.kind != "f":
        is_plain = 0 <= number < 1 << min(31, 8 * dtype.itemsize - 1)
        return f"{type_text(dtype)}({int(number) if is_plain else hex(int(number) % (1 << 8 * dtype.itemsize))})"
    with np.errstate(over="ignore"):
        rounded = np.array(number, dtype)
    if dtype.itemsize > 2 and np.isfinite(rounded):
        return f"({float(rounded)!r}{'f' * (dtype.itemsize == 4)})"
    pattern = rounded.view(f"u{dtype.itemsize}")
    return f"bits<{type_text(dtype)}>({_number_text(int(pattern), pattern.dtype)})"


class CFunction(FunctionBuilder):
    """The body of one function under construction. `helpers` gathers the tables and functions that it uses, by name."""

    has_fma = True

    def __init__(self, helpers: dict[str, str]) -> None:
        self.helpers = helpers
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._depth, self._names = 1, 0

    def text(self, header: str) -> str:
        return "\n".join([header + " {", *self._prologue, *self._lines, "}", ""])

    # Statements

    def statement(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def fresh(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def emit(self, dtype: DType, text: str) -> Value:
        name = self.fresh("v")
        self.statement(f"{type_text(dtype)} {name} = {text};")
        return Value(self, dtype, name)

    def constant(self, number: float, dtype: DTypeLike = INT) -> Value:
        dtype = np.dtype(dtype)
        return Value(self, dtype, _number_text(number, dtype), number=number)

    def primitive(self, name: Primitive, dtype: DType, *operands: Value) -> Value:
        first, texts = operands[0], [each.text for each in operands]
        if name in _WRAPPING and not first.is_float:
            return self.emit(dtype, f"{name}({', '.join(texts)})")
        if name in _OPERATORS:
            return self.emit(dtype, f" {_OPERATORS[name]} ".join(texts))
        match name:
            case "select":
                return self.emit(dtype, "{} ? {} : {}".format(*texts))
            case "negate":
                return self.emit(dtype, f"-{first.text}")
            case "cast":
                return self.emit(dtype, first.text)
            case "bitcast":
                return self.emit(dtype, f"bits<{type_text(dtype)}>({first.text})")
            case "count_ones":
                return self.emit(dtype, f"__popcll({first.as_unsigned().text})")
        return self.call_library("fabs" if name == "abs" else name, *operands)

    # Calls and tables

    def call_library(self, name: str, *operands: Value) -> Value:
        return self._call(name + "f" * (operands[0].bits == 32), operands)

    def call_outlined(self, body: Callable[..., Value], *operands: Value) -> Value:
        name = f"{body.__name__.strip('_')}_{operands[0].dtype}"
        if name not in self.helpers:
            inner = CFunction(self.helpers)
            parameters = [Value(inner, each.dtype, inner.fresh("p")) for each in operands]
            inner.statement(f"return {body(*parameters).text};")
            listed = ", ".join(f"{type_text(each.dtype)} {each.text}" for each in parameters)
            self.helpers[name] = inner.text(f"__device__ __noinline__ {type_text(operands[0].dtype)} {name}({listed})")
        return self._call(name, operands)

    def _call(self, name: str, operands: State) -> Value:
        return self.emit(operands[0].dtype, f"{name}({', '.join(each.text for each in operands)})")

    def lookup(self, table: Array, index: Value) -> Value:
        words = table.view(f"u{table.itemsize}")
        name = f"table{words.itemsize}_{hashlib.sha256(words.tobytes()).hexdigest()[:16]}"
        self.helpers[name] = f"__device__ const {type_text(words.dtype)} {name}[] = {{{', '.join(map(hex, words))}}};\n"
        return self.emit(words.dtype, f"{name}[{index.text}]").bitcast(table.dtype)

    # Memory

    def advance(self, address: Value, count: Value | int, dtype: DType = BYTE) -> Value:
        distance = self.constant(count) if isinstance(count, int) else count
        return self.emit(POINTER, f"{address.text} + {(distance if dtype == BYTE else distance * dtype.itemsize).text}")

    def load(self, address: Value, dtype: DType) -> Value:
        return self.emit(dtype, f"*({type_text(dtype)}*){address.text}")

    def declare(self, stem: str, declaration: str) -> str:
        """A variable of the whole function. `declaration` has a hole for its name."""
        name = self.fresh(stem)
        with self.prologue():
            self.statement(declaration.format(name) + ";")
        return name

    # Control flow

    @contextmanager
    def prologue(self) -> Iterator[None]:
        saved = self._lines, self._depth
        self._lines, self._depth = self._prologue, 1
        yield
        self._lines, self._depth = saved

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.statement(opening + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.statement("}")

    def copies(self, state: State) -> State:
        return tuple(self.emit(value.dtype, value.text) for value in state)

    def assign(self, variables: State, state: State) -> None:
        """All at once, since a value may be one of the variables."""
        for variable, value in zip(variables, self.copies(state) if state[1:] else state, strict=True):
            self.statement(f"{variable.text} = {value.text};")

    def branch(self, condition: Value, taken: Callable[[], State], otherwise: State = ()) -> State:
        variables = self.copies(otherwise)
        with self.block(f"if ({condition.text})"):
            self.assign(variables, taken())
        return variables

    rarely = branch  # type: ignore[assignment]

    def repeat(self, unfinished: Callable[[State], Value], step: Callable[[State], State], state: State) -> State:
        variables = self.copies(state)
        with self.block("while (true)"):
            self.statement(f"if (!{unfinished(variables).text}) break;")
            self.assign(variables, step(variables))
        return variables

    def count(self, start: Value, stop: Value, stride: int | Value, step: LoopBody, state: State = ()) -> State:
        return self._for(start, stop, stride, step, self.copies(state))

    def unrolled(self, trip_count: int, dtype: DType, step: LoopBody, state: State = ()) -> State:
        """Arrays that are indexed only by such loops stay in registers."""
        variables = self.copies(state)
        self.statement("#pragma unroll")
        return self._for(self.constant(0, dtype), self.constant(trip_count, dtype), 1, step, variables)

    def _for(self, start: Value, stop: Value, stride: int | Value, step: LoopBody, variables: State) -> State:
        n, kind = self.fresh("n"), type_text(start.dtype)
        with self.block(f"for ({kind} {n} = {start.text}; {n} < {stop.text}; {n} += {start.like(stride).text})"):
            self.assign(variables, step(Value(self, start.dtype, n), variables))
        return variables
