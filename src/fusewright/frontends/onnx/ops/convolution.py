"""Convolutions: plain and transposed ones, which have kernels, and the ops on patches, which run in NumPy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.facts import INT64, NotKnown
from fusewright.frontends.onnx.nodes import Weight, optional
from fusewright.frontends.onnx.operator import IN_PYTHON, Operator, defines
from fusewright.frontends.onnx.ops.common import Pairwise, in_float32_or_wider
from fusewright.frontends.onnx.ops.windows import Windowed
from fusewright.ir.node import Constant, Node
from fusewright.ir.types import Array, TensorType
from fusewright.ops.lowering import LoweringContext, Prepared
from fusewright.ops.nn import winograd
from fusewright.ops.nn.convolution import convolve, convolve_transposed, prepare_filters, prepare_transposed
from fusewright.ops.nn.windows import Slide
from fusewright.ops.tensor import Tensor
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.sizes import Sizes


class Filtering(Windowed):
    """A convolution, of floats or of bytes."""

    def shape(self, *inputs: Node) -> Shape:
        slides = self.slides(*inputs)
        extents = (dims.ceil_divide(x.extent, x.stride) if self.pads_to_fit else x.positions() for x in slides)
        return inputs[0].shape[0], self._filters(inputs).shape[0], *extents

    def equalities(self, *inputs: Node) -> list[tuple[Dim, Dim]]:
        return [(inputs[0].shape[1], self._filters(inputs).shape[1] * self["group"])]


@defines("Conv")
class Conv(Filtering):
    weights_at = 1

    def effort(self, node: Node) -> int:
        """Its reference may loop over the groups of each image."""
        batch = TensorType(node.dtype, (facts.shape_if_known(node.type) or ())[:1])
        return int(super().effort(node) + IN_PYTHON * facts.bulk(batch) * self["group"])

    def prepare(self, s: LoweringContext, weights: Tensor, *others: Any) -> Prepared:
        steps = *(self["strides"] or ()), *(self["dilations"] or ())
        is_plain = {self["group"], *steps} == {1} and set(self["pads"] or ()) <= {0, 1}
        is_stored = type(weights.node.op) is Constant or isinstance(weights.node.op, Weight)  # not fed, nor widened
        if is_plain and is_stored and winograd.pays_for(s, weights):
            return winograd.prepare(weights, s.tile)
        return prepare_filters(weights, s.tile, self["group"])

    def lower(self, s: LoweringContext, x: Tensor, filters: Prepared, bias: Tensor | None = None) -> Tensor:
        return s.with_bias(convolve(s, x, filters, self.padded_slides(x, filters), self["group"]), bias)


@defines("ConvTranspose")
class ConvTranspose(Windowed):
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

    def equalities(self, *inputs: Node) -> list[tuple[Dim, Dim]]:
        return [(inputs[0].shape[1], inputs[1].shape[0])]

    def effort(self, node: Node) -> int:
        """Its reference loops over the taps, and the result may be larger before it is cropped."""
        x, filters = (each.type for each in node.inputs[:2])
        shape = facts.shape_if_known(filters) or ()
        for_each_input, taps = (facts.bulk(TensorType(filters.dtype, shape[first:])) for first in (1, 2))
        return 16 * (facts.bulk(x) * for_each_input + facts.bulk(node.type)) + IN_PYTHON * taps

    def evaluate(self, *arrays: Any) -> Any:
        """The library's reference mixes up groups, and misplaces the result where `output_shape` is given."""
        (x, filters), groups = (each.astype(float) for each in arrays[:2]), self["group"]
        slides: list[Any] = self.checked_slides(x, filters)
        crops: list[Any] = self._crops(Sizes({}), slides)
        self.require_groups(x, filters, channels=len(filters))
        (batch, _, *extents), (_, results, *kernel) = x.shape, filters.shape
        x = x.reshape(batch, groups, len(filters) // groups, math.prod(extents))
        filters = filters.reshape(groups, len(filters) // groups, results, *kernel)
        sums = np.zeros((batch, groups * results, *(length for _, length in crops)))
        for tap in np.ndindex(*kernel):
            terms = (filters[..., *tap].swapaxes(1, 2) @ x).reshape(batch, groups * results, *extents)
            sources, targets = zip(*map(_landing, slides, tap, crops), strict=True)
            sums[:, :, *targets] += terms[:, :, *sources]
        if (bias := optional(arrays, 2)) is not None:
            sums += bias.astype(float).reshape(groups * results, *[1] * len(kernel))
        return sums.astype(arrays[0].dtype)

    def _uncropped(self, slides: Sequence[Slide]) -> list[Dim]:
        extras = self["output_padding"] or [0] * len(slides)
        return [x.spread + extra for x, extra in zip(slides, extras, strict=True)]

    def prepare(self, s: LoweringContext, weights: Tensor, *others: Any) -> Prepared:
        return prepare_transposed(s, weights, self.checked_slides(weights, weights), self["group"])

    def lower(self, s: LoweringContext, x: Tensor, filters: Prepared, bias: Tensor | None = None) -> Tensor:
        slides = self.checked_slides(x, filters)
        crops = zip(slides, self._crops(s.sizes, slides), strict=True)
        slides = [each._replace(before=start, after=each.spread - start - length) for each, (start, length) in crops]
        return s.with_bias(convolve_transposed(s, x, filters, slides, self["group"]), bias)

    def _crops(self, sizes: Sizes, slides: Sequence[Slide]) -> list[tuple[Dim, Dim]]:
        """Where the result starts on each axis, and its extent."""
        crops, wanted = [], (self["output_shape"] or [])[-len(slides) :]
        for axis, (slide, whole) in enumerate(zip(slides, self._uncropped(slides), strict=True)):
            if wanted or self.pads_to_fit:
                # Where the stride outruns the kernel, ONNX Runtime gives less than the standard's extent.
                extent = wanted[axis] if wanted else slide.extent * slide.stride
                extent = whole if not wanted and sizes.is_nonnegative(extent - whole) else extent
                total = whole - extent if sizes.is_nonnegative(whole - extent) else 0
                crops.append(((total + (self["auto_pad"] != "SAME_UPPER")) // 2, extent))
            else:
                crops.append((slide.before, whole - slide.before - slide.after))
        return crops


def _landing(slide: Any, tap: int, crop: tuple[int, int]) -> tuple[slice, slice]:
    """Along one axis, the input's elements that a tap takes into the cropped result, and where they land."""
    start, length = crop
    offset = tap * slide.dilation - start
    first = max(-(offset // slide.stride), 0)
    end = max(min((length - 1 - offset) // slide.stride + 1, slide.extent), first)
    return slice(first, end), slice(offset + first * slide.stride, offset + end * slide.stride, slide.stride)


class _Patches(NamedTuple):
    """Where the patches of an image lie."""

    counts: tuple[int, ...]
    """Along each axis."""
    places: Array
    """Of the shape (axes, elements of a patch, patches). Those in the padding lie outside the image."""

    @classmethod
    def of(cls, op: Operator, image: Sequence[int], kernel: Sequence[int]) -> _Patches:
        rank = len(image)
        strides, dilations = (np.array(op[name] or [1] * rank) for name in ("strides", "dilations"))
        before, after = np.reshape(op["pads"] or [0] * 2 * rank, (2, -1))
        if {len(kernel), len(strides), len(dilations), len(before)} != {rank} or min(*kernel, *strides, *dilations) < 1:
            raise ValueError(
                f"its kernel, strides and dilations must be positive, and like its pads be for {rank} axes"
            )
        counts = tuple(((image + before + after - dilations * np.subtract(kernel, 1) - 1) // strides + 1).tolist())
        if min(counts) < 0:
            raise ValueError(f"a patch is larger than the padded image of {list(image)}")
        within = np.indices(kernel).reshape(rank, -1, 1) * dilations[:, None, None]
        starts = np.indices(counts).reshape(rank, 1, -1) * strides[:, None, None] - before[:, None, None]
        return cls(counts, starts + within)


def _flat_places(places: Sequence[Array], image: Sequence[int]) -> Array:
    """In C order. Whatever is outside the image gets the place after its last element."""
    flat, is_inside = np.zeros((), INT64), np.ones((), bool)
    for place, extent in zip(places, image, strict=True):
        flat, is_inside = flat * extent + place.astype(INT64), is_inside & (place >= 0) & (place < extent)
    return np.where(is_inside, flat, math.prod(image))


@defines("Col2Im")
class ColumnsToImage(Operator):
    def evaluate(self, *arrays: Any) -> Any:
        x, image, kernel = in_float32_or_wider(arrays[0]), arrays[1].tolist(), arrays[2].tolist()
        places = _flat_places(list(_Patches.of(self, image, kernel).places), image)
        taps, patches = places.shape
        if x.ndim != 3 or x.shape[1] % taps or x.shape[2] != patches:
            raise ValueError(f"the shape {list(x.shape)} is not that of {patches} patches of {taps} elements")
        channels = x.shape[1] // taps
        columns = x.reshape(len(x) * channels, taps, patches).transpose(1, 2, 0)
        pixels = np.zeros((math.prod(image) + 1, len(x) * channels), x.dtype)
        for at, values in zip(places, columns, strict=True):
            pixels[at] += values  # one element of each patch, so no two are the same pixel
        return pixels[:-1].T.reshape(len(x), channels, *image).astype(arrays[0].dtype, order="C")


@defines("DeformConv")
class DeformableConvolution(Pairwise):
    def evaluate(self, *arrays: Any) -> Any:
        x, weights, offsets = map(in_float32_or_wider, arrays[:3])
        bias, mask = optional(arrays, 3), optional(arrays, 4)
        (batch, channels, *image), (filters, _, *kernel) = x.shape, weights.shape
        groups, offset_groups = self["group"], self["offset_group"]
        if weights.shape[1] * groups != channels or filters % groups or channels % offset_groups:
            raise ValueError(f"filters of {list(weights.shape)} and its groups do not fit {channels} channels")
        counts, places = _Patches.of(self, image, kernel)
        rank, taps, patches = places.shape
        for name, operand, each in ("offset", offsets, rank), ("mask", mask, 1):
            needed = [batch, offset_groups * taps * each, *counts]
            if operand is not None and list(operand.shape) != needed:
                raise ValueError(f"its {name} has the shape {list(operand.shape)}, where {needed} is needed")
        result = np.empty((batch, filters, patches), x.dtype)
        matrices = weights.reshape(groups, filters // groups, channels // groups * taps)
        for n in range(batch):
            shifts = np.moveaxis(offsets[n].reshape(offset_groups, taps, rank, patches), 2, 0)
            pixels = x[n].reshape(offset_groups, channels // offset_groups, *image)
            samples = _interpolated(pixels, shifts + places[:, None].astype(x.dtype))
            if mask is not None:
                samples *= mask[n].reshape(offset_groups, taps, patches, 1)
            columns = np.moveaxis(samples, -1, 1).reshape(groups, matrices.shape[2], patches)
            result[n] = (matrices @ columns).reshape(filters, patches)
        if bias is not None:
            result += bias.reshape(filters, 1)
        return result.reshape(batch, filters, *counts).astype(arrays[0].dtype, copy=False)


def _interpolated(x: Array, places: Array) -> Array:
    """Reads (groups, channels, *image) at (axes, groups, taps, patches), with zeros around. Channels come last."""
    groups, channels, *image = x.shape
    pixels = np.zeros((groups, math.prod(image) + 1, channels), x.dtype)
    pixels[:, :-1] = x.reshape(groups, channels, math.prod(image)).transpose(0, 2, 1)
    places = np.where(np.isfinite(places), places, -1)  # as far outside as any place can be
    floors = np.floor(places)
    sides = [((low, 1 - share), (low + 1, share)) for low, share in zip(floors, places - floors, strict=True)]
    result = np.zeros((*places.shape[1:], channels), x.dtype)
    for corner in itertools.product(*sides):
        at, shares = zip(*corner, strict=True)
        result += pixels[np.arange(groups)[:, None, None], _flat_places(at, image)] * np.prod(shares, 0)[..., None]
    return result
