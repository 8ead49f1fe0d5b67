"""Ops that look categories up. From numbers to numbers they are kernels, and with strings they run on the host."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from fusewright.frontends.onnx.extensions import ML
from fusewright.frontends.onnx.extensions.ml.base import FLOAT32, STRING, MlOperator, require_equal_lengths
from fusewright.frontends.onnx.facts import INT64, UNKNOWN_DTYPE, NotKnown
from fusewright.frontends.onnx.operator import extends
from fusewright.frontends.onnx.ops.common import SameShape
from fusewright.ir.node import Node
from fusewright.ir.types import Array, DType
from fusewright.ops.comparison import where
from fusewright.ops.joining import take
from fusewright.ops.lowering import LoweringContext, NotLowered
from fusewright.ops.tensor import Numeric, Tensor, as_tensor
from fusewright.symbolic.dims import Shape

_DEFAULTS = {"default_int64": -1, "default_float": -0.0, "default_string": "_Unused"}
_KINDS = {"int64": INT64, "float": FLOAT32, "string": STRING}


class _Pairs:
    """A function given by pairs, of which the first with each key counts. NaN is a key like any other."""

    def __init__(self, keys: Array, values: Array, default: Any) -> None:
        require_equal_lengths("keys and values", [keys, values])
        self.keys, self.values, self._default = keys, values, np.array(default, values.dtype)
        is_nan = keys != keys
        self._of_nan = values[is_nan][0] if is_nan.any() else None

    @functools.cached_property
    def _by_key(self) -> dict[Any, Any]:
        return dict(zip(self.keys[::-1].tolist(), self.values[::-1].tolist(), strict=True))

    def on_array(self, x: Array) -> Array:
        self._require_kind(x.dtype)
        found = map(self._by_key.get, x.ravel().tolist(), itertools.repeat(self._default.item()))
        result = np.fromiter(found, self.values.dtype, x.size).reshape(x.shape)
        if self._of_nan is not None:
            result[x != x] = self._of_nan
        return result

    def on_tensor(self, x: Numeric) -> Tensor:
        """By a binary search without branches."""
        self._require_kind(x.dtype)
        keys, firsts = np.unique(self.keys, return_index=True)  # with NaN last
        table, place, left = as_tensor(keys), as_tensor(0), len(keys)
        while half := left // 2:
            place, left = where(take(table, place + half, axis=0) <= x, place + half, place), left - half
        found = take(as_tensor(self.values[firsts]), place, axis=0)
        result = where(take(table, place, axis=0) == x, found, self._default)
        return result if self._of_nan is None else where(np.isnan(x), self._of_nan, result)

    def _require_kind(self, dtype: DType) -> None:
        if dtype.kind != self.keys.dtype.kind:
            raise ValueError(f"its keys are {self.keys.dtype}, and its input is {dtype}")


@extends("CategoryMapper")
class CategoryMapper(SameShape, MlOperator[Sequence[_Pairs]]):
    """It goes either way between strings and integers. Of equal keys, the last counts."""

    default_values: ClassVar = _DEFAULTS

    def parse(self) -> Sequence[_Pairs]:
        return self._both_ways(self.array("cats_strings", STRING), self.array("cats_int64s", INT64))

    def _both_ways(self, strings: Array, integers: Array) -> Sequence[_Pairs]:
        to_integers = _Pairs(strings[::-1], integers[::-1], self.number("default_int64"))
        return to_integers, _Pairs(integers[::-1], strings[::-1], self.number("default_string", STRING))

    def _lookup(self, dtype: DType) -> _Pairs:
        if len(self.parameters) > 1 and dtype == UNKNOWN_DTYPE:
            raise NotKnown
        return self.parameters[0 if dtype == STRING else -1]

    def dtype(self, *inputs: Node) -> DType:
        return np.dtype(self._lookup(inputs[0].dtype).values.dtype)

    def evaluate(self, x: Array) -> Any:
        return self._lookup(x.dtype).on_array(x)


@extends("LabelEncoder")
class LabelEncoder(CategoryMapper):
    """In opset 1 it numbers a list of strings."""

    def parse(self) -> Sequence[_Pairs]:
        if "classes_strings" in self.given:
            classes = self.array("classes_strings", STRING)
            return self._both_ways(classes, np.arange(len(classes), dtype=INT64))
        keys, values = self._listed("keys"), self._listed("values")
        kind = {"f": "float", "O": "string"}.get(values.dtype.kind, "int64")
        default = self.number("default_tensor" if "default_tensor" in self.given else f"default_{kind}", values.dtype)
        if self.dialect.imports.get(ML, 4) < 4 and len(keys) == len(values):  # ONNX Runtime then finds no NaN
            values[keys != keys] = default
        return [_Pairs(keys, values, default)]

    def _listed(self, what: str) -> Array:
        forms: dict[str, Any] = {f"{what}_{kind}s": dtype for kind, dtype in _KINDS.items()} | {f"{what}_tensor": None}
        found = [values for name, dtype in forms.items() if (values := self.array(name, dtype)).size]
        if len(found) != 1:
            raise ValueError(f"it needs one list of {what}")
        return found[0]

    def lower(self, s: LoweringContext, x: Tensor) -> Tensor:
        if (lookup := self._lookup(x.dtype)).values.dtype == STRING:
            raise NotLowered
        return lookup.on_tensor(x)


@extends("OneHotEncoder")
class OneHotEncoder(MlOperator[_Pairs]):
    """Floats are truncated. A category that is not listed gives zeros, or an error."""

    default_values: ClassVar = {"zeros": 1}
    _UNLISTED: ClassVar = "a value is none of its categories, and zeros is 0"

    def parse(self) -> _Pairs:
        categories = self.either("cats_int64s", "cats_strings")
        return _Pairs(categories[::-1], np.arange(len(categories), dtype=np.int32)[::-1], -1)

    def shape(self, *inputs: Node) -> Shape:
        return *inputs[0].shape, len(self.parameters.keys)

    def evaluate(self, x: Array) -> Any:
        places = self.parameters.on_array(_as_category(x))
        if not self["zeros"] and (places < 0).any():
            raise ValueError(self._UNLISTED)
        return (places[..., None] == self.parameters.values[::-1]).astype(FLOAT32)

    def lower(self, s: LoweringContext, x: Tensor) -> Tensor:
        places = self.parameters.on_tensor(_as_category(x))
        if not self["zeros"]:
            s.require(places.min() >= 0, self._UNLISTED)
        return as_tensor(places[..., None] == self.parameters.values[::-1])


def _as_category(x: Numeric) -> Numeric:
    """Processors differ in what they make of a float that no integer holds."""
    return np.where(abs(x) < 2.0**63, x, -(2.0**63)).astype(INT64) if x.dtype.kind == "f" else x
