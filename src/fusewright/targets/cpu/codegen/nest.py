"""The LLVM function for a whole loop nest, `nest(frame, poll, pool, threads)`, which returns the number of an exit.

The frame is 64-bit words: the number of the assumption that failed or -1, the iterations that were counted, an address
and a capacity for each buffer, and then the parameters, which the exit's values overwrite. A threaded loop is outlined
as a stage for the thread pool.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from fusewright.kernel import terms
from fusewright.kernel.builder import INT, POINTER, Value, greater, lesser
from fusewright.kernel.statements import Assign, Nest, NestLoop, Read, Reserve, SideExit, operands_of, statements_in
from fusewright.kernel.terms import Term
from fusewright.targets.cpu.codegen.lanes import LaneWriter, lane_count
from fusewright.targets.cpu.codegen.llvm import Function, Module
from fusewright.targets.cpu.codegen.processors import Processor
from fusewright.targets.cpu.codegen.ssa import typed
from fusewright.targets.cpu.codegen.statements import (
    TICKS_PER_POLL,
    Failure,
    FunctionState,
    StatementWriter,
    alias_classes,
)

NAME = "nest"
BLAME, TICKS, FIRST_BUFFER = range(3)

_HAS_FAILED, _COUNT, _CHUNK, _FIRST_CAPTURE = range(4)  # the words of a threaded loop's context
_CHAINS = 4  # vectors in a long reduction, whose additions overlap
_WORK_PER_TASK, _TASKS_PER_THREAD = 20_000, 8


def nest_text(nest: Nest, target: Processor) -> str:
    module = Module(target)
    module.define(NAME, functools.partial(_write_nest, nest), [POINTER, POINTER, POINTER, INT], INT)
    return module.text()


def _write_nest(nest: Nest, f: Function, frame: Value, poll: Value, pool: Value, threads: Value) -> None:
    values, polls = f.advance(frame, FIRST_BUFFER + 2 * nest.buffers), f.variable(INT)
    f.store(polls, f.constant(0))

    def count_and_poll(is_a_barrier: bool) -> Value:
        f.store(polls, f.load(polls) + TICKS_PER_POLL - f.load(around.countdown))
        return _polled(f, poll, is_a_barrier)

    around = FunctionState(f, alias_classes(nest.body), f.advance(frame, FIRST_BUFFER), *_counters(f), count_and_poll)
    parameters = {each: _parameter(f, f.advance(values, place), each) for place, each in enumerate(nest.parameters)}
    blame, labels = f.variable(INT), dict[Hashable, str]()

    def leave(writer: StatementWriter, exit_: SideExit, site: Hashable) -> str:
        """All that leave by one exit share its stores, so long as they mean the same values by its leaves."""
        key = exit_, *(writer.values[each].text for each in terms.leaves_of(exit_.values))
        if key not in labels:
            leaves = {each: writer.values[each] for each in terms.leaves_of(exit_.values)}
            with f.aside() as labels[key]:
                inner = StatementWriter(around, leaves, leave)
                for place, term in enumerate(exit_.values):
                    f.store(f.advance(values, place), inner.value(term))
                inner.count_strip()
                f.store(f.advance(frame, BLAME), f.load(blame))
                ticks = f.load(polls) + TICKS_PER_POLL - f.load(around.countdown)
                f.store(f.advance(frame, TICKS), ticks - f.load(around.elements))
                f.leave(f.constant(nest.exits.index(exit_)))
        if (key, site) not in labels:
            with f.aside() as labels[key, site]:
                f.store(blame, f.constant(-1 if site is None else nest.assumptions.index(site)))
                f.jump(labels[key])
                f.begin(f.label("unreached"))
        return labels[key, site]

    writer = _ScheduledWriter(around, parameters, leave)
    writer.run_stage = functools.partial(f.call_void, "run_stage", pool, threads, poll)
    writer.threads, writer.buffer_count = threads, nest.buffers
    writer.body(nest.body)


def _parameter(f: Function, address: Value, term: Term) -> Value:
    bounds = f", !range !{{i64 {term.low}, i64 {term.high + 1}}}" if term.dtype == INT and term.is_bounded else ""
    return f.load(address, term.dtype, tag=bounds)


def _counters(f: Function) -> tuple[Value, Value, Value]:
    slots = f.variable(INT), f.variable(INT), f.variable(INT)
    for slot, start in zip(slots, (TICKS_PER_POLL, 0, 0), strict=True):
        f.store(slot, f.constant(start))
    return slots


def _polled(f: Function, poll: Value, is_a_barrier: bool) -> Value:
    """Otherwise LLVM is told that it leaves memory alone, so that values stay in registers around the loop."""
    function, effects = f.load(poll, POINTER), "" if is_a_barrier else " memory(inaccessiblemem: readwrite)"
    return f.emit(INT, 1, f"call i64 {function.text}({typed(poll)}) cold{effects}")


class _ScheduledWriter(StatementWriter):
    """It follows the schedule of each loop."""

    run_stage: Callable[..., None]
    threads: Value
    buffer_count: int

    def on_NestLoop(self, loop: NestLoop) -> None:
        if not (loop.count and (loop.is_threaded or loop.is_vectorized)):
            return super().on_NestLoop(loop)
        self.hoist_from(loop)
        count = self.value(loop.count)
        with self._speculation(loop) as on_failure:
            if loop.is_threaded:
                return self._on_threads(loop, count, on_failure)
            return self.chunk(loop, self.f.constant(0), count, on_failure)

    def chunk(self, loop: NestLoop, start: Value, stop: Value, on_failure: Failure) -> None:
        outside, (self.on_failure, self.can_pause) = (self.on_failure, self.can_pause), (on_failure, False)

        def at_top(writer: StatementWriter, exit_: SideExit, site: Hashable) -> str:
            """For polls among lanes, where an inner loop's exit would need one lane's values."""
            return on_failure(writer, loop.at_top, None)

        rest: Value | None = start
        lanes = lane_count(loop, self.f.module.target)
        is_a_long_chain = loop.reduction and loop.count and terms.estimate(loop.count) >= 2 * _CHAINS * lanes
        for width in ([_CHAINS * lanes] if is_a_long_chain else []) + [lanes] if loop.is_vectorized else ():
            assert rest is not None
            rest = LaneWriter(self, loop, width, on_failure if loop.is_elementwise else at_top).run(rest, stop)
        if rest is not None:
            self.in_order(loop, rest, stop)
        self.on_failure, self.can_pause = outside

    @contextmanager
    def _speculation(self, loop: NestLoop) -> Iterator[Failure]:
        """Gives the way to fail inside the loop, which leaves no iteration half done."""
        f, outside = self.f, self.on_failure
        if not (loop.saved or loop.is_threaded):
            yield outside
            return
        copies = []
        for memory, marks in loop.saved:
            first, end = map(self.value, memory.span())
            copies.append(
                (first.bitcast(POINTER), copy := f.call("save_bytes", POINTER, first, end - first), end - first)
            )
            self.values[marks] = copy.bitcast(INT) + (end - first) + (self.value(memory.address) - first)

        def release() -> None:
            for _, copy, _ in copies:
                f.call_void("PyMem_RawFree", copy)

        leaving = outside(self, loop.before, loop.site)
        with f.aside() as undoing:
            for place, copy, size in copies:
                with f.when(copy.bitcast(INT) != 0):
                    f.call_void("restore_bytes", place, copy, size)
            release()
            f.jump(leaving)
            f.begin(f.label("unreached"))
        for _, copy, _ in copies:
            f.jump_if(copy.bitcast(INT) == 0, undoing, rare=True)
        yield lambda writer, exit_, site: undoing
        release()

    def _on_threads(self, loop: NestLoop, count: Value, on_failure: Failure) -> None:
        f, inside = self.f, list(statements_in(loop.body))
        used = [term for each in inside for term in operands_of(each)]
        # A guard may take a sum apart, so the summands are passed too.
        reached = terms.walk(used, lambda each: each in self.values and each.op not in ("sum", "nonnegative"))
        captured = [each for each in reached if each in self.values and each.op != "constant"]
        assigned = {each.variable for each in inside if isinstance(each, Assign)}
        read = dict.fromkeys(x.variable for x in inside if isinstance(x, Read) and x.variable not in assigned)
        passed = [*(self.values[each] for each in captured), *(f.load(self.slot(x), x.dtype) for x in read)]

        def write_task(task: Function, context: Value, _: Value, number: Value, thread: Value, poll: Value) -> None:
            places = (task.advance(context, _FIRST_CAPTURE + n) for n in range(len(passed)))
            given = {each: _parameter(task, next(places), each) for each in captured}
            has_failed = task.advance(context, _HAS_FAILED)
            buffer_count = self.buffer_count * any(isinstance(each, Reserve) for each in inside)
            buffers = task.stack_slot(16 * buffer_count)
            for word in range(2 * buffer_count):
                task.store(task.advance(buffers, word), task.constant(0))

            def must_stop(is_a_barrier: bool) -> Value:
                is_over = (_polled(task, poll, is_a_barrier) < 0) | (task.atomic_load(has_failed) != 0)
                return -is_over.cast(INT)

            failed, end = task.label("failed"), task.label("end")
            around = FunctionState(task, self.around.alias_classes, buffers, *_counters(task), must_stop)
            writer = _ScheduledWriter(around, given, lambda *_: failed)
            for variable, place in zip(read, places, strict=True):
                task.store(writer.slot(variable), task.load(place, variable.dtype))
            length = task.load_word(context, _CHUNK)
            stop = lesser((number + 1) * length, task.load_word(context, _COUNT))
            with writer.scope():
                writer.chunk(loop, number * length, stop, writer.on_failure)
            task.jump(end)
            task.begin(failed)
            task.atomic_update("xchg", has_failed, 1)
            task.jump(end)
            task.begin(end)
            for buffer in range(buffer_count):
                task.call_void("PyMem_RawFree", task.load_word(buffers, 2 * buffer, POINTER))

        name = f"task{len(f.module.definitions)}"
        f.module.define(name, write_task, [POINTER, POINTER, INT, INT, POINTER])
        lanes = lane_count(loop, f.module.target) if loop.is_vectorized else 1
        count = greater(0, count)
        affordable = (count.cast(terms.FLOAT) * self.value(loop.work).cast(terms.FLOAT)) / _WORK_PER_TASK
        wanted = greater(1, lesser(affordable, (self.threads * _TASKS_PER_THREAD).cast(terms.FLOAT)).cast(INT))
        length = (count / wanted + lanes) & -lanes
        context = f.stack_slot(INT.itemsize * (_FIRST_CAPTURE + len(passed)))
        for word, value in enumerate([f.constant(0), count, length, *passed]):
            f.store(f.advance(context, word), value)
        self.run_stage(f.address_of(name), context, context, (count + length - 1) / length)
        f.store(self.around.countdown, f.load(self.around.countdown) - count * self.value(loop.work))
        if loop.is_elementwise:
            f.store(self.around.elements, f.load(self.around.elements) + count * self.value(loop.work))
        has_failed = (f.load_word(context, _HAS_FAILED) != 0) | (self.around.poll(False) < 0)
        f.store(self.around.countdown, f.constant(TICKS_PER_POLL))
        f.jump_if(has_failed, on_failure(self, loop.before, loop.site), rare=True)
