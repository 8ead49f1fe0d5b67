"""The launch table: a row of 64-bit words for each stage, library call, jump or rolled loop that a run goes through."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fusewright.ir.types import Array, DType

if TYPE_CHECKING:
    from fusewright.ops.calls import Call

HEADER_WORDS, LENGTH_AT = 3, 2
"""A row starts with its code, its number of tasks, and its length. The parameters follow."""

CALL, CALL_IF, JUMP, ROLLED = 0, -1, -2, -3
"""The codes of rows that are no stages.

A call has its number, from 1, in place of tasks. Its parameters are its windows, and a spare word from which a table
can start afresh. That of a `CALL_IF` does nothing unless its first window, a bool, is true.

A jump has its distance in place of tasks. Its parameters are a bool's array, its offset, and the value to jump on.

A rolled loop has its trip count in place of tasks. Its parameters are the length of its body, the number of the body's
words that change, their places, the body, and then those words for each iteration. The body has only stages' rows.
"""

JUMP_WORDS = HEADER_WORDS + 3


class Window(NamedTuple):
    """Part of one of a call's arrays. The offset is from that array's first element."""

    place: int
    dtype: DType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, arrays: Sequence[Array]) -> Array:
        array = arrays[self.place]
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        if array.flags.forc:
            return np.ndarray(self.shape, self.dtype, array, self.offset, self.strides)
        address, is_read_only = array.__array_interface__["data"]
        interface = {"shape": self.shape, "strides": self.strides, "typestr": self.dtype.str, "version": 3}
        return np.asarray(
            SimpleNamespace(__array_interface__={**interface, "data": (address + self.offset, is_read_only)})
        )


class BoundCall(NamedTuple):
    """A step that the plan leaves to a library. It works on views of the memory that the kernels use."""

    op: Call
    operands: tuple[Window, ...]
    results: tuple[Window, ...]

    def __call__(self, arrays: Sequence[Array]) -> None:
        self.op.run([each.of(arrays) for each in self.operands], [each.of(arrays) for each in self.results])


class CallForm(NamedTuple):
    """What a call's row does not say: its op, and the dtype and rank of each window."""

    op: Call
    operands: tuple[tuple[DType, int], ...]
    results: tuple[tuple[DType, int], ...]

    def bound(self, parameters: Sequence[int]) -> BoundCall:
        numbers = iter(parameters)

        def window(dtype: DType, rank: int) -> Window:
            place, offset, *sizes = itertools.islice(numbers, 2 + 2 * rank)
            return Window(place, dtype, offset, tuple(sizes[:rank]), tuple(sizes[rank:]))

        return BoundCall(self.op, *(tuple(itertools.starmap(window, each)) for each in (self.operands, self.results)))


class BoundJump(NamedTuple):
    """Goes on at another row if a bool in one of a call's arrays has a certain value."""

    target: int
    """The word at which that row starts."""
    flag: Window
    when: bool


def written_out(words: Sequence[int]) -> list[int]:
    """The same rows, with each rolled loop's once for each iteration. No jump may cross such a loop."""
    found: list[int] = []
    for _, row in _walk(words):
        if row[0] != ROLLED:
            found += row
            continue
        numbers = iter(row)
        _, trip_count, _, length, changes = itertools.islice(numbers, HEADER_WORDS + 2)
        places, body = list(itertools.islice(numbers, changes)), list(itertools.islice(numbers, length))
        for _ in range(trip_count):
            for place in places:
                body[place] = next(numbers)
            found += body
    return found


def rows(words: Sequence[int], calls: Sequence[CallForm]) -> Iterator[tuple[range, BoundCall | BoundJump | None]]:
    """Where each lies in the table, and what it does unless it is a stage."""
    for start, (code, number, length, *parameters) in _walk(words):
        if code == JUMP:
            place, offset, when = parameters
            action = BoundJump(start + number, Window(place, np.dtype(bool), offset, (), ()), bool(when))
            yield range(start, start + length), action
        else:
            yield range(start, start + length), calls[number - 1].bound(parameters) if code in (CALL, CALL_IF) else None


def _walk(words: Sequence[int]) -> Iterator[tuple[int, Sequence[int]]]:
    """Each row, after the word at which it starts."""
    start = 0
    while start < len(words):
        yield start, (row := words[start : start + words[start + LENGTH_AT]])
        start += len(row)
