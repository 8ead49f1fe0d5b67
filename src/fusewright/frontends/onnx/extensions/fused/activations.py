"""The Gelus, and other ops that work element by element."""

from __future__ import annotations

from typing import Any, ClassVar

from fusewright.frontends.onnx.extensions.fused.attention import split_features
from fusewright.frontends.onnx.extensions.fused.base import FusedOp
from fusewright.frontends.onnx.operator import extends
from fusewright.ir.node import Node
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.nn.activations import gelu, swish
from fusewright.ops.tensor import Numeric, Tensor
from fusewright.symbolic.dims import Shape


@extends("Gelu BiasGelu FastGelu")
class BiasGelu(FusedOp):
    takes = range(1, 3)

    def lower(self, s: LoweringContext, x: Tensor, bias: Tensor | None = None) -> Numeric:
        return gelu(s.with_bias(x, bias, axis=-1), "tanh" if self.op_type == "FastGelu" else "none")


@extends("BiasSplitGelu")
class BiasSplitGelu(FusedOp):
    """The second half of the last axis gates the first."""

    takes = range(2, 3)

    def shape(self, *inputs: Node) -> Shape:
        return *inputs[0].shape[:-1], inputs[0].shape[-1] // 2

    def lower(self, s: LoweringContext, x: Tensor, bias: Tensor) -> Numeric:
        first, gate = split_features(s, s.with_bias(x, bias, axis=-1), [x.shape[-1] // 2] * 2)
        return first * gelu(gate)


@extends("QuickGelu")
class QuickGelu(FusedOp):
    default_values: ClassVar[dict[str, Any]] = {"alpha": 1.702}

    def lower(self, s: LoweringContext, x: Tensor) -> Numeric:
        return swish(x, self["alpha"])


@extends("ScaledSiLU")
class ScaledSwish(FusedOp):
    takes = range(1, 3)
    default_values: ClassVar[dict[str, Any]] = {"alpha": 1.0}

    def lower(self, s: LoweringContext, x: Tensor, scale: Tensor | None = None) -> Numeric:
        return swish(x * (self["alpha"] if scale is None else s.reshape(scale, ())))


@extends("BiasAdd")
class BiasAdd(FusedOp):
    takes = range(3, 4)

    def lower(self, s: LoweringContext, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
        return s.with_bias(x, bias, axis=-1) + s.conform(skip, x.shape)


@extends("GatedAdd")
class GatedAdd(FusedOp):
    takes = range(3, 5)

    @property
    def refusal(self) -> str | None:
        return "with a gate_weight" if self.is_given(3) else None

    def lower(self, s: LoweringContext, x: Tensor, other: Tensor, gate: Tensor) -> Tensor:
        return x + s.conform(other, x.shape) * s.conform(gate, (*x.shape[:-1], 1))
