"""What a function's code reads from outside itself, and whether it writes there."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_WRITES_OUTSIDE = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME", "LOAD_BUILD_CLASS"}


class Read(NamedTuple):
    """A global or a closure variable, and the attributes that are at once read from it."""

    name: str
    in_closure: bool
    attributes: tuple[str, ...]


class Summary(NamedTuple):
    reads: tuple[Read, ...]
    has_effects: bool
    rebinds_outside: bool
    numbers: frozenset[float]
    """The numbers that the source spells out."""


@functools.lru_cache(maxsize=1024)
def summarize(code: CodeType) -> Summary:
    reads: dict[Read, None] = {}
    has_effects = rebinds = False
    numbers: set[float] = set()
    for each, closure in _nested(code, frozenset(code.co_freevars)):
        instructions = [one for one in dis.get_instructions(each) if one.opname != "EXTENDED_ARG"]
        for place, instruction in enumerate(instructions):
            name, argument = instruction.opname, instruction.argval
            in_closure = name.endswith("DEREF") and argument in closure
            if name in ("LOAD_GLOBAL", "LOAD_NAME") or (in_closure and name.startswith("LOAD")):
                reads[Read(argument, in_closure, tuple(_attributes(instructions, place + 1)))] = None
            elif in_closure or name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                rebinds = True
            elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
                numbers.update(_numbers(argument))
            has_effects |= name in _WRITES_OUTSIDE or (name.startswith("LOAD") and argument in ("tofile", "dump"))
    return Summary(tuple(reads), has_effects or rebinds, rebinds, frozenset(numbers))


def _nested(code: CodeType, closure: frozenset[str]) -> Iterator[tuple[CodeType, frozenset[str]]]:
    """The code and that of its lambdas and inner functions, each with the outer closure's names that it sees."""
    yield code, closure
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant, closure.intersection(constant.co_freevars))


def _attributes(instructions: list[dis.Instruction], place: int) -> Iterator[str]:
    # Where branches join, as in `(a if c else b).x`, the attribute is not of this value alone.
    while instructions[place].opname in ("LOAD_ATTR", "LOAD_METHOD") and not instructions[place].is_jump_target:
        yield instructions[place].argval
        place += 1


def _numbers(constant: Any) -> Iterator[float]:
    if isinstance(constant, tuple):
        for item in constant:
            yield from _numbers(item)
    elif isinstance(constant, int | float):
        yield constant
