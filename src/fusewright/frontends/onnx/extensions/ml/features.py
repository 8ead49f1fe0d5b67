"""Numeric preprocessing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from fusewright.frontends.onnx.extensions.ml.base import (
    FLOAT32,
    MlOperator,
    as_rows,
    count_of_rows,
    require_equal_lengths,
    with_features,
)
from fusewright.frontends.onnx.facts import INT64
from fusewright.frontends.onnx.operator import extends
from fusewright.frontends.onnx.ops.common import DefinedByLowering, SameShape
from fusewright.ir.node import Node
from fusewright.ir.types import Array, DType
from fusewright.ops.comparison import where
from fusewright.ops.joining import concatenate, take
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.nn.normalization import norm
from fusewright.ops.tensor import Numeric, Tensor, as_tensor
from fusewright.ops.views import broadcast_to
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Shape

_NORMS: dict[str, Callable[[Numeric], Numeric]] = {
    "MAX": lambda x: where(np.isnan(x), np.finfo(np.float32).min, x).max(1, keepdims=True),  # with its sign
    "L1": lambda x: norm(x, (1,), 1),
    "L2": lambda x: norm(x, (1,), 2),
}


def _by_features(s: LoweringContext, x: Tensor) -> Tensor:
    """As a matrix whose rows are as long as the second axis, whatever axes follow that."""
    return as_rows(x) if x.ndim < 3 else s.reshape(x, (x.shape[0] * dims.product(x.shape[2:]), x.shape[1]))


@extends("Scaler")
class Scaler(DefinedByLowering, SameShape, MlOperator[tuple[Array, Array]]):
    def parse(self) -> tuple[Array, Array]:
        offset, scale = self.floats("offset"), self.floats("scale")
        require_equal_lengths("offset and scale", [offset, scale])
        if not scale.size:
            raise ValueError("it has no scale")
        return offset, scale

    def lower(self, s: LoweringContext, x: Tensor) -> Tensor:
        (offset, scale), rows = self.parameters, _by_features(s, x if x.dtype.kind == "f" else x.astype(FLOAT32))
        rows = rows if len(scale) == 1 else with_features(s, rows, len(scale))
        return s.reshape((rows - offset) * scale, x.shape)


@extends("Imputer")
class Imputer(DefinedByLowering, SameShape, MlOperator[tuple[Array, Any]]):
    default_values: ClassVar = {"replaced_value_float": 0.0, "replaced_value_int64": 0}

    def parse(self) -> tuple[Array, Any]:
        floats, integers = self.floats("imputed_value_floats"), self.array("imputed_value_int64s", INT64)
        if bool(floats.size) == bool(integers.size):
            raise ValueError("it needs either imputed_value_floats or imputed_value_int64s")
        if floats.size:
            return floats, self.number("replaced_value_float", FLOAT32)
        return integers, self.number("replaced_value_int64")

    def dtype(self, *inputs: Node) -> DType:
        return inputs[0].dtype

    def lower(self, s: LoweringContext, x: Tensor) -> Tensor:
        (values, replaced), rows = self.parameters, _by_features(s, x)
        if values.dtype.kind != x.dtype.kind:
            raise ValueError(f"it has no values to impute for {x.dtype}")
        if len(values) > 1 and s.is_equal(rows.shape[1], len(values)):
            rows = with_features(s, rows, len(values))
        else:
            values = values[:1]
        is_missing = np.isnan(rows) if np.isnan(replaced) else rows == replaced
        return s.reshape(where(is_missing, values.astype(x.dtype), rows), x.shape)


@extends("Normalizer")
class Normalizer(DefinedByLowering, SameShape, MlOperator[str]):
    default_values: ClassVar = {"norm": "MAX"}

    def parse(self) -> str:
        return str(self.choice("norm", _NORMS))

    def lower(self, s: LoweringContext, x: Tensor) -> Tensor:
        rows = as_rows(x).astype(FLOAT32)
        length = _NORMS[self.parameters](rows)
        return s.reshape(where(length == 0, rows, rows / length), x.shape)


@extends("Binarizer")
class Binarizer(DefinedByLowering, SameShape, MlOperator[float]):
    default_values: ClassVar = {"threshold": 0.0}

    def parse(self) -> float:
        return float(self.number("threshold", FLOAT32))

    def dtype(self, *inputs: Node) -> DType:
        return inputs[0].dtype

    def lower(self, s: LoweringContext, x: Tensor) -> Tensor:
        return as_tensor(x > self.parameters)


@extends("ArrayFeatureExtractor")
class ArrayFeatureExtractor(MlOperator[None]):
    """Takes from the last axis. The indices are flattened, and a vector gives one row."""

    takes = range(2, 3)
    is_quick = only_moves = True

    def parse(self) -> None:
        return None

    def dtype(self, *inputs: Node) -> DType:
        return inputs[0].dtype

    def shape(self, *inputs: Node) -> Shape:
        return *(inputs[0].shape[:-1] or (1,)), dims.product(inputs[1].shape)

    def evaluate(self, x: Array, indices: Array) -> Any:
        if indices.size and not 0 <= indices.min() <= indices.max() < x.shape[-1]:
            raise ValueError(f"an index is out of range: it must be from 0 to {x.shape[-1] - 1}")
        return np.atleast_2d(x).take(indices.ravel(), -1)

    def lower(self, s: LoweringContext, x: Tensor, indices: Tensor) -> Tensor:
        s.check_range("index", indices, 0, x.shape[-1] - 1)
        return take(x[None] if x.ndim == 1 else x, s.reshape(indices, [dims.product(indices.shape)]), axis=-1)


@extends("FeatureVectorizer")
class FeatureVectorizer(DefinedByLowering, MlOperator[list[int]]):
    """Joins the rows of its inputs, each cut or filled with zeros to its stated length."""

    takes = range(1, 1 << 31)

    def parse(self) -> list[int]:
        lengths: list[int] = self.array("inputdimensions", INT64).tolist()
        if not any(lengths) or min(lengths) < 0:
            raise ValueError(f"it cannot have the inputdimensions {lengths}")
        return lengths

    def shape(self, *inputs: Node) -> Shape:
        return count_of_rows(inputs[0].shape), sum(self.parameters)

    def lower(self, s: LoweringContext, *inputs: Tensor) -> Tensor:
        if len(inputs) != len(self.parameters) or not all(x is not None and x.ndim for x in inputs):
            raise ValueError(f"it needs {len(self.parameters)} inputs, each with an axis")
        count, parts = count_of_rows(inputs[0].shape), list[Tensor]()
        for x, length in zip(inputs, self.parameters, strict=True):
            rows = s.reshape(x, (count, dims.product(x.shape[x.ndim > 1 :]))).astype(FLOAT32)
            kept = length if s.is_at_least(rows.shape[1], length) else s.sizes.pin(rows.shape[1])
            parts += [s.slice(rows, 1, 0, kept), broadcast_to(as_tensor(np.float32(0)), (count, length - kept))]
        return concatenate(*(each for each in parts if each.shape[1] != 0), axis=1)
