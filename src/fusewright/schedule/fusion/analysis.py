"""What fusion needs to know of each node: how the data behind it lies in memory, and what it costs."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import replace
from typing import TypeAlias

from fusewright.errors import UnsupportedError
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.kernel.expr import REDUCTION_COST, is_small
from fusewright.layouts.strides import Order, common_order, dense_strides
from fusewright.ops.chasing import Chase
from fusewright.ops.complex_numbers import Component, Pair
from fusewright.ops.elementwise import Pointwise
from fusewright.ops.loops import Iterate, Scan
from fusewright.ops.memory import Empty, Gather, Update, is_memory, is_whole_update, made_by
from fusewright.ops.products import Product, rows_of
from fusewright.ops.reductions import Reduce
from fusewright.ops.tensor import Extent
from fusewright.ops.views import Coordinate, View
from fusewright.schedule.plan import StridedLayout
from fusewright.support.records import interned, memoized
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap

Footprint: TypeAlias = tuple[int, ...]
"""For each axis of a node, a number that ranks the stride at which one array is read; 0 if it does not move."""

_MOST_FOOTPRINTS = 16
_GATHER_COST = 4


@interned
class Facts:
    """The cost and access pattern of computing one node from the nearest values that are in memory."""

    footprints: frozenset[Footprint] = frozenset()
    cost: int = 0
    """The longest chain of work behind one element, back to memory or to a broadcast."""
    swept: frozenset[int] = frozenset()
    """Axes along which a reduction's result was broadcast. Their loops go inside, so that a row is finished at once."""
    has_reduction: bool = False
    spanning: Shape = ()
    """The extents of a reduction behind this node that all threads must share: a full or column reduction."""

    @memoized
    def order(self, rank: int) -> Order:
        return common_order(rank, self.footprints)

    @memoized
    def outgrows_inputs(self, shape: Shape) -> bool:
        """Whether the node pairs large axes that no array behind it has together, as `x[:, None] - x` does."""
        large = [axis for axis, extent in enumerate(shape) if not is_small(extent)]
        return len(large) > 1 and not any(all(footprint[axis] for axis in large) for footprint in self.footprints)


def is_computed(node: Node) -> bool:
    """Whether a kernel does arithmetic for the node, as opposed to loading it."""
    return bool(node.inputs) and not (isinstance(node.op, View) or is_memory(node))


class FusionAnalysis:
    """The facts of every node, and the layout that each would be stored in.

    `given` has the layouts that are settled: of inputs, constants, and the memory that outputs end up in. Any other
    value follows the memory order of what it is made from, or that in which a product reads it, so a chain of layers
    is converted only at its ends. `leaves_threads_idle` is asked of a reduction's rows: how many there are, and how
    long.
    """

    def __init__(
        self,
        graph: Graph,
        given: Mapping[Node, StridedLayout],
        stored: Container[Node],
        leaves_threads_idle: Callable[[Dim, Dim], bool],
    ) -> None:
        self.facts: dict[Node, Facts] = {}
        """For an update, those of the value that it writes."""
        self.given, self.layouts = given, dict(given)
        self.roots: dict[Node, Node] = {}
        """The first version in each version's memory."""
        self._stored, self._leaves_threads_idle = stored, leaves_threads_idle
        for node in graph.nodes:
            if isinstance(node.op, Product):
                self._lay_out_operands(node)
        for node in graph.nodes:
            step = made_by(node)
            self.roots[node] = self.roots[step[0].inputs[step[1]]] if step else node
            if is_whole_update(node) and isinstance(node.inputs[0].op, Empty) and node.inputs[0] not in given:
                order = self.seen(node.inputs[1]).order(node.type.rank)
                self.layouts[node.inputs[0]] = StridedLayout.dense(node.type, order)
            if (facts := self._facts_of(node)) is None:
                raise UnsupportedError(f"no kernel computes {node.op.name}", graph.origin(node).line)
            self.facts[node] = facts

    def layout(self, node: Node) -> StridedLayout:
        """The layout of the memory that the node is in, or would be in if it were stored."""
        root = self.roots[node]
        return self.layouts.get(root) or StridedLayout.dense(root.type, self.facts[root].order(root.type.rank))

    def output_order(self, node: Node) -> Order | None:
        return self.layouts[node].order if node in self.layouts else None

    def write_order(self, update: Node) -> Order:
        assert isinstance(update.op, Update)
        written = Facts() if update.op.axes else _through(update.op.index_map, update.shape, self.seen(update))
        return written.order(len(update.op.index_map.shape))

    def seen(self, node: Node) -> Facts:
        """The facts that a reader of the node finds: those of a load, if it is in memory."""
        if not (node in self._stored or is_memory(node)):
            return self.facts[node]
        return _loaded(node.shape, self.layout(node))

    def _lay_out_operands(self, product: Node) -> None:
        """Panels are dense, and rows that are stored anyway lie in the order in which they are read."""
        source, panels = product.inputs
        self.layouts[panels] = StridedLayout.dense(panels.type)
        behind, rows = rows_of(product, through_view=source not in self._stored)
        if behind in self._stored and behind not in self.layouts:
            last_mover = {moved: axis for axis in range(len(rows.shape)) for moved in rows.source_axes(axis)}
            order = sorted(range(behind.type.rank), key=lambda axis: last_mover.get(axis, -1))
            self.layouts[behind] = StridedLayout.dense(behind.type, tuple(order))

    def _facts_of(self, node: Node) -> Facts | None:
        op, inputs = node.op, node.inputs
        if isinstance(op, View):
            return _through(op.index_map, inputs[0].shape, self.seen(inputs[0]))
        if isinstance(op, (Pointwise, Pair, Component)):
            return self._broadcast(inputs, node.shape, op.cost if isinstance(op, Pointwise) else 0)
        if isinstance(op, (Update, Scan)):
            return self.seen(inputs[op.bases])
        if node.is_constant or is_memory(node) or isinstance(op, Extent | Coordinate):
            return Facts()
        if isinstance(op, Product):
            return _loaded(node.shape, StridedLayout.dense(node.type))
        if isinstance(op, Gather):
            return self._broadcast(inputs[1:], node.shape, _GATHER_COST)
        if isinstance(op, Chase):
            return _loaded(node.shape, StridedLayout.dense(node.type), op.cost)
        if isinstance(op, Iterate):
            first_iteration = (_through(_first_iteration(x, node.shape), x.shape, self.seen(x)) for x in inputs)
            return Facts(_joined(0, *first_iteration).footprints, REDUCTION_COST, has_reduction=True)
        if not isinstance(op, Reduce):
            return None
        shape = inputs[0].shape
        rows, length = dims.product(node.shape), dims.product(shape[axis] for axis in op.axis)
        return _reduced(op.axis, shape, self.seen(inputs[0]), self._leaves_threads_idle(rows, length))

    def _broadcast(self, operands: Iterable[Node], shape: Shape, cost: int) -> Facts:
        return _joined(cost, *[_through(IndexMap.broadcast(x.shape, shape), x.shape, self.seen(x)) for x in operands])


