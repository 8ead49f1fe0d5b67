"""Between the terminal's text and values."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from fusewright.support.text import printable

Commands: TypeAlias = "argparse._SubParsersAction[Any]"

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_RANGE = re.compile(r"\b([0-9]+)\.\.([0-9]+)(?:/([0-9]+))?\b")


def report(given: argparse.Namespace, data: object, *lines: str) -> None:
    """Print the data if --json was given, and otherwise the lines."""
    print(json.dumps(data)) if given.json else say(*lines)


def say(*lines: str) -> None:
    """Print each as one line of text, whatever names are in it and whatever the terminal can encode."""
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def shape_text(shape: Sequence[int | str]) -> str:
    return f"[{','.join(map(str, shape))}]"


def shapes_text(shapes: Mapping[str, Sequence[int | str]]) -> str:
    shown = [f"{name}{shape_text(shape)}" for name, shape in shapes.items()]
    return " ".join(shown[:3] + ["..."] * (len(shown) > 3)) or "no inputs"


def size_text(size: int) -> str:
    for unit, scale in ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:,} B"


def parse_size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])i?)?b?", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 4096, 64KB or 1.5MB")
    return int(float(match[1]) * 1024 ** _UNITS[match[2] or ""])


def parse_shape(text: str) -> tuple[str, list[int | str | None]]:
    """A name may have colons of its own, as TensorFlow's do."""
    name, _, listed = text.rpartition(":")
    listed = listed.strip(" []()").removesuffix(",")
    words = re.split("x" if re.fullmatch(r"\d+(x\d+)+", listed) else ",", listed) if listed else []
    extents: list[int | str | None] = []
    for word in map(str.strip, words):
        if word not in ("?", "-1", "None") and not re.fullmatch(r"[0-9]+|[^\W\d][^,]*", word):
            raise argparse.ArgumentTypeError(f"{text!r} is not a shape, such as x:1,3,224,224 or x:batch,3,?,?")
        extents.append(None if word in ("?", "-1", "None") else int(word) if word.isdecimal() else word)
    return name, extents


def parse_ranges(text: str) -> tuple[str, dict[int, range]]:
    """A shape's text with a `?` for each range, and those by their axes. `32..96/32` is 32, 64 and 96."""
    name, colon, listed = text.rpartition(":")
    ranges = {}
    for match in _RANGE.finditer(listed):
        first, last, step = (int(each or 1) for each in match.groups())
        if first > last or not step:
            raise argparse.ArgumentTypeError(f"{match[0]!r} is not a range, such as 1..8 or 32..512/32")
        ranges[listed.count(",", 0, match.start())] = range(first, last + 1, step)
    return name + colon + _RANGE.sub("?", listed), ranges


def parse_tolerance(text: str) -> tuple[str, float]:
    dtype, _, number = text.rpartition("=")
    try:
        return dtype, float(number)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a tolerance, such as 1e-3 or float16=0.05") from None


def parse_count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)
