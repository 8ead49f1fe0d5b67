"""Passes on sizes: one learns about the inputs' extents, and the other simplifies the arithmetic on shapes."""

from __future__ import annotations

import contextlib

import numpy as np

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.facts import INT64, NotKnown, SizeTensor
from fusewright.frontends.onnx.nodes import Placeholder, constant
from fusewright.frontends.onnx.operator import DOES_NOT_FIT, Dialect, Operator, is_kept
from fusewright.frontends.onnx.rules.builders import SizeBuilder
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim

SHARING = "share_sizes"


def unify_extents(graph: Graph) -> Graph:
    """Where a node would fail unless two extents were equal, they become one. Likewise, mark those that cannot be 0."""
    merged = _with_extents(graph, _equal_extents(graph))
    return _with_extents(merged, _positive_extents(merged))


def _equal_extents(graph: Graph) -> dict[str, Dim]:
    given, solved = _symbols_of_inputs(graph), dict[str, Dim]()
    for node in graph.nodes if given else ():
        with contextlib.suppress(*DOES_NOT_FIT):
            for a, b in node.op.equalities(*node.inputs) if isinstance(node.op, Operator) else ():
                if a != b and dims.symbols(a, b) <= given:
                    _solve(_resolved(a, solved), _resolved(b, solved), solved)
    return {name: _representative(name, solved) for name in solved}


def _positive_extents(graph: Graph) -> dict[str, Dim]:
    given, sizes = _symbols_of_inputs(graph), set[Dim]()
    for node in graph.nodes if given else ():
        with contextlib.suppress(*DOES_NOT_FIT):
            sizes.update(node.op.positive_sizes(*node.inputs) if isinstance(node.op, Operator) else ())
    factors = {factor for size in sizes for factor in facts.zeroing_factors(size)}
    return {name: facts.as_positive(name) for name in given if dims.symbol(name) in factors}


def _symbols_of_inputs(graph: Graph) -> frozenset[str]:
    return facts.symbols_of(*(each.type for each in graph.inputs))


def _with_extents(graph: Graph, extents: dict[str, Dim]) -> Graph:
    def visit(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if not isinstance(node.op, Placeholder):
            return None
        return Node(Placeholder(node.op.label, node.type.substitute(extents)))

    return graph.rebuild(visit) if extents else graph


def _solve(a: Dim, b: Dim, solved: dict[str, Dim]) -> None:
    """Record that the two are equal. A symbol gives way to a number, and one without a name to one that has."""
    gone, kept = sorted((a, b), key=lambda size: (isinstance(size, int), facts.name_of_extent(size) is not None))
    name = dims.symbol_name(gone)
    if name and gone != kept and (isinstance(kept, int) or dims.symbol_name(kept)):
        solved[name] = kept


def _resolved(size: Dim, solved: dict[str, Dim]) -> Dim:
    return dims.substitute(size, {name: _representative(name, solved) for name in dims.symbols(size) if name in solved})


def _representative(name: str, solved: dict[str, Dim]) -> Dim:
    """Union-find's find, with path compression so that many inputs cost linear time."""
    path = [name]
    while (following := dims.symbol_name(solved[path[-1]])) and following in solved:
        path.append(following)
    solved |= dict.fromkeys(path, solved[path[-1]])
    return solved[name]


def share_sizes(graph: Graph, dialect: Dialect) -> Graph:
    """Compute each tensor of sizes once, and by the shortest way from the shapes that it comes from.

    Building them afresh usually saves nodes, but only counting can tell.
    """
    if not any(isinstance(node.type, SizeTensor) for node in graph.nodes):
        return graph
    afresh, has_built = _shared(graph, dialect, rebuilds=True)
    return min(_shared(graph, dialect, rebuilds=False)[0], afresh, key=operator_count) if has_built else afresh


def operator_count(graph: Graph) -> int:
    operators = [node.op for node in graph.nodes if isinstance(node.op, Operator)]
    return len(operators) + sum(operator_count(body.graph) for op in operators for body in op.bodies)


def _shared(graph: Graph, dialect: Dialect, rebuilds: bool) -> tuple[Graph, bool]:
    """Also whether it built any tensor afresh."""
    builder, made_by, built = SizeBuilder(dialect), {}, []

    def best(node: Node) -> Node:
        of = node.type
        if not isinstance(of, SizeTensor) or None in of.contents or not node.inputs or is_kept(node):
            return node
        sizes = facts.sizes_in(node)
        if not dims.symbols(*sizes):
            return constant(np.reshape(sizes, dims.evaluate_all(of.shape, {})), of.dtype)
        if found := builder.knows(of):
            return found
        if rebuilds and of.dtype == INT64 and of.rank <= 1:
            with contextlib.suppress(NotKnown):
                new = builder.vector(sizes) if of.rank else builder.scalar(sizes[0])
                built.append(new is not node)
                return new
        return node

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        current = node.with_inputs(inputs)
        result = best(current)
        if result is not current:
            made_by[node] = SHARING
        builder.note(result)
        return result

    return graph.rebuild(visit, made_by), any(built)
