"""What the ops of `ai.onnx.ml` share. Their parameters are attributes, which are parsed once and may be malformed."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.extensions import ML
from fusewright.frontends.onnx.operator import DOES_NOT_FIT, Extension
from fusewright.ir.node import Node
from fusewright.ir.types import Array, DType, TensorType
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.nn.linear import matmul, prepare_matrix
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.symbolic.dims import Dim, Shape

if TYPE_CHECKING:
    from fusewright.frontends.onnx.io.source import SourceNode

P = TypeVar("P")

FLOAT32, STRING = np.dtype(np.float32), np.dtype(object)


class MlOperator(Extension, Generic[P]):
    domain = ML
    gives: ClassVar[int] = 1
    """How many outputs it may have."""

    @classmethod
    def fits(cls, source: SourceNode) -> bool:
        return super().fits(source) and not any(each.name for each in source.outputs[cls.gives :])

    def parse(self) -> P:
        """Its attributes, in the form that it computes with. Raises ValueError, with the cause, if they are bad."""
        raise NotImplementedError

    @functools.cached_property
    def parameters(self) -> P:
        return self.parse()

    @property
    def refusal(self) -> str | None:
        try:
            _ = self.parameters
        except ValueError as error:
            return str(error)
        return None

    def dtype(self, *inputs: Node) -> DType:
        return FLOAT32

    def weaker_types(self, *inputs: Node) -> list[TensorType]:
        try:
            return [facts.Unranked(each) for each in (self.dtype(*inputs), FLOAT32)[: len(self.outputs)]]
        except DOES_NOT_FIT:
            return super().weaker_types(*inputs)

    # Attributes

    def array(self, name: str, dtype: DTypeLike | None = None) -> Array:
        """A list or a tensor, as a vector. One that is not given is empty."""
        try:
            return np.array(() if self[name] is None else self[name], dtype).ravel()
        except (ValueError, TypeError, OverflowError):
            raise ValueError(f"its attribute {name} cannot be read") from None

    def floats(self, name: str) -> Array:
        """Doubles come as a tensor, under a longer name."""
        wide = f"{name}_as_tensor"
        return self.array(wide) if wide in self.given else self.array(name, FLOAT32)

    def number(self, name: str, dtype: DTypeLike = facts.INT64) -> Any:
        if (values := self.array(name, dtype)).size != 1:
            raise ValueError(f"its attribute {name} must be one value")
        return values.item()

    def choice(self, name: str, choices: Collection[Any]) -> Any:
        if not isinstance(value := self[name], str | int) or value not in choices:
            raise ValueError(f"there is no {name} {value!r}")
        return value

    def either(self, integers: str, strings: str) -> Array:
        """The one of two attributes that is given."""
        found = [each for each in (self.array(integers, facts.INT64), self.array(strings, STRING)) if each.size]
        if len(found) != 1:
            raise ValueError(f"it needs either {integers} or {strings}")
        return found[0]


def require_equal_lengths(what: str, arrays: Sequence[Array]) -> None:
    if len(set(map(len, arrays))) > 1:
        raise ValueError(f"its {what} differ in length")


def count_of_rows(shape: Shape) -> Dim:
    """A vector is one row."""
    return 1 if len(shape) == 1 else shape[0]


def as_rows(x: Tensor) -> Tensor:
    if x.ndim not in (1, 2):
        raise ValueError(f"its input must have one or two axes, and not {x.ndim}")
    return x[None] if x.ndim == 1 else x


def with_features(s: LoweringContext, rows: Tensor, count: Dim) -> Tensor:
    if not s.is_equal(rows.shape[1], count):
        raise ValueError(f"it takes {s.shown((count,))[0]} features, and a row has {s.shown(rows.shape)[1]}")
    return s.conform(rows, (rows.shape[0], count))


def dot_products(s: LoweringContext, rows: Tensor, vectors: Array) -> Tensor:
    """Of each row with each vector, in the vectors' dtype."""
    rows = with_features(s, rows, vectors.shape[1]).astype(vectors.dtype)
    return matmul(s, rows, prepare_matrix(as_tensor(np.ascontiguousarray(vectors.T)), s.tile))


def as_matrix(values: Array, rows: int, noun: str) -> Array:
    if rows < 1 or not values.size or values.size % rows:
        raise ValueError(f"its {values.size} {noun} do not make {rows} rows")
    return values.reshape(rows, -1)
