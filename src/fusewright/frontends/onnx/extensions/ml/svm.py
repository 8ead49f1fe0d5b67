"""Support vector machines, as libsvm defines them."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

import numpy as np

from fusewright.frontends.onnx.extensions.ml.base import MlOperator, as_matrix, as_rows, dot_products, with_features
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
from fusewright.ops.comparison import where
from fusewright.ops.joining import take
from fusewright.ops.loops import while_loop
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.nn.linear import squared_distances
from fusewright.ops.tensor import Numeric, Tensor, as_tensor
from fusewright.ops.transcendental import expit
from fusewright.ops.views import broadcast_to

_DEFAULTS = {"post_transform": "NONE", "kernel_type": "LINEAR", "n_supports": 0, "one_class": 0}
_LEAST_PROBABILITY, _TOLERANCE, _MOST_SWEEPS = 1e-7, 0.005, 100


class _Machine(NamedTuple):
    """Without support vectors, the coefficients apply to the features themselves."""

    kernel: str
    settings: list[float]
    vectors: Array | None
    coefficients: Array
    """A row for each score."""
    rho: Array

    @classmethod
    def of(cls, op: MlOperator[Any], count: int, coefficients: Array, rho: Array) -> _Machine:
        settings = op.floats("kernel_params").tolist() or [0, 0, 0]
        if len(settings) != 3 or len(rho) not in (1, len(coefficients)):
            raise ValueError("its kernel_params or its rho have the wrong length")
        vectors = as_matrix(op.floats("support_vectors"), count, "support_vectors") if count else None
        return cls(op.choice("kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID")), settings, vectors, coefficients, rho)

    def scores(self, s: LoweringContext, rows: Tensor) -> Numeric:
        if self.vectors is None:
            return dot_products(s, rows, self.coefficients) + self.rho
        # In doubles, since the terms of two classes mostly cancel.
        sums = dot_products(s, self._similarities(s, rows, self.vectors), self.coefficients.astype(np.float64))
        return (sums + self.rho).astype(np.float32)

    def _similarities(self, s: LoweringContext, rows: Tensor, vectors: Array) -> Numeric:
        gamma, offset, degree = self.settings
        if self.kernel == "RBF":
            rows = with_features(s, rows, vectors.shape[1]).astype(np.float32)
            return np.exp(-gamma * squared_distances(rows, as_tensor(vectors)))
        products = dot_products(s, rows, vectors)
        if self.kernel == "LINEAR":
            return products
        shifted = gamma * products + offset
        if self.kernel == "SIGMOID":
            return np.tanh(shifted)
        return shifted * shifted * shifted if degree == 3 else shifted**degree


@extends("SVMRegressor")
class SvmRegressor(Regressor[_Machine]):
    """ONNX Runtime applies no post transform."""

    default_values: ClassVar = _DEFAULTS
    columns = 1

    def parse(self) -> _Machine:
        count, coefficients = self.number("n_supports"), as_matrix(self.floats("coefficients"), 1, "coefficients")
        if count and coefficients.size != count:
            raise ValueError(f"it has {coefficients.size} coefficients for {count} support vectors")
        return _Machine.of(self, count, coefficients, self.floats("rho")[:1])

    def lower(self, s: LoweringContext, x: Tensor) -> Numeric:
        scores = self.parameters.scores(s, as_rows(x))
        return where(scores > 0, 1, -1) if self["one_class"] else scores


@extends("SVMClassifier")
class SvmClassifier(Classifier[_Machine]):
    """With support vectors, it has a score for each pair of classes, and the pairs vote."""

    default_values: ClassVar = _DEFAULTS

    def parse(self) -> _Machine:
        counts, classes = self.array("vectors_per_class", np.int64), len(self.labels)
        coefficients, rho = self.floats("coefficients"), self.floats("rho")
        self.choice("post_transform", POST_TRANSFORMS)
        if not counts.any():
            return _Machine.of(self, 0, as_matrix(coefficients, classes, "coefficients"), rho[:1])
        coefficients = as_matrix(coefficients, classes - 1, "coefficients")
        if len(counts) != classes or counts.min() < 0 or sum(counts.tolist()) != coefficients.shape[1]:
            raise ValueError("its vectors_per_class do not fit its classes and coefficients")
        first, second = np.triu_indices(classes, 1)
        if len(rho) != len(first) or {len(self.floats(x)) for x in ("prob_a", "prob_b")} not in ({0}, {len(first)}):
            raise ValueError("its rho, prob_a and prob_b must have a value for each pair of classes")
        owners = np.repeat(np.arange(classes), counts)
        of_second = np.where(owners == second[:, None], coefficients[first], 0)
        by_pair = np.where(owners == first[:, None], coefficients[second - 1], of_second)
        return _Machine.of(self, len(owners), by_pair, rho)

    @property
    def columns(self) -> int:
        classes = len(self.labels)
        return classes if self.floats("prob_a").size else max(len(self.parameters.coefficients), classes)

    def classify(self, s: LoweringContext, rows: Tensor) -> tuple[Numeric, Numeric]:
        scores, name, classes = self.parameters.scores(s, rows), self["post_transform"], len(self.labels)
        if self.parameters.vectors is None:
            return self.label_at(self._best_hyperplane(scores)), transformed(scores, name)
        winners = where(scores > 0, *(each.astype(np.int32) for each in np.triu_indices(classes, 1)))
        votes = as_tensor(winners[:, None] == np.arange(classes, dtype=np.int32)[:, None]).sum(2, dtype=np.int32)
        labels = self.label_at(votes.argmax(1))
        if self.floats("prob_a").size:
            odds = expit(-(scores * self.floats("prob_a") + self.floats("prob_b")))  # Platt scaling
            return labels, transformed(_coupled(odds.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY), classes), name)
        return labels, both_classes(scores, name, name != "NONE") if classes == 2 else transformed(scores, name)

    def _best_hyperplane(self, scores: Numeric) -> Numeric:
        """Of two classes, ONNX Runtime takes the second whenever either score is high."""
        if len(self.labels) != 2 or self.floats("prob_a").size:
            return first_best(scores)
        is_high = scores.max(1) >= 0.5 if (self.parameters.coefficients >= 0).all() else scores.max(1) > 0
        return where(is_high, 1, first_best(scores))


def _coupled(pairwise: Tensor, classes: int) -> Tensor:
    """Each class's probability, from that of the first of each pair, by the second method of Wu, Lin and Weng.

    It minimizes `p Q p` one coordinate at a time. It stops as early as libsvm does, which shows in the third digit.
    """
    each, pairs = np.arange(classes), np.zeros((classes, classes), np.int64)
    pairs[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    of_pair, is_own = take(pairwise, pairs + pairs.T, axis=1), each[:, None] == each
    wins = where(each[:, None] < each, of_pair, 1 - of_pair)
    losses = where(each[:, None] < each, 1 - of_pair, of_pair)
    diagonal = where(is_own, 0, losses * losses).sum(2)
    q = where(is_own, diagonal[:, None], 0 - wins * losses)

    def step(_: Tensor, count: Numeric, is_done: Numeric, p: Numeric, qp: Numeric) -> list[Tensor]:
        own, pqp = count % classes, (p * qp).sum(1)
        is_done = where(own == 0, abs(qp - pqp[:, None]).max(1) < _TOLERANCE / classes, is_done) | np.isnan(pqp)
        change = where(is_done, 0, (pqp - take(qp, own, axis=1)) / take(diagonal, own, axis=1))[:, None]
        p, qp = where(own == each, p + change, p), qp + change * take(q, own, axis=1)
        goes_on = (count + 1 < _MOST_SWEEPS * classes) & ~is_done.all()
        return [goes_on, count + 1, is_done, p / (1 + change), qp / (1 + change)]

    uniform = broadcast_to(as_tensor(np.float32(1 / classes)), diagonal.shape)
    unfinished = broadcast_to(as_tensor(False), diagonal.shape[:1])
    start = as_tensor(True), as_tensor(0), unfinished, uniform, (q * np.float32(1 / classes)).sum(2)
    return while_loop("coupling", step, *start)[3]
