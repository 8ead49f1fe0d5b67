"""Numbers stored as 8-bit or 16-bit integers with a scale and a zero point."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.ir.types import DType
from fusewright.ops.comparison import where
from fusewright.ops.elementwise import bitcast
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.tensor import Numeric, Tensor, as_tensor
from fusewright.ops.views import compose_view
from fusewright.symbolic import dims
from fusewright.symbolic.index_map import IndexMap

WIDEST_DIFFERENCE = 255
_ROUNDER = 1.5 * 2**23  # a sum with it has the other term, rounded to an integer, in its low bits


def quantize(steps: Numeric, zero: Numeric | None, dtype: DType) -> Numeric:
    """From floats that are already divided by their scale. It rounds halves to even, and saturates."""
    limits = np.iinfo(dtype)
    if isinstance(steps, Tensor) and steps.dtype == np.float32 and dtype.itemsize <= 2:
        return _quantize_by_bits(steps, as_tensor(np.int32(0) if zero is None else zero).astype(np.int32), dtype)
    shifted = np.rint(steps) if zero is None else np.rint(steps) + zero.astype(steps.dtype)
    raised = np.where(shifted > float(limits.min), shifted, float(limits.min))  # NaN too, as in ONNX Runtime
    return np.where(raised < float(limits.max), raised, float(limits.max)).astype(dtype)


def _quantize_by_bits(steps: Tensor, zero: Tensor, dtype: DType) -> Tensor:
    """The same in fewer instructions, which counts in the epilogue of a shallow product."""
    limits, offset = np.iinfo(dtype), zero.astype(np.float32)
    low, high = limits.min - 0.25 - offset, limits.max + 0.25 - offset  # LLVM would not use `max` for a bound of 0
    raised = where(steps > low, steps, low)
    rounded = bitcast(where(raised < high, raised, high) + _ROUNDER, zero.dtype)
    return (rounded + zero).astype(dtype)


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
    scale = where(high == low, 1, (high - low) / WIDEST_DIFFERENCE)
    zero = quantize(-low / scale, None, byte)
    return quantize(x / scale, zero, byte), scale, zero
