"""Memory for large results and arenas, as a NumPy allocator (NEP 49). Results are ordinary arrays that own their data.

Fresh pages cost a fault and a clearing each, which can take longer than the kernel that fills them. So freed blocks are
cached for the next call, in two tiers. The last eight, up to `MOST_KEPT_BYTES`, are *kept* for good. Large ones beyond
that are *held* for a few seconds, on Linux, under three rules that keep them from costing memory that is needed:

- The system may take the pages of a held block at any moment, without swapping (`MADV_FREE`).
- A large block is made only after as many held bytes have been freed, so holding does not raise the peak.
- A sweeper thread, which lives only while something is held, frees the blocks that nobody has come back for.

It needs no lock and no GIL. Each tier is a row of slots, and whoever empties a slot, atomically, owns its block. Nobody
else may read that block, so a search goes by a hint of its size beside the slot, which may be out of date.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fusewright.ir.types import Array
from fusewright.kernel.builder import BOOL, BYTE, INT, POINTER, State, Value, lesser
from fusewright.support.alignment import ALIGNMENT
from fusewright.targets.cpu.codegen.llvm import Function, Module
from fusewright.targets.cpu.codegen.machine import Library
from fusewright.targets.cpu.runtime import python_api
from fusewright.targets.cpu.runtime.python_api import C_INT, builtin_function, python_function, python_symbols

SMALLEST_POOLED = 1 << 17  # from here up the C library gives memory back to the system
MOST_KEPT_BYTES = 1 << 28
SMALLEST_HELD = (1 << 25) + 1  # the eight kept blocks exceed their bound only if one is this large
_MICROSECONDS_PER_SWEEP = 2_500_000  # a held block is marked by one sweep, and freed by the next
_MARK = 1  # the bit that a sweep sets in a slot, beside the address

_HANDLERS = ("allocate", "allocate_zeros", "reallocate", "release")
EXPORTS = (*_HANDLERS, "new_array", "free_held")

# The allocator's state, `own` in the code below, in 64-bit words: a copy of NumPy's default allocator, and for each
# tier its counters and its slots.
_SLOTS = 8
_SLOT_WORDS = 2 * _SLOTS  # the slots, and then their size hints
_CONTEXT, _MALLOC, _CALLOC, _REALLOC, _FREE, _NUMPY_WORDS = range(6)
IS_OPEN, _HAS_SWEEPER, SWEEP_INTERVAL, _HELD = range(_NUMPY_WORDS, _NUMPY_WORDS + 4)
KEPT_BYTES, _OLDEST, _RING = range(_HELD + _SLOT_WORDS, _HELD + _SLOT_WORDS + 3)

_SIZE, _START = -1, -2  # the two words before a block
_PADDING = 2 * ALIGNMENT

_SET_HANDLER, _DEFAULT_HANDLER = 304, 306  # places in NumPy's table of C functions
_HUGE_PAGE = 1 << 21  # advice about a part of one would split it
_CAN_HOLD = sys.platform == "linux"
_MADV_FREE = getattr(mmap, "MADV_FREE", 8)


class _PyDataMemHandler(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char * 127), ("version", ctypes.c_uint8), ("allocator", ctypes.c_int64 * 5))


class Allocator:
    """The native allocator's code and state, which must outlive every array that it has made."""

    def __init__(self, library: Library) -> None:
        wrap = python_function("PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        self._capsule_name = b"mem_handler"
        default = ctypes.py_object.from_address(python_api.numpy_api()[_DEFAULT_HANDLER]).value
        self._words = np.zeros(_RING + _SLOT_WORDS, np.int64)
        self._words[SWEEP_INTERVAL] = _MICROSECONDS_PER_SWEEP
        numpys = _PyDataMemHandler.from_address(python_api.capsule_pointer(default, self._capsule_name))
        self._words[:_NUMPY_WORDS] = numpys.allocator
        self._handler = _PyDataMemHandler(b"fusewright", 1, (self._words.ctypes.data, *map(library.address, _HANDLERS)))
        self._capsule = wrap(ctypes.addressof(self._handler), self._capsule_name, None)
        own = self._capsule, default, np.ndarray
        self.new_array: Callable[..., Array] = builtin_function(b"new_array", library.address("new_array"), own)
        """`np.ndarray`, from this allocator unless the program has chosen one of its own."""
        self._free_held = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address("free_held"))

    def new_huge_array(self, *arguments: object) -> Array:
        """An array large enough to be held. Limits can change, and asking costs nothing beside filling it."""
        self._words[IS_OPEN] = is_open = may_hold_blocks()
        if not is_open:
            self.free_held()
        return self.new_array(*arguments)

    def free_held(self) -> None:
        self._free_held(self._words.ctypes.data, sys.maxsize)

    def forget_sweeper(self) -> None:
        """After a fork, whose child does not have that thread."""
        self.free_held()
        self._words[_HAS_SWEEPER] = 0


