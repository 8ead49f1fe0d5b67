"""Writes the size program that binds a plan to the sizes of one call, by filling in its launch table.

This is the only place where sizes become numbers, for every front end and every back end. A loop has its rows once for
each iteration, so the code knows nothing of loops, and a slice that moves with the induction variable is only another
offset. A loop that has a condition instead has its rows once, between two rows that jump.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

from fusewright.kernel.builder import BOOL
from fusewright.kernel.expr import Buffer
from fusewright.kernel.loops import Stage
from fusewright.ops.calls import Check
from fusewright.schedule.memory.liveness import lifetimes
from fusewright.schedule.plan import HostCall, Kernel, MemRef, Plan, Repeat, Step
from fusewright.support.alignment import ALIGNMENT
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Values
from fusewright.targets.common.parameters import ArrayOf, OffsetOf, SizeOf
from fusewright.targets.common.table import CALL, CALL_IF, HEADER_WORDS, JUMP, JUMP_WORDS, CallForm
from fusewright.targets.sizing.writer import SizeRegister, SizeWriter, Word, maximum

W = TypeVar("W", int, SizeRegister | int)


def aligned(byte_count: W) -> W:
    return (byte_count + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT


def write_arena(writer: SizeWriter, spans: Mapping[Buffer, range]) -> tuple[dict[Buffer, Word], Word]:
    """Memory planning: each temporary's offset, in the first gap that fits it, and the size of the arena."""
    offsets: dict[Buffer, Word] = {}
    total: Word = 0
    for buffer, span in spans.items():
        offsets[buffer], end = writer.fit(aligned(writer.largest(buffer.nbytes)), span)
        total = maximum(total, end)
    return offsets, total


def place(spans: Mapping[Buffer, range], sizes: Values) -> tuple[dict[Buffer, int], int]:
    """What `write_arena` comes to at these sizes."""
    writer = SizeWriter(dims.varying_in(sizes))
    offsets, total = write_arena(writer, spans)
    writer.emit([*offsets.values(), total])
    *starts, size = writer.finished().words(sizes).tolist()
    return dict(zip(offsets, starts, strict=True)), size


class Binder(ABC):
    """A back end says what goes in the row of a stage."""

    spare_word: Word = 0
    """What a call's row ends with."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.writer = plan, SizeWriter(plan.varying)
        self._places = {buffer: place for place, buffer in enumerate(plan.arrays)}
        self.offsets, self.arena_bytes = write_arena(self.writer, lifetimes(plan.steps))
        self.calls: list[CallForm] = []

    @abstractmethod
    def stage_row(self, stage: Stage) -> tuple[Word, Word, list[Word]]:
        """Its code, its number of tasks, and the values of its parameters."""

    def write_rows(self, steps: Sequence[Step]) -> Word:
        """Gives their length."""
        length: Word = 0
        for step in steps:
            if isinstance(step, Kernel):
                length += sum(self._row(*self.stage_row(stage)) for stage in step.stages)
            elif isinstance(step, HostCall):
                length += self._call_row(step)
            elif step.condition:
                length += self._between_jumps(step.steps, step.condition)
            else:
                length += self.write_counted_loop(step)
        return length

    def write_counted_loop(self, loop: Repeat) -> Word:
        with self.writer.loop(trip_count := self.writer.size(loop.trip_count)):
            return self.write_rows(loop.steps) * trip_count

    def value(self, parameter: Hashable) -> Word:
        """Of a parameter that all back ends have."""
        if type(parameter) is SizeOf:
            return self.writer.size(parameter.size)
        if type(parameter) is ArrayOf:
            return self.place(parameter.buffer)
        assert type(parameter) is OffsetOf
        return self.offsets.get(parameter.buffer, 0) + self.writer.size(parameter.byte)

    def place(self, buffer: Buffer) -> int:
        """Which of a launch's arrays holds it."""
        return self._places.get(buffer, len(self._places))  # the arena comes last

    def _row(self, code: Word, tasks: Word, parameters: Sequence[Word]) -> int:
        self.writer.emit(words := row_of(code, tasks, parameters))
        return len(words)

    def _between_jumps(self, steps: Sequence[Step], condition: MemRef) -> Word:
        """One jump skips the rows if the condition is false, and one goes back to them if it is true."""
        flag = self._start_of(condition)
        self._row(JUMP, 0, [*flag, False])
        length = self.write_rows(steps)
        self.writer.patch(length + JUMP_WORDS - 1, length + 2 * JUMP_WORDS)  # the distance of that first jump
        return JUMP_WORDS + length + self._row(JUMP, -length, [*flag, True])

    def _call_row(self, call: HostCall) -> int:
        forms = (tuple((x.type.dtype, x.type.rank) for x in each) for each in (call.operands, call.results))
        self.calls.append(site := CallForm(call.op, *forms))
        numbers: list[Word] = []
        for memref in (*call.operands, *call.results):
            numbers += *self._start_of(memref), *map(self.writer.size, (*memref.type.shape, *memref.strides))
        is_conditional = isinstance(call.op, Check) and site.operands[0] == (BOOL, 0)
        return self._row(CALL_IF if is_conditional else CALL, len(self.calls), [*numbers, self.spare_word])

    def _start_of(self, memref: MemRef) -> tuple[int, Word]:
        return self.place(memref.buffer), self.value(OffsetOf(memref.buffer, memref.offset))


def row_of(code: Word, tasks: Word, parameters: Sequence[Word]) -> list[Word]:
    return [code, tasks, HEADER_WORDS + len(parameters), *parameters]


def has_jumps(steps: Sequence[Step]) -> bool:
    return any(isinstance(step, Repeat) and (step.condition or has_jumps(step.steps)) for step in steps)


def unrolled(steps: Sequence[Step], sizes: Values) -> Iterator[Kernel | HostCall | None]:
    """In the order of their rows. None is a jump."""
    for step in steps:
        if not isinstance(step, Repeat):
            yield step
        elif step.condition:
            yield from (None, *unrolled(step.steps, sizes), None)
        else:
            yield from list(unrolled(step.steps, sizes)) * dims.evaluate(step.trip_count, sizes)
