"""Finds activations that were written out, where the opset has an op for them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fusewright.ir.node import Node
from fusewright.onnx.facts import FLOATS
from fusewright.onnx.operator import ABSENT, op_of, optional
from fusewright.onnx.rules.building import is_about, scalar_value
from fusewright.onnx.rules.declaring import Outcome, Site, any_of, is_a, named, op, rule, var
from fusewright.onnx.rules.products import other_term, product_at
from fusewright.onnx.weights import constant
from fusewright.rewrite.patterns import const, once
from fusewright.rewrite.rules import Decline

_SINGLE = FLOATS[:2]  # runtimes have few activations for float64, and an attribute is a float32
_CUBIC = 0.044715


def _gated(at: Site, op_type: str, scale: float, input_of: Callable[[Node], Node | None]) -> Node:
    """`x`, if the node is `scale * x * gate`, where `input_of(gate)` is `x`."""
    if not at.make.has(op_type) or at.node.dtype not in _SINGLE:
        raise ValueError(f"there is no {op_type} for this opset and type")
    for gate in product_at(at, at.node).factors:
        if not at.is_shared(gate) and (x := input_of(gate)):
            found, factors = product_at(at, at.node, whole=x)
            if is_about(found, scale, x) and len(factors) == 2 and set(factors) == {x, gate}:
                return x
    raise ValueError(f"it is not {op_type}")


def _one_plus(gate: Node, op_type: str) -> Node | None:
    inner = other_term(gate, 1)
    return inner.inputs[0] if inner and is_a(inner, op_type) else None


@rule(*any_of("Mul Div"), changes_rounding=True)
def recover_gelu(at: Site) -> Outcome:
    """x / 2 * (1 + erf(x / sqrt(2))), from opset 20."""

    def input_of(gate: Node) -> Node | None:
        if not (argument := _one_plus(gate, "Erf")):
            return None
        scale, factors = product_at(at, argument)
        return factors[0] if len(factors) == 1 and is_about(scale, math.sqrt(0.5), gate) else None

    return at.make.Gelu(_gated(at, "Gelu", 0.5, input_of))


@rule(*any_of("Mul Div"), changes_rounding=True)
def recover_tanh_gelu(at: Site) -> Outcome:
    """x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))), from opset 20."""

    def is_power(node: Node, x: Node, exponent: int) -> bool:
        scale, factors = product_at(at, node, whole=x)
        return factors == [x] * exponent and is_about(scale, _CUBIC, x)

    def input_of(gate: Node) -> Node | None:
        if not (argument := _one_plus(gate, "Tanh")):
            return None
        scale, factors = product_at(at, argument)
        if not is_about(scale, math.sqrt(2 / math.pi), gate):
            return None
        if len(factors) == 1 and is_a(factors[0], "Add"):
            terms = factors[0].inputs
            return next((x for x, cube in (terms, terms[::-1]) if is_power(cube, x, 3)), None)
        pairs = (factors, factors[::-1]) if len(factors) == 2 else ()
        return next((x for x, rest in pairs if (square := other_term(rest, 1)) and is_power(square, x, 2)), None)

    return at.make.Gelu(_gated(at, "Gelu", 0.5, input_of), approximate="tanh")


@rule(*any_of("Mul Div"), changes_rounding=True)
def recover_hard_swish(at: Site) -> Outcome:
    """x * clip(x + 3, 0, 6) / 6, or x * HardSigmoid(x), from opset 14."""

    def input_of(gate: Node) -> Node | None:
        is_hard = (
            is_a(gate, "HardSigmoid") and is_about(op_of(gate)["alpha"], 1 / 6, gate) and op_of(gate)["beta"] == 0.5
        )
        return gate.inputs[0] if is_hard else None

    try:
        return at.make.HardSwish(_gated(at, "HardSwish", 1, input_of))
    except ValueError:
        return at.make.HardSwish(_gated(at, "HardSwish", 1 / 6, _input_of_ramp))


@rule(*any_of("Mul Div", once(named("ramp", op.Clip(once(op.Add(...)), ...))), const(var.c)), changes_rounding=True)
def recover_hard_sigmoid(at: Site, ramp: Node) -> Outcome:
    """clip(x + 3, 0, 6) / 6."""
    x = _input_of_ramp(ramp)
    if not x or x.dtype not in _SINGLE or not is_about(product_at(at, at.node).scale, 1 / 6, x):
        return Decline("it is not HardSigmoid")
    return at.make.HardSigmoid(x, alpha=1 / 6)


def _input_of_ramp(gate: Node) -> Node | None:
    return other_term(gate.inputs[0], 3) if is_a(gate, "Clip") and _limits(gate) == (0, 6) else None


@rule(op.Mul(var.x, once(op.Tanh(once(op.Softplus(var.x))))), changes_rounding=True)
def recover_mish(at: Site, x: Node) -> Outcome:
    """x * tanh(softplus(x)), from opset 18."""
    return at.make.Mish(x) if at.make.has("Mish") and x.dtype in _SINGLE else Decline("there is no such Mish")


_WEIGHTS = named("weights", op.Exp(once(op.Sub(var.x, once(named("largest", op.ReduceMax(var.x, ...)))))))


@rule(op.Div(_WEIGHTS, once(named("total", op.ReduceSum(var.weights, ...)))), changes_rounding=True)
def recover_softmax(at: Site, x: Node, weights: Node, largest: Node, total: Node) -> Outcome:
    """exp(x - max(x)) over its sum."""
    ops: list[Any] = [largest.op, total.op]
    axes = ops[0].axes(*largest.inputs)
    if len(axes) != 1 or axes != ops[1].axes(*total.inputs) or not all(each["keepdims"] for each in ops):
        return Decline("the reductions are not along one axis")
    if at.use_counts.get(weights, 2) > 2 or (at.make.opset < 13 and axes != [len(x.shape) - 1]):
        return Decline("the exponentials are read elsewhere, or this opset's Softmax would flatten")
    return at.make.Softmax(x, axis=axes[0])


@rule(
    *(
        each
        for inner in any_of("Relu Clip Min Max")
        for each in any_of("Relu Clip Min Max", once(named("inner", inner)), ...)
    )
)
def merge_clips(at: Site, inner: Node) -> Outcome:
    """Relu, Clip, and Min or Max with a scalar, in a row, become one Clip."""
    x, first, second = inner.inputs[0], _limits(inner), _limits(at.node)
    if (x.dtype not in _SINGLE and not (x.dtype in FLOATS and at.make.opset >= 12)) or not first or not second:
        return Decline("the limits are not float scalars")
    low, high = max(first[0], second[0]), min(first[1], second[1])
    if not low <= high:
        return Decline("the ranges do not meet")
    if (low, high) == (0, math.inf):
        return at.make.Relu(x)
    if (is_open := math.isinf(low) or math.isinf(high)) and not (is_a(inner, "Clip") or is_a(at.node, "Clip")):
        return Decline("Clip would turn an infinity into a number")
    if at.make.opset < 11:
        return Decline("a limit is missing") if is_open else at.make.Clip(x, min=float(low), max=float(high))
    return at.make.Clip(x, *(ABSENT if math.isinf(each) else constant(each, x.dtype) for each in (low, high)))


def _limits(node: Node) -> tuple[float, float] | None:
    if is_a(node, "Relu"):
        return 0, math.inf
    if is_a(node, "Clip") and op_of(node).opset < 11:
        return op_of(node)["min"], op_of(node)["max"]
    if is_a(node, "Clip"):
        low, high = (
            scalar_value(x) if (x := optional(node.inputs, n)) else end for n, end in ((1, -math.inf), (2, math.inf))
        )
    elif len(node.inputs) == 2 and not node.inputs[1].shape:
        low, high = (
            (scalar_value(node.inputs[1]), math.inf) if is_a(node, "Max") else (-math.inf, scalar_value(node.inputs[1]))
        )
    else:
        return None
    return None if low is None or high is None else (low, high)
