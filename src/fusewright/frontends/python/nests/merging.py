"""Merges values that come by several paths, or from a choice such as `max(a, b)`.

Each value has a `Type`, by which it is taken apart into terms and put together again. The paths agree on a type that
covers them all.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusewright.frontends.numpy.handlers import unsupported
from fusewright.frontends.python.nests import storage
from fusewright.frontends.python.nests.values import (
    READ_ONLY,
    ArrayView,
    BoundMethod,
    Cells,
    Iterable,
    Kind,
    ListDisplay,
    NumberList,
    Order,
    Scalar,
    Union,
    Unsigned,
    integer,
    is_complex,
    part_types,
)
from fusewright.frontends.python.nests.writer import LARGEST_COUNT, NestWriter, StartAgain
from fusewright.ir.types import DType
from fusewright.kernel import terms
from fusewright.kernel.builder import BOOL, INT
from fusewright.kernel.statements import Memory
from fusewright.kernel.terms import FALSE, TRUE, ZERO, Term
from fusewright.support.records import immutable

_MOST_OPTIONS = 6


@immutable
class Same:
    """It is this value on every path."""

    value: Any


@immutable
class NumberType:
    kind: Kind


@immutable
class TupleType:
    members: tuple[Type, ...]


@immutable
class UnionType:
    options: tuple[Type, ...]


@immutable
class ViewType:
    """A view that moves about in one storage."""

    storage: Memory | Cells
    axes: tuple[tuple[int, int], ...]
    order: Order
    is_writeable: bool
    extents: tuple[int | None, ...]


@immutable
class PointerType:
    """An array anywhere in memory, by its geometry."""

    dtype: DType
    extents: tuple[int | None, ...]
    order: Order
    is_writeable: bool
    sources: frozenset[Hashable]


@immutable
class CellsType:
    """A tiny array, by its contents."""

    dtype: DType
    extents: tuple[int, ...]
    order: Order
    borrowed: frozenset[Hashable]


@immutable
class ListType:
    """A list, by the number of its buffer."""

    family: Hashable


Type: TypeAlias = Same | ListType | NumberType | TupleType | UnionType | ViewType | PointerType | CellsType


class Merger:
    """For one meeting of paths, at the writer's level. What was made further in does not reach it."""

    def __init__(self, writer: NestWriter) -> None:
        self._writer, self._level = writer, writer.level

    # Types

    def type_of(self, value: Any) -> Type:
        match value:
            case Scalar():
                return NumberType(value.kind)
            case tuple():
                return TupleType(tuple(map(self.type_of, value)))
            case Union():
                return functools.reduce(self.join, map(self.type_of, value.options))
            case ArrayView(storage=kept):
                window = ViewType(
                    kept, value.axes, value.order, value.is_writeable, tuple(x.number for x in value.shape)
                )
                return window if _level_of(kept) <= self._level else self._detached(window)
            case NumberList() | ListDisplay():
                if self._writer.found.need(value, loaded=True, changed=True) or isinstance(value, ListDisplay):
                    raise StartAgain
                return ListType(self._writer.found.family(value.origin))
        if any(level > self._level for level in levels_in(value)):
            raise unsupported("a slice or a method that is made in a branch or a loop, and used after it")
        return Same(value)

    def join(self, a: Type, b: Type) -> Type:
        if a == b:
            return a
        options = list(_options(a))
        for new in _options(b):
            place = next((n for n, each in enumerate(options) if _family(each) == _family(new)), len(options))
            options[place : place + 1] = [self._join_alike(options[place], new) if place < len(options) else new]
        if len(options) > _MOST_OPTIONS:
            raise unsupported("a variable that takes so many types")
        return UnionType(tuple(options)) if len(options) > 1 else options[0]

    def _join_alike(self, a: Any, b: Any) -> Type:
        if a == b:
            return a  # type: ignore[no-any-return]
        if isinstance(a, TupleType):
            return TupleType(tuple(map(self.join, a.members, b.members)))
        if isinstance(a, ListType):
            self._writer.found.families[b.family] = a.family
            raise StartAgain
        if a.order != b.order:
            raise unsupported("a variable whose arrays are in different memory orders")
        extents = tuple(x if x == y else None for x, y in zip(a.extents, b.extents, strict=True))
        if isinstance(a, ViewType) and isinstance(b, ViewType) and replace(a, extents=b.extents) == b:
            return replace(a, extents=extents)
        a, b = (self._detached(each) if isinstance(each, ViewType) else each for each in (a, b))
        if len({isinstance(each, PointerType) and READ_ONLY in each.sources for each in (a, b)}) > 1:
            raise unsupported("a variable that is only sometimes a diagonal")
        if isinstance(a, PointerType) and isinstance(b, PointerType):
            return PointerType(a.dtype, extents, a.order, a.is_writeable and b.is_writeable, a.sources | b.sources)
        if None in extents:
            self._writer.found.spill(*(each.extents for each in (a, b) if isinstance(each, CellsType)))
        borrowed = [each.sources if isinstance(each, PointerType) else each.borrowed for each in (a, b)]
        return CellsType(a.dtype, a.extents, a.order, borrowed[0] | borrowed[1])

    def _detached(self, window: ViewType) -> PointerType | CellsType:
        kept = window.storage
        if isinstance(kept, Memory):
            return PointerType(kept.dtype, window.extents, window.order, window.is_writeable, kept.sources)
        if window.extents != kept.extents:
            self._writer.found.spill(kept.extents)
        return CellsType(kept.dtype, kept.extents, window.order, kept.borrowed)

    # Taking apart

    def split(self, value: Any, kind: Type, references: Mapping[object, int]) -> list[Term]:
        """`references` counts the live views of each storage."""
        if isinstance(kind, UnionType) or isinstance(value, Union):
            cases = value.cases() if isinstance(value, Union) else [(TRUE, value)]
            splits = [(condition, self._split_case(each, kind, references)) for condition, each in cases]
            return _selected(splits)
        match kind:
            case NumberType():
                return list(value.parts)
            case ListType():
                return [value.buffer]
            case TupleType():
                pairs = zip(value, kind.members, strict=True)
                return [term for member, its in pairs for term in self.split(member, its, references)]
            case ViewType():
                return [value.is_whole, *value.starts, *value.shape]
            case PointerType():
                return list(value.geometry(value.storage))
            case CellsType():
                kept = value.storage
                if value.is_whole is not TRUE or (
                    references.get(kept, 1) > 1 if isinstance(kept, Cells) else kept.owner.high >= 0
                ):
                    self._writer.found.spill(kind.extents)  # a copy would lose track of which arrays are the same
                self._writer.borrowed.update((each, kind.extents) for each in kind.borrowed)
                elements = (storage.element(self._writer, value, each) for each in storage.positions(kind.extents))
                return [
                    kept.origin if isinstance(kept, Cells) else kept.owner,
                    *(x for each in elements for x in each.parts),
                ]
        return []

    def _split_case(self, value: Any, kind: Type, references: Mapping[object, int]) -> list[Term]:
        if not isinstance(kind, UnionType):
            return self.split(value, kind, references)
        family = _family(self.type_of(value))
        tag = next(place for place, each in enumerate(kind.options) if _family(each) == family)
        own = dict(zip(_slots(kind.options[tag]), self.split(value, kind.options[tag], references), strict=True))
        return [terms.constant(tag), *(own.get(slot) or _filler(value, slot) for slot in _all_slots(kind))]

    # Putting together

    def build(self, kind: Type, parts: Iterator[Term], name: str) -> Any:
        match kind:
            case Same():
                return kind.value
            case ListType():
                self._writer.held += (buffer := next(parts),)
                return NumberList(kind.family, buffer)
            case NumberType():
                return Scalar(kind.kind, tuple(next(parts) for _ in part_types(kind.kind)))
            case TupleType():
                return tuple(self.build(each, parts, name) for each in kind.members)
            case UnionType():
                return self._build_union(kind, parts, name)
            case ViewType(storage=kept):
                is_whole, *starts = (next(parts) for _ in range(1 + len(kept.shape)))
                shape, starts = _extents(kind.extents, parts), [_trusted(each) for each in starts]
                return ArrayView(
                    kept.dtype, shape, kind.order, kept, tuple(starts), kind.axes, kind.is_writeable, is_whole
                )
            case PointerType():
                address, owner, is_whole = next(parts), next(parts), next(parts)
                shape = _extents(kind.extents, parts)
                memory = Memory(
                    name, kind.dtype, address, shape, tuple(next(parts) for _ in shape), kind.sources, owner
                )
                self._writer.held += (owner,)
                return ArrayView.of(memory, kind.order, kind.is_writeable, is_whole)
            case CellsType():
                origin, count = next(parts), math.prod(kind.extents)
                elements = [self.build(NumberType(kind.dtype.type), parts, name) for _ in range(count)]
                cells = storage.new_cells(self._writer, kind.dtype, kind.extents, kind.order, elements, name)
                cells.origin, cells.borrowed = origin, kind.borrowed
                return ArrayView.of(cells, kind.order)

    def _build_union(self, kind: UnionType, parts: Iterator[Term], name: str) -> Any:
        tag, slots = next(parts), {slot: next(parts) for slot in _all_slots(kind)}
        options = [self.build(each, (slots[slot] for slot in _slots(each)), name) for each in kind.options]
        converted = {slot.dtype: term for slot, term in slots.items() if slot.is_number and slot.dtype.kind == "f"}
        options = [replace(each, converted=converted) if _converts(each) else each for each in options]
        return Union(tag, tuple(options)) if tag.number is None else options[tag.number]


