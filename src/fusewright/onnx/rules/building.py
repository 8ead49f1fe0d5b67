"""Nodes whose spelling depends on the opset, and tests of constants, for all the rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.algebra import dims
from fusewright.algebra.dims import Dim, Shape
from fusewright.ir.node import Node
from fusewright.onnx import facts
from fusewright.onnx.facts import FLOATS, INT64, NotKnown
from fusewright.onnx.operator import Dialect, op_of
from fusewright.onnx.ops.moving import Cut
from fusewright.onnx.passes.sizes import Speller, unsqueezed
from fusewright.onnx.weights import constant

_LARGEST_INSPECTED = 1 << 16


def uniform_value(node: Node) -> Any:
    """The number that a constant has throughout, or None."""
    if not node.is_constant or node.dtype.char not in "?bBhHiIlLqQefd":
        return None
    if not 0 < (facts.static_size(node.type) or 0) <= _LARGEST_INSPECTED:
        return None
    value = node.op.evaluate()
    return value.flat[0].item() if (value == value.flat[0]).all() else None


def scalar_value(node: Node) -> Any:
    return uniform_value(node) if facts.static_size(node.type) == 1 else None


def is_about(value: float | None, wanted: float, like: Node) -> bool:
    """As near as the digits that people type, or as a float16 can be."""
    return value is not None and abs(value - wanted) <= abs(wanted) * (1e-3 if like.dtype == FLOATS[0] else 2e-5)


def stretches(operand: Node, x: Node) -> bool:
    """Whether broadcasting with the operand might give another shape than that of `x`."""
    return bool(operand.shape) and facts.broadcast(x.shape, operand.shape) != x.shape


def integers(values: Any) -> Node:
    return constant(values, INT64)


def squeezed(make: Dialect, x: Node, axes: Sequence[int]) -> Node:
    return make.Squeeze(x, integers(axes)) if make.opset >= 13 else make.Squeeze(x, axes=list(axes))


def reduced(like: Node, x: Node, axes: Sequence[int], keepdims: bool) -> Node:
    op: Any = like.op
    if op.takes_axes_as_input:
        return op_of(like).on(x, integers(axes), keepdims=int(keepdims))
    return op_of(like).on(x, axes=list(axes), keepdims=int(keepdims))


def sliced(like: Node, x: Node, cuts: dict[int, Cut]) -> Node:
    axes = sorted(cuts)
    starts, ends, steps = (list(each) for each in zip(*(cuts[axis] for axis in axes), strict=True))
    if not all(isinstance(each, int) for each in starts + ends):
        raise NotKnown("a bound is not constant")
    if op_of(like).opset < 10:
        return op_of(like).on(x, starts=starts, ends=ends, axes=axes)
    return op_of(like).on(x, *map(integers, (starts, ends, axes, steps)[: 3 + (set(steps) != {1})]))


def fixed_target(source: Shape, shape: Shape, may_infer: int | None = None) -> list[int] | None:
    """Constants that make Reshape give this shape at every size.

    -1 cannot stand beside an extent that may be zero, unless it did already, on the axis `may_infer`.
    """
    if 0 in shape:
        return None
    target = [x if isinstance(x, int) else 0 if source[n : n + 1] == (x,) else -1 for n, x in enumerate(shape)]
    if -1 not in target or (target.count(-1) == 1 and (0 not in target or target.index(-1) == may_infer)):
        return target
    return None


def reshaped(make: Dialect, x: Node, shape: Shape, holders: Sequence[Node] = ()) -> Node:
    """In one node if constants will do. Otherwise the target is computed from the shapes of `x` and the `holders`."""
    if x.shape == shape:
        return x
    if (axes := _unit_axes_added(x.shape, shape)) is not None:
        return unsqueezed(make, x, axes)
    if (axes := _unit_axes_added(shape, x.shape)) is not None:
        return squeezed(make, x, axes)
    if (target := fixed_target(x.shape, shape)) is not None:
        return make.Reshape(x, integers(target))
    for axis in range(len(x.shape) + 1):
        if shape == (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])) and x.dtype in FLOATS:
            return make.Flatten(x, axis=axis)
    if make.opset < 14:
        raise NotKnown("a computed size of zero would copy another extent")
    speller = Speller(make)
    for each in (*holders, x):
        speller.note(each)
    return make.Reshape(x, speller.vector(shape), allowzero=1)


def _unit_axes_added(shorter: Sequence[Dim], longer: Sequence[Dim]) -> list[int] | None:
    rest, added = list(shorter), []
    for axis, extent in enumerate(longer):
        if rest and rest[0] == extent:
            rest.pop(0)
        elif extent == 1:
            added.append(axis)
        else:
            return None
    return None if rest else added


def narrowed(value: Any, like: Node) -> Node:
    """A float64 result as a constant of another value's dtype, unless it does not fit there."""
    with np.errstate(all="ignore"):
        result = np.asarray(value).astype(like.dtype)
    if not np.isfinite(result).all():
        raise ValueError("the new constant would not be finite")
    return constant(result)
