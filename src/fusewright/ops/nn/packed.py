"""Integers of 2, 4 or 8 bits that are packed in bytes, and weights that have a scale for each block of them."""

from __future__ import annotations

import functools
import operator

import numpy as np

from fusewright.ops.lowering import LoweringContext
from fusewright.ops.padding import pad_to_multiple
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim

WIDTHS = (2, 4, 8)
"""In bits. No integer of these widths straddles two bytes."""


def unpack(s: LoweringContext, packed: Tensor, bits: int, count: Dim, highest_first: bool = False) -> Tensor:
    """The first `count` unsigned integers along the last axis, a byte for each. The lowest bits come first."""
    if packed.dtype != np.uint8 or not packed.ndim:
        raise ValueError(f"packed integers must be an array of uint8, not {packed.dtype}{s.shown(packed.shape)}")
    *outer, length = *packed.shape[:-1], bytes_for(count, bits)
    packed = s.conform(packed, (*outer, length))
    if bits == 8:
        return packed
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    parts = (packed[..., None] >> as_tensor(shifts[::-1] if highest_first else shifts)) & ((1 << bits) - 1)
    return s.slice(s.reshape(parts, (*outer, length * len(shifts))), len(outer), 0, count)


def pack_bits(s: LoweringContext, integers: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack`. Zeros fill up the last byte."""
    count = 8 // bits
    whole = pad_to_multiple(s.sizes, integers, integers.ndim - 1, count)
    parts = s.reshape(whole, (*whole.shape[:-1], whole.shape[-1] // count, count))
    return as_tensor(functools.reduce(operator.or_, (parts[..., n] << n * bits for n in range(count))))


def bytes_for(count: Dim, bits: int) -> Dim:
    return dims.ceil_divide(count, 8 // bits)


def middle(bits: int) -> Tensor:
    """The zero point of unsigned integers that are given none."""
    return as_tensor(np.uint8(1 << (bits - 1)))


def dequantize_blocks(s: LoweringContext, x: Tensor, scales: Tensor, zeros: Tensor, block: int) -> Tensor:
    """The last axis is whole blocks. The scales and zero points broadcast to them, and the latter may be floats."""
    blocks = s.reshape(x, (*x.shape[:-1], x.shape[-1] // block, block)).astype(scales.dtype)
    return s.reshape((blocks - zeros.astype(scales.dtype)[..., None]) * scales[..., None], x.shape)
