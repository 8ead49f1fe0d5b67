"""The values worth trying for a model's inputs and extents: those that its graph compares them with.

Each constant is followed back from its comparison to the inputs, and simple arithmetic is undone on the way. These are
only guesses. A run tells whether one has reached its branch.
"""

from __future__ import annotations

import operator
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from fusewright.frontends.onnx.check.coverage import Subgraph
from fusewright.frontends.onnx.check.feeds import Knob, extent_key
from fusewright.frontends.onnx.io.model import Model
from fusewright.support.records import immutable

Scope: TypeAlias = ChainMap[str, NodeProto | TensorProto | ValueInfoProto]
"""Where each value comes from."""

_EQUALITY = "Equal"
_COMPARISONS = {_EQUALITY, "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_COPIES = {"Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Transpose"}
_PICKS = {"Gather", "Slice", "ReduceMax", "ReduceMin"}
_MOST_ELEMENTS = 8  # of a constant
_LONGEST = 1 << 14  # extent

# From an op's result and its constant to its other operand: if the constant is on the right, and if it is on the left.
_INVERSES: dict[str, tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]] = {
    "Add": (operator.sub, operator.sub),
    "Sub": (operator.add, lambda result, constant: constant - result),
    "Mul": (operator.truediv, operator.truediv),
    "Div": (operator.mul, lambda result, constant: constant / result),
    "Mod": (operator.add, operator.add),
}


@immutable
class Guess:
    """Values for an input or an extent that are likely to decide a comparison."""

    knob: Knob
    values: tuple[Any, ...]
    """They lie on both sides of the comparison."""
    is_equality: bool
    """Then the first value is the one that is equal."""
    is_direct: bool
    """Nothing that could not be undone lies between the input and the comparison."""


@immutable
class _Goal:
    """A value of the graph, or its extent, and the `values` that it should take."""

    name: str
    values: tuple[Any, ...]
    is_equality: bool = True
    is_direct: bool = True
    is_extent: bool = False
    index: int | None = None
    """The element that is read, and behind a Shape, the axis."""


class Comparands:
    def __init__(self, model: Model, subgraphs: Sequence[Subgraph], inputs: Sequence[ValueInfoProto]) -> None:
        self._graphs: dict[Subgraph | None, GraphProto] = {None: model.proto.graph}
        self._scopes: dict[Subgraph | None, Scope] = {
            None: ChainMap({x.name: x for x in inputs}, _sources(model.proto.graph))
        }
        for each in subgraphs:
            # An input of a body starts as the operand in the same place.
            pairs = zip(each.graph.input, each.owner.input, strict=False)
            starts = {formal.name: helper.make_node("Identity", [start], [formal.name]) for formal, start in pairs}
            self._graphs[each] = each.graph
            self._scopes[each] = self._scopes[each.parent].new_child(_sources(each.graph) | starts)

    def for_subgraph(self, subgraph: Subgraph) -> list[Guess]:
        """The guesses that may decide whether it runs: from the condition, and from a Loop's trip count."""
        names = subgraph.owner.input[: {"If": 1, "Loop": 2}.get(subgraph.owner.op_type, 0)]
        return list(_followed([_Goal(name, (1, 0)) for name in names], self._scopes[subgraph.parent], directly=False))

    def direct(self) -> Iterator[Guess]:
        """The guesses from every comparison of an input, or of an extent, with a constant."""
        for subgraph, graph in self._graphs.items():
            for node in graph.node:
                if node.op_type in _COMPARISONS:
                    scope = self._scopes[subgraph]
                    yield from _followed(_compared(node, scope), scope, directly=True)


def _sources(graph: GraphProto) -> dict[str, NodeProto | TensorProto | ValueInfoProto]:
    return {x.name: x for x in graph.initializer} | {name: node for node in graph.node for name in node.output if name}


def _followed(goals: Sequence[_Goal], scope: Scope, directly: bool) -> Iterator[Guess]:
    """Follow each goal back to the inputs. It goes breadth first, so the nearest inputs come first."""
    for first in goals:
        pending, seen = [(first, first)], set()
        for goal, origin in pending:
            place = goal.name, goal.is_extent, goal.index, origin
            if place in seen or (directly and not goal.is_direct):
                continue
            seen.add(place)
            source = scope.get(goal.name)
            if isinstance(source, ValueInfoProto):
                yield from _guesses(goal, source)
            elif isinstance(source, NodeProto) and source.op_type in _COMPARISONS and origin is first and not directly:
                pending += [(each, each) for each in _compared(source, scope)]
            elif isinstance(source, NodeProto):
                pending += [(each, origin) for each in _before(goal, source, scope)]


