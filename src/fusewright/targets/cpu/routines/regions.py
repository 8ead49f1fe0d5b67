"""RoI align: cuts regions of images into bins, and pools the interpolated samples in each.

A group of channels shares the work on a sample's place, with one channel in each lane. Where regions are many, the
group's planes are first interleaved, so that a pixel is one load.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fusewright.ir.types import Array
from fusewright.kernel.builder import INT, State, Value, greater, lesser, select, select_each
from fusewright.ops.comparison import maximum
from fusewright.targets.cpu.routines.arrays import DenseArray
from fusewright.targets.cpu.routines.launching import PerThread, run

if TYPE_CHECKING:
    from fusewright.targets.cpu.codegen.llvm import Function

_CHANNELS = 16  # in a group
_MOST_SAMPLES = 1 << 24  # along one side of a region: float32 cannot tell more apart


def align_regions(
    x: Array, boxes: Array, images: Array, result: Array, scale: float, ratio: int, is_half_pixel: bool, is_max: bool
) -> None:
    """`result` has the shape (regions, channels, bins down, bins across), and the dtype of the images `x`.

    A box is its left, top, right and bottom, which `scale` turns into pixels. A bin has `ratio` samples along each axis
    or, if that is not positive, one for each pixel. A sample that lies more than a pixel outside the image is zero.
    """
    check_batch_indices(images, x)
    corners = boxes.astype(x.dtype)[:, [1, 0, 3, 2]] * scale - 0.5 * is_half_pixel
    starts, sides = corners[:, :2], corners[:, 2:] - corners[:, :2]
    steps = (sides if is_half_pixel else np.maximum(sides, 1)) / np.array(result.shape[2:], x.dtype)
    counts = np.full_like(steps, ratio) if ratio > 0 else np.maximum(np.ceil(steps), 0)
    if not (np.isfinite(steps) & (counts * result.shape[2:] <= _MOST_SAMPLES)).all():
        raise ValueError("a region is too large, or is not finite")
    grids = np.ascontiguousarray(np.stack([starts, steps, counts], axis=2))
    taps = 4 * math.prod(result.shape[2:]) * int(counts.prod(1, dtype=float).sum()) // len(x)  # in each image
    pixels = PerThread((*x.shape[2:], _CHANNELS) if taps > math.prod(x.shape[2:]) else (0, 0, 0), x.dtype)
    operands, groups = (x, grids, images.astype(INT), result, pixels), -(-x.shape[1] // _CHANNELS)
    run(_align, len(x) * groups, _CHANNELS * taps, *operands, is_max=is_max)


def check_batch_indices(images: Array, x: Array) -> None:
    if ((images < 0) | (images >= len(x))).any():
        raise ValueError(f"a batch index is out of range: it must be from 0 to {len(x) - 1}")


def _align(f: Function, item: Value, *arrays: DenseArray, is_max: bool) -> None:
    """For one image and one group of channels. It is interleaved in `pixels`, unless that is empty."""
    x, grids, images, result, pixels = arrays
    batch, channels, height, width = x.shape
    image, first = item % batch, item / batch * _CHANNELS
    group = [lesser(first + lane, channels - 1) for lane in range(_CHANNELS)]  # the last channel fills spare lanes

    def gathered(row: Value, column: Value) -> Value:
        return f.assemble([x.at(image, channel)[row * width + column] for channel in group])

    def pool_regions(pixel: Callable[[Value, Value], Value]) -> None:
        with f.each(images.shape[0]) as region, f.when(images[region] == image), f.each(result.shape[2]) as row:
            down = _Samples.in_bin(grids.at(region, 0), row, height)
            with f.each(result.shape[3]) as column:
                pooled = _pooled(f, pixel, down, _Samples.in_bin(grids.at(region, 1), column, width), is_max)
                for lane, channel in enumerate(group):
                    result.at(region, channel)[row * result.shape[3] + column] = f.extract(pooled, lane)

    with f.when(pixels.shape[0] == 0):
        pool_regions(gathered)
    with f.when(pixels.shape[0] != 0):
        with f.each(height) as row, f.each(width) as column:
            pixels.at(row, column)[0] = gathered(row, column)
        pool_regions(lambda row, column: pixels.at(row, column).load(0, _CHANNELS))


class _Samples(NamedTuple):
    """Those of one bin, along one axis."""

    edge: Value
    step: Value
    number: Value
    extent: Value
    first: Value
    stop: Value
    """Any before `first`, or from `stop` on, lie far outside the image. They are many only if the region is huge."""

    @classmethod
    def in_bin(cls, grid: DenseArray, index: Value, extent: Value) -> _Samples:
        start, step, number = grid[0], grid[1], grid[2]
        edge = start + index.cast(grid.dtype) * step

        def before(place: Value) -> Value:
            return lesser(greater((place - edge) / step * number, step.like(0)), number)

        first, stop = before(step.like(-2)), before(extent.cast(grid.dtype) + 1).apply("ceil")
        first, stop = select_each(step > 1, (first, stop), (step.like(0), number))
        return cls(edge, step, number, extent, first.cast(INT), stop.cast(INT))

    def taps(self, sample: Value) -> tuple[Value, tuple[State, State]]:
        """Whether a sample is near enough to the image to count, and the index and weight of its two pixels."""
        place = self.edge + (sample.cast(self.step.dtype) + 0.5) * self.step / self.number
        is_inside = (place >= -1) & (place <= self.extent.cast(place.dtype))
        place = lesser(greater(place, place.like(0)), (self.extent - 1).cast(place.dtype))
        whole, last = place.apply("floor"), self.extent - 1
        low = lesser(whole.cast(INT), last)
        return is_inside, ((low, 1 - (place - whole)), (lesser(low + 1, last), place - whole))


def _pooled(
    f: Function, pixel: Callable[[Value, Value], Value], down: _Samples, across: _Samples, is_max: bool
) -> Value:
    """A maximum is of the weighted corners and not of their sums, as in ONNX Runtime and the standard's tests."""
    combine = maximum if is_max else operator.add

    def add_row(i: Value, state: State) -> State:
        is_row_inside, rows = down.taps(i)

        def add_sample(j: Value, state: State) -> State:
            is_inside, columns = across.taps(j)

            def with_corners() -> State:
                corners = (pixel(row, column) * (a * b) for row, a in rows for column, b in columns)
                return combine(state[0], functools.reduce(combine, corners)), state[1] + 1

            return f.branch(is_row_inside & is_inside, with_corners, state)

        return f.count(across.first, across.stop, 1, add_sample, state)

    start = f.spread(down.step.like(-np.inf if is_max else 0), _CHANNELS)
    pooled, inside = f.count(down.first, down.stop, 1, add_row, (start, f.constant(0)))
    samples = greater(1, down.number.cast(INT) * across.number.cast(INT))
    if not is_max:
        return pooled / samples.cast(pooled.dtype)
    return select(inside < samples, maximum(pooled, pooled.like(0)), pooled)
