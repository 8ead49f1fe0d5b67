"""Ops that are declared as a Python expression over other ops."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fusewright.errors import DefinitionError
from fusewright.ir.graph import Graph
from fusewright.ir.interpreter import interpret
from fusewright.ir.node import Input, Node, Op
from fusewright.ir.types import Array, TensorType
from fusewright.ops.registry import OPS, Definition
from fusewright.ops.tensor import Tensor, as_tensor, promotion_class


@dataclass(frozen=True)
class Composite(Op):
    """Stays one node, for rules to match, until decomposition replaces it by its expansion."""

    label: str
    expression: Callable[..., Any]
    settings: tuple[tuple[str, type, Any], ...]  # with each value's type, because 1 == 1.0 == True
    weak: tuple[bool, ...]

    @property
    def name(self) -> str:
        return self.label

    def attributes(self) -> dict[str, object]:
        return {name: value for name, _, value in self.settings}

    def infer(self, *inputs: Node) -> TensorType:
        return self.expand(*inputs).type

    def expand(self, *inputs: Node) -> Node:
        operands = [
            node.constant.item() if weak and node.constant is not None else Tensor(node, weak)
            for node, weak in zip(inputs, self.weak, strict=True)
        ]
        result = self.expression(*operands, **self.attributes())
        if isinstance(result, tuple | list) or result is None:
            raise DefinitionError(f"the op {self.name!r} must give one array")
        return as_tensor(result).node

    def evaluate(self, *arrays: Array) -> Array:
        inputs = tuple(Node(Input(str(place), TensorType(a.dtype, a.shape))) for place, a in enumerate(arrays))
        return interpret(Graph(inputs, (self.expand(*inputs),)), arrays)[0]


def composite(expression: Callable[..., Any]) -> Definition:
    """Define an op by a NumPy expression. It can be called on arrays, under `jit`, and in rules.

    Parameters without a default are its operands. The others are attributes, and must be hashable.
    """
    return OPS.define(composite_definition(expression.__name__, expression, expression))


def composite_definition(name: str, expression: Callable[..., Any], on_arrays: Callable[..., Any]) -> Definition:
    signature = inspect.signature(expression)
    parameters = signature.parameters.values()
    if any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters):
        raise DefinitionError(f"the op {name!r} must name each of its parameters")
    arity = sum(p.default is p.empty and p.kind != p.KEYWORD_ONLY for p in parameters)

    def build(*arguments: Any, **keywords: Any) -> Tensor:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        named = list(bound.arguments.items())
        operands = [value for _, value in named[:arity]]
        weak = tuple(isinstance(promotion_class(operand), type) for operand in operands)
        settings = tuple((key, type(value), value) for key, value in named[arity:])
        return Tensor.of(Composite(name, expression, settings, weak), *map(as_tensor, operands))

    return Definition(name, build, arity, on_arrays, is_composite=True)
