"""Elementwise ops that merge, or that need less than they are given."""

from __future__ import annotations

import numpy as np

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.facts import FLOATS, INT32, INT64
from fusewright.frontends.onnx.interpreter import evaluate
from fusewright.frontends.onnx.nodes import Weight, constant
from fusewright.frontends.onnx.operator import op_of
from fusewright.frontends.onnx.ops.creation import ConstantOfShape
from fusewright.frontends.onnx.rules.builders import narrowed
from fusewright.frontends.onnx.rules.declaring import MatchSite, Outcome, any_of, is_a, op, private, rule, var
from fusewright.frontends.onnx.rules.queries import is_plain, is_replaceable, op_as, scalar_value
from fusewright.ir.node import Node
from fusewright.passes.rewrite.patterns import const, once
from fusewright.passes.rewrite.rules import Decline

_BROADCASTING = "Add Sub Mul Div Pow Where And Or Xor Equal Less Greater LessOrEqual GreaterOrEqual"


@rule(any_of("Mul Div", private("inner", "Mul Div", var.x, const(var.a)), const(var.b)), changes_rounding=True)
def merge_scales(at: MatchSite, inner: Node, x: Node, a: Node, b: Node) -> Outcome:
    """Two constant factors or divisors of a float become one factor."""
    if x.dtype not in FLOATS or not _fit_in_one(at, a, b):
        return Decline("they are not floats, or their product is larger than they are")
    first, second = (c.op.evaluate().astype(float) for c in (a, b))
    with np.errstate(all="ignore"):
        factor = (1 / first if is_a(inner, "Div") else first) * (1 / second if is_a(at.node, "Div") else second)
    if (abs(factor) < np.finfo(x.dtype).tiny).any():
        return Decline("the product would lose digits")
    return at.make.Mul(x, narrowed(factor, x))


@rule(any_of("Add Sub", private("inner", "Add Sub", var.x, const(var.a)), const(var.b)))
def merge_offsets(at: MatchSite, inner: Node, x: Node, a: Node, b: Node) -> Outcome:
    """Two constants that are added to an integer become one. On floats, such a pair may be there to round."""
    if x.dtype not in (INT32, INT64) or not _fit_in_one(at, a, b):
        return Decline("they are not integers, or their sum is larger than they are")
    first, second = a.op.evaluate(), b.op.evaluate()
    first = np.negative(first) if is_a(inner, "Sub") else first
    return at.make.Add(x, constant(np.subtract(first, second) if is_a(at.node, "Sub") else np.add(first, second)))


def _fit_in_one(at: MatchSite, a: Node, b: Node) -> bool:
    if isinstance(a.op, Weight) or isinstance(b.op, Weight):
        return False
    shape = facts.broadcast(a.shape, b.shape)
    return any(each.shape == shape and is_replaceable(at, each) for each in (a, b))


@rule(op.Where(once(op.Not(var.test)), var.a, var.b))
def swap_instead_of_not(at: MatchSite, test: Node, a: Node, b: Node) -> Outcome:
    """A Where on a negated condition swaps its sides instead."""
    return op_of(at.node).on(test, b, a)


@rule(op.Add(var.a, once(op.Neg(var.b))), op.Sub(var.a, once(op.Neg(var.b))))
def absorb_negation(at: MatchSite, a: Node, b: Node) -> Outcome:
    """a + -b is a - b, and a - -b is a + b."""
    return at.make.Sub(a, b) if is_a(at.node, "Add") else at.make.Add(a, b)


@rule(
    op.Mul(var.a, once(op.Reciprocal(var.b))), op.Mul(var.a, once(op.Div(const(var.one), var.b))), changes_rounding=True
)
def divide_instead_of_inverting(at: MatchSite, a: Node, b: Node, one: Node | None = None) -> Outcome:
    """a * (1 / b) is a / b."""
    if b.dtype not in FLOATS or (one and (one.shape or scalar_value(one) != 1)):
        return Decline("it is not the reciprocal of a float")
    if b.is_constant or len(set(at.node.inputs)) == 1:
        return Decline("the reciprocal is a constant, or is read twice")
    return at.make.Div(a, b)


@rule(any_of(_BROADCASTING), reads="Expand ConstantOfShape")
def drop_needless_broadcast(at: MatchSite) -> Outcome:
    """An Expand or a ConstantOfShape that feeds an op which would broadcast to that shape anyway."""
    for place, each in enumerate(at.node.inputs):
        if is_a(each, "Expand ConstantOfShape"):
            small = constant(each.op.filling()) if isinstance(each.op, ConstantOfShape) else each.inputs[0]
            inputs = (*at.node.inputs[:place], small, *at.node.inputs[place + 1 :])
            if facts.broadcast(*(operand.shape for operand in inputs)) == at.node.shape:
                return op_of(at.node).on(*inputs)
    return Decline("no operand is stretched needlessly")


@rule(any_of(_BROADCASTING + " Cast Neg Not Sqrt Exp"), reads="ConstantOfShape")
def fold_into_fill(at: MatchSite) -> Outcome:
    """Arithmetic on a ConstantOfShape and scalars changes the value that it fills with."""
    fills = {each for each in at.node.inputs if is_a(each, "ConstantOfShape")}
    if len(fills) != 1 or not all(each in fills or scalar_value(each) is not None for each in at.node.inputs):
        return Decline("an operand is neither a fill nor a scalar")
    (fill,) = fills
    if any(len(each.shape) > len(fill.shape) for each in at.node.inputs):
        return Decline("a scalar adds axes")
    if not is_plain(at.node):
        return Decline("ConstantOfShape cannot have that type")
    filler = op_as(ConstantOfShape, fill)
    values = [filler.filling() if each is fill else each.op.evaluate().reshape(()) for each in at.node.inputs]
    value = evaluate(op_of(at.node).on(*map(constant, values)), values)
    return filler.on(*fill.inputs, value=value.reshape(1))
