"""Turns a fused group into stores of scalar expressions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusewright.algebra import dims
from fusewright.algebra.strides import dense_strides
from fusewright.ir.node import Node
from fusewright.kernel import expr
from fusewright.kernel.expr import Apply, Buffer, Expr, Position, Store
from fusewright.ops.elementwise import Pointwise
from fusewright.ops.reductions import Reduce
from fusewright.ops.tensor import Extent
from fusewright.ops.views import View
from fusewright.schedule.fusion import Group, Index, Site

_INDEX = np.dtype(np.int64)


class Home(NamedTuple):
    """Where a node's elements are kept."""

    buffer: Buffer
    strides: tuple[dims.Dim, ...]


def lower(group: Group, homes: Mapping[Node, Sequence[Home]], fastmath: bool) -> list[Store]:
    """A node is loaded from its first home, and written to each that is not an input or a constant."""
    values: dict[tuple[Node, Index], Expr] = {}

    def read(node: Node, index: Index) -> Expr:
        if (node, index) in values:
            return values[node, index]
        return expr.load(homes[node][0].buffer, dims.dot(index, homes[node][0].strides))

    for site in reversed(group.sites):
        values[site.node, site.index] = _compute(site, read, fastmath)
    return [
        Store(buffer, write.nest, dims.dot(write.index, strides), values[write.node, write.index])
        for write in reversed(group.writes)
        for buffer, strides in homes[write.node]
        if buffer.kind in ("output", "temporary")
    ]


def _compute(site: Site, read: Callable[[Node, Index], Expr], fastmath: bool) -> Expr:
    node, op = site.node, site.node.op
    operands = list(map(read, node.inputs, site.operands))
    if isinstance(op, View):
        return operands[0]
    if isinstance(op, Pointwise):
        return Expr(Apply(op), node.dtype, *operands)
    if isinstance(op, Reduce):
        reducer = op.kind.reducer(operands[0].dtype)
        if op.kind.finds_position:
            operands.append(_flat_position(op.axis, node.inputs[0].shape, site.operands[0]))
        state = expr.fold(replace(reducer, may_reorder=True) if fastmath else reducer, site.reduced, operands)
        return state.parts()[-1]
    if isinstance(op, Extent):
        return Expr(Position(op.size), _INDEX)
    if node.constant is not None and not node.shape:
        return expr.number(node.constant)
    return read(node, site.index)


def _flat_position(axes: Sequence[int], shape: dims.Shape, index: Index) -> Expr:
    strides = dense_strides([shape[axis] for axis in axes], tuple(range(len(axes))))
    return Expr(Position(dims.dot((index[axis] for axis in axes), strides)), _INDEX)
