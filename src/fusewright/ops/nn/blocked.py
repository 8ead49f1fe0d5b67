"""Products with weights that have a scale for each block of a column. They stay packed, and tiles unpack them.

A decoder reads all its weights for each token, so its speed is that of their bytes.
"""

from __future__ import annotations

import numpy as np

from fusewright.ir.types import TensorType
from fusewright.kernel.encodings import WORD_BYTES, Blocks
from fusewright.ops.comparison import where
from fusewright.ops.elementwise import bitcast
from fusewright.ops.joining import concatenate
from fusewright.ops.lowering import LoweringContext, Prepared
from fusewright.ops.memory import Empty, update
from fusewright.ops.narrow_products import WORD, words_along
from fusewright.ops.nn.linear import matmul, narrow_matmul, prepare_matrix, require_depth
from fusewright.ops.nn.packed import dequantize_blocks, middle, unpack
from fusewright.ops.padding import pad_to_multiple
from fusewright.ops.products import WHOLE, pack
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim
from fusewright.symbolic.index_map import IndexMap, positions

_SHORTEST_BLOCK = 4  # a shorter one takes as much room packed as in floats
_LARGEST_BYTE = 127
_NEGLIGIBLE = 1e-36  # its reciprocal, times the largest byte, is still finite
_SWAPS = {8: [], 4: [(0x0000FF00, 8), (0x00F000F0, 4)], 2: [(0x0000F0F0, 12), (0x00CC00CC, 6)]}
"""By the bits of a code: those of a word that change places with the ones so far above them."""


def prepare_blocks(
    s: LoweringContext,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    *,
    bits: int,
    block: int,
    depth: Dim,
    may_round: bool = False,
) -> Prepared:
    """From unsigned codes of the shape (columns, blocks, bytes), and scales and zero points of (columns, blocks).

    `may_round` allows each block of the other operand to be quantized to bytes, which is twice as fast or more.
    """
    columns, blocks, _ = packed.shape
    if s.tile == WHOLE or block < _SHORTEST_BLOCK or scales.dtype != np.float32:
        codes = s.reshape(unpack(s, packed, bits, block), (columns, blocks * block))
        zeros = s.expand(middle(bits), scales.shape) if zeros is None else zeros
        return prepare_matrix(s.slice(dequantize_blocks(s, codes, scales, zeros, block), 1, 0, depth).T, s.tile)
    if packed.dtype != np.uint8:
        raise ValueError(f"packed integers must be an array of uint8, not {packed.dtype}")
    packed = pad_to_multiple(s.sizes, packed, 2, WORD_BYTES)
    is_signed = may_round and bits == 8 and s.tile.has_signed_rows
    offset = 128 * is_signed
    words, floats = _by_planes(words_along(packed ^ offset if is_signed else packed, 2), bits), [scales]
    floats += [] if zeros is None else [zeros.astype(np.float32) - offset]
    steps = concatenate(words, *(bitcast(each, WORD)[..., None] for each in floats), axis=2)
    length, zero = s.sizes.pin(packed.shape[2]) * 8 // bits, (1 << bits - 1) - offset if zeros is None else None
    panels = pack(s.reshape(steps, (columns, blocks * steps.shape[2])).T, 1, s.tile)
    return Prepared((depth, columns), panels, encoding=Blocks(bits, length, zero, may_round, is_signed))


def blocked_matmul(s: LoweringContext, a: Tensor, b: Prepared, block: int) -> Tensor:
    """With what `prepare_blocks` gives for blocks of this length."""
    if not isinstance(form := b.encoding, Blocks):
        return matmul(s, a, b)
    a, count = require_depth(s, a, b, np.dtype(np.float32)), dims.ceil_divide(b.shape[0], block)
    blocks = s.reshape(pad_to_multiple(s.sizes, a, a.ndim - 1, block), (*a.shape[:-1], count, block))
    blocks = pad_to_multiple(s.sizes, blocks, a.ndim, form.length)
    rows = _as_bytes(blocks, form) if form.has_byte_rows else s.reshape(blocks, (*a.shape[:-1], count * form.length))
    return narrow_matmul(s, rows, b)


def _by_planes(words: Tensor, bits: int) -> Tensor:
    """From codes that follow each other in a word to those whose neighbours are a byte apart."""
    for mask, distance in _SWAPS[bits]:
        differences = (words ^ (words >> distance)) & mask
        words = words ^ differences ^ (differences << distance)
    return words


def _as_bytes(blocks: Tensor, form: Blocks) -> Tensor:
    """Each block quantized by its largest magnitude. A NaN or an infinity spoils its scale, and so the whole row."""
    *outer, count, _ = blocks.shape
    largest = as_tensor(abs(blocks)).max(-1, keepdims=True)
    steps = as_tensor(np.rint(blocks * where(largest > _NEGLIGIBLE, _LARGEST_BYTE / largest, 0)))
    shifts = as_tensor(np.arange(0, 32, 8, dtype=WORD))
    floats = largest / _LARGEST_BYTE, steps.sum(-1, keepdims=True)
    rows = Tensor.of(Empty(TensorType(np.dtype(np.int8), (*outer, count * form.row_step))))
    parts = steps.astype(WORD), *(bitcast(each, WORD) >> shifts for each in floats)
    for start, part in zip((0, form.length, form.length + WORD_BYTES), parts, strict=True):
        *at, block, within = positions(part.shape)
        place = IndexMap(part.shape, (*at, block * form.row_step + start + within))
        rows = update(rows, place, part.astype(np.int8))
    return rows
