"""Finds normalizations that were written out, where the opset has an op for them."""

from __future__ import annotations

import math

import numpy as np

from fusewright.frontends.onnx.nodes import axis_in, constant, optional
from fusewright.frontends.onnx.operator import op_of
from fusewright.frontends.onnx.rules.builders import integers
from fusewright.frontends.onnx.rules.declaring import MatchSite, Outcome, any_of, is_a, named, op, private, rule, var
from fusewright.frontends.onnx.rules.queries import HALF_OR_SINGLE, axes_of, scalar_value, uniform_value
from fusewright.ir.node import Node
from fusewright.passes.rewrite.patterns import OpPattern, Pattern, const, once
from fusewright.passes.rewrite.rules import Decline
from fusewright.symbolic.dims import Shape

_LONGEST_WRITTEN_OUT = 16
_NUMBERS = {"two": 2, "one": 1, "minus_half": -0.5}

_SQUARE = [once(op.Pow(var.centred, const(var.two))), once(op.Mul(var.centred, var.centred))]
_VARIANCE = [once(each) for each in any_of("Add", private("spread", "ReduceMean", _SQUARE, ...), const(var.epsilon))]
_ROOT = [once(each) for each in any_of("Sqrt", _VARIANCE)]
_INVERSE_ROOT = [
    *map(once, any_of("Reciprocal", _ROOT)),
    *map(once, any_of("Div", const(var.one), _ROOT)),
    *map(once, any_of("Pow", _VARIANCE, const(var.minus_half))),
]


def _over_root(x: Pattern) -> list[OpPattern]:
    """Each way to write `x / sqrt(mean(centred * centred) + epsilon)`."""
    return [*any_of("Div", x, _ROOT), *any_of("Mul", x, _INVERSE_ROOT)]


def _with_and_without_gain(patterns: list[OpPattern]) -> list[OpPattern]:
    return [*(op.Mul(once(each), var.gain) for each in patterns), *patterns]


_CENTRED = named("centred", op.Sub(var.x, named("mean", op.ReduceMean(var.x, ...))))


# It comes first because its gain is the smaller one, where both fit.
@rule(_over_root(_CENTRED), changes_rounding=True, needs="ReduceMean")
def recover_instance_norm(at: MatchSite, x: Node, mean: Node, **parts: Node) -> Outcome:
    """(x - mean) / sqrt(variance + epsilon) over all the axes after the channels."""
    spatial = x.shape[2:]
    if x.dtype != np.float32:  # in float16, ONNX Runtime crashes on an empty tensor
        return Decline("there is no InstanceNormalization for this type")
    if not _first_axis(mean) == _first_axis(parts["spread"]) == -len(spatial):
        return Decline("it is over other axes")
    if len(spatial) == 1 and isinstance(spatial[0], int):
        return Decline("it may be a LayerNormalization, which runtimes find in any opset")
    gain, bias = (_filled(at, _fixed(x.shape[1:2]), value) for value in (1, 0))
    return at.make.InstanceNormalization(x, gain, bias, epsilon=_epsilon(parts))


@rule(
    _with_and_without_gain(_over_root(_CENTRED)), changes_rounding=True, needs="ReduceMean", makes="LayerNormalization"
)
def recover_layer_norm(at: MatchSite, x: Node, mean: Node, **parts: Node) -> Outcome:
    """(x - mean) / sqrt(variance + epsilon) over the last axes, from opset 17."""
    if _first_axis(mean) != _first_axis(parts["spread"]):
        return Decline("the mean and the variance are over different axes")
    return _normalized(at, "LayerNormalization", x, parts)


_SCALED = [once(op.Mul(var.x, named("scale", each))) for each in _over_root(var.gain)]
_SHIFT = once(op.Sub(var.bias, once(op.Mul(named("mean", op.ReduceMean(var.x, ...)), var.scale))))


@rule(any_of("Add", _SCALED, _SHIFT), changes_rounding=True, needs="ReduceMean", makes="LayerNormalization")
def recover_keras_layer_norm(at: MatchSite, x: Node, mean: Node, centred: Node, **parts: Node) -> Outcome:
    """x * scale + (bias - mean * scale), where scale is gain / sqrt(variance + epsilon), from opset 17."""
    if not is_a(centred, "Sub") or centred.inputs != (x, mean) or _first_axis(mean) != _first_axis(parts["spread"]):
        return Decline("the variance is not about that mean")
    return _normalized(at, "LayerNormalization", x, parts)


