"""Matrix products."""

from __future__ import annotations

import math
from collections import Counter, defaultdict

from fusewright.algebra.dims import Dim, Shape
from fusewright.ir.node import Node
from fusewright.ir.types import DType, TensorType
from fusewright.onnx import facts
from fusewright.onnx.operator import DOES_NOT_FIT, Operator, defines, known_dtype

_IN_BLAS = 16  # multiplications in a nanosecond


class Product(Operator):
    def effort(self, node: Node) -> int:
        a = node.inputs[0]
        summed = (facts.shape_if_known(a.type) or ())[-2 if self["transA"] else -1 :][:1]
        products = facts.bulk(node.type) * facts.bulk(TensorType(a.dtype, summed))
        return products // _IN_BLAS if facts.is_float(a.dtype) else products * 4


@defines("MatMul MatMulInteger")
class MatMul(Product):
    def dtype(self, *inputs: Node) -> DType:
        return inputs[0].dtype if self.op_type == "MatMul" else facts.INT32

    def shape(self, *inputs: Node) -> Shape:
        a, b = inputs[0].shape, inputs[1].shape
        return *facts.broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:]

    def equalities(self, *inputs: Node) -> list[tuple[Dim, Dim]]:
        return [(inputs[0].shape[-1], inputs[1].shape[-2:][0])]


@defines("Gemm")
class Gemm(Product):
    def shape(self, *inputs: Node) -> Shape:
        return *self._left(inputs[0])[:-1], inputs[1].shape[0 if self["transB"] else 1]

    def equalities(self, *inputs: Node) -> list[tuple[Dim, Dim]]:
        return [(self._left(inputs[0])[-1], inputs[1].shape[1 if self["transB"] else 0])]

    def _left(self, a: Node) -> Shape:
        """From opset 29 it may have any rank."""
        return (*a.shape[:-2], *a.shape[-2:][::-1]) if self["transA"] else a.shape


@defines("Einsum")
class Einsum(Operator):
    def dtype(self, *inputs: Node) -> DType:
        return known_dtype(*inputs)

    def shape(self, *inputs: Node) -> Shape:
        """The library takes a letter's extent from its first operand, where it may be 1 and broadcast."""
        terms, arrow, result = self._equation().partition("->")
        if not arrow:
            result = "." + "".join(sorted(x for x, count in Counter(terms).items() if count == 1 and x.isalpha()))
        extents = self._extents(*inputs)
        if not set(result) <= extents.keys():
            raise ValueError("the result has a letter that no operand has")
        return tuple(extent for letter in result for extent in extents[letter])

    def effort(self, node: Node) -> int:
        try:
            shapes = self._extents(*node.inputs).values()
        except DOES_NOT_FIT:
            return super().effort(node)
        return 4 * len(node.inputs) * math.prod(facts.bulk(TensorType(node.dtype, shape)) for shape in shapes)

    def _equation(self) -> str:
        return str(self["equation"]).replace(" ", "").replace("...", ".")

    def _extents(self, *inputs: Node) -> dict[str, Shape]:
        """Of each letter, and of the ellipsis, which is a dot here."""
        found: dict[str, list[Shape]] = defaultdict(list, {".": [()]})
        for term, operand in zip(self._equation().partition("->")[0].split(","), inputs, strict=True):
            before, _, after = term.partition(".")
            own = operand.shape
            start, end = len(before), len(own) - len(after)
            if start > end or (start < end and "." not in term):
                raise ValueError("the equation does not fit the ranks")
            found["."].append(own[start:end])
            for letter, extent in zip(before + after, own[:start] + own[end:], strict=True):
                found[letter].append((extent,))
        return {letter: facts.broadcast(*shapes) for letter, shapes in found.items()}
