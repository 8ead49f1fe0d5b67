"""Ops on numbers that are stored as 8-bit or 16-bit integers, with a scale and a zero point."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.facts import INT32, NotKnown, dtype_for
from fusewright.frontends.onnx.nodes import axis_in, optional
from fusewright.frontends.onnx.operator import Dialect, Operator, defines
from fusewright.frontends.onnx.ops.common import Pairwise
from fusewright.frontends.onnx.ops.convolution import Filtering
from fusewright.frontends.onnx.ops.products import MatMul
from fusewright.frontends.onnx.ops.windows import windows_of_array
from fusewright.ir.node import Node
from fusewright.ir.types import Array, DType, TensorType
from fusewright.ops.lowering import LoweringContext, NotLowered, Prepared, empty
from fusewright.ops.nn import integer_products, quantization
from fusewright.ops.nn.quantization import centre, dequantize, per_axis, per_block, quantize, requantize
from fusewright.ops.tensor import Numeric, Tensor, as_tensor
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape


def _on_axis(parameter: Array | None, x: Array, axis: int) -> Any:
    """A scale or a zero point, ready to be broadcast to an array."""
    return None if parameter is None else parameter.reshape(parameter.size, *[1] * (x.ndim - axis - 1))


@defines("DequantizePacked")
class Quantization(Operator):
    """Runtimes read these as marks of where to compute in integers, and want one for each reader."""

    is_distinct = True

    def evaluate(self, *arrays: Any) -> Any:
        """The library has no reference for the older opsets, which later ones only extend."""
        return Operator.evaluate(replace(self, dialect=Dialect(21)) if self.opset < 19 else self, *arrays)

    def spread(self, s: LoweringContext, parameter: Any, x: Any) -> Any:
        """A scale or a zero point, ready to be broadcast to `x`."""
        axis, block = 1 if self["axis"] is None else self["axis"], self["block_size"] or 0
        if parameter is None or block < 1 or s.is_equal(dims.product(parameter.shape), 1):
            return per_axis(s, parameter, x, axis)
        return per_block(s, parameter, x, axis_in(axis, x.ndim), block)


@defines("QuantizeLinear")
class Quantize(Quantization):
    def dtype(self, *inputs: Any) -> DType:
        zero = optional(inputs, 2)
        return dtype_for(self["output_dtype"] or TensorProto.UINT8) if zero is None else zero.dtype

    def shape(self, *inputs: Node) -> Shape:
        return inputs[0].shape

    def lower(self, s: LoweringContext, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Numeric:
        dtype = self.dtype(x, scale, zero)
        precision = dtype_for(self["precision"] or TensorProto.FLOAT)
        if dtype.kind not in "iu" or precision not in facts.FLOATS:
            raise NotLowered
        steps = x.astype(precision) / self.spread(s, scale, x).astype(precision)
        return quantize(steps.astype(np.promote_types(precision, np.float32)), self.spread(s, zero, x), dtype)


@defines("DequantizeLinear")
class Dequantize(Quantization):
    def dtype(self, *inputs: Node) -> DType:
        if not (self["output_dtype"] or inputs[1].dtype.kind == "f"):
            raise NotKnown
        return dtype_for(self["output_dtype"]) if self["output_dtype"] else inputs[1].dtype

    def shape(self, *inputs: Node) -> Shape:
        return inputs[0].shape

    def evaluate(self, x: Array, scale: Array, zero: Array | None = None) -> Any:
        """The usual form is done here, since a model may have hundreds of such weights."""
        axis, is_plain = 1 if self["axis"] is None else self["axis"], not (self["block_size"] or self["output_dtype"])
        fits = (scale.size == 1 or scale.shape == x.shape[axis:][:1]) and (zero is None or zero.shape == scale.shape)
        if not (is_plain and fits and x.dtype.kind in "iu" and scale.dtype == np.float32):
            return super().evaluate(x, scale, *[zero] * (zero is not None))
        axis = x.ndim - 1 if scale.size == 1 else axis_in(axis, x.ndim)
        steps = x if zero is None else x.astype(np.int32) - _on_axis(zero, x, axis)
        return (steps.astype(np.float32) * _on_axis(scale, x, axis)).reshape(x.shape)

    def lower(self, s: LoweringContext, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
        result = dequantize(x, self.spread(s, scale, x), self.spread(s, zero, x))
        return result.astype(dtype_for(self["output_dtype"])) if self["output_dtype"] else result


@defines("DynamicQuantizeLinear")
class DynamicQuantize(Operator):
    takes_empty = True

    def types(self, *inputs: Node) -> list[TensorType]:
        byte, single = np.dtype(np.uint8), np.dtype(np.float32)
        return [TensorType(byte, inputs[0].shape), TensorType(single, ()), TensorType(byte, ())][: len(self.outputs)]

    def lower(self, s: LoweringContext, x: Tensor) -> Sequence[Tensor]:
        if 0 in x.shape:
            return empty(np.dtype(np.uint8), x.shape), as_tensor(np.float32(1)), as_tensor(np.uint8(0))
        return quantization.quantize_by_range(x)


class IntegerMatrices(Operator):
    def prepare(self, s: LoweringContext, weights: Tensor, *others: Any) -> Prepared:
        return integer_products.prepare_integer_matrix(s, weights, others[0])


@defines("MatMulInteger")
class MatMulInteger(IntegerMatrices, MatMul):
    weights_with = (3,)

    def dtype(self, *inputs: Node) -> DType:
        return INT32

    def lower(self, s: LoweringContext, a: Tensor, b: Prepared, zero: Tensor | None = None, _: Any = None) -> Tensor:
        return integer_products.integer_matmul(s, a, zero, b)


@defines("QLinearMatMul")
class QLinearMatMul(IntegerMatrices, Pairwise):
    weights_at, weights_with = 3, (5,)

    def equalities(self, *inputs: Node) -> list[tuple[Dim, Dim]]:
        return [(inputs[0].shape[-1], inputs[3].shape[-2:][0])]

    def lower(self, s: LoweringContext, *inputs: Any) -> Numeric:
        a, a_scale, a_zero, b, b_scale, _, scale, zero = inputs
        sums = integer_products.integer_matmul(s, a, a_zero, b)
        scales = per_axis(s, a_scale, sums, -2) * per_axis(s, b_scale, sums, -1)
        return requantize(sums, scales, per_axis(s, scale, sums, -2), per_axis(s, zero, sums, -2))


class IntegerFilters(Pairwise, Filtering):
    """The library's references take the parameters of each filter along the wrong axis, unless the image has two."""

    def sums_of_arrays(self, x: Array, zero: Array | None, filters: Array, filter_zero: Array | None) -> Any:
        groups, slides = self["group"], self.padded_slides(x, filters)
        self.require_groups(x, filters, channels=filters.shape[1] * groups)
        seen = windows_of_array(centre(x, _on_axis(zero, x, 1)).astype(float), slides, 0)
        counts, depth = seen.shape[2 : x.ndim], math.prod(filters.shape[1:])
        taps_first = np.moveaxis(seen, range(2, x.ndim), range(-len(counts), 0))
        rows = centre(filters, _on_axis(filter_zero, filters, 0)).reshape(groups, len(filters) // groups, depth)
        sums = rows @ taps_first.reshape(len(x), groups, depth, math.prod(counts))  # float64 holds them exactly
        return sums.astype(np.int64).astype(INT32).reshape(len(x), len(filters), *counts)

    def prepare(self, s: LoweringContext, weights: Tensor, *others: Any) -> Prepared:
        return integer_products.prepare_integer_filters(s, weights, others[0], self["group"])


@defines("ConvInteger")
class ConvInteger(IntegerFilters):
    weights_at, weights_with = 1, (3,)

    def dtype(self, *inputs: Node) -> DType:
        return INT32

    def evaluate(self, *arrays: Any) -> Any:
        return self.sums_of_arrays(arrays[0], optional(arrays, 2), arrays[1], optional(arrays, 3))

    def lower(
        self, s: LoweringContext, x: Tensor, filters: Prepared, zero: Tensor | None = None, _: Any = None
    ) -> Tensor:
        return integer_products.integer_convolve(s, x, zero, filters, self.padded_slides(x, filters), self["group"])


@defines("QLinearConv")
class QLinearConv(IntegerFilters):
    weights_at, weights_with = 3, (5,)

    def dtype(self, *inputs: Node) -> DType:
        return inputs[7].dtype

    def evaluate(self, *arrays: Any) -> Any:
        x, x_scale, x_zero, filters, filter_scale, filter_zero, scale, zero = arrays[:8]
        sums = self.sums_of_arrays(x, x_zero, filters, filter_zero)
        if (bias := optional(arrays, 8)) is not None:
            sums = sums + _on_axis(bias, sums, 1)
        scales = x_scale.reshape(()) * _on_axis(filter_scale, sums, 1)
        return requantize(sums, scales, scale.reshape(()), zero.reshape(()))

    def lower(self, s: LoweringContext, *inputs: Any) -> Numeric:
        x, x_scale, x_zero, filters, filter_scale, _, scale, zero = inputs[:8]
        sums = integer_products.integer_convolve(s, x, x_zero, filters, self.padded_slides(x, filters), self["group"])
        sums = s.with_bias(sums, optional(inputs, 8))
        scales = s.reshape(x_scale, ()) * per_axis(s, filter_scale, sums, 1)
        return requantize(sums, scales, s.reshape(scale, ()), s.reshape(zero, ()))
