"""Matrix products whose right operand is packed for generated tiles, as that of a dense layer is."""

from __future__ import annotations

from fusewright.ir.types import DType
from fusewright.ops.lowering import LoweringContext, NotLowered, Prepared
from fusewright.ops.narrow_products import narrow_product
from fusewright.ops.products import Contract, TileShape, choose_strategy, is_tiled, matrix_product, pack, unpacked
from fusewright.ops.tensor import Tensor
from fusewright.symbolic.index_map import IndexMap


def prepare_matrix(matrix: Tensor, tile: TileShape) -> Prepared:
    """The right operand of a product. A vector is one column."""
    if not is_tiled(matrix.dtype) or not matrix.ndim:
        raise NotLowered
    return Prepared(matrix.shape, pack(matrix[:, None] if matrix.ndim == 1 else matrix, 1, tile))


def matmul(s: LoweringContext, a: Tensor, b: Prepared) -> Tensor:
    """As `np.matmul`."""
    panels = b.tensor
    *stack, depth, columns = b.shape if len(b.shape) > 1 else (*b.shape, 1)
    _check_factors(s, a, b, panels.dtype)
    rows = a[None] if a.ndim == 1 else a
    shape = (*s.common_shape(rows.shape[:-2], tuple(stack)), rows.shape[-2], depth)
    rows = s.toward(rows, shape)
    matrix = unpacked(panels)
    factors = None if matrix is None else (rows.node, s.toward(matrix, (*shape[:-2], depth, columns)).node)
    if factors and choose_strategy(s.sizes, (*shape[:-1], columns), depth, has_blas=False) == "sum":
        result = Tensor(Contract().as_sum(*factors))
    else:
        panels = s.toward(panels, (*shape[:-2], *panels.shape[-3:])) if stack else panels
        result = matrix_product(rows, shape, panels, columns, s.tile)
        if factors:
            s.factors[result.node] = factors
    result = result[..., 0, :] if a.ndim == 1 else result
    return result if len(b.shape) > 1 else result[..., 0]


def require_depth(s: LoweringContext, a: Tensor, b: Prepared, dtype: DType) -> Tensor:
    """`a`, with its last extent written as the matrix has it. It must have this dtype."""
    _check_factors(s, a, b, dtype)
    return s.conform(a, (*a.shape[:-1], b.shape[0]))


def _check_factors(s: LoweringContext, a: Tensor, b: Prepared, dtype: DType) -> None:
    if a.dtype != dtype or not a.ndim or not s.is_equal(a.shape[-1], b.shape[-2:][0]):
        raise ValueError(f"{a.dtype}{s.shown(a.shape)} cannot be multiplied by {dtype}{s.shown(b.shape)}")


def narrow_matmul(s: LoweringContext, rows: Tensor, b: Prepared) -> Tensor:
    """One row or many, as the encoding of the matrix wants them."""
    assert b.encoding is not None
    if rows.ndim == 1:
        return narrow_matmul(s, rows[None], b)[0]
    return narrow_product(rows, IndexMap.identity(rows.shape), b.tensor, 1, b.shape[1], s.tile, b.encoding)


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """From each row of `a` to each of `b`. By differences, since a matrix product would cancel for near points."""
    differences = a[:, None] - b
    return (differences * differences).sum(2)
