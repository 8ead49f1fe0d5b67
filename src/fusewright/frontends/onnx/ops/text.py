"""Ops on strings and on the tokens of a text, and the casts between numbers and text. They run in Python."""

from __future__ import annotations

import functools
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.facts import INT64
from fusewright.frontends.onnx.operator import Operator, defines
from fusewright.ir.node import Node
from fusewright.ir.types import Array, DType

_CASE_CHANGES: dict[str, Callable[[str], str]] = {
    "NONE": lambda letter: letter,
    "LOWER": lambda letter: letter.lower()[0],
    "UPPER": lambda letter: letter.upper() if len(letter.upper()) == 1 else letter,
}
"""One letter for one, as in ONNX Runtime. Python would make "SS" of a sharp s."""


@defines("StringConcat")
class StringConcat(Operator):
    def evaluate(self, *arrays: Any) -> Any:
        return np.asarray(np.add(*arrays, dtype=object), object)


@defines("StringSplit")
class StringSplit(Operator):
    def evaluate(self, x: Array) -> Any:
        rows = [self._pieces(each) for each in x.flat]
        counts = np.array([len(row) for row in rows], INT64).reshape(x.shape)
        width = counts.max(initial=0)
        padded = np.array([row + [""] * (width - len(row)) for row in rows], object)
        return padded.reshape(*x.shape, width), counts

    def _pieces(self, text: str) -> list[str]:
        most = -1 if self["maxsplit"] is None else self["maxsplit"]
        if not self["delimiter"]:
            return text.strip().split(None, most)
        return text.split(self["delimiter"], most) if text else []

    def is_settled(self, operands: Sequence[Any], results: Sequence[Any]) -> bool:
        """ONNX Runtime knows no whitespace but the space."""
        return bool(self["delimiter"]) or not any(re.search(r"[^\S ]", each) for each in operands[0].flat)


@defines("StringNormalizer")
class StringNormalizer(Operator):
    def evaluate(self, x: Array) -> Any:
        if x.shape[:-1] not in ((), (1,)) or not x.ndim:
            raise ValueError(f"it needs one row of strings, and not the shape {list(x.shape)}")
        if (action := self["case_change_action"]) not in _CASE_CHANGES:
            raise ValueError(f"there is no case_change_action {action!r}")
        compared = "NONE" if self["is_case_sensitive"] else "LOWER"
        stopwords = {_in_case(each, compared) for each in self["stopwords"] or ()}
        kept = [_in_case(each, action) for each in x.flat if _in_case(each, compared) not in stopwords]
        return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)

    def is_settled(self, operands: Sequence[Any], results: Sequence[Any]) -> bool:
        """The case of other letters is up to each runtime's locale."""
        return all(each.isascii() for each in (*operands[0].flat, *(self["stopwords"] or ())))


def _in_case(text: str, action: str) -> str:
    whole = text if action == "NONE" else text.lower() if action == "LOWER" else text.upper()
    is_by_letters = len(whole) == len(text) and "\N{GREEK CAPITAL LETTER SIGMA}" not in text  # which has a final form
    return whole if is_by_letters else "".join(map(_CASE_CHANGES[action], text))


@defines("RegexFullMatch")
class RegexFullMatch(Operator):
    """The standard's syntax is RE2's. Python's reads most patterns alike, once its classes are held to ASCII."""

    def may_fold(self, *inputs: Node) -> bool:
        return False  # its values decide how long it takes

    @property
    def refusal(self) -> str | None:
        return None if self._compiled else "with a pattern that Python's re does not read as RE2 does"

    @functools.cached_property
    def _compiled(self) -> re.Pattern[str] | None:
        return compiled_as_re2(self["pattern"] or "")

    def evaluate(self, x: Array) -> Any:
        if self._compiled is None:
            raise ValueError("its pattern cannot be read")
        return np.array([bool(self._compiled.fullmatch(each)) for each in x.flat], bool).reshape(x.shape)


def compiled_as_re2(pattern: str) -> re.Pattern[str] | None:
    """None if Python would read it otherwise, or not at all."""
    has_posix_class = re.search(r"\[:\^?[a-z]+:\]", pattern)
    ignores_case_beyond_ascii = re.search(r"\(\?[a-zU]*i", pattern) and not pattern.isascii()
    try:
        with warnings.catch_warnings(action="ignore"):  # of what `[[` may come to mean
            return None if has_posix_class or ignores_case_beyond_ascii else re.compile(pattern, re.ASCII)
    except (re.error, ValueError):
        return None


