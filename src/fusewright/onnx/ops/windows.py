"""Ops that slide a window over the axes after the first two, or resample them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fusewright.algebra import dims
from fusewright.algebra.dims import Dim, Shape
from fusewright.ir.node import Node
from fusewright.ir.types import TensorType
from fusewright.onnx import facts
from fusewright.onnx.facts import NotKnown
from fusewright.onnx.operator import Operator, axis_in, defines, optional


class Slide(NamedTuple):
    """How the window moves along one axis."""

    extent: Dim
    span: Dim
    stride: int
    before: int
    after: int

    def positions(self) -> Dim:
        return (self.extent + self.before + self.after - self.span + self.stride) // self.stride


class Windowed(Operator):
    @property
    def pads_to_fit(self) -> bool:
        return self["auto_pad"] in ("SAME_UPPER", "SAME_LOWER")

    def slides(self, *inputs: Node) -> Iterator[Slide]:
        extents = inputs[0].shape[2:]
        rank, kernel = len(extents), self["kernel_shape"] or inputs[1].shape[2:]
        strides, dilations = self["strides"] or [1] * rank, self["dilations"] or [1] * rank
        pads = self["pads"] if self["pads"] and self["auto_pad"] == "NOTSET" else [0] * 2 * rank
        spans = [dilation * (size - 1) + 1 for dilation, size in zip(dilations, kernel, strict=True)]
        return (Slide(*each) for each in zip(extents, spans, strides, pads[:rank], pads[rank:], strict=True))

    def weaker_types(self, *inputs: Node) -> list[TensorType]:
        """The library's extents differ from the runtimes' in the very cases that are left to it."""
        return [
            each
            if (shape := facts.shape_if_known(each)) is None
            else TensorType(each.dtype, (*shape[:2], *(facts.fresh() for _ in shape[2:])))
            for each in super().weaker_types(*inputs)
        ]


@defines("Conv")
class Conv(Windowed):
    def shape(self, *inputs: Node) -> Shape:
        extents = (
            dims.ceil_divide(x.extent, x.stride) if self.pads_to_fit else x.positions() for x in self.slides(*inputs)
        )
        return inputs[0].shape[0], inputs[1].shape[0], *extents

    def equalities(self, *inputs: Node) -> list[tuple[Dim, Dim]]:
        return [(inputs[0].shape[1], inputs[1].shape[1] * self["group"])]


@defines("ConvTranspose")
class ConvTranspose(Windowed):
    def shape(self, *inputs: Node) -> Shape:
        if self.pads_to_fit or self["output_shape"]:
            raise NotKnown
        slides = list(self.slides(*inputs))
        extents = (
            x.stride * (x.extent - 1) + x.span - x.before - x.after + extra
            for x, extra in zip(slides, self["output_padding"] or [0] * len(slides), strict=True)
        )
        return inputs[0].shape[0], inputs[1].shape[1] * self["group"], *extents


@defines("MaxPool AveragePool LpPool")
class Pool(Windowed):
    def shape(self, *inputs: Node) -> Shape:
        return *inputs[0].shape[:2], *map(self._extent, self.slides(*inputs))

    def _extent(self, slide: Slide) -> Dim:
        if self.pads_to_fit and max(self["dilations"] or [1]) == 1:
            return dims.ceil_divide(slide.extent, slide.stride)
        count = slide._replace(after=slide.after + (slide.stride - 1 if self["ceil_mode"] else 0)).positions()
        # Opsets and runtimes differ on a last window that starts beyond the input, and on a first that does not fit.
        room = slide.extent + slide.before - (count - 1) * slide.stride - 1
        is_clear = count == slide.positions() or (dims.is_nonnegative(room) and self["auto_pad"] == "NOTSET")
        if self.pads_to_fit or not is_clear or dims.is_nonnegative(slide.positions() - 1) is False:
            return facts.some_function_of(self.op_type, self["auto_pad"], self["ceil_mode"], slide)
        return count


@defines("Resize Upsample")
class Resize(Operator):
    def shape(self, *inputs: Node) -> Shape:
        shape = list(inputs[0].shape)
        axes = [axis_in(axis, len(shape)) for axis in self["axes"] or range(len(shape))]
        sizes, scales = optional(inputs, 3), optional(inputs, 1 if self.opset < 11 else 2)
        if (
            self["keep_aspect_ratio_policy"] not in (None, "stretch")
            or self["coordinate_transformation_mode"] == "tf_crop_and_resize"
        ):
            extents = [facts.fresh() for _ in axes]
        elif sizes and facts.static_size(sizes.type) != 0:
            extents = [facts.fresh() if each is None else each for each in facts.contents(sizes).flat]
        elif self["scales"] or (scales and scales.is_constant):
            factors = self["scales"] or scales.constant.tolist()
            extents = [_scaled(shape[axis], factor) for axis, factor in zip(axes, factors, strict=True)]
        else:
            extents = [facts.fresh() for _ in axes]
        for axis, extent in zip(axes, extents, strict=True):
            shape[axis] = extent
        return tuple(shape)


def _scaled(extent: Dim, factor: float) -> Dim:
    """Runtimes multiply in float32 or in float64, so a product that is nearly whole may fall on either side."""
    if (factor * 16).is_integer():
        return extent * int(factor * 16) // 16
    if isinstance(extent, int) and 0.01 < extent * factor % 1 < 0.99:
        return int(extent * factor)
    return facts.some_function_of("resize", extent, factor)
