"""Numbers stored as 8-bit or 16-bit integers with a scale and a zero point, and the layers that multiply them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.ir.graph import Graph
from fusewright.ir.interpreter import interpret
from fusewright.ir.types import DType
from fusewright.ops.comparison import where
from fusewright.ops.lowering import LoweringContext, Prepared
from fusewright.ops.nn.convolution import convolve, prepare_filters
from fusewright.ops.nn.linear import matmul, prepare_matrix
from fusewright.ops.nn.windows import Slide
from fusewright.ops.tensor import Numeric, Tensor, as_tensor
from fusewright.ops.views import compose_view
from fusewright.symbolic import dims
from fusewright.symbolic.index_map import IndexMap

_WIDEST_DIFFERENCE = 255
_EXACT_IN_FLOAT32 = 1 << 24


def quantize(steps: Numeric, zero: Numeric | None, dtype: DType) -> Numeric:
    """From floats that are already divided by their scale. It rounds halves to even, and saturates."""
    limits = np.iinfo(dtype)
    shifted = np.rint(steps) if zero is None else np.rint(steps) + zero.astype(steps.dtype)
    raised = np.where(shifted > float(limits.min), shifted, float(limits.min))  # NaN too, as in ONNX Runtime
    return np.where(raised < float(limits.max), raised, float(limits.max)).astype(dtype)


def centre(x: Numeric, zero: Numeric | None) -> Numeric:
    """Less its zero point, as int32."""
    return x.astype(np.int32) if zero is None else x.astype(np.int32) - zero.astype(np.int32)


def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return as_tensor(centre(x, zero)).astype(scale.dtype) * scale


def requantize(sums: Numeric, scales: Numeric, scale: Numeric, zero: Numeric) -> Numeric:
    """From integer sums that have `scales`, to the result's `scale` and zero point."""
    return quantize(sums.astype(np.float32) * (scales / scale), zero, zero.dtype)


def per_axis(s: LoweringContext, parameter: Tensor | None, x: Tensor, axis: int) -> Any:
    """A scale or a zero point, ready to be broadcast to `x`. A vector lies along the axis. None stays None."""
    if parameter is None:
        return None
    if s.is_equal(dims.product(parameter.shape), 1):
        return s.reshape(parameter, ())
    return s.along(parameter, x, range(x.ndim)[axis]) if parameter.ndim == 1 else s.toward(parameter, x.shape)


def per_block(s: LoweringContext, parameter: Tensor, x: Tensor, axis: int, block: int) -> Tensor:
    """A scale or a zero point with an element for each `block` along the axis, stretched to the shape of `x`."""
    blocks = s.conform(parameter, (*x.shape[:axis], dims.ceil_divide(x.shape[axis], block), *x.shape[axis + 1 :]))
    return compose_view(blocks, IndexMap.along(blocks.shape, axis, x.shape[axis], lambda at: at // block))


def quantize_by_range(x: Tensor, by_rows: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """To unsigned bytes that cover zero and its range, or each row's. Gives them with their scale and zero point."""
    least, most = (extreme(-1, keepdims=True) if by_rows else extreme() for extreme in (x.min, x.max))
    low, high, byte = np.minimum(least, 0), np.maximum(most, 0), np.dtype(np.uint8)
    scale = where(high == low, 1, (high - low) / _WIDEST_DIFFERENCE)
    zero = quantize(-low / scale, None, byte)
    return quantize(x / scale, zero, byte), scale, zero


# Products of bytes. Their sums are exact, in int32.


def prepare_integer_matrix(s: LoweringContext, matrix: Tensor, zero: Tensor | None) -> Prepared:
    """There may be a zero point for each column."""
    centred = centre(matrix, per_axis(s, zero, matrix, -1))
    return prepare_matrix(_factors(centred, (max(matrix.ndim - 2, 0),)), s.tile)


def integer_matmul(s: LoweringContext, a: Tensor, zero: Tensor | None, b: Prepared) -> Tensor:
    """There may be a zero point for each row."""
    return matmul(s, centre(a, per_axis(s, zero, a, -2)).astype(b.tensor.dtype), b).astype(np.int32)


def scaled_matmul(
    s: LoweringContext, a: Tensor, a_scale: Tensor, a_zero: Tensor | None, b: Prepared, b_scale: Tensor
) -> Tensor:
    """As floats. Either scale may have an element for each column."""
    sums = integer_matmul(s, a, a_zero, b)
    return as_tensor(sums.astype(b_scale.dtype) * (per_axis(s, a_scale, sums, -1) * per_axis(s, b_scale, sums, -1)))


def dynamic_matmul(s: LoweringContext, a: Tensor, b: Prepared, b_scale: Tensor, by_rows: bool = False) -> Tensor:
    """From floats, which are quantized by their range, to floats."""
    return scaled_matmul(s, *quantize_by_range(a, by_rows), b, b_scale)


def prepare_integer_filters(s: LoweringContext, filters: Tensor, zero: Tensor | None, groups: int = 1) -> Prepared:
    """There may be a zero point for each filter."""
    centred = centre(filters, per_axis(s, zero, filters, 0))
    return prepare_filters(_factors(centred, tuple(range(1, filters.ndim))), s.tile, groups)


def integer_convolve(
    s: LoweringContext, x: Tensor, zero: Tensor | None, filters: Prepared, slides: Sequence[Slide], groups: int = 1
) -> Tensor:
    """The pads hold the zero point."""
    centred = centre(x, per_axis(s, zero, x, 1)).astype(filters.tensor.dtype)
    return convolve(s, centred, filters, slides, groups).astype(np.int32)


def _factors(centred: Tensor, summed: tuple[int, ...]) -> Tensor:
    """Weights in the type that they are multiplied in: float32, which is faster, if no partial sum can be rounded."""
    reach = _WIDEST_DIFFERENCE * dims.product(centred.shape[axis] for axis in summed)
    graph = Graph((), (centred.node,))
    if all(each.inputs or each.is_constant for each in graph.nodes):
        reach = int(abs(interpret(graph, [])[0]).sum(summed).max())
    is_exact = isinstance(reach, int) and reach * _WIDEST_DIFFERENCE <= _EXACT_IN_FLOAT32
    return centred.astype(np.float32) if is_exact else centred
