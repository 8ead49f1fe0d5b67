"""The settings for looking into the compiler."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from fusewright.errors import SettingError
from fusewright.support.records import immutable
from fusewright.support.text import printable


@immutable
class Debug:
    """What `FUSEWRIGHT_DEBUG` asks for: a comma-separated list of `1`, `verify`, `code` and `stop=N`. Each verifies."""

    verifies: bool = False
    prints: bool = False
    prints_code: bool = False
    stop_after: int | None = None

    @classmethod
    def from_environment(cls) -> Debug:
        words = {word.strip() for word in os.environ.get("FUSEWRIGHT_DEBUG", "").split(",")} - {"", "0"}
        stops = {word for word in words if word.startswith("stop=") and word[5:].isdecimal()}
        if unknown := words - stops - {"1", "verify", "code"}:
            raise SettingError(f"FUSEWRIGHT_DEBUG takes 1, verify, code and stop=N, not {min(unknown)!r}")
        stop_after = min((int(word[5:]) for word in stops), default=None)
        return cls(bool(words), bool(words - {"verify"}), "code" in words, stop_after)

    def show(self, title: str, text: Callable[[], str]) -> None:
        if self.prints:
            print(*map(printable, [f"--- {title}", *text().split("\n")]), sep="\n", file=sys.stderr)
