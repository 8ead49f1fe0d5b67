"""Matrix products and convolutions of bytes that have zero points. Their sums are exact, in int32.

Constant weights are packed as `Quads`, and the bytes are multiplied as they are. The zero points then enter through
sums of the rows and of the columns:

    sum((a - za) * (w - zw)) = sum(a * w) - za * sum(w - zw) - zw * sum(a)

The last term is there only for weights that do not fit a signed byte once they are centred. What tiles of bytes do not
suit, such as a depthwise layer or a product of two activations, is centred and widened first.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.ir.graph import Graph
from fusewright.ir.interpreter import interpret
from fusewright.ir.types import Array
from fusewright.kernel.encodings import WORD_BYTES, Grade, Quads
from fusewright.ops.joining import concatenate
from fusewright.ops.lowering import LoweringContext, NotLowered, Prepared
from fusewright.ops.narrow_products import WORD, narrow_product, words_along
from fusewright.ops.nn.convolution import by_groups, convolve, filter_matrices, prepare_filters
from fusewright.ops.nn.linear import matmul, narrow_matmul, prepare_matrix, require_depth
from fusewright.ops.nn.quantization import WIDEST_DIFFERENCE, centre, per_axis, quantize_by_range
from fusewright.ops.nn.windows import Slide, channels_first, channels_last, padded, windows
from fusewright.ops.padding import pad_to_multiple
from fusewright.ops.products import WHOLE, has_few_columns, pack
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import view
from fusewright.symbolic import dims

_EXACT_IN_FLOAT32 = 1 << 24
_SIGN_BIT = 128
_MOST_IN_16_BITS = 128  # times an unsigned byte
_LARGEST_REDUCED = _MOST_IN_16_BITS // 2
_MOST_STEPS_WITHOUT_GAIN = 0.4
_GRADED_TOGETHER = 1 << 17  # bytes, whose temporaries stay in the cache


def prepare_integer_matrix(s: LoweringContext, matrix: Tensor, zero: Tensor | None) -> Prepared:
    """There may be a zero point for each column."""

    def panels(weights: Tensor) -> Tensor:
        return pack(words_along(pad_to_multiple(s.sizes, weights, 0, WORD_BYTES), 0), 1, s.tile)

    quads = _as_quads(s, matrix, zero, 1, panels) if matrix.ndim == 2 else None
    return quads or prepare_widened_matrix(s, matrix, zero)


def prepare_widened_matrix(s: LoweringContext, matrix: Tensor, zero: Tensor | None) -> Prepared:
    """The same, as one tensor that needs no encoding."""
    centred = centre(matrix, per_axis(s, zero, matrix, -1))
    return prepare_matrix(_widened(centred, (max(matrix.ndim - 2, 0),)), s.tile)


def integer_matmul(s: LoweringContext, a: Tensor, zero: Tensor | None, b: Prepared) -> Tensor:
    """There may be a zero point for each row."""
    zero = per_axis(s, zero, a, -2)
    if b.encoding is None:
        return matmul(s, centre(a, zero).astype(b.tensor.dtype), b).astype(WORD)
    a, zero = _as_rows(s, require_depth(s, a, b, a.dtype), zero)
    sums = narrow_matmul(s, pad_to_multiple(s.sizes, a, a.ndim - 1, WORD_BYTES), b)
    return _corrected(sums, zero, b, lambda: a.sum(-1, dtype=WORD, keepdims=True))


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
    results, channels, *kernel = filters.shape
    if groups < 1 or not kernel or dims.remainder(results, groups) != 0:
        raise NotLowered

    def panels(weights: Tensor) -> Tensor:
        matrices = filter_matrices(words_along(pad_to_multiple(s.sizes, weights, 1, WORD_BYTES), 1), groups)
        return pack(matrices[0] if groups == 1 else matrices, len(kernel) + 1, s.tile)

    has_tiles = dims.remainder(channels, WORD_BYTES) == 0 if groups > 1 else not has_few_columns(results, WORD, s.tile)
    if has_tiles and (quads := _as_quads(s, filters, zero, 0, panels)):
        return quads
    centred = centre(filters, per_axis(s, zero, filters, 0))
    return prepare_filters(_widened(centred, tuple(range(1, filters.ndim))), s.tile, groups)


def integer_convolve(
    s: LoweringContext, x: Tensor, zero: Tensor | None, filters: Prepared, slides: Sequence[Slide], groups: int = 1
) -> Tensor:
    """The pads hold the zero point."""
    zero = per_axis(s, zero, x, 1)
    if filters.encoding is None:
        return convolve(s, centre(x, zero).astype(filters.tensor.dtype), filters, slides, groups).astype(WORD)
    if zero is not None and zero.ndim:
        raise NotLowered
    results, channels, *kernel = filters.shape
    image, zero = _as_rows(s, channels_last(s.conform(x, (x.shape[0], channels * groups, *x.shape[2:]))), zero)
    filling = 0 if zero is None else zero.astype(image.dtype)
    image, depth = padded(s, image, slides, filling, dims.remainder(-channels, WORD_BYTES)), len(kernel) + 1
    seen = by_groups(windows(s, image, slides, kernel), groups)
    sums = narrow_product(image, seen, filters.tensor, depth, results // groups, s.tile, filters.encoding)

    def window_sums() -> Tensor:
        terms = s.slice(view(image, seen), len(seen.shape) - 1, 0, channels)
        return terms.sum(tuple(range(sums.ndim - 1, terms.ndim)), dtype=WORD)[..., None]

    of_groups = tuple(s.reshape(each, sums.shape[depth:]) for each in filters.others)
    sums = _corrected(sums, zero, filters._replace(others=of_groups), window_sums)
    return channels_first(s.reshape(sums, (*seen.shape[:depth], results)))


def _as_quads(
    s: LoweringContext, weights: Tensor, zero: Tensor | None, axis: int, panels: Callable[[Tensor], Tensor]
) -> Prepared | None:
    """The `panels` of signed bytes, the centred sums, and any zero points that are left. The results lie along `axis`.

    None, unless the weights are constant bytes and the target has tiles.
    """
    zero = per_axis(s, as_tensor(weights.dtype.type(0)) if zero is None else zero, weights, axis)
    if s.tile == WHOLE or weights.dtype.char not in "bB" or zero.dtype != weights.dtype:
        return None
    if (values := _known(weights)) is None or (zeros := _known(zero)) is None:
        return None
    summed, count = tuple(n for n in range(weights.ndim) if n != axis), weights.shape[axis]
    if zeros.ndim and zeros.size != zeros.shape[axis - weights.ndim]:
        return None
    ends = np.stack([extreme(summed if zeros.any() else None, keepdims=True) for extreme in (values.min, values.max)])
    reach = ends.astype(WORD) - zeros
    is_centred = bool(reach.min() >= -_SIGN_BIT and reach.max() < _SIGN_BIT)
    offset = zero if is_centred else as_tensor(weights.dtype.type(_SIGN_BIT * (weights.dtype == np.uint8)))
    zero_of_each = s.reshape(s.expand(zero.astype(WORD), (count, *[1] * (weights.ndim - axis - 1))), (count,))
    sums = as_tensor(values.sum(summed, dtype=WORD)) - zero_of_each * (values.size // values.shape[axis])
    others = (sums,) if is_centred else (sums, zero_of_each - offset.astype(WORD))
    signed = weights if is_centred and not zeros.any() else weights - offset  # which wraps to the right bits
    packed, form = panels(signed), Quads(bool(abs(reach).max() <= _LARGEST_REDUCED))
    if s.tile.takes_grades and dims.remainder(packed.shape[-2], 2) == 0:
        packed, form = _with_grades(s, packed, len(summed), form)
    return Prepared(weights.shape, packed, others, form)


def _with_grades(s: LoweringContext, panels: Tensor, depth: int, form: Quads) -> tuple[Tensor, Quads]:
    """Unless too few steps would gain by them to pay for the branches. Trained weights are seldom large together."""
    words = _known(panels)
    assert words is not None
    stack, width = words.shape[: -depth - 1], words.shape[-1]
    steps = np.ascontiguousarray(words).view(np.int16).reshape(-1, 2, 2 * width)
    count = _GRADED_TOGETHER // steps[0].nbytes
    parts = [_grades_of(steps[first : first + count], form) for first in range(0, len(steps), count)]
    grades: Array = np.concatenate(parts).reshape(*stack, -1)
    if np.mean(grades == (Grade.PAIRS if form.is_reduced else Grade.NONE)) > _MOST_STEPS_WITHOUT_GAIN:
        return panels, form
    grades = np.pad(grades, [*[(0, 0)] * len(stack), (0, -grades.shape[-1] % (WORD_BYTES * width))])
    ending = as_tensor(grades.view(WORD).reshape(*stack, *[1] * (depth - 1), -1, width))
    rows = s.reshape(panels, (*ending.shape[:-2], math.prod(words.shape[len(stack) : -1]), width))
    return concatenate(rows, ending, axis=rows.ndim - 2), form._replace(is_graded=True)


def _grades_of(steps: Array, form: Quads) -> Array:
    """A step is two rows of a panel, in halves of words."""
    low, high = (steps << 8) >> 8, steps >> 8
    magnitudes, sums = abs(low) + abs(high), low + high

    def fit(magnitudes: Array, sums: Array) -> Any:
        """Whether neither the positive bytes nor the negative ones add up to too much, anywhere in a step."""
        # NumPy reduces short rows slowly, so eight flags at a time are taken as one word.
        excess = (magnitudes + abs(sums) > 2 * _MOST_IN_16_BITS).reshape(len(steps), -1).view(np.uint64)
        return functools.reduce(operator.or_, excess.T) == 0

    grades = np.full(len(steps), Grade.PAIRS, np.uint8)
    grades[fit(*(each[:, 0] + each[:, 1] for each in (magnitudes, sums)))] = Grade.FOURS
    if not form.is_reduced:
        grades[~fit(magnitudes, sums)] = Grade.NONE
    return grades


def _as_rows(s: LoweringContext, x: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Bytes with the sign that the target multiplies, and their zero point as int32."""
    if x.dtype.char not in "bB":
        raise ValueError(f"its input must be bytes, not {x.dtype}")
    zero = None if zero is None else zero.astype(WORD)
    dtype, shift = (np.int8, -_SIGN_BIT) if s.tile.has_signed_rows else (np.uint8, _SIGN_BIT)
    if x.dtype == dtype:
        return x, zero
    flipped = (x.astype(np.uint8) ^ _SIGN_BIT).astype(dtype)
    return flipped, as_tensor(WORD.type(shift)) if zero is None else zero + shift


def _corrected(sums: Tensor, zero: Tensor | None, weights: Prepared, row_sums: Callable[[], Tensor]) -> Tensor:
    column_sums, *column_zeros = weights.others
    sums = sums if zero is None else sums - zero * column_sums
    return sums - row_sums() * column_zeros[0] if column_zeros else sums


def _widened(centred: Tensor, summed: tuple[int, ...]) -> Tensor:
    """Weights in the type that they are multiplied in: float32, which is faster, if no partial sum can be rounded."""
    reach = WIDEST_DIFFERENCE * dims.product(centred.shape[axis] for axis in summed)
    if (values := _known(centred)) is not None:
        reach = int(abs(values).sum(summed).max())
    is_exact = isinstance(reach, int) and reach * WIDEST_DIFFERENCE <= _EXACT_IN_FLOAT32
    return centred.astype(np.float32) if is_exact else centred


def _known(x: Tensor) -> Array | None:
    """Its value, if it is made of constants alone."""
    graph = Graph((), (x.node,))
    return interpret(graph, [])[0] if all(each.inputs or each.is_constant for each in graph.nodes) else None
