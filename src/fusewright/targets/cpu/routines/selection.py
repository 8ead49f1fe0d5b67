"""The k best elements of each row."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from fusewright.ir.types import Array
from fusewright.kernel.builder import INT, State, Value
from fusewright.targets.cpu.routines.arrays import MOST_LANES, DenseArray
from fusewright.targets.cpu.routines.heaps import BinaryHeap, sort_key
from fusewright.targets.cpu.routines.launching import PerThread, run

if TYPE_CHECKING:
    from fusewright.targets.cpu.codegen.llvm import Function

_WORK_PER_CHOICE = 1000
_LONGEST_COUNTED = 512
_KEYS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}
_COMPARISONS_PER_CHOICE = 48  # of whole registers, in the time that a heap takes for each of the k


def top_k(x: Array, values: Array, positions: Array, wants_largest: bool) -> None:
    """Along the last axis, with the best first. Of equal elements the first is better, and NaN is the largest."""
    length, k = x.shape[-1], values.shape[-1]
    assert 0 < k <= length
    rows, results = x.reshape(-1, length), (values.reshape(-1, k), positions.reshape(-1, k))
    room = max(k, min(length, _LONGEST_COUNTED) + MOST_LANES)
    scratch = PerThread((room,), _KEYS[x.itemsize]), PerThread((room,), INT)
    run(_select, len(rows), length + _WORK_PER_CHOICE * k, rows, *results, *scratch, wants_largest=wants_largest)


def _select(f: Function, row: Value, *arrays: DenseArray, wants_largest: bool) -> None:
    x, values, positions = (each.at(row) for each in arrays[:3])
    keys, ranked = arrays[3:]
    (length,), (k,) = x.shape, values.shape

    def key(elements: Value) -> Value:
        return ~sort_key(elements) if wants_largest else sort_key(elements)

    has_room = length + x.lanes <= keys.shape[0]
    is_short = has_room & (length * (length / x.lanes + 1) <= k * _COMPARISONS_PER_CHOICE)
    with f.when(is_short):
        _rank_by_counting(x, key, keys, ranked)
    with f.when(~is_short):
        _rank_by_heap(x, key, BinaryHeap(keys, ranked, has_last_on_top=True), k)
    with f.each(k) as rank:
        values[rank], positions[rank] = x[ranked[rank]], ranked[rank]


def _rank_by_heap(x: DenseArray, key: Callable[[Value], Value], heap: BinaryHeap, k: Value) -> None:
    """The heap has the best so far, with the worst of them on top. Most elements need only be compared with that."""
    f = x.f

    def offer(position: Value, worst: State) -> State:
        with f.when((own := key(x[position])) < worst[0]):
            heap.sift_down(f.constant(0), (own, position), k)
        return (heap.keys[0],)

    with f.each(k) as position:
        heap[position] = key(x[position]), position
    heap.heapify(k)
    x.visit_where(k, lambda elements, worst: key(elements) < worst[0], offer, (heap.keys[0],))
    with f.each(k) as taken:
        heap.positions[k - 1 - taken] = heap.pop(k - taken)


def _rank_by_counting(x: DenseArray, key: Callable[[Value], Value], keys: DenseArray, ranked: DenseArray) -> None:
    """Each element's rank is the number of better ones. That is quadratic, but has no branch and fills registers."""
    f, (length,), zero = x.f, x.shape, x.f.constant(0)

    def fill(start: Value, lanes: int, state: State) -> State:
        keys[start] = key(x.load(start, lanes))
        return state

    x.sweep(zero, fill)
    keys[length] = f.spread(f.constant(np.iinfo(keys.dtype).max, keys.dtype), keys.lanes)  # these are never better
    with f.each(length) as position:
        own = keys[position]

        def count_better(start: Value, count: State) -> State:
            others, places = keys.load(start, keys.lanes), f.lane_numbers(keys.lanes, _KEYS[4])
            is_better = (others < own) | ((others == own) & (places < (position - start).cast(places.dtype)))
            return (count[0] + f.lane_bits(is_better).apply("count_ones"),)

        ranked[f.count(zero, length, keys.lanes, count_better, (zero,))[0]] = position
