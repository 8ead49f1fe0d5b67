"""Vector loads and stores at any stride. None touches a byte outside the elements that are in range."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from fusewright.ir.types import DType
from fusewright.kernel.builder import BOOL, BYTE, INT, State, Value, in_memory, lesser, select
from fusewright.targets.cpu.codegen.llvm import Function
from fusewright.targets.cpu.codegen.ssa import typed

CACHE_LINE = 64
_LARGEST_CHUNK_AHEAD = 160 << 10


class Lanes(NamedTuple):
    width: int
    active: Value | None = None
    """How many lanes are in range, at least one, where that may be fewer than all."""

    def times(self, factor: int) -> Lanes:
        return Lanes(self.width * factor, None if self.active is None else self.active * factor)


def in_range(f: Function, lanes: Lanes, itemsize: int = 8) -> Value:
    """The mask of active lanes, compared at the width of the data that it will select."""
    assert lanes.active is not None
    dtype = np.dtype(f"i{max(itemsize, 1 if lanes.width < 128 else 2)}")
    return f.lane_numbers(lanes.width, dtype) < lanes.active.cast(dtype)


def as_stored(f: Function, value: Value, lanes: Lanes) -> Value:
    return f.spread(value.cast(in_memory(value.dtype)), lanes.width)


def load(f: Function, address: Value, dtype: DType, stride: Value, lanes: Lanes) -> Value:
    """`stride` is in bytes."""
    if dtype == BOOL:
        return load(f, address, BYTE, stride, lanes) != 0
    if stride.number == 0 or lanes.width == 1:
        return f.load(address, dtype)
    if stride.number == dtype.itemsize:
        return _load_contiguous(f, address, dtype, lanes)
    if stride.number == -dtype.itemsize and lanes.active is None:
        backwards = f.load(f.advance(address, 1 - lanes.width, dtype), dtype, lanes.width)
        return f.shuffle(backwards, range(lanes.width)[::-1])
    return f.assemble([f.load(place, dtype) for place in _lane_addresses(f, address, stride, lanes)])


def store(f: Function, address: Value, value: Value, stride: Value, lanes: Lanes) -> None:
    value = as_stored(f, value, lanes)
    if lanes.width == 1:
        f.store(address, value)
    elif stride.number == value.dtype.itemsize:
        _store_contiguous(f, address, value, lanes)
    else:
        # Lanes out of range aim at the last element in range, so that one's own lane must come after them.
        for lane, place in reversed(list(enumerate(_lane_addresses(f, address, stride, lanes)))):
            f.store(place, f.extract(value, lane))


def gather(f: Function, address: Value, distances: Value, dtype: DType) -> Value:
    """Every lane's distance, in bytes, must be in range."""
    places = (f.advance(address, f.extract(distances, lane), BYTE) for lane in range(distances.lanes))
    return f.assemble([f.load(place, in_memory(dtype)) for place in places]).cast(dtype)


def scatter(f: Function, address: Value, distances: Value, value: Value, lanes: Lanes) -> None:
    """Lanes are stored in order, so that of two which collide the later one counts."""
    value = as_stored(f, value, lanes)
    for lane in range(lanes.width):
        with nullcontext() if lanes.active is None else f.when(lanes.active > lane):
            f.store(f.advance(address, f.extract(distances, lane), BYTE), f.extract(value, lane))


def load_interleaved(f: Function, address: Value, dtype: DType, fields: int, lanes: Lanes) -> list[Value]:
    """A vector for each field of consecutive structures."""
    whole = load(f, address, dtype, f.constant(dtype.itemsize), lanes.times(fields))
    return [f.shuffle(whole, range(field, whole.lanes, fields)) for field in range(fields)]


def store_interleaved(f: Function, address: Value, fields: Sequence[Value], lanes: Lanes) -> None:
    vectors = [f.spread(field, lanes.width) for field in fields]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], None], strict=False)
        vectors = [f.shuffle(first, range(2 * first.lanes), second) for first, second in pairs]
    whole = f.shuffle(vectors[0], [n * lanes.width + lane for lane in range(lanes.width) for n in range(len(fields))])
    store(f, address, whole, f.constant(whole.dtype.itemsize), lanes.times(len(fields)))


def load_square(f: Function, address: Value, dtype: DType, stride: Value, lanes: Lanes) -> list[Value]:
    """A vector for each of the neighbouring elements that every lane has."""
    places = _lane_addresses(f, address, stride, lanes)
    return _transposed(f, [load(f, at, dtype, f.constant(dtype.itemsize), Lanes(lanes.width)) for at in places])


def store_square(f: Function, address: Value, fields: Sequence[Value], stride: Value, lanes: Lanes) -> None:
    rows = _transposed(f, [f.spread(field, lanes.width) for field in fields])
    places = _lane_addresses(f, address, stride, lanes)
    for place, row in zip(places[::-1], rows[::-1], strict=True):  # last lane first, as in `store`
        store(f, place, row, f.constant(row.dtype.itemsize), Lanes(lanes.width))


