"""Gives a decoder's attention two versions in one plan, so that the code for its prompt serves its steps too.

Many queries are quickest as tiles, for which the keys and the values are packed. One query is quickest as plain sums,
which read the caches where they lie. Each version is the body of a loop that runs once or never, as the sizes say.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Mapping
from typing import TypeAlias

from fusewright.ir.graph import Graph, Origin
from fusewright.ir.node import Input, Node
from fusewright.ir.types import TensorType
from fusewright.ops.elementwise import Pointwise
from fusewright.ops.loops import Loop
from fusewright.ops.memory import Empty, Result, update
from fusewright.ops.products import Contract
from fusewright.ops.reductions import Reduce
from fusewright.ops.tensor import Extent, Tensor
from fusewright.ops.views import Coordinate, View, compose_view, move_axis, view
from fusewright.support.dag import postorder
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap

Factors: TypeAlias = Mapping[Node, tuple[Node, Node]]
"""The two matrices of each product of queries against other keys."""


def versioned_attention(graph: Graph, factors: Factors) -> tuple[Graph, set[Node]]:
    """With the nodes that only loops now compute. Attention is two products, of which one gives the other's rows."""
    scores: set[Node] = set()  # and all that is computed from them
    cones: dict[Node, _AttentionCone] = {}
    for node in graph.nodes:
        if node in factors and node.inputs[0] in scores:
            if len(node.shape) > 3 and dims.product(node.shape[1:-2]) != 1 and dims.symbol_name(node.shape[-2]):
                cones[node] = _AttentionCone(node, scores, graph.origins)
        elif node in factors or (isinstance(node.op, Pointwise | View | Reduce) and not scores.isdisjoint(node.inputs)):
            scores.add(node)
    rebuilt: dict[Node, Node] = {}

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        rebuilt[node] = cones[node].versioned(rebuilt, factors) if node in cones else node.with_inputs(inputs)
        return rebuilt[node]

    graph = graph.rebuild(visit) if cones else graph
    kept = set(graph.nodes)
    return graph, {*cones, *(x for each in cones.values() for x in each.nodes if rebuilt[x] not in kept)}


class _AttentionCone:
    """All that leads to a product of the shape (batch, *heads, queries, size), from what is stored anyway."""

    def __init__(self, last: Node, scores: Container[Node], origins: Mapping[Node, Origin]) -> None:
        self._last, self._origins, own = last, origins, dims.symbols(*last.shape)

        def is_inside(node: Node) -> bool:
            if node is last or node in scores or isinstance(node.op, View | Coordinate | Extent):
                return True
            if isinstance(node.op, Pointwise):  # a mask, or keys that are scaled, would be a waste to store
                return 1 not in node.shape[-2:] and not dims.symbols(*node.shape[-3:]) <= own
            return node.is_constant and not node.shape

        reached = postorder([last], lambda node: node.inputs if is_inside(node) else ())
        self.nodes, self._read = list(filter(is_inside, reached)), [x for x in reached if not is_inside(x)]
        batch, *heads, queries, size = last.shape
        self._type = TensorType(last.dtype, (batch, queries, dims.product((*heads, size))))
        """With the heads merged, as the next layer wants them. A product that wrote it would not be strip-mined."""

    def versioned(self, outer: Mapping[Node, Node], factors: Factors) -> Node:
        """The product, from what stands for each node in the `outer` graph."""
        batch, *heads, queries, size = self._last.shape
        as_sums = {node: Contract().as_sum(*factors[node]) for node in self.nodes if node in factors}
        many = self._body({}, {}), dims.minimum(queries - 1, 1)
        one = self._body(as_sums, dict.fromkeys(dims.symbols(queries), 1)), dims.maximum(2 - queries, 0)
        result = Node(Empty(self._type))
        for body, trip_count in many, one:
            loop = Node(Loop(body, trip_count, "version", frozenset()), result, *map(outer.__getitem__, self._read))
            result = Node(Result(0), loop)
        return move_axis(_reshaped(Tensor(result), (batch, queries, *heads, size)), 1, -2).node

    def _body(self, instead: Mapping[Node, Node], sizes: Mapping[str, Dim]) -> Graph:
        """With some nodes computed another way, and some symbols known."""
        types = self._type, *(node.type for node in self._read)
        result, *held = formals = [Tensor.of(Input(f"held{place}", of)) for place, of in enumerate(types)]
        written, *seen = (IndexMap.identity(of.substitute(sizes).shape) for of in types)
        made = dict(zip(self._read, (each.node for each in map(view, held, seen)), strict=True))
        origin, origins = self._origins[self._last], dict[Node, Origin]()

        def operands(node: Node) -> tuple[Node, ...]:
            return () if node in made else (instead[node],) if node in instead else node.inputs

        for node in postorder([self._last], operands):
            if node not in made:
                inputs = [made[each] for each in operands(node)]
                made[node] = inputs[0] if node in instead else Node(node.op.substitute(sizes), *inputs)
                origins[made[node]] = self._origins.get(node, origin)
        output = update(result, written, _reshaped(move_axis(Tensor(made[self._last]), -2, 1), written.shape)).node
        return Graph(tuple(each.node for each in formals), (output,), (0,), origins | {output: origin})


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    return compose_view(x, IndexMap.reshape(x.shape, shape, operator.eq))
