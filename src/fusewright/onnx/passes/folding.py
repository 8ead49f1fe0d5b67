"""What constant folding needs to know of ONNX: several outputs, large weights, and how much work is too much."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.ir.graph import Graph
from fusewright.ir.interpreter import walk
from fusewright.ir.node import Node, Op
from fusewright.ir.types import TensorType
from fusewright.onnx import facts
from fusewright.onnx.facts import Several
from fusewright.onnx.files.blobs import Scratch
from fusewright.onnx.interpreter import evaluate
from fusewright.onnx.operator import ABSENT, Operator, Part
from fusewright.onnx.weights import constant, stored_bytes
from fusewright.passes.fold import Folder

FOLDING = "fold_constants"

MOST_BYTES = 64 << 20
"""Of one node's operands and results together. A reference may need several times that."""
MOST_SLOW_ELEMENTS = 1 << 16
"""The same, for an op whose reference may loop in Python."""
MOST_STEPS = 10_000
"""The nodes that are run for one Loop or Scan."""

_BOUNDED_BY_OPERANDS = """Compress Conv ConvTranspose AveragePool LpPool MaxPool NonMaxSuppression NonZero Slice Squeeze
    StringNormalizer StringSplit Unique""".split()  # noqa: SIM905
_PRODUCTS = ("MatMul", "Gemm")  # BLAS is quick enough at any size that fits


@dataclass(frozen=True)
class _Results(Op):
    """The folded outputs of a node that has several. Its parts are folded next, and then it is gone."""

    def infer(self, *inputs: Node) -> TensorType:
        return facts.several(each.type for each in inputs)


class OnnxFolder(Folder):
    node_bytes, rule = 48, FOLDING

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch

    def may_fold(self, node: Node) -> bool:
        if not isinstance(op := node.op, Operator):
            return node is ABSENT or isinstance(op, Part)
        inner = (each for body in op.bodies for each in body.graph.nodes if isinstance(each.op, Operator))
        return op.may_fold(*node.inputs) and _is_affordable(node) and all(map(self.may_fold, inner))

    def bytes_of(self, node: Node) -> int | None:
        return 0 if node is ABSENT else _bytes(node.type)

    def value_of(self, node: Node) -> Node | None:
        if node is ABSENT or isinstance(node.op, Part):
            return node.inputs[0].inputs[node.op.place] if isinstance(node.op, Part) else node
        try:
            value = _Work().value_of(node, [each.op.evaluate() for each in node.inputs])
        except ValueError:  # bad data is for the run to report, if it ever gets there
            return None
        values = value if isinstance(value, tuple) else (value,)
        if not all(isinstance(each, np.ndarray) or (each is None and len(values) > 1) for each in values):
            return None  # a sequence cannot be a constant
        results = [ABSENT if each is None else constant(each, scratch=self._scratch) for each in values]
        return Node(_Results(), *results) if isinstance(value, tuple) else results[0]


class _Work:
    """Runs a node, and the bodies within it, until one of the limits is reached."""

    def __init__(self) -> None:
        self._steps = self._bytes = 0

    def value_of(self, node: Node, operands: Sequence[Any]) -> Any:
        if not _is_affordable(node):
            raise ValueError("too large to fold")
        return evaluate(node, operands, **{"run_body": self._run} if getattr(node.op, "bodies", ()) else {})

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
            self._bytes += _bytes(node.type) or 0
        return self.value_of(node, operands)


def _bytes(of: TensorType) -> int | None:
    sizes = [stored_bytes(each) for each in (of.parts if isinstance(of, Several) else [of])]
    return None if None in sizes else sum(filter(None, sizes))


def _is_affordable(node: Node) -> bool:
    if not isinstance(node.op, Operator):
        return True
    types = [each.type for each in node.inputs] + list(getattr(node.type, "parts", [node.type]))
    sizes = [(facts.static_size(each) or 0, each.dtype.itemsize) for each in types]
    is_quick = node.op.is_quick or node.op.op_type in _PRODUCTS
    is_ready = all(each.is_constant or each is ABSENT for each in node.inputs)
    if is_ready and _bytes(node.type) is None and not (node.op.bodies or node.op.op_type in _BOUNDED_BY_OPERANDS):
        return False  # it could be of any size
    return sum(a * b for a, b in sizes) <= MOST_BYTES and (is_quick or sum(a for a, _ in sizes) <= MOST_SLOW_ELEMENTS)
