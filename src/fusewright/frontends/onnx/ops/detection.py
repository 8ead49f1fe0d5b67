"""Ops on images and on boxes in them."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from fusewright.frontends.onnx.facts import INT64
from fusewright.frontends.onnx.nodes import optional
from fusewright.frontends.onnx.operator import Operator, defines
from fusewright.frontends.onnx.ops.common import Pairwise
from fusewright.ir.node import Node
from fusewright.ir.types import Array, TensorType
from fusewright.ops.dense_calls import call_dense
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.tensor import Tensor
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Shape
from fusewright.targets.cpu.routines.regions import align_regions, check_batch_indices
from fusewright.targets.cpu.routines.suppression import suppress


@defines("NonMaxSuppression")
class NonMaxSuppression(Pairwise):
    def evaluate(self, boxes: Array, scores: Array, *limits: Array | None) -> Any:
        most, most_overlap, least_score = (_number(optional(limits, place)) for place in range(3))
        if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
            raise ValueError(f"boxes of the shape {list(boxes.shape)} do not fit scores of {list(scores.shape)}")
        if not most or most < 0:
            return np.empty((0, 3), INT64)
        most_overlap = most_overlap or 0
        if not 0 <= most_overlap <= 1:
            raise ValueError("its iou_threshold must be from 0 to 1")
        boxes, scores = np.ascontiguousarray(boxes, np.float32), np.ascontiguousarray(scores, np.float32)
        return suppress(boxes, scores, int(most), most_overlap, least_score, bool(self["center_point_box"]))


def _number(operand: Array | None) -> Any:
    return None if operand is None or not operand.size else operand.item()


@defines("MaxRoiPool")
class MaxRoiPool(Pairwise):
    def evaluate(self, *arrays: Any) -> Any:
        x, regions = arrays[0], arrays[1].astype(np.float32)
        bins = self["pooled_shape"]
        if x.ndim != 4 or regions.shape[1:] != (5,) or not np.isfinite(regions).all():
            raise ValueError("it needs a batch of images, and a batch index and four finite coordinates for a region")
        if len(bins) != 2 or min(bins) < 1:
            raise ValueError("its pooled_shape must be two positive extents")
        images = regions[:, 0].astype(INT64)
        check_batch_indices(images, x)
        scaled = (regions[:, 1:] * np.float32(self["spatial_scale"])).astype(float)
        corners = np.trunc(scaled + np.copysign(0.5, scaled))  # halves are rounded away from zero
        result = np.zeros((len(regions), x.shape[1], *bins), x.dtype)
        for pooled, image, (left, top, right, bottom) in zip(result, images, corners.tolist(), strict=True):
            rows, columns = _bins(top, bottom, bins[0], x.shape[2]), _bins(left, right, bins[1], x.shape[3])
            for (row, down), (column, across) in itertools.product(rows.items(), columns.items()):
                pooled[:, row, column] = x[image, :, down, across].max((1, 2))
        return result


def _bins(first: float, last: float, count: int, extent: int) -> dict[int, slice]:
    """Those that hold a pixel. Their edges are found in float32, as runtimes find them."""
    edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / np.float32(count))
    starts, stops = (np.clip(x + first, 0, extent).astype(INT64) for x in (np.floor(edges[:-1]), np.ceil(edges[1:])))
    return {n: slice(starts[n], stops[n]) for n in range(count) if starts[n] < stops[n]}


@defines("RoiAlign")
class RoiAlign(Operator):
    def may_fold(self, *inputs: Node) -> bool:
        """Runtimes differ on `max` and before opset 16, and only a ratio bounds the work."""
        return super().may_fold(*inputs) and self.opset >= 16 and self["mode"] == "avg" and self["sampling_ratio"] > 0

    def effort(self, node: Node) -> int:
        return int(super().effort(node) * self["sampling_ratio"] ** 2)

    def evaluate(self, x: Array, regions: Array, images: Array) -> Any:
        shape, dtype = self._result_shape(x, regions, images), np.promote_types(x.dtype, np.float32)
        if regions.shape != (len(images), 4):
            raise ValueError("it needs four coordinates and one batch index for each region")
        check_batch_indices(images, x)
        result = np.zeros(dims.evaluate_all(shape, {}), dtype)
        if result.size and x.size:
            align_regions(np.ascontiguousarray(x, dtype), regions, images, result, *self._settings)
        return result.astype(x.dtype, copy=False)

    def lower(self, s: LoweringContext, x: Tensor, regions: Tensor, images: Tensor) -> Tensor:
        result = TensorType(x.dtype, self._result_shape(x, regions, images))
        operands = x, s.conform(regions, (images.shape[0], 4)), images
        return call_dense(s, align_regions, operands, [result], *self._settings)[0]

    def _result_shape(self, x: Array | Tensor, regions: Array | Tensor, images: Array | Tensor) -> Shape:
        bins = self["output_height"], self["output_width"]
        if (x.ndim, regions.ndim, images.ndim) != (4, 2, 1):
            raise ValueError("it needs a batch of images, a matrix of regions, and a vector of batch indices")
        if self["mode"] not in ("avg", "max") or min(bins) < 1:
            raise ValueError("its mode must be avg or max, and its output's extents positive")
        return images.shape[0], x.shape[1], *bins

    @property
    def _settings(self) -> tuple[float, int, bool, bool]:
        is_half_pixel = self["coordinate_transformation_mode"] == "half_pixel"
        return self["spatial_scale"], self["sampling_ratio"], is_half_pixel, self["mode"] == "max"


@defines("ImageDecoder")
class Unbounded(Operator):
    """An op that is never folded: its values decide how long it takes, and its results vary between runtimes."""

    def may_fold(self, *inputs: Node) -> bool:
        return False
