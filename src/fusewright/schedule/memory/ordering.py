"""Orders effects (writes, calls and loops) so that readers come before the writers that would clobber what they read.

The order is a sequence of *epochs*. An epoch is any number of kernels that make fresh arrays, and then its effect. A
kernel may read the very element that it writes, and nothing else that it writes. Updates of one shape that keep to
this are one effect, and so one kernel.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container
from typing import TypeAlias

from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ops.calls import Call, Fence
from fusewright.ops.chasing import Chase
from fusewright.ops.loops import Iterate, Loop, Scan
from fusewright.ops.memory import Gather, Update, is_memory, lineage, made_by
from fusewright.ops.products import Product
from fusewright.ops.reductions import Reduce
from fusewright.ops.views import View
from fusewright.symbolic.dims import Shape
from fusewright.symbolic.index_map import IndexMap
from fusewright.symbolic.overlap import are_disjoint, are_same
from fusewright.symbolic.sizes import Sizes

Clobbers: TypeAlias = dict[Node, IndexMap | None]
"""By writer, where each element of the value reads the writer's array. None is more than one place."""

MOST_STORES = 16  # in one kernel; more streams than this defeat the prefetcher
_LOOKAHEAD = 48
_MOST_WRITES_PASSED = 32


def is_effect(node: Node) -> bool:
    """Whether the node has a fixed place in the plan."""
    return isinstance(node.op, (Update, Loop, Fence, Call))


def with_explicit_reads(graph: Graph) -> Graph:
    """Put a view before each read of an array that will be overwritten, so that there is a node to spill.

    A product gets one too before an input, whose rows may have to be made contiguous, and before panels that have a
    layout of their own. Packing may be no change of shape at all, and they must still be made dense.
    """
    bases = {base for node in graph.nodes for base in node.inputs[: node.op.bases]}
    products = [node for node in graph.nodes if isinstance(node.op, Product)]
    multiplied = {(node, 0) for node in products if node.inputs[0] in graph.inputs}
    multiplied |= {(node, 1) for node in products if _may_have_any_layout(node.inputs[1], graph)}

    def is_wrapped(node: Node, place: int) -> bool:
        return (node.inputs[place] in bases and place >= node.op.bases) or (node, place) in multiplied

    readers = (x for x in graph.nodes if not isinstance(x.op, View))
    changed = {x for x in readers if not bases.isdisjoint(x.inputs[x.op.bases :])} | {x for x, _ in multiplied}

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node not in changed:
            return None
        wrapped = (
            Node(View(IndexMap.identity(x.shape)), x) if is_wrapped(node, place) else x
            for place, x in enumerate(inputs)
        )
        return node.with_inputs(tuple(wrapped))

    return graph.rebuild(visit) if changed else graph


def _may_have_any_layout(node: Node, graph: Graph) -> bool:
    return not node.is_constant and (is_memory(node) or node in graph.outputs)


def operand_maps(node: Node) -> list[tuple[Node, IndexMap | None]]:
    """The inputs that a node reads, each with the one place where an element reads it, if there is just one."""
    op = node.op
    if isinstance(op, View):
        return [(node.inputs[0], op.index_map)]
    if isinstance(op, Update):
        return [(x, None if op.axes else IndexMap.identity(x.shape)) for x in node.inputs[1:]]
    if is_memory(node) or isinstance(op, Reduce | Scan | Product):
        return [(x, None) for x in node.inputs[op.bases :]]

    def where_read(place: int, x: Node) -> IndexMap | None:
        if isinstance(op, Iterate) and place >= len(op.body.outputs):
            within_iteration = IndexMap.broadcast(x.shape[1:], node.shape).source
            return IndexMap(node.shape, (0, *within_iteration)) if x.shape[0] == 1 else None
        tables = op.tables if isinstance(op, Chase) else isinstance(op, Gather)
        return None if place < tables else IndexMap.broadcast(x.shape, node.shape)

    return [(x, where_read(place, x)) for place, x in enumerate(node.inputs)]


def chained(inner: IndexMap | None, outer: IndexMap | None) -> IndexMap | None:
    """Two reads in series. None stands for more than one place, or for a map that would be too long."""
    return inner.then(outer) if inner and outer and inner.composes_with(outer) else None


