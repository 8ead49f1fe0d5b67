"""Reshapes, and chains of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from fusewright.algebra.factoring import Factored
from fusewright.ir.node import Node
from fusewright.onnx import facts
from fusewright.onnx.facts import NotKnown
from fusewright.onnx.operator import op_of
from fusewright.onnx.ops.reductions import Reduction
from fusewright.onnx.rules.building import fixed_target, integers, reduced, reshaped
from fusewright.onnx.rules.declaring import Outcome, Site, any_of, is_a, op, rule, var
from fusewright.rewrite.rules import Decline

RESHAPES = "Reshape Flatten Squeeze Unsqueeze"
_LONGEST_CHAIN = 8


@rule(op.Reshape(var.x, var.target))
def make_reshape_constant(at: Site, x: Node, target: Node) -> Outcome:
    """A computed target becomes a constant one, with 0 and -1 for the extents that are dynamic."""
    if target.is_constant:
        return Decline("it is constant")
    wanted, shape = facts.contents(target).tolist(), at.node.shape
    inferred = wanted.index(-1) if -1 in wanted else None
    own = facts.shape_if_known(x.type) or ()
    if (fixed := fixed_target(own, shape, inferred)) is not None:
        return op_of(at.node).on(x, integers(fixed), allowzero=None)
    result = reshaped(at.make, x, shape)
    return result if _is_fixed(result, x) else Decline("it has several dynamic extents that move")


@rule(op.Expand(var.x, var.target))
def make_expand_constant(at: Site, x: Node, target: Node) -> Outcome:
    """An extent that Expand leaves alone can be given as 1. If it only adds such axes, it is an Unsqueeze."""
    shape = at.node.shape
    own = (1,) * (len(shape) - len(x.shape)) + x.shape
    if own == shape != x.shape:
        return reshaped(at.make, x, shape)
    fixed = [1 if old == new else new for old, new in zip(own, shape, strict=True)]
    if target.is_constant or not all(isinstance(each, int) for each in fixed):
        return Decline("it is constant, or stretches to a dynamic extent")
    return op_of(at.node).on(x, integers(fixed))


@rule(*any_of(RESHAPES + " Transpose"))
def collapse_view_chain(at: Site) -> Outcome:
    """Reshapes, squeezes and transposes in a row become at most one Transpose between two Reshapes."""
    chain = [at.node]
    while len(chain) < _LONGEST_CHAIN and is_a(chain[-1].inputs[0], RESHAPES + " Transpose"):
        chain.append(chain[-1].inputs[0])
    best: Outcome = Decline("there is no shorter way")
    saving, freed = 0.0, 0.0
    for length, link in enumerate(chain, start=1):
        freed += 0 if any(map(at.is_shared, chain[1:length])) else _cost(link)
        with contextlib.suppress(NotKnown):
            for candidate in _spellings(at, chain[:length]):
                if freed - (cost := sum(map(_cost, _links(candidate, link.inputs[0])))) > saving:
                    best, saving = candidate, freed - cost
    return best


def _spellings(at: Site, chain: list[Node]) -> Iterator[Node]:
    source, make = chain[-1].inputs[0], at.make
    if len(chain) == 1 and not is_a(at.node, "Transpose"):
        return
    view: Factored | None = Factored.of(source.shape)
    for link in reversed(chain):
        op: Any = link.op
        view = view and (
            view.transposed(op.order(link.inputs[0])) if is_a(link, "Transpose") else view.reshaped(link.shape)
        )
    holders = [source, *(link.inputs[1] for link in chain if is_a(link, "Reshape"))]
    for steps in view.spellings() if view else ():
        with contextlib.suppress(NotKnown):
            x = reshaped(make, source, steps.split, holders)
            x = x if list(steps.order) == sorted(steps.order) else make.Transpose(x, perm=steps.order)
            yield _finished(at, x, holders)


def _finished(at: Site, x: Node, holders: list[Node]) -> Node:
    """A last Reshape may keep its target, unless a zero there copies an extent that is now another."""
    shape = at.node.shape
    if not is_a(at.node, "Reshape") or fixed_target(x.shape, shape) is not None:
        return reshaped(at.make, x, shape, holders)
    with contextlib.suppress(NotKnown):
        if _is_fixed(result := reshaped(at.make, x, shape, holders), x):
            return result
    old, target = at.node.inputs
    wanted = facts.contents(target).tolist()
    if (fixed := fixed_target(x.shape, shape, wanted.index(-1) if -1 in wanted else None)) is not None:
        return op_of(at.node).on(x, integers(fixed), allowzero=None)
    may_copy = (
        [] if at.op["allowzero"] else [n for n, size in enumerate(wanted) if not isinstance(size, int) or not size]
    )
    if all(old.shape[n : n + 1] in (x.shape[n : n + 1], ()) for n in may_copy):
        return op_of(at.node).on(x, target)
    return reshaped(at.make, x, shape, holders)


def _links(node: Node, source: Node) -> Iterator[Node]:
    while node is not source:
        yield node
        node = node.inputs[0]


def _cost(link: Node) -> float:
    """A Transpose moves data. A computed target takes nodes too, though other Reshapes may share them."""
    return 1.25 if is_a(link, "Transpose") else 1 if all(each.is_constant for each in link.inputs[1:]) else 1.5


def _is_fixed(result: Node, x: Node) -> bool:
    return result is x or all(each.is_constant for each in result.inputs[1:])


@rule(*(op.Reshape(each, var.target) for each in any_of(RESHAPES, var.x, ...)))
def skip_reshape_before_reshape(at: Site, x: Node, target: Node) -> Outcome:
    """Whatever the shapes, a Reshape that copies no extent does not care what shape its input had."""
    if at.op["allowzero"] or 0 not in facts.integers_in(target):
        return op_of(at.node).on(x, target)
    return Decline("it copies an extent")


@rule(*(getattr(op, each)(var.x, ...) for each in ("Squeeze", "Unsqueeze")))
def absorb_squeeze(at: Site, x: Node) -> Outcome:
    """A Squeeze or Unsqueeze after a reduction or a Gather becomes keepdims, or the shape of the index."""
    axes = at.op.axes(*at.node.inputs)
    if at.is_shared(x):
        return Decline("its input has other readers")
    if isinstance(x.op, Reduction) and not x.op.is_kept and axes == x.op.axes(*x.inputs):
        is_kept = is_a(at.node, "Unsqueeze")
        return reduced(x, x.inputs[0], axes, is_kept) if bool(x.op["keepdims"]) != is_kept else Decline("other axes")
    if is_a(x, "Slice") and is_a(at.node, "Squeeze") and len(axes) == 1:
        cuts, extent = x.op.cuts(*x.inputs), x.inputs[0].shape[axes[0]]  # type: ignore[attr-defined]
        start, _, step = cuts[axes[0]] if cuts.keys() == set(axes) else (None, None, None)
        # The Squeeze would fail if the slice were empty, so a start of 0 or -1 is an element's place.
        lowest = 0 if at.make.opset < 11 else -extent if isinstance(extent, int) else -1
        if step == 1 and isinstance(start, int) and start >= lowest:
            return at.make.Gather(x.inputs[0], integers(start), axis=axes[0])
    if is_a(x, "Gather") and x.inputs[1].is_constant and facts.static_size(x.inputs[1].type) == 1:
        data, index = x.inputs
        axis, rank = op_of(x)["axis"] % len(data.shape), len(at.node.shape) - len(data.shape) + 1
        if rank >= 0 and at.node.shape == (*data.shape[:axis], *[1] * rank, *data.shape[axis + 1 :]):
            return op_of(x).on(data, integers(index.op.evaluate().reshape([1] * rank)))
    return Decline("its input cannot take it in")
