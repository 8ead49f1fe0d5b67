"""Layer norms and group norms, perhaps of a sum."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from fusewright.frontends.onnx.extensions.fused.base import FusedOp
from fusewright.frontends.onnx.nodes import axis_in, optional
from fusewright.frontends.onnx.operator import extends
from fusewright.ir.node import Node
from fusewright.ir.types import TensorType
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.nn.activations import swish
from fusewright.ops.nn.normalization import Axes, group_norm, layer_norm, reciprocal_rms, rms_norm
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.transcendental import expit
from fusewright.ops.views import transpose
from fusewright.symbolic.dims import Shape


def _statistic(shape: Shape, axes: Axes) -> TensorType:
    return TensorType(np.dtype(np.float32), tuple(1 if axis in axes else x for axis, x in enumerate(shape)))


@extends("LayerNormalization SimplifiedLayerNormalization")
class EarlyLayerNormalization(FusedOp):
    """ONNX Runtime writes these in the standard's domain, at any opset. The simplified one is an RMS norm."""

    domain, takes = "", range(2, 4)
    default_values: ClassVar[dict[str, Any]] = {"axis": -1, "epsilon": 1e-5}

    def _axes(self, rank: int) -> Axes:
        return tuple(range(axis_in(self["axis"], rank), rank))

    def types(self, *inputs: Node) -> list[TensorType]:
        shape = inputs[0].shape
        return [
            TensorType(inputs[1].dtype, shape),
            *[_statistic(shape, self._axes(len(shape)))] * (len(self.outputs) - 1),
        ]

    def lower(self, s: LoweringContext, x: Tensor, gain: Tensor, bias: Tensor | None = None) -> Sequence[Tensor]:
        axes, epsilon = self._axes(x.ndim), self["epsilon"]
        if self.op_type == "LayerNormalization":
            return layer_norm(s, x, gain, bias, axes, epsilon)
        if bias is not None:
            raise ValueError("it takes no bias")
        return rms_norm(s, x, gain, axes, epsilon), reciprocal_rms(x, axes, epsilon)


@extends("SkipLayerNormalization SkipSimplifiedLayerNormalization")
class SkipLayerNormalization(FusedOp):
    """Normalizes the sum of its input, a residual and a bias. Its last output is that sum."""

    takes = range(3, 6)
    default_values: ClassVar[dict[str, Any]] = {"epsilon": 1e-12}

    def types(self, *inputs: Node) -> list[TensorType]:
        whole = TensorType(inputs[0].dtype, inputs[0].shape)
        statistic = _statistic(whole.shape, (whole.rank - 1,))
        return [whole, statistic, statistic, whole][: len(self.outputs)]

    def lower(self, s: LoweringContext, x: Tensor, skip: Tensor, gain: Tensor, *others: Tensor) -> Sequence[Tensor]:
        is_simplified, axes, epsilon = "Simplified" in self.op_type, (x.ndim - 1,), self["epsilon"]
        bias = optional(others, 0 if is_simplified else 1)
        total = s.with_bias(x, bias, axis=-1) + s.toward(skip, x.shape)
        if not is_simplified:
            return *layer_norm(s, total, gain, optional(others, 0), axes, epsilon), total
        scale = reciprocal_rms(total, axes, epsilon)
        return rms_norm(s, total, gain, axes, epsilon), s.expand(as_tensor(np.float32(0)), scale.shape), scale, total


@extends("GatedRMSNorm")
class GatedRMSNorm(FusedOp):
    """An RMS norm of each head of the last axis, times an activation of the gate."""

    takes = range(3, 4)
    default_values: ClassVar[dict[str, Any]] = {"activation": "silu", "epsilon": 1e-5}

    @property
    def refusal(self) -> str | None:
        return (
            None if self["activation"] in ("silu", "swish", "sigmoid") else f"with the activation {self['activation']}"
        )

    def lower(self, s: LoweringContext, x: Tensor, gain: Tensor, gate: Tensor) -> Any:
        (size,), gate = gain.shape, s.conform(gate, x.shape)
        heads = s.reshape(x, (*x.shape[:-1], x.shape[-1] // size, size))
        result = s.reshape(rms_norm(s, heads, gain, (x.ndim,), self["epsilon"]), x.shape)
        return result * (expit(gate) if self["activation"] == "sigmoid" else swish(gate))


@extends("GroupNorm SkipGroupNorm")
class FusedGroupNorm(FusedOp):
    """Perhaps of a sum, which is then its second output, and perhaps followed by a swish."""

    takes, required = range(3, 6), ("activation", "groups")
    default_values: ClassVar[dict[str, Any]] = {"channels_last": 1, "epsilon": 1e-5}

    @property
    def refusal(self) -> str | None:
        return (
            None
            if self["groups"] > 0 and self["activation"] in (0, 1)
            else "without groups, or with another activation"
        )

    def types(self, *inputs: Node) -> list[TensorType]:
        return [TensorType(inputs[0].dtype, inputs[0].shape)] * len(self.outputs)

    def lower(self, s: LoweringContext, x: Tensor, gain: Tensor, shift: Tensor, *others: Tensor) -> Sequence[Tensor]:
        if x.ndim != 4:
            raise ValueError(f"the shape {s.shown(x.shape)} is not that of images")
        to_planes, back = ([0, 3, 1, 2], [0, 2, 3, 1]) if self["channels_last"] else ([0, 1, 2, 3],) * 2
        total, skip = transpose(x, to_planes), optional(others, 0)
        if skip is not None:
            total += s.toward(skip[..., None, None] if skip.ndim == 2 else transpose(skip, to_planes), total.shape)
        total = s.with_bias(total, optional(others, 1))
        result = group_norm(s, total, gain, shift, self["groups"], self["epsilon"])
        return transpose(swish(result) if self["activation"] else result, back), transpose(total, back)
