"""Passes over reads and writes: store-to-load forwarding, bufferization and dead-store elimination.

A write is the pure node `update(base, map, value)`, which gives the next *version* of an array, so no rule has to
reason about aliases. These passes win back what that would cost. They ask `symbolic.overlap` how views relate.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import replace

from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ir.types import NO_ARRAY
from fusewright.ops.elementwise import Pointwise
from fusewright.ops.joining import Concatenate
from fusewright.ops.memory import (
    Empty,
    Update,
    contents_of,
    is_memory,
    is_version,
    is_whole_update,
    lineage,
    made_by,
    overwrite,
)
from fusewright.ops.tensor import Tensor
from fusewright.ops.views import View, compose_view
from fusewright.support.dag import postorder
from fusewright.symbolic.chains import Chain
from fusewright.symbolic.dims import Dim
from fusewright.symbolic.index_map import IndexMap, positions
from fusewright.symbolic.overlap import ViewAccess, are_disjoint, are_same, covers, is_never_read
from fusewright.symbolic.sizes import Sizes

_MOST_WRITES_PASSED = 32
_HORIZON = 24  # accesses after a store; past them, anything may be read


def skip_unread_parts(graph: Graph, sizes: Sizes) -> Graph:
    """A view that reaches just one part of a concatenation becomes a view of it, as when a pad is sliced off again."""

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if not (isinstance(node.op, View) and isinstance(inputs[0].op, Concatenate)):
            return None
        view, parts, axis = node.op.index_map, inputs[0].inputs, inputs[0].op.axis
        read = IndexMap(view.shape, (view.source[axis],))  # each part spans the other axes
        seen: list[tuple[Node, Dim]] = []
        for part, start in zip(parts, inputs[0].op.starts(*parts), strict=True):
            length = (part.shape[axis],)
            if len(seen) < 2 and not are_disjoint(IndexMap(length, (start + positions(length)[0],)), read, sizes):
                seen.append((part, start))
        if len(seen) != 1:
            return None
        ((part, start),) = seen
        placed = Chain.placed(part.shape, [start * (each == axis) for each in range(part.type.rank)], inputs[0].shape)
        return Node(View(placed.index_map.then(view)), part)

    return graph.rebuild(visit) if any(visit(node, node.inputs) for node in graph.nodes) else graph


def forward_stores(graph: Graph, sizes: Sizes) -> Graph:
    """A read takes the value that was written, or looks past a write that misses it."""
    if not any(isinstance(node.op, Update) for node in graph.nodes):
        return graph
    graph = _forward_whole_updates(graph)
    if any(_past_other_writes(node, node.inputs, sizes) not in (None, node) for node in graph.nodes):
        graph = graph.rebuild(lambda node, inputs: _past_other_writes(node, inputs, sizes))
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for operand in node.inputs[node.op.bases :]:
            readers[operand].append(node)
    kept = {*graph.outputs, *(base for node in graph.nodes for base in node.inputs[: node.op.bases])}
    # A store that one reader still needs is better read by all: their values would have to outlive it otherwise.
    maps: dict[Node, IndexMap] = {}
    for store in (node for node in graph.nodes if isinstance(node.op, Update)):
        found = {each: _within_value(each, store, store in kept, sizes) for each in readers[store]}
        if all(found.values()):
            maps |= {reader: index_map for reader, index_map in found.items() if index_map}

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        return _viewed(inputs[0].inputs[1], maps[node]) if node in maps else None

    return graph.rebuild(visit) if maps else graph


def _forward_whole_updates(graph: Graph) -> Graph:
    """Readers of a version that was written whole take the value instead."""

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        return node.with_inputs((*inputs[: node.op.bases], *map(contents_of, inputs[node.op.bases :])))

    if not any(map(is_whole_update, graph.nodes)):
        return graph
    graph, count = graph.rebuild(visit), len(graph.written)
    return replace(graph, outputs=(*graph.outputs[:count], *map(contents_of, graph.outputs[count:])))


def _past_other_writes(node: Node, inputs: tuple[Node, ...], sizes: Sizes) -> Node | None:
    """A view of the earliest version that has the same elements. An update that changes nothing is its base."""
    if isinstance(node.op, Update) and not node.op.axes:
        source, read = _as_view(inputs[1])
        if source not in (inputs[0], _as_view(inputs[0])[0]):
            return None
        target, written = _as_view(_viewed(inputs[0], node.op.index_map))
        return inputs[0] if source is target and are_same(read, written, sizes) else None
    if not isinstance(node.op, View):
        return None
    (source,), wanted = inputs, node.op.index_map
    for _ in range(_MOST_WRITES_PASSED):
        if not (isinstance(source.op, Update) and are_disjoint(source.op.reach(source.shape), wanted, sizes)):
            break
        source = source.inputs[0]
    is_as_it_was = source is node.inputs[0] and not (isinstance(source.op, View) or wanted.is_identity(source.shape))
    return node if is_as_it_was else _viewed(source, wanted)


def _within_value(reader: Node, store: Node, is_kept: bool, sizes: Sizes) -> IndexMap | None:
    """Where a reader's elements lie in the stored value, if they all do and it pays to take them from there."""
    assert isinstance(store.op, Update)
    if not isinstance(reader.op, View) or store.op.axes:
        return None
    written, wanted = store.op.index_map, reader.op.index_map
    if are_same(wanted, written, sizes) and not (is_kept and _reads_neighbours(store.inputs[1])):
        return IndexMap.identity(written.shape)
    inverse = None if is_kept else written.inverse(store.shape)
    return inverse.then(wanted) if inverse and covers(written, wanted, store.shape, sizes) else None


