"""The thread pool, as native code that runs without the GIL.

Each thread has a share of the tasks, the same share in each call so that its cache stays useful, and helps with the
others' when its own is done. The caller works too, and waits only for tasks that were claimed, so a worker that is
asleep, late or missing never holds a call up. Workers spin briefly and then sleep on one of CPython's own locks,
which every platform has. That also keeps them out of the way of a long BLAS call.

The caller polls for signals, such as Ctrl-C, between tasks. It counts them, looks at the clock after every so many, and
takes the GIL ten times a second, so a short call pays only for counting. A handler that raises cancels the job. A task
that cannot be kept short polls for itself, through the function in the first word of its thread's `poll`.
"""

from __future__ import annotations

from fusewright.kernel.builder import BOOL, INT, POINTER, State, Value, lesser, select
from fusewright.targets.cpu.codegen.llvm import Function, Module
from fusewright.targets.cpu.runtime.python_api import C_INT

# The pool's memory, in 64-bit words. Words that threads contend for have a cache line each.
BUSY, UNFINISHED = 0, 16
STAGE, ARRAYS, PARAMETERS, TASKS, SHARES, IS_CANCELLED, WORKERS = range(32, 39)
FIRST_THREAD, WORDS_PER_THREAD = 48, 16
# Within a thread's words, which are also a worker's `poll`. Thread 0 is the caller.
_POLL_FUNCTION, UNCLAIMED, POOL, THREAD, LOCK, IS_ASLEEP = range(6)

PYTHON_SYMBOLS = (
    "PyThread_acquire_lock", "PyThread_release_lock", "PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals",
    "PyObject_CallNoArgs", "PyObject_IsTrue", "Py_DecRef",
)  # fmt: skip

_COUNT_BITS = 48
_COUNT = (1 << _COUNT_BITS) - 1
_SPINS_BEFORE_SLEEP = 4000  # about 0.1 ms


# The caller's `poll`: the state of its polling, in 64-bit words. The last two are a C `timespec`.
_TASKS_LEFT, _TASKS_PER_LOOK, _THREAD_STATE, _MUST_STOP, _WATCH, _IS_STALE = range(1, 7)
_LAST_CHECK, _SECONDS, _NANOSECONDS = range(7, 10)

_NANOSECONDS_BETWEEN_CHECKS = 100_000_000  # taking the GIL from a busy thread costs 5 ms
_TIME_UTC = 1


def write_pool(module: Module) -> None:
    """Define `run_stage(pool, threads, poll, stage, arrays, parameters, tasks)` and `worker(its words)`."""
    module.define("poll_signals", _poll_signals, [POINTER], INT)
    module.define("poll_cancellation", _poll_cancellation, [POINTER], INT)
    module.define("take_tasks", _take_tasks, [POINTER, INT, POINTER])
    module.define("run_stage", _run_stage, [POINTER, INT, POINTER, POINTER, POINTER, POINTER, INT])
    module.define("worker", _worker, [POINTER])


def _words_of(f: Function, pool: Value, thread: Value) -> Value:
    return f.advance(pool, thread * WORDS_PER_THREAD + FIRST_THREAD)


def _is_open_to(thread: Value, unclaimed: Value) -> Value:
    """The word holds the job's number of shares above its count: only threads that have a share have rows."""
    return ((unclaimed & _COUNT) != 0) & (thread < unclaimed >> _COUNT_BITS)


def _take_tasks(f: Function, pool: Value, thread: Value, poll: Value) -> None:
    """Only the caller counts tasks. The tasks of a cancelled job are claimed as usual, but not done."""
    threads = f.atomic_load(f.advance(pool, WORKERS)) + 1
    with f.each(threads) as distance:
        owner = (thread + distance) % threads
        unclaimed = f.advance(_words_of(f, pool, owner), UNCLAIMED)

        def claim(seen: State) -> State:
            with f.when(f.compare_and_swap(unclaimed, seen[0], seen[0] - 1)):
                # Only now is the job sure to stay: it cannot end before this task does.
                stage, arrays, parameters = (f.load_word(pool, at, POINTER) for at in (STAGE, ARRAYS, PARAMETERS))
                tasks, shares = (f.load_word(pool, at) for at in (TASKS, SHARES))
                is_wanted = f.atomic_load(f.advance(pool, IS_CANCELLED)) == 0
                with f.when(is_wanted):
                    task = (owner + 1) * tasks / shares - (seen[0] & _COUNT)
                    f.call_void(stage, arrays, parameters, task, thread, poll)
                f.atomic_update("sub", f.advance(pool, UNFINISHED), 1)
                with f.when(is_wanted & (thread == 0)):
                    _count_task(f, poll)
                    _cancel_if_stopped(f, pool, poll)
            return (f.atomic_load(unclaimed),)

        f.loop(lambda seen: _is_open_to(thread, seen[0]), claim, (f.atomic_load(unclaimed),))


