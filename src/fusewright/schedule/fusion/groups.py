"""Fused groups of nodes, each node at the indices where it is computed, and their lowering to scalar expressions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from fusewright.ir.node import Node
from fusewright.kernel import expr
from fusewright.kernel.builder import Value
from fusewright.kernel.expr import Apply, Axis, ChaseExpr, Expr, Position, ScanExpr, Store, TableRef, axes_in
from fusewright.layouts.strides import flat_position
from fusewright.ops.chasing import Chase
from fusewright.ops.complex_numbers import Component, Pair
from fusewright.ops.elementwise import Cast, Pointwise
from fusewright.ops.loops import Iterate, Scan
from fusewright.ops.memory import Gather, Update
from fusewright.ops.products import Product
from fusewright.ops.reductions import Reduce
from fusewright.ops.tensor import Extent
from fusewright.ops.views import Coordinate, View
from fusewright.schedule.fusion.analysis import Facts
from fusewright.schedule.plan import MemRef, MemRefs
from fusewright.support.records import immutable, memoized
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim
from fusewright.symbolic.index_map import broadcast_index
from fusewright.symbolic.sizes import Sizes

Index: TypeAlias = tuple[Dim, ...]
Nest: TypeAlias = tuple[Axis, ...]
_Element: TypeAlias = list[Expr]
"""One value, or the two parts of a complex one."""

_INDEX = np.dtype(np.int64)


@immutable(eq=False)
class Occurrence:
    """A node computed at one index, with the index of each input and the axes that it reduces."""

    node: Node
    index: Index
    operands: tuple[Index, ...]
    reduced: Nest
    reads: list[tuple[Node, Index]] = field(init=False)
    """Each input that is read at an index, with that index. Those are the node's last inputs."""

    def __post_init__(self) -> None:
        read = self.node.inputs[len(self.node.inputs) - len(self.operands) :]
        object.__setattr__(self, "reads", list(zip(read, self.operands, strict=True)))


@immutable
class Write:
    """A node that a group stores, with the index and the loops of the store."""

    node: Node
    index: Index
    nest: Nest


@dataclass(eq=False)
class Group:
    """What becomes one kernel, or stands for an effect that is not one."""

    nest: Nest
    facts: Facts  # of the node that it was made for
    epoch: int
    effects: Sequence[Node] = ()  # if it has any, it is the last of its epoch
    is_ordered: bool = False  # a scan, a scatter or a product, whose loops are its own
    sites: list[Occurrence] = field(default_factory=list)  # readers come before what they read
    writes: list[Write] = field(default_factory=list)
    waits_for: dict[Group, None] = field(default_factory=dict)

    @functools.cached_property
    def product(self) -> Occurrence | None:
        """Its one matrix product, if it has one. To be asked only once fusion is over."""
        return next((site for site in self.sites if isinstance(site.node.op, Product)), None)


class Use(NamedTuple):
    """A reader's demand for a node: in which group, at which index and inside which loops."""

    group: Group
    index: Index  # type: ignore[assignment]
    nest: Nest
    reduction: Node | None  # the innermost one around it

    @property
    def own_nest(self) -> Nest:
        """The loops that the value changes with."""
        return _moving(self.nest, self.index)

    @property
    def outer_nest(self) -> Nest:
        """The loops around the first one that repeats the value."""
        return tuple(itertools.takewhile(self.own_nest.__contains__, self.nest))


@memoized
def _moving(nest: Nest, index: Index) -> Nest:
    free = axes_in(*index)
    return tuple(axis for axis in nest if axis.name in free)


class _Offset:
    """The scalar op for an indirect offset: the sum of positions times their strides, which come in pairs."""

    name, cost = "offset", 1

    def emit(self, *operands: Value) -> Value:
        first, *others = (position * stride for position, stride in zip(operands[::2], operands[1::2], strict=True))
        return sum(others, first)


_OFFSET = Apply(_Offset())


def lower(
    group: Group,
    memrefs: MemRefs,
    fastmath: bool = False,
    given: Mapping[Occurrence, Expr] | None = None,
    sizes: Sizes | None = None,
) -> list[Store]:
    """A group's stores. The values of the sites that are `given` are computed elsewhere."""
    lowering = _Lowering(memrefs, fastmath, given or {}, sizes)
    for site in reversed(group.sites):
        lowering.compute(site)
    return [store for write in reversed(group.writes) for store in lowering.stores(write)]


def memref_of(node: Node, memrefs: MemRefs) -> MemRef:
    """Where a node in memory, or a strided view of one, is."""
    if node in memrefs:
        return memrefs[node][0]
    assert isinstance(node.op, View)
    return memrefs[node.inputs[0]][0].viewed(node.op.index_map)


