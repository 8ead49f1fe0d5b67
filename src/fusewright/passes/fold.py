"""Constant folding, by the same interpreter that kernels are tested against."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Collection

import numpy as np

from fusewright.algebra import dims
from fusewright.ir.graph import Graph
from fusewright.ir.interpreter import evaluate
from fusewright.ir.node import Constant, Node

DEFAULT_BUDGET = 1 << 16


def fold_constants(
    graph: Graph, *, budget: int = DEFAULT_BUDGET, fold_shared: bool = True, keep: Collection[Node] = ()
) -> Graph:
    """Replace each node whose inputs are all constants by its value.

    `budget` bounds, in bytes, how much the constants may grow in all: a result is charged its size, less that
    of the inputs which nothing else reads. Without `fold_shared`, a node stays if anything else reads one of
    its inputs, so that a large weight is never held in two forms. Nodes in `keep` stay.
    """
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for operand in dict.fromkeys(node.inputs):
            readers[operand].append(node)
    reads_left = graph.use_counts()
    values = {node: node for node in graph.nodes if node.constant is not None}
    unknown_inputs = Counter({node: len(set(node.inputs) - values.keys()) for node in graph.nodes})
    worklist = deque(node for node in graph.nodes if not unknown_inputs[node] and node not in values)
    while worklist:
        node = worklist.popleft()
        operands = set(node.inputs)
        freed = [values[operand] for operand in operands if reads_left[operand] == 1]
        if node in keep or not node.op.has_reference or not (fold_shared or len(freed) == len(operands)):
            continue
        ready = node.with_inputs(tuple(values[operand] for operand in node.inputs))
        growth = ready.type.nbytes - sum(constant.type.nbytes for constant in freed)
        if not isinstance(growth, int) or growth > budget or (value := _value_of(ready)) is None:
            continue
        values[node], budget = value, budget - growth
        reads_left.subtract(operands)
        unknown_inputs.subtract(readers[node])
        worklist.extend(reader for reader in readers[node] if not unknown_inputs[reader])
    folded = {node: value for node, value in values.items() if value is not node}
    return graph.rebuild(lambda node, inputs: folded.get(node)) if folded else graph


def _value_of(node: Node) -> Node | None:
    if dims.symbols(*node.op.sizes()):
        return None
    try:
        value = evaluate(node, [operand.op.evaluate() for operand in node.inputs], {})
    except (ValueError, IndexError):  # bad data is for the run to report, if it ever gets there
        return None
    return Node(Constant(np.array(value, order="C")))
