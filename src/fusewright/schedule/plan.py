"""A plan: the steps that compute a graph, for any sizes, and where the elements of its arrays are."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from fusewright.errors import SourceLine
from fusewright.ir.node import Node
from fusewright.ir.types import Array, DType, TensorType
from fusewright.kernel.expr import Buffer
from fusewright.kernel.loops import Stage
from fusewright.layouts.strides import Order, dense_strides
from fusewright.ops.calls import Call
from fusewright.support.records import immutable, memoized
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Values
from fusewright.symbolic.index_map import IndexMap


class StridedLayout(NamedTuple):
    """Strides in bytes, and the axes from the slowest to the fastest."""

    strides: tuple[Dim, ...]
    order: Order

    @classmethod
    @memoized
    def dense(cls, of: TensorType, order: Order | None = None) -> StridedLayout:
        order = tuple(range(of.rank)) if order is None else order
        return cls(dense_strides(of.shape, order, of.dtype.itemsize), order)


class Block(NamedTuple):
    """An axis that is split in two, as the channels of NCHW16c are. The axis's own stride holds within a block."""

    axis: int
    width: int
    stride: Dim
    """From one block to the next."""


@immutable
class MemRef:
    """An array in a buffer, with its strides and offset in bytes. A complex array is held as its real parts."""

    buffer: Buffer
    type: TensorType
    strides: tuple[Dim, ...]
    offset: Dim = 0
    block: Block | None = None

    @property
    def geometry(self) -> Hashable:
        """All that there is to it, but for which buffer it is."""
        held = self.buffer.kind, self.buffer.dtype, self.buffer.length, self.buffer.is_strip
        return *held, self.type.dtype, self.type.shape, self.strides, self.offset, self.block

    def bytes_at(self, index: Sequence[Dim]) -> list[Dim]:
        """The offset in the buffer of the element at `index`, or of both parts of a complex one."""
        first = self.offset + dims.dot(index, self.strides)
        if self.block:
            axis, width, stride = self.block
            first = first + index[axis] // width * (stride - width * self.strides[axis])
        return [first + gap for gap in range(0, self.type.dtype.itemsize, self.buffer.dtype.itemsize)]

    def viewed(self, index_map: IndexMap) -> MemRef:
        strides = index_map.strides(self.strides)
        assert strides is not None and self.block is None
        offset = self.offset + index_map.offset(self.strides)
        return MemRef(self.buffer, TensorType(self.type.dtype, index_map.shape), strides, offset)

    def blocked(self, order: Order, width: int) -> MemRef:
        """The same array in a new buffer, with its fastest axis in blocks that go outermost, so rows follow rows."""
        shape, axis = list(self.type.shape), order[-1]
        shape[axis] = width
        block = Block(axis, width, dims.product(shape) * self.type.dtype.itemsize)
        buffer = replace(self.buffer, name=f"{self.buffer.name}_in_blocks")
        return MemRef(buffer, self.type, dense_strides(shape, order, self.type.dtype.itemsize), block=block)


MemRefs: TypeAlias = Mapping[Node, Sequence[MemRef]]
"""Where each stored node is. It is loaded from the first place, and written to all of them."""


@immutable
class Kernel:
    """One pass over the data. It has several stages if threads share a reduction, or if its index set is split."""

    stages: tuple[Stage, ...]
    nodes: dict[Node, SourceLine | None]


@immutable
class HostCall:
    """A call to a library, or a check, between kernels."""

    op: Call
    operands: tuple[MemRef, ...]
    results: tuple[MemRef, ...]
    line: SourceLine | None

    @property
    def buffers(self) -> list[Buffer]:
        return [memref.buffer for memref in (*self.operands, *self.results)]


@immutable
class Repeat:
    """A loop over steps. It has no code of its own: a target runs its steps once for each iteration."""

    trip_count: Dim
    steps: tuple[Step, ...]
    buffers: tuple[Buffer, ...]
    """Those that last from one iteration to the next."""
    condition: MemRef | None = None
    """A bool. With one, the trip count is 1 only on paper: the steps run for as long as the bool is true."""


Step: TypeAlias = Kernel | HostCall | Repeat


def all_steps(steps: Sequence[Step], times: Dim = 1) -> Iterator[tuple[Kernel | HostCall, Dim]]:
    """Each kernel and call, with the number of times that it runs."""
    for step in steps:
        if isinstance(step, Repeat):
            yield from all_steps(step.steps, times * step.trip_count)
        else:
            yield step, times


@immutable
class Output:
    """A new, dense array that a run returns."""

    type: TensorType
    order: Order

    def geometry(self, sizes: Values) -> tuple[tuple[int, ...], DType, tuple[int, ...] | None]:
        """Its shape, its dtype, and its strides unless they are those of C order."""
        shape, dtype = dims.evaluate_all(self.type.shape, sizes), self.type.dtype
        is_plain = 0 in shape or list(self.order) == sorted(self.order)
        return shape, dtype, None if is_plain else dense_strides(shape, self.order, dtype.itemsize)


@immutable
class Refusal:
    """An intermediate that is stored rather than fused into its readers."""

    op: str
    line: SourceLine | None
    reason: str


@immutable
class Plan:
    steps: tuple[Step, ...]
    arrays: tuple[Buffer, ...]
    """What a run is given: the inputs, the constants, then the outputs."""
    constants: tuple[Array, ...]
    outputs: tuple[Output, ...]
    refusals: list[Refusal]
    varying: Mapping[str, int]
    """The symbols that change with loops, each with the number of those."""

    @property
    def stages(self) -> list[Stage]:
        return [stage for step, _ in all_steps(self.steps) if isinstance(step, Kernel) for stage in step.stages]
