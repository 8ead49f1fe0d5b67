"""Where an array's elements are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.algebra import dims
from fusewright.algebra.dims import Dim
from fusewright.algebra.index_map import IndexMap
from fusewright.algebra.strides import Order, dense_strides
from fusewright.ir.types import TensorType
from fusewright.kernel.expr import Buffer


@dataclass(frozen=True)
class Layout:
    """Strides in bytes, and the axes from the slowest to the fastest."""

    strides: tuple[Dim, ...]
    order: Order

    @classmethod
    def dense(cls, of: TensorType, order: Order | None = None) -> Layout:
        order = tuple(range(of.rank)) if order is None else order
        return cls(dense_strides(of.shape, order, of.dtype.itemsize), order)


@dataclass(frozen=True)
class Home:
    """An array in a buffer. The buffer of a complex array holds its parts."""

    buffer: Buffer
    type: TensorType
    strides: tuple[Dim, ...]
    offset: Dim = 0

    def bytes_at(self, index: Sequence[Dim]) -> list[Dim]:
        """Where each part of an element lies."""
        first = self.offset + dims.dot(index, self.strides)
        return [first + gap for gap in range(0, self.type.dtype.itemsize, self.buffer.dtype.itemsize)]

    def viewed(self, index_map: IndexMap) -> Home:
        strides = index_map.strides(self.strides)
        assert strides is not None
        offset = self.offset + index_map.offset(self.strides)
        return Home(self.buffer, TensorType(self.type.dtype, index_map.shape), strides, offset)
