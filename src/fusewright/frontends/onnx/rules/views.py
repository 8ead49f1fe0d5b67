"""Reshapes, and chains of them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.facts import NotKnown, SizeTensor
from fusewright.frontends.onnx.nodes import ABSENT
from fusewright.frontends.onnx.operator import op_of
from fusewright.frontends.onnx.ops.elementwise import OnnxPointwise
from fusewright.frontends.onnx.rules.builders import fixed_target, integers, reshaped
from fusewright.frontends.onnx.rules.declaring import MatchSite, Outcome, any_of, is_a, op, rule, var
from fusewright.frontends.onnx.rules.queries import POINTWISE, RESHAPES, is_dequantized, order_of
from fusewright.ir.node import Node
from fusewright.passes.rewrite.rules import Decline
from fusewright.support.dag import postorder
from fusewright.support.records import memoized
from fusewright.symbolic.dims import Shape
from fusewright.symbolic.factoring import Factored, Steps

_LONGEST_CHAIN = 8
_TRANSPOSE_COST = 1.25


@rule(op.Reshape(var.x, var.target))
def make_reshape_constant(at: MatchSite, x: Node, target: Node) -> Outcome:
    """A computed target becomes a constant one, with 0 and -1 for the extents that are dynamic."""
    if target.is_constant:
        return Decline("it is constant")
    shape = at.node.shape
    if (fixed := fixed_target(facts.shape_if_known(x.type) or (), shape, _inferred_axis(target))) is not None:
        return op_of(at.node).on(x, integers(fixed), allowzero=None)
    result = reshaped(at.make, x, shape)
    return result if _is_fixed(result, x) else Decline("it has several dynamic extents that move")


@rule(op.Expand(var.x, var.target))
def make_expand_constant(at: MatchSite, x: Node, target: Node) -> Outcome:
    """An extent that Expand leaves alone can be given as 1. If it only adds such axes, it is an Unsqueeze."""
    shape = at.node.shape
    own = (1,) * (len(shape) - len(x.shape)) + x.shape
    if own == shape != x.shape:
        return reshaped(at.make, x, shape)
    fixed = [1 if old == new else new for old, new in zip(own, shape, strict=True)]
    if target.is_constant or not all(isinstance(each, int) for each in fixed):
        return Decline("it is constant, or stretches to a dynamic extent")
    return op_of(at.node).on(x, integers(fixed))


@rule(op.Transpose(...))
@rule(any_of(RESHAPES), reads=RESHAPES + " Transpose")
def collapse_view_chain(at: MatchSite) -> Outcome:
    """Reshapes, squeezes and transposes in a row become at most one Transpose between two Reshapes."""
    chain = [at.node]
    while len(chain) < _LONGEST_CHAIN and is_a(chain[-1].inputs[0], RESHAPES + " Transpose"):
        chain.append(chain[-1].inputs[0])
    best: Outcome = Decline("there is no shorter way")
    saving, freed = 0.0, 0.0
    for length, link in enumerate(chain, start=1):
        freed += 0 if any(map(at.is_shared, chain[1:length])) else _cost(at, link)
        with contextlib.suppress(NotKnown):
            for candidate in _candidates(at, chain[:length], freed - saving):
                cost = sum(_cost(at, each) for each in _links(candidate, link.inputs[0]))
                if freed - cost > saving:
                    best, saving = candidate, freed - cost
    return best


def _candidates(at: MatchSite, chain: list[Node], budget: float) -> Iterator[Node]:
    """Other chains with the same result. Building is slow, so those sure to cost the `budget` or more are left out."""
    source, make = chain[-1].inputs[0], at.make
    if len(chain) == 1 and not is_a(at.node, "Transpose"):
        return
    links = [(True, tuple(order_of(x))) if is_a(x, "Transpose") else (False, x.shape) for x in reversed(chain)]
    holders = [source, *(link.inputs[1] for link in chain if is_a(link, "Reshape"))]
    for steps in _ways_through(source.shape, *links):
        moves = list(steps.order) != sorted(steps.order)
        if (steps.split != source.shape) + moves * _TRANSPOSE_COST + (steps.moved != at.node.shape) < budget:
            with contextlib.suppress(NotKnown):
                x = reshaped(make, source, steps.split, holders)
                yield _finished(at, make.Transpose(x, perm=steps.order) if moves else x, holders)


@memoized
def _ways_through(source: Shape, *links: tuple[bool, Any]) -> tuple[Steps, ...]:
    """Each link says whether it transposes, and has its order or its shape."""
    view: Factored | None = Factored.of(source)
    for transposes, setting in links:
        view = view and (view.transposed(setting) if transposes else view.reshaped(setting))
    return tuple(view.candidates()) if view else ()


def _finished(at: MatchSite, x: Node, holders: list[Node]) -> Node:
    """A last Reshape may keep its target, unless a zero there copies an extent that is now another."""
    shape = at.node.shape
    if not is_a(at.node, "Reshape") or fixed_target(x.shape, shape) is not None:
        return reshaped(at.make, x, shape, holders)
    with contextlib.suppress(NotKnown):
        result = reshaped(at.make, x, shape, holders)
        if _is_fixed(result, x):
            return result
    old, target = at.node.inputs
    if (fixed := fixed_target(x.shape, shape, _inferred_axis(target))) is not None:
        return op_of(at.node).on(x, integers(fixed), allowzero=None)
    wanted = [] if at.op["allowzero"] else facts.contents(target).tolist()
    may_copy = [n for n, size in enumerate(wanted) if not isinstance(size, int) or not size]
    if all(old.shape[n : n + 1] in (x.shape[n : n + 1], ()) for n in may_copy):
        return op_of(at.node).on(x, target)
    return reshaped(at.make, x, shape, holders)


def _inferred_axis(target: Node) -> int | None:
    wanted = facts.contents(target).tolist()
    return wanted.index(-1) if -1 in wanted else None


def _links(node: Node, source: Node) -> Iterator[Node]:
    while node is not source:
        yield node
        node = node.inputs[0]


def _cost(at: MatchSite, link: Node) -> float:
    """Its cost in nodes, with new ones for its target. A Transpose moves data, and a computed target keeps nodes."""
    if is_a(link, "Transpose"):
        return _TRANSPOSE_COST
    if all(each.is_constant for each in link.inputs[1:]):
        return 1
    return 1.5 + _new_nodes(at, link.inputs[1])


def _new_nodes(at: MatchSite, target: Node) -> int:
    def is_new_size(node: Node) -> bool:
        return at.is_new(node) and isinstance(node.type, SizeTensor)

    return sum(map(is_new_size, postorder([target], lambda node: node.inputs if is_new_size(node) else ())))


def _is_fixed(result: Node, x: Node) -> bool:
    return result is x or all(each.is_constant for each in result.inputs[1:])


@rule(any_of("Reshape", any_of(RESHAPES, var.x, ...), var.target))
def skip_reshape_before_reshape(at: MatchSite, x: Node, target: Node) -> Outcome:
    """Whatever the shapes, a Reshape that copies no extent does not care what shape its input had."""
    if at.op["allowzero"] or 0 not in facts.integers_in(target):
        return op_of(at.node).on(x, target)
    return Decline("it copies an extent")


@rule(any_of(RESHAPES, var.middle, ...), reads=POINTWISE)
def cancel_reshapes(at: MatchSite, middle: Node) -> Outcome:
    """A Reshape, elementwise ops on it and on scalars, and the Reshape back, need neither Reshape."""
    chain = [middle]
    while len(chain) < _LONGEST_CHAIN and not at.is_shared(chain[-1]):
        if (operand := _only_operand(chain[-1])) is None:
            break
        chain.append(operand)
    view = chain[-1]
    if view is middle or not is_a(view, RESHAPES) or view.inputs[0].shape != at.node.shape:
        return Decline("it undoes no Reshape")
    result = view.inputs[0]
    if is_dequantized(result):
        return Decline("runtimes would find a quantized op")
    for old, node in itertools.pairwise(reversed(chain)):
        result = op_of(node).on(*(result if each is old else each for each in node.inputs))
    return result


def _only_operand(node: Node) -> Node | None:
    """The one operand of an elementwise op that is not a scalar."""
    if not isinstance(node.op, OnnxPointwise) or node.op.is_kept:
        return None
    operands = {each for each in node.inputs if each is not ABSENT and each.shape}
    return operands.pop() if len(operands) == 1 else None
