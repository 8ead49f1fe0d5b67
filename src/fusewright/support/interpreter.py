"""Changes to the interpreter's garbage collector, GIL and warning filters that last for one `with` block.

All are settings of the whole process, so these take care to stay right when blocks on several threads overlap.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_NEVER = 1_999_999_999
_BATCH = 20_000
_QUICK_SWITCH = 173.5e-6  # seconds, and no number that a user would choose
_usual, _usual_switch = [gc.get_threshold()], [sys.getswitchinterval()]


@contextmanager
def no_full_collections() -> Iterator[None]:
    """Put off the collector's passes over the whole heap, which find nothing while a large graph is compiled.

    Young objects are still collected, in larger batches, so that a full pass is seldom due afterwards. Of several
    blocks that overlap, the first is in charge. A setting that the user makes meanwhile stays.
    """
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


@contextmanager
def quick_thread_switches() -> Iterator[None]:
    """Let a thread that needs the GIL only between two native calls have it at once, and not milliseconds later.

    Of several blocks that overlap, the first is in charge. A setting that the user makes meanwhile stays.
    """
    if (usual := sys.getswitchinterval()) <= _QUICK_SWITCH:
        yield
        return
    try:
        _usual_switch[0] = usual
        sys.setswitchinterval(_QUICK_SWITCH)
        yield
    finally:
        _restore_switch()


def _restore_switch() -> None:
    if _QUICK_SWITCH - 2e-6 < sys.getswitchinterval() <= _QUICK_SWITCH:  # it is kept in whole microseconds
        sys.setswitchinterval(_usual_switch[0])


if hasattr(os, "register_at_fork"):  # the threads that would have done it are gone
    os.register_at_fork(after_in_child=_restore)
    os.register_at_fork(after_in_child=_restore_switch)


_ignored: ContextVar[tuple[type[Warning], ...]] = ContextVar("ignored warnings", default=())


class _AsksThisThread(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return issubclass(category, _ignored.get())


class _Silenced(Warning, metaclass=_AsksThisThread):
    """A warning category whose filter matches only inside `ignoring_warnings`, so it need never be removed."""


@contextmanager
def ignoring_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """For this thread alone. Two threads that overlap in `catch_warnings` can leave all warnings ignored for good."""
    if getattr(sys.flags, "context_aware_warnings", False):  # then each thread has filters of its own
        with warnings.catch_warnings(action="ignore", category=category):
            yield
        return
    if warnings.filters[:1] != [("ignore", None, _Silenced, None, 0)]:  # moving it takes it out for a moment
        warnings.simplefilter("ignore", _Silenced)
    token = _ignored.set((*_ignored.get(), category))
    try:
        yield
    finally:
        _ignored.reset(token)


def is_from_a_signal(error: BaseException) -> bool:
    """Whether a signal's handler raised it, as one for a timeout does. Such an error would not come a second time."""
    handlers = [signal.getsignal(number) for number in signal.Signals]
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
