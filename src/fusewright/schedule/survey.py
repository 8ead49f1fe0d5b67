"""What fusion needs to know of each node: how the data behind it lies in memory, and what it costs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from fusewright.algebra.dims import Dim, Shape
from fusewright.algebra.index_map import IndexMap
from fusewright.algebra.strides import Order, common_order, dense_strides
from fusewright.errors import UnsupportedError
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.kernel.expr import FOLD_COST, is_small
from fusewright.ops.elementwise import Pointwise
from fusewright.ops.reductions import Reduce
from fusewright.ops.tensor import Extent
from fusewright.ops.views import View

Footprint: TypeAlias = tuple[int, ...]
"""For each axis of a node, a number that ranks the stride at which one array is read; 0 if it does not move."""

_MOST_FOOTPRINTS = 16


@dataclass(frozen=True)
class Layout:
    """Where an array's elements are: strides in bytes, and its axes from the slowest to the fastest."""

    strides: tuple[Dim, ...]
    order: Order


@dataclass(frozen=True)
class Facts:
    footprints: frozenset[Footprint] = frozenset()
    cost: int = 0
    """The longest chain of work behind one element, back to memory or to a broadcast."""
    swept: frozenset[int] = frozenset()
    """Axes along which a reduction's result was broadcast. Their loops go inside, so that a row is finished at once."""
    has_reduction: bool = False
    spanning: Shape = ()
    """The extents of a reduction behind this node that all threads must share: a full or column reduction."""

    def order(self, rank: int) -> Order:
        return common_order(rank, self.footprints)

    def outgrows_inputs(self, shape: Shape) -> bool:
        """Whether the node pairs large axes that no array behind it has together, as `x[:, None] - x` does."""
        large = [axis for axis, extent in enumerate(shape) if not is_small(extent)]
        return len(large) > 1 and not any(all(footprint[axis] for axis in large) for footprint in self.footprints)


def is_computed(node: Node) -> bool:
    """As opposed to being found in memory."""
    return bool(node.inputs) and not isinstance(node.op, View)


def survey(graph: Graph, layouts: Mapping[Node, Layout]) -> dict[Node, Facts]:
    facts: dict[Node, Facts] = {}
    for node in graph.nodes:
        if node in layouts:
            facts[node] = Facts(frozenset([_footprint(node.shape, layouts[node])]), cost=1)
        elif isinstance(node.op, Extent) or node.constant is not None:
            facts[node] = Facts()
        elif isinstance(node.op, View):
            facts[node] = _through(node.op.index_map, node.inputs[0], facts[node.inputs[0]])
        elif isinstance(node.op, Pointwise):
            operands = [_through(IndexMap.broadcast(x.shape, node.shape), x, facts[x]) for x in node.inputs]
            facts[node] = _joined(operands, node.op.cost)
        elif isinstance(node.op, Reduce):
            facts[node] = _reduced(node.op.axis, node.inputs[0].shape, facts[node.inputs[0]])
        else:
            raise UnsupportedError(f"no kernel computes {node.op.name}", graph.origin(node).line)
    return facts


def _footprint(shape: Shape, layout: Layout) -> Footprint:
    ranks = dense_strides([16] * len(shape), layout.order)
    return tuple(
        rank * (extent != 1 and stride != 0) for rank, extent, stride in zip(ranks, shape, layout.strides, strict=True)
    )


def _through(index_map: IndexMap, source: Node, facts: Facts) -> Facts:
    """The facts of `source`, as seen through a view or a broadcast."""
    if index_map.is_identity(source.shape):
        return facts
    moved = [index_map.source_axes(axis) for axis in range(len(index_map.shape))]
    footprints = frozenset(tuple(sum(each[a] for a in axes) for axes in moved) for each in facts.footprints)
    swept = frozenset(axis for axis, axes in enumerate(moved) if facts.swept.intersection(axes))
    repeated = {axis for axis, axes in enumerate(moved) if not axes and index_map.shape[axis] != 1}
    if not repeated:
        return replace(facts, footprints=footprints, swept=swept)
    is_row_result = facts.has_reduction and not facts.spanning and any(moved)
    return Facts(footprints, 1, swept | repeated if is_row_result else swept)


def _joined(operands: list[Facts], cost: int) -> Facts:
    return Facts(
        _strongest(footprint for each in operands for footprint in each.footprints),
        cost + max(each.cost for each in operands),
        frozenset().union(*(each.swept for each in operands)),
        any(each.has_reduction for each in operands),
        next((each.spanning for each in operands if each.spanning), ()),
    )


def _reduced(axes: tuple[int, ...], shape: Shape, facts: Facts) -> Facts:
    footprints = (tuple(0 if axis in axes else rank for axis, rank in enumerate(each)) for each in facts.footprints)
    extents = tuple(shape[axis] for axis in facts.order(len(shape)) if axis in axes and shape[axis] != 1)
    small = [extent for extent in extents if is_small(extent)]
    is_long = len(small) < len(extents)
    kept = {axis for axis, extent in enumerate(shape) if axis not in axes and extent != 1}
    # Partial results are a share of what is reduced, which is small only if that is in memory anyway.
    is_column = not facts.outgrows_inputs(shape) and any(_runs_down(each, shape, kept) for each in facts.footprints)
    spans = is_long and (not kept or is_column)
    cost = FOLD_COST if is_long else min(FOLD_COST, (facts.cost + 1) * math.prod(small))
    return Facts(_strongest(footprints), cost, facts.swept.difference(axes), True, extents if spans else ())


def _runs_down(footprint: Footprint, shape: Shape, kept: set[int]) -> bool:
    moving = sorted((axis for axis, rank in enumerate(footprint) if rank), key=lambda axis: -footprint[axis])
    return len(moving) > 1 and moving[0] not in kept and not is_small(shape[moving[0]]) and moving[-1] in kept


def _strongest(footprints: Iterable[Footprint]) -> frozenset[Footprint]:
    """Those that move along most axes; the rest would say little about loop order."""
    return frozenset(sorted(set(footprints), key=lambda each: (each.count(0), each))[:_MOST_FOOTPRINTS])
