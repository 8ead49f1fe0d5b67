"""The native side of a call: one entry function that walks a table of stages, and the pool that it uses.

It is compiled once in a process and never unloaded, because workers may be running it at exit.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
from collections.abc import Callable

import numpy as np

from fusewright.cpu import allocator, machine, pool
from fusewright.cpu.llvm import BYTE, INT, POINTER, Function, Module
from fusewright.cpu.python_api import builtin_function, keep_forever, python_function, python_symbols
from fusewright.cpu.target import Target, host
from fusewright.cpu.thread_count import thread_count
from fusewright.ir.types import Array, DType
from fusewright.kernel.builder import State, Value
from fusewright.support.locks import BOOKKEEPING, COMPILING

# A table's first word says whether to release the GIL. Each stage then has its address, its tasks, its length in words
# and its parameters. An address of zero ends the table.
STAGE_HEADER_WORDS = 3

_PYTHON_SYMBOLS = (
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "Py_IncRef",
    "PyThread_acquire_lock",
    "PyThread_release_lock",
)


def runtime_text(target: Target) -> str:
    module = Module(target)
    pool.write_pool(module)
    allocator.write_allocator(module)
    with module.function("entry", [POINTER, POINTER, INT], POINTER) as f:
        _entry(f, *f.parameters)
    return module.text()


def _entry(f: Function, pool_array: Value, arguments: Value, count: Value) -> None:
    """`entry(table, *arrays)`, all of them ndarrays, by CPython's fast calling convention."""

    def data(array: Value) -> Value:
        return f.load(f.advance(array, object.__basicsize__, BYTE), POINTER)

    table, arrays = data(f.load(arguments, POINTER)), f.emit(POINTER, 1, f"alloca ptr, i64 {count.text}")
    with f.each(count - 1) as place:
        f.store(f.advance(arrays, place), data(f.load(f.advance(arguments, place + 1), POINTER)))

    def run(state: State) -> State:
        stage, tasks, length = (f.advance(state[0], word) for word in range(STAGE_HEADER_WORDS))
        parameters = f.advance(state[0], STAGE_HEADER_WORDS)
        f.call_void("run_stage", data(pool_array), f.load(stage, POINTER), arrays, parameters, f.load(tasks))
        return (f.advance(state[0], f.load(length)),)

    releases = f.load(table) != 0
    (saved,) = f.branch(releases, lambda: (f.call("PyEval_SaveThread", POINTER),), (f.constant(0, POINTER),))
    f.loop(lambda state: f.load(state[0]) != 0, run, (f.advance(table, 1),))
    with f.when(releases):
        f.call_void("PyEval_RestoreThread", saved)
    f.call_void("Py_IncRef", pool_array)
    f.leave(pool_array)


class Runtime:
    def __init__(self) -> None:
        self.threads = thread_count()
        self.has_workers = False
        self._words = np.zeros(pool.FIRST_THREAD + pool.WORDS_PER_THREAD * self.threads, np.int64)
        code = machine.object_code(runtime_text(host()), host(), optimize=False)
        self._library = machine.Library(code, ["entry", "worker", *allocator.EXPORTS], python_symbols(*_PYTHON_SYMBOLS))
        self.entry = builtin_function(b"run_plan", self._library.address("entry"), self._words)
        self._allocator = allocator.Allocator(self._library)
        keep_forever(self)

    def array_maker(self, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None) -> Callable[[], Array]:
        is_large = math.prod(shape) * dtype.itemsize >= allocator.SMALLEST_POOLED
        return functools.partial(self._allocator.new_array if is_large else np.ndarray, shape, dtype, None, 0, strides)

    def start_workers(self) -> None:
        """If the system refuses a thread, calls go on with those that there are."""
        new_lock = python_function("PyThread_allocate_lock", ctypes.c_void_p)
        acquire = python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
        start = python_function("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
        workers = self._words[pool.FIRST_THREAD :].reshape(-1, pool.WORDS_PER_THREAD)[1:]
        with BOOKKEEPING:
            for thread, words in enumerate(() if self.has_workers else workers, start=1):
                lock = new_lock()
                words[[pool.POOL, pool.THREAD, pool.LOCK]] = self._words.ctypes.data, thread, lock or 0
                if not lock or not acquire(lock, 0) or start(self._library.address("worker"), words.ctypes.data) == -1:
                    break
                self._words[pool.WORKERS] = thread
            self.has_workers = True

    def forget_workers(self) -> None:
        self._words[:] = 0
        self.has_workers = False


_runtime: Runtime | None = None


def runtime() -> Runtime:
    global _runtime
    if _runtime is None:
        with COMPILING:
            _runtime = _runtime or Runtime()
    return _runtime


def _after_fork() -> None:
    """The child has none of the parent's threads; it starts its own when it needs them."""
    if _runtime:
        _runtime.forget_workers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
