"""Ops that are declared as a Python expression over other ops."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fusewright.errors import DefinitionError
from fusewright.ir.graph import Graph
from fusewright.ir.interpreter import interpret
from fusewright.ir.node import Constant, Input, Node, Op
from fusewright.ir.types import Array, TensorType
from fusewright.ops.registry import OPS, Definition
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.pickling import stable
from fusewright.support.dag import postorder
from fusewright.support.records import immutable
from fusewright.symbolic.dims import Dim, Shape


@immutable
class Composite(Op):
    """Stays one node, for rules to match, until decomposition replaces it by its body.

    The body is what the expression gave when the node was made, so nothing that changes later can alter it. The
    node's inputs are the op's operands, and then the constants and other values that the expression used.
    """

    label: str
    settings: tuple[tuple[str, Any], ...]
    arity: int
    body: Graph

    @property
    def name(self) -> str:
        return self.label

    def attributes(self) -> dict[str, object]:
        return dict(self.settings)

    def operands(self, inputs: tuple[Node, ...]) -> tuple[Node, ...]:
        return inputs[: self.arity]

    def infer(self, *inputs: Node) -> TensorType:
        is_as_made = [node.type for node in inputs] == [node.type for node in self.body.inputs]
        return (self.body.outputs[0] if is_as_made else self.expand(*inputs)).type

    def expand(self, *inputs: Node) -> Node:
        return _with_leaves(self.body.outputs[0], dict(zip(self.body.inputs, inputs, strict=True)))

    def evaluate(self, *arrays: Array) -> Array:
        return interpret(self.body, arrays)[0]

    def sizes(self) -> Shape:
        return tuple(size for node in self.body.nodes for size in node.op.sizes())

    def substitute(self, sizes: Mapping[str, Dim]) -> Composite:
        return replace(self, body=self.body.substitute(sizes))


def enclose(name: str, settings: Mapping[str, Any], operands: Sequence[Node], result: Node) -> Tensor:
    """One node for all that lies between `operands` and `result`."""
    inside = postorder([result], lambda node: () if node in operands else node.inputs)
    inputs = (*operands, *(node for node in inside if isinstance(node.op, Input | Constant) and node not in operands))
    parameters = tuple(Node(Input(f"operand{place}", node.type)) for place, node in enumerate(inputs))
    body = Graph(parameters, (_with_leaves(result, dict(zip(inputs, parameters, strict=True))),))
    return Tensor(Node(Composite(name, tuple(settings.items()), len(operands), body), *inputs))


def _with_leaves(root: Node, leaves: Mapping[Node, Node]) -> Node:
    rebuilt = dict(leaves)
    for node in postorder([root], lambda node: () if node in leaves else node.inputs):
        rebuilt[node] = leaves.get(node) or node.with_inputs(tuple(rebuilt[operand] for operand in node.inputs))
    return rebuilt[root]


def composite(expression: Callable[..., Any]) -> Definition:
    """Define an op by a NumPy expression. It can be called on arrays, under `jit`, and in rules.

    Parameters without a default are its operands. The others are attributes.
    """
    return OPS.define(composite_definition(expression.__name__, expression, expression))


def composite_definition(name: str, expression: Callable[..., Any], on_arrays: Callable[..., Any]) -> Definition:
    parameters = inspect.signature(expression).parameters.values()
    if any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters):
        raise DefinitionError(f"the op {name!r} must name each of its parameters")
    arity = sum(p.default is p.empty and p.kind != p.KEYWORD_ONLY for p in parameters)
    defaults = {parameter.name: parameter.default for parameter in list(parameters)[arity:]}
    build = functools.partial(build_composite, name, expression, defaults)  # a closure would pickle as bytecode
    return Definition(name, build, arity, on_arrays, defaults=defaults)


@stable
def build_composite(
    name: str, expression: Callable[..., Any], defaults: dict[str, Any], /, *operands: Any, **attributes: Any
) -> Tensor:
    """Pickles of version 0.1.0 hold their own copy of this, so what it calls must keep its name and its module."""
    result = expression(*operands, **attributes)
    if not isinstance(result, Tensor):
        raise DefinitionError(f"the op {name!r} must give one array")
    return enclose(name, defaults | attributes, [as_tensor(operand).node for operand in operands], result.node)
