"""The seeds of a model's random ops that have none of their own."""

from __future__ import annotations

import operator
import random

_source: random.Random | None = None


def set_seed(seed: int, /) -> None:
    """Random ops that first draw after this, in the same order, draw the same numbers."""
    global _source
    _source = random.Random(operator.index(seed))


def next_seed() -> int | None:
    """None asks the system for one."""
    return _source.getrandbits(32) if _source else None
