"""The fused layers of a transformer, with their weights in bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusewright.frontends.onnx.extensions.fused.attention import SelfAttention
from fusewright.frontends.onnx.extensions.fused.embeddings import EmbedLayerNormalization
from fusewright.frontends.onnx.extensions.quantized.base import scalar, to_floats
from fusewright.frontends.onnx.nodes import optional
from fusewright.frontends.onnx.operator import extends
from fusewright.frontends.onnx.ops.quantization import IntegerMatrices
from fusewright.ir.node import Node
from fusewright.ir.types import DType
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.nn.integer_products import scaled_matmul
from fusewright.ops.tensor import Tensor


@extends("QAttention")
class QAttention(IntegerMatrices, SelfAttention):
    """Only its projection is quantized."""

    takes, weights_with, past_at = range(5, 10), (7,), 8

    def dtype(self, *inputs: Node) -> DType:
        return inputs[2].dtype

    def results(self, s: LoweringContext, *inputs: Any) -> Sequence[Tensor]:
        x, weights, bias, scale, weight_scale, mask, zero, _, past = (optional(inputs, place) for place in range(9))
        if len(weights.shape) != 2:
            raise ValueError(f"its weights have the shape {s.shown(weights.shape)}")
        qkv = scaled_matmul(s, x, scalar(s, scale), scalar(s, zero), weights, weight_scale)
        return self.after_projection(s, s.with_bias(qkv, bias, axis=-1), mask, past)


@extends("QEmbedLayerNormalization")
class QEmbedLayerNormalization(EmbedLayerNormalization):
    """After the mask come the scales of its five weights, and then their zero points."""

    takes, needs, places_at = range(1, 19), (2, 3, 5, 6, 8, 9, 11, 12, 13, 14, 16, 17), None

    def dtype(self, *inputs: Node) -> DType:
        return inputs[8].dtype

    def as_floats(self, s: LoweringContext, x: Tensor, place: int, inputs: Sequence[Any]) -> Tensor:
        if (scale := inputs[place + 6]) is None:
            raise ValueError("its table of segments needs a scale")
        return to_floats(s, x, scale, inputs[place + 11])