@rule(
    _with_and_without_gain(_over_root(var.centred)), changes_rounding=True, needs="ReduceMean", makes="RMSNormalization"
)
def recover_rms_norm(at: MatchSite, centred: Node, **parts: Node) -> Outcome:
    """x / sqrt(mean(x * x) + epsilon) over the last axes, from opset 23."""
    return _normalized(at, "RMSNormalization", centred, parts)


def _normalized(at: MatchSite, op_type: str, x: Node, parts: dict[str, Node]) -> Outcome:
    """The parts are those that the pattern has named."""
    if x.dtype not in HALF_OR_SINGLE:  # the ops keep their statistics in float32
        return Decline(f"there is no {op_type} for this type")
    axis = _first_axis(parts["spread"])
    shape = _fixed(x.shape[axis:])
    given = [_parameter(parts[name], shape) for name in ("gain", "bias") if name in parts] or [_filled(at, shape, 1)]
    result: Node = getattr(at.make, op_type)(x, *given, axis=axis, epsilon=_epsilon(parts))
    return result


def _epsilon(parts: dict[str, Node]) -> float:
    """The formula's epsilon. Raises unless that is a scalar, and its other numbers are right too."""
    epsilon = scalar_value(parts["epsilon"])
    if epsilon is None or any(scalar_value(parts[name]) != _NUMBERS[name] for name in _NUMBERS.keys() & parts):
        raise ValueError("a constant is not the one that it should be")
    return float(epsilon)


def _fixed(shape: Shape) -> tuple[int, ...]:
    """The shape of a gain, which runtimes do not allow to be empty."""
    extents = tuple(each for each in shape if isinstance(each, int) and each > 0)
    if len(extents) < len(shape):
        raise ValueError("the gain would be dynamic, or empty")
    return extents


def _filled(at: MatchSite, extents: tuple[int, ...], value: int) -> Node:
    """A constant of one value. A long one is left to constant folding, which knows if the file has room for it."""
    if math.prod(extents) <= _LONGEST_WRITTEN_OUT:
        return constant(np.full(extents, value, at.node.dtype))
    if not at.make.has("ConstantOfShape"):
        raise ValueError("the gain would make the file larger")
    return at.make.ConstantOfShape(integers(extents), value=np.full(1, value, at.node.dtype))


def _first_axis(mean: Node) -> int:
    """The first axis that a mean is over, counted from the end."""
    axes, rank = axes_of(mean), len(mean.inputs[0].shape)
    if not op_of(mean)["keepdims"] or not axes or axes != list(range(rank - len(axes), rank)):
        raise ValueError("the mean is not over the last axes, or drops them")
    return -len(axes)


def _parameter(value: Node, shape: Shape) -> Node:
    """Runtimes take a gain or a bias only in the very shape that is normalized."""
    if value.shape == shape:
        return value
    if value.is_constant and value.shape == (1,) * (len(value.shape) - len(shape)) + shape:
        return constant(value.op.evaluate().reshape(shape))
    raise ValueError("a gain or a bias does not have the shape that is normalized")


@rule(
    any_of("Add", private("norm", "LayerNormalization", var.x, var.gain, ...), var.value),
    any_of("Mul", private("norm", "LayerNormalization", var.x, const(var.gain)), var.value),
    changes_rounding=True,
)
def fold_into_layer_norm(at: MatchSite, norm: Node, x: Node, gain: Node, value: Node) -> Outcome:
    """The gain and the bias that follow a LayerNormalization which has none of its own."""
    if len(op_of(norm).outputs) > 1 or len(value.shape) > len(x.shape):
        return Decline("its statistics are read, or the constant adds axes")
    value = _parameter(value, x.shape[axis_in(op_of(norm)["axis"], len(x.shape)) :])
    if is_a(at.node, "Mul"):
        return op_of(norm).on(x, value) if uniform_value(gain) == 1 else Decline("it has a gain")
    bias = optional(norm.inputs, 2)
    if bias and uniform_value(bias) != 0:
        return Decline("it has a bias")
    return op_of(norm).on(x, gain, value) if gain.shape == value.shape else Decline("the gain has another shape")
