"""A plan as machine code, and that code bound to the sizes of one call."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fusewright.algebra import dims
from fusewright.algebra.dims import Dim
from fusewright.cpu import machine
from fusewright.cpu.llvm import Module
from fusewright.cpu.parameters import ArrayOf, OffsetOf, Parameter, Size, ThreadStride, TileOf
from fusewright.cpu.runtime import STAGE_HEADER_WORDS, Runtime, runtime
from fusewright.cpu.stage import Interface, write_stage
from fusewright.cpu.target import Target
from fusewright.ir.types import Array
from fusewright.kernel.expr import Axis, Buffer, at_first_turn
from fusewright.kernel.loops import work
from fusewright.schedule import arena
from fusewright.schedule.plan import Plan

# Work is counted in additions on one element.
_WORK_PER_TASK = 100_000  # several microseconds, against about one to hand a task over
_TASKS_PER_THREAD = 8  # so that a thread which starts late or runs slowly holds up little
_WORK_TO_RELEASE_GIL = 5_000  # taking it back from a busy thread can cost milliseconds


class _Step(NamedTuple):
    symbol: str
    interface: Interface
    work: Dim


@dataclass(frozen=True)
class Source:
    """A plan's LLVM text. It names no size, so it is what identifies the machine code."""

    text: str
    target: Target
    steps: tuple[_Step, ...]

    def compile(self) -> machine.Library:
        return machine.Library(machine.object_code(self.text, self.target), {step.symbol for step in self.steps})


def generate(plan: Plan, target: Target) -> Source:
    module, steps = Module(target), []
    symbols: dict[str, str] = {}  # stages with the same code share it
    for stage in plan.stages:
        function, interface = write_stage(module, stage)
        symbol = symbols.setdefault(function.text(""), f"stage{len(symbols)}")
        module.definitions[symbol] = function.text(symbol)
        steps.append(_Step(symbol, interface, at_first_turn(work(stage.body))))
    return Source(module.text(), target, tuple(steps))


@dataclass(frozen=True, slots=True)
class Launch:
    """Ready to run, from any thread, on inputs with the sizes and strides that it was bound to."""

    table: Array
    constants: tuple[Array, ...]
    makers: tuple[Callable[[], Array], ...]  # of the outputs, and then the arena if there is one
    uses_workers: bool
    runtime: Runtime
    library: machine.Library | None  # the table holds its addresses

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs, perhaps with the arena after them."""
        if self.uses_workers and not self.runtime.has_workers:
            self.runtime.start_workers()
        made = [make() for make in self.makers]
        self.runtime.entry(self.table, *inputs, *self.constants, *made)
        return made


class Program:
    def __init__(self, plan: Plan, source: Source, library: machine.Library | None) -> None:
        self._plan, self._steps, self._library = plan, source.steps, library
        self._places = {buffer: place for place, buffer in enumerate(plan.arrays)}
        self._lifetimes = arena.lifetimes(plan.stages)

    def bind(self, sizes: Mapping[str, int]) -> Launch:
        native = runtime()
        offsets, shared_bytes = arena.place(self._lifetimes, sizes)
        works = [dims.evaluate(step.work, sizes) for step in self._steps]
        words, row_bytes, uses_workers = [len(works), sum(works) > _WORK_TO_RELEASE_GIL], 0, False
        for step, amount in zip(self._steps, works, strict=True):
            assert self._library
            wanted = min(amount // _WORK_PER_TASK, native.threads * _TASKS_PER_THREAD) if native.threads > 1 else 1
            tiles, tasks = _tiles(step.interface.grid, sizes, wanted)
            thread_stride = 0
            for row, size in step.interface.rows.items():
                offsets[row] = shared_bytes + thread_stride
                thread_stride += arena.aligned(dims.evaluate(size, sizes))
            values = [self._value(each, sizes, offsets, tiles, thread_stride) for each in step.interface.parameters]
            words += [self._library.address(step.symbol), tasks, STAGE_HEADER_WORDS + len(values), *values]
            row_bytes = max(row_bytes, thread_stride * min(native.threads, tasks))
            uses_workers |= tasks > 1
        makers = [native.array_maker(*output.geometry(sizes)) for output in self._plan.outputs]
        if arena_bytes := shared_bytes + row_bytes:
            makers.append(native.array_maker((arena_bytes,), np.dtype(np.uint8), None))
        table = np.array(words, np.int64)
        return Launch(table, self._plan.constants, tuple(makers), uses_workers, native, self._library)

    def _value(
        self,
        parameter: Parameter,
        sizes: Mapping[str, int],
        offsets: Mapping[Buffer, int],
        tiles: Mapping[Axis, int],
        thread_stride: int,
    ) -> int:
        match parameter:
            case Size(size):
                return dims.evaluate(size, sizes)
            case ArrayOf(buffer):
                return self._places.get(buffer, len(self._places))  # the arena comes last
            case OffsetOf(buffer, byte):
                return offsets.get(buffer, 0) + dims.evaluate(byte, sizes)
            case TileOf(axis):
                return tiles[axis]
            case ThreadStride():
                return thread_stride


def _tiles(grid: Mapping[Axis, int], sizes: Mapping[str, int], wanted: int) -> tuple[dict[Axis, int], int]:
    """Cut the outermost axes first, into about `wanted` boxes. Returns each axis's tile and the number of boxes."""
    tiles, tasks = {}, 1
    for axis, multiple in grid.items():
        extent = dims.evaluate(axis.extent, sizes)
        pieces = max(1, round(wanted / tasks))
        tiles[axis] = multiple * math.ceil(-(-extent // pieces) / multiple)
        tasks *= -(-extent // tiles[axis])
    return tiles, tasks
