"""The ops that old opsets had on trial, and those that the standard took up after ONNX Runtime had them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from fusewright.frontends.onnx.extensions import MICROSOFT
from fusewright.frontends.onnx.extensions.fused.base import FusedOp
from fusewright.frontends.onnx.operator import Dialect, Extension, Operator, class_of, extends
from fusewright.frontends.onnx.ops.slicing import Slice
from fusewright.ir.node import Node
from fusewright.ir.types import TensorType
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.nn import activations
from fusewright.ops.nn.normalization import mean
from fusewright.ops.tensor import Numeric, Tensor, as_tensor
from fusewright.symbolic.dims import Dim, Shape

EXPERIMENTAL_FORMULAS: dict[str, Callable[..., Numeric]] = {
    "Affine": activations.affine,
    "ParametricSoftplus": activations.parametric_softplus,
    "Scale": lambda x, scale: x * scale,
    "ScaledTanh": activations.scaled_tanh,
    "ThresholdedRelu": activations.thresholded_relu,
}
"""What each op computes. Keywords are its attributes."""


class Experimental(FusedOp):
    domain = ""


@extends(" ".join(EXPERIMENTAL_FORMULAS))
class ExperimentalPointwise(Experimental):
    _SETTINGS: ClassVar[dict[str, dict[str, float | None]]] = {  # None is for one that has no default
        "Affine": {"alpha": 1.0, "beta": 0.0},
        "ParametricSoftplus": {"alpha": None, "beta": None},
        "Scale": {"scale": 1.0},
        "ScaledTanh": {"alpha": None, "beta": None},
        "ThresholdedRelu": {"alpha": 1.0},
    }

    @property
    def defaults(self) -> Mapping[str, Any]:
        return self._SETTINGS[self.op_type]

    @property
    def refusal(self) -> str | None:
        return next((f"without its {name}" for name in self.defaults if self[name] is None), None)

    def lower(self, s: LoweringContext, x: Tensor) -> Numeric:
        return EXPERIMENTAL_FORMULAS[self.op_type](x, **{name: self[name] for name in self.defaults})


@extends("ImageScaler")
class ImageScaler(Experimental):
    default_values: ClassVar[dict[str, Any]] = {"scale": 1.0}

    def lower(self, s: LoweringContext, x: Tensor) -> Tensor:
        return s.with_bias(x * self["scale"], as_tensor(np.array(self["bias"], x.dtype)) if self["bias"] else None)


@extends("MeanVarianceNormalization")
class EarlyMeanVarianceNormalization(Experimental):
    """As ONNX Runtime computes it, the statistics are those of the whole batch."""

    default_values: ClassVar[dict[str, Any]] = {"normalize_variance": 1}

    def lower(self, s: LoweringContext, x: Tensor) -> Numeric:
        axes = tuple(axis for axis in range(x.ndim) if axis != 1 or self["across_channels"])
        deviation = x - mean(x, axes)
        return deviation / np.sqrt(mean(deviation * deviation, axes)) if self["normalize_variance"] else deviation


@extends("Crop")
class Crop(Experimental):
    """`border` is what it takes from the left, top, right and bottom. A `scale` is the height and width that remain."""

    required = ("border",)

    def _spans(self, shape: Shape) -> list[tuple[int, Dim]]:
        (left, top, right, bottom), (_, _, height, width) = self["border"], shape
        return list(zip((top, left), self["scale"] or (height - top - bottom, width - left - right), strict=True))

    def shape(self, *inputs: Node) -> Shape:
        return *inputs[0].shape[:2], *(length for _, length in self._spans(inputs[0].shape))

    def lower(self, s: LoweringContext, x: Tensor) -> Tensor:
        shown = s.shown(x.shape)
        for axis, (start, length) in enumerate(self._spans(x.shape), start=2):
            if start < 0 or not (s.is_at_least(length, 0) and s.is_at_least(x.shape[axis], start + length)):
                raise ValueError(f"what it keeps does not lie within the shape {shown}")
            x = s.slice(x, axis, start, length)
        return x


class Precursor(Extension):
    """An op that means what a standard one does in the opset that took it up."""

    successor: ClassVar[tuple[str, int]]
    """Its name and that opset."""

    @functools.cached_property
    def _standard(self) -> Operator:
        name, opset = self.successor
        return class_of(name)(Dialect(opset), name, self.given)

    @property
    def refusal(self) -> str | None:
        return self._standard.refusal

    def types(self, *inputs: Node) -> list[TensorType]:
        return [self._standard.infer(*inputs)]

    def evaluate(self, *arrays: Any) -> Any:
        return self._standard.evaluate(*arrays)

    def lower(self, s: LoweringContext, *inputs: Any) -> Any:
        return self._standard.lower(s, *inputs)


@extends("DynamicSlice")
class DynamicSlice(Precursor):
    successor, takes = ("Slice", 10), range(3, 5)
    only_moves, sizes_at, settings_at = True, Slice.sizes_at, Slice.settings_at


@extends("GatherND")
class EarlyGatherND(Precursor):
    domain, successor, takes = MICROSOFT, ("GatherND", 11), range(2, 3)
    only_moves = takes_empty = True


@extends("GridSample")
class EarlyGridSample(Precursor):
    domain, successor, takes = MICROSOFT, ("GridSample", 16), range(2, 3)


@extends("Trilu")
class EarlyTrilu(Precursor):
    domain, successor, takes = MICROSOFT, ("Trilu", 14), range(1, 3)
    only_moves = True
