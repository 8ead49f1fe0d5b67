"""A plan's kernels, bound to the sizes of one call: what to put on a stream, once the arrays have addresses."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.kernel.loops import Stage
from fusewright.ops.products import Contract
from fusewright.schedule.plan import Plan
from fusewright.support.bounded import BoundedDict
from fusewright.support.locks import COMPILING
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Values
from fusewright.targets.common.binding import Binder, aligned, has_jumps
from fusewright.targets.common.parameters import ArrayOf
from fusewright.targets.common.table import HEADER_WORDS, BoundCall, BoundJump, rows
from fusewright.targets.cuda.codegen import nvrtc
from fusewright.targets.cuda.codegen.elements import BitsOf
from fusewright.targets.cuda.codegen.kernel import NAME, KernelSource, write_kernel
from fusewright.targets.cuda.codegen.mapping import ThreadMapping, map_threads
from fusewright.targets.cuda.runtime import blas, driver
from fusewright.targets.sizing.writer import Word, maximum
from fusewright.targets.target import Launch, show_code

MakeLaunch = Callable[["CudaProgram", Values, int | None], Launch]

_MOST_BLOCKS = 1 << 20  # beyond that each takes several points, which costs nothing
_MOST_ROW_BYTES = 1 << 28
_MAPPINGS_PER_STAGE = 16
_MOST_KERNELS = 4096


def source_of(kernels: Mapping[str, KernelSource]) -> str:
    """One translation unit, with each kernel under the given name."""
    helpers = {name: text for each in kernels.values() for name, text in each.helpers.items()}
    texts = (each.text.replace(NAME, name, 1) for name, each in kernels.items())
    return "\n".join([nvrtc.prelude(), *helpers.values(), *texts])


class CudaCodeCache:
    """Machine code for kernels. Each text is compiled once for each architecture."""

    def __init__(self) -> None:
        self.compiles = 0
        self._entries: BoundedDict[tuple[int, str], Any] = BoundedDict(_MOST_KERNELS)

    def code_for(self, kernels: Iterable[KernelSource], device: int) -> dict[str, Any]:
        """By text. Whatever is new is compiled together."""
        architecture, distinct = driver.architecture(device), {each.text: each for each in kernels}
        with COMPILING:
            found = {text: entry for text in distinct if (entry := self._entries.get((architecture, text))) is not None}
            missing = [each for each in distinct.values() if each.text not in found]
            if missing:
                new = {f"{NAME}{number}": each for number, each in enumerate(missing)}
                source = source_of(new)
                show_code("CUDA C", source)
                cubin, is_new = nvrtc.machine_code(source, architecture)
                self.compiles += is_new
                for name, each in new.items():
                    found[each.text] = self._entries.put((architecture, each.text), driver.kernel(cubin, name))
        return found


class _KernelLaunch(NamedTuple):
    function: Any
    blocks: int
    threads: int
    row: int


class CudaProgram:
    """A plan for a GPU. Its kernels are written as it is bound, since the sizes decide how threads share a stage."""

    def __init__(self, plan: Plan, code: CudaCodeCache, host_scalars: Collection[int], make_launch: MakeLaunch) -> None:
        self.plan, self.code, self.numbers = plan, code, {plan.arrays[place]: place for place in host_scalars}
        self._make_launch = make_launch
        self._written = BoundedDict[tuple[Stage, ThreadMapping], KernelSource](_MAPPINGS_PER_STAGE * len(plan.stages))

    def bind(self, sizes: Values, device: int | None) -> Launch:
        return self._make_launch(self, sizes, device)

    def kernel_for(self, stage: Stage, sizes: Values) -> tuple[KernelSource, ThreadMapping]:
        threads = map_threads(stage, sizes)
        key = stage, threads
        return self._written.get(key) or self._written.put(key, write_kernel(*key, self.numbers)), threads


class Queue:
    """The launches and calls of one run, in order. Any thread may use it."""

    def __init__(self, program: CudaProgram, sizes: Values, device: int) -> None:
        binder, self._device = _CudaBinder(program, sizes), device
        binder.write_rows(program.plan.steps)
        binder.writer.emit([binder.arena_bytes + binder.row_bytes])  # also the word for a kernel with no parameters
        self._table = binder.writer.finished().words(sizes)
        self.arena_bytes, self.has_jumps = int(self._table[-1]), has_jumps(program.plan.steps)
        self.numbers = binder.numbers
        """The bits of these follow the arrays' addresses."""
        entries = program.code.code_for((written for written, _ in binder.kernels), device)
        self.steps: list[_KernelLaunch | blas.GemmCall | BoundCall | BoundJump] = []
        self._step_at: dict[int, int] = {}  # by the first word of its row
        starts: list[int] = []
        open_words: list[int] = []
        for span, call in rows(self._table[:-1].tolist(), binder.calls):
            self._step_at |= {span.start: len(self.steps), span.stop: len(self.steps) + 1}
            if isinstance(call, BoundJump):
                self.steps.append(call)
                continue
            if call:
                self.steps.append((isinstance(call.op, Contract) and blas.as_gemm(call)) or call)
                continue
            number, blocks = self._table[span.start : span.start + 2].tolist()
            written, threads = binder.kernels[number - 1]
            self.steps.append(_KernelLaunch(entries[written.text], blocks, threads.block, len(starts)))
            starts.append(first := span.start + HEADER_WORDS)
            open_words += [n for n, each in enumerate(written.parameters, first) if isinstance(each, ArrayOf | BitsOf)]
        self._starts, self._open_words = np.array(starts, np.int64) * self._table.itemsize, np.array(open_words, int)
        self._sources = self._table[self._open_words]
        self._uses_blas = any(isinstance(each, blas.GemmCall) for each in self.steps)

    def ready(self, words: Sequence[int], stream: int, do_call: Callable[[BoundCall], None]) -> Callable[[], None]:
        """A function that enqueues it all and does nothing else, so that a CUDA graph can record it.

        That is unless it has jumps, each of which waits for the stream to learn where to go on.
        """
        table, handle = self._table.copy(), blas.handle_for(self._device, stream) if self._uses_blas else None
        table[self._open_words] = np.array(words, np.int64)[self._sources]

        def enqueue() -> None:
            arguments = self._starts + table.ctypes.data  # a list of one pointer for each launch
            first, place = arguments.ctypes.data, 0
            while place < len(self.steps):
                step, place = self.steps[place], place + 1
                if isinstance(step, _KernelLaunch):
                    geometry = step.blocks, 1, 1, step.threads, 1, 1
                    driver.call("cuLaunchKernel", step.function, *geometry, 0, stream, first + 8 * step.row, 0)
                elif isinstance(step, blas.GemmCall):
                    assert handle
                    step.enqueue(words, handle)
                elif not isinstance(step, BoundJump):
                    do_call(step)
                elif _is_true(words[step.flag.place] + step.flag.offset, stream) == step.when:
                    place = self._step_at[step.target]

        return enqueue


