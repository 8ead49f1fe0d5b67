"""Constants: what folding needs to know of ONNX (several outputs, large weights, its limits), and merging weights."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.facts import Several
from fusewright.frontends.onnx.interpreter import evaluate
from fusewright.frontends.onnx.io.blobs import Scratch
from fusewright.frontends.onnx.nodes import (
    ABSENT,
    Part,
    Rearranged,
    Weight,
    constant,
    derivations,
    first_element,
    stored_bytes,
    types_around,
)
from fusewright.frontends.onnx.operator import Operator, op_of
from fusewright.frontends.onnx.ops.views import Regrouping, Transpose
from fusewright.ir.graph import Graph
from fusewright.ir.interpreter import walk
from fusewright.ir.node import Node
from fusewright.ir.types import Array
from fusewright.passes.fold import Folder

FOLDING, MERGING = "fold_constants", "merge_equal_weights"

MOST_BYTES = 64 << 20
"""For one node's operands and results together. A reference may need several times that."""
MOST_EFFORT = 1 << 31
"""For one node with all that its bodies run, as `Operator.effort` counts: a second or two."""
MOST_STEPS = 10_000
"""The nodes that are run for one Loop or Scan."""

_MOST_DERIVATIONS = 8  # each is a level of recursion
_BOUNDED_BY_OPERANDS = ("Compress", "NonMaxSuppression", "NonZero", "StringNormalizer", "StringSplit", "Unique")


class OnnxFolder(Folder):
    node_bytes, rule = 48, FOLDING

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._given_up: set[object] = set()
        self._parts: dict[Node, list[Node]] = {}

    def may_fold(self, node: Node) -> bool:
        op = node.op
        if not isinstance(op, Operator):
            return node is ABSENT or isinstance(op, Part)
        inner = (each for body in op.bodies for each in body.graph.nodes if isinstance(each.op, Operator))
        return op.may_fold(*node.inputs) and _is_affordable(node) and all(map(self.may_fold, inner))

    def bytes_of(self, node: Node) -> int | None:
        if node in self._parts:  # its type may not tell
            return sum(_bytes(each) or 0 for each in self._parts[node])
        return 0 if node is ABSENT else _bytes(node)

    def value_of(self, node: Node) -> Node | None:
        """A node with several outputs stands for its own value, since the budget may not stretch to all its parts."""
        if node is ABSENT or node in self._parts:
            return node
        if isinstance(node.op, Part):
            part = self._parts[node.inputs[0]][node.op.place]
            return None if part is ABSENT else part
        op = node.op
        if _only_rearranges_a_weight(node):
            settings = [each.op.evaluate() for each in node.inputs[1:]]
            return Node(Rearranged(node.type, node.inputs[0], lambda value: op.evaluate(value, *settings)))
        if (results := self._results(node)) is None:
            return None
        constants = [ABSENT if each is None else constant(each, scratch=self._scratch) for each in results]
        if len(constants) == 1:
            return constants[0]
        self._parts[node] = constants
        return node

    def _results(self, node: Node) -> Sequence[Array | None] | None:
        if (source := op_of(node).source) in self._given_up:
            return None
        try:
            value = _LimitedEvaluator().value_of(node, [each.op.evaluate() for each in node.inputs])
        except ValueError:  # bad data is for the run to report, if it ever gets there
            if source is not None and op_of(node).bodies:  # or each round would run it to the limit again
                self._given_up.add(source)
            return None
        results = value if isinstance(value, tuple) else (value,)
        present = itertools.compress(results, op_of(node).outputs)
        return results if all(isinstance(each, np.ndarray) for each in present) else None  # a sequence is no constant