@defines("TfIdfVectorizer")
class TfIdfVectorizer(Operator):
    def evaluate(self, x: Array) -> Any:
        if x.ndim > 2 or self["mode"] not in ("TF", "IDF", "TFIDF"):
            raise ValueError("it needs one or two axes of tokens, and the mode TF, IDF or TFIDF")
        rows = np.atleast_2d(x).tolist()
        (columns, weights, width), found = self._columns, list(self._places_in(rows))
        owners = np.repeat(np.arange(len(rows)), list(map(len, found)))
        places: Array = np.fromiter(itertools.chain.from_iterable(found), INT64, len(owners))
        if places.max(initial=-1) >= len(columns):
            raise ValueError("its ngram_indexes are too few for its pool")
        pairs, counts = np.unique(owners * len(columns) + places, return_counts=True)
        owners, places = np.divmod(pairs, len(columns))
        result = np.zeros((len(rows), width), np.float32)
        np.add.at(result, (owners, columns[places]), (1 if self["mode"] == "IDF" else counts) * weights[places])
        return result.reshape(*x.shape[:-1], width)

    def _places_in(self, rows: list[list[int | str]]) -> Iterator[list[int]]:
        """For each row, the place in the pool of an n-gram, for each time that it occurs."""
        shortest, longest, most_skips = self["min_gram_length"], self["max_gram_length"], self["max_skip_count"]
        for tokens in rows:
            found = []
            for length in range(shortest, min(longest, len(tokens)) + 1):
                for step in [1] if length == 1 else range(1, min(most_skips + 2, len(tokens))):
                    grams = zip(*[tokens[n * step :] for n in range(length)], strict=False)
                    found += [place for place in map(self._places.get, grams) if place is not None]
            yield found

    @functools.cached_property
    def _columns(self) -> tuple[Array, Array, int]:
        """Each n-gram's column and weight, and the number of columns."""
        columns = np.array(self["ngram_indexes"], INT64)
        weights = np.array(self["weights"] if self["weights"] and self["mode"] != "TF" else 1, np.float32)
        return columns, np.broadcast_to(weights, columns.shape), int(columns.max()) + 1

    @functools.cached_property
    def _places(self) -> dict[tuple[int | str, ...], int]:
        pool, starts = self["pool_strings"] or self["pool_int64s"], self["ngram_counts"]
        spans = enumerate(zip(starts, (*starts[1:], len(pool)), strict=True), 1)
        grams = [tuple(pool[at : at + length]) for length, span in spans for at in range(*span, length)]
        return {gram: place for place, gram in enumerate(grams)}


# The standard leaves the format of numbers open, so it is ONNX Runtime's, which is C's.
_INTEGER = re.compile(r"\s*[+-]?\d+", re.ASCII)
_HEXADECIMAL = re.compile(r"\s*[+-]?0x([\da-f]+\.?[\da-f]*|\.[\da-f]+)(p[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_DECIMAL = re.compile(r"\s*[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|nan)", re.ASCII | re.IGNORECASE)


def numbers_as_text(numbers: Array) -> Array:
    """Floats get eight significant digits, and bools are 0 and 1."""
    if facts.is_float(numbers.dtype):
        texts = [_float_text(each) for each in numbers.astype(float).ravel().tolist()]
    else:
        texts = [str(int(each)) for each in numbers.flat]
    return np.array(texts, object).reshape(numbers.shape)


def text_as_numbers(texts: Array, to: DType) -> Array:
    """The number that each text starts with: a float64 if `to` is a float, or else the low 64 bits of an integer."""
    if facts.is_float(to):
        return np.array([_float_in(each) for each in texts.flat], float).reshape(texts.shape)
    bits = [int(_start_of(each, _INTEGER)) % 2**64 for each in texts.flat]
    return np.array(bits, np.uint64).view(np.int64).reshape(texts.shape)


def _float_text(number: float) -> str:
    return "NaN" if math.isnan(number) else f"{number:.8g}".replace("inf", "INF")


def _float_in(text: str) -> float:
    found = _HEXADECIMAL.match(text)
    return float.fromhex(found[0]) if found else float(_start_of(text, _DECIMAL))


def _start_of(text: str, pattern: re.Pattern[str]) -> str:
    if not (found := pattern.match(text)):
        raise ValueError(f"the text {text[:40]!r} is not a number")
    return found[0]
