"""Moves transposes to where they cancel, merge, or can be taken in by another op."""

from __future__ import annotations

from collections import Counter

import numpy as np

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.nodes import ABSENT, Weight, axis_in, constant
from fusewright.frontends.onnx.operator import is_kept, op_of
from fusewright.frontends.onnx.ops.elementwise import OnnxPointwise
from fusewright.frontends.onnx.rules import queries
from fusewright.frontends.onnx.rules.builders import padded, reduced, sliced
from fusewright.frontends.onnx.rules.declaring import MatchSite, Outcome, any_of, is_a, named, op, private, rule, var
from fusewright.frontends.onnx.rules.queries import POINTWISE, REDUCTIONS, axes_of, cuts_of, margins_of, order_of
from fusewright.ir.node import Node
from fusewright.passes.rewrite.patterns import once
from fusewright.passes.rewrite.rules import Decline
from fusewright.support.dag import postorder

_LARGEST_REGION = 64
_LARGEST_MOVED = 1 << 20  # elements of a constant
_BINARY = "Add Sub Mul Div Pow Min Max Sum Concat"


@rule(op.Transpose(named("inner", op.Transpose(var.x))))
def merge_transposes(at: MatchSite, inner: Node, x: Node) -> Outcome:
    """Two Transposes in a row become one, or none."""
    first = order_of(inner)
    order = [first[axis] for axis in order_of(at.node)]
    return x if order == sorted(order) else op_of(at.node).on(x, perm=order)


@rule(op.Transpose(var.x), reads=f"{POINTWISE} Concat Slice Pad Softmax LogSoftmax")
def cancel_transposes(at: MatchSite, x: Node) -> Outcome:
    """A Transpose moves up through elementwise ops, Concat, Slice, Pad and Softmax, if that leaves fewer of them."""
    if at.is_shared(x) or not _lets_through(x):
        return Decline("its input cannot be transposed")
    return _transposed_region(at, x, order_of(at.node), gain=1)


@rule(any_of(_BINARY, private("first", "Transpose"), once(op.Transpose(...)), ...))
def transpose_once_after(at: MatchSite, first: Node) -> Outcome:
    """An op on several transposed values is done first, and its result is transposed."""
    if len(at.node.shape) != len(first.shape) or not _lets_through(at.node):
        return Decline("it adds axes")
    result = _transposed_region(at, at.node, np.argsort(order_of(first)).tolist(), gain=-1)
    return result if isinstance(result, Decline) else op_of(first).on(result)


def _lets_through(node: Node) -> bool:
    """Whether a Transpose commutes with it."""
    if is_kept(node):
        return False
    if is_a(node, "Slice Pad"):
        return all(each.is_constant or each is ABSENT for each in node.inputs[1:])
    if is_a(node, "Softmax LogSoftmax"):
        return op_of(node).opset >= 13  # before that, it flattens
    return is_a(node, "Concat") or (isinstance(node.op, OnnxPointwise) and not is_a(node, "PRelu"))


def _data(node: Node) -> tuple[Node, ...]:
    return node.inputs[:1] if is_a(node, "Slice Pad Clip") else node.inputs


def _transposed_region(at: MatchSite, root: Node, order: list[int], gain: int) -> Outcome:
    """`root`, transposed. The region takes in each node that only the region reads."""
    region, reads, pending = {root}, Counter[Node](), [root]
    while pending and len(region) < _LARGEST_REGION:
        for each in dict.fromkeys(_data(pending.pop())):
            reads[each] += 1
            if reads[each] >= at.use_counts.get(each, 1) and _lets_through(each) and len(each.shape) == len(order):
                region.add(each)
                pending.append(each)
    region -= set(pending)
    nodes = postorder([root], lambda node: _data(node) if node in region else ())
    if not any(is_a(node, "Transpose") for node in nodes):
        return Decline("there is no Transpose above")
    moved: dict[Node, Node] = {}
    for node in nodes:
        if node in region:
            moved[node] = _on_transposed(node, [moved[each] for each in _data(node)], order)
        else:
            moved[node], saved = _transposed_leaf(at, node, order, is_freed=reads[node] >= at.use_counts.get(node, 1))
            gain += saved
    return moved[root] if gain > 0 else Decline("no fewer Transposes would be left")


def _transposed_leaf(at: MatchSite, leaf: Node, order: list[int], is_freed: bool) -> tuple[Node, int]:
    """An operand of the region, transposed, and the number of nodes that this saves."""
    if facts.static_size(leaf.type) == 1:
        return leaf, 0
    is_small = leaf.is_constant and (facts.static_size(leaf.type) or 0) <= _LARGEST_MOVED
    if is_small and (is_freed or not isinstance(leaf.op, Weight)):
        value = leaf.op.evaluate()
        return constant(value.reshape((1,) * (len(order) - value.ndim) + value.shape).transpose(order)), 0
    if len(leaf.shape) != len(order) or queries.is_dequantized(leaf) or not queries.is_movable(leaf):
        raise ValueError("an operand has fewer axes, or is quantized")
    if not is_a(leaf, "Transpose"):
        return at.make.Transpose(leaf, perm=order), -1
    whole = [order_of(leaf)[axis] for axis in order]
    if whole == sorted(whole):
        return leaf.inputs[0], int(is_freed)
    return op_of(leaf).on(leaf.inputs[0], perm=whole), is_freed - 1


def _on_transposed(node: Node, data: list[Node], order: list[int]) -> Node:
    if is_a(node, "Concat Softmax LogSoftmax"):
        return op_of(node).on(*data, axis=order.index(axis_in(op_of(node)["axis"], len(order))))
    if is_a(node, "Slice"):
        return sliced(node, data[0], {order.index(axis): cut for axis, cut in cuts_of(node).items()})
    if is_a(node, "Pad"):
        return padded(node, data[0], [margins_of(node)[axis] for axis in order])
    return op_of(node).on(*data, *node.inputs[len(data) :])


@rule(any_of(REDUCTIONS, private("inner", "Transpose", var.x), ...), changes_rounding=True)
def reduce_before_transposing(at: MatchSite, inner: Node, x: Node) -> Outcome:
    """A reduction needs no Transpose before it, if the axes that it leaves were in order."""
    order, axes = order_of(inner), axes_of(at.node)
    left = [source for axis, source in enumerate(order) if axis not in axes]
    if not axes or left != sorted(left):
        return Decline("the axes that are left have moved")
    result = reduced(at.node, x, sorted(order[axis] for axis in axes), bool(at.op["keepdims"]))
    is_in_place = all(order[axis] in axes for axis in axes)
    return result if is_in_place or not at.op["keepdims"] else Decline("the axes that are kept would move")
