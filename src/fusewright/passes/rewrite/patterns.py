"""Patterns, written as NumPy expressions over variables (`lambda x: np.exp(x) - 1`), and their matcher."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from fusewright.errors import DefinitionError
from fusewright.ir.node import Node, Op
from fusewright.ops.composite import Composite
from fusewright.ops.elementwise import Elementwise
from fusewright.ops.registry import Definition, op
from fusewright.ops.tensor import NumpySyntax, Tensor
from fusewright.pickling import stable
from fusewright.support.records import immutable


class Pattern(NumpySyntax):
    weight = 1
    """How many nodes it covers, leaves included. The heaviest pattern that matches wins."""

    def _apply(self, definition: Definition, operands: tuple[Any, ...], attributes: dict[str, Any]) -> OpPattern:
        if definition.is_shorthand:
            raise DefinitionError(f"a pattern cannot match {definition.name}, which is not an op of its own")
        return OpPattern(definition, tuple(map(_as_pattern, operands)), attributes)

    def __pow__(self, exponent: object) -> Any:
        """Squares and square roots are ops of their own, as they are for NumPy's `**` and so in a trace."""
        if isinstance(exponent, int | float) and exponent in (2, 0.5):
            return op("square" if exponent == 2 else "sqrt")(self)
        return op("power")(self, exponent)

    def variables(self) -> set[str]:
        return set()


@stable
class Variable(Pattern):
    """Matches any value, or any attribute, but the same one wherever it stands."""

    def __init__(self, name: str, only_constants: bool = False) -> None:
        self.name, self.only_constants = name, only_constants

    def variables(self) -> set[str]:
        return {self.name}


@stable
class Literal(Pattern):
    """Matches a scalar constant of any dtype that has this value."""

    def __init__(self, number: float) -> None:
        self.number = number


@stable
@dataclass(eq=False)
class OpPattern(Pattern):
    definition: Definition
    operands: tuple[Pattern, ...]
    attributes: dict[str, Any] | None
    """None matches whatever attributes the node has."""
    unshared: bool = False
    takes_more: bool = False
    """Whether the node may have further operands."""
    name: str | None = None
    """The variable that is given the node itself."""

    def __post_init__(self) -> None:
        self.weight = 1 + sum(operand.weight for operand in self.operands)

    @functools.cached_property
    def is_nested(self) -> bool:
        return any(isinstance(operand, OpPattern) for operand in self.operands)

    def variables(self) -> set[str]:
        parts = (*self.operands, *(self.attributes or {}).values())
        inner = {name for part in parts if isinstance(part, Pattern) for name in part.variables()}
        return inner | {self.name} if self.name else inner


def const(variable: object) -> Any:
    """In a pattern: match only a constant. The rule reads its value as `.constant`."""
    if not isinstance(variable, Variable):
        raise DefinitionError("const() takes a pattern variable")
    return Variable(variable.name, only_constants=True)


def once(call: object) -> Any:
    """In a pattern: match only a value that nothing else reads, so that the rewrite really removes it."""
    if not isinstance(call, OpPattern):
        raise DefinitionError("once() takes an op applied to patterns")
    return replace(call, unshared=True)


def _as_pattern(operand: object) -> Pattern:
    if isinstance(operand, Pattern):
        return operand
    if isinstance(operand, int | float):
        return Literal(operand)
    raise DefinitionError(f"a pattern is made of variables, ops and Python numbers, not {type(operand).__name__}")


@immutable
class Match:
    bindings: Mapping[str, Any]
    """Each variable's node or attribute."""
    covered: tuple[Node, ...]
    """The nodes that the pattern's ops stand for."""

    def bind(self, name: str, value: object) -> Match | None:
        if name in self.bindings:
            return self if self.bindings[name] == value else None
        return Match({**self.bindings, name: value}, self.covered)


_NOTHING_MATCHED = Match({}, ())


def matches(pattern: OpPattern, node: Node, use_counts: Mapping[Node, int]) -> list[Match]:
    """Each way in which the pattern fits the node."""
    return _match(pattern, node, _NOTHING_MATCHED, use_counts)


