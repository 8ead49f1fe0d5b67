"""Ops that take or give dicts, on the host."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.extensions.ml.base import FLOAT32, STRING, MlOperator
from fusewright.frontends.onnx.facts import INT64, NotKnown
from fusewright.frontends.onnx.operator import extends
from fusewright.ir.node import Node
from fusewright.ir.types import Array, DType, TensorType
from fusewright.symbolic.dims import Shape

_LEADING_INTEGER = re.compile(r"\s*[-+]?\d+")
_CASTS: dict[str, DType] = {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": STRING}


@extends("ZipMap")
class ZipMap(MlOperator[tuple[list[Any], Array | None, int]]):
    """Gives a dict for each row, with its labels sorted as in ONNX Runtime."""

    def parse(self) -> tuple[list[Any], Array | None, int]:
        """The keys, their columns unless those are in order, and the number of labels."""
        labels = self.either("classlabels_int64s", "classlabels_strings").tolist()
        keys, columns = zip(*sorted(dict(zip(labels, itertools.count())).items()), strict=True)
        return list(keys), None if list(keys) == labels else np.array(columns), len(labels)

    def types(self, *inputs: Node) -> list[TensorType]:
        return [facts.Unranked()]

    def evaluate(self, x: Array) -> Any:
        keys, columns, count = self.parameters
        if x.ndim not in (1, 2) or x.shape[-1] != count:
            raise ValueError(f"it has {count} labels, and its input has the shape {list(x.shape)}")
        x = (x if columns is None else x[..., columns]).reshape(-1, len(keys))
        if len(x) < len(keys):
            return [dict(zip(keys, row, strict=True)) for row in x.tolist()]
        rows = list(map(dict.copy, itertools.repeat(dict.fromkeys(keys), len(x))))
        for key, column in zip(keys, x.T.tolist(), strict=True):  # twice as quick as building each dict
            for row, value in zip(rows, column, strict=True):
                row[key] = value
        return rows


def _the_map(value: Any) -> Mapping[Any, Any]:
    """ONNX Runtime takes a list of one, too."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if not isinstance(value, Mapping):
        raise ValueError(f"it takes a dict, and not {type(value).__name__}")
    return value


def _declared_values(node: Node) -> DType:
    """The dtype of the values of a map."""
    proto = getattr(node.type, "proto", None)
    if proto is None or not proto.HasField("map_type"):
        raise NotKnown
    return facts.dtype_for(proto.map_type.value_type.tensor_type.elem_type)


@extends("DictVectorizer")
class DictVectorizer(MlOperator[list[Any]]):
    def parse(self) -> list[Any]:
        return list(self.either("int64_vocabulary", "string_vocabulary").tolist())

    def dtype(self, *inputs: Node) -> DType:
        return _declared_values(inputs[0])

    def shape(self, *inputs: Node) -> Shape:
        return 1, len(self.parameters)

    def evaluate(self, x: Any) -> Any:
        x = _the_map(x)
        if any(isinstance(key, str) != isinstance(self.parameters[0], str) for key in x):
            raise ValueError(f"the keys of its dict must be of the type {type(self.parameters[0]).__name__}")
        is_text = any(isinstance(each, str) for each in x.values())
        row = list(map(x.get, self.parameters, itertools.repeat("" if is_text else 0)))
        return np.array([row], STRING if is_text else None)


@extends("CastMap")
class CastMap(MlOperator[tuple[DType, int | None]]):
    """Gives the values in the order of their keys, or each at its key."""

    default_values: ClassVar = {"cast_to": "TO_FLOAT", "map_form": "DENSE", "max_map": 1}

    def parse(self) -> tuple[DType, int | None]:
        length = self.number("max_map") if self.choice("map_form", ("DENSE", "SPARSE")) == "SPARSE" else None
        if length is not None and length < 1:
            raise ValueError("its max_map must be positive")
        return _CASTS[self.choice("cast_to", _CASTS)], length

    def dtype(self, *inputs: Node) -> DType:
        return self.parameters[0]

    def shape(self, *inputs: Node) -> Shape:
        return 1, self.parameters[1] or facts.fresh()

    def evaluate(self, x: Any) -> Any:
        (dtype, length), x = self.parameters, _the_map(x)
        if length and min(x, default=0) < 0:
            raise ValueError("a key is negative")
        cast, blank = _SCALAR_CASTS[dtype], "0.f" if dtype == STRING else 0
        keys = range(length) if length else sorted(x)
        return np.array([[cast(x[key]) if key in x else blank for key in keys]], dtype)


def _as_integer(value: Any) -> int:
    leading = _LEADING_INTEGER.match(value) if isinstance(value, str) else None
    return int(leading[0] if leading else value)


_SCALAR_CASTS: dict[DType, Callable[[Any], Any]] = {
    FLOAT32: float,
    INT64: _as_integer,
    STRING: lambda value: value if isinstance(value, str) else f"{np.float32(value):f}",
}
