"""Nodes that do nothing."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fusewright.frontends.onnx.facts import FLOATS, UNKNOWN_DTYPE, code_for
from fusewright.frontends.onnx.nodes import first_element, optional
from fusewright.frontends.onnx.operator import op_of
from fusewright.frontends.onnx.rules.declaring import MatchSite, Outcome, any_of, is_a, named, op, private, rule, var
from fusewright.frontends.onnx.rules.queries import is_plain, stretches, uniform_value
from fusewright.ir.node import Node
from fusewright.passes.rewrite.patterns import const
from fusewright.passes.rewrite.rules import Decline

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": True, "Or": False}


@rule(any_of("Identity Concat Sum Mean Min Max", var.x))
def drop_identity(at: MatchSite, x: Node) -> Outcome:
    """An Identity, or a Concat, Sum, Mean, Min or Max of one input."""
    return x


@rule(op.Dropout(var.x, ...))
def drop_dropout(at: MatchSite, x: Node) -> Outcome:
    """A Dropout that is not training."""
    training = optional(at.node.inputs, 2)
    if len(at.op.outputs) > 1 or (training and uniform_value(training) is not False):
        return Decline("its mask is used, or it may be training")
    return x


@rule(any_of("Part", private("whole", "Dropout MaxPool LayerNormalization")))
def drop_unused_outputs(at: MatchSite, whole: Node) -> Outcome:
    """The mask, indices or statistics that nothing reads."""
    return Decline("they are read") if at.op.place else Node(replace(op_of(whole), outputs=(True,)), *whole.inputs)


@rule(any_of("Reshape Flatten Expand Tile Split", var.x, ...))
def drop_same_shape(at: MatchSite, x: Node) -> Outcome:
    """A Reshape, Flatten, Expand, Tile or Split that gives the shape that it is given."""
    return x if len(at.op.outputs) == 1 and at.node.shape == x.shape else Decline("the shape may change")


@rule(op.Pad(var.x, ...))
def drop_empty_pad(at: MatchSite, x: Node) -> Outcome:
    """A Pad of nothing."""
    return x if set(at.op.margins(*at.node.inputs)) <= {(0, 0)} else Decline("it pads")


@rule(any_of("MaxPool AveragePool", var.x))
def drop_unit_pool(at: MatchSite, x: Node) -> Outcome:
    """A pool whose window is one element."""
    is_unit = all((each.span, each.stride, each.before, each.after) == (1, 1, 0, 0) for each in at.op.slides(x))
    return x if is_unit and len(at.op.outputs) == 1 else Decline("it pools")


@rule(any_of("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd", var.x, ...))
def drop_unit_reduction(at: MatchSite, x: Node) -> Outcome:
    """A sum, mean, product or extreme of one element."""
    is_unit = all(x.shape[axis] == 1 for axis in at.op.axes(*at.node.inputs))
    return x if is_unit and at.node.shape == x.shape else Decline("it reduces")


@rule(any_of(" ".join(_NEUTRAL), var.x, const(var.c)))
def drop_neutral_operand(at: MatchSite, x: Node, c: Node) -> Outcome:
    """x + 0, x - 0, x * 1, x / 1, x ** 1, x and true, x or false."""
    neutral = _NEUTRAL[at.op.op_type]
    if not is_plain(c) or first_element(c).item() != neutral or uniform_value(c) != neutral:
        return Decline("the constant is not neutral")
    return Decline("the constant may broadcast the other operand") if stretches(c, x) else x


@rule(op.Neg(op.Neg(var.x)), op.Not(op.Not(var.x)))
def drop_double_negation(at: MatchSite, x: Node) -> Outcome:
    """Neg of Neg, and Not of Not."""
    return x


@rule(any_of("Relu Abs Floor Ceil Round", var.x))
def drop_repeated_op(at: MatchSite, x: Node) -> Outcome:
    """A second Relu, Abs, Floor, Ceil or Round."""
    return x if is_a(x, at.op.op_type) else Decline("it is the first")


@rule(op.Where(const(var.test), var.a, var.b))
def drop_decided_where(at: MatchSite, test: Node, a: Node, b: Node) -> Outcome:
    """A Where that always chooses the same side."""
    if (is_true := uniform_value(test)) is None:
        return Decline("the condition varies")
    chosen, other = (a, b) if is_true else (b, a)
    return Decline("it broadcasts") if stretches(other, chosen) or stretches(test, chosen) else chosen


@rule(op.Cast(var.x))
def drop_cast_to_own_type(at: MatchSite, x: Node) -> Outcome:
    """A Cast to the type that the value has."""
    is_saturating = x.dtype.name.startswith("float8")  # it would turn infinities into numbers
    return x if x.dtype == at.node.dtype != UNKNOWN_DTYPE and not is_saturating else Decline("the type may change")


@rule(op.CastLike(var.x, var.like))
def spell_out_cast_like(at: MatchSite, x: Node, like: Node) -> Outcome:
    """CastLike becomes Cast, which needs no second input."""
    if like.dtype == UNKNOWN_DTYPE:
        return Decline("the type is not known")
    return at.make.Cast(x, to=code_for(like.dtype), **at.op.attributes())


@rule(op.Cast(named("between", op.Cast(var.x))))
def skip_lossless_cast(at: MatchSite, between: Node, x: Node) -> Outcome:
    """The first of two casts, if it changes no value."""
    if not all(map(is_plain, (x, between, at.node))):
        return Decline("a type is not a plain one")
    is_same_kind = x.dtype.kind == "b" or (x.dtype in FLOATS) == (between.dtype in FLOATS)
    is_lossless = is_same_kind and np.can_cast(x.dtype, between.dtype)
    return op_of(at.node).on(x) if is_lossless else Decline("it changes values")
