"""Writes the size program of a plan for the CPU, which also cuts each stage into tasks.

A task is a box of a stage's parallel loops. How many there are follows from the stage's work and the number of threads.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from fusewright.kernel.expr import Axis, Buffer, at_first_iteration
from fusewright.kernel.loops import Stage
from fusewright.layouts.strides import dense_strides
from fusewright.schedule.plan import Kernel, Plan, Repeat, all_steps
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim
from fusewright.targets.common.binding import Binder, aligned, has_jumps, row_of
from fusewright.targets.common.table import HEADER_WORDS, ROLLED
from fusewright.targets.cpu.codegen.code import StageCode
from fusewright.targets.cpu.codegen.stage import FRACTION_BITS, LengthOfPiece, PiecesOf, ThreadStride
from fusewright.targets.cpu.runtime.program import END_OF_TABLE, THREADS, CpuProgram, OutputForm
from fusewright.targets.cpu.runtime.zeros import clearing_stages
from fusewright.targets.sizing.writer import Word, ceil_divide, gcd, less, maximum, minimum, select

# Work is counted in additions on one element.
_WORK_PER_TASK = 100_000  # several microseconds, against about one to hand a task over
_WORK_PER_TASK_AT_WORK = 25_000  # if the workers are awake anyway, and their caches hold a share of the data
_TASKS_PER_THREAD = 8  # so that a thread which starts late or runs slowly holds up little
_WORK_TO_RELEASE_GIL = 5_000  # taking it back from a busy thread can cost milliseconds
_MOST_WORK_PER_TASK = 100_000_000  # an interruption waits for the tasks in hand
_WORK_BETWEEN_LOOKS = 2_000_000  # at the clock, to see whether it is time to handle signals

_SMALLEST_FRESH = 1 << 25  # bytes; below this the C library uses blocks again, and clears them itself
_ELEMENTS_PER_TOUCH = 4
_MOST_ROLLED_WORDS = 4096  # a rolled loop's body is copied to the stack


def cpu_program(plan: Plan, code: Mapping[Stage, StageCode]) -> CpuProgram:
    """Its size program emits what `CpuProgram.bind` reads."""
    binder = _CpuBinder(plan, code)
    writer, outputs = binder.writer, []
    writer.emit([binder.spare_word])
    binder.write_rows(plan.steps)
    writer.emit([*END_OF_TABLE, binder.uses_workers, binder.arena_bytes + binder.row_bytes])
    for each, buffer in zip(plan.outputs, plan.arrays[len(plan.arrays) - len(plan.outputs) :], strict=True):
        is_plain = list(each.order) == sorted(each.order)
        strides = () if is_plain else dense_strides(each.type.shape, each.order, each.type.dtype.itemsize)
        writer.emit([binder.comes_zeroed.get(buffer, 0), *map(writer.size, (*each.type.shape, *strides))])
        outputs.append(OutputForm(each.type.dtype, each.type.rank, len(strides)))
    entries = {each.entry.symbol: each.entry for each in code.values()}
    return CpuProgram(
        writer.finished(), tuple(binder.calls), plan.constants, tuple(outputs), bool(binder.offsets), entries
    )


class _TaskSplit(NamedTuple):
    """How a stage is cut, in the iteration where it is largest."""

    counts: dict[Axis, Word]
    tasks: Word


class _CpuBinder(Binder):
    def __init__(self, plan: Plan, code: Mapping[Stage, StageCode]) -> None:
        super().__init__(plan)
        self._code, self._threads, largest = code, self.writer.symbol(THREADS), self.writer.largest
        kinds = dict.fromkeys(map(self._kind_of, plan.stages))
        heaviest = _greatest([largest(work) for work, grid in kinds if grid], 0)
        per_task = select(less(heaviest, 2 * _WORK_PER_TASK), _WORK_PER_TASK, _WORK_PER_TASK_AT_WORK)
        self._splits = {kind: self._split(*kind, per_task) for kind in kinds}
        self.uses_workers = less(1, _greatest([each.tasks for each in self._splits.values()], 1))
        self.row_bytes: Word = 0

        largest_task = _greatest([largest(work) // each.tasks for (work, _), each in self._splits.items()], 1)
        kernels = ((step, times) for step, times in all_steps(plan.steps) if isinstance(step, Kernel))
        total = sum(largest(code[x].work) * self.writer.size(times) for step, times in kernels for x in step.stages)
        self._clearing = clearing_stages(plan)
        other_work = total - sum(largest(code[each].work) for each in self._clearing)
        self.comes_zeroed = {x: self._is_barely_touched(x, other_work) for x in self._clearing.values()}
        """Whether an output is made as `np.zeros` makes it, in place of being cleared."""
        self._has_jumps = has_jumps(plan.steps)
        may_be_long = 1 if self._has_jumps else less(_WORK_TO_RELEASE_GIL, total)
        self.spare_word = may_be_long * maximum(1, _WORK_BETWEEN_LOOKS // largest_task)
        """The tasks between two looks at the clock, with which every table starts. Zero keeps the GIL."""

    def stage_row(self, stage: Stage) -> tuple[Word, Word, list[Word]]:
        code, writer, split = self._code[stage], self.writer, self._splits[self._kind_of(stage)]
        units = {axis: writer.size(_units(axis, multiple)) for axis, multiple in code.interface.grid.items()}
        pieces = {axis: minimum(count, units[axis]) for axis, count in split.counts.items()}
        for axis in (each for each in pieces if dims.symbols(each.extent).isdisjoint(self.plan.varying)):
            pieces[axis] = maximum(pieces[axis], 1)  # a piece of a split loop may be empty, unlike what is beside it
        thread_stride: Word = 0
        for row, size in code.interface.rows.items():
            self.offsets[row] = self.arena_bytes + thread_stride
            thread_stride += aligned(writer.largest(size))
        self.row_bytes = maximum(self.row_bytes, thread_stride * minimum(self._threads, split.tasks))

        def value(parameter: Hashable) -> Word:
            if type(parameter) is PiecesOf:
                return pieces[parameter.axis]
            if type(parameter) is LengthOfPiece:
                return ceil_divide(units[parameter.axis] * (1 << FRACTION_BITS), maximum(pieces[parameter.axis], 1))
            return thread_stride if type(parameter) is ThreadStride else self.value(parameter)

        tasks = math.prod(pieces.values())
        if stage in self._clearing:
            tasks = select(self.comes_zeroed[self._clearing[stage]], 0, tasks)
        return writer.symbol(code.entry.symbol), tasks, [*map(value, code.interface.parameters)]

    def write_counted_loop(self, loop: Repeat) -> Word:
        """An innermost loop of kernels is rolled into one row, since few of its words change."""
        kernels, writer = [step for step in loop.steps if isinstance(step, Kernel)], self.writer
        if len(kernels) < len(loop.steps) or self._has_jumps:
            return super().write_counted_loop(loop)
        with writer.loop(trip_count := maximum(writer.size(loop.trip_count), 0)):
            body = [word for each in kernels for stage in each.stages for word in row_of(*self.stage_row(stage))]
            if len(body) > _MOST_ROLLED_WORDS:
                writer.emit(body)
                return len(body) * trip_count
            changing = {place: word for place, word in enumerate(body) if writer.changes_with_loop(word)}
            fixed = [len(body), len(changing), *changing, *(0 if n in changing else x for n, x in enumerate(body))]
            length = HEADER_WORDS + len(fixed) + len(changing) * trip_count
            writer.emit([ROLLED, trip_count, length, *fixed], before_loop=True)
            writer.emit(changing.values())
        return length

    def _is_barely_touched(self, output: Buffer, work: Word) -> Word:
        """Otherwise clearing a block that is used again is cheaper than the faults of a fresh one."""
        is_large = less(_SMALLEST_FRESH, self.writer.size(output.nbytes))
        return is_large * less(_ELEMENTS_PER_TOUCH * work, self.writer.size(output.length))

    def _kind_of(self, stage: Stage) -> tuple[Dim, tuple[tuple[Axis, int], ...]]:
        """All that its split depends on."""
        return self._code[stage].work, tuple(self._code[stage].interface.grid.items())

    def _split(self, work: Dim, grid: Sequence[tuple[Axis, int]], work_per_task: Word) -> _TaskSplit:
        most_work, threads = self.writer.largest(work), self._threads
        wanted = minimum(most_work // work_per_task, select(less(1, threads), threads * _TASKS_PER_THREAD, 1))
        units = [self.writer.largest(_units(*each)) for each in grid]
        counts, tasks = cut(units, maximum(wanted, most_work // _MOST_WORK_PER_TASK), threads)
        return _TaskSplit(dict(zip(dict(grid), counts, strict=True)), tasks)


def cut(extents: Sequence[Word], wanted: Word, threads: Word) -> tuple[list[Word], Word]:
    """Cut the outermost axes first, into `wanted` boxes or a few more, so that the threads get equal shares.

    Returns the pieces of each axis, and the number of boxes.
    """
    counts: list[Word] = []
    tasks: Word = 1
    for extent in extents:
        count, step = maximum(1, ceil_divide(wanted, tasks)), threads // gcd(tasks, threads)
        even = ceil_divide(count, step) * step
        count = select(maximum(less(wanted, threads), less(4 * wanted, tasks * even)), count, even)
        counts.append(select(less(extent, 2 * count), extent, count))  # or one piece would be twice as long as another
        tasks *= maximum(counts[-1], 1)
    return counts, tasks


def _units(axis: Axis, multiple: int) -> Dim:
    return dims.ceil_divide(at_first_iteration(axis.extent), multiple)


def _greatest(words: Sequence[Word], least: Word) -> Word:
    return functools.reduce(maximum, words, least)
