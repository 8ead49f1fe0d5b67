"""Decides which constants are built into the code.

A number that the source spells out is. Any other, such as one worked out from a shape or an int argument, may be
different in the next trace; it becomes a hidden input, so that both traces have one graph and share their kernels.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from fusewright.ir.graph import Graph
from fusewright.ir.node import Input, Node
from fusewright.ir.types import Array
from fusewright.trace.operators import SPECIAL_EXPONENTS, given_exponent


def lift_literals(graph: Graph, spelled: Collection[float]) -> tuple[Graph, list[Array]]:
    """The graph with further inputs, and their values."""
    exponents = (given_exponent(node) for node in graph.nodes if node.op.name == "power")
    built_in = {node for node in exponents if not node.shape and node.constant in SPECIAL_EXPONENTS}
    floats = np.array([number for number in spelled if not abs(number) >= 2**1024], np.float64)
    lifted: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.constant is not None and node not in built_in and not _is_spelled(node.constant, spelled, floats):
            lifted[node] = Node(Input(f"literal{len(lifted)}", node.type))
    if not lifted:
        return graph, []
    graph = graph.rebuild(lambda node, inputs: lifted.get(node))
    return replace(graph, inputs=(*graph.inputs, *lifted.values())), [node.op.evaluate() for node in lifted]


def _is_spelled(value: Array, spelled: Collection[float], floats: Array) -> bool:
    if value.ndim:
        return False
    with np.errstate(over="ignore"):
        return bool(value in floats.astype(value.dtype)) if value.dtype.kind == "f" else value.item() in spelled
