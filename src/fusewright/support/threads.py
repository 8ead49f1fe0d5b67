"""How many threads the process may use, the lower limits that a program may set, and helper threads for the compiler.

Helpers share out work that releases the GIL, such as hashing and generating code. An executor would not do: it refuses
work once the interpreter has begun to exit, or if no thread can be started.

`import fusewright` imports this, to register the pool with `threadpoolctl`. So it imports no NumPy and no compiler.
"""

from __future__ import annotations

import functools
import math
import operator
import os
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import TypeVar

import threadpoolctl

from fusewright.errors import SettingError
from fusewright.support.interpreter import quick_thread_switches

T = TypeVar("T")
R = TypeVar("R")

MOST_THREADS = 1024
MOST_HELPERS = 8  # more would wait for memory, or for the GIL


def runs_dask_tasks() -> bool:
    """Whether this thread is a worker of any of Dask's parallel schedulers, which keep every core busy already."""
    if "dask" not in sys.modules:
        return False
    stack = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)}
    is_synchronous = ("dask.local", "get_sync") in stack
    is_local = ("dask.local", "execute_task") in stack and not is_synchronous
    return is_local or any(module == "distributed.worker" for module, _ in stack)


class _ThreadLimit(threading.local):
    def __init__(self) -> None:
        self.limit = 1 if runs_dask_tasks() else MOST_THREADS  # Dask already has a thread for each core


_this_thread = _ThreadLimit()
_process_limit = MOST_THREADS


def thread_count(root: Path = Path("/")) -> int:
    """`FUSEWRIGHT_NUM_THREADS`, or else the processors that affinity, the cgroup and `OMP_NUM_THREADS` allow."""
    if setting := os.environ.get("FUSEWRIGHT_NUM_THREADS", "").strip():
        if not setting.isdecimal() or not 1 <= int(setting) <= MOST_THREADS:
            raise SettingError(f"FUSEWRIGHT_NUM_THREADS must be a number from 1 to {MOST_THREADS}, not {setting!r}")
        return int(setting)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, MOST_THREADS, *_quotas(root), *_openmp_limit())


@functools.cache
def pool_size() -> int:
    """Fixed when it is first needed, because launches set memory aside for each thread."""
    return thread_count()


def allowed_in_process() -> int:
    return min(pool_size(), _process_limit)


def allowed_here() -> int:
    """The threads that a call from this thread may use now, this one included."""
    return min(pool_size(), _process_limit, _this_thread.limit)


def limit_process(threads: int) -> None:
    """Below one there is no limit, as with BLAS."""
    global _process_limit
    _process_limit = int(threads) if threads >= 1 else MOST_THREADS


@contextmanager
def limited_to(threads: int) -> Iterator[None]:
    """Calls from this thread use at most so many threads, this one included. An outer limit still holds."""
    if operator.index(threads) < 1:
        raise ValueError(f"a call needs at least one thread, not {threads}")
    outer = _this_thread.limit
    try:
        _this_thread.limit = min(outer, operator.index(threads))
        yield
    finally:
        _this_thread.limit = outer


def call_limited_to(threads: int, function: Callable[..., R], *arguments: object) -> R:
    """A call within `limited_to`, at a fifth of the cost. Zero sets no limit."""
    outer = _this_thread.limit
    try:
        _this_thread.limit = threads if 0 < threads < outer else outer
        return function(*arguments)
    finally:
        _this_thread.limit = outer


def _openmp_limit() -> Iterator[int]:
    """The variable lists a count for each level of nesting. It is not ours, so a bad value is not ours to report."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost):
        yield int(outermost)


def _quotas(root: Path) -> Iterator[int]:
    """The limit, in processors, of this process's cgroup and of each one above it."""
    for entry in _words(root / "proc/self/cgroup") or ["0::/"]:
        _, controllers, path = [*entry.split(":", 2), "", ""][:3]
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            version_1 = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
            match _words(folder / "cpu.max") or version_1:
                case [quota, period] if quota.isdecimal() and period.isdecimal() and int(period):
                    yield max(1, math.ceil(int(quota) / int(period)))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except (OSError, ValueError):
        return []


class _PoolController(threadpoolctl.LibController):  # type: ignore[misc]
    user_api = internal_api = "fusewright"

    # threadpoolctl finds a pool by its shared library, and ours has none. NumPy's is loaded before any of our code is.
    filename_prefixes = ("_multiarray_umath",)

    def get_num_threads(self) -> int:
        try:
            return allowed_in_process()
        except SettingError:  # a call will report it; other users of threadpoolctl must not fail
            return MOST_THREADS

    def set_num_threads(self, num_threads: int) -> None:
        limit_process(num_threads)

    def get_version(self) -> None:
        return None


threadpoolctl.register(_PoolController)


def map_on_threads(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """`map` on up to so many threads. The caller is one of them, and the others are gone when it returns."""
    results: dict[int, R] = {}
    errors: list[BaseException] = []

    def attempt(place: int) -> None:
        try:
            if not errors:
                results[place] = function(items[place])
        except BaseException as error:
            errors.append(error)

    with HelperThreads(min(threads, len(items)) - 1) as helpers:
        helpers.add(*(functools.partial(attempt, place) for place in range(len(items))))
        helpers.finish()
    if errors:
        raise errors[0]
    return [results[place] for place in range(len(items))]


@contextmanager
def meanwhile(*jobs: Callable[[], object]) -> Iterator[None]:
    """A spare core, if there is one, gets through as many jobs as it can while the block runs.

    They are for work that the caller will otherwise do later, when it meets their errors too.
    """

    def attempt(job: Callable[[], object]) -> None:
        with suppress(Exception), limited_to(1):
            job()

    with quick_thread_switches(), HelperThreads(min(allowed_here() - 1, 1)) as helper:
        helper.add(*(functools.partial(attempt, job) for job in jobs))
        yield


class HelperThreads:
    """Up to so many threads, which do the jobs that are added. At the end of its block, they drop those that wait."""

    def __init__(self, most: int) -> None:
        self.most = min(most, MOST_HELPERS - 1)
        self._jobs: deque[Callable[[], object]] = deque()
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> HelperThreads:
        return self

    def __exit__(self, *error: object) -> None:
        self._jobs.clear()
        for each in filter(threading.Thread.is_alive, self._threads):
            each.join()

    def add(self, *jobs: Callable[[], object]) -> None:
        """A job must not raise."""
        self._jobs += jobs
        self._threads = [each for each in self._threads if each.is_alive()]
        with suppress(RuntimeError):  # those that have started do the work, or `finish` does
            for _ in range(min(self.most - len(self._threads), len(jobs))):
                self._threads.append(threading.Thread(target=self._work))
                self._threads[-1].start()

    def finish(self) -> None:
        """Join in, and return when all jobs are done."""
        self._work()
        self.__exit__()

    def _work(self) -> None:
        with suppress(IndexError):
            while True:
                self._jobs.popleft()()