def _reads_neighbours(value: Node) -> bool:
    """Whether a value reads two views of one array, so that computing it later might need a copy of that array."""
    cone = postorder([value], lambda node: node.inputs if isinstance(node.op, Pointwise) else ())
    sources = [node.inputs[0] for node in cone if isinstance(node.op, View)]
    return len(set(sources)) < len(sources)


def _as_view(node: Node) -> tuple[Node, IndexMap]:
    return (node.inputs[0], node.op.index_map) if isinstance(node.op, View) else (node, IndexMap.identity(node.shape))


def _viewed(source: Node, index_map: IndexMap) -> Node:
    return compose_view(Tensor(source), index_map).node


def bufferize(graph: Graph) -> Graph:
    """Give each lineage of versions a buffer of its own, so that every write can be done in place.

    Afterwards a version has at most one successor, or else is an output, and each lineage starts in memory. Whoever
    wants a version that is taken, or that is not memory, gets a copy. The lineages that lead from the written inputs
    to their final contents have first choice, and nothing else may write to those inputs.
    """
    count = len(graph.written)
    lineages = [list(lineage(output)) for output in graph.outputs[:count]]
    assert [versions[-1] for versions in lineages] == [graph.inputs[place] for place in graph.written]
    taken = {version for versions in lineages for version in versions}
    owning = {made_by(version) for versions in lineages for version in versions}

    def take(version: Node) -> bool:
        """Whether its buffer was free."""
        is_free = is_version(version) and version not in taken
        taken.add(version)
        return is_free

    in_memory = [place for place, output in enumerate(graph.outputs) if is_memory(output) and output.type != NO_ARRAY]
    copied_outputs = [place for place in in_memory if place >= count and not take(graph.outputs[place])]
    edges = ((node, place) for node in reversed(graph.nodes) for place in range(node.op.bases))
    copied = {edge for edge in edges if edge not in owning and not take(edge[0].inputs[edge[1]])}
    tags = itertools.count()

    def copy(value: Node) -> Node:
        fresh = Node(Empty(value.type, next(tags)))
        return fresh if isinstance(value.op, Empty) or 0 in value.shape else overwrite(fresh, value)

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        return node.with_inputs(tuple(copy(x) if (node, place) in copied else x for place, x in enumerate(inputs)))

    graph = graph.rebuild(visit) if copied else graph
    outputs = tuple(copy(output) if place in copied_outputs else output for place, output in enumerate(graph.outputs))
    return replace(graph, outputs=outputs) if copied_outputs else graph


def drop_dead_stores(graph: Graph, sizes: Sizes) -> Graph:
    """Remove updates whose elements are all overwritten before anything reads them. The graph must be bufferized."""
    reads: dict[Node, list[IndexMap]] = defaultdict(list)
    successors: dict[Node, Node] = {}
    for node in graph.nodes:
        for place, operand in enumerate(node.inputs):
            if isinstance(node.op, Update) and place == 0:
                successors[operand] = node
            elif isinstance(operand.op, Update):
                reads[operand].append(_as_view(node if isinstance(node.op, View) else operand)[1])
    for output in graph.outputs:
        reads[output].append(IndexMap.identity(output.shape))

    def is_dead(store: Node) -> bool:
        assert isinstance(store.op, Update)
        written, later = store.op.reach(store.shape), list[ViewAccess]()
        version: Node | None = store
        while version and len(later) < _HORIZON:
            if any(index_map.is_identity(store.shape) for index_map in reads[version]):
                break
            later += map(ViewAccess, reads[version])
            version = successors.get(version)
            if version and isinstance(version.op, Update) and not version.op.axes:
                if not later and covers(version.op.index_map, written, store.shape, sizes):
                    return True
                later.append(ViewAccess(version.op.index_map, is_write=True))
        if not version:
            return is_never_read(written, later, sizes)
        rest = ViewAccess(IndexMap.identity(store.shape))
        return any(access.is_write for access in later) and is_never_read(written, [*later, rest], sizes)

    dead = {node for node in graph.nodes if isinstance(node.op, Update) and is_dead(node)}
    return graph.rebuild(lambda node, inputs: inputs[0] if node in dead else None) if dead else graph
