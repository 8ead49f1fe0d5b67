"""Linear models."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

import numpy as np

from fusewright.frontends.onnx.extensions.ml.base import as_matrix, as_rows, dot_products
from fusewright.frontends.onnx.extensions.ml.scores import (
    POST_TRANSFORMS,
    Classifier,
    Regressor,
    both_classes,
    first_best,
    transformed,
)
from fusewright.frontends.onnx.operator import extends
from fusewright.ir.types import Array
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.tensor import Numeric, Tensor


class _Hyperplanes(NamedTuple):
    coefficients: Array
    intercepts: Array
    post_transform: str

    def scores(self, s: LoweringContext, rows: Tensor) -> Numeric:
        return dot_products(s, rows, self.coefficients) + self.intercepts


@extends("LinearRegressor")
class LinearRegressor(Regressor[_Hyperplanes]):
    default_values: ClassVar = {"post_transform": "NONE", "targets": 1}

    def parse(self) -> _Hyperplanes:
        coefficients = as_matrix(self.floats("coefficients"), self.columns, "coefficients")
        if len(intercepts := self.floats("intercepts")) != self.columns:
            intercepts = np.zeros(self.columns, np.float32)
        return _Hyperplanes(coefficients, intercepts, self.choice("post_transform", POST_TRANSFORMS))

    @property
    def columns(self) -> int:
        return int(self.number("targets"))

    def lower(self, s: LoweringContext, x: Tensor) -> Numeric:
        return transformed(self.parameters.scores(s, as_rows(x)), self.parameters.post_transform)


@extends("LinearClassifier")
class LinearClassifier(Classifier[_Hyperplanes]):
    """A binary one may have a single hyperplane."""

    def parse(self) -> _Hyperplanes:
        intercepts, classes = self.floats("intercepts"), len(self.labels)
        if classes < 2 or (len(intercepts) != classes and (len(intercepts), classes) != (1, 2)):
            raise ValueError(f"it has {len(intercepts)} intercepts for {classes} classes")
        coefficients = as_matrix(self.floats("coefficients"), len(intercepts), "coefficients")
        return _Hyperplanes(coefficients, intercepts, self.choice("post_transform", POST_TRANSFORMS))

    @property
    def columns(self) -> int:
        return len(self.labels)

    def classify(self, s: LoweringContext, rows: Tensor) -> tuple[Numeric, Numeric]:
        scores, name = self.parameters.scores(s, rows), self.parameters.post_transform
        if scores.shape[1] != 1:
            return self.label_at(first_best(scores)), transformed(scores, name)
        return self.label_at(scores[:, 0] > 0), both_classes(scores, name, is_probability=True)
