"""How the factors of a narrow product lie in memory, which the layers that pack them and the microkernel agree on.

A panel is rows of 32-bit words, one for each column, as a panel of floats is. But a word holds several factors that
follow each other in depth. So one step of the microkernel takes several elements of a row.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple, TypeAlias

WORD_BYTES = 4


class Grade(IntEnum):
    """Which products of two rows of a panel, whatever unsigned bytes they meet, surely have a sum of 16 bits.

    Without dot products, x86 is the quicker the more of them it can add up before it widens them.
    """

    FOURS = 0
    """Those of half a word, in both rows together."""
    PAIRS = 1
    """Those of half a word."""
    NONE = 2


class Quads(NamedTuple):
    """Rows of bytes times words of four signed bytes. The sums are exact, in int32."""

    is_reduced: bool
    """Whether the panel's bytes lie from -64 to 64, so that all its rows have at least the grade `PAIRS`."""
    is_graded: bool = False
    """If so, a step takes two rows of the panel, and further rows at its end have a byte for the `Grade` of each."""

    @property
    def row_step(self) -> int:
        """The elements of a row that one step takes."""
        return WORD_BYTES * self.panel_step

    @property
    def panel_step(self) -> int:
        """The rows of a panel that one step takes."""
        return 2 if self.is_graded else 1


class Blocks(NamedTuple):
    """Weights that are `(code - zero) * scale`, with a scale and a zero point for each block. The sums are float32.

    A step takes one block: its words of codes, then its scale and perhaps its zero point, as the bits of floats. A
    word's first four codes are the lowest bits of its four bytes, and each further *plane* of four lies above them.
    """

    bits: int
    length: int
    """Of a block, which fills whole words."""
    zero: int | None
    """The zero point of all blocks, unless each has its own."""
    has_byte_rows: bool
    """If so, a block of a row is signed bytes, and then as floats their scale and their sum. Otherwise it is floats."""
    is_signed: bool = False
    """Whether the codes are. Only those of 8 bits can be."""

    @property
    def planes(self) -> int:
        return 8 // self.bits

    @property
    def words(self) -> int:
        return self.length // (self.planes * WORD_BYTES)

    @property
    def row_step(self) -> int:
        return self.length + 2 * WORD_BYTES * self.has_byte_rows

    @property
    def panel_step(self) -> int:
        return self.words + 1 + (self.zero is None)


class Halves(NamedTuple):
    """Panels of bfloat16, which is the upper half of a float32, and is held as a uint16. The sums are float32."""

    are_paired: bool
    """If so, a word has two of them, and the rows are bfloat16 too. If not, there are no words: a panel has one for
    each column, which is widened to meet rows of float32."""

    @property
    def row_step(self) -> int:
        return 2 if self.are_paired else 1

    @property
    def panel_step(self) -> int:
        return 1


Encoding: TypeAlias = Quads | Blocks | Halves