def _run_stage(
    f: Function, pool: Value, threads: Value, poll: Value, stage: Value, arrays: Value, parameters: Value, tasks: Value
) -> None:
    caller, shares = f.constant(0), lesser(tasks, threads)
    (has_pool,) = f.branch(
        shares > 1, lambda: (f.atomic_update("xchg", f.advance(pool, BUSY), 1) == 0,), (f.constant(False, BOOL),)
    )
    with f.when(~has_pool):  # too little work, or another thread's call has the pool
        with f.each(tasks) as task:
            f.call_void(stage, arrays, parameters, task, caller, poll)
            _count_task(f, poll)
            f.leave_if(must_stop(f, poll))
        f.leave()
    shares = lesser(shares, f.atomic_load(f.advance(pool, WORKERS)) + 1)
    job = {STAGE: stage, ARRAYS: arrays, PARAMETERS: parameters, TASKS: tasks, SHARES: shares, UNFINISHED: tasks}
    for word, value in (*job.items(), (IS_CANCELLED, f.constant(0))):
        f.store(f.advance(pool, word), value)
    with f.each(shares) as thread:
        own = _words_of(f, pool, thread)
        share = (thread + 1) * tasks / shares - thread * tasks / shares
        f.atomic_update("xchg", f.advance(own, UNCLAIMED), shares << _COUNT_BITS | share)
        with f.when(f.atomic_update("xchg", f.advance(own, IS_ASLEEP), 0) != 0):
            f.call_void("PyThread_release_lock", f.load_word(own, LOCK, POINTER))
    f.call_void("take_tasks", pool, caller, poll)

    def wait(spins: State) -> State:
        _pause(f)
        with f.when(spins[0] > _SPINS_BEFORE_SLEEP):  # the worker may be waiting for this very processor
            f.call("sched_yield", C_INT)
            f.call("poll_signals", INT, poll)
            _cancel_if_stopped(f, pool, poll)
        return (spins[0] + 1,)

    # The count goes below zero in a child that was forked in the middle of a task.
    f.loop(lambda _: f.atomic_load(f.advance(pool, UNFINISHED)) > 0, wait, (f.constant(0),))
    with f.when(f.atomic_update("xchg", f.advance(pool, BUSY), 0) == 0):
        # A signal's handler forked, and this is the child, which lacks the workers' tasks.
        f.store(f.advance(poll, _MUST_STOP), f.constant(-1))


def _cancel_if_stopped(f: Function, pool: Value, poll: Value) -> None:
    with f.when(must_stop(f, poll)):
        f.atomic_update("xchg", f.advance(pool, IS_CANCELLED), -1)


def _poll_cancellation(f: Function, own: Value) -> None:
    f.leave(f.atomic_load(f.advance(f.load_word(own, POOL, POINTER), IS_CANCELLED)))


def _worker(f: Function, own: Value) -> None:
    pool, thread = f.load_word(own, POOL, POINTER), f.load_word(own, THREAD)
    unclaimed, is_asleep = f.advance(own, UNCLAIMED), f.advance(own, IS_ASLEEP)
    f.store(f.advance(own, _POLL_FUNCTION), f.address_of("poll_cancellation"))

    def work(idle: State) -> State:
        has_work = _is_open_to(thread, f.atomic_load(unclaimed))
        with f.when(has_work):
            f.call_void("take_tasks", pool, thread, own)
        _pause(f)
        is_tired = ~has_work & (idle[0] > _SPINS_BEFORE_SLEEP)
        with f.when(is_tired):
            f.atomic_update("xchg", is_asleep, 1)
            # A job may have come just now. Whoever clears the flag first decides: a caller that does owes a release.
            (must_wait,) = f.branch(
                _is_open_to(thread, f.atomic_load(unclaimed)),
                lambda: (f.atomic_update("xchg", is_asleep, 0) == 0,),
                (f.constant(True, BOOL),),
            )
            with f.when(must_wait):
                f.call("PyThread_acquire_lock", C_INT, f.load_word(own, LOCK, POINTER), f.constant(1, C_INT))
        return (select(has_work | is_tired, 0, idle[0] + 1),)

    f.loop(lambda _: f.constant(True, BOOL), work, (f.constant(0),))


