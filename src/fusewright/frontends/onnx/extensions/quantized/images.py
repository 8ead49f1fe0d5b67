"""Convolution and pooling from bytes to bytes, on images that may have their channels last."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from fusewright.frontends.onnx.extensions.quantized.base import QuantizedOp, scalar, to_floats, to_integers
from fusewright.frontends.onnx.nodes import optional
from fusewright.frontends.onnx.operator import Dialect, extends
from fusewright.frontends.onnx.ops.windows import Pool
from fusewright.ir.node import Input, Node
from fusewright.ir.types import TensorType
from fusewright.ops.lowering import LoweringContext, Prepared
from fusewright.ops.nn.quantization import centre, quantize
from fusewright.ops.nn.windows import channels_first, channels_last
from fusewright.ops.tensor import Numeric, Tensor, as_tensor
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Shape


class OnQuantizedImages(QuantizedOp):
    """A subclass sees its image, and gives its result, with the channels first."""

    default_values: ClassVar[Mapping[str, Any]] = {"channels_last": 0}

    def shape(self, *inputs: Node) -> Shape:
        batch, *others = inputs[0].shape
        if not self["channels_last"]:
            return self.result_shape(*inputs)
        image = Node(Input("", TensorType(inputs[0].dtype, (batch, others[-1], *others[:-1]))))
        batch, channels, *extents = self.result_shape(image, *inputs[1:])
        return batch, *extents, channels

    def lower(self, s: LoweringContext, x: Tensor, *others: Any) -> Numeric:
        if x.ndim < 3:
            raise ValueError(f"an image cannot have the shape {s.shown(x.shape)}")
        if not self["channels_last"]:
            return self.result(s, x, *others)
        return channels_last(self.result(s, channels_first(x), *others))

    def result_shape(self, *inputs: Node) -> Shape:
        raise NotImplementedError

    def result(self, s: LoweringContext, *inputs: Any) -> Numeric:
        raise NotImplementedError


@extends("QLinearConv")
class QLinearConvInAnyLayout(OnQuantizedImages):
    takes = range(8, 10)
    weights_at, weights_with = 3, (5,)

    def result_shape(self, *inputs: Node) -> Shape:
        return self.standard("Conv").shape(inputs[0], inputs[3])

    def prepare(self, s: LoweringContext, weights: Tensor, *others: Any) -> Prepared:
        return self.standard("QLinearConv").prepare(s, weights, *others)

    def result(self, s: LoweringContext, *inputs: Any) -> Numeric:
        return self.standard("QLinearConv").lower(s, *inputs)


class QuantizedPool(OnQuantizedImages):
    required = ("kernel_shape",)

    def result_shape(self, *inputs: Node) -> Shape:
        return self.standard("MaxPool").types(inputs[0])[0].shape

    @property
    def refusal(self) -> str | None:
        """The standard pools have no kernel for these, since a window might miss the image."""
        if max(self["dilations"] or [1]) > 1:
            return "with dilations"
        is_too_wide = any(pad >= size for pad, size in zip(self["pads"] or (), self["kernel_shape"] * 2, strict=False))
        return "with a pad as wide as its window" if is_too_wide else None


@extends("NhwcMaxPool")
class NhwcMaxPool(QuantizedPool):
    default_values: ClassVar[Mapping[str, Any]] = {"channels_last": 1}

    def result(self, s: LoweringContext, *inputs: Any) -> Numeric:
        return self.standard("MaxPool").lower(s, *inputs)


class _WholeWindowAverage(Pool):
    """Where pads count, so does what `ceil_mode` lets a window cover beyond them."""

    @property
    def _counts_overhang(self) -> bool:
        return bool(self["count_include_pad"])


@extends("QLinearAveragePool")
class QLinearAveragePool(QuantizedPool):
    takes, needs = range(2, 6), (3,)

    def result(self, s: LoweringContext, *inputs: Any) -> Numeric:
        pool = _WholeWindowAverage(Dialect(18), "AveragePool", self.given)
        return to_integers(s, inputs[0].dtype, pool.lower(s, to_floats(s, *inputs[:3])), *inputs[3:])


@extends("QLinearGlobalAveragePool")
class QLinearGlobalAveragePool(OnQuantizedImages):
    takes, needs = range(2, 6), (3,)

    def result_shape(self, *inputs: Node) -> Shape:
        return *inputs[0].shape[:2], *(1 for _ in inputs[0].shape[2:])

    def result(self, s: LoweringContext, *inputs: Any) -> Numeric:
        x, (x_scale, x_zero, scale, zero) = inputs[0], (scalar(s, optional(inputs, n)) for n in range(1, 5))
        sums = centre(x, x_zero).sum(tuple(range(2, x.ndim)), keepdims=True).astype(np.float32)
        count = as_tensor(dims.product(x.shape[2:])).astype(np.float32)
        return quantize(sums * (x_scale / (scale * count)), zero, x.dtype)
