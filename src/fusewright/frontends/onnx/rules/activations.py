"""Activations: merges those that clip, and finds those that were written out, where the opset has an op for them."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable

from fusewright.frontends.onnx.facts import FLOATS
from fusewright.frontends.onnx.nodes import ABSENT, constant, optional
from fusewright.frontends.onnx.operator import op_of
from fusewright.frontends.onnx.rules.declaring import MatchSite, Outcome, any_of, is_a, named, op, private, rule, var
from fusewright.frontends.onnx.rules.queries import HALF_OR_SINGLE, axes_of, is_about, scalar_value
from fusewright.ir.node import Node
from fusewright.passes.rewrite.patterns import const, once
from fusewright.passes.rewrite.rules import Decline

_CUBIC = 0.044715
_MOST_FACTORS = 6
_LIMITING = "Relu Clip Min Max"
_DEFAULT = sys.float_info.max  # stands for a limit that Clip is not given: unlike infinity, it makes infinities finite


@rule(any_of(_LIMITING, private("inner", _LIMITING), ...))
def merge_clips(at: MatchSite, inner: Node) -> Outcome:
    """Relu, Clip, and Min or Max with a scalar, in a row, become one Clip."""
    x, first, second = inner.inputs[0], _limits_of(inner), _limits_of(at.node)
    if x.dtype not in (FLOATS if at.make.opset >= 12 else HALF_OR_SINGLE) or not first or not second:
        return Decline("the limits are not float scalars")
    if not all(low <= high for low in (first[0], second[0]) for high in (first[1], second[1])):
        return Decline("the ranges do not meet")
    low, high = max(first[0], second[0]), min(first[1], second[1])
    if (low, high) == (0, math.inf):
        return at.make.Relu(x)
    if at.make.opset < 11:
        return at.make.Clip(x, min=float(low), max=float(high))
    return at.make.Clip(x, *(ABSENT if abs(each) == _DEFAULT else constant(each, x.dtype) for each in (low, high)))


def _limits_of(node: Node) -> tuple[float, float] | None:
    """The limits of a Relu, a Clip, a Min or a Max, if they are constant scalars."""
    if is_a(node, "Relu"):
        return 0, math.inf
    if is_a(node, "Clip") and op_of(node).opset < 11:
        return op_of(node)["min"], op_of(node)["max"]
    if is_a(node, "Clip"):
        least, most = optional(node.inputs, 1), optional(node.inputs, 2)
        low, high = scalar_value(least) if least else -_DEFAULT, scalar_value(most) if most else _DEFAULT
    elif len(node.inputs) == 2 and not node.inputs[1].shape:
        limit = scalar_value(node.inputs[1])
        low, high = (limit, math.inf) if is_a(node, "Max") else (-math.inf, limit)
    else:
        return None
    return None if low is None or high is None else (low, high)


def _has_usual_type(at: MatchSite) -> bool:
    """Runtimes have few activations for float64, and an attribute is only a float32."""
    return at.node.dtype in HALF_OR_SINGLE


def _gated(
    at: MatchSite, op_type: str, scale: float, input_of: Callable[[Node], Node | None], **attributes: str
) -> Outcome:
    """The op of `x`, if the node is `scale * x * gate`, where `input_of(gate)` is `x`."""
    if not _has_usual_type(at):
        return Decline(f"there is no {op_type} for this type")
    for gate in _product_at(at, at.node)[1]:
        x = None if at.is_shared(gate) else input_of(gate)
        if x:
            found, factors = _product_at(at, at.node, whole=x)
            if is_about(found, scale, x) and factors in ([x, gate], [gate, x]) and x.shape == at.node.shape:
                result: Node = getattr(at.make, op_type)(x, **attributes)
                return result
    return Decline(f"it is not {op_type}")


def _one_plus(gate: Node, op_type: str) -> Node | None:
    inner = _other_term(gate, 1)
    return inner.inputs[0] if inner and is_a(inner, op_type) else None


@rule(any_of("Mul Div"), changes_rounding=True, makes="Gelu", needs="Erf")
def recover_gelu(at: MatchSite) -> Outcome:
    """x / 2 * (1 + erf(x / sqrt(2))), from opset 20."""

    def input_of(gate: Node) -> Node | None:
        if not (argument := _one_plus(gate, "Erf")):
            return None
        scale, factors = _product_at(at, argument)
        return factors[0] if len(factors) == 1 and is_about(scale, math.sqrt(0.5), gate) else None

    return _gated(at, "Gelu", 0.5, input_of)


@rule(any_of("Mul Div"), changes_rounding=True, makes="Gelu", needs="Tanh")
def recover_tanh_gelu(at: MatchSite) -> Outcome:
    """x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))), from opset 20."""

    def is_power(node: Node | None, x: Node, exponent: int) -> bool:
        scale, factors = _product_at(at, node, whole=x) if node else (0, [])
        return factors == [x] * exponent and is_about(scale, _CUBIC, x)

    def input_of(gate: Node) -> Node | None:
        if not (argument := _one_plus(gate, "Tanh")):
            return None
        scale, factors = _product_at(at, argument)
        if not is_about(scale, math.sqrt(2 / math.pi), gate):
            return None
        if len(factors) == 1 and is_a(factors[0], "Add"):
            terms = factors[0].inputs
            return next((x for x, cube in (terms, terms[::-1]) if is_power(cube, x, 3)), None)
        pairs = (factors, factors[::-1]) if len(factors) == 2 else ()
        return next((x for x, rest in pairs if is_power(_other_term(rest, 1), x, 2)), None)

    return _gated(at, "Gelu", 0.5, input_of, approximate="tanh")


@rule(any_of("Mul Div"), changes_rounding=True, makes="HardSwish", needs="HardSigmoid Clip Min")
def recover_hard_swish(at: MatchSite) -> Outcome:
    """x * clip(x + 3, 0, 6) / 6, or x * HardSigmoid(x), from opset 14."""
    result = _gated(at, "HardSwish", 1, _input_of_hard_sigmoid)
    return _gated(at, "HardSwish", 1 / 6, _input_of_ramp) if isinstance(result, Decline) else result


def _input_of_hard_sigmoid(gate: Node) -> Node | None:
    if not is_a(gate, "HardSigmoid"):
        return None
    return gate.inputs[0] if is_about(op_of(gate)["alpha"], 1 / 6, gate) and op_of(gate)["beta"] == 0.5 else None


@rule(any_of("Mul Div", private("ramp", "Clip", once(op.Add(...)), ...), const(var.c)), changes_rounding=True)
def recover_hard_sigmoid(at: MatchSite, ramp: Node) -> Outcome:
    """clip(x + 3, 0, 6) / 6."""
    x, (scale, factors) = _input_of_ramp(ramp), _product_at(at, at.node)
    if not x or not _has_usual_type(at) or factors != [ramp] or not is_about(scale, 1 / 6, x):
        return Decline("it is not HardSigmoid")
    if x.shape != at.node.shape:
        return Decline("a constant adds axes")
    return at.make.HardSigmoid(x, alpha=1 / 6)


def _input_of_ramp(gate: Node) -> Node | None:
    return _other_term(gate.inputs[0], 3) if is_a(gate, "Clip") and _limits_of(gate) == (0, 6) else None


@rule(op.Mul(var.x, once(op.Tanh(once(op.Softplus(var.x))))), changes_rounding=True, makes="Mish")
def recover_mish(at: MatchSite, x: Node) -> Outcome:
    """x * tanh(softplus(x)), from opset 18."""
    return at.make.Mish(x) if _has_usual_type(at) else Decline("there is no such Mish")


_WEIGHTS = named("weights", op.Exp(once(op.Sub(var.x, once(named("largest", op.ReduceMax(var.x, ...)))))))


@rule(op.Div(_WEIGHTS, once(named("total", op.ReduceSum(var.weights, ...)))), changes_rounding=True)
def recover_softmax(at: MatchSite, x: Node, weights: Node, largest: Node, total: Node) -> Outcome:
    """exp(x - max(x)) over its sum."""
    axes = axes_of(largest)
    if len(axes) != 1 or axes != axes_of(total) or not (op_of(largest)["keepdims"] and op_of(total)["keepdims"]):
        return Decline("the reductions are not along one axis")
    if at.use_counts.get(weights, 2) > 2 or (at.make.opset < 13 and axes != [len(x.shape) - 1]):
        return Decline("the exponentials are read elsewhere, or this opset's Softmax would flatten")
    return at.make.Softmax(x, axis=axes[0])


def _product_at(at: MatchSite, node: Node, whole: Node | None = None) -> tuple[float, list[Node]]:
    """A product in any order and grouping, as a number and its other factors. `whole` and shared values stay whole."""
    scale, factors, pending = 1.0, [], [node]
    for _ in range(2 * _MOST_FACTORS):
        if not pending:
            break
        each = pending.pop()
        is_open = each is not whole and (each is node or not at.is_shared(each))
        last = scalar_value(each.inputs[-1]) if each.inputs else None
        if (value := scalar_value(each)) is not None:
            scale *= value
        elif is_open and is_a(each, "Mul"):
            pending += each.inputs
        elif is_open and is_a(each, "Div") and last:
            scale /= last
            pending.append(each.inputs[0])
        elif is_open and is_a(each, "Pow") and last in (2, 3):
            pending += [each.inputs[0]] * int(last)
        else:
            factors.append(each)
    return scale, factors + pending


def _other_term(node: Node, number: float) -> Node | None:
    """`x`, if the node is `x + number`."""
    pairs = (node.inputs, node.inputs[::-1]) if is_a(node, "Add") else ()
    return next((x for x, c in pairs if scalar_value(c) == number), None)
