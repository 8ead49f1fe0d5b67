"""Exact sets of array elements, at a cost that does not depend on the extents.

This is a whole algebra, tested against brute force, of which the passes use a part, through `overlap`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field
from typing import TypeAlias

from fusewright.support.records import immutable

Box: TypeAlias = tuple[range, ...]
"""One range per axis, each with a positive step. The box of rank 0 holds one element."""

MAX_BOXES = 150
MAX_STEPS = 1000


class TooIntricate(Exception):
    """The exact answer needs more than `MAX_BOXES` boxes or `MAX_STEPS` steps. The caller must assume the worst."""


class Budget:
    """The steps that one operation has left."""

    def __init__(self) -> None:
        self.left = MAX_STEPS

    def spend(self, steps: int = 1) -> None:
        self.left -= steps
        if self.left < 0:
            raise TooIntricate(f"more than {MAX_STEPS} steps")


class Region:
    """An immutable union of disjoint, non-empty boxes: merged, but not canonical. Comparisons are between sets.

    The empty region, `Region()`, belongs to every rank.
    """

    __slots__ = ("boxes",)

    def __init__(self, *boxes: Box) -> None:
        """The boxes may overlap or be empty."""
        if any(axis.step < 0 for box in boxes for axis in box) or len(set(map(len, boxes))) > 1:
            raise ValueError(f"boxes need one rank and positive steps: {boxes}")
        budget = Budget()
        disjoint: list[Box] = []
        for box in sorted(filter(all, boxes), key=_size, reverse=True):
            disjoint = _capped(disjoint + _without([box], disjoint, budget))
        self.boxes: tuple[Box, ...] = _merged(disjoint)

    @classmethod
    def whole(cls, shape: Iterable[int]) -> Region:
        return cls(tuple(map(range, shape)))

    @classmethod
    def _of_disjoint(cls, boxes: Iterable[Box]) -> Region:
        region = cls()
        region.boxes = _merged(_capped(list(boxes)))
        return region

    @property
    def size(self) -> int:
        return sum(map(_size, self.boxes))

    def cut(self, coordinates: Sequence[Iterable[int]]) -> list[Box]:
        """The boxes, divided just before each of the coordinates given for each axis."""
        edges = [sorted(along) for along in coordinates]
        cells = (itertools.product(*(_cut(*pair) for pair in zip(box, edges, strict=True))) for box in self.boxes)
        return _capped(list(itertools.islice(itertools.chain.from_iterable(cells), MAX_BOXES + 1)))

    def __and__(self, other: Region) -> Region:
        return Region._of_disjoint(self._shared(other))

    def __sub__(self, other: Region) -> Region:
        return Region._of_disjoint(_without(list(self.boxes), other.boxes, Budget()))

    def __or__(self, other: Region) -> Region:
        return self if other <= self else other if self <= other else Region(*self.boxes, *other.boxes)

    def __le__(self, other: Region) -> bool:
        return self.size <= other.size and sum(map(_size, self._shared(other))) == self.size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Region) and self.size == other.size and (self.boxes == other.boxes or self <= other)

    def __hash__(self) -> int:
        return hash(self.size)

    def __bool__(self) -> bool:
        return bool(self.boxes)

    def __repr__(self) -> str:
        return f"Region({', '.join(map(str, self.boxes))})"

    def _shared(self, other: Region) -> Iterator[Box]:
        budget = Budget()
        overlaps = (_common(a, b, budget) for a, b in itertools.product(self.boxes, other.boxes))
        return (box for box in overlaps if box is not None)


@immutable
class RegionAccess:
    """The elements that something reads and those that it writes."""

    read: Region = field(default_factory=Region)
    written: Region = field(default_factory=Region)

    def __or__(self, other: RegionAccess) -> RegionAccess:
        return RegionAccess(self.read | other.read, self.written | other.written)


def flat_index(box: Box, point: Sequence[int]) -> int:
    """The place of `point` among the elements of `box`, in row-major order."""
    return sum(axis.index(at) * _size(box[k + 1 :]) for k, (axis, at) in enumerate(zip(box, point, strict=True)))


def point_at(box: Box, flat: int) -> tuple[int, ...]:
    """The inverse of `flat_index`."""
    if not 0 <= flat < _size(box):
        raise IndexError(f"{box} has no element {flat}")
    return tuple(axis[flat // _size(box[k + 1 :]) % len(axis)] for k, axis in enumerate(box))


def intersect(a: range, b: range) -> range:
    """The members of both, by the Chinese remainder theorem."""
    divisor = math.gcd(a.step, b.step)
    if (b.start - a.start) % divisor:
        return range(0)
    period = b.step // divisor
    member = a.start + a.step * ((b.start - a.start) // divisor) * pow(a.step // divisor, -1, period)
    low, step = max(a.start, b.start), a.step * period
    return range(low + (member - low) % step, min(a.stop, b.stop), step)


def _cut(axis: range, edges: Sequence[int]) -> list[range]:
    parts = (intersect(axis, range(*ends)) for ends in itertools.pairwise((axis.start, *edges, axis.stop)))
    return [part for part in parts if part]


def _gaps(axis: range, part: range) -> Iterator[range]:
    """What a non-empty part leaves of a range."""
    first, last = axis.index(part[0]), axis.index(part[-1])
    yield from (axis[:first], axis[last + 1 :])
    stride = part.step // axis.step
    if stride < len(part):  # the residue classes that the part skips are fewer than the runs between its members
        yield from (axis[first + residue : last : stride] for residue in range(1, stride))
    else:
        yield from (axis[at + 1 : at + stride] for at in range(first, last, stride))


def _common(a: Box, b: Box, budget: Budget) -> Box | None:
    if len(a) != len(b):
        raise ValueError(f"regions of ranks {len(a)} and {len(b)}")
    for k, axis in enumerate(a):
        if axis.start >= b[k].stop or b[k].start >= axis.stop:
            return None
    budget.spend()
    common = tuple(map(intersect, a, b))
    return common if all(common) else None


def _without(boxes: list[Box], holes: Iterable[Box], budget: Budget) -> list[Box]:
    for hole in holes:
        kept = []
        for box in boxes:
            common = _common(box, hole, budget)
            if common is None:
                kept.append(box)
                continue
            for k, part in enumerate(common):
                for gap in filter(None, _gaps(box[k], part)):
                    budget.spend()
                    kept.append((*common[:k], gap, *box[k + 1 :]))
        boxes = _capped(kept)
    return boxes


def _merged(boxes: list[Box]) -> tuple[Box, ...]:
    """Disjoint boxes merge when they fill their hull. Try them all, then those that line up along each axis."""
    before = None
    while len(boxes) > 1 and len(boxes) != before:
        before, boxes = len(boxes), _joined(boxes)
        for k in reversed(range(len(boxes[0]))):
            lines: dict[Box, list[Box]] = {}
            for box in sorted(boxes, key=lambda box: box[k].start):
                lines.setdefault(box[:k] + box[k + 1 :], []).append(box)
            boxes = []
            for first, *others in map(_joined, lines.values()):
                boxes.append(first)
                for box in others:
                    boxes[-1:] = _joined([boxes[-1], box])
    return tuple(boxes)


def _joined(boxes: list[Box]) -> list[Box]:
    """One box in place of several, if they fill their hull."""
    hull = _hull(boxes) if len(boxes) > 1 else None
    return [hull] if hull and _size(hull) == sum(map(_size, boxes)) else boxes


def _hull(boxes: Sequence[Box]) -> Box:
    """The smallest box, of any steps, that holds all of these."""
    hull = []
    for axes in zip(*boxes, strict=True):
        low = min(axis.start for axis in axes)
        step = math.gcd(*(member - low for axis in axes for member in axis[:2]))
        hull.append(range(low, max(axis[-1] for axis in axes) + 1, step or 1))
    return tuple(hull)


def _size(box: Box) -> int:
    return math.prod(map(len, box))


def _capped(boxes: list[Box]) -> list[Box]:
    """The same boxes, unless there are too many."""
    if len(boxes) > MAX_BOXES:
        raise TooIntricate(f"more than {MAX_BOXES} boxes")
    return boxes
