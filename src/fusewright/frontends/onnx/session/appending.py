"""Finds the caches of a trace, and has its kernels append to them in place.

A cache is an input of any length that the model gives back with more rows at its end, whichever op joins them. In its
place the graph takes a buffer that starts with the same rows, and writes the new ones there. `growing.py` has the
buffers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir.graph import Graph
from fusewright.ir.node import Input, Node
from fusewright.ir.types import TensorType
from fusewright.ops.joining import Concatenate, concatenate
from fusewright.ops.memory import update
from fusewright.ops.tensor import Tensor
from fusewright.ops.views import View, view
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap
from fusewright.symbolic.sizes import Sizes


class LikeCaches(NamedTuple):
    """Caches of one shape, as those of a model's layers are. They share a symbol, and so their kernels."""

    presents: dict[Node, Node]
    """The concatenations, by the inputs that they start with."""
    axis: int
    length: Dim
    room: str
    """The symbol for the spare rows of their buffers."""


def find_caches(inputs: Iterable[Node], outputs: Iterable[Node], sizes: Sizes) -> list[LikeCaches]:
    """Among those nodes of a trace that the caller feeds, and those that it is given."""
    found: dict[tuple[int, Shape, TensorType], dict[Node, Node]] = defaultdict(dict)
    free = set(inputs)
    for node in outputs:
        if not (isinstance(node.op, Concatenate) and dims.symbols(node.inputs[0].shape[node.op.axis])):
            continue
        if (past := _before_renaming(node.inputs[0], sizes)) in free:
            free.remove(past)
            found[node.op.axis, past.shape, node.type][past] = node
    return [
        LikeCaches(presents, axis, whole.shape[axis], f"room{number}")
        for number, ((axis, _, whole), presents) in enumerate(found.items())
    ]


def append_in_place(graph: Graph, caches: list[LikeCaches]) -> Graph:
    """The graph's first inputs must be the pasts, and its first outputs the presents. Both become the buffers."""
    buffers, written = dict[Node, Tensor](), dict[Node, Tensor]()
    for presents, axis, length, room in caches:
        for past, present in presents.items():
            shape = (*present.shape[:axis], length + dims.symbol(room), *present.shape[axis + 1 :])
            buffers[past] = Tensor.of(replace(past.op, type=TensorType(past.dtype, shape)))  # type: ignore[type-var]
    pasts = dict(zip(graph.outputs, buffers, strict=False))

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node in buffers:
            return view(buffers[node], IndexMap.identity(node.shape)).node
        if node not in pasts:
            return None
        assert isinstance(node.op, Concatenate)
        axis, start = node.op.axis, inputs[0].shape[node.op.axis]
        new = concatenate(*map(Tensor, inputs[1:]), axis=axis)
        rows = IndexMap.along(node.shape, axis, new.shape[axis], lambda row: start + row)
        written[pasts[node]] = update(buffers[pasts[node]], rows, new)
        return view(written[pasts[node]], IndexMap.identity(node.shape)).node

    graph, count = graph.rebuild(visit), len(buffers)
    inputs = *(each.node for each in buffers.values()), *graph.inputs[count:]
    outputs = *(written[past].node for past in buffers), *graph.outputs[count:]
    return replace(graph, inputs=inputs, outputs=outputs, written=tuple(range(count)))


def _before_renaming(node: Node, sizes: Sizes) -> Node:
    """The input itself, if the node is all of one, with its extents written another way."""
    if isinstance(node.op, View) and node.op.index_map == IndexMap.identity(node.shape):
        (source,) = node.inputs
        if isinstance(source.op, Input) and all(map(sizes.guard_equal, source.shape, node.shape)):
            return source
    return node