class _LimitedEvaluator:
    """Runs a node, and the bodies within it, until one of the limits is reached."""

    def __init__(self) -> None:
        self._steps = self._bytes = self._effort = 0

    def value_of(self, node: Node, operands: Sequence[Any]) -> Any:
        op = node.op
        if not isinstance(op, Operator):
            return evaluate(node, operands)
        self._effort += op.effort(node)
        if self._effort > MOST_EFFORT or self._bytes > MOST_BYTES or not _is_affordable(node):
            raise ValueError("too large to fold")
        if _longest_text(operands) * sum(map(facts.bulk, types_around(node))) > MOST_BYTES // 4:
            raise ValueError("too much text to fold")  # NumPy gives each string the room of the longest, in UTF-32
        value = evaluate(node, operands, **{"run_body": self._run} if op.bodies else {})
        with np.errstate(all="ignore"):
            if not op.is_settled(operands, value if isinstance(value, tuple) else [value]):
                raise ValueError("runtimes differ on this")
        return value

    def _run(self, body: Graph, values: Sequence[Any]) -> list[Any]:
        self._steps += 1 + len(body.nodes)
        self._bytes += sum(getattr(each, "nbytes", 0) for each in values)
        if self._steps > MOST_STEPS or self._bytes > MOST_BYTES:
            raise ValueError("too long to fold")
        return walk(body, values, self._step)

    def _step(self, node: Node, operands: list[Any]) -> Any:
        """A body's types say too little of what a step will take, so it is built again on the real operands."""
        if isinstance(node.op, Operator) and all(each is None or isinstance(each, np.ndarray) for each in operands):
            node = Node(node.op, *(ABSENT if each is None else constant(each) for each in operands))
            self._bytes += _bytes(node) or 0
        return self.value_of(node, operands)


def _only_rearranges_a_weight(node: Node) -> bool:
    """Such a node cannot fail once its type is known, so it need not be evaluated yet."""
    if not isinstance(node.op, Regrouping | Transpose) or not isinstance(weight := node.inputs[0].op, Weight):
        return False
    if derivations(node.inputs[0]) >= _MOST_DERIVATIONS:
        return False
    is_plain = weight.blob is not None and weight.blob.size == weight.type.nbytes
    return is_plain and facts.static_size(node.type) == facts.static_size(weight.type)


def _bytes(node: Node) -> int | None:
    if not isinstance(node.type, Several):
        return stored_bytes(node.type)
    sizes = [stored_bytes(each) for each in itertools.compress(node.type.parts, op_of(node).outputs)]
    return None if None in sizes else sum(filter(None, sizes))


def _longest_text(values: Sequence[object]) -> int:
    texts = (each for each in values if isinstance(each, np.ndarray) and each.dtype.kind == "O")
    return max((len(string) for each in texts for string in each.flat), default=0)


def _is_affordable(node: Node) -> bool:
    op, is_ready = op_of(node), all(each.is_constant or each is ABSENT for each in node.inputs)
    if is_ready and _bytes(node) is None and not (op.bodies or op.op_type in _BOUNDED_BY_OPERANDS):
        return False  # it could be of any size
    held = sum(facts.bulk(each) * each.dtype.itemsize for each in types_around(node))
    return held <= MOST_BYTES and op.effort(node) <= MOST_EFFORT


def merge_equal_weights(graph: Graph) -> Graph:
    """CSE for large weights, which interning tells apart by identity. Only those that begin alike are read whole."""
    groups = _alike((node for node in graph.nodes if isinstance(node.op, Weight)), lambda node: node.type)
    for key in (_first_element, functools.partial(_digest, whole=False), functools.partial(_digest, whole=True)):
        groups = [found for group in groups for found in _alike(group, key)]
    first = {node: group[0] for group in groups for node in group[1:]}
    return graph.rebuild(lambda node, inputs: first.get(node)) if first else graph


def _alike(nodes: Iterable[Node], key: Callable[[Node], Hashable]) -> list[list[Node]]:
    groups = defaultdict(list)
    for node in nodes:
        groups[key(node)].append(node)
    return [group for group in groups.values() if len(group) > 1]


def _first_element(node: Node) -> bytes | None:
    return first_element(node).tobytes() if node.dtype.kind != "O" and facts.static_size(node.type) else None


def _digest(node: Node, whole: bool) -> bytes:
    assert isinstance(node.op, Weight)
    return node.op.as_blob().digest(whole)
