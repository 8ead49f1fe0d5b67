"""Products of vectors and matrices in a nest, and solutions of tiny systems, which are written out in registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.frontends.numpy.handlers import unsupported
from fusewright.frontends.python.nests import arrays, indexing, numbers, storage
from fusewright.frontends.python.nests.library.reductions import fold
from fusewright.frontends.python.nests.library.table import handles
from fusewright.frontends.python.nests.scalar_ops import apply_op
from fusewright.frontends.python.nests.values import Array, ArrayView, Scalar
from fusewright.frontends.python.nests.writer import NestWriter
from fusewright.kernel import terms
from fusewright.kernel.terms import FLOAT, ZERO, Term

_LARGEST_PRODUCT = 1 << 13  # multiplications, in a product of matrices; BLAS is faster beyond


@handles(np.matmul, np.dot, method="dot")
def matmul(writer: NestWriter, first: Any, second: Any, /) -> Any:
    a, b = (arrays.as_array(writer, each) for each in (first, second))
    if max(a.ndim, b.ndim) > 2:
        raise unsupported("a product of stacks of matrices, in a loop")
    if a.ndim + b.ndim > 2:
        a, b = arrays.as_view(writer, a), arrays.as_view(writer, b)
    kind, depth = np.result_type(a.dtype, b.dtype).type, arrays.same_extent(writer, a.shape[-1], b.shape[0])
    shape = *a.shape[:-1], *b.shape[1:]
    if len(shape) == 2 and terms.estimate(terms.product([*shape, depth])) > _LARGEST_PRODUCT:
        raise unsupported("a product of large matrices, in a loop")
    writer.array_sizes.append(terms.product([*shape, depth]))

    def element(at: Sequence[Term]) -> Scalar:
        def item(inner: Sequence[Term]) -> Scalar:
            places = [*at[: a.ndim - 1], *inner], [*inner, *at[a.ndim - 1 :]]
            factors = (storage.element(writer, *each) for each in zip((a, b), places, strict=True))
            return apply_op("multiply", *(numbers.convert(writer, each, kind, False) for each in factors))

        return fold(writer, np.add, kind, [depth], item)

    return arrays.computed(writer, kind, shape, element) if shape else element(())


def _vectors(writer: NestWriter, name: str, *given: Any) -> list[Array]:
    made = [arrays.as_array(writer, each) for each in given]
    if any(each.ndim != 1 for each in made):
        raise unsupported(f"np.{name} of matrices, in a loop")
    return made


@handles(np.inner)
def _inner(writer: NestWriter, a: Any, b: Any, /) -> Any:
    return matmul(writer, *_vectors(writer, "inner", a, b))


@handles(np.outer)
def _outer(writer: NestWriter, a: Any, b: Any, /) -> Any:
    """The vectors are copied, which is cheap, so that the product may be written over the matrix that they lie in."""
    column, row = (storage.copied(writer, each) for each in _vectors(writer, "outer", a, b))
    return arrays.apply_ufunc(writer, np.multiply, indexing.subscript(writer, column, (slice(None), None)), row)


@handles(np.cross)
def _cross(writer: NestWriter, a: Any, b: Any, /) -> Array:
    u, v = (
        [arrays.row(writer, arrays.as_view(writer, x), ZERO + n) for n in range(3)] for x in _of_three(writer, a, b)
    )

    def component(i: int, j: int) -> Any:
        products = (numbers.operate(writer, np.multiply, u[m], v[n]) for m, n in ((i, j), (j, i)))
        return numbers.operate(writer, np.subtract, *products)

    return arrays.as_array(writer, (component(1, 2), component(2, 0), component(0, 1)))


def _of_three(writer: NestWriter, *given: Any) -> list[ArrayView]:
    views = [arrays.as_view(writer, each) for each in _vectors(writer, "cross", *given)]
    for each in views:
        arrays.same_extent(writer, each.shape[0], ZERO + 3)
    return views


def _rows(writer: NestWriter, value: Any) -> list[list[Term]]:
    """A vector is a column."""
    array = arrays.as_array(writer, value)
    if (
        not array.is_tiny
        or array.ndim > 2
        or ZERO in array.shape
        or (array.dtype != FLOAT and array.dtype.kind not in "iu")
    ):
        raise unsupported("linear algebra on anything but tiny matrices of doubles, in a loop")
    extents = [each.number for each in array.shape]
    items = [storage.element(writer, array, at).term.cast(FLOAT) for at in storage.positions(extents)]
    width = len(items) // extents[0]
    return [items[start : start + width] for start in range(0, len(items), width)]


def _eliminated(
    writer: NestWriter, matrix: list[list[Term]], right: list[list[Term]]
) -> tuple[list[list[Term]], list[Term], Term]:
    """By Gaussian elimination with partial pivoting, as in LAPACK. A singular matrix is left to NumPy.

    Gives the rows of both sides, the reciprocals of the pivots, and the sign of the permutation.
    """
    size = len(matrix)
    if {len(matrix[0]), len(right)} != {size}:
        raise unsupported("a system whose shapes do not match")
    rows = [a + b for a, b in zip(matrix, right, strict=True)]
    scales, sign = [], terms.constant(1, FLOAT)
    for k in range(size):
        for below in range(k + 1, size):
            is_better, pairs = abs(rows[below][k]) > abs(rows[k][k]), list(zip(rows[k], rows[below], strict=True))
            rows[k] = [terms.select(is_better, b, a) for a, b in pairs]
            rows[below] = [terms.select(is_better, a, b) for a, b in pairs]
            sign = terms.select(is_better, -sign, sign)
        scales.append(terms.constant(1, FLOAT) / rows[k][k])
        writer.require(terms.is_finite(scales[k]))
        for below in range(k + 1, size):
            factor = rows[below][k] * scales[k]
            rows[below] = [a - factor * b for a, b in zip(rows[below], rows[k], strict=True)]
    return rows, scales, sign


def _solved(writer: NestWriter, matrix: list[list[Term]], right: list[list[Term]]) -> list[list[Scalar]]:
    size, (rows, scales, _) = len(matrix), _eliminated(writer, matrix, right)
    for k in reversed(range(size)):
        rows[k][size:] = [each * scales[k] for each in rows[k][size:]]
        for row in rows[:k]:
            row[size:] = [a - row[k] * b for a, b in zip(row[size:], rows[k][size:], strict=True)]
    return [[Scalar(np.float64, (each,)) for each in row[size:]] for row in rows]


@handles(np.linalg.inv)
def _inverse(writer: NestWriter, a: Any) -> Array:
    matrix = _rows(writer, _matrix(writer, a))
    identity = [[terms.constant(i == j, FLOAT) for j in range(len(matrix))] for i in range(len(matrix))]
    return arrays.as_array(writer, tuple(map(tuple, _solved(writer, matrix, identity))))


@handles(np.linalg.solve)
def _solve(writer: NestWriter, a: Any, b: Any) -> Array:
    right = arrays.as_array(writer, b)
    rows = _solved(writer, _rows(writer, _matrix(writer, a)), _rows(writer, right))
    return arrays.as_array(writer, tuple(tuple(row) if right.ndim == 2 else row[0] for row in rows))


@handles(np.linalg.det)
def _determinant(writer: NestWriter, a: Any) -> Scalar:
    matrix = _rows(writer, _matrix(writer, a))
    rows, _, product = _eliminated(writer, matrix, [[] for _ in matrix])
    for k, row in enumerate(rows):
        product = product * row[k]
        # NumPy adds logarithms, and so has a result where a part of the product is out of range.
        writer.require(terms.is_finite(product), abs(product) >= float(np.finfo(FLOAT).tiny))
    return Scalar(np.float64, (product,))


def _matrix(writer: NestWriter, value: Any) -> Array:
    array = arrays.as_array(writer, value)
    if array.ndim != 2:
        raise unsupported("linear algebra on something other than a matrix")
    return array
