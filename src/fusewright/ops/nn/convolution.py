"""Convolution, as a product whose rows are the windows of an image that has its channels last.

The result is given back as a view with its channels first, and what reads it follows its memory, so a chain of layers
is converted once at each end. A depthwise layer, or one with a result or two, is a plain sum instead.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fusewright.ops.joining import concatenate
from fusewright.ops.lowering import LoweringContext, NotLowered, Prepared
from fusewright.ops.nn import winograd
from fusewright.ops.nn.windows import Slide, channels_first, channels_last, padded, windows
from fusewright.ops.products import TileShape, has_few_columns, is_tiled, pack, product, sum_of_products
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import compose_view, transpose, view
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap, positions

_MOST_ROWS_WRITTEN_OUT = 7  # of a depthwise filter, each of whose columns is then a chain of fused multiply-adds
_MOST_DILATED_PHASES = 16


def prepare_filters(filters: Tensor, tile: TileShape, groups: int = 1) -> Prepared:
    """From (results, channels of a group, *kernel). `winograd.prepare` gives another form that `convolve` takes."""
    results, channels, *kernel = filters.shape
    if not is_tiled(filters.dtype) or groups < 1 or not kernel or dims.remainder(results, groups) != 0:
        raise NotLowered
    matrix, rank = filter_matrices(filters, groups), len(kernel)
    if _is_depthwise(channels, groups):
        return Prepared(filters.shape, transpose(matrix[..., 0, :], [*range(1, rank + 1), 0, rank + 1]))
    if groups == 1 and has_few_columns(results, filters.dtype, tile):
        return Prepared(filters.shape, transpose(matrix[0], [-1, *range(rank + 1)]))
    tile = tile.with_three_vectors(results // groups, filters.dtype)
    return Prepared(filters.shape, pack(matrix[0] if groups == 1 else matrix, rank + 1, tile))


def filter_matrices(filters: Tensor, groups: int) -> Tensor:
    """As (groups, *kernel, channels of a group, results of a group)."""
    results, channels, *kernel = filters.shape
    shape = (groups, *kernel, channels, results // groups)
    group, *taps, channel, result = positions(shape)
    return view(filters, IndexMap(shape, (group * shape[-1] + result, channel, *taps)))


def by_groups(seen: IndexMap, groups: int) -> IndexMap:
    """From windows of (batch, *positions, *taps, channels) to (batch, *positions, groups, *taps, channels of one)."""
    if groups == 1:
        return seen
    place, channels = len(seen.shape) // 2, seen.shape[-1] // groups
    shape = (*seen.shape[:place], groups, *seen.shape[place:-1], channels)
    at = list(positions(shape))
    group, channel = at.pop(place), at.pop()
    return IndexMap(shape, seen([*at, group * channels + channel]))


def convolve(s: LoweringContext, x: Tensor, filters: Prepared, slides: Sequence[Slide], groups: int = 1) -> Tensor:
    """The filters are not flipped, so in signal processing this is a correlation. The pads are zeros."""
    (results, channels, *kernel), weights = filters.shape, filters.tensor
    if x.dtype != weights.dtype:
        raise ValueError(f"its input is {x.dtype}, and its filters are {weights.dtype}")
    image = channels_last(s.conform(x, (x.shape[0], channels * groups, *x.shape[2:])))
    if filters.others:
        return channels_first(winograd.convolve(s, image, filters, slides))
    image = padded(s, image, slides, 0)
    seen, rank = windows(s, image, slides, kernel), len(kernel)
    leading = seen.shape[: rank + 1]
    if _is_depthwise(channels, groups):
        return channels_first(s.reshape(_weighted_taps(view(image, seen), weights), (*leading, results)))
    if groups == 1 and has_few_columns(results, x.dtype, s.tile):
        terms = view(image, seen)[(*[slice(None)] * len(leading), None)] * weights
        return channels_first(terms.sum(tuple(range(len(leading) + 1, terms.ndim))))
    tile = s.tile.with_three_vectors(results // groups, x.dtype)
    sums = product(image, by_groups(seen, groups), weights, rank + 1, results // groups, tile)
    return channels_first(s.reshape(sums, (*leading, results)))


def _weighted_taps(seen: Tensor, weights: Tensor) -> Tensor:
    """From (..., *taps, channels) and (*taps, channels, results of each)."""
    rows, *others = weights.shape[:-2]
    if not others or not isinstance(rows, int) or rows > _MOST_ROWS_WRITTEN_OUT:
        return (seen[..., None] * weights).sum(tuple(range(-weights.ndim, -2)))
    rest = [slice(None)] * (len(others) + 1)
    columns = sum_of_products((seen[..., row, *rest, None], weights[row]) for row in range(rows))
    return columns.sum(tuple(range(1 - weights.ndim, -2)))


def _is_depthwise(channels: Dim, groups: int) -> bool:
    return channels == 1 and groups > 1


# Transposed convolution


class _Run(NamedTuple):
    """Neighbouring phases along one axis that have as many taps."""

    phases: int
    taps: int
    first: int
    step: int
    """The first phase's taps in the kernel."""
    back: int
    spacing: int
    """How far back the first of them reaches in the input, and each further one."""


