"""The instruction set of size programs.

An instruction is four 32-bit numbers: its opcode, the register of its result, and those of its two operands. Registers
hold 64-bit integers. A program fails if its arithmetic overflows.
"""

from enum import IntEnum, auto

INSTRUCTION_LENGTH = 4

ZERO, CAPACITY = 0, 1
"""The first two registers. The second says how many words the output has room for."""

OFFSET, END, NEXT, BIRTH, DEATH = range(5)
"""The registers of a block that `FIT` places, from its first on."""

FAILED = -1
"""What the interpreter gives in place of the number of words."""


class Opcode(IntEnum):
    STOP = 0
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    """Rounds down. It fails unless the divisor is positive."""
    MINIMUM = auto()
    MAXIMUM = auto()
    LESS = auto()
    GCD = auto()
    LOAD = auto()
    """The register whose number the operand holds."""
    REQUIRE = auto()
    """Fails if its operand is negative."""
    JUMP_UNLESS_LESS = auto()
    """In place of a result it has the distance, from the next instruction."""
    EMIT = auto()
    """Appends registers to the output. In place of a result it has their count, and their numbers follow it."""
    PATCH = auto()
    """Overwrites a word of the output. Its operands are how far that is from the end, and the new value."""
    FIT = auto()
    """Puts a block in the first gap among the live ones. Its operands are its size and the head of their list."""
