"""A routine as machine code. It is entered as a loop nest is, with a frame of 64-bit words."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import numpy as np

from fusewright.ir.types import Array, DType
from fusewright.kernel.builder import INT, POINTER, Value
from fusewright.support import disk_cache
from fusewright.support.cancellation import raise_if_cancelled
from fusewright.support.locks import COMPILING
from fusewright.targets.cpu.codegen import machine
from fusewright.targets.cpu.codegen.llvm import Function, Module
from fusewright.targets.cpu.codegen.processors import Processor, host
from fusewright.targets.cpu.routines.arrays import DenseArray
from fusewright.targets.cpu.runtime.entry import runtime

Form: TypeAlias = tuple[DType, int, bool] | None
"""An array's dtype and rank, and whether a further, first axis has one for each thread. None stands for a float."""
Settings: TypeAlias = tuple[tuple[str, Hashable], ...]

_EXIT, _TASKS, _ITEMS, _FIRST_OPERAND = range(4)  # the frame's words


class LinkedRoutine:
    def __init__(self, routine: Callable[..., None], forms: tuple[Form, ...], settings: Settings) -> None:
        key = f"{routine.__module__} {routine.__name__} {forms} {settings} {machine.identity(host())}"
        with COMPILING:
            if (code := disk_cache.get("runtime", key)) is None:
                code = machine.optimized_object_code(routine_text(routine, forms, settings, host()), host())
                disk_cache.put("runtime", key, code)
            self._library = machine.Library(code, ["routine"], runtime().for_nests)
        self._address = self._library.address("routine")
        self._words = struct.Struct("q" * _FIRST_OPERAND + "".join("Q" if form else "d" for form in forms))
        self._frame = ctypes.c_char * self._words.size

    def __call__(self, tasks: int, items: int, operands: Sequence[Array | float]) -> None:
        frame = self._frame()
        self._words.pack_into(frame, 0, 0, tasks, items, *[id(x) if isinstance(x, np.ndarray) else x for x in operands])
        start = ctypes.addressof(frame)
        runtime().run_nest(self._address, start, start + 8 * _EXIT, raise_if_cancelled)


def routine_text(routine: Callable[..., None], forms: Sequence[Form], settings: Settings, target: Processor) -> str:
    module = Module(target)
    task = functools.partial(_task, functools.partial(routine, **dict(settings)), forms)
    module.define("task", task, [POINTER, POINTER, INT, INT, POINTER])
    module.define("routine", _share_tasks, [POINTER, POINTER, POINTER, INT], INT)
    return module.text()


def _share_tasks(f: Function, frame: Value, poll: Value, pool: Value, threads: Value) -> None:
    f.call_void("run_stage", pool, threads, poll, f.address_of("task"), frame, frame, f.load_word(frame, _TASKS))
    f.leave(f.constant(0))


def _task(routine: Callable[..., None], forms: Sequence[Form], f: Function, *parameters: Value) -> None:
    frame, _, task, thread, _ = parameters

    def operand(word: int, form: Form) -> DenseArray | Value:
        if form is None:
            return f.load_word(frame, word, np.dtype(float))
        dtype, rank, is_per_thread = form
        array = DenseArray.of(f, f.load_word(frame, word, POINTER), dtype, rank + is_per_thread)
        return array.at(thread) if is_per_thread else array

    operands = [operand(word, form) for word, form in enumerate(forms, _FIRST_OPERAND)]
    tasks, items = f.load_word(frame, _TASKS), f.load_word(frame, _ITEMS)
    first = task * items / tasks
    with f.each((task + 1) * items / tasks - first) as item:
        routine(f, first + item, *operands)
