"""Ops that a plan leaves to NumPy, and those that keep errors in their place among the writes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np

from fusewright.ir.node import Node, Op
from fusewright.ir.types import NO_ARRAY, Array, TensorType
from fusewright.support.records import immutable
from fusewright.symbolic.dims import Dim, Shape


class Call(Op):
    """Runs in Python, between kernels, on arrays that are in memory. Inputs that are not arrays only come first."""

    has_reference = False

    def infer(self, *inputs: Node) -> TensorType:
        return NO_ARRAY

    def run(self, operands: Sequence[Array], results: Sequence[Array]) -> None:
        raise NotImplementedError


@immutable
class LibraryCall(Call):
    """A pure routine that gives a sequence of arrays."""

    label: str = field(repr=False)
    routine: Callable[..., Sequence[Any]] = field(repr=False)
    result_types: tuple[TensorType, ...] = field(repr=False)

    @property
    def name(self) -> str:
        return self.label

    def run(self, operands: Sequence[Array], results: Sequence[Array]) -> None:
        for result, value in zip(results, self.routine(*operands), strict=True):
            if np.shape(value) != result.shape:
                raise ValueError(f"{self.label} gave the shape {np.shape(value)}, where {result.shape} was planned")
            np.copyto(result, value, casting="equiv")

    def sizes(self) -> Shape:
        return tuple(extent for each in self.result_types for extent in each.shape)

    def substitute(self, sizes: Mapping[str, Dim]) -> LibraryCall:
        return replace(self, result_types=tuple(each.substitute(sizes) for each in self.result_types))


@immutable
class Check(Call):
    """Raises if its first operand is true. The message is formatted with the others, which are scalars too."""

    error: type[Exception]
    message: str

    def run(self, operands: Sequence[Array], results: Sequence[Array]) -> None:
        if operands[0]:
            raise self.error(self.message.format(*operands[1:]))


@immutable
class Fence(Op):
    """Passes its first `count` inputs on, once they are in memory and all its other inputs have run.

    A step that may raise stands between two fences, which take all the written arrays that the caller can see.
    """

    count: int
    has_reference = False

    @property
    def bases(self) -> int:
        return self.count

    def infer(self, *inputs: Node) -> TensorType:
        return NO_ARRAY