class _UnionSlot(NamedTuple):
    """A term of a union. The real numbers among its options share one for each dtype."""

    dtype: DType
    place: int
    is_number: bool


def _slots(kind: Type) -> list[_UnionSlot]:
    is_number = isinstance(kind, NumberType) and not is_complex(kind.kind)
    return [_UnionSlot(dtype, place, is_number) for place, dtype in enumerate(dtypes_of(kind))]


def _all_slots(kind: UnionType) -> list[_UnionSlot]:
    return list(dict.fromkeys(slot for each in kind.options for slot in _slots(each)))


def dtypes_of(kind: Type) -> list[DType]:
    match kind:
        case NumberType():
            return list(part_types(kind.kind))
        case ListType():
            return [INT]
        case TupleType():
            return [dtype for each in kind.members for dtype in dtypes_of(each)]
        case UnionType():
            return [INT, *(slot.dtype for slot in _all_slots(kind))]
        case ViewType():
            return [BOOL, *[INT] * (len(kind.storage.shape) + len(kind.axes))]
        case PointerType():
            return [INT, INT, BOOL, *[INT] * (2 * len(kind.extents))]
        case CellsType():
            return [INT, *part_types(kind.dtype.type) * math.prod(kind.extents)]
    return []


def _converts(value: Any) -> bool:
    return isinstance(value, Scalar) and not is_complex(value.kind) and value.kind is not Unsigned