def _transposed(f: Function, rows: list[Value]) -> list[Value]:
    """Swaps halves, then quarters, and so on. Each swap is an instruction or two on any processor."""
    count = block = len(rows)
    while block := block // 2:
        low = [lane + count - block if lane & block else lane for lane in range(count)]
        high = [lane + block for lane in low]
        rows = [f.shuffle(rows[n & ~block], high if n & block else low, rows[n | block]) for n in range(count)]
    return rows


def store_streaming(f: Function, address: Value, value: Value) -> None:
    """Whole lines, past the caches if the address starts one."""
    is_aligned = (address.bitcast(INT) & (CACHE_LINE - 1)) == 0
    with f.when(is_aligned):
        f.statement(f"store {typed(value)}, {typed(address)}, align {CACHE_LINE}, !nontemporal !{{i32 1}}")
    with f.when(~is_aligned):
        f.store(address, value)


def prefetch_ahead(f: Function, address: Value, byte_count: int, to_next_chunk: Value) -> None:
    """Ask for the same place in the next chunk of rows, if the cache has room, or else for the strip after the next."""
    is_near = (to_next_chunk > 0) & (to_next_chunk <= _LARGEST_CHUNK_AHEAD)
    first = f.advance(address, select(is_near, to_next_chunk, 2 * max(byte_count, CACHE_LINE)), BYTE)
    for offset in range(0, byte_count, CACHE_LINE):
        prefetch(f, f.advance(first, offset, BYTE))


def prefetch(f: Function, address: Value, to_write: bool = False) -> None:
    """It never faults, wherever it points."""
    purpose, second_level, as_data = (f.constant(code, np.int32) for code in (int(to_write), 2, 1))
    f.call_void("llvm.prefetch.p0", address, purpose, second_level, as_data)


def later_lanes(f: Function, lanes: Lanes) -> Iterator[Value]:
    """The numbers of the lanes after the first. Those out of range repeat the last one that is in it."""
    return (f.constant(n) if lanes.active is None else lesser(n, lanes.active - 1) for n in range(1, lanes.width))


def _lane_addresses(f: Function, address: Value, stride: Value, lanes: Lanes) -> list[Value]:
    return [address, *(f.advance(address, stride * number, BYTE) for number in later_lanes(f, lanes))]


def _load_contiguous(f: Function, address: Value, dtype: DType, lanes: Lanes) -> Value:
    if lanes.active is None:
        return f.load(address, dtype, lanes.width)
    padding = f.spread(f.constant(1, dtype), lanes.width)  # ones keep `log` and the like off their slow paths
    if dtype.itemsize in f.module.target.masked_load_sizes:
        mask = in_range(f, lanes, dtype.itemsize)
        intrinsic = f"llvm.masked.load.{f.suffix(padding)}.p0"
        return f.call(intrinsic, dtype, address, f.constant(1, np.int32), mask, padding, lanes=lanes.width)
    slot = f.spill(padding)
    f.copy_bytes(slot, address, lanes.active * dtype.itemsize)
    return f.load(slot, dtype, lanes.width)


def _store_contiguous(f: Function, address: Value, value: Value, lanes: Lanes) -> None:
    if lanes.active is None:
        f.store(address, value)
        return
    # Where it can see that a mask leaves one lane, LLVM 22 stores a narrowed integer at the width that it had before.
    if f.module.target.has_quick_masked_stores and (value.dtype.char in "fd" or lanes.active.number is None):
        mask = in_range(f, lanes, value.dtype.itemsize)
        f.call_void(f"llvm.masked.store.{f.suffix(value)}.p0", value, address, f.constant(1, np.int32), mask)
        return
    if lanes.active.number is None:  # its branches would be a quarter of what LLVM has to compile
        f.call_shared(_store_first, address, value, lanes.active)
    else:
        _store_first(f, address, value, lanes.active)


def _store_first(f: Function, address: Value, value: Value, count: Value) -> None:
    """One plain store for each bit of the count of lanes, largest first."""
    size = 1 << (value.lanes.bit_length() - 1)
    while size:
        address, value = _store_piece(f, address, value, size, (count & size) != 0)
        size //= 2


def _store_piece(f: Function, address: Value, value: Value, size: int, is_wanted: Value) -> State:
    """Store `size` lanes if they are wanted. Returns where the rest goes, and the lanes that may still be needed."""

    def lanes_from(first: int) -> Value:
        chosen = [min(first + n, value.lanes - 1) for n in range(size)]
        return value if size == value.lanes else f.shuffle(value, chosen)

    def store_and_move_on() -> State:
        f.store(address, lanes_from(0))
        return f.advance(address, size, value.dtype), lanes_from(size)

    return f.branch(is_wanted, store_and_move_on, (address, lanes_from(0)))
