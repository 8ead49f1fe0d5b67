"""A plan's machine code, and its launches, each of which is bound to the sizes of one call.

The native entry function walks a launch's table with the GIL released, and returns to Python only for a call to NumPy.
A program holds nothing of its plan, so one from the disk cache runs without the compiler.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.ir.types import Array, DType
from fusewright.support.cancellation import raise_if_cancelled
from fusewright.support.disk_cache import NotCached
from fusewright.support.guard_program import GuardProgram, Slot
from fusewright.symbolic.dims import Values
from fusewright.targets.common.table import HEADER_WORDS, LENGTH_AT, BoundCall, BoundJump, CallForm, rows, written_out
from fusewright.targets.cpu.codegen.linking import EntryPoint, Linker
from fusewright.targets.cpu.runtime.entry import Entry, runtime
from fusewright.targets.sizing.program import SizeProgram

THREADS = "the threads"
"""A symbol of every size program. Each stage's own symbol stands for the address of its code."""

END_OF_TABLE = 0, 0  # no code, and no call to make

_BYTES = np.dtype(np.uint8)


class OutputForm(NamedTuple):
    dtype: DType
    rank: int
    strides: int
    """How many are given: none for C order."""


class CpuProgram:
    def __init__(
        self,
        binder: SizeProgram,
        calls: tuple[CallForm, ...],
        constants: tuple[Array, ...],
        outputs: tuple[OutputForm, ...],
        has_arena: bool,
        entries: Mapping[str, EntryPoint],
    ) -> None:
        """The binder emits a table, whether it needs workers, and the arena's size.

        Then for each output it emits whether that must come zeroed, its shape and its strides.
        """
        self._unlinked, self.calls, self.constants, self._outputs = binder, calls, constants, outputs
        self._has_arena, self._entries, self.runtime = has_arena, entries, runtime()
        addresses = {symbol: each.address for symbol, each in entries.items()}
        self._binder = binder.given(addresses | {THREADS: self.runtime.threads})
        self._after_table = 2 + sum(1 + each.rank + each.strides for each in outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Its machine code is on disk already, so a pickle has only the symbols."""
        return _restore, (
            self._unlinked,
            self.calls,
            self.constants,
            self._outputs,
            self._has_arena,
            tuple(self._entries),
        )

    def bind(self, sizes: Values, device: int | None) -> CpuLaunch:
        table, array_maker = self._binder.words(sizes), self.runtime.array_maker
        uses_workers, arena_bytes, *numbers = table[-self._after_table :].tolist()
        makers, start = list[Callable[[], Array]](), 0
        for dtype, rank, count in self._outputs:
            is_zeroed, *sizes_of_output = numbers[start : (start := start + 1 + rank + count)]
            shape, strides = tuple(sizes_of_output[:rank]), tuple(sizes_of_output[rank:])
            if is_zeroed:
                makers.append(functools.partial(np.zeros, shape, dtype))
            else:
                makers.append(array_maker(shape, dtype, strides if count and 0 not in shape else None))
        if self._has_arena:
            makers.append(array_maker((_size_class(arena_bytes),), _BYTES, None))
        return CpuLaunch(self, table[: -self._after_table], makers, bool(uses_workers))


def _restore(*arguments: Any) -> CpuProgram:
    *parts, symbols = arguments
    entries = {entry.symbol: entry for entry in map(Linker({}).find, symbols) if entry}
    if len(entries) < len(symbols):
        raise NotCached
    return CpuProgram(*parts, entries)  # type: ignore[call-arg]


def _size_class(byte_count: int) -> int:
    """The allocator keeps blocks for requests of the very same size. Pages that are never touched cost nothing."""
    step = 1 << max(byte_count.bit_length() - (1 if byte_count < 1 << 25 else 3), 0)
    return -(-byte_count // step) * step


class CpuLaunch:
    """Ready to run, from any thread, on inputs with the sizes and strides that it was bound to."""

    __slots__ = ("_bound_calls", "_constants", "_makers", "_program", "_runtime", "table", "uses_workers")

    def __init__(self, program: CpuProgram, table: Array, makers: Sequence[Callable[[], Array]], uses_workers: bool):
        """The makers are those of the outputs, and then of the arena if there is one."""
        self._program, self.table, self._makers, self.uses_workers = program, table, makers, uses_workers
        self._constants, self._runtime = program.constants, program.runtime
        self._bound_calls: dict[int, tuple[BoundCall, int, Array]] = {}
        """By the start of its row: each call that has been reached, and where and what the table after it is."""

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs, perhaps with the arena after them."""
        entry = self._runtime.entry_with_workers() if self.uses_workers else self._runtime.entry_alone
        made = [make() for make in self._makers]
        if stop := entry(self.table, *inputs, *self._constants, *made):
            self._run_rest(entry, stop, *inputs, *self._constants, *made)
        return made

    def emit(self, guards: GuardProgram, inputs: Sequence[Array | Slot]) -> list[Slot]:
        """Have a guard program do what a call does."""
        guards.kept.append(self._program)  # the table holds the addresses of its code
        entry = guards.call(self._runtime.entry_with_workers) if self.uses_workers else self._runtime.entry_alone
        made = [self._runtime.write_making(guards, maker) for maker in self._makers]
        stop = guards.call(entry, self.table, *inputs, *self._constants, *made)
        if self._program.calls:
            guards.call(self._run_rest, entry, stop, *inputs, *self._constants, *made)
        return made

    def timed(self, lengths: Sequence[int]) -> Callable[[Sequence[Array]], tuple[list[Array], list[tuple[int, float]]]]:
        """Each kernel gets a table of its own."""
        first, words = int(self.table[0]), written_out(self.table[1 : -len(END_OF_TABLE)].tolist())
        steps, table_rows = (
            dict[int, tuple[int, Array | BoundCall | BoundJump, int]](),
            rows(words, self._program.calls),
        )
        for place, length in enumerate(lengths):
            if own := [next(table_rows) for _ in range(length)]:
                start, end = own[0][0].start, own[-1][0].stop
                steps[start] = place, own[0][1] or np.array([first, *words[start:end], *END_OF_TABLE], np.int64), end

        def launch(inputs: Sequence[Array]) -> tuple[list[Array], list[tuple[int, float]]]:
            entry, made, seconds = self._runtime.entry_with_workers(), [make() for make in self._makers], []
            arrays, word = (*inputs, *self._constants, *made), 0
            with np.errstate(all="ignore"):
                while word in steps:
                    place, step, word = steps[word]
                    if isinstance(step, BoundJump):
                        word = step.target if step.flag.of(arrays) == step.when else word
                        continue
                    started = time.perf_counter()
                    step(arrays) if isinstance(step, BoundCall) else entry(step, *arrays)
                    seconds.append((place, time.perf_counter() - started))
            return made, seconds

        return launch

    def _run_rest(self, entry: Entry, stop: int, *arrays: Array) -> None:
        """`stop` is the word at which the entry has met a call, or zero."""
        if not stop:
            return
        with np.errstate(all="ignore"):  # as in kernels; the setting at the user's line is long gone
            row = stop
            while stop:
                raise_if_cancelled()
                call, start, table = self._bound_calls.get(row) or self._bind_call(row)
                call(arrays)
                stop = entry(table, *arrays)
                row = start + stop

    def _bind_call(self, row: int) -> tuple[BoundCall, int, Array]:
        words = self.table[row : row + self.table[row + LENGTH_AT]].tolist()
        call, spare = self._program.calls[words[1] - 1].bound(words[HEADER_WORDS:]), row + len(words) - 1
        return self._bound_calls.setdefault(row, (call, spare, self.table[spare:]))
