"""A node's attributes as Python values. A cached model holds some, so this module does not import onnx."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Mapping
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from onnx import AttributeProto


class AttributeType(IntEnum):
    """With the numbers that files give them."""

    OPAQUE = 0
    """What no op of ours reads: a sparse tensor, text that is not UTF-8, a reference to a function's attribute."""
    FLOAT, INT, STRING, TENSOR, GRAPH = 1, 2, 3, 4, 5
    FLOATS, INTS, STRINGS, TENSORS, GRAPHS = 6, 7, 8, 9, 10
    TYPE, TYPES = 13, 14


class Attribute(NamedTuple):
    type: AttributeType
    value: Any
    """A number, a string, a read-only array, a serialized type, or a tuple of one of these."""
    source: AttributeProto | None = None
    """What was read, which is what is written back."""

    @classmethod
    def of(cls, value: Any) -> Attribute:
        """A sequence is one of integers."""
        if isinstance(value, list | tuple):
            return cls(AttributeType.INTS, tuple(map(int, value)))
        if isinstance(value, np.ndarray):
            return cls(AttributeType.TENSOR, value)
        if isinstance(value, str):
            return cls(AttributeType.STRING, value)
        if isinstance(value, numbers.Integral):
            return cls(AttributeType.INT, int(value))
        return cls(AttributeType.FLOAT, float(value))

    def is_default(self, default: object) -> bool:
        return self.type != AttributeType.TENSOR and bool(self.value == default)

    @property
    def key(self) -> Hashable:
        """Equal for equal values, where 0.0 is not -0.0, and NaN is itself."""
        if self.type == AttributeType.TENSORS:
            return tuple(Attribute.of(each).key for each in self.value)
        if self.type == AttributeType.TENSOR:
            array = self.value
            return array.dtype, array.shape, tuple(array.flat) if array.dtype.kind == "O" else array.tobytes()
        return repr(self.value) if self.type in _OF_FLOATS else self.value


_OF_FLOATS = (AttributeType.FLOAT, AttributeType.FLOATS)


def with_changes(given: Mapping[str, Attribute], changes: Mapping[str, object]) -> dict[str, Attribute]:
    """The attributes, changed. A value of None removes one."""
    kept = {name: each for name, each in given.items() if name not in changes}
    return kept | {name: Attribute.of(value) for name, value in changes.items() if value is not None}
