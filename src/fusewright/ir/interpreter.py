"""Runs a graph with NumPy, one op at a time. It folds constants, and it is what kernels are tested against."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from fusewright.errors import VerificationError
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ir.types import NO_ARRAY, Array
from fusewright.symbolic import dims

T = TypeVar("T")


def interpret(graph: Graph, arrays: Sequence[Array], sizes: Mapping[str, int] | None = None) -> list[Array]:
    """The graph's outputs. A symbol that is not in `sizes` is read from the inputs' shapes."""
    values = dict(zip(graph.inputs, map(np.asarray, arrays), strict=True))
    known = dict(sizes or {})
    for node, array in values.items():
        for extent, size in zip(node.shape, array.shape, strict=True):
            if name := dims.symbol_name(extent):
                known.setdefault(name, size)
    return walk(graph, values.values(), lambda node, operands: evaluate(node, operands, known))


def walk(graph: Graph, given: Iterable[T], compute: Callable[[Node, list[T]], T]) -> list[T]:
    """The outputs' values, from the inputs'. Each is dropped after its last use."""
    values, readers = dict(zip(graph.inputs, given, strict=True)), graph.use_counts()
    for node in graph.nodes:
        if node not in values:
            values[node] = compute(node, [values[operand] for operand in node.inputs])
        for operand in set(node.inputs):
            readers[operand] -= 1
            if not readers[operand]:
                del values[operand]
    return [values[node] for node in graph.outputs]


def evaluate(node: Node, arrays: Sequence[Array], sizes: Mapping[str, int]) -> Array:
    """One node's value, from its inputs' values. Like kernels, it gives no floating-point warnings."""
    op, expected = (node.op.substitute(sizes), node.type.substitute(sizes)) if sizes else (node.op, node.type)
    with np.errstate(all="ignore"):
        result: Array = op.evaluate(*arrays)
    if op.bases and expected == NO_ARRAY:  # a loop, which gives a list
        return result
    result = np.asarray(result)
    if result.dtype != expected.dtype or not dims.may_equal(expected.shape, result.shape):
        raise VerificationError(f"the reference of {node!r} gave {result.dtype}{list(result.shape)}")
    return result