def imports() -> dict[str, int]:
    names = "PyTuple_GetItem", "PyObject_Vectorcall", "Py_DecRef", "PyErr_Fetch", "PyErr_Restore"
    set_handler = python_api.numpy_api()[_SET_HANDLER]
    return python_symbols(*names, "PyThread_start_new_thread") | {"PyDataMem_SetHandler": set_handler}


def write_allocator(module: Module) -> None:
    _write_held_tier(module)
    module.define("allocate", _allocate, [POINTER, INT], POINTER)
    with module.function("release", [POINTER, POINTER, INT]) as f:
        _release(f, *f.parameters[:2])
    with module.function("allocate_zeros", [POINTER, INT, INT], POINTER) as f:
        own, count, itemsize = f.parameters
        block = _allocate_or_leave(f, own, count * itemsize)
        f.leave(f.call("memset", POINTER, block, f.constant(0, np.int32), count * itemsize))
    with module.function("reallocate", [POINTER, POINTER, INT], POINTER) as f:
        own, old, size = f.parameters
        block = _allocate_or_leave(f, own, size)
        with f.when(_exists(old)):
            f.copy_bytes(block, old, lesser(size, _size_of(f, old)))
            f.call_void("release", own, old, size)
        f.leave(block)
    module.define("new_array", _new_array, [POINTER, POINTER, INT], POINTER)


# The kept tier, and NumPy's interface


def _new_array(f: Function, own: Value, arguments: Value, count: Value) -> None:
    """By CPython's fast calling convention. `own` is a tuple of our handler, NumPy's, and the type `ndarray`."""
    ours, default, ndarray = (f.call("PyTuple_GetItem", POINTER, own, f.constant(place)) for place in range(3))
    previous = f.call("PyDataMem_SetHandler", POINTER, ours)
    f.leave_if(previous.bitcast(INT) == 0, previous)
    with f.when(previous.bitcast(INT) != default.bitcast(INT)):
        f.call_void("Py_DecRef", f.call("PyDataMem_SetHandler", POINTER, previous))
    array = f.call("PyObject_Vectorcall", POINTER, ndarray, arguments, count, f.constant(0, POINTER))
    error = [f.stack_slot(POINTER.itemsize) for _ in range(3)]  # none may be pending while the handler is put back
    f.call_void("PyErr_Fetch", *error)
    f.call_void("Py_DecRef", f.call("PyDataMem_SetHandler", POINTER, previous))
    f.call_void("Py_DecRef", previous)
    f.call_void("PyErr_Restore", *(f.load(each, POINTER) for each in error))
    f.leave(array)


def _allocate_or_leave(f: Function, own: Value, size: Value) -> Value:
    block = f.call("allocate", POINTER, own, size)
    f.leave_if(~_exists(block), block)
    return block


def _allocate(f: Function, own: Value, size: Value) -> None:
    newest = f.atomic_load(f.advance(own, _OLDEST)) - 1
    with f.each(_SLOTS) as age:  # the newest is the likeliest to be in cache
        slot = _ring_slot(f, own, newest - age)
        with f.when(_seems_to_hold(f, slot, size)):
            block = _take(f, slot)
            with f.when(_exists(block)), f.when(_size_of(f, block) == size):
                _uncount(f, own, block)
                f.leave(block)
            _evict(f, own, block)
    held = f.call("take_held", POINTER, own, size)
    f.leave_if(_exists(held), held)
    with f.each(2):  # the second try has all that we kept
        _leave_with_new(f, own, size)
        _trim(f, own, newest + 1, 0)
        f.call_void("free_held", own, f.constant(sys.maxsize))
    f.leave(f.constant(0, POINTER))


