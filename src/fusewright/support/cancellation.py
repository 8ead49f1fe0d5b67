"""Lets a caller stop a long call: the call polls, and the caller's check raises."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

R = TypeVar("R")


class _Cancellation(threading.local):
    check: Callable[[], None] | None = None


_this_thread = _Cancellation()


def call_cancellable(check: Callable[[], None], function: Callable[[], R]) -> R:
    """`check` is called first, and then whenever `function` polls on this thread."""
    check()
    outer, _this_thread.check = _this_thread.check, check
    try:
        return function()
    finally:
        _this_thread.check = outer


def raise_if_cancelled() -> None:
    """The poll. Native code calls it as often as it looks for signals."""
    if check := _this_thread.check:
        check()
