"""Lowers composites to the primitives that kernels are made of."""

from __future__ import annotations

from fusewright.ir.graph import Graph


def decompose(graph: Graph) -> Graph:
    """Replace each op that has an expansion by it, until none is left."""
    while (expanded := graph.rebuild(lambda node, inputs: node.op.expand(*inputs))) != graph:
        graph = expanded
    return graph