def prepare_transposed(s: LoweringContext, filters: Tensor, slides: Sequence[Slide], groups: int = 1) -> Prepared:
    """From (channels, results of a group, *kernel). Of the slides, only the strides and the dilations matter here."""
    if dims.symbols(*filters.shape) or groups < 1 or dims.remainder(filters.shape[0], groups) != 0:
        raise NotLowered
    prepared = []
    for runs in _with_taps(_runs_by_axis(filters.shape, slides)):
        merged, rank = _merged_shape(filters.shape, runs, groups), len(runs)
        shape = (groups, *(run.phases for run in runs), filters.shape[1], *merged[1:])
        group, *at = positions(shape)
        phases, (result, channel, *taps) = at[:rank], at[rank:]
        places = (
            x.first + phase + (x.taps - 1 - tap) * x.step for x, phase, tap in zip(runs, phases, taps, strict=True)
        )
        taken = view(filters, IndexMap(shape, (group * merged[1] + channel, result, *places)))
        prepared.append(prepare_filters(s.reshape(taken, merged), s.tile, groups).tensor)
    return Prepared(filters.shape, prepared[0], tuple(prepared[1:]))


def convolve_transposed(
    s: LoweringContext, x: Tensor, filters: Prepared, slides: Sequence[Slide], groups: int = 1
) -> Tensor:
    """The pads of a slide crop the result. A negative one at the end lengthens it with zeros.

    Positions of the result that are a stride apart take the same taps. So it is a few convolutions, with a result for
    each such phase. No zero stands between the pixels or among the taps, where it would waste time and turn infinity
    into NaN.
    """
    by_axis, rank = _runs_by_axis(filters.shape, slides), len(slides)
    counts = [dims.ceil_divide(slide.spread - slide.after, slide.stride) for slide in slides]
    weights = dict(zip(_with_taps(by_axis), filters.tensors, strict=True))

    def part(runs: tuple[_Run, ...]) -> Tensor:
        """As (batch, *counts, groups, *phases, channels)."""
        wanted = (x.shape[0], *counts, groups, *(run.phases for run in runs), filters.shape[1])
        if runs not in weights:
            return s.expand(as_tensor(x.dtype.type(0)), wanted)
        steps = []
        for run, extent, count in zip(runs, x.shape[2:], counts, strict=True):
            span, after = (run.taps - 1) * run.spacing + 1, s.greatest(count - extent - run.back, 0)
            steps.append(Slide(extent, span, 1, run.back + span - 1, after, run.spacing))
        merged = Prepared(_merged_shape(filters.shape, runs, groups), weights[runs])
        sums = channels_last(convolve(s, x, merged, steps, groups))
        for axis, count in enumerate(counts, 1):
            sums = s.slice(sums, axis, 0, count)
        return s.conform(s.reshape(sums, wanted), wanted)

    parts = list(map(part, itertools.product(*by_axis)))
    for axis in reversed(range(rank)):
        count = len(by_axis[axis])
        parts = [concatenate(*parts[at : at + count], axis=rank + 2 + axis) for at in range(0, len(parts), count)]
    pairs = [axis for n in range(1, rank + 1) for axis in (n, n + rank + 1)]
    woven = compose_view(parts[0], IndexMap.rearrange(parts[0].shape, [0, *pairs, rank + 1, 2 * rank + 2]))
    extents = (count * slide.stride for count, slide in zip(counts, slides, strict=True))
    result = channels_first(s.reshape(woven, (x.shape[0], *extents, groups * filters.shape[1])))
    for axis, slide in enumerate(slides, 2):
        result = s.slice(result, axis, slide.before, slide.spread - slide.before - slide.after)
    return result


def _runs_by_axis(filters: Shape, slides: Sequence[Slide]) -> list[list[_Run]]:
    return list(map(_runs_of, slides, dims.evaluate_all(filters[2:], {})))


def _merged_shape(filters: Shape, runs: Sequence[_Run], groups: int) -> Shape:
    """Of the filters for one run on each axis. Their results go by group, then phase, then channel."""
    results = groups * math.prod(run.phases for run in runs) * filters[1]
    return results, filters[0] // groups, *(run.taps for run in runs)


def _runs_of(slide: Slide, size: int) -> list[_Run]:
    stride, dilation = slide.stride, slide.dilation
    if dilation == 1:
        taps, longer = divmod(size, stride)
        runs = _Run(longer, taps + 1, 0, stride, 0, 1), _Run(stride - longer, taps, longer, stride, 0, 1)
        return [run for run in runs if run.phases]
    if stride > _MOST_DILATED_PHASES:
        raise NotLowered
    common = math.gcd(stride, dilation)
    by_phase = ([tap for tap in range(size) if tap * dilation % stride == phase] for phase in range(stride))
    firsts = ((len(taps), taps[0] if taps else 0) for taps in by_phase)
    return [_Run(1, n, first, stride // common, first * dilation // stride, dilation // common) for n, first in firsts]


def _with_taps(runs: Sequence[Sequence[_Run]]) -> list[tuple[_Run, ...]]:
    return [each for each in itertools.product(*runs) if all(run.taps for run in each)]
