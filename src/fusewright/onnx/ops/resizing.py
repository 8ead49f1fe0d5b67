"""Ops that resample a tensor to other extents."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.algebra.dims import Dim, Shape
from fusewright.ir.node import Node
from fusewright.onnx import facts
from fusewright.onnx.operator import (
    IN_PYTHON,
    Operator,
    axis_in,
    defines,
    optional,
)
from fusewright.onnx.ops.sampling import Sampling, Stretch, simplest_ratio
from fusewright.onnx.ops.views import extents_in
from fusewright.onnx.staging import NotLowered, Staging, empty

_PLAIN_MODES = (None, "align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
"""In the others, runtimes differ at the borders."""


@defines("Resize Upsample")
class Resize(Operator):
    sizes_at, settings_at = (3,), (1, 2)

    def shape(self, *inputs: Node) -> Shape:
        shape = list(inputs[0].shape)
        axes = [axis_in(axis, len(shape)) for axis in self["axes"] or range(len(shape))]
        extents = self._extents([shape[axis] for axis in axes], *inputs) or [facts.fresh() for _ in axes]
        for axis, extent in zip(axes, extents, strict=True):
            shape[axis] = extent
        return tuple(shape)

    def _extents(self, old: Sequence[Dim], *inputs: Node) -> Sequence[Dim] | None:
        sizes, scales = optional(inputs, 3), optional(inputs, 1 if self.opset < 11 else 2)
        if self["keep_aspect_ratio_policy"] not in (None, "stretch"):
            return None
        if sizes and facts.static_size(sizes.type) != 0:
            return extents_in(sizes)
        if self["coordinate_transformation_mode"] == "tf_crop_and_resize":  # runtimes differ on whether it counts
            return None
        factors = self["scales"] or (scales and scales.is_constant and scales.constant.tolist())
        return [_scaled(*each) for each in zip(old, factors, strict=True)] if factors else None

    def evaluate(self, *arrays: Any) -> Any:
        if self.opset >= 11:
            return super().evaluate(*arrays)
        scales = np.array(self["scales"], np.float32) if self.opset < 9 else arrays[1]
        if self["mode"] == "nearest" and (scales < 1).any():
            raise ValueError("this opset does not say which elements are dropped")
        later = self.in_opset(
            13, "Resize", scales=None, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )
        return later.evaluate(arrays[0], None, scales)

    def is_settled(self, operands: Sequence[Any], results: Sequence[Any]) -> bool:
        x, y = operands[0], results[0]
        if self["coordinate_transformation_mode"] not in _PLAIN_MODES:
            return False
        axes, scales = self["axes"] or range(x.ndim), self["scales"] or optional(operands, 1 if self.opset < 11 else 2)
        if scales is None or len(scales) == 0:
            scales = [y.shape[axis] / max(x.shape[axis], 1) for axis in axes]
        steps = [(float(scale), x.shape[axis], y.shape[axis]) for axis, scale in zip(axes, scales, strict=True)]
        if any(old == new and scale != 1 for scale, old, new in steps):  # some runtimes then copy the axis
            return False
        if self["mode"] == "nearest":
            return x.size > 0 and all(self._picks_clearly(scale, new) for scale, _, new in steps)
        return facts.is_float(x.dtype) and super().is_settled(operands, results)  # integers are rounded in many ways

    def _picks_clearly(self, scale: float, count: int) -> bool:
        """Whether no rounding error can decide which element is the nearest."""
        mode = self["coordinate_transformation_mode"] or "asymmetric"
        if (is_exact := (scale * 16).is_integer()) or mode == "align_corners":
            return is_exact
        halves = 2 * (np.arange(1, count) if mode == "asymmetric" else np.arange(count) + 0.5) / scale
        return bool((abs(halves - halves.round()) > 1e-3).all())

    def effort(self, node: Node) -> int:
        """It goes axis by axis, so it may pass through the larger extent of each."""
        shapes = (facts.shape_if_known(each) or () for each in (node.inputs[0].type, node.type))
        extents = [max(x if isinstance(x, int) else 1 for x in (*pair, 1)) for pair in zip(*shapes, strict=False)]
        return 256 * math.prod(extents) + IN_PYTHON * sum(extents)

    def lower(self, s: Staging, *inputs: Any) -> Any:
        x, transformation = inputs[0], self["coordinate_transformation_mode"] or "asymmetric"
        mode = "linear" if self["mode"] == "bilinear" else self["mode"]
        if self["antialias"] or transformation == "tf_crop_and_resize" or (mode != "nearest" and x.dtype.kind != "f"):
            raise NotLowered
        stretches = self._stretches(s, *inputs)
        if s.sizes.is_empty(tuple(each.new for each in stretches)):
            new = {each.axis: each.new for each in stretches}
            return empty(x.dtype, [new.get(axis, extent) for axis, extent in enumerate(x.shape)])
        for each in reversed(stretches):
            if s.is_equal(each.up, each.down):
                continue
            sampling = Sampling.of(s, each, transformation)
            if mode == "nearest":
                unstated = "floor" if s.is_at_least(each.up, each.down) else "ceil"
                x = sampling.nearest(x, self["nearest_mode"] or unstated)
            elif mode == "linear":
                x = sampling.linear(x)
            elif mode == "cubic":
                x = sampling.cubic(x, self["cubic_coeff_a"], bool(self["exclude_outside"]))
            else:
                raise ValueError(f"there is no mode {mode!r}")
        return x

    def _stretches(self, s: Staging, *inputs: Any) -> list[Stretch]:
        shape, sizes = inputs[0].shape, optional(inputs, 3)
        axes = [axis_in(axis, len(shape)) for axis in self["axes"] or range(len(shape))]
        if sizes is None or not sizes.size:
            scales = self["scales"] or optional(inputs, 1 if self.opset < 11 else 2)
            if scales is None or len(scales) != len(axes) or len(set(axes)) < len(axes):
                raise ValueError("it needs one scale or one size for each axis")
            ratios = zip(axes, map(simplest_ratio, scales), strict=True)
            return [Stretch(n, shape[n], shape[n] * up // down, up, down) for n, (up, down) in ratios]
        wanted = facts.sizes_in(sizes)
        if len(wanted) != len(axes) or len(set(axes)) < len(axes):
            raise ValueError("it needs one scale or one size for each axis")
        free = [Stretch.between(axis, shape[axis], new) for axis, new in zip(axes, wanted, strict=True)]
        if (policy := self["keep_aspect_ratio_policy"]) in (None, "stretch"):
            return free
        up, down = free[0].up, free[0].down
        for each in free[1:]:
            if s.is_at_least(up * each.down, each.up * down) == (policy == "not_larger"):
                up, down = each.up, each.down
        return [Stretch(x.axis, x.old, (2 * x.old * up + down) // (2 * down), up, down) for x in free]


def _scaled(extent: Dim, factor: float) -> Dim:
    """Runtimes multiply in float32 or in float64, so a product that is nearly whole may fall on either side."""
    if (factor * 16).is_integer():
        return extent * int(factor * 16) // 16
    if isinstance(extent, int) and 0.01 < extent * factor % 1 < 0.99:
        return int(extent * factor)
    return facts.some_function_of("resize", extent, factor)
