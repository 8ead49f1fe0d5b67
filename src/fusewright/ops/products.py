"""Matrix products, and the choice among the three ways to run one: as a fused sum, as generated tiles, or in BLAS.

A front end builds a `Contract`, which is a library call unless it is replaced. `Product` is the primitive for generated
tiles: a sum over the last axes of a strided view, times columns that are packed in panels one tile wide. With the
windows of an image for the view, it is a convolution too.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from fusewright.ir.node import Node, Op
from fusewright.ir.types import Array, DType, TensorType
from fusewright.kernel.builder import Value, mul_add
from fusewright.kernel.encodings import Encoding, Halves
from fusewright.ops.calls import Call
from fusewright.ops.composite import Composite, enclose
from fusewright.ops.elementwise import Cast, Elementwise, FromBfloat16, ToBfloat16
from fusewright.ops.registry import define
from fusewright.ops.tensor import Tensor, TensorLike, as_tensor
from fusewright.ops.views import Mapped, View, behind_strides, compose_view, expand_dims, view
from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap, broadcast_shapes, positions
from fusewright.symbolic.sizes import Sizes

# `benchmarks/products.py` makes the case for these limits.
_MOST_FUSED_PRODUCTS = 64  # for each row; more than that and BLAS's tiles win
_FEWEST_ROWS = 4  # to pay for packing the columns
_FEWEST_COLUMNS = 5
_LARGEST_BY_ROWS, _LARGEST_BY_COLUMNS = 1 << 20, 1 << 16  # elements of a matrix that meets a vector
_FEWEST_FOR_TRIANGLE = 96  # rows, and terms of a sum: with fewer, mirroring it costs what it saves
_DEEPEST = 4096  # a deeper panel leaves the cache

_NARROW = np.int8, np.uint8, np.int16, np.float16
_FLOAT = np.dtype(np.float32)


@immutable
class Contract(Call):
    """A stack of matrix products. Every other contraction is this one between views."""

    takes_half: bool = field(default=False, repr=False)
    """Whether the library has a routine for float16."""
    name, has_reference = "matmul", True

    def infer(self, *inputs: Node) -> TensorType:
        a, b = inputs
        if min(a.type.rank, b.type.rank) < 2 or a.shape[-1] != b.shape[-2] or a.dtype != b.dtype:
            raise ValueError(f"cannot multiply {a.type} by {b.type}")
        return TensorType(a.dtype, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def evaluate(self, *arrays: Array) -> Any:
        return np.matmul(*arrays)

    def run(self, operands: Sequence[Array], results: Sequence[Array]) -> None:
        np.matmul(operands[0], operands[1], out=results[0])

    def is_thin(self, a: Node, b: Node) -> bool:
        """Whether it is so small that it is best fused with its neighbours, like any other sum, at any sizes."""
        (rows, depth), columns = a.shape[-2:], b.shape[-1]
        is_small = any(isinstance(n, int) and n <= _MOST_FUSED_PRODUCTS for n in (depth * columns, depth * rows))
        return depth == 1 or rows == columns == 1 or is_small

    def expand(self, *inputs: Node) -> Node | None:
        """As a sum of products, where BLAS has no routine or would be no faster."""
        has_routine = inputs[0].dtype.kind in "fc" and (self.takes_half or inputs[0].dtype != np.float16)
        return None if has_routine and not self.is_thin(*inputs) else self.as_sum(*inputs)

    def as_sum(self, *inputs: Node) -> Node:
        """As a broadcast product and a reduction."""
        a, b = map(Tensor, inputs)
        wide = np.float32 if a.dtype == np.float16 else a.dtype
        terms = a.astype(wide)[..., None] * b.astype(wide)[..., None, :, :]
        return as_tensor((terms.any(-2) if a.dtype.kind == "b" else terms.sum(-2, dtype=wide)).astype(a.dtype)).node


@define("matmul", arity=2)
def matmul(a: TensorLike, b: TensorLike) -> Tensor:
    return Tensor.of(Contract(), as_tensor(a), as_tensor(b))


def gains_by_symmetry(sizes: Sizes, a: Node, b: Node) -> bool:
    """Whether one factor is the other's transpose, and so large that BLAS is quicker by summing only a triangle."""
    (source, seen), (other, other_seen) = map(_behind_view, (a, b))
    transposed = other_seen.then(
        IndexMap.rearrange(b.shape, [*range(b.type.rank - 2), b.type.rank - 1, b.type.rank - 2])
    )
    is_symmetric = source is other and seen == transposed
    return is_symmetric and all(sizes.guard_sign(extent - _FEWEST_FOR_TRIANGLE) for extent in a.shape[-2:])


