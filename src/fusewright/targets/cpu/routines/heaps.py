"""A binary heap of positions, ranked by integer keys. Of equal keys, the first position ranks first."""

from __future__ import annotations

import numpy as np

from fusewright.kernel.builder import BOOL, State, Value, is_nan, lesser, select, select_each
from fusewright.support.records import immutable
from fusewright.targets.cpu.routines.arrays import DenseArray


def sort_key(x: Value) -> Value:
    """A signed integer of the same width, in the order of `np.sort`: both zeros are equal, and NaN comes last."""
    if not x.is_float:
        return x if x.is_signed else (x ^ (1 << x.bits - 1)).as_signed()
    magnitude = abs(x).as_signed()
    return select(is_nan(x), np.iinfo(magnitude.dtype).max, select(x < 0, -magnitude, magnitude))


@immutable
class BinaryHeap:
    """An entry is a key and a position. Its user keeps count of the entries."""

    keys: DenseArray
    positions: DenseArray
    has_last_on_top: bool

    def __getitem__(self, index: Value | int) -> State:
        return self.keys[index], self.positions[index]

    def __setitem__(self, index: Value | int, entry: State) -> None:
        self.keys[index], self.positions[index] = entry

    def heapify(self, size: Value) -> None:
        with self.keys.f.each(size >> 1) as step:
            parent = (size >> 1) - 1 - step
            self.sift_down(parent, self[parent], size)

    def pop(self, size: Value) -> Value:
        """The position that was on top. One entry fewer is left."""
        top = self.positions[0]
        self.sift_down(self.keys.f.constant(0), self[size - 1], size - 1)
        return top

    def sift_down(self, hole: Value, entry: State, size: Value) -> None:
        """Put the entry in place of the one at `hole`, or as far below as it belongs."""
        f = self.keys.f

        def descend(state: State) -> State:
            hole, left = state[0], 2 * state[0] + 1
            right = lesser(left + 1, size - 1)
            a, b = (left, *self[left]), (right, *self[right])
            child = select_each(self._is_above(b[1:], a[1:]), b, a)

            def promote() -> State:
                self[hole] = child[1:]
                return child[0], f.constant(True, BOOL)

            return f.branch(self._is_above(child[1:], entry), promote, (hole, f.constant(False, BOOL)))

        hole, _ = f.loop(lambda state: state[1] & (2 * state[0] + 1 < size), descend, (hole, f.constant(True, BOOL)))
        self[hole] = entry

    def _is_above(self, a: State, b: State) -> Value:
        (key, position), (other_key, other_position) = (b, a) if self.has_last_on_top else (a, b)
        return (key < other_key) | ((key == other_key) & (position < other_position))
