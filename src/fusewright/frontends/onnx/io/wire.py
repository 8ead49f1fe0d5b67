"""Finds the tensors in a serialized model without parsing it.

Protobuf's parser wants the whole file in memory. So loading cuts the large tensors out of the bytes and parses only the
rest, and saving splices them back in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, TypeAlias

from fusewright.frontends.onnx.io.blobs import Blob

Piece: TypeAlias = bytes | Blob

RAW_DATA = 9
# For each message that may hold tensors, the numbers of the fields that lead to them.
_FIELDS_WITH_TENSORS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}
_LISTS = (7, 8, 9)  # of numbers or strings. Each item is a field, and a tree ensemble has millions
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5
_FIXED_LENGTHS = {_VARINT: 0, _FIXED_64: 8, _SIZED: 0, _FIXED_32: 4}
_LONGEST_VARINT = 10
_LONGEST_HEAD = 2 * _LONGEST_VARINT  # a tag and a length
_DEEPEST = 100  # the parser's own limit


class Malformed(Exception):
    pass


class CutShort(Malformed):
    pass


class Field(NamedTuple):
    number: int
    start: int
    payload: int
    """Where its contents start, if it has a length. Otherwise its end."""
    end: int


def fields(stream: BinaryIO, start: int, end: int) -> Iterator[Field]:
    while start < end:
        stream.seek(start)
        head = stream.read(_LONGEST_HEAD)
        tag, length = _varint_at(head, 0)
        number, kind = divmod(tag, 8)
        if not number or kind not in _FIXED_LENGTHS:
            raise Malformed
        value, length = _varint_at(head, length) if kind in (_VARINT, _SIZED) else (0, length + _FIXED_LENGTHS[kind])
        payload = start + length
        stop = payload + value * (kind == _SIZED)
        if stop > end:
            raise CutShort
        yield Field(number, start, payload, stop)
        start = stop


def with_tensors_edited(
    stream: BinaryIO, size: int, is_of_interest: Callable[[Field], bool], edit: Callable[[Field], list[Piece]]
) -> list[Piece]:
    """The model's bytes, with each tensor replaced by what `edit` gives. Fields of no interest are not looked into."""

    def edited(message: str, start: int, end: int, depth: int) -> list[Piece]:
        if depth > _DEEPEST:
            raise Malformed
        pieces: list[Piece] = []
        for field in fields(stream, start, end):
            if message == "attribute" and field.number in _LISTS:
                break
            inner = _FIELDS_WITH_TENSORS[message].get(field.number)
            if inner and is_of_interest(field):
                pieces.append(between(stream, start, field.start))
                contents = edit(field) if inner == "tensor" else edited(inner, field.payload, field.end, depth + 1)
                pieces += sized(field.number, contents)
                start = field.end
        return [*pieces, between(stream, start, end)]

    return edited("model", 0, size, 0)


def between(stream: BinaryIO, start: int, end: int) -> bytes:
    stream.seek(start)
    return stream.read(end - start)


def sized(number: int, contents: Sequence[Piece]) -> list[Piece]:
    return [_varint(number * 8 + _SIZED) + _varint(size_of(contents)), *contents]


def size_of(pieces: Sequence[Piece]) -> int:
    return sum(piece.size if isinstance(piece, Blob) else len(piece) for piece in pieces)


def _varint_at(data: bytes, start: int) -> tuple[int, int]:
    """Its value and its end."""
    value = shift = 0
    for byte in data[start : start + _LONGEST_VARINT]:
        value, shift = value | (byte & 127) << shift, shift + 7
        if byte < 128:
            return value, start + shift // 7
    raise Malformed if shift == 7 * _LONGEST_VARINT else CutShort


def _varint(value: int) -> bytes:
    groups = [value >> shift & 127 for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 128 for group in groups[:-1]] + groups[-1:])