def _compared(node: NodeProto, scope: Scope) -> list[_Goal]:
    is_equality, goals = node.op_type == _EQUALITY, []
    for name, other in zip(node.input, reversed(node.input), strict=True):
        constants = _constant(other, scope)
        goals += [_Goal(name, _around(each, is_equality), is_equality) for each in dict.fromkeys(constants)]
    return goals or [_Goal(name, (1, 3, -3), is_equality, is_direct=False) for name in node.input]


def _around(constant: Any, is_equality: bool) -> tuple[Any, ...]:
    if isinstance(constant, str):
        return constant, f"not {constant}"
    if not isinstance(constant, float):
        return (constant, constant + 1, constant - 1) if is_equality else (constant + 1, constant - 1, constant)
    far = max(1, abs(constant))
    if is_equality:
        return constant, constant + far
    return constant + far, constant - far, constant + far / 64, constant - far / 64


def _before(goal: _Goal, node: NodeProto, scope: Scope) -> list[_Goal]:
    """The goals for a node's operands that would meet the goal for its result."""
    if not node.input:
        return []
    op, first = node.op_type, replace(goal, name=node.input[0])
    if op in ("Shape", "Size"):
        start = next((each.i for each in node.attribute if each.name == "start"), 0)
        return [replace(first, is_extent=True, index=None if op == "Size" else start + (goal.index or 0))]
    if op == "OptionalHasElement":
        is_input = isinstance(scope.get(first.name), ValueInfoProto)
        return [_Goal(first.name, (None,), is_direct=False)] if is_input else []
    if op in _COPIES | _PICKS and not goal.is_extent:
        indices = _constant(node.input[1], scope) if op in ("Gather", "Slice") and len(node.input) > 1 else []
        return [replace(first, index=indices[0]) if indices else first]
    if op in _INVERSES and not goal.is_extent:
        for name, other, inverse in zip(node.input, reversed(node.input), _INVERSES[op], strict=False):
            constants = _constant(other, scope)
            if len(constants) == 1:
                with np.errstate(all="ignore"):
                    values = tuple(inverse(np.array(goal.values, float), constants[0]).tolist())
                return [replace(goal, name=name, values=values)]
    is_direct = goal.is_direct and op in ("Identity", "Cast", "Not", "And", "Or", "Xor")
    return [replace(goal, name=name, is_direct=is_direct) for name in node.input]


def _guesses(goal: _Goal, declared: ValueInfoProto) -> Iterator[Guess]:
    if not goal.is_extent:
        yield Guess(Knob(declared.name, is_extent=False), goal.values, goal.is_equality, goal.is_direct)
        return
    keys = [extent_key(each, axis) for axis, each in enumerate(declared.type.tensor_type.shape.dim)]
    named = keys[goal.index] if goal.index is not None and -len(keys) <= goal.index < len(keys) else None
    chosen = [named] if named or (goal.is_direct and goal.index is not None) else keys
    extents = tuple(int(each) for each in goal.values if 0 <= each <= _LONGEST)
    if extents and (not goal.is_equality or extents[0] == goal.values[0]):
        for key in filter(None, chosen):
            yield Guess(Knob(key, is_extent=True), extents, goal.is_equality, goal.is_direct)


def _constant(name: str, scope: Scope) -> list[Any]:
    """Its elements, or none if it is not a small constant."""
    source = scope.get(name)
    while isinstance(source, NodeProto) and source.op_type in _COPIES and source.input:
        source = scope.get(source.input[0])
    if isinstance(source, NodeProto) and source.op_type == "Constant" and source.attribute:
        source = helper.get_attribute_value(source.attribute[0])
    if isinstance(source, TensorProto):
        is_small = np.prod(source.dims) <= _MOST_ELEMENTS and not source.external_data
        return numpy_helper.to_array(source).ravel().tolist() if is_small else []
    listed = source if isinstance(source, list) else [source]
    return [each for each in listed[:_MOST_ELEMENTS] if isinstance(each, int | float)]
