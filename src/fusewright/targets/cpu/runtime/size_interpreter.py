"""The native interpreter of size programs (`targets/sizing/`)."""

from __future__ import annotations

import numpy as np

from fusewright.kernel.builder import BOOL, INT, POINTER, State, Value, greater, lesser, select
from fusewright.targets.cpu.codegen.llvm import Function, Module
from fusewright.targets.cpu.runtime.python_api import array_data
from fusewright.targets.sizing.instructions import (
    BIRTH,
    CAPACITY,
    DEATH,
    END,
    FAILED,
    INSTRUCTION_LENGTH,
    NEXT,
    OFFSET,
    Opcode,
)

_FIELD = np.dtype(np.int32)


def write_size_interpreter(module: Module) -> None:
    """Defines `run_size_program(code, registers, output)`, of ndarrays, by CPython's fast calling convention."""
    module.define("interpret_sizes", _interpret, [POINTER] * 3, INT)
    with module.function("run_size_program", [POINTER, POINTER, INT], POINTER) as f:
        arrays = [array_data(f, f.load_word(f.parameters[1], place, POINTER)) for place in range(3)]
        f.leave(f.call("PyLong_FromLongLong", POINTER, f.call("interpret_sizes", INT, *arrays)))


def _interpret(f: Function, code: Value, registers: Value, output: Value) -> None:
    """Gives the number of words that were emitted, of which it has stored those that there was room for."""

    def field(instruction: Value, place: Value | int) -> Value:
        return f.load(f.advance(instruction, place, _FIELD), _FIELD).cast(INT)

    def step(state: State) -> State:
        instruction, emitted = state
        opcode, result, first, second = (field(instruction, place) for place in range(INSTRUCTION_LENGTH))
        a, b = f.load_word(registers, first), f.load_word(registers, second)
        for kind, compute in _ARITHMETIC.items():
            with f.when(opcode == kind):
                f.store(f.advance(registers, result), compute(f, a, b))
        with f.when(opcode == Opcode.LOAD):
            f.store(f.advance(registers, result), f.load_word(registers, a))
        _fail_if(f, (opcode == Opcode.REQUIRE) & (a < 0))
        with f.when(opcode == Opcode.FIT):
            _fit(f, registers, result, a, second)
        count = select(opcode == Opcode.EMIT, result, 0)
        has_room = emitted + count <= f.load_word(registers, CAPACITY)
        with f.when(has_room & (opcode == Opcode.PATCH)):
            f.store(f.advance(output, emitted - a), b)
        with f.when(has_room), f.each(count) as place:
            word = f.load_word(registers, field(instruction, place + INSTRUCTION_LENGTH))
            f.store(f.advance(output, emitted + place), word)
        distance = select((opcode == Opcode.JUMP_UNLESS_LESS) & (a >= b), result, count)
        return f.advance(instruction, distance + INSTRUCTION_LENGTH, _FIELD), emitted + count

    f.leave(f.loop(lambda state: field(state[0], 0) != Opcode.STOP, step, (code, f.constant(0)))[1])


def _fail_if(f: Function, condition: Value) -> None:
    f.leave_if(condition, f.constant(FAILED))


def _checked(f: Function, operation: str, a: Value, b: Value) -> Value:
    pair = f.emit(INT, 1, f.call_text(f"llvm.s{operation}.with.overflow.i64", "{i64, i1}", (a, b)))
    result, overflows = (f"extractvalue {{i64, i1}} {pair.text}, {place}" for place in range(2))
    _fail_if(f, f.emit(BOOL, 1, overflows))
    return f.emit(INT, 1, result)


def _divide(f: Function, dividend: Value, divisor: Value) -> Value:
    _fail_if(f, divisor <= 0)
    return dividend / divisor - (dividend % divisor < 0).cast(INT)


def _gcd(f: Function, a: Value, b: Value) -> Value:
    return f.loop(lambda pair: pair[1] > 0, lambda pair: (pair[1], pair[0] % pair[1]), (a, b))[0]


_ARITHMETIC = {
    Opcode.ADD: lambda f, a, b: _checked(f, "add", a, b),
    Opcode.SUBTRACT: lambda f, a, b: _checked(f, "sub", a, b),
    Opcode.MULTIPLY: lambda f, a, b: _checked(f, "mul", a, b),
    Opcode.DIVIDE: _divide,
    Opcode.MINIMUM: lambda f, a, b: lesser(a, b),
    Opcode.MAXIMUM: lambda f, a, b: greater(a, b),
    Opcode.LESS: lambda f, a, b: (a < b).cast(INT),
    Opcode.GCD: _gcd,
}


def _fit(f: Function, registers: Value, block: Value, size: Value, head: Value) -> None:
    """The blocks are linked in the order of their offsets. Those that have died are unlinked on the way."""

    def read(register: Value) -> Value:
        return f.load_word(registers, register)

    def write(register: Value, value: Value) -> None:
        f.store(f.advance(registers, register), value)

    def is_dead(other: Value) -> Value:
        return read(other + DEATH) <= read(block + BIRTH)

    def is_in_the_way(state: State) -> Value:
        link, start = state
        other = select(read(link) == 0, block, read(link))  # at the end of the list, any block can be read
        return (read(link) != 0) & (is_dead(other) | (read(other + OFFSET) - start < size))

    def pass_over(state: State) -> State:
        link, start = state
        other = read(link)
        with f.when(has_died := is_dead(other)):
            write(link, read(other + NEXT))
        return select(has_died, link, other + NEXT), select(has_died, start, read(other + END))

    link, start = f.loop(is_in_the_way, pass_over, (head, f.constant(0)))
    write(block + OFFSET, start)
    write(block + END, _checked(f, "add", start, size))
    write(block + NEXT, read(link))
    write(link, block)