def _release(f: Function, own: Value, block: Value) -> None:
    f.leave_if(~_exists(block))
    size = _size_of(f, block)
    with f.when(size > MOST_KEPT_BYTES):
        f.call_void("hold_or_free", own, block)
        f.leave()
    f.atomic_update("add", f.advance(own, KEPT_BYTES), size)
    oldest = f.atomic_update("add", f.advance(own, _OLDEST), 1)
    slot = _ring_slot(f, own, oldest)
    _hint_size(f, slot, size)
    _evict(f, own, _exchange(f, slot, block))
    _trim(f, own, oldest + 1, MOST_KEPT_BYTES)


def _trim(f: Function, own: Value, oldest: Value, most_bytes: int) -> None:
    """Evict blocks, oldest first, until no more than so much is kept."""
    with f.each(_SLOTS) as age, f.when(f.atomic_load(f.advance(own, KEPT_BYTES)) > most_bytes):
        _evict(f, own, _take(f, _ring_slot(f, own, oldest + age)))


def _evict(f: Function, own: Value, block: Value) -> None:
    """The block has just been taken from the ring. It may be null."""
    with f.when(_exists(block)):
        _uncount(f, own, block)
        f.call_void("hold_or_free", own, block)


def _uncount(f: Function, own: Value, block: Value) -> None:
    f.atomic_update("sub", f.advance(own, KEPT_BYTES), _size_of(f, block))


def _ring_slot(f: Function, own: Value, number: Value) -> Value:
    return f.advance(own, (number & (_SLOTS - 1)) + _RING)


# The held tier


def may_hold_blocks() -> bool:
    """Not if something limits the address space or the resident size, both of which count held pages."""
    if not _CAN_HOLD or _commits_strictly() or hosts_dask_worker():
        return False
    import resource  # which not every platform has

    limits = resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_RSS
    return all(resource.getrlimit(limit)[0] == resource.RLIM_INFINITY for limit in limits)


def hosts_dask_worker() -> bool:
    """Whether a distributed worker lives in this process. It is paused, or killed, by its resident size."""
    worker = getattr(sys.modules.get("distributed.worker"), "Worker", None)
    return worker is not None and bool(getattr(worker, "_instances", True))


@functools.cache
def _commits_strictly() -> bool:
    try:
        return Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2"
    except OSError:
        return True


def _write_held_tier(module: Module) -> None:
    """Define `hold_or_free(own, block)`, `take_held(own, size)` and `free_held(own, at least so many bytes)`."""
    module.define("free_held", _free_held, [POINTER, INT])
    module.define("take_held", _take_held, [POINTER, INT], POINTER)
    with module.function("hold_or_free", [POINTER, POINTER]) as f:
        if _CAN_HOLD:
            _leave_if_held(f, *f.parameters)
        _free(f, *f.parameters)
    if _CAN_HOLD:
        module.define("watch_held", _sweeper, [POINTER])


def _leave_if_held(f: Function, own: Value, block: Value) -> None:
    size = _size_of(f, block)
    with f.when((size >= SMALLEST_HELD) & (f.load_word(own, IS_OPEN) != 0)), f.each(_SLOTS) as place:
        slot = f.advance(own, place + _HELD)
        with (
            f.when(f.atomic_load(slot) == 0),
            f.when(_offer_pages(f, block, size)),  # first, since the next owner may write to them at once
            f.when(f.compare_and_swap(slot, f.constant(0), block.bitcast(INT))),
        ):
            _hint_size(f, slot, size)
            with f.when(_becomes_sweeper(f, own)):
                started = f.call("PyThread_start_new_thread", INT, Value(f, POINTER, "@watch_held"), own)
                with f.when(started == -1):
                    f.atomic_update("xchg", f.advance(own, _HAS_SWEEPER), 0)
                    f.call_void("free_held", own, f.constant(sys.maxsize))
            f.leave()


def _offer_pages(f: Function, block: Value, size: Value) -> Value:
    """Whether the system has agreed that their contents no longer matter."""
    first, end = (block.bitcast(INT) + _HUGE_PAGE - 1) & -_HUGE_PAGE, (block.bitcast(INT) + size) & -_HUGE_PAGE
    return f.call("madvise", C_INT, first.bitcast(POINTER), end - first, f.constant(_MADV_FREE, C_INT)) == 0