def _first_iteration(x: Node, shape: Shape) -> IndexMap:
    loop_axes = x.type.rank - len(shape)
    return IndexMap(shape, (0,) * loop_axes + IndexMap.broadcast(x.shape[loop_axes:], shape).source)


@memoized
def _loaded(shape: Shape, layout: StridedLayout, cost: int = 1) -> Facts:
    axes = zip(dense_strides([16] * len(shape), layout.order), shape, layout.strides, strict=True)
    return Facts(frozenset([tuple(rank * (extent != 1 and stride != 0) for rank, extent, stride in axes)]), cost)


@memoized
def _through(index_map: IndexMap, source_shape: Shape, facts: Facts) -> Facts:
    """The facts of a value, as seen through a view or a broadcast."""
    if index_map.is_identity(source_shape):
        return facts
    moved = [index_map.source_axes(axis) for axis in range(len(index_map.shape))]
    footprints = frozenset(tuple(sum(each[a] for a in axes) for axes in moved) for each in facts.footprints)
    swept = frozenset(axis for axis, axes in enumerate(moved) if facts.swept.intersection(axes))
    repeated = {axis for axis, axes in enumerate(moved) if not axes and index_map.shape[axis] != 1}
    if not repeated:
        return replace(facts, footprints=footprints, swept=swept)
    is_row_result = facts.has_reduction and not facts.spanning and any(moved)
    return Facts(footprints, 1, swept | repeated if is_row_result else swept)


@memoized
def _joined(cost: int, *operands: Facts) -> Facts:
    return Facts(
        _strongest(footprint for each in operands for footprint in each.footprints),
        cost + max(each.cost for each in operands),
        frozenset().union(*(each.swept for each in operands)),
        any(each.has_reduction for each in operands),
        next((each.spanning for each in operands if each.spanning), ()),
    )


@memoized
def _reduced(axes: tuple[int, ...], shape: Shape, facts: Facts, has_few_rows: bool) -> Facts:
    footprints = (tuple(0 if axis in axes else rank for axis, rank in enumerate(each)) for each in facts.footprints)
    extents = tuple(shape[axis] for axis in facts.order(len(shape)) if axis in axes and shape[axis] != 1)
    small = [extent for extent in extents if is_small(extent)]
    is_long = len(small) < len(extents)
    kept = {axis for axis, extent in enumerate(shape) if axis not in axes and extent != 1}
    # Partial results are a share of what is reduced, which is small only if that is in memory anyway.
    is_column = not facts.outgrows_inputs(shape) and any(_runs_down(each, shape, kept) for each in facts.footprints)
    spans = is_long and (not kept or is_column or has_few_rows)
    cost = REDUCTION_COST if is_long else min(REDUCTION_COST, (facts.cost + 1) * math.prod(small))
    return Facts(_strongest(footprints), cost, facts.swept.difference(axes), True, extents if spans else ())


def _runs_down(footprint: Footprint, shape: Shape, kept: set[int]) -> bool:
    """Whether the slowest axis is reduced and the fastest is kept, as in a sum down columns."""
    moving = sorted((axis for axis, rank in enumerate(footprint) if rank), key=lambda axis: -footprint[axis])
    return len(moving) > 1 and moving[0] not in kept and not is_small(shape[moving[0]]) and moving[-1] in kept


def _strongest(footprints: Iterable[Footprint]) -> frozenset[Footprint]:
    """The footprints that move along most axes. The rest would say little about loop order."""
    return frozenset(sorted(set(footprints), key=lambda each: (each.count(0), each))[:_MOST_FOOTPRINTS])
