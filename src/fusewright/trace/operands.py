"""Turns whatever the user's code passes to NumPy into graph values of one broadcast shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.algebra.dims import Shape
from fusewright.algebra.index_map import IndexMap, positions
from fusewright.ir.node import Constant
from fusewright.ir.types import DType, is_compiled
from fusewright.ops.tensor import Tensor
from fusewright.ops.views import view
from fusewright.trace.memory_order import Placement, element_strides
from fusewright.trace.proxy import is_traced, window_of
from fusewright.trace.scalars import ScalarArgument
from fusewright.trace.tape import Tape, unsupported


class Operand(NamedTuple):
    value: Any
    """A `Tensor`, or a Python number that has no dtype yet."""
    placement: Placement | None = None

    @property
    def shape(self) -> Shape:
        return self.value.shape if isinstance(self.value, Tensor) else ()


def compiled_dtype(dtype: Any) -> DType:
    if not is_compiled(dtype := np.dtype(dtype)):
        raise unsupported(f"the dtype {dtype}")
    return dtype  # type: ignore[no-any-return]


def operand(value: Any) -> Operand:
    if is_traced(value):
        window = window_of(value)
        return Operand(window.tensor, window.placement)
    if type(value) is ScalarArgument:
        return Operand(value.as_tensor())
    if type(value) in (int, float):
        return Operand(value)
    if (
        not isinstance(value, list | tuple | range | int | float | complex | np.generic)
        and type(value) is not np.ndarray
    ):
        raise unsupported(f"an operand of type {type(value).__name__}")
    array = np.asarray(value)
    compiled_dtype(array.dtype)
    # A copy, because the function may go on to change the array before the graph runs.
    return Operand(Tensor.of(Constant(array.copy())), Placement(array.shape, "known", strides=element_strides(array)))


def broadcast(tape: Tape, operands: Sequence[Operand]) -> tuple[list[Any], Placement]:
    """The operands, their extents now visibly equal or visibly 1, and the placement of a result made from them."""
    sizes, values = tape.sizes, []
    sources = tuple(each.placement for each in operands if each.placement)
    if len(shapes := {each.shape for each in operands} - {()}) <= 1:
        return [each.value for each in operands], Placement(max(shapes, default=()), "operands", sources)
    shape = sizes.broadcast([each.shape for each in operands])
    for each in operands:
        pairs = zip(each.shape, shape[len(shape) - len(each.shape) :], strict=True)
        own = tuple(1 if sizes.resolve(a) == 1 or sizes.peek(a) != sizes.peek(b) else b for a, b in pairs)
        values.append(renamed(tape, each.value, own))
    return values, Placement(shape, "operands", sources)


def renamed(tape: Tape, value: Any, shape: Shape) -> Any:
    """The same elements, with extents that guards have shown to be equal. The view vanishes once they are solved."""
    if not shape or shape == value.shape:
        return value
    assert list(map(tape.sizes.peek, shape)) == list(map(tape.sizes.peek, value.shape))
    return view(value, IndexMap(shape, positions(shape)))


def sample(value: Any) -> Any:
    """A tiny real value that NumPy accepts or rejects just as it would `value`, whatever the shapes."""
    if is_traced(value):
        return np.ones((1,) * value.ndim, value.dtype)
    if type(value) is ScalarArgument:
        return value.__class__(1)
    return np.ones((1,) * value.ndim, value.dtype) if type(value) is np.ndarray else value