def _behind_view(node: Node) -> tuple[Node, IndexMap]:
    return (node.inputs[0], node.op.index_map) if isinstance(node.op, View) else (node, IndexMap.identity(node.shape))


def choose_strategy(sizes: Sizes, shape: Shape, depth: Dim, *, has_blas: bool) -> Literal["sum", "tiles", "blas"]:
    """For a product whose result has this shape. Whatever the choice relies on becomes a guard.

    A function may leave to BLAS the shapes at which it is quicker. A model never does, so that it stays one native
    call.
    """
    rows, columns = shape[-2:]
    has_vector = 1 in (rows, columns)  # packing the matrix would take longer than using it
    if not has_blas:
        return "sum" if has_vector else "tiles"
    largest = _LARGEST_BY_ROWS if columns == 1 else _LARGEST_BY_COLUMNS
    if has_vector and sizes.guard_sign(largest - rows * depth * columns):
        return "sum"
    margins = rows - _FEWEST_ROWS, columns - _FEWEST_COLUMNS, _DEEPEST - depth
    return "tiles" if 0 not in (*shape, depth) and all(map(sizes.guard_sign, margins)) else "blas"


class TileShape(NamedTuple):
    """The block of results that a microkernel keeps in the processor's registers."""

    rows: int
    row_bytes: int
    vector_bytes: int
    narrow_rows: int = 4
    """In place of `rows`, if the factors are narrow integers, which may need registers to be unpacked in."""
    takes_grades: bool = False
    """Whether a product of bytes is quicker if its panels have grades."""
    has_signed_rows: bool = False
    """Whether a product of bytes is quickest with signed ones in its rows, and not with unsigned ones."""
    rounds: bool = False
    """Whether factors of float32 are rounded to bfloat16, and multiplied in pairs."""

    def width(self, dtype: DType) -> int:
        return self.row_bytes // dtype.itemsize

    def narrowings(self) -> list[TileShape]:
        """Itself and its halves, down to one vector. Those have more rows, to keep enough sums in flight."""
        if self.row_bytes in (self.vector_bytes, 3 * self.vector_bytes):
            return [self]
        return [self, *self._replace(rows=_NARROW_ROWS, row_bytes=self.row_bytes // 2).narrowings()]

    def fitted(self, columns: Dim, dtype: DType) -> TileShape:
        """The narrowing that takes least time over so many columns, counting those that it does in vain."""
        if not isinstance(columns, int) or self == WHOLE:
            return self

        def time(tile: TileShape) -> float:
            slowness = 1 if tile == self else _SLOWNESS.get(tile.row_bytes // tile.vector_bytes, 1)
            return -(-columns // tile.width(dtype)) * tile.row_bytes * slowness

        return min(self.narrowings(), key=time)

    def with_three_vectors(self, columns: Dim, dtype: DType) -> TileShape:
        """As many sums in rows of three vectors, if the columns are an odd number of those. Not for narrow factors."""
        if self == WHOLE or self.rounds or not isinstance(columns, int):
            return self
        other = self._replace(
            rows=self.rows * self.row_bytes // (3 * self.vector_bytes), row_bytes=3 * self.vector_bytes
        )
        return (
            other if other.rows >= _FEWEST_ROWS and columns % (2 * other.width(dtype)) == other.width(dtype) else self
        )

    def half_filled(self, columns: Dim, dtype: DType, sizes: Sizes) -> TileShape:
        """The widest narrowing of which the columns fill more than half. Unlike `fitted`, it guards a symbol."""
        *wide, narrowest = self.narrowings()
        return next((tile for tile in wide if sizes.guard_sign(2 * columns - tile.width(dtype) - 1)), narrowest)


_NARROW_ROWS = 8
_SLOWNESS = {1: 1.2, 2: 1.05}  # by the vectors in a row, since each factor that is loaded serves only so many

WHOLE = TileShape(0, 0, 0)
"""For a library that takes matrices as they are, as cuBLAS does. All the columns are then one panel."""


def is_tiled(dtype: DType) -> bool:
    """Whether there is a microkernel for the dtype."""
    return dtype.kind in "fiu" and dtype.itemsize >= 4


def has_few_columns(columns: Dim, dtype: DType, tile: TileShape) -> bool:
    """Whether a tile would be so empty that plain sums, with their lanes along the depth, are quicker."""
    return isinstance(columns, int) and columns * 4 <= tile.narrowings()[-1].width(dtype)


@immutable
class Product(Mapped):
    """Sums a view of its first input, times its second, over the view's last `depth` axes.

    The view's other axes lead the result, and the columns follow. The second input is what `pack` gives,
    perhaps in a narrower dtype.
    """

    depth: int
    columns: Dim
    tile_rows: int
    encoding: Encoding | None = field(default=None, repr=False)
    """What the panels hold, unless it is plain numbers. Those of integers are for a `NarrowProduct`."""

    @property
    def leading(self) -> Shape:
        return self.index_map.shape[: -self.depth]

    def infer(self, *inputs: Node) -> TensorType:
        seen, panels = View(self.index_map).infer(inputs[0]), inputs[1].type
        if isinstance(self.encoding, Halves):
            panels = Decoded(self.encoding).infer(inputs[1])
            seen = TensorType(panels.dtype, seen.shape)
        has_depth = panels.shape[-self.depth - 1 : -1] == seen.shape[-self.depth :]
        fits, stack = has_depth and panels.dtype.itemsize <= seen.dtype.itemsize, panels.shape[: -self.depth - 2]
        if not (fits and is_tiled(seen.dtype) and broadcast_shapes(self.leading, stack) == self.leading):
            raise ValueError(f"cannot multiply {seen} by the panels {panels}")
        return TensorType(seen.dtype, (*self.leading, self.columns))

    def evaluate(self, *arrays: Array) -> Any:
        seen, panels = self.factors(View(self.index_map).evaluate(arrays[0]), arrays[1])
        panels = np.moveaxis(panels, -self.depth - 2, -2)
        rows = seen.reshape(*self.leading, 1, -1)  # type: ignore[arg-type]
        columns = panels.reshape(*panels.shape[: -self.depth - 2], rows.shape[-1], -1)
        width, count = panels.shape[-1], dims.evaluate(self.columns, {})
        wanted = np.arange(count)
        wanted[max(count // width, 1) * width :] += -count % width
        return (rows @ columns.astype(rows.dtype))[..., 0, wanted]

    def factors(self, seen: Array, panels: Array) -> tuple[Array, Array]:
        """The numbers that the view and the panels stand for."""
        if not isinstance(form := self.encoding, Halves):
            return seen, panels
        return FromBfloat16().evaluate(seen) if form.are_paired else seen, Decoded(form).evaluate(panels)

    def sizes(self) -> Shape:
        return *super().sizes(), self.columns

    def substitute(self, sizes: Mapping[str, Dim]) -> Product:
        return replace(self, index_map=self.index_map.substitute(sizes), columns=dims.substitute(self.columns, sizes))


@immutable
class Decoded(Op):
    """The float32 weights that encoded ones stand for. A product reads the encoded ones instead."""

    encoding: Halves

    def infer(self, *inputs: Node) -> TensorType:
        shape = inputs[0].shape
        return TensorType(_FLOAT, (*shape[:-2], 2 * shape[-2], shape[-1]) if self.encoding.are_paired else shape)

    def evaluate(self, *arrays: Array) -> Array:
        (stored,) = arrays
        if self.encoding.are_paired:
            stored = np.stack([stored & 0xFFFF, stored >> 16], -2).reshape(*stored.shape[:-2], -1, stored.shape[-1])
        return FromBfloat16().evaluate(stored)

    def expand(self, *inputs: Node) -> Node:
        stored = Tensor(inputs[0])
        if self.encoding.are_paired:
            both = as_tensor((stored[..., None, :] >> np.array([[0], [16]], np.uint32)).astype(np.uint16))
            stored = compose_view(both, IndexMap.reshape(both.shape, self.infer(*inputs).shape, operator.eq))
        return Node(FromBfloat16(), stored.node)


def pack(matrix: Tensor, depth: int, tile: TileShape) -> Tensor:
    """From (..., *summed, columns) to (..., panels, *summed, width).

    The last panel reaches back into the one before it. If there is none, the last column fills it up. A tile
    that `rounds` needs whole pairs along the last summed axis, and otherwise leaves the floats as they are.
    """
    *others, columns = matrix.shape
    width, place = tile.fitted(columns, matrix.dtype).width(matrix.dtype), len(others) - depth
    if tile == WHOLE:
        return expand_dims(matrix, place)
    shape = (*others[:place], dims.ceil_divide(columns, width), *others[place:], width)
    *at, within = positions(shape)
    panel = at.pop(place)
    within = within if dims.remainder(columns, width) == 0 else dims.minimum(within, columns - 1)
    column = first_column(panel, columns, width) + within
    panels = Tensor.of(View(IndexMap(shape, (*at, column))), matrix)
    if tile.rounds and matrix.dtype == _FLOAT and dims.remainder(others[-1], 2) == 0:
        return Tensor.of(Decoded(Halves(are_paired=True)), _rounded_pairs(panels))
    return panels


def _rounded_pairs(panels: Tensor) -> Tensor:
    """Words of two bfloat16, from each two rows of the panels. The first is the lower half."""

    def halves(first: int) -> Tensor:
        rows = IndexMap.along(panels.shape, panels.ndim - 2, panels.shape[-2] // 2, lambda at: 2 * at + first)
        return Tensor.of(ToBfloat16(), Tensor.of(View(rows), panels)).astype(np.uint32)

    return enclose("rounded_pairs", {}, [panels.node], as_tensor(halves(0) | halves(1) << 16).node)


def unpacked(panels: Tensor) -> Tensor | None:
    """The matrix that `pack` was given, unless the panels are already made."""
    node = panels.node
    while isinstance(node.op, Decoded | Composite):
        node = node.inputs[0]
    return Tensor(node.inputs[0]) if isinstance(node.op, View) else None


def first_column(panel: Dim, columns: Dim, width: int) -> Dim:
    """Where a panel starts among the columns."""
    if dims.remainder(columns, width) == 0:
        return panel * width
    return dims.minimum(panel * width, dims.maximum(columns - width, 0))


def product(source: Tensor, seen: IndexMap, panels: Tensor, depth: int, columns: Dim, tile: TileShape) -> Tensor:
    """`seen` must be affine. Panels that are stored narrow are widened as they are read."""
    if panels.dtype != source.dtype:
        raise ValueError(f"cannot multiply {source.dtype} by {panels.dtype}")
    if tile == WHOLE:
        return _by_library(view(source, seen), panels, depth)
    stored, encoding = _as_stored(panels.node) or (panels.node, None)
    rows = tile.fitted(columns, source.dtype).rows
    source = Tensor.of(ToBfloat16(), source) if encoding and encoding.are_paired else source
    return Tensor.of(Product(seen, depth, columns, rows, encoding), source, Tensor(stored))


def _as_stored(panels: Node) -> tuple[Node, Halves | None] | None:
    """What the panels are widened from, if anything, and its encoding. A stack of them may have been given new axes."""
    op, source = panels.op, next(iter(panels.inputs), panels)
    if isinstance(op, Decoded):
        return source, op.encoding
    if isinstance(op, Cast) and source.is_constant and source.dtype in _NARROW:
        return source, None
    if not (isinstance(op, View) and (found := _as_stored(source))):
        return None
    if (op.index_map.source[-2:], source.shape[-2:]) != (positions(panels.shape)[-2:], panels.shape[-2:]):
        return None
    stored, encoding = found
    return Node(View(IndexMap((*panels.shape[:-2], *stored.shape[-2:]), op.index_map.source)), stored), encoding


def matrix_product(rows: Tensor, shape: Shape, panels: Tensor, columns: Dim, tile: TileShape) -> Tensor:
    """`rows`, broadcast to `shape`, times a packed matrix or a stack of them."""
    panels = panels[..., None, :, :, :] if panels.ndim > 3 else panels  # the same ones serve every row
    return product(rows, IndexMap.broadcast(rows.shape, shape), panels, 1, columns, tile)


def _by_library(rows: Tensor, panels: Tensor, depth: int) -> Tensor:
    """The summed axes become one, which writes out a convolution's windows. Each matrix is then met by all its rows."""
    leading, summed = rows.shape[:-depth], dims.product(rows.shape[-depth:])
    stack = (*[1] * len(leading), *panels.shape[: -depth - 2])[-len(leading) :]
    rows = compose_view(rows, IndexMap.reshape(rows.shape, (*leading, summed), operator.eq))
    matrices = compose_view(panels, IndexMap.reshape(panels.shape, (*stack, summed, panels.shape[-1]), operator.eq))
    order = sorted(range(len(leading)), key=lambda axis: stack[axis] == 1)
    a = compose_view(rows, IndexMap.rearrange(rows.shape, [*order, len(order)]))
    b = compose_view(matrices, IndexMap.rearrange(matrices.shape, [*order[:-1], len(order), len(order) + 1]))
    sums = Tensor.of(Contract(), a, b)
    return view(sums, IndexMap.rearrange(sums.shape, [*map(order.index, range(len(order))), len(order)]))


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    return mul_add(a, b, c) if a.is_float else a * b + c


MULTIPLY_ADD = Elementwise(
    "fma", lambda a, b, c: a * b + c, lambda dtypes: (np.result_type(*dtypes),) * 4, multiply_add
)


def sum_of_products(pairs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """A few terms, written out and summed as a tile sums them."""
    (a, b), *others = pairs
    return functools.reduce(lambda total, pair: MULTIPLY_ADD.build(*pair, total), others, a * b)


def rows_of(node: Node, through_view: bool = True) -> tuple[Node, IndexMap]:
    """What a product takes its rows from, behind any strided view, and the map that leads there."""
    source, seen = node.inputs[0], node.op.index_map  # type: ignore[attr-defined]
    if through_view and behind_strides(source) is not source:
        return source.inputs[0], source.op.index_map.then(seen)  # type: ignore[attr-defined]
    return source, seen
