"""Ops that must not be merged or folded, or only in some cases."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fusewright.ir.node import Node
from fusewright.onnx import facts
from fusewright.onnx.operands import types_around
from fusewright.onnx.operator import IN_PYTHON, Operator, defines


@defines("ImageDecoder RegexFullMatch")
class Unbounded(Operator):
    """Its values decide how long it takes, and its results depend on the libraries of each runtime."""

    def may_fold(self, *inputs: Node) -> bool:
        return False


@defines("Attention GroupedMatMul LinearAttention")
class Pairwise(Operator):
    """Its reference may visit each pair of elements of two tensors."""

    effort_of_pair = 128

    def effort(self, node: Node) -> int:
        return super().effort(node) + self.effort_of_pair * math.prod(sorted(map(facts.bulk, types_around(node)))[-2:])


@defines("DeformConv")
class PairwiseInPython(Pairwise):
    effort_of_pair = IN_PYTHON // 8


@defines("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
class Loss(Operator):
    def evaluate(self, *arrays: Any) -> Any:
        """In float64, since the library takes the logarithm of a softmax, which underflows."""
        scores, labels, *weights = arrays
        results = super().evaluate(scores.astype(float), labels, *(each.astype(float) for each in weights))
        return tuple(x.astype(scores.dtype) for x in results) if len(self.outputs) > 1 else results.astype(scores.dtype)

    def is_settled(self, operands: Sequence[Any], results: Sequence[Any]) -> bool:
        labels = operands[1]
        return ((labels >= 0) | (labels == self["ignore_index"])).all() and super().is_settled(operands, results)


@defines("StringSplit")
class StringSplit(Operator):
    def may_fold(self, *inputs: Node) -> bool:
        """Runtimes differ on the spaces at the end of what is left."""
        return super().may_fold(*inputs) and bool(self["delimiter"] or self["maxsplit"] is None)