class _Lowering:
    def __init__(self, memrefs: MemRefs, fastmath: bool, given: Mapping[Occurrence, Expr], sizes: Sizes | None) -> None:
        self._memrefs, self._fastmath, self._given, self._sizes = memrefs, fastmath, given, sizes
        self._values: dict[tuple[Node, Index], _Element] = {}
        self._written: dict[Node, list[_Element]] = {}  # an update's value and positions

    def compute(self, site: Occurrence) -> None:
        operands = [self._read(node, index) for node, index in site.reads]
        if isinstance(site.node.op, Update):
            self._written[site.node] = operands
        else:
            self._values[site.node, site.index] = self._element(site, operands)

    def stores(self, write: Write) -> list[Store]:
        op, memrefs, index, offset = write.node.op, self._memrefs[write.node], write.index, []
        if isinstance(op, Update):
            value, *positions = self._written[write.node]
            index, offset = op.index_map(index), _offset(memrefs[0], op.axes, positions)
        else:
            value = self._values[write.node, index]
        return [
            Store(memref.buffer, write.nest, byte, part, offset[0] if offset else None)
            for memref in memrefs
            for byte, part in zip(memref.bytes_at(index), value, strict=True)
        ]

    def _read(self, node: Node, index: Index) -> _Element:
        return self._values.get((node, index)) or _load(self._memrefs[node][0], index, [])

    def _element(self, site: Occurrence, operands: list[_Element]) -> _Element:
        op = site.node.op
        if self._given and site in self._given:
            return [self._given[site]]
        if isinstance(op, View):
            return operands[0]
        if isinstance(op, Pair):
            return operands[0] + operands[1]
        if isinstance(op, Component):
            return [operands[0][op.place]]
        if isinstance(op, Gather):
            memref = memref_of(site.node.inputs[0], self._memrefs)
            return _load(memref, op.index_map(site.index), _offset(memref, op.axes, operands))
        if (known := site.node.constant) is not None:
            return list(map(expr.number, (known.real, known.imag) if known.dtype.kind == "c" else (known,)))
        return [self._scalar(site, [operand for (operand,) in operands])]

    def _scalar(self, site: Occurrence, operands: list[Expr]) -> Expr:
        node, op = site.node, site.node.op
        if isinstance(op, Pointwise):
            return Expr(Apply(op), node.dtype, *operands)
        if isinstance(op, Chase):
            tables = (_table(memref_of(x, self._memrefs), site.index) for x in node.inputs[: op.tables])
            return Expr(ChaseExpr(op), node.dtype, *tables, *operands)
        if isinstance(op, Reduce):
            reducer = op.kind.reducer(operands[0].dtype)
            if op.kind.finds_position:
                operands.append(self._flat_position(op.axis, node.inputs[0], site.operands[0]))
            reducer = replace(reducer, may_reorder=True) if self._fastmath else reducer
            result = expr.reduction(reducer, site.reduced, operands).parts()[-1]
            return result if result.dtype == node.dtype else Expr(Apply(Cast(node.dtype)), node.dtype, result)
        if isinstance(op, Iterate):
            return expr.reduction(op.reducer, site.reduced, operands).parts()[op.place]
        if isinstance(op, Scan):
            axis = Axis(dims.symbol_name(site.index[op.axis]) or "", node.shape[op.axis])
            return Expr(ScanExpr(op.reducer(node.dtype), axis), node.dtype, *operands)
        assert isinstance(op, Extent | Coordinate)
        return Expr(Position(op.size if isinstance(op, Extent) else op.index_map(site.index)[0]), node.dtype)

    def _flat_position(self, axes: Sequence[int], searched: Node, index: Index) -> Expr:
        """The position that an argmax reports, in as few bits as can be: the widest value sets the count of lanes."""
        extents = [searched.shape[axis] for axis in axes]
        spare = 2**31 - dims.product(extents)
        is_short = searched.dtype.itemsize <= 4 and self._sizes and self._sizes.guard_nonnegative(spare)
        position = flat_position([index[axis] for axis in axes], extents)
        return Expr(Position(position), np.dtype(np.int32) if is_short else _INDEX)


def _load(memref: MemRef, index: Index, offset: list[Expr]) -> _Element:
    return [expr.load(memref.buffer, byte, *offset) for byte in memref.bytes_at(index)]


def _table(memref: MemRef, index: Index) -> Expr:
    (first,) = memref.bytes_at((*broadcast_index(index, memref.type.shape[:-1]), 0))
    return Expr(TableRef(memref.buffer, first, memref.strides[-1]), memref.type.dtype, Expr(Position(0), _INDEX))


def _offset(memref: MemRef, axes: Sequence[int], positions: Sequence[_Element]) -> list[Expr]:
    strides = (Expr(Position(memref.strides[axis]), _INDEX) for axis in axes)
    operands = [each for (position,), stride in zip(positions, strides, strict=True) for each in (position, stride)]
    return [Expr(_OFFSET, _INDEX, *operands)] if axes else []
