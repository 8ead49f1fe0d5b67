"""What a variable stands for while a nest is captured. None, strings, tuples and slices stand for themselves."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from fusewright.ir.types import DType
from fusewright.kernel import terms
from fusewright.kernel.builder import BOOL, INT
from fusewright.kernel.statements import Memory, Register
from fusewright.kernel.terms import FALSE, FLOAT, TRUE, ZERO, Term
from fusewright.support.records import immutable

Kind: TypeAlias = type
"""The type of a number: `int`, `float`, `bool`, `complex`, `Unsigned` or one of NumPy's scalar types."""
Order: TypeAlias = Literal["C", "F"]

UNBOUND = object()
READ_ONLY = "read-only"
"""Among the sources of a memory whose views are so although their base is not, as a diagonal is."""
MOST_CELLS = 36
"""The elements of the largest array that is kept in registers."""


class Unsigned(int):
    """The kind of a Python int whose word is read without a sign, as the state of a 64-bit hash is."""


_MACHINE_TYPES: dict[Kind, DType] = {bool: BOOL, int: INT, Unsigned: INT, float: FLOAT, complex: FLOAT}
NUMPY_KINDS = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQfdFD")


def is_python(kind: Kind) -> bool:
    return kind in _MACHINE_TYPES


def is_complex(kind: Kind) -> bool:
    return issubclass(kind, complex | np.complexfloating)


def is_integer(kind: Kind) -> bool:
    return kind is not bool and issubclass(kind, int | np.integer)


def part_types(kind: Kind) -> tuple[DType, ...]:
    """Of the registers that hold it."""
    dtype = _MACHINE_TYPES.get(kind) or np.dtype(np.empty(0, kind).real.dtype.str)
    return (dtype,) * (1 + is_complex(kind))


@immutable(eq=False)
class Scalar:
    kind: Kind
    parts: tuple[Term, ...]
    """One, or the real and the imaginary."""
    is_exact: Term = TRUE
    """Whether a Python int has not wrapped. That is checked as late as can be, since a mask may make it no matter."""
    converted: Mapping[DType, Term] = field(default_factory=dict)
    """The same number in other dtypes, where that is at hand."""

    @property
    def term(self) -> Term:
        return self.parts[0]


def integer(term: Term | int) -> Scalar:
    return Scalar(int, (ZERO.like(term),))


def boolean(term: Term) -> Scalar:
    return Scalar(bool, (term,))


def literal(number: Any) -> Scalar | None:
    """None unless it is a number that fits in registers."""
    kind = kind_of(number)
    if kind is None:
        return None
    parts = (number.real, number.imag) if is_complex(kind) else (number,)
    return Scalar(kind, tuple(map(terms.constant, parts, part_types(kind))))


def kind_of(number: Any) -> Kind | None:
    kind = type(number)
    if kind is int:
        return int if terms.LEAST <= number <= terms.GREATEST else Unsigned if 0 <= number < 1 << 64 else None
    return kind if kind in _MACHINE_TYPES or kind in NUMPY_KINDS else None


@immutable(eq=False)
class Union:
    """One of several values of different types, as `total` is an int until something has been added to it."""

    tag: Term
    options: tuple[Any, ...]

    def cases(self) -> list[tuple[Term, Any]]:
        return [(terms.equal(self.tag, place), option) for place, option in enumerate(self.options)]


@dataclass(eq=False)
class Cells:
    """A small array of fixed shape, in registers."""

    dtype: DType
    extents: tuple[int, ...]
    order: Order
    variables: list[tuple[Register, ...]]
    """The parts of each element, in C's order."""
    level: int
    borrowed: frozenset[Hashable] = frozenset()
    """The sources of the arrays from outside of which it may be a copy. Neither it nor those may then be written."""
    origin: Term = ZERO
    """If it is negative, the array from outside that it stands for, numbered as a memory's owner is."""

    @property
    def shape(self) -> tuple[Term, ...]:
        return tuple(map(terms.constant, self.extents))


@dataclass(eq=False)
class Array:
    dtype: DType
    shape: tuple[Term, ...]
    order: Order
    """The one that NumPy would give to an elementwise result."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_tiny(self) -> bool:
        return is_tiny(self.shape)


def is_tiny(shape: Sequence[Term]) -> bool:
    return all(each.number is not None for each in shape) and math.prod(x.number for x in shape) <= MOST_CELLS


@dataclass(eq=False)
class ArrayView(Array):
    storage: Memory | Cells
    starts: tuple[Term, ...]
    """The storage's index of its first element."""
    axes: tuple[tuple[int, int], ...]
    """For each of its own: the storage's axis that it moves along, and the step, which may be zero."""
    is_writeable: bool = True
    is_whole: Term = FALSE
    """Whether it is the very object that owns the storage."""

    @classmethod
    def of(cls, storage: Memory | Cells, order: Order, is_writeable: bool = True, is_whole: Term = TRUE) -> ArrayView:
        rank = len(storage.shape)
        axes = tuple((axis, 1) for axis in range(rank))
        return cls(storage.dtype, storage.shape, order, storage, (ZERO,) * rank, axes, is_writeable, is_whole)

    def place(self, indices: Sequence[Term]) -> tuple[Term, ...]:
        """In its storage."""
        place = list(self.starts)
        for index, (axis, step) in zip(indices, self.axes, strict=True):
            place[axis] += index * step
        return tuple(place)

    def geometry(self, memory: Memory) -> tuple[Term, ...]:
        """Its address, owner, wholeness, extents and strides."""
        strides = (memory.strides[axis] * step for axis, step in self.axes)
        return memory.address + memory.offset(self.starts), memory.owner, self.is_whole, *self.shape, *strides


@dataclass(eq=False)
class Lazy(Array):
    """An expression on arrays whose elements are computed where they are used, so that a statement is one loop."""

    element: Callable[[Sequence[Term]], Scalar]
    stores: int
    """How many had been written when it was made. After another, what it reads may have changed."""
    reads: tuple[ArrayView, ...] = ()
    """Each has its shape, and is read only at the position that is being computed."""


@dataclass(eq=False)
class Host:
    """An object from outside, by its number among the nest's inputs. A constant such as a dtype may have none."""

    number: int | None
    value: Any
    """In the call that is being captured."""


@immutable(eq=False)
class BoundMethod:
    receiver: Any
    name: str
    function: Host | None = None
    """If it is written in Python."""


@immutable(eq=False)
class ListDisplay:
    """A list that the nest writes out, such as `[x, y]`, and only reads."""

    items: tuple[Any, ...]
    site: Hashable


@immutable(eq=False)
class NumberList:
    """A list of numbers, or of tuples of them, in a buffer. See `lists`."""

    origin: Hashable
    """The path by which it is reached, or the site that makes it. If it may be one of several, that of any."""
    buffer: Term
    host: Host | None = None
    skipped: Term = ZERO
    """How many items it came with that have not been copied in."""
    given: Memory | None = None
    """If it is never changed, its words, in place of the buffer's."""


@immutable(eq=False)
class Iterable:
    """A `range`, a `zip` or the like. Only a range may be used more than once."""

    description: tuple[Any, ...]
    """As `sequences` has them."""


@immutable(eq=False)
class Generator:
    """A generator expression that is the argument of a call."""

    each: Callable[[Hashable, Callable[[Any], bool]], bool]
    """Writes its loops, given the variable that they carry and what to do with an item."""
