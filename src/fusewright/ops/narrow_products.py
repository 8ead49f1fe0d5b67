"""Products whose panels hold several narrow integers in each word. `kernel/encodings.py` has the forms of those."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import field
from typing import Any

import numpy as np

from fusewright.ir.node import Node, Op
from fusewright.ir.types import Array, TensorType
from fusewright.kernel.encodings import WORD_BYTES, Blocks, Encoding, Quads
from fusewright.ops.elementwise import bitcast
from fusewright.ops.products import Product, TileShape
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import View, compose_view
from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim
from fusewright.symbolic.index_map import IndexMap

WORD = np.dtype(np.int32)


@immutable
class Words(Op):
    """Joins the four bytes along the last axis, the first one lowest."""

    def infer(self, *inputs: Node) -> TensorType:
        (x,) = inputs
        if x.dtype.itemsize != 1 or x.shape[-1:] != (WORD_BYTES,):
            raise ValueError(f"cannot make words of {x.type}")
        return TensorType(WORD, x.shape[:-1])

    def evaluate(self, x: Array) -> Array:
        if x.strides[-1] != 1:  # NumPy copies four long runs much faster than many short ones
            x, scattered = np.empty(x.shape, x.dtype), x
            for place in range(WORD_BYTES):
                x[..., place] = scattered[..., place]
        return x.view(WORD)[..., 0]

    def expand(self, *inputs: Node) -> Node:
        x = as_tensor(bitcast(Tensor(inputs[0]), np.dtype(np.uint8)).astype(WORD))
        return as_tensor(functools.reduce(operator.or_, (x[..., n] << 8 * n for n in range(WORD_BYTES)))).node


def words_along(x: Tensor, axis: int) -> Tensor:
    """Bytes as a quarter as many words. The axis must have whole words."""
    count = x.shape[axis] // WORD_BYTES
    split = (*x.shape[:axis], count, WORD_BYTES, *x.shape[axis + 1 :])
    x = compose_view(x, IndexMap.reshape(x.shape, split, operator.eq))
    order = [*(n for n in range(x.ndim) if n != axis + 1), axis + 1]
    return Tensor.of(Words(), compose_view(x, IndexMap.rearrange(x.shape, order)))


@immutable
class NarrowProduct(Product):
    """Its `encoding` says what the view's last axis and the panels' words hold."""

    float_rows: int = field(default=0, repr=False)
    """Those of a tile that meets the panels when they have been unpacked."""
    name = "product"

    def infer(self, *inputs: Node) -> TensorType:
        assert isinstance(self.encoding, Quads | Blocks)
        seen, panels = View(self.index_map).infer(inputs[0]), inputs[1]
        form, (*summed, width) = self.encoding, panels.shape[-self.depth - 1 :]
        steps = dims.product(seen.shape[-self.depth :]) // form.row_step
        grades = dims.ceil_divide(steps, WORD_BYTES * width) if isinstance(form, Quads) and form.is_graded else 0
        is_whole = dims.remainder(seen.shape[-1], form.row_step) == 0
        is_whole &= dims.product(summed) == steps * form.panel_step + grades
        has_floats = isinstance(form, Blocks) and not form.has_byte_rows
        has_types = panels.dtype == WORD and (seen.dtype == np.float32 if has_floats else seen.dtype.char in "bB")
        if not (is_whole and has_types):
            raise ValueError(f"cannot multiply {seen} by the panels {panels.type} of {form}")
        dtype = WORD if isinstance(form, Quads) else np.dtype(np.float32)
        return TensorType(dtype, (*self.leading, self.columns))

    def factors(self, seen: Array, panels: Array) -> tuple[Array, Array]:
        columns, form = np.ascontiguousarray(panels.swapaxes(-1, -2)), self.encoding
        if not isinstance(form, Blocks):
            depth = math.prod(seen.shape[-self.depth :])  # after which any grades follow
            return seen.astype(WORD), columns.view(np.int8)[..., :depth].swapaxes(-1, -2)
        rows = _decoded_rows(seen, form) if form.has_byte_rows else seen
        return rows, _decoded_columns(columns, form).swapaxes(-1, -2)


def _decoded_rows(rows: Array, form: Blocks) -> Any:
    blocks = np.ascontiguousarray(rows).reshape(*rows.shape[:-1], -1, form.row_step)
    return (blocks[..., : form.length] * blocks.view(np.float32)[..., -2:-1]).reshape(*rows.shape[:-1], -1)


def _decoded_columns(columns: Array, form: Blocks) -> Any:
    blocks = columns.reshape(*columns.shape[:-1], -1, form.panel_step)
    stored, floats = blocks[..., : form.words, None, None].view(np.uint8), blocks[..., form.words :].view(np.float32)
    codes = (stored >> np.arange(0, 8, form.bits, dtype=np.uint8)[:, None]) & ((1 << form.bits) - 1)
    values = (codes.view(np.int8) if form.is_signed else codes).reshape(*blocks.shape[:-1], -1).astype(np.float32)
    values = (values - (floats[..., 1:] if form.zero is None else form.zero)) * floats[..., :1]
    return values.reshape(*columns.shape[:-1], -1)


def narrow_product(
    source: Tensor, seen: IndexMap, panels: Tensor, depth: int, columns: Dim, tile: TileShape, encoding: Encoding
) -> Tensor:
    """As `product`. The panels are what `pack` makes of words."""
    rows = tile._replace(rows=tile.narrow_rows).fitted(columns, WORD).rows
    return Tensor.of(
        NarrowProduct(seen, depth, columns, rows, encoding, tile.fitted(columns, WORD).rows), source, panels
    )