def _is_true(address: int, stream: int) -> bool:
    """The bool at an address on the GPU, once the stream has done all that it was given."""
    flag = np.empty(1, np.uint8)
    driver.call("cuMemcpyDtoHAsync", flag.ctypes.data, address, flag.nbytes, stream)
    driver.call("cuStreamSynchronize", stream)
    return bool(flag[0])


class _CudaBinder(Binder):
    def __init__(self, program: CudaProgram, sizes: Values) -> None:
        super().__init__(program.plan)
        self._program, self.sizes = program, sizes
        self.row_bytes: Word = 0
        self.kernels: list[tuple[KernelSource, ThreadMapping]] = []
        self.numbers: dict[tuple[int, int], int] = {}
        """By the place of an input and the byte at which a part of it starts, the number of its word."""

    def stage_row(self, stage: Stage) -> tuple[Word, Word, list[Word]]:
        written, threads = self._program.kernel_for(stage, self.sizes)
        self.kernels.append((written, threads))
        rows = {row: aligned(dims.largest(size, self.sizes)) for row, size in written.rows.items()}
        blocks = -(-dims.largest(written.points, self.sizes) // threads.groups_per_block)
        blocks, taken = max(1, min(blocks, _MOST_BLOCKS, _MOST_ROW_BYTES // max(sum(rows.values()), 1))), 0
        for row, size in rows.items():
            self.offsets[row] = self.arena_bytes + taken
            taken += size * blocks
        self.row_bytes = maximum(self.row_bytes, taken)
        return len(self.kernels), blocks, list(map(self.value, written.parameters))

    def value(self, parameter: Hashable) -> Word:
        if not isinstance(parameter, BitsOf):
            return super().value(parameter)
        part = self.place(parameter.buffer), dims.evaluate(parameter.byte, {})
        return self.numbers.setdefault(part, len(self.plan.arrays) + 1 + len(self.numbers))
