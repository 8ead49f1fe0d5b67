"""Winograd's convolution for 3x3 filters, which multiplies 2.25 or 4 times less.

Each patch of the image, and each filter, is taken as a polynomial and evaluated at a few points. There a convolution is
a product over the channels alone, and the patch of results is interpolated from those products. All steps but the
product are plain sums along one axis, so whatever follows the convolution fuses with the last.

Every result of a patch takes rounding errors from all of the patch's pixels, and a NaN too. So each run checks that
no patch holds far more than any window in it. If one does, the run is repeated with direct sums.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.ir.node import Node, Op
from fusewright.ir.types import Array, TensorType
from fusewright.ops.lowering import LoweringContext, Prepared
from fusewright.ops.nn.windows import Slide, padded, windows
from fusewright.ops.products import WHOLE, TileShape, pack, product, sum_of_products
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import view
from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap, positions

_TAPS = 3
_POINTS = {2: (0, 1, -1), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}
"""By the side of a patch of results. Infinity is the last. The usual 1 and 2 would round several times worse."""

_FEWEST_CHANNELS = 64  # with fewer, the transforms take as long as they save
_MOST_PAIRS_FOR_LARGE_PATCHES = 128 * 128  # their filters are 4 times as large, and those for small patches 1.8
_MOST_CONTRAST = 64  # between a patch's largest pixel and a window's; each unit of it costs an error of about 4e-7


class _Transforms(NamedTuple):
    image: Array
    filters: Array
    results: Array


@functools.cache
def _transforms(side: int) -> _Transforms:
    """Only that of the filters divides, so the other two are exact."""
    points = np.array(_POINTS[side], float)
    others = [np.delete(points, place) for place in range(len(points))]
    image = [*(np.append(np.poly(each)[::-1], 0) for each in others), np.poly(points)[::-1]]
    scales = [*(np.prod(point - rest) for point, rest in zip(points, others, strict=True)), 1]

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    matrices = image, powers(_TAPS) / np.array(scales)[:, None], powers(side).T
    return _Transforms(*(np.array(each, np.float32, order="C") for each in matrices))


@immutable
class _AtPoints(Op):
    """From filters with their taps first. It is computed as the model is loaded, so it needs no kernel."""

    side: int

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType(inputs[0].dtype, (*[self.side + _TAPS - 1] * 2, *inputs[0].shape[2:]))

    def evaluate(self, *arrays: Array) -> Any:
        matrix, (filters,) = _transforms(self.side).filters, arrays
        result = np.empty((len(matrix), len(matrix), *filters.shape[2:]), filters.dtype)
        for panel in range(filters.shape[2]):  # one fits in the cache
            rows = np.einsum("ia,a...->i...", matrix, np.ascontiguousarray(filters[:, :, panel]))
            np.einsum("jb,ib...->ij...", matrix, rows, out=result[:, :, panel])
        return result


def pays_for(s: LoweringContext, filters: Tensor) -> bool:
    """Given constant filters, one group, and steps and pads of one pixel. Others would cost too much to transform."""
    if not s.may_speculate or filters.dtype != np.float32 or filters.shape[2:] != (_TAPS, _TAPS) or s.tile == WHOLE:
        return False
    return min(dims.evaluate_all(filters.shape[:2], {})) >= _FEWEST_CHANNELS


def prepare(filters: Tensor, tile: TileShape) -> Prepared:
    """From (results, channels, 3, 3): panels for each pair of points, and the transforms of image and results."""
    side = 4 if dims.evaluate(dims.product(filters.shape[:2]), {}) <= _MOST_PAIRS_FOR_LARGE_PATCHES else 2
    # The transforms would magnify the errors of bfloat16, and they save about as much time as it does.
    panels = pack(view(filters, IndexMap.rearrange(filters.shape, [2, 3, 1, 0])), 1, tile._replace(rounds=False))
    transforms = as_tensor(_transforms(side).image), as_tensor(_transforms(side).results)
    return Prepared(filters.shape, Tensor.of(_AtPoints(side), panels), transforms)


def convolve(s: LoweringContext, image: Tensor, filters: Prepared, slides: Sequence[Slide]) -> Tensor:
    """The image has its channels last, and so has the result."""
    evaluation, interpolation = filters.others
    side, span = dims.evaluate_all(interpolation.shape, {})
    patches = [each._replace(span=span, stride=side, after=each.after + _overhang(each, side)) for each in slides]
    image = padded(s, image, patches, 0)
    values = _evaluated(image, windows(s, image, patches, (span, span)).shape, side, evaluation)
    margins = tuple((s.sizes.pin(each.before), s.sizes.pin(each.after)) for each in patches)
    s.speculate(as_tensor(np.square(image)).sum(-1), _HasNoOutlier(side, margins))
    sums = product(values, IndexMap.identity(values.shape), filters.tensor, 1, filters.shape[0], s.tile)
    return _interpolated(sums, interpolation, *(each.positions() for each in slides))


@immutable
class _HasNoOutlier:
    """Judges a padded image by the squared norm of each pixel. A NaN or an infinity is an outlier too."""

    side: int
    margins: tuple[tuple[int, int], ...]

    def __call__(self, squares: Array) -> bool:
        (top, bottom), (left, right) = self.margins
        squares = squares[:, top : squares.shape[1] - bottom, left : squares.shape[2] - right]
        highest, lowest = float(squares.max()), float(squares.min())
        if not math.isfinite(highest):
            return False
        if highest <= lowest * _MOST_CONTRAST**2:
            return True
        in_window = _dilated(squares, 1)
        in_any_patch = _dilated(in_window, self.side - 1)
        return bool((in_any_patch <= in_window * _MOST_CONTRAST**2).all())


def _dilated(images: Array, step: int) -> Array:
    """For each pixel, the largest of the nine that are `step` apart around it. Edges repeat."""
    wide = np.pad(images, [(0, 0), (step, step), (step, step)], "edge")
    rows = np.maximum(np.maximum(wide[:, : -2 * step], wide[:, step:-step]), wide[:, 2 * step :])
    return np.maximum(np.maximum(rows[..., : -2 * step], rows[..., step:-step]), rows[..., 2 * step :])  # type: ignore[no-any-return]


def _overhang(slide: Slide, side: int) -> Dim:
    """How far the last patch reaches beyond the results. A dynamic extent gets the most that any needs."""
    count = slide.positions()
    return -count % side if isinstance(count, int) else side - 1


def _evaluated(image: Tensor, shape: Shape, side: int, matrix: Tensor) -> Tensor:
    """The shape is (batch, patches down, patches across, points down, points across, channels)."""
    batch, down, across, span, _, channels = shape
    strips = _seen(
        image, (batch, down, 1, image.shape[2], span, channels), lambda n, y, _, x, k, c: (n, side * y + k, x, c)
    )
    strips = (strips * matrix[:, None, :, None]).sum(-2)
    patches = _seen(
        strips, (batch, down, across, span, 1, span, channels), lambda n, y, x, i, _, k, c: (n, y, i, side * x + k, c)
    )
    return (patches * matrix[..., None]).sum(-2)


def _interpolated(sums: Tensor, matrix: Tensor, height: Dim, width: Dim) -> Tensor:
    side, span = dims.evaluate_all(matrix.shape, {})
    strips = (sums[:, :, None] * matrix[:, None, :, None, None]).sum(-3)

    def term(point: int) -> tuple[Tensor, Tensor]:
        def place(n: Dim, y: Dim, x: Dim, c: Dim) -> Shape:
            return n, y // side, dims.remainder(y, side), x // side, point, c

        factors = _seen(matrix, (width, 1), lambda x, _: (dims.remainder(x, side), point))
        return _seen(strips, (sums.shape[0], height, width, sums.shape[-1]), place), factors

    # Read term by term, the strips are stored. Under one sum they would be computed anew for each result.
    return sum_of_products(map(term, range(span)))


def _seen(x: Tensor, shape: Shape, place: Callable[..., Shape]) -> Tensor:
    return view(x, IndexMap(shape, place(*positions(shape))))
