"""Lists of numbers, or of tuples of numbers. One from outside is copied in, and written back when the nest ends.

A list's buffer has its length, and then a row of words for each item: for each member, which of its column's kinds it
has, and its bits. A list that is only appended to is not copied in.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusewright.frontends.numpy.handlers import unsupported
from fusewright.frontends.python.nests import arrays, numbers, storage
from fusewright.frontends.python.nests.values import (
    NUMPY_KINDS,
    Host,
    Kind,
    NumberList,
    Scalar,
    Union,
    integer,
    is_complex,
    is_python,
    part_types,
)
from fusewright.frontends.python.nests.writer import LARGEST_COUNT, NestWriter, StartAgain
from fusewright.ir.types import Array
from fusewright.kernel import terms
from fusewright.kernel.builder import INT
from fusewright.kernel.statements import Memory
from fusewright.kernel.terms import FLOAT, ONE, ZERO, Term
from fusewright.support.records import immutable

_KINDS = frozenset(each for each in (*NUMPY_KINDS, int, float, bool) if not is_complex(each))


@immutable
class Format:
    columns: tuple[tuple[Kind, ...], ...]
    of_tuples: bool

    @property
    def width(self) -> int:
        return 2 * len(self.columns)

    def packed(self, items: list[Any]) -> Array | None:
        """None unless they all fit it."""
        members = _columns_of(items)
        if items and (
            members is None or (len(members), type(items[0]) is tuple) != (len(self.columns), self.of_tuples)
        ):
            return None
        packed = np.full(1 + len(items) * self.width, len(items), np.int64)
        rows = packed[1:].reshape(len(items), self.width)
        for place, (values, kinds) in enumerate(zip(members or (), self.columns, strict=False)):
            present = set(map(type, values))
            if not present <= set(kinds):
                return None
            for kind in present:
                where: Any = [type(each) is kind for each in values] if len(present) > 1 else slice(None)
                chosen = [each for each in values if type(each) is kind] if len(present) > 1 else values
                try:
                    words = np.array(chosen, part_types(kind)[0]).astype(_word_type(kind))
                except OverflowError:
                    return None
                rows[where, 2 * place], rows[where, 2 * place + 1] = kinds.index(kind), words.view(np.int64)
        return packed

    def update(self, items: list[Any], rows: Array, packed: Array | None) -> None:
        """Store what differs from the `packed` words that the nest began with, or without those, append."""
        if packed is None:
            return items.extend(self.unpacked(rows))
        old = packed[1:].reshape(packed[0], self.width)
        common = min(len(old), len(rows))
        changed = np.flatnonzero((old[:common] != rows[:common]).any(axis=1))
        for place, value in zip(changed.tolist(), self.unpacked(rows[changed]), strict=True):
            items[place] = value
        items[common : max(len(old), len(rows))] = self.unpacked(rows[common:])
        return None

    def unpacked(self, rows: Array) -> list[Any]:
        members = []
        for place, kinds in enumerate(self.columns):
            tags, words = rows[:, 2 * place], rows[:, 2 * place + 1]
            column: list[Any] = []
            starts = np.flatnonzero(np.diff(tags, prepend=-1)).tolist()  # of the runs of one kind
            for start, end in itertools.pairwise([*starts, len(rows)]):
                kind = kinds[tags[start]]
                typed = words[start:end].view(_word_type(kind)).astype(part_types(kind)[0])
                column += typed.tolist() if is_python(kind) else typed.flat
            members.append(column)
        return list(zip(*members, strict=True)) if self.of_tuples else members[0] if members else []


def _word_type(kind: Kind) -> Any:
    return FLOAT if part_types(kind)[0].kind == "f" else INT


def _columns_of(items: list[Any]) -> list[Sequence[Any]] | None:
    if not items or type(items[0]) is not tuple:
        return [items] if items else []
    is_regular = all(type(each) is tuple and len(each) == len(items[0]) for each in items)
    return list(zip(*items, strict=True)) if is_regular else None


def format_of(writer: NestWriter, origin: Hashable) -> Format:
    family = writer.found.family(origin)
    return Format(tuple(writer.found.columns.get(family, ())), family in writer.found.of_tuples)


def is_loaded(writer: NestWriter, origin: Hashable) -> bool:
    return writer.found.family(origin) in writer.found.loaded


def is_changed(writer: NestWriter, origin: Hashable) -> bool:
    return writer.found.family(origin) in writer.found.changed


def _need(writer: NestWriter, items: Any, loaded: bool = False, changed: bool = False) -> None:
    if writer.found.need(items, loaded, changed):
        raise StartAgain
    if changed:
        writer.require(*(~terms.equal(items.buffer, each) for each in writer.iterated))


def _admit(writer: NestWriter, origin: Hashable, columns: Sequence[Sequence[Kind]], of_tuples: bool) -> None:
    """Start again if the format must grow."""
    found, before = writer.found, format_of(writer, origin)
    known = before.columns or [()] * len(columns)
    is_unlike = any(known) and (len(known), before.of_tuples) != (len(columns), of_tuples)
    if is_unlike or not columns or not all(map(_KINDS.issuperset, columns)):
        raise unsupported("a list of other things than real numbers, or tuples of them")
    found.columns[found.family(origin)] = [tuple(dict.fromkeys((*a, *b))) for a, b in zip(known, columns, strict=True)]
    found.of_tuples.update([found.family(origin)] * of_tuples)
    if format_of(writer, origin) != before:
        raise StartAgain


# Words


def _memory(address: Term, source: Hashable) -> Memory:
    return Memory("a list", INT, address, (ZERO + LARGEST_COUNT,), (ZERO + 8,), frozenset([source]), ZERO)


def _words(writer: NestWriter, items: NumberList, room: Term | None = None) -> tuple[Memory, Memory]:
    """The same twice, for its length and for its items, since the two never overlap."""
    if items.given:
        return items.given, items.given
    size = ZERO if room is None else 8 + room * 8 * format_of(writer, items.origin).width
    address, family = writer.reserve(items.buffer, size, is_scratch=False), writer.found.family(items.origin)
    return _memory(address, ("length", family)), _memory(address, ("items", family))


def _count(writer: NestWriter, items: NumberList) -> Term:
    if not (items.given or is_changed(writer, items.origin)):
        return ZERO
    return terms.bounded(writer.load(_words(writer, items)[0], (ZERO,), INT), 0, LARGEST_COUNT >> 8)


# Beginnings


def adopted(writer: NestWriter, host: Host, path: Hashable, length: Term, pack: Callable[[Format], Term]) -> NumberList:
    """At the start of the nest, if it is loaded or changed. `pack` gives the address of its words."""
    items = NumberList(path, ZERO + writer.new_buffers(1), host)
    if not is_loaded(writer, path):
        if is_changed(writer, path):
            writer.store(_words(writer, items, ZERO)[0], (ZERO,), ZERO)
        return replace(items, skipped=length)
    members = _columns_of(host.value)
    if members is None:
        raise unsupported("a list whose items are not alike")
    if members:
        _admit(writer, path, [list(dict.fromkeys(map(type, each))) for each in members], type(host.value[0]) is tuple)
    given = _memory(pack(format_of(writer, path)), ("given", path))
    if not is_changed(writer, path):
        return replace(items, given=given)
    header, words = _words(writer, items, length)
    writer.store(header, (ZERO,), length)

    def copy(word: Term) -> None:
        writer.store(words, (word + 1,), writer.load(given, (word + 1,), INT))

    writer.repeat(length * format_of(writer, path).width, copy, is_elementwise=True)
    return items


def new(writer: NestWriter, site: Hashable, values: Sequence[Any], repeats: Term = ONE) -> NumberList:
    if writer.found.need(items := NumberList(site, writer.free_buffer()), loaded=True, changed=True):
        raise StartAgain
    rows = [_encoded(writer, site, each) for each in values]
    flat = [word for row in rows for word in row]
    header, words = _words(writer, items, count := repeats * len(rows))
    writer.store(header, (ZERO,), count)

    def fill(turn: Term) -> None:
        for place, word in enumerate(flat, 1):
            writer.store(words, (turn * len(flat) + place,), word)

    if repeats is ONE:
        fill(ZERO)
    else:
        writer.repeat(repeats, fill, is_elementwise=True)
    return items


# Reading


def length(writer: NestWriter, items: NumberList) -> Term:
    return _count(writer, items) + items.skipped


def length_to_iterate(writer: NestWriter, items: NumberList) -> Term:
    _need(writer, items, loaded=True)
    return length(writer, items)


def item(writer: NestWriter, items: NumberList, row: Term) -> Any:
    """The row is known to be there."""
    format_, words, members = format_of(writer, items.origin), _words(writer, items)[1], []
    if not format_.columns:
        raise unsupported("an item of an empty list")
    for place, kinds in enumerate(format_.columns):
        tag = row * format_.width + 2 * place + 1
        word = writer.load(words, (tag + 1,), INT)
        options = tuple(Scalar(x, (word.bitcast(_word_type(x)).cast(part_types(x)[0]),)) for x in kinds)
        members.append(Union(writer.load(words, (tag,), INT), options) if kinds[1:] else options[0])
    return tuple(members) if format_.of_tuples else members[0]


def _row(writer: NestWriter, items: NumberList, index: Any) -> Term:
    return arrays.checked_index(writer, numbers.as_index(writer, index), length_to_iterate(writer, items))


def get(writer: NestWriter, items: NumberList, index: Any) -> Any:
    return item(writer, items, _row(writer, items, index))


def as_array(writer: NestWriter, items: NumberList) -> Any:
    count, format_ = length_to_iterate(writer, items), format_of(writer, items.origin)
    if format_.of_tuples or [len(each) for each in format_.columns] != [1]:
        raise unsupported("an array from a list of tuples, or of numbers of several types, in a loop")
    kind = np.dtype(format_.columns[0][0]).type
    if kind is not np.float64:
        writer.require(count > 0)
    return arrays.computed(writer, kind, [count], lambda at: arrays.convert(writer, item(writer, items, at[0]), kind))


# Changes


def _encoded(writer: NestWriter, origin: Hashable, value: Any) -> list[Term]:
    members, words = value if isinstance(value, tuple) else (value,), list[Scalar]()
    kinds_held = [arrays.kinds_of(x if isinstance(x, Union) else numbers.as_scalar(x)) for x in members]
    _admit(writer, origin, kinds_held, isinstance(value, tuple))
    for member, kinds in zip(members, format_of(writer, origin).columns, strict=True):

        def encoded(number: Scalar, kinds: tuple[Kind, ...] = kinds) -> tuple[Scalar, Scalar]:
            bits = storage.settled(writer, number).term.cast(_word_type(number.kind)).bitcast(INT)
            return integer(kinds.index(number.kind)), integer(bits)

        words += numbers.distribute(writer, encoded, member)
    return [each.term for each in words]


def _put(writer: NestWriter, items: NumberList, row: Term, value: Any, grows: bool) -> None:
    encoded = _encoded(writer, items.origin, value)
    storage.settle_variables(writer)
    header, words = _words(writer, items, row + 1 if grows else None)
    for place, word in enumerate(encoded, 1):
        writer.store(words, (row * len(encoded) + place,), word)
    if grows:
        writer.store(header, (ZERO,), row + 1)
    writer.note_effect()


def put(writer: NestWriter, items: Any, index: Any, value: Any) -> None:
    if writer.found.need(items, changed=True):
        raise StartAgain
    _put(writer, items, _row(writer, items, index), value, grows=False)


def append(writer: NestWriter, items: Any, value: Any, /) -> None:
    _need(writer, items, changed=True)
    _put(writer, items, _count(writer, items), value, grows=True)


def pop(writer: NestWriter, items: Any, /) -> Any:
    _need(writer, items, changed=True)
    value = item(writer, items, last := _row(writer, items, integer(-1)))
    storage.settle_variables(writer)
    writer.store(_words(writer, items)[0], (ZERO,), last)
    writer.note_effect()
    return value


METHODS: dict[str, Callable[..., Any]] = {"append": append, "pop": pop}
