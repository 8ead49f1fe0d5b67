"""From a model's scores to its results: post transforms, and the base classes of classifiers and regressors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.attributes import Attribute
from fusewright.frontends.onnx.extensions.ml.base import FLOAT32, STRING, MlOperator, P, as_rows, count_of_rows
from fusewright.frontends.onnx.extensions.ml.encoders import CategoryMapper
from fusewright.frontends.onnx.interpreter import interpret
from fusewright.frontends.onnx.nodes import Part, Placeholder
from fusewright.frontends.onnx.ops.common import DefinedByLowering
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ir.types import Array, DType, TensorType
from fusewright.ops.comparison import where
from fusewright.ops.joining import concatenate, take
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.nn.activations import softmax
from fusewright.ops.tensor import Numeric, Tensor, as_tensor
from fusewright.ops.transcendental import expit
from fusewright.symbolic.dims import Shape


def _softmax_of_nonzeros(x: Numeric) -> Numeric:
    largest = x.max(1, keepdims=True)
    powers = np.where(abs(x) > 1e-7, np.exp(x - largest), x * np.exp(-largest))
    return powers / powers.sum(1, keepdims=True)


def _probit(p: Numeric) -> Numeric:
    """By Winitzki's approximation of the inverse error function, which is good to three digits."""
    x, a = 2 * p - 1, 0.147
    logarithm = np.log((1 - x) * (1 + x))
    middle = 2 / (3.14159 * a) + 0.5 * logarithm
    magnitude = math.sqrt(2) * np.sqrt(np.sqrt(middle * middle - 1 / a * logarithm) - middle)
    return np.where(x < 0, -magnitude, magnitude)


POST_TRANSFORMS: dict[str, Callable[[Numeric], Numeric]] = {
    "NONE": lambda x: x,
    "SOFTMAX": lambda x: softmax(x, (1,)),
    "LOGISTIC": expit,
    "SOFTMAX_ZERO": _softmax_of_nonzeros,
    "PROBIT": _probit,
}


def transformed(scores: Tensor, name: str) -> Numeric:
    """A lone column is left as it is by all but the probit."""
    return POST_TRANSFORMS[name](scores) if scores.shape[1] != 1 or name == "PROBIT" else scores


def both_classes(score: Tensor, name: str, is_probability: bool) -> Numeric:
    """A binary classifier's two columns, from that of the positive class."""
    if name == "PROBIT":  # ONNX Runtime puts it first, and leaves the second column unwritten
        return concatenate(_probit(score), -_probit(score), axis=1)
    if name == "LOGISTIC":
        return concatenate(expit(-score), expit(score), axis=1)
    return concatenate(1 - score if is_probability else 0 - score, score, axis=1)


def first_best(scores: Numeric) -> Numeric:
    """The column that a scan with `>` settles on, so a NaN counts only if it comes first."""
    best = where(np.isnan(scores), -np.inf, scores).argmax(1)
    return where(np.isnan(scores[:, 0]), 0, best)


class Regressor(DefinedByLowering, MlOperator[P]):
    default_values: ClassVar = {"post_transform": "NONE"}

    @property
    def columns(self) -> int:
        raise NotImplementedError

    def shape(self, *inputs: Node) -> Shape:
        return count_of_rows(inputs[0].shape), self.columns


class Classifier(Regressor[P]):
    """Gives a label and a row of scores for each row."""

    gives = 2
    integer_labels: ClassVar[str] = "classlabels_ints"

    @property
    def labels(self) -> Array:
        return self.either(self.integer_labels, "classlabels_strings")

    def classify(self, s: LoweringContext, rows: Tensor) -> tuple[Numeric, Numeric]:
        """The labels, which are integers, and the scores."""
        raise NotImplementedError

    def label_at(self, places: Numeric) -> Tensor:
        labels, places = self.labels, places.astype(facts.INT64)
        return places if np.array_equal(labels, range(len(labels))) else take(as_tensor(labels), places, axis=0)

    def dtype(self, *inputs: Node) -> DType:
        return np.dtype(self.labels.dtype)

    def types(self, *inputs: Node) -> list[TensorType]:
        shape = self.shape(*inputs)
        return [TensorType(self.dtype(), shape[:1]), TensorType(FLOAT32, shape)][: len(self.outputs)]

    def lower(self, s: LoweringContext, x: Tensor) -> Sequence[Tensor]:
        return self.classify(s, as_rows(x))

    def written_out(self, *inputs: Node) -> Sequence[Node] | None:
        """Kernels hold no strings, so they give the place of a label, which is then looked up."""
        if self.refusal or self.dtype() != STRING:
            return None
        places = list(range(len(self.labels)))
        numbered = self.on(*inputs, **{"classlabels_strings": None, self.integer_labels: places})
        label, *scores = [Node(Part(n), numbered) for n in range(2)] if len(self.outputs) > 1 else [numbered]
        given = {"cats_int64s": Attribute.of(places), "cats_strings": self.given["classlabels_strings"]}
        return [Node(CategoryMapper(self.dialect, "CategoryMapper", given, source=self.source), label), *scores]

    def evaluate(self, *arrays: Any) -> Any:
        x = Node(Placeholder("x", TensorType(arrays[0].dtype, arrays[0].shape)))
        if not (outputs := self.written_out(x)):
            return super().evaluate(*arrays)
        results = interpret(Graph((x,), tuple(outputs)), arrays)
        return tuple(results) if len(results) > 1 else results[0]
