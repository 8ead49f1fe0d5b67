"""The two ways to run a bound plan: a function's on CuPy arrays, and a model's on NumPy arrays."""

from __future__ import annotations

import functools
import importlib
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fusewright.errors import DeviceError, not_current
from fusewright.ir.types import Array
from fusewright.ops.calls import Check
from fusewright.support.bounded import BoundedDict
from fusewright.support.devices import cupy
from fusewright.support.locks import IMPORTING
from fusewright.symbolic.dims import Values
from fusewright.targets.common.table import BoundCall
from fusewright.targets.cuda.codegen import nvrtc
from fusewright.targets.cuda.runtime import driver, memory
from fusewright.targets.cuda.runtime.memory import Pointer
from fusewright.targets.cuda.runtime.program import CudaProgram, Queue

_MOST_STREAMS = 16
_ALIGNMENT = 256
_WORD = 8


class CudaLaunch:
    """Runs a plan on CuPy arrays, on the caller's stream. It returns without waiting for the GPU."""

    def __init__(self, program: CudaProgram, sizes: Values, device: int, constants: memory.Constants) -> None:
        _enter(device)
        self._queue, self._device = Queue(program, sizes, device), device
        self._numbers = frozenset(program.numbers.values())
        self._mirrors: dict[int, memory.Mirror] = defaultdict(memory.Mirror)
        self._outputs = [output.geometry(sizes) for output in program.plan.outputs]
        self._copy_constants = functools.partial(constants.on, device, program.plan.constants, memory.staged_copy)
        self._constants: BoundedDict[Hashable, list[memory.Copy]] = BoundedDict(_MOST_STREAMS)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """Inputs that are on the host, such as the tables of a loop, are copied over."""
        _enter(self._device)
        stream, queue, new_array = cupy().cuda.get_current_stream().ptr, self._queue, cupy().ndarray
        key = memory.stream_key(stream)
        given = [
            x.data if type(x) is not np.ndarray else x if place in self._numbers else self._mirrors[place].of(x, key)
            for place, x in enumerate(inputs)
        ]
        if (constants := self._constants.get(key)) is None:
            constants = self._constants.put(key, self._copy_constants())
        made = [memory.allocate(math.prod(shape) * dtype.itemsize) for shape, dtype, _ in self._outputs]
        pointers = [*given, *(each.pointer for each in constants), *made, memory.allocate(queue.arena_bytes)]
        words = [getattr(each, "ptr", 0) for each in pointers]
        words += [int.from_bytes(inputs[n].tobytes()[at : at + 8], "little", signed=True) for n, at in queue.numbers]
        queue.ready(words, stream, lambda call: _run_in_cupy(call, pointers))()
        return [
            new_array(shape, dtype, x, strides) for x, (shape, dtype, strides) in zip(made, self._outputs, strict=True)
        ]


def _run_in_cupy(call: BoundCall, pointers: Sequence[Pointer]) -> None:
    call.op.run(*([memory.array_in(pointers[x.place], x) for x in each] for each in (call.operands, call.results)))


def _enter(device: int) -> None:
    if (current := cupy().cuda.runtime.getDevice()) != device:
        raise not_current(device, current)
    driver.enter(device)


class StreamArena:
    """A stream, and one block of memory that all of a model's plans share, since a graph needs fixed addresses."""

    def __init__(self) -> None:
        driver.bindings(), nvrtc.version()
        try:
            with IMPORTING:
                importlib.import_module("cupy")
        except ImportError as error:
            raise DeviceError(f"CuPy cannot be imported: {nvrtc.INSTALL} ({str(error).strip()})") from None
        self.device: int = cupy().cuda.runtime.getDevice()
        self.stream, self._lock = cupy().cuda.Stream(non_blocking=True), threading.Lock()
        self._block, self._size = memory.allocate(0), 0

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Nothing else may touch the stream meanwhile, or a graph would record it."""
        with self._lock, cupy().cuda.Device(self.device), self.stream:
            driver.enter(self.device)
            yield

    def block_of(self, byte_count: int) -> Pointer:
        if byte_count > self._size:
            self._block, self._size = None, 0  # the old one may be needed for the new
            self._block, self._size = memory.allocate(byte_count), byte_count
        return self._block


class Replay:
    """Runs a model's plan: NumPy arrays in and out, with the launches between them replayed as one CUDA graph."""

    def __init__(
        self, program: CudaProgram, sizes: Values, workspace: StreamArena, constants: memory.Constants
    ) -> None:
        self._workspace = workspace
        with workspace.taken():
            self._queue = Queue(program, sizes, workspace.device)
            self._constants = constants.on(workspace.device, program.plan.constants, memory.direct_copy)
        self._outputs = [output.geometry(sizes) for output in program.plan.outputs]
        calls = [step for step in self._queue.steps if isinstance(step, BoundCall)]
        self._checks = [call for call in calls if isinstance(call.op, Check)]
        self._can_be_recorded = len(self._checks) == len(calls) and not self._queue.has_jumps
        self._graph: driver.CudaGraph | None = None
        self._last_block: int | None = None

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        space, stream = self._workspace, self._workspace.stream.ptr
        made: list[Array] = [np.ndarray(shape, dtype, strides=strides) for shape, dtype, strides in self._outputs]
        findings = np.empty(_WORD * sum(len(check.operands) for check in self._checks), np.uint8)
        lengths = [*(each.nbytes for each in (*inputs, *made, findings)), self._queue.arena_bytes]
        *starts, end = itertools.accumulate((math.ceil(x / _ALIGNMENT) * _ALIGNMENT for x in lengths), initial=0)
        with space.taken():
            block = space.block_of(end)
            *places, arena = (block + start for start in starts)
            given, results = places[: len(inputs)], places[len(inputs) :]
            try:
                for array, place in zip(inputs, given, strict=True):
                    memory.upload(array, place, stream)
                constants = (each.pointer for each in self._constants)
                self._enqueue(block.ptr, [*given, *constants, *results[:-1], arena], results[-1], stream)
                for array, place in zip((*made, findings), results, strict=True):
                    memory.download(place, array, stream)
            finally:
                driver.call("cuStreamSynchronize", stream)
        words = iter(findings.reshape(-1, _WORD))
        for check in self._checks:
            check.op.run([next(words).view(each.dtype)[0] for each in check.operands], [])
        return made

    def _enqueue(self, block: int, pointers: list[Pointer], findings: Pointer, stream: int) -> None:
        """A first run is not recorded: it may be the only one of its sizes, and it lets cuBLAS set itself up."""
        places = itertools.count(findings.ptr, _WORD)

        def do_call(call: BoundCall) -> None:
            if not isinstance(call.op, Check):
                return _run_in_cupy(call, pointers)
            for each in call.operands:  # a bad index is harmless meanwhile, so the verdict can wait for the end
                source = pointers[each.place].ptr + each.offset
                driver.call("cuMemcpyDtoDAsync", next(places), source, each.dtype.itemsize, stream)
            return None

        if block != self._last_block:
            self._graph = None
        if self._graph is None:
            enqueue = self._queue.ready([each.ptr for each in pointers], stream, do_call)
            if block != self._last_block or not self._can_be_recorded:
                self._last_block = block
                return enqueue()
            self._graph = driver.CudaGraph(stream, enqueue)
        return self._graph.launch(stream)