def _pause(f: Function) -> None:
    if f.module.target.is_x86:
        f.call_void("llvm.x86.sse2.pause")
    else:
        f.call_void("llvm.aarch64.isb", f.constant(15, C_INT))


def start_polling(f: Function, tasks_per_look: Value) -> Value:
    """Release the GIL, unless `tasks_per_look` is zero. The count then starts below one, and never runs out."""
    poll = f.stack_slot(INT.itemsize * (_NANOSECONDS + 1))
    f.store(f.advance(poll, _POLL_FUNCTION), f.address_of("poll_signals"))
    for word in _TASKS_LEFT, _TASKS_PER_LOOK:
        f.store(f.advance(poll, word), tasks_per_look)
    for word in _MUST_STOP, _WATCH, _IS_STALE, _LAST_CHECK:
        f.store(f.advance(poll, word), f.constant(0))
    with f.when(tasks_per_look != 0):
        f.store(f.advance(poll, _THREAD_STATE), f.call("PyEval_SaveThread", POINTER))
    return poll


def set_watch(f: Function, poll: Value, watch: Value) -> None:
    """A Python function, which says whether the running code should leave at its next chance. It may raise."""
    f.store(f.advance(poll, _WATCH), watch)


def end_polling(f: Function, poll: Value) -> None:
    with f.when(f.load_word(poll, _TASKS_PER_LOOK) != 0):
        f.call_void("PyEval_RestoreThread", f.load_word(poll, _THREAD_STATE, POINTER))


def _count_task(f: Function, poll: Value) -> None:
    left = f.load_word(poll, _TASKS_LEFT) - 1
    f.store(f.advance(poll, _TASKS_LEFT), left)
    with f.when(left == 0):
        f.call("poll_signals", INT, poll)


def must_stop(f: Function, poll: Value) -> Value:
    """Whether a signal's handler, or the watch, has raised."""
    return f.load_word(poll, _MUST_STOP) != 0


def _poll_signals(f: Function, poll: Value) -> None:
    """Run the handlers of pending signals, if the clock says that it is time. Negative once one has raised.

    After them it calls the poll's watch, if there is one. Once that has said True, the result is 1.
    """
    tasks_per_look = f.load_word(poll, _TASKS_PER_LOOK)
    f.leave_if(must_stop(f, poll) | (tasks_per_look == 0), f.load_word(poll, _MUST_STOP))
    f.store(f.advance(poll, _TASKS_LEFT), tasks_per_look)
    f.call("timespec_get", C_INT, f.advance(poll, _SECONDS), f.constant(_TIME_UTC, C_INT))
    now = f.load_word(poll, _SECONDS) * 10**9 + f.load_word(poll, _NANOSECONDS, C_INT).cast(INT)
    last = f.load_word(poll, _LAST_CHECK)
    is_due = (last != 0) & ((now - last).as_unsigned() > _NANOSECONDS_BETWEEN_CHECKS)  # also if the clock was set back
    f.store(f.advance(poll, _LAST_CHECK), select(is_due | (last == 0), now, last))
    with f.when(is_due):
        f.call_void("PyEval_RestoreThread", f.load_word(poll, _THREAD_STATE, POINTER))
        f.store(f.advance(poll, _MUST_STOP), f.call("PyErr_CheckSignals", C_INT).cast(INT))
        with f.when(~must_stop(f, poll) & (f.load_word(poll, _WATCH) != 0)):
            answer = f.call("PyObject_CallNoArgs", POINTER, f.load_word(poll, _WATCH, POINTER))
            f.store(f.advance(poll, _MUST_STOP), select(answer.bitcast(INT) == 0, f.constant(-1), 0))
            with f.when(answer.bitcast(INT) != 0):
                f.store(f.advance(poll, _IS_STALE), f.call("PyObject_IsTrue", C_INT, answer).cast(INT))
                f.call_void("Py_DecRef", answer)
        f.call("PyEval_SaveThread", POINTER)
    f.leave(f.load_word(poll, _MUST_STOP) | f.load_word(poll, _IS_STALE))
