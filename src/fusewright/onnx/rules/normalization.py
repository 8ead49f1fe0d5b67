"""Finds normalizations that were written out, where the opset has an op for them."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.ir.node import Node
from fusewright.onnx.facts import FLOATS
from fusewright.onnx.operator import axis_in, op_of, optional
from fusewright.onnx.rules.building import scalar_value, uniform_value
from fusewright.onnx.rules.declaring import Outcome, Site, is_a, named, op, rule, var
from fusewright.onnx.weights import constant
from fusewright.rewrite.patterns import Call, const, once
from fusewright.rewrite.rules import Decline

_LONGEST_MADE_UP_GAIN = 256
_SINGLE = FLOATS[:2]  # the ops keep their statistics in float32


def _over_its_root_mean_square(x: Any) -> list[Call]:
    """Each way to write `x / sqrt(mean(x * x) + epsilon)`. It names `x` as `centred`."""
    patterns = []
    for square in op.Pow(var.centred, const(var.two)), op.Mul(var.centred, var.centred):
        variance = once(op.Add(once(named("spread", op.ReduceMean(once(square), ...))), const(var.epsilon)))
        root = once(op.Sqrt(variance))
        inverses = op.Reciprocal(root), op.Div(const(var.one), root), op.Pow(variance, const(var.minus_half))
        patterns += [op.Div(x, root), *(op.Mul(x, once(each)) for each in inverses)]
    return patterns


def _with_and_without_gain(patterns: list[Call]) -> list[Call]:
    return [*(op.Mul(once(each), var.gain) for each in patterns), *patterns]


_CENTRED = named("centred", op.Sub(var.x, named("mean", op.ReduceMean(var.x, ...))))


@rule(*_with_and_without_gain(_over_its_root_mean_square(_CENTRED)), changes_rounding=True)
def recover_layer_norm(
    at: Site,
    x: Node,
    mean: Node,
    spread: Node,
    epsilon: Node,
    gain: Node | None = None,
    two: Node | None = None,
    one: Node | None = None,
    minus_half: Node | None = None,
) -> Outcome:
    """(x - mean) / sqrt(variance + epsilon) over the last axes, from opset 17."""
    if _first_axis(mean) != _first_axis(spread):
        return Decline("the mean and the variance are over different axes")
    return _normalized(at, "LayerNormalization", x, spread, epsilon, gain, {2: two, 1: one, -0.5: minus_half})


@rule(*_with_and_without_gain(_over_its_root_mean_square(var.centred)), changes_rounding=True)
def recover_rms_norm(
    at: Site,
    centred: Node,
    spread: Node,
    epsilon: Node,
    gain: Node | None = None,
    two: Node | None = None,
    one: Node | None = None,
    minus_half: Node | None = None,
) -> Outcome:
    """x / sqrt(mean(x * x) + epsilon) over the last axes, from opset 23."""
    return _normalized(at, "RMSNormalization", centred, spread, epsilon, gain, {2: two, 1: one, -0.5: minus_half})


def _normalized(
    at: Site, op_type: str, x: Node, spread: Node, epsilon: Node, gain: Node | None, numbers: dict[float, Node | None]
) -> Outcome:
    if not at.make.has(op_type) or x.dtype not in _SINGLE:
        return Decline(f"there is no {op_type} for this opset and type")
    if scalar_value(epsilon) is None or any(each and scalar_value(each) != wanted for wanted, each in numbers.items()):
        return Decline("a constant is not the one that it should be")
    shape = x.shape[(axis := _first_axis(spread)) :]
    if gain is None:
        if not all(isinstance(each, int) for each in shape) or np.prod(shape) > _LONGEST_MADE_UP_GAIN:  # type: ignore[arg-type]
            return Decline("a gain of ones would be dynamic, or would make the file larger")
        gain = constant(np.ones(shape, x.dtype))
    return getattr(at.make, op_type)(x, _parameter(gain, shape), axis=axis, epsilon=float(scalar_value(epsilon)))  # type: ignore[no-any-return]


def _first_axis(mean: Node) -> int:
    """Counted from the end."""
    op: Any = mean.op
    axes, rank = op.axes(*mean.inputs), len(mean.inputs[0].shape)
    if not op["keepdims"] or not axes or axes != list(range(rank - len(axes), rank)):
        raise ValueError("the mean is not over the last axes, or drops them")
    return -len(axes)


def _parameter(value: Node, shape: tuple[Any, ...]) -> Node:
    """Runtimes take a gain or a bias only in the very shape that is normalized."""
    if value.shape == shape:
        return value
    if value.is_constant and value.shape == (1,) * (len(value.shape) - len(shape)) + shape:
        return constant(value.op.evaluate().reshape(shape))
    raise ValueError("a gain or a bias does not have the shape that is normalized")


@rule(
    op.Add(once(named("norm", op.LayerNormalization(var.x, var.gain, ...))), var.value),
    op.Mul(once(named("norm", op.LayerNormalization(var.x, const(var.gain)))), var.value),
    changes_rounding=True,
)
def fold_into_layer_norm(at: Site, norm: Node, x: Node, gain: Node, value: Node) -> Outcome:
    """The gain and the bias that follow a LayerNormalization which has none of its own."""
    if len(op_of(norm).outputs) > 1 or len(value.shape) > len(x.shape):
        return Decline("its statistics are read, or the constant adds axes")
    value = _parameter(value, x.shape[axis_in(op_of(norm)["axis"], len(x.shape)) :])
    if is_a(at.node, "Mul"):
        return op_of(norm).on(x, value) if uniform_value(gain) == 1 else Decline("it has a gain")
    if (bias := optional(norm.inputs, 2)) and uniform_value(bias) != 0:
        return Decline("it has a bias")
    return op_of(norm).on(x, gain, value) if gain.shape == value.shape else Decline("the gain has another shape")
