"""A plan's machine code, bound to the sizes of one call.

The native entry function walks a table with the GIL released, and returns to Python only for a call to NumPy. A task is
a box of a stage's parallel loops. How many there are is decided here, from the stage's work and the number of threads.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.ir.types import Array
from fusewright.kernel.expr import Axis, at_first_iteration
from fusewright.kernel.loops import Stage
from fusewright.schedule.memory import arena
from fusewright.schedule.plan import Kernel, Plan
from fusewright.support.cancellation import raise_if_cancelled
from fusewright.support.guard_program import GuardProgram, Slot
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Values
from fusewright.targets.common import binding
from fusewright.targets.common.binding import LENGTH_AT, BoundCall, BoundJump, Word, unrolled
from fusewright.targets.cpu.codegen.code import StageCode, from_disk
from fusewright.targets.cpu.codegen.stage import FRACTION_BITS, LengthOfPiece, PiecesOf, ThreadStride
from fusewright.targets.cpu.runtime.entry import Entry, Runtime, runtime
from fusewright.targets.target import NotCached, TimedLaunch

# Work is counted in additions on one element.
_WORK_PER_TASK = 100_000  # several microseconds, against about one to hand a task over
_WORK_PER_TASK_AT_WORK = 25_000  # once the workers are awake, and their caches hold a share of the data
_TASKS_PER_THREAD = 8  # so that a thread which starts late or runs slowly holds up little
_WORK_TO_RELEASE_GIL = 5_000  # taking it back from a busy thread can cost milliseconds
_MOST_WORK_PER_TASK = 100_000_000  # an interruption waits for the tasks in hand
_WORK_BETWEEN_LOOKS = 2_000_000  # at the clock, to see whether it is time to handle signals

_END = 0, 0  # of a table: no code, and no call to make


@dataclass(frozen=True, slots=True)
class CpuLaunch:
    """Ready to run, from any thread, on inputs with the sizes and strides that it was bound to."""

    first_table: Array
    rest: tuple[
        tuple[BoundCall, Array], ...
    ]  # each call, and the table that follows it; its row has its number, from 1
    constants: tuple[Array, ...]
    makers: tuple[Callable[[], Array], ...]  # of the outputs, and then the arena if there is one
    uses_workers: bool
    runtime: Runtime
    code: Mapping[Stage, StageCode]  # the tables hold its addresses

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs, perhaps with the arena after them."""
        entry = self.runtime.entry_with_workers() if self.uses_workers else self.runtime.entry_alone
        made = [make() for make in self.makers]
        if stop := entry(self.first_table, *inputs, *self.constants, *made):
            self._run_rest(entry, stop, *inputs, *self.constants, *made)
        return made

    def emit(self, guards: GuardProgram, inputs: Sequence[Array | Slot]) -> list[Slot]:
        """Have a guard program do what a call does."""
        guards.kept.append(self.code)
        entry = guards.call(self.runtime.entry_with_workers) if self.uses_workers else self.runtime.entry_alone
        made = [self.runtime.write_making(guards, maker) for maker in self.makers]
        stop = guards.call(entry, self.first_table, *inputs, *self.constants, *made)
        if self.rest:
            guards.call(self._run_rest, entry, stop, *inputs, *self.constants, *made)
        return made

    def timed(self, plan: Plan, sizes: Values) -> TimedLaunch:
        """Each kernel gets a table of its own."""
        pieces: dict[
            int, tuple[int, Array | BoundCall | BoundJump, int]
        ] = {}  # by its first word: its place, it, its end
        words, calls, end = self.first_table.tolist(), iter(self.rest), 1
        for place, step in enumerate(unrolled(plan.steps, sizes)):
            start = end
            for _ in range(len(step.stages) if isinstance(step, Kernel) else 1):
                end += words[end + LENGTH_AT]
            if isinstance(step, Kernel):
                pieces[start] = place, np.array([words[0], *words[start:end], *_END], np.int64), end
            else:
                pieces[start] = place, next(calls)[0] if step else BoundJump.at(words, start), end

        def launch(inputs: Sequence[Array]) -> tuple[list[Array], list[tuple[int, float]]]:
            entry, made, seconds = self.runtime.entry_with_workers(), [make() for make in self.makers], []
            arrays, word = (*inputs, *self.constants, *made), 1
            with np.errstate(all="ignore"):
                while word in pieces:
                    place, piece, word = pieces[word]
                    if isinstance(piece, BoundJump):
                        word = piece.target if piece.flag.of(arrays) == piece.when else word
                        continue
                    started = time.perf_counter()
                    piece(arrays) if isinstance(piece, BoundCall) else entry(piece, *arrays)
                    seconds.append((place, time.perf_counter() - started))
            return made, seconds

        return launch

    def _run_rest(self, entry: Entry, stop: int, *arrays: Array) -> None:
        with np.errstate(all="ignore"):  # as in kernels; the setting at the user's line is long gone
            while stop:
                raise_if_cancelled()
                call, table = self.rest[stop - 1]
                call(arrays)
                stop = entry(table, *arrays)


