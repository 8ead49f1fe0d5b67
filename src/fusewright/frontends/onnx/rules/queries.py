"""What the rules ask of the nodes that they have matched."""

from __future__ import annotations

import math
from typing import Any, TypeVar

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.facts import FLOATS, NotKnown
from fusewright.frontends.onnx.nodes import stored_bytes
from fusewright.frontends.onnx.operator import OPERATORS, Operator
from fusewright.frontends.onnx.ops.elementwise import OnnxPointwise
from fusewright.frontends.onnx.ops.reductions import OnnxReduction
from fusewright.frontends.onnx.ops.slicing import Cut, Pad, Slice
from fusewright.frontends.onnx.ops.views import Transpose
from fusewright.frontends.onnx.rules.declaring import MatchSite, is_a
from fusewright.ir.node import Node

T = TypeVar("T", bound=Operator)

HALF_OR_SINGLE = FLOATS[:2]
REDUCTIONS = " ".join(name for name, kind in OPERATORS.items() if kind is OnnxReduction)
POINTWISE = " ".join(name for name, kind in OPERATORS.items() if issubclass(kind, OnnxPointwise))
RESHAPES = "Reshape Flatten Squeeze Unsqueeze"

_LARGEST_INSPECTED = 1 << 16
_NODE_BYTES = 64
_USER_DEFINED = 2  # and a copy of one of NumPy's own dtypes gives 0, not 1


def op_as(kind: type[T], node: Node) -> T:
    if not isinstance(node.op, kind):
        raise NotKnown(f"an operand is not a {kind.__name__}")
    return node.op


def order_of(transpose: Node) -> list[int]:
    return op_as(Transpose, transpose).order(transpose.inputs[0])


def axes_of(reduction: Node) -> list[int]:
    return op_as(OnnxReduction, reduction).axes(*reduction.inputs)


def cuts_of(node: Node) -> dict[int, Cut]:
    return op_as(Slice, node).cuts(*node.inputs)


def margins_of(pad: Node) -> list[tuple[Any, Any]]:
    return op_as(Pad, pad).margins(*pad.inputs)


def is_plain(x: Node) -> bool:
    """Whether its type is bool, or one of the integers and floats that every opset has."""
    return x.dtype.char in "?bBhHiIlLqQefd" and x.dtype.isbuiltin != _USER_DEFINED


def is_movable(x: Node) -> bool:
    """Whether every op that moves elements takes its type. Those of 8 bits and less came to each in another opset."""
    return is_plain(x) or x.dtype.name in ("bfloat16", "object")


def is_dequantized(*values: Node) -> bool:
    """Runtimes compute in integers where they find a layer between such marks, so a rule must not make or break one."""
    return any(is_a(each, "DequantizeLinear com.microsoft::DequantizeLinear") for each in values)


def is_replaceable(at: MatchSite, c: Node) -> bool:
    """Whether a changed copy of a constant takes no more room than the original or the node that goes."""
    return not at.is_shared(c) or (stored_bytes(c.type) or 0) <= _NODE_BYTES


def uniform_value(node: Node) -> Any:
    """The number that a constant has throughout, or None."""
    if not node.is_constant or not is_plain(node):
        return None
    if not 0 < (facts.static_size(node.type) or 0) <= _LARGEST_INSPECTED:
        return None
    value = node.op.evaluate()
    first = value.item(0)
    return first if (not math.isnan(first) if value.size == 1 else (value == value.flat[0]).all()) else None


def scalar_value(node: Node) -> Any:
    """The number in a constant of one element, or None."""
    is_scalar = node.is_constant and math.prod(node.type.shape) == 1
    return uniform_value(node) if is_scalar else None


def is_about(value: float | None, wanted: float, like: Node) -> bool:
    """Whether the two agree to the digits that people type, or to those that a float16 has."""
    return value is not None and abs(value - wanted) <= abs(wanted) * (1e-3 if like.dtype == FLOATS[0] else 2e-5)


def stretches(operand: Node, x: Node) -> bool:
    """Whether broadcasting with the operand might give another shape than that of `x`."""
    return bool(operand.shape) and facts.broadcast(x.shape, operand.shape) != x.shape
