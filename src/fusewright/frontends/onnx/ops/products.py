"""Matrix products, Einsum, and the parts of attention that are ops of their own."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.nodes import known_dtype
from fusewright.frontends.onnx.operator import DOES_NOT_FIT, Operator, defines
from fusewright.frontends.onnx.ops.common import DefinedByLowering, Pairwise, SameShape
from fusewright.ir.node import Node
from fusewright.ir.types import DType, TensorType
from fusewright.ops.einsum import Contractor, Labelled, parse_subscripts
from fusewright.ops.lowering import LoweringContext, NotLowered, Prepared
from fusewright.ops.nn.attention import look_up_rows, rotary_embedding
from fusewright.ops.nn.linear import matmul, prepare_matrix
from fusewright.ops.tensor import Tensor
from fusewright.ops.views import transpose
from fusewright.symbolic.dims import Dim, Shape

_IN_BLAS = 16  # multiplications in a nanosecond


class OnnxProduct(Operator):
    weights_at = 1

    def effort(self, node: Node) -> int:
        a = node.inputs[0]
        summed = (facts.shape_if_known(a.type) or ())[-2 if self["transA"] else -1 :][:1]
        products = facts.bulk(node.type) * facts.bulk(TensorType(a.dtype, summed))
        return products // _IN_BLAS if facts.is_float(a.dtype) else products * 4


def product_shape(a: Shape, b: Shape) -> Shape:
    return *facts.broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:]


@defines("MatMul")
class MatMul(OnnxProduct):
    def shape(self, *inputs: Node) -> Shape:
        return product_shape(inputs[0].shape, inputs[1].shape)

    def equalities(self, *inputs: Node) -> list[tuple[Dim, Dim]]:
        return [(inputs[0].shape[-1], inputs[1].shape[-2:][0])]

    def prepare(self, s: LoweringContext, weights: Tensor, *others: Any) -> Prepared:
        return prepare_matrix(weights, s.tile)

    def lower(self, s: LoweringContext, a: Tensor, b: Prepared) -> Tensor:
        return matmul(s, a, b)


@defines("Gemm")
class Gemm(OnnxProduct):
    def shape(self, *inputs: Node) -> Shape:
        return *self._left(inputs[0])[:-1], inputs[1].shape[0 if self["transB"] else 1]

    def equalities(self, *inputs: Node) -> list[tuple[Dim, Dim]]:
        return [(self._left(inputs[0])[-1], inputs[1].shape[1 if self["transB"] else 0])]

    def _left(self, a: Node) -> Shape:
        """From opset 29 it may have any rank."""
        return (*a.shape[:-2], *a.shape[-2:][::-1]) if self["transA"] else a.shape

    def prepare(self, s: LoweringContext, weights: Tensor, *others: Any) -> Prepared:
        if weights.ndim != 2:
            raise NotLowered
        return prepare_matrix(weights.T if self["transB"] else weights, s.tile)

    def lower(self, s: LoweringContext, a: Tensor, b: Prepared, c: Tensor | None = None) -> Tensor:
        a = transpose(a, [*range(a.ndim - 2), -1, -2]) if self["transA"] else a
        result = matmul(s, a, b)
        result = result if self["alpha"] == 1 else result * self["alpha"]
        if c is None or self["beta"] == 0:
            return result
        return result + s.toward(c if self["beta"] == 1 else c * self["beta"], result.shape)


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

    def lower(self, s: LoweringContext, *operands: Tensor) -> Tensor:
        np.einsum(self["equation"], *(np.zeros([1] * x.ndim) for x in operands))  # raises if it is not well formed
        terms, output = parse_subscripts(self["equation"], [x.ndim for x in operands])
        found = defaultdict(list)
        for letter, extent in zip("".join(terms), (extent for x in operands for extent in x.shape), strict=True):
            found[letter].append((extent,))
        extents = {letter: s.common_shape(*shapes)[0] for letter, shapes in found.items()}
        factors = []
        for x, term in zip(operands, terms, strict=True):
            x = s.toward(x, tuple(extents[letter] for letter in term))
            longer = [*dict.fromkeys(letter for letter, extent in zip(term, x.shape, strict=True) if extent != 1)]
            factors.append(Labelled(Labelled(x, term).laid_out(longer), longer))

        contractor = Contractor(
            s.sizes, s.reshape, lambda a, b: matmul(s, a, prepare_matrix(b, s.tile)), as_numpy=False
        )
        return contractor.product(factors, output)


@defines("RotaryEmbedding")
class RotaryEmbedding(DefinedByLowering, SameShape):
    def lower(
        self, s: LoweringContext, x: Tensor, cosines: Tensor, sines: Tensor, places: Tensor | None = None
    ) -> Tensor:
        if x.ndim != 4 and (x.ndim != 3 or (self["num_heads"] or 0) < 1):
            raise ValueError("its input needs four axes, or three and a positive num_heads")
        heads = x if x.ndim == 4 else s.reshape(x, (*x.shape[:2], self["num_heads"], x.shape[2] // self["num_heads"]))
        if places is not None:
            cosines, sines = look_up_rows(s, places, cosines, s.conform(sines, cosines.shape), from_end=True)
        cosines, sines = (each[:, None] if x.ndim == 4 else each[:, :, None] for each in (cosines, sines))
        rotated = rotary_embedding(s, heads, cosines, sines, self["rotary_embedding_dim"], bool(self["interleaved"]))
        return s.reshape(rotated, x.shape)


@defines("Attention")
class Attention(Pairwise):
    def may_fold(self, *inputs: Node) -> bool:
        """The library's reference caps the scores that it gives out even where the standard's function does not."""
        return super().may_fold(*inputs) and not (self["softcap"] and len(self.outputs) > 3)