def _filler(value: Any, slot: _UnionSlot) -> Term:
    """A float's slot has the number whatever its kind, so that `total += x` is one addition for all the options."""
    if slot.is_number and slot.dtype.kind == "f" and _converts(value):
        source = value.term.cast(np.float64) if value.kind is int else value.term
        return value.converted.get(slot.dtype) or source.cast(slot.dtype)  # type: ignore[no-any-return]
    return terms.constant(0, slot.dtype)


def _options(kind: Type) -> tuple[Type, ...]:
    return kind.options if isinstance(kind, UnionType) else (kind,)


def _family(kind: Type) -> object:
    """Types of one family join into one. Others make a union."""
    match kind:
        case TupleType():
            return tuple, len(kind.members)
        case ListType():
            return list
        case ViewType() | PointerType() | CellsType():
            return np.ndarray, (kind.storage if isinstance(kind, ViewType) else kind).dtype.type, len(kind.extents)
    return kind


def _extents(known: Sequence[int | None], parts: Iterator[Term]) -> tuple[Term, ...]:
    given = [next(parts) for _ in known]
    return tuple(
        terms.bounded(x, 0, LARGEST_COUNT) if n is None else ZERO + n for n, x in zip(known, given, strict=True)
    )


def _trusted(index: Term) -> Term:
    return terms.bounded(index, -LARGEST_COUNT, LARGEST_COUNT)


def _selected(cases: Sequence[tuple[Term, list[Term]]]) -> list[Term]:
    *others, (_, parts) = cases
    for condition, own in reversed(others):
        parts = [terms.select(condition, a, b) for a, b in zip(own, parts, strict=True)]
    return parts


def _level_of(kept: Memory | Cells) -> int:
    return kept.level if isinstance(kept, Cells) else max(x.level for x in (kept.address, *kept.shape, *kept.strides))


def members_of(value: Any) -> Iterator[Any]:
    """Itself, or all that it holds."""
    match value:
        case tuple(members) | ListDisplay(items=members) | Iterable(description=members):
            for each in members:
                yield from members_of(each)
        case Union():
            yield from members_of((integer(value.tag), *value.options))
        case slice():
            yield from members_of((value.start, value.stop, value.step))
        case BoundMethod():
            yield from members_of(value.receiver)
        case _:
            yield value


def levels_in(value: Any) -> Iterator[int]:
    for each in members_of(value):
        if isinstance(each, ArrayView):
            yield from (_level_of(each.storage), *(term.level for term in (each.is_whole, *each.starts, *each.shape)))
        elif isinstance(each, NumberList):
            yield each.buffer.level
        elif isinstance(each, Scalar):
            yield from (term.level for term in (*each.parts, *each.converted.values()))


def references_in(values: Collection[Any]) -> Counter[object]:
    return Counter(each.storage for each in members_of(tuple(values)) if isinstance(each, ArrayView))


def choose(writer: NestWriter, cases: Sequence[tuple[Term, Any]]) -> Any:
    """The value of the first case whose condition holds, with no branch. The last condition is taken to."""
    cases = [each for each in cases[:-1] if each[0] is not FALSE] + [cases[-1]]
    if cases[0][0] is TRUE or all(value is cases[0][1] for _, value in cases):
        return cases[0][1]
    merger, values = Merger(writer), [storage.settled(writer, value) for _, value in cases]
    kind = functools.reduce(merger.join, map(merger.type_of, values))
    references = references_in([*values, *writer.variables.values()])
    splits = [
        (condition, merger.split(each, kind, references)) for (condition, _), each in zip(cases, values, strict=True)
    ]
    parts = _selected(splits)
    return merger.build(kind, iter(parts), "a value")