def _becomes_sweeper(f: Function, own: Value) -> Value:
    return f.atomic_update("xchg", f.advance(own, _HAS_SWEEPER), 1) == 0


def _take_held(f: Function, own: Value, size: Value) -> None:
    """A block of that size, or else null, once there is room for a new one."""
    with f.when(size >= SMALLEST_HELD):
        with f.each(_SLOTS) as place:
            slot = f.advance(own, place + _HELD)
            with f.when(_seems_to_hold(f, slot, size)):
                block = _take(f, slot)
                with f.when(_exists(block)):
                    f.leave_if(_size_of(f, block) == size, block)
                    _free(f, own, block)
        f.call_void("free_held", own, size)
    f.leave(f.constant(0, POINTER))


def _free_held(f: Function, own: Value, wanted: Value) -> None:
    def visit(place: Value, freed: State) -> State:
        f.leave_if(freed[0] >= wanted)
        block = _take(f, f.advance(own, place + _HELD))

        def free() -> State:
            size = _size_of(f, block)
            _free(f, own, block)
            return (freed[0] + size,)

        return f.branch(_exists(block), free, freed)

    f.count(f.constant(0), f.constant(_SLOTS), 1, visit, (f.constant(0),))


def _sweeper(f: Function, own: Value) -> None:
    def sweep(place: Value, holds_any: State) -> State:
        slot = f.advance(own, place + _HELD)
        seen = f.atomic_load(slot)
        with f.when((seen & _MARK) != 0), f.when(f.compare_and_swap(slot, seen, f.constant(0))):
            _free(f, own, (seen - _MARK).bitcast(POINTER))
        with f.when(seen != 0):
            f.compare_and_swap(slot, seen & ~_MARK, seen | _MARK)
        return (holds_any[0] | (seen != 0),)

    def sleep_and_sweep(_: State) -> State:
        f.call("usleep", C_INT, f.load_word(own, SWEEP_INTERVAL).cast(C_INT))
        f.atomic_update("xchg", f.advance(own, _HAS_SWEEPER), 0)  # first, so that a block that we miss starts another
        holds_any = f.count(f.constant(0), f.constant(_SLOTS), 1, sweep, (f.constant(False, BOOL),))
        return f.branch(holds_any[0], lambda: (_becomes_sweeper(f, own),), holds_any)

    f.loop(lambda goes_on: goes_on[0], sleep_and_sweep, (f.constant(True, BOOL),))


# Blocks and slots


def _leave_with_new(f: Function, own: Value, size: Value) -> None:
    """Return an aligned block from NumPy's default allocator. What follows runs only if that has no memory."""
    start = f.call(f.load_word(own, _MALLOC, POINTER), POINTER, f.load_word(own, _CONTEXT, POINTER), size + _PADDING)
    with f.when(_exists(start)):
        block = f.advance(start, _PADDING - (start.bitcast(INT) & (ALIGNMENT - 1)), BYTE)
        f.store(f.advance(block, _SIZE), size)
        f.store(f.advance(block, _START), start)
        f.leave(block)


def _free(f: Function, own: Value, block: Value) -> None:
    """It needs no GIL, since NumPy caches only tiny blocks."""
    free, context = f.load_word(own, _FREE, POINTER), f.load_word(own, _CONTEXT, POINTER)
    f.call_void(free, context, f.load_word(block, _START, POINTER), _size_of(f, block) + _PADDING)


def _size_of(f: Function, block: Value) -> Value:
    return f.load_word(block, _SIZE)


def _exists(pointer: Value) -> Value:
    return pointer.bitcast(INT) != 0


def _seems_to_hold(f: Function, slot: Value, size: Value) -> Value:
    return (f.atomic_load(f.advance(slot, _SLOTS)) == size) & (f.atomic_load(slot) != 0)


def _hint_size(f: Function, slot: Value, size: Value) -> None:
    f.atomic_update("xchg", f.advance(slot, _SLOTS), size)


def _exchange(f: Function, slot: Value, block: Value) -> Value:
    """The block that it held, or null."""
    return (f.atomic_update("xchg", slot, block.bitcast(INT)) & ~_MARK).bitcast(POINTER)


def _take(f: Function, slot: Value) -> Value:
    """Its block, or null."""
    return _exchange(f, slot, f.constant(0, POINTER))