class CpuProgram(binding.Bindable):
    def __init__(self, plan: Plan, code: Mapping[Stage, StageCode]) -> None:
        super().__init__(plan)
        self.code = code

    def __getstate__(self) -> dict[str, Any]:
        """Its machine code is on disk already, so a pickle has only the symbols."""
        return vars(self) | {"code": {stage: (x.entry.symbol, x.interface, x.work) for stage, x in self.code.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        symbols = dict.fromkeys(symbol for symbol, *_ in state["code"].values())
        entries = from_disk(symbols)
        if len(entries) < len(symbols):
            raise NotCached
        vars(self).update(state)
        self.code = {stage: StageCode(entries[symbol], *rest) for stage, (symbol, *rest) in state["code"].items()}

    def bind(self, sizes: Values, device: int | None) -> CpuLaunch:
        native = runtime()
        binder = _CpuBinder(self, sizes, native.threads)
        words = binder.table()
        may_be_long = binder.has_jumps or binder.work > _WORK_TO_RELEASE_GIL
        tasks_per_look = max(1, _WORK_BETWEEN_LOOKS // binder.largest_task) if may_be_long else 0
        table = np.concatenate([[tasks_per_look], words, _END])
        makers = [native.array_maker(*output.geometry(sizes)) for output in self.plan.outputs]
        if self.lifetimes or binder.row_bytes:
            makers.append(native.array_maker((binder.arena_bytes + binder.row_bytes,), np.dtype(np.uint8), None))
        rest = []
        for span, call in binder.rows(words) if binder.calls else ():
            if isinstance(call, BoundCall):  # its row ends one table, and its last word is the first of the next
                table[span.stop] = tasks_per_look
                rest.append((call, table[span.stop :]))
                table[span.start + 2] = len(rest)  # the row's second word, since the table has one before the rows
        return CpuLaunch(table, tuple(rest), self.plan.constants, tuple(makers), binder.uses_workers, native, self.code)


class _CpuBinder(binding.Binder):
    def __init__(self, program: CpuProgram, sizes: Values, threads: int) -> None:
        super().__init__(program, sizes)
        self._code, self._threads = program.code, threads
        self.work = self.row_bytes = 0
        self.largest_task = 1
        self.uses_workers = False

    def stage_row(self, stage: Stage, times: int) -> tuple[int, Word, list[Word]]:
        code, sizes = self._code[stage], self.sizes
        work = dims.largest(code.work, sizes)
        each = _WORK_PER_TASK_AT_WORK if self.uses_workers else _WORK_PER_TASK
        wanted = min(work // each, self._threads * _TASKS_PER_THREAD) if self._threads > 1 else 1
        wanted = max(wanted, work // _MOST_WORK_PER_TASK)
        pieces, most_tasks = _pieces(code.interface.grid, sizes, wanted, self._threads)
        thread_stride = 0
        for row, size in code.interface.rows.items():
            self.offsets[row] = self.arena_bytes + thread_stride
            thread_stride += arena.aligned(dims.largest(size, sizes))
        self.row_bytes = max(self.row_bytes, thread_stride * min(self._threads, most_tasks))
        self.work += work * times
        self.largest_task = max(self.largest_task, work // most_tasks)
        self.uses_workers |= most_tasks > 1

        def value(parameter: Hashable) -> Word:
            if type(parameter) is PiecesOf:
                return pieces[parameter.axis]
            if type(parameter) is LengthOfPiece:
                units, count = _units(parameter.axis, code.interface.grid, sizes), pieces[parameter.axis]
                return -(-(units << FRACTION_BITS) // (count + (count == 0)))
            return thread_stride if type(parameter) is ThreadStride else self.value(parameter)

        return code.entry.address, math.prod(pieces.values()), [*map(value, code.interface.parameters)]


def _units(axis: Axis, grid: Mapping[Axis, int], sizes: Values) -> Word:
    return -(-dims.evaluate(at_first_iteration(axis.extent), sizes) // grid[axis])


def _pieces(grid: Mapping[Axis, int], sizes: Values, wanted: int, threads: int) -> tuple[dict[Axis, Word], int]:
    """Cut the outermost axes first, into `wanted` boxes or a few more, so that the threads get equal shares.

    Returns the pieces of each axis, which may differ between a loop's iterations, and the largest number of boxes.
    """
    pieces, tasks = {}, 1
    for axis in grid:
        units = _units(axis, grid, sizes)
        most, count = units if type(units) is int else int(units.max()), max(1, -(-wanted // tasks))
        even = count + -count % (threads // math.gcd(tasks, threads))
        count = even if wanted >= threads and tasks * even <= 4 * wanted else count
        count = most if most < 2 * count else count  # or one piece would be twice as long as another
        pieces[axis] = min(count, units) if type(units) is int else np.minimum(count, units)
        tasks *= max(count, 1)
    return pieces, tasks
