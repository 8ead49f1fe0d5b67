"""Ops that slide a window over the axes after the first two."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fusewright.algebra import dims
from fusewright.algebra.dims import Dim, Shape
from fusewright.ir.node import Node
from fusewright.ir.types import TensorType
from fusewright.onnx import facts
from fusewright.onnx.facts import NotKnown
from fusewright.onnx.operator import DOES_NOT_FIT, IN_PYTHON, Operator, defines, types_around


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

    def effort(self, node: Node) -> int:
        """Each window is copied out of a padded input."""
        try:
            slides = list(self.slides(*node.inputs))
            channels = dims.product(node.inputs[0].shape[:2])
            reach = dims.product(x.extent + x.before + x.after + x.span + x.stride for x in slides)
            covered = dims.product(x.span for x in slides) * dims.product(types_around(node)[-1].shape[2:])
        except DOES_NOT_FIT:
            return super().effort(node)
        return 128 * facts.bulk(TensorType(node.dtype, (channels, reach + covered)))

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

    def effort(self, node: Node) -> int:
        """Its reference may loop over the groups of each image."""
        batch = TensorType(node.dtype, (facts.shape_if_known(node.type) or ())[:1])
        return int(super().effort(node) + IN_PYTHON * facts.bulk(batch) * self["group"])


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

    def effort(self, node: Node) -> int:
        """Its reference loops over each pair of an input element and an element of a filter."""
        x, filters = (each.type for each in node.inputs[:2])
        taps = TensorType(filters.dtype, (facts.shape_if_known(filters) or ())[1:])
        return (facts.bulk(x) * facts.bulk(taps) + facts.bulk(node.type)) * IN_PYTHON
