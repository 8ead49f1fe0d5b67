"""Puts off the garbage collector's passes over the whole heap, which find nothing while a large graph is compiled.

Young objects are still collected, in larger batches, so that a full pass is seldom due afterwards.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 1_999_999_999
_BATCH = 20_000
_usual = [gc.get_threshold()]


@contextmanager
def no_full_collections() -> Iterator[None]:
    """Of several that overlap, the first is in charge. A setting that the user makes meanwhile stays."""
    young, middle, old = usual = gc.get_threshold()
    if old in (_NEVER, 0) or not young:  # an incremental collector has no such threshold
        yield
        return
    try:
        _usual[0] = usual
        gc.set_threshold(max(young, _BATCH), middle, _NEVER)
        yield
    finally:
        _restore()


def _restore() -> None:
    young, middle, old = gc.get_threshold()
    if old == _NEVER:
        gc.set_threshold(_usual[0][0] if young == _BATCH else young, middle, _usual[0][2])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore)  # the thread that would have done it is gone