Kind: TypeAlias = tuple[str, bool]
"""The name of a node's op, and whether it is a constant."""

_KIND = operator.attrgetter("op.name", "is_constant")


def kinds_around(node: Node) -> tuple[Kind, ...]:
    """The node's own kind, and then its operands'."""
    return tuple(map(_KIND, (node, *node.op.operands(node.inputs))))


def may_match(pattern: OpPattern, kinds: Sequence[Kind]) -> bool:
    """False if it matches no node that has these kinds around it."""
    operands = kinds[1 : 1 + len(pattern.operands) if pattern.takes_more else None]
    orders = (operands, operands[::-1]) if pattern.definition.commutative else (operands,)
    fits = len(operands) == len(pattern.operands) and _admits(pattern, kinds[0])
    return fits and any(all(map(_admits, pattern.operands, each)) for each in orders)


def _admits(pattern: Pattern, kind: Kind) -> bool:
    name, is_constant = kind
    if isinstance(pattern, OpPattern):
        return name == pattern.definition.name
    return is_constant or (isinstance(pattern, Variable) and not pattern.only_constants)


def _match(pattern: Pattern, node: Node, match: Match, use_counts: Mapping[Node, int]) -> list[Match]:
    if isinstance(pattern, Variable):
        bound = match.bind(pattern.name, node) if node.is_constant or not pattern.only_constants else None
        return [bound] if bound else []
    if not isinstance(pattern, OpPattern):
        return [match] if isinstance(pattern, Literal) and _holds(node, pattern.number) else []
    if node.op.name != pattern.definition.name or (pattern.unshared and use_counts.get(node, 1) > 1):
        return []
    operands = node.op.operands(node.inputs)[: len(pattern.operands) if pattern.takes_more else None]
    if len(operands) != len(pattern.operands):
        return []
    bound = Match(match.bindings, (*match.covered, node))
    if pattern.attributes is not None:
        bound = _match_attributes(pattern, node, bound)
    if bound and pattern.name:
        bound = bound.bind(pattern.name, node)
    if not bound:
        return []
    found = _match_all(pattern.operands, operands, bound, use_counts)
    if pattern.definition.commutative and operands != operands[::-1]:
        found += _match_all(pattern.operands, operands[::-1], bound, use_counts)
    return found


def _match_all(
    patterns: Sequence[Pattern], nodes: Sequence[Node], match: Match, use_counts: Mapping[Node, int]
) -> list[Match]:
    found = [match]
    for pattern, node in zip(patterns, nodes, strict=True):
        partial, found = found, []
        for each in partial:
            found += _match(pattern, node, each, use_counts)
        if not found:
            break
    return found


def _match_attributes(pattern: OpPattern, node: Node, match: Match) -> Match | None:
    """Attributes have many forms (`axis=-1`, `axis=(2,)`), so build the pattern's op and see if it is the node's."""
    if isinstance(node.op, Elementwise) or pattern.attributes is None:
        return match
    actual, wanted = node.op.attributes(), {**(pattern.definition.defaults or {}), **pattern.attributes}
    for name, value in pattern.attributes.items():
        if isinstance(value, Variable):
            wanted[name] = actual.get(name, node.dtype if name == "dtype" else None)
            if (bound := match.bind(value.name, wanted[name])) is None:
                return None
            match = bound
    if wanted == actual:
        return match
    try:
        built = pattern.definition.build(*map(Tensor, node.op.operands(node.inputs)), **wanted).node
    except (ValueError, IndexError, TypeError):  # such as an axis that this node does not have
        return None
    return match if built.inputs == node.inputs and _meaning(built.op) == _meaning(node.op) else None


def _meaning(op: Op) -> object:
    return op.body if isinstance(op, Composite) else op


def _holds(node: Node, number: float) -> bool:
    value = node.constant
    if value is None or value.ndim:
        return False
    if value.dtype.kind != "f":
        return bool(value.item() == number)
    with np.errstate(over="ignore"):
        return value.tobytes() == np.array(number, value.dtype).tobytes()
