"""Convolution, as a product whose rows are the windows of an image that has its channels last.

Only strides say where the channels are. The result is given back as a view in ONNX's order of axes, and what reads it
follows its memory, so a chain of layers is converted once at each end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.algebra import dims
from fusewright.algebra.dims import Dim, Shape
from fusewright.algebra.index_map import IndexMap, positions
from fusewright.ir.node import Node
from fusewright.ir.types import TensorType
from fusewright.onnx import facts
from fusewright.onnx.facts import NotKnown
from fusewright.onnx.operator import IN_PYTHON, defines
from fusewright.onnx.ops.windows import Slide, Windowed, channels_first, channels_last, padded, windows
from fusewright.onnx.staging import NotLowered, Prepared, Staging
from fusewright.ops.products import TileShape, has_few_columns, is_tiled, pack, product
from fusewright.ops.tensor import Tensor
from fusewright.ops.views import compose_view, coordinate, view


@defines("Conv")
class Conv(Windowed):
    weights_at = 1

    def shape(self, *inputs: Node) -> Shape:
        extents = (
            dims.ceil_divide(x.extent, x.stride) if self.pads_to_fit else x.positions() for x in self.slides(*inputs)
        )
        return inputs[0].shape[0], inputs[1].shape[0], *extents

    def equalities(self, *inputs: Node) -> list[tuple[Dim, Dim]]:
        return [(inputs[0].shape[1], inputs[1].shape[1] * self["group"])]

    def effort(self, node: Node) -> int:
        """Its reference may loop over the groups of each image."""
        batch = TensorType(node.dtype, (facts.shape_if_known(node.type) or ())[:1])
        return int(super().effort(node) + IN_PYTHON * facts.bulk(batch) * self["group"])

    def prepare(self, weights: Tensor, tile: TileShape) -> Tensor:
        return prepare_filters(weights, self["group"], tile)

    def lower(self, s: Staging, x: Any, filters: Prepared, bias: Any = None) -> Any:
        result = convolve(s, x, filters, self.padded_slides(s, x, filters), self["group"])
        return result if bias is None else result + s.along_channels(bias, result)


def prepare_filters(filters: Tensor, groups: int, tile: TileShape) -> Tensor:
    """From (results, channels of a group, *kernel)."""
    results, channels, *kernel = filters.shape
    if not is_tiled(filters.dtype) or dims.symbols(*kernel):
        raise NotLowered
    if groups < 1 or not kernel or (groups > 1 and dims.remainder(results, groups) != 0):
        raise NotLowered
    shape = (groups, *kernel, channels, results // groups)
    group, *taps, channel, result = positions(shape)
    matrix: Tensor = view(filters, IndexMap(shape, (group * shape[-1] + result, channel, *taps)))
    if _is_depthwise(channels, groups):
        return np.transpose(matrix[..., 0, :], [*range(1, len(kernel) + 1), 0, len(kernel) + 1])  # type: ignore[return-value]
    if groups == 1 and has_few_columns(results, filters.dtype, tile):
        return np.transpose(matrix[0], [-1, *range(len(kernel) + 1)])  # type: ignore[return-value]
    return pack(matrix[0] if groups == 1 else matrix, len(kernel) + 1, tile)


def convolve(s: Staging, x: Any, filters: Prepared, slides: Sequence[Slide], groups: int) -> Any:
    (results, channels, *kernel), weights = filters.shape, filters.tensor
    if x.dtype != weights.dtype:
        raise ValueError(f"its input is {x.dtype}, and its filters are {weights.dtype}")
    image = padded(s, channels_last(s.conform(x, (x.shape[0], channels * groups, *x.shape[2:]))), slides, 0)
    seen, rank = windows(s, image, slides, kernel), len(kernel)
    leading = seen.shape[: rank + 1]
    if _is_depthwise(channels, groups):
        terms = view(image, seen)[..., None] * weights
        return channels_first(s.reshape(terms.sum(tuple(range(rank + 1, 2 * rank + 1))), (*leading, results)))
    if groups == 1 and has_few_columns(results, x.dtype, s.tile):
        terms = view(image, seen)[(*[slice(None)] * len(leading), None)] * weights
        return channels_first(terms.sum(tuple(range(len(leading) + 1, terms.ndim))))
    if groups > 1:
        shape = (*leading, groups, *kernel, channels)
        at = list(positions(shape))
        group, channel = at.pop(rank + 1), at.pop()
        seen = IndexMap(shape, seen([*at, group * channels + channel]))
    sums = product(image, seen, weights, rank + 1, results // groups, s.tile)
    return channels_first(s.reshape(sums, (*leading, results)))


def _is_depthwise(channels: Dim, groups: int) -> bool:
    return channels == 1 and groups > 1


@defines("ConvTranspose")
class ConvTranspose(Windowed):
    """Positions of the result that are a stride apart take the same taps. So it is a convolution, with a result for
    each of those phases, and no zeros between the pixels."""

    weights_at = 1

    def shape(self, *inputs: Node) -> Shape:
        slides = list(self.slides(*inputs))
        extents = [whole - x.before - x.after for x, whole in zip(slides, self._uncropped(slides), strict=True)]
        if self["output_shape"]:
            extents = self["output_shape"][-len(slides) :]
        elif self.pads_to_fit:
            if not all(dims.is_nonnegative(x.span - x.stride) for x in slides) or any(self["output_padding"] or ()):
                raise NotKnown("runtimes differ")
            extents = [x.extent * x.stride for x in slides]
        return inputs[0].shape[0], inputs[1].shape[1] * self["group"], *extents

    def effort(self, node: Node) -> int:
        """Its reference loops over each pair of an input element and an element of a filter."""
        x, filters = (each.type for each in node.inputs[:2])
        taps = TensorType(filters.dtype, (facts.shape_if_known(filters) or ())[1:])
        return (facts.bulk(x) * facts.bulk(taps) + facts.bulk(node.type)) * IN_PYTHON

    def _uncropped(self, slides: Sequence[Slide]) -> list[Dim]:
        extras = self["output_padding"] or [0] * len(slides)
        return [x.stride * (x.extent - 1) + x.span + extra for x, extra in zip(slides, extras, strict=True)]

    def _phases(self, shape: Shape) -> Shape:
        """The shape of the filters of that convolution. Its results go by group, then phase, then channel."""
        of = TensorType(facts.BOOL, shape)
        slides, groups = list(self.slides(of, of)), self["group"]
        if dims.symbols(*shape) or groups < 1 or dims.remainder(shape[0], groups) != 0:
            raise NotLowered
        results = groups * math.prod(x.stride for x in slides) * shape[1]
        return results, shape[0] // groups, *(dims.ceil_divide(x.span, x.stride) for x in slides)

    def prepare(self, weights: Tensor, tile: TileShape) -> Tensor:
        (_, results, *kernel), merged = weights.shape, self._phases(weights.shape)
        strides, dilations = (self[name] or [1] * len(kernel) for name in ("strides", "dilations"))
        shape = (self["group"], *strides, results, *merged[1:])
        group, *at = positions(shape)
        phases, (result, channel, *taps) = at[: len(kernel)], at[len(kernel) :]
        # The offset in the dilated kernel, which may fall between its taps or beyond its end.
        offsets = [p + n * (most - 1 - t) for p, n, most, t in zip(phases, strides, merged[2:], taps, strict=True)]
        nearest = [dims.minimum(x // step, n - 1) for x, step, n in zip(offsets, dilations, kernel, strict=True)]
        missed = sum(x - tap * step for x, tap, step in zip(offsets, nearest, dilations, strict=True))
        taken = view(weights, IndexMap(shape, (group * merged[1] + channel, result, *nearest)))
        spread: Any = np.where(coordinate(shape, lambda *_: -missed, bool), taken, 0)
        return prepare_filters(view(spread, IndexMap.reshape(shape, merged, lambda a, b: a == b)), self["group"], tile)

    def lower(self, s: Staging, x: Any, filters: Prepared, bias: Any = None) -> Any:
        slides, merged, groups = list(self.slides(x, filters)), self._phases(filters.shape), self["group"]
        crops, rank = self._crops(s, slides), len(slides)
        full = [
            Slide(each.extent, taps, 1, taps - 1, s.greatest(dims.ceil_divide(sum(crop), each.stride) - each.extent, 0))
            for each, taps, crop in zip(slides, merged[2:], crops, strict=True)
        ]
        sums = channels_last(convolve(s, x, Prepared(merged, filters.tensor), full, groups))
        strides, results = [each.stride for each in slides], filters.shape[1]
        sums = s.reshape(sums, (*sums.shape[:-1], groups, *strides, results))
        pairs = [axis for n in range(1, rank + 1) for axis in (n, n + rank + 1)]
        sums = compose_view(sums, IndexMap.rearrange(sums.shape, [0, *pairs, rank + 1, 2 * rank + 2]))
        extents = (sums.shape[2 * n + 1] * stride for n, stride in enumerate(strides))
        result = channels_first(s.reshape(sums, (x.shape[0], *extents, groups * results)))
        for axis, crop in enumerate(crops, 2):
            result = s.slice(result, axis, *crop)
        return result if bias is None else result + s.along_channels(bias, result)

    def _crops(self, s: Staging, slides: Sequence[Slide]) -> list[tuple[Dim, Dim]]:
        """Where the result starts on each axis, and its extent."""
        crops, wanted = [], (self["output_shape"] or [])[-len(slides) :]
        for axis, (slide, whole) in enumerate(zip(slides, self._uncropped(slides), strict=True)):
            if wanted or self.pads_to_fit:
                # Where the stride outruns the kernel, ONNX Runtime gives less than the standard's extent.
                extent = wanted[axis] if wanted else s.least(slide.extent * slide.stride, whole)
                total = s.greatest(whole - extent, 0)
                crops.append(((total + (self["auto_pad"] != "SAME_UPPER")) // 2, extent))
            else:
                crops.append((slide.before, whole - slide.before - slide.after))
        return crops
