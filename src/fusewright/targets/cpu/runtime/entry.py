"""The native side of a call: one entry function that walks a table of stages, and the pool that it uses.

It is linked once in a process and never unloaded, because workers may be running it at exit. There is a Python
function for each limit on threads, so that a new limit reaches launches that were bound earlier.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
from collections.abc import Callable, Sequence

import numpy as np

from fusewright.ir.types import Array, DType
from fusewright.kernel.builder import BYTE, INT, POINTER, State, Value, select
from fusewright.support import disk_cache
from fusewright.support.cancellation import raise_if_cancelled
from fusewright.support.guard_program import GuardProgram, Slot
from fusewright.support.locks import BOOKKEEPING, COMPILING
from fusewright.support.threads import allowed_here, pool_size
from fusewright.targets.common.table import CALL, CALL_IF, HEADER_WORDS, JUMP, LENGTH_AT, ROLLED
from fusewright.targets.cpu.codegen import machine
from fusewright.targets.cpu.codegen.llvm import Function, Module
from fusewright.targets.cpu.codegen.processors import Processor, host
from fusewright.targets.cpu.runtime import allocator, nest_support, pool
from fusewright.targets.cpu.runtime.python_api import (
    array_data,
    builtin_function,
    data_of,
    keep_forever,
    python_function,
    python_symbols,
)
from fusewright.targets.cpu.runtime.size_interpreter import write_size_interpreter

Entry = Callable[..., int]


def runtime_text(target: Processor) -> str:
    module = Module(target)
    pool.write_pool(module)
    allocator.write_allocator(module)
    nest_support.write_nest_support(module)
    write_size_interpreter(module)
    module.define("run_rolled", _run_rolled, [POINTER, INT, POINTER, POINTER, POINTER])
    module.define("entry", _entry, [POINTER, POINTER, INT], POINTER)
    return module.text()


def _entry(f: Function, own: Value, arguments: Value, count: Value) -> None:
    """`entry(table, *arrays)`, by CPython's fast calling convention. A new NumPy scalar may stand for an output.

    `own` is an ndarray too, of the pool's address, the most threads to use, and the poll's watch. It stops at the first
    call that is to be made, and returns the word at which its row starts. At the end of the table it returns 0.
    """
    table, arrays = array_data(f, f.load(arguments, POINTER)), f.emit(POINTER, 1, f"alloca ptr, i64 {count.text}")
    with f.each(count - 1) as place:
        f.store(f.advance(arrays, place), data_of(f, f.load_word(arguments, place + 1, POINTER)))
    settings = array_data(f, own)
    shared = f.load(settings, POINTER), f.load_word(settings, 1)
    poll = pool.start_polling(f, f.load(table))
    pool.set_watch(f, poll, f.load_word(settings, 2))

    def flag_of(row: Value) -> State:
        place, offset = (f.load_word(row, HEADER_WORDS + word) for word in range(2))
        return (f.load(f.advance(f.load_word(arrays, place, POINTER), offset, BYTE), BYTE) != 0,)

    def goes_on(state: State) -> Value:
        code = f.load(state[0])
        (is_call,) = f.branch(code == CALL_IF, lambda: flag_of(state[0]), (code == CALL,))
        return ~is_call & ~pool.must_stop(f, poll)

    def run(state: State) -> State:
        (row,) = state
        code, tasks, length = (f.load_word(row, word) for word in range(HEADER_WORDS))
        with f.when((code != JUMP) & (code != CALL_IF) & (code != ROLLED)):
            _run_stage_at(f, row, (*shared, poll), arrays)
        with f.when(code == ROLLED):
            f.call_void("run_rolled", *shared, poll, arrays, row)

        def jump() -> State:
            return (select(flag_of(row)[0] == (f.load_word(row, HEADER_WORDS + 2) != 0), tasks, length),)

        return (f.advance(row, f.branch(code == JUMP, jump, (length,))[0]),)

    (last,) = f.loop(goes_on, run, (f.advance(table, 1),))
    pool.end_polling(f, poll)
    f.leave_if(pool.must_stop(f, poll), f.constant(0, POINTER))
    word = (last.bitcast(INT) - table.bitcast(INT)) / INT.itemsize
    f.leave(f.call("PyLong_FromLongLong", POINTER, select(f.load_word(last, 1) == 0, 0, word)))


def _run_rolled(f: Function, shared: Value, threads: Value, poll: Value, arrays: Value, loop: Value) -> None:
    """It changes a copy of the body, since other threads may be running the same table."""
    trip_count, length, changes = (f.load_word(loop, word) for word in (1, HEADER_WORDS, HEADER_WORDS + 1))
    places, body = f.advance(loop, HEADER_WORDS + 2), f.emit(POINTER, 1, f"alloca i64, i64 {length.text}")
    with f.each(length) as word:
        f.store(f.advance(body, word), f.load_word(places, changes + word))

    def run(state: State) -> State:
        _run_stage_at(f, row := f.advance(body, state[0]), (shared, threads, poll), arrays)
        f.leave_if(pool.must_stop(f, poll))
        return (state[0] + f.load_word(row, LENGTH_AT),)

    with f.each(trip_count) as iteration:
        values = f.advance(places, changes + length + iteration * changes)
        with f.each(changes) as change:
            f.store(f.advance(body, f.load_word(places, change)), f.load_word(values, change))
        f.loop(lambda state: state[0] < length, run, (f.constant(0),))


def _run_stage_at(f: Function, row: Value, threading: Sequence[Value], arrays: Value) -> None:
    f.call_void(
        "run_stage", *threading, f.load(row, POINTER), arrays, f.advance(row, HEADER_WORDS), f.load_word(row, 1)
    )


def cached_object_code(name: str, text_for: Callable[[Processor], str]) -> bytes:
    """A part of the runtime, compiled. Only our own source decides its text, so a hit need not even write it."""
    key = f"{name} {machine.identity(host())}"
    if (code := disk_cache.get("runtime", key)) is None:
        code = machine.object_code(text_for(host()), host(), optimize=False)
        disk_cache.put("runtime", key, code)
    return code


class Runtime:
    """The process's entry function, thread pool and allocator."""

    def __init__(self) -> None:
        self.threads = pool_size()
        self._words = np.zeros(pool.FIRST_THREAD + pool.WORDS_PER_THREAD * self.threads, np.int64)
        imports = python_symbols("PyLong_FromLongLong", *pool.PYTHON_SYMBOLS, *nest_support.PYTHON_SYMBOLS)
        code = cached_object_code("entry", runtime_text)
        exports = "entry", "worker", "run_size_program", *allocator.EXPORTS, *nest_support.EXPORTS
        self._library = machine.Library(code, exports, imports | allocator.imports())
        self.for_nests = imports | {name: self._library.address(name) for name in nest_support.FOR_NESTS}
        """The symbols that a loop nest may import."""
        word = ctypes.c_int64
        self._run_nest = ctypes.PYFUNCTYPE(None, *[word] * 5, ctypes.py_object)(self._library.address("run_nest"))
        self.free_buffers = ctypes.PYFUNCTYPE(None, word, word)(self._library.address("free_buffers"))
        self.run_size_program = builtin_function(b"run_size_program", self._library.address("run_size_program"), None)
        self._pool = self._words.ctypes.data
        self._entries: dict[int, Entry] = {}
        self.entry_alone = self._new_entry(1)
        self._allocator = allocator.Allocator(self._library)
        keep_forever(self)

    def entry_with_workers(self) -> Entry:
        """With as many as this thread may use now. Each is started when it is first wanted."""
        threads = allowed_here()
        return self._entries.get(threads) or self._new_entry(threads)

    def run_nest(self, nest: int, frame: int, exit_: int, watch: Callable[[], object]) -> None:
        self.entry_with_workers()
        self._run_nest(nest, frame, self._pool, allowed_here(), exit_, watch)

    def array_maker(self, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None) -> Callable[[], Array]:
        size = math.prod(shape) * dtype.itemsize
        pooled = self._allocator.new_huge_array if size >= allocator.SMALLEST_HELD else self._allocator.new_array
        make = pooled if size >= allocator.SMALLEST_POOLED else np.ndarray
        return functools.partial(make, shape, dtype, None, 0, strides)

    @staticmethod
    def write_making(program: GuardProgram, maker: Callable[[], Array]) -> Slot:
        match maker:
            case functools.partial(func=np.ndarray, args=(shape, dtype, _, _, strides)):
                return program.new_array(shape, dtype, strides)
        return program.call(maker)

    def forget_threads(self) -> None:
        self._words[:] = 0
        self._entries.clear()
        self._allocator.forget_sweeper()

    def _new_entry(self, threads: int) -> Entry:
        own = np.array([self._words.ctypes.data, threads, id(raise_if_cancelled)], np.int64)
        with BOOKKEEPING:
            self._start_workers(threads)
            return self._entries.setdefault(threads, builtin_function(b"run_plan", self._library.address("entry"), own))

    def _start_workers(self, threads: int) -> None:
        """If the system refuses a thread, calls go on with those that there are."""
        new_lock = python_function("PyThread_allocate_lock", ctypes.c_void_p)
        acquire = python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
        start = python_function("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
        for thread in range(self._words[pool.WORKERS] + 1, threads):
            words = self._words[pool.FIRST_THREAD + pool.WORDS_PER_THREAD * thread :]
            lock = new_lock()
            if not lock or not acquire(lock, 0):
                break
            words[[pool.POOL, pool.THREAD, pool.LOCK]] = self._words.ctypes.data, thread, lock
            self._words[pool.WORKERS] = thread  # first, so that no Ctrl-C can leave two workers with one number
            if start(self._library.address("worker"), words.ctypes.data) == -1:
                break  # the others will do its share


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
        _runtime.forget_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
