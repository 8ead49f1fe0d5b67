"""How a routine sees a dense array, and loops over one."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from fusewright.ir.types import DType
from fusewright.kernel.builder import BYTE, POINTER, State, Value
from fusewright.support.records import immutable

if TYPE_CHECKING:
    from fusewright.targets.cpu.codegen.llvm import Function

MOST_LANES = 64
"""On any processor and for any dtype: scratch memory that is read by whole registers needs this many to spare."""

_DATA, _EXTENTS = 0, 2  # among the words of an ndarray, after those that every object has


@immutable
class DenseArray:
    """An array in C order. Indexing a vector loads or stores, and nothing checks an index."""

    f: Function
    address: Value
    dtype: DType
    shape: tuple[Value, ...]

    @classmethod
    def of(cls, f: Function, ndarray: Value, dtype: DType, rank: int) -> DenseArray:
        fields = f.advance(ndarray, object.__basicsize__, BYTE)
        extents = f.load_word(fields, _EXTENTS, POINTER)
        return cls(f, f.load_word(fields, _DATA, POINTER), dtype, tuple(f.load_word(extents, n) for n in range(rank)))

    def at(self, *indices: Value | int) -> DenseArray:
        """The array that the first few indices lead to."""
        offset = self.f.constant(0)
        for axis, extent in enumerate(self.shape):
            offset = offset * extent + (indices[axis] if axis < len(indices) else 0)
        address = self.f.advance(self.address, offset, self.dtype)
        return DenseArray(self.f, address, self.dtype, self.shape[len(indices) :])

    def load(self, start: Value | int, lanes: int) -> Value:
        return self.f.load(self.f.advance(self.address, start, self.dtype), self.dtype, lanes)

    def __getitem__(self, index: Value | int) -> Value:
        return self.load(index, 1)

    def __setitem__(self, index: Value | int, value: Value) -> None:
        """A value of several lanes fills as many elements."""
        assert value.dtype == self.dtype
        self.f.store(self.f.advance(self.address, index, self.dtype), value)

    @property
    def lanes(self) -> int:
        """How many elements fill a register."""
        return self.f.module.target.vector_bits // (8 * self.dtype.itemsize)

    def sweep(self, start: Value, step: Callable[[Value, int, State], State], state: State = ()) -> State:
        """`state = step(index, lanes, state)` along a vector, by whole registers and then by single elements."""
        (length,), lanes = self.shape, self.lanes
        rest = length - (length - start) % lanes
        state = self.f.count(start, rest, lanes, lambda index, carried: step(index, lanes, carried), state)
        return self.f.count(rest, length, 1, lambda index, carried: step(index, 1, carried), state)

    def visit_where(
        self, start: Value, test: Callable[[Value, State], Value], visit: Callable[[Value, State], State], state: State
    ) -> State:
        """`state = visit(index, state)`, in order, for the elements of a vector that pass `test(elements, state)`.

        A register of them is tested at once, with the state from before any of those is visited.
        """

        def step(first: Value, lanes: int, carried: State) -> State:
            def visit_lowest(pending: State) -> State:
                bits, others = pending[0], pending[0] & (pending[0] - 1)
                return others, *visit(first + ((bits ^ others) - 1).apply("count_ones"), pending[1:])

            passed = self.f.lane_bits(test(self.load(first, lanes), carried))
            return self.f.loop(lambda pending: pending[0] != 0, visit_lowest, (passed, *carried))[1:]

        return self.sweep(start, step, state)
