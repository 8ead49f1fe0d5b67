"""Matrix products and convolutions, with transposes before them or an activation after."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from fusewright.frontends.onnx import library
from fusewright.frontends.onnx.extensions.fused.base import FusedOp
from fusewright.frontends.onnx.extensions.fused.experimental import EXPERIMENTAL_FORMULAS
from fusewright.frontends.onnx.operator import extends
from fusewright.frontends.onnx.ops.convolution import Conv
from fusewright.frontends.onnx.ops.elementwise import FORMULAS
from fusewright.frontends.onnx.ops.products import Gemm, MatMul, product_shape
from fusewright.ir.node import Node
from fusewright.ops.lowering import LoweringContext, Prepared
from fusewright.ops.nn.activations import gelu
from fusewright.ops.nn.linear import matmul, prepare_matrix, squared_distances
from fusewright.ops.tensor import Numeric, Tensor
from fusewright.ops.views import transpose
from fusewright.symbolic.dims import Shape

_PARAMETERS = {
    **dict.fromkeys(["HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ()),
    **dict.fromkeys(["Celu", "Elu", "LeakyRelu", "ThresholdedRelu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "ParametricSoftplus", "ScaledTanh"], ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
"""Of each activation that may be fused."""


class WithActivation(FusedOp):
    """A standard op, and then the activation that an attribute names."""

    @property
    def parameters(self) -> Mapping[str, float]:
        raise NotImplementedError

    @property
    def refusal(self) -> str | None:
        name = self["activation"]
        is_known = not name or (name in _PARAMETERS and len(self.parameters) == len(_PARAMETERS[name]))
        return None if is_known else f"with the activation {name}, or without its parameters"

    def activated(self, x: Tensor) -> Numeric:
        name = self["activation"]
        return (FORMULAS | EXPERIMENTAL_FORMULAS)[name](x, **self.parameters) if name else x


@extends("FusedConv")
class FusedConv(WithActivation, Conv):
    """Its fourth operand is added before the activation."""

    takes = range(2, 5)
    default_values: ClassVar[dict[str, Any]] = {"auto_pad": "NOTSET", "group": 1}
    shape = Conv.shape

    @property
    def parameters(self) -> Mapping[str, float]:
        return dict(zip(_PARAMETERS[self["activation"]], self["activation_params"] or (), strict=False))

    def lower(
        self, s: LoweringContext, x: Tensor, filters: Prepared, bias: Tensor | None = None, skip: Tensor | None = None
    ) -> Numeric:
        result = super().lower(s, x, filters, bias)
        return self.activated(result if skip is None else result + s.conform(skip, result.shape))


@extends("FusedGemm")
class FusedGemm(WithActivation, Gemm):
    takes = range(2, 4)
    default_values: ClassVar[dict[str, Any]] = {"alpha": 1.0, "beta": 1.0}
    shape = Gemm.shape

    @property
    def parameters(self) -> Mapping[str, float]:
        name = self["activation"]
        given = {each: self[f"activation_{each}"] for each in _PARAMETERS[name] if f"activation_{each}" in self.given}
        return {**library.defaults_for(name, library.NEWEST_OPSET), **given}

    def lower(self, s: LoweringContext, a: Tensor, b: Prepared, c: Tensor | None = None) -> Numeric:
        return self.activated(super().lower(s, a, b, c))


@extends("GemmFastGelu")
class GemmFastGelu(FusedOp, MatMul):
    takes = range(2, 4)
    shape = MatMul.shape

    def lower(self, s: LoweringContext, a: Tensor, b: Prepared, bias: Tensor | None = None) -> Numeric:
        return gelu(s.with_bias(super().lower(s, a, b), bias, axis=-1), "tanh")


@extends("FusedMatMul TransposeMatMul")
class FusedMatMul(FusedOp):
    """A scaled product of operands whose matrices may be transposed, and may have their rows on the first axis."""

    takes, weights_at = range(2, 3), 1
    default_values: ClassVar[dict[str, Any]] = {"alpha": 1.0}

    def _order(self, operand: str, rank: int) -> list[int]:
        order = list(range(rank))
        if self[f"transBatch{operand}"] and rank > 2:
            order.insert(-1, order.pop(0))
        return order[:-2] + order[-2:][::-1] if self[f"trans{operand}"] else order

    def shape(self, *inputs: Node) -> Shape:
        a, b = ([x.shape[n] for n in self._order(name, len(x.shape))] for name, x in zip("AB", inputs, strict=True))
        return product_shape(tuple(a), tuple(b))

    def prepare(self, s: LoweringContext, weights: Tensor, *others: Any) -> Prepared:
        return prepare_matrix(transpose(weights, self._order("B", weights.ndim)), s.tile)

    def lower(self, s: LoweringContext, a: Tensor, b: Prepared) -> Tensor:
        result = matmul(s, transpose(a, self._order("A", a.ndim)), b)
        return result if self["alpha"] == 1 else result * self["alpha"]


@extends("CDist")
class PairwiseDistances(FusedOp):
    """Between the rows of two matrices. skl2onnx writes it for nearest neighbours and Gaussian processes."""

    takes = range(2, 3)
    default_values: ClassVar[dict[str, Any]] = {"metric": "sqeuclidean"}

    @property
    def refusal(self) -> str | None:
        return None if self["metric"] in ("euclidean", "sqeuclidean") else f"with the metric {self['metric']}"

    def shape(self, *inputs: Node) -> Shape:
        return inputs[0].shape[0], inputs[1].shape[0]

    def lower(self, s: LoweringContext, a: Tensor, b: Tensor) -> Numeric:
        a, b = (s.conform(each, (each.shape[0], a.shape[-1])) for each in (a, b))
        squares = squared_distances(a, b)
        return np.sqrt(squares) if self["metric"] == "euclidean" else squares
