"""The two ops of ONNX Runtime's own with which skl2onnx turns text into features. They run on the host."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.extensions import MICROSOFT
from fusewright.frontends.onnx.extensions.ml.base import STRING, MlOperator
from fusewright.frontends.onnx.operator import extends
from fusewright.frontends.onnx.ops.common import SameShape
from fusewright.frontends.onnx.ops.text import compiled_as_re2
from fusewright.ir.node import Node
from fusewright.ir.types import Array, DType
from fusewright.symbolic.dims import Shape

_START, _END = "\x02", "\x03"
_ESCAPES_AND_CLASSES = re.compile(r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]")
_WORD = 0xFFFFFFFF


class _LongestMatches:
    """Finds the leftmost longest matches of a pattern. Python would take the first alternative that fits."""

    def __init__(self, pattern: str) -> None:
        if (compiled := compiled_as_re2(pattern)) is None:
            raise ValueError(f"Python's re does not read the pattern {pattern!r} as RE2 does")
        self._pattern, self._before_last = compiled, None
        if set(_ESCAPES_AND_CLASSES.sub("", pattern)) & set("|(?{"):
            body = re.sub(r"^(\(\?[a-z]+\))+", "", pattern)
            self._before_last = re.compile(rf"(?:{body})(?=(?s:.)\Z)", compiled.flags)

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        start = 0
        while start < len(text) and (found := self._pattern.search(text, start)):
            start, end = found.span()
            if self._before_last and end < len(text):
                ends = (n for n in range(len(text) - 1, end, -1) if self._before_last.match(text, start, n + 1))
                end = len(text) if self._pattern.fullmatch(text, start) else next(ends, end)
            if end > start:
                yield start, end
            start = max(end, start + 1)

    def matches(self, text: str) -> list[str]:
        return [text[a:b] for a, b in self.spans(text)] if self._before_last else self._pattern.findall(text)

    def between(self, text: str) -> list[str]:
        edges = [0, *(edge for span in self.spans(text) for edge in span), len(text)]
        return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


@extends("Tokenizer")
class Tokenizer(MlOperator[list[_LongestMatches]]):
    """Tokens are the matches of `tokenexp`, or what lies between those of the `separators`, or single characters."""

    domain, required = MICROSOFT, ("mark", "mincharnum", "pad_value")

    def parse(self) -> list[_LongestMatches]:
        patterns = [*self.array("separators", STRING)] or [*self.array("tokenexp", STRING)]
        if not patterns or not all(isinstance(each, str) for each in patterns) or self.number("mincharnum") < 1:
            raise ValueError("it needs separators or a tokenexp, and a positive mincharnum")
        return [] if patterns == (["" if self["separators"] else "."]) else list(map(_LongestMatches, patterns))

    def dtype(self, *inputs: Node) -> DType:
        return STRING

    def shape(self, *inputs: Node) -> Shape:
        return *inputs[0].shape, facts.fresh()

    def evaluate(self, x: Array) -> Any:
        rows = list(map(self._tokens, x.flat))
        if self["mark"] and (any(rows) or not self.parameters):
            rows = [[_START, *row, _END] for row in rows]
        result = np.full((len(rows), max(map(len, rows), default=0)), self["pad_value"], STRING)
        for tokens, row in zip(rows, result, strict=True):
            row[: len(tokens)] = tokens
        return result.reshape(*x.shape, result.shape[1])

    def _tokens(self, text: str) -> list[str]:
        if not self.parameters:
            return list(text)
        tokens, shortest = [text], self["mincharnum"]
        for pattern in self.parameters:
            cut = pattern.between if self["separators"] else pattern.matches
            tokens = [piece for token in tokens for piece in cut(token) if len(piece) >= shortest]
        return tokens


@extends("MurmurHash3")
class MurmurHash3(SameShape, MlOperator[int]):
    """The 32-bit form, of each element's bytes."""

    domain = MICROSOFT
    default_values: ClassVar = {"positive": 1, "seed": 0}

    def parse(self) -> int:
        return int(self.number("seed")) & _WORD

    def dtype(self, *inputs: Node) -> DType:
        return np.dtype(np.uint32 if self["positive"] else np.int32)

    def evaluate(self, x: Array) -> Any:
        keys = [each.encode() if isinstance(each, str) else each.tobytes() for each in x.flat]
        hashes = {key: _murmur(key, self.parameters) for key in set(keys)}
        return np.fromiter(map(hashes.get, keys), np.uint32, x.size).view(self.dtype()).reshape(x.shape)


def _murmur(key: bytes, state: int) -> int:
    for number, (word,) in enumerate(struct.iter_unpack("<I", key + bytes(-len(key) % 4))):
        state ^= _rotated(word * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD
        if number < len(key) // 4:
            state = (_rotated(state, 13) * 5 + 0xE6546B64) & _WORD
    state ^= len(key)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        state = (state ^ state >> shift) * factor & _WORD
    return state


def _rotated(word: int, bits: int) -> int:
    return (word << bits | word >> 32 - bits) & _WORD