class Hazards:
    """Write-after-read hazards: `of[node]` has the writers that will clobber memory which computing it reads."""

    def __init__(self, graph: Graph, stored: Container[Node], sizes: Sizes) -> None:
        self._stored, self._sizes = stored, sizes
        self._writers = {base: node for node in graph.nodes for base in node.inputs[: node.op.bases]}
        made = ((node, made_by(node)) for node in graph.nodes)
        self._following = {step[0].inputs[step[1]]: node for node, step in made if step}
        self.of: dict[Node, Clobbers] = {}
        for node in graph.nodes:
            self.refresh(node)

    def passed_on_by(self, node: Node) -> Clobbers:
        """The hazards that a node's readers inherit: none, once it is in memory."""
        return {} if is_memory(node) or node in self._stored else self.of[node]

    def refresh(self, node: Node) -> None:
        """Work the node's hazards out from those of its inputs."""
        if isinstance(node.op, View) and node.inputs[0] in self._writers:
            if node not in self.of:
                writer = self._first_writer(node.inputs[0], node.op.index_map)
                self.of[node] = {writer: node.op.index_map} if writer else {}
            return
        clobbers = self.of[node] = {}
        is_exposed = any(map(self.of.get, node.inputs)) and any(map(self.passed_on_by, node.inputs))
        for operand, index_map in operand_maps(node) if is_exposed else ():
            for writer, place in self.passed_on_by(operand).items():
                place = chained(place, index_map)
                is_one_place = writer not in clobbers or are_same(clobbers[writer], place, self._sizes)
                clobbers[writer] = place if is_one_place else None

    def _first_writer(self, version: Node, read: IndexMap) -> Node | None:
        """The first effect, from this version on, that may write an element which `read` reaches."""
        for _ in range(_MOST_WRITES_PASSED):
            writer = self._writers.get(version)
            op = writer and writer.op
            misses = isinstance(op, Update) and are_disjoint(op.reach(version.shape), read, self._sizes)
            if not (misses or isinstance(op, Fence)):
                return writer
            if version not in self._following:
                return None
            version = self._following[version]
        return self._writers.get(version)


def reads_in_step(writer: Node, place: IndexMap | None, sizes: Sizes) -> bool:
    """Whether each position reads only the element that the writer stores at that same position."""
    return isinstance(writer.op, Update) and not writer.op.axes and are_same(place, writer.op.index_map, sizes)


class EffectScheduler:
    """List scheduling of the effects. An update that is in `alone` shares its kernel with no other."""

    def __init__(self, graph: Graph, hazards: Hazards, sizes: Sizes, alone: Container[Node]) -> None:
        self._alone = alone
        self._hazards, self._sizes, self._use_counts = hazards, sizes, graph.use_counts()
        self._pending = dict.fromkeys(filter(is_effect, graph.nodes))
        self._needs: dict[Node, frozenset[Node]] = {}
        for node in graph.nodes if self._pending else ():
            self._needs[node] = frozenset().union(*({x} if is_effect(x) else self._needs[x] for x in node.inputs))
        self._readers: dict[Node, list[Node]] = defaultdict(list)  # those that had better come before a writer
        for node in self._pending:
            for writer in hazards.of[node].keys() - {node}:
                self._readers[writer].append(node)

    def epochs(self) -> list[list[Node]]:
        epochs = []
        while self._pending:
            window = list(itertools.islice(self._pending, _LOOKAHEAD))
            ready = (node for node in window if not self._waiting(node))
            epochs.append(next(filter(None, (self._batch(node, window) for node in ready)), window[:1]))
            for node in epochs[-1]:
                del self._pending[node]
        return epochs

    def _domain(self, node: Node) -> Shape | None:
        """The shape that an update loops over, if it may share a kernel."""
        is_plain = isinstance(node.op, Update) and not node.op.axes and node not in self._alone
        return node.inputs[1].shape if is_plain else None

    def _waiting(self, node: Node) -> set[Node]:
        """The effects that it depends on, and that have yet to run."""
        return {each for each in self._needs[node] if each in self._pending}

    def _batch(self, first: Node, window: list[Node]) -> list[Node]:
        """Effects like `first` that can run now, in one kernel, without clobbering what another has yet to read."""
        batch = [first]
        for node in window if self._domain(first) is not None else ():
            is_alike = node is not first and self._domain(node) == self._domain(first) and len(batch) < MOST_STORES
            if is_alike and (not self._waiting(node) or self._continues(node, batch)):
                batch.append(node)
        while blocked := next((node for node in reversed(batch) if not self._may_join(node, batch)), None):
            batch.remove(blocked)
        return batch

    def _continues(self, node: Node, batch: list[Node]) -> bool:
        """Whether it writes another part of an array that the batch writes."""
        base = node.inputs[0]
        if self._waiting(node) != {base} or base not in batch or self._use_counts[base] > 1 or base in node.inputs[1:]:
            return False
        versions = itertools.islice(lineage(node), len(batch) + 1)
        maps = [each.op.index_map for each in versions if isinstance(each.op, Update) and each in (node, *batch)]
        return all(are_disjoint(maps[0], other, self._sizes) for other in maps[1:])

    def _may_join(self, node: Node, batch: list[Node]) -> bool:
        readers = (each for each in self._readers[node] if each in self._pending)
        in_step = (each in batch and reads_in_step(node, self._hazards.of[each][node], self._sizes) for each in readers)
        return self._waiting(node) <= set(batch) and all(in_step)
