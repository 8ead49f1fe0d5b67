"""How a rule on ONNX nodes is declared. The patterns, the matcher and the rewriter are the ones that `jit` uses.

    @rule(op.Neg(op.Neg(var.x)))
    def drop_double_negative(at: MatchSite, x: Node) -> Outcome:
        return x

A rule gets the `MatchSite` and those of its pattern's variables that it names, and gives a node or a `Decline`. A fact
that is not known declines it too, and so does a ValueError from a helper. A list of patterns matches any one of them.
Its name is the one that --skip takes, and --list-rules shows the first line of its docstring.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any, TypeAlias, TypeVar

import onnx

from fusewright.errors import DefinitionError
from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.operator import DOES_NOT_FIT, OPERATORS, Dialect, Operator, op_of
from fusewright.ir.node import Node
from fusewright.ops.registry import Definition
from fusewright.passes.rewrite.patterns import Kind, Match, OpPattern, Pattern, Variable, once
from fusewright.passes.rewrite.rules import Decline, Rule
from fusewright.support.records import immutable

Outcome: TypeAlias = Node | Decline
_Function: TypeAlias = Callable[..., Outcome]
_Operand: TypeAlias = Pattern | list[OpPattern] | EllipsisType
T = TypeVar("T")

RULES: list[OnnxRule] = []
_COMMUTATIVE = ("Add", "Mul", "And", "Or")


@immutable
class MatchSite:
    """Where a pattern has matched."""

    node: Node
    use_counts: Mapping[Node, int]

    @property
    def op(self) -> Any:
        """The op at the root of the match: `at.op["axis"]` is an attribute, and `at.op.on(x)` applies it anew."""
        return self.node.op

    @property
    def make(self) -> Dialect:
        """Builds nodes in the model's opset: `at.make.Transpose(x, perm=[1, 0])`."""
        return op_of(self.node if isinstance(self.node.op, Operator) else self.node.inputs[0]).dialect

    def is_shared(self, node: Node) -> bool:
        return self.use_counts.get(node, 1) > 1

    def is_new(self, node: Node) -> bool:
        return node not in self.use_counts


@dataclass(frozen=True, eq=False)
class OnnxRule(Rule):
    parameters: frozenset[str] | None
    """The variables that its function takes. None if it takes them all."""
    reads: frozenset[str] = frozenset()
    needs: frozenset[str] = frozenset()
    makes: str = ""
    """These three narrow where it is tried, as `rule` describes."""

    def suits(self, dialect: Dialect, op_types: Set[str]) -> bool:
        """Whether it is of any use in a model that has these ops."""
        return (not self.makes or dialect.has(self.makes)) and not (self.needs and self.needs.isdisjoint(op_types))

    def may_apply(self, kinds: Sequence[Kind]) -> bool:
        return (not self.reads or any(name in self.reads for name, _ in kinds[1:])) and super().may_apply(kinds)

    def apply(self, node: Node, match: Match, use_counts: Mapping[Node, int]) -> Outcome:
        given = match.bindings
        if self.parameters is not None and not self.parameters.issuperset(given):
            given = {name: x for name, x in given.items() if name in self.parameters}
        try:
            result: Outcome = self.replace(MatchSite(node, use_counts), **given)
        except DOES_NOT_FIT as error:
            return Decline(str(error) or "too little is known")
        if isinstance(result, Decline):
            return result
        if not isinstance(result, Node):
            raise DefinitionError(f"the rule {self.name} returned {result!r}, not a node or a Decline")
        ranks = {facts.rank_if_known(node.type), facts.rank_if_known(result.type)} - {None}
        return Decline("a constant adds axes") if len(ranks) > 1 else result


def rule(
    *patterns: OpPattern | list[OpPattern],
    changes_rounding: bool = False,
    reads: str = "",
    needs: str = "",
    makes: str = "",
) -> Callable[[_Function], _Function]:
    """Declare a rewrite. One that `changes_rounding` is not used where a last bit matters (see `passes.exactness`).

    It is used only where the opset has the op that it `makes`. A pattern that fits many nodes can be narrowed, so that
    the rule is seldom tried in vain: one of the ops that it `reads` must give an operand of the root, and one of those
    that it `needs` must be in the model as it was read.
    """

    for name in _op_types(f"{reads} {needs} {makes}") - OPERATORS.keys():
        _require_standard(name)

    def declare(function: _Function) -> _Function:
        signature = inspect.getfullargspec(function)
        parameters = None if signature.varkw else frozenset(signature.args[1:])
        required = set(signature.args[1 : len(signature.args) - len(signature.defaults or ())])
        filters = _op_types(reads), _op_types(needs), makes
        for pattern in itertools.chain.from_iterable(map(_choices, patterns)):
            if unbound := required - pattern.variables():
                raise DefinitionError(f"{function.__name__} takes {min(unbound)}, which its pattern does not name")
            RULES.append(OnnxRule(function.__name__, pattern, function, changes_rounding, parameters, *filters))
        return function

    return declare


@functools.cache
def _op_types(names: str) -> frozenset[str]:
    return frozenset(names.split())


def _require_standard(op_type: str) -> None:
    if not onnx.defs.has(op_type):  # or the rule would silently never match
        raise DefinitionError(f"a rule names {op_type}, which is not a standard ONNX op")


def _choices(pattern: T | list[T]) -> list[T]:
    return pattern if isinstance(pattern, list) else [pattern]


class _Patterns:
    def __getattr__(self, op_type: str) -> Callable[..., OpPattern]:
        """A last operand of `...` stands for any number of further ones."""
        if op_type != "Part":
            _require_standard(op_type)
        definition = Definition(op_type, NotImplemented, None, commutative=op_type in _COMMUTATIVE)

        def pattern(*operands: Pattern | EllipsisType) -> OpPattern:
            named: tuple[Pattern, ...] = tuple(each for each in operands if each is not ...)
            if not all(isinstance(each, Pattern) for each in named):
                raise DefinitionError(f"{op_type}'s operands must be patterns: const(var.c) matches a number")
            return OpPattern(definition, named, None, takes_more=len(named) < len(operands))

        return pattern


class _Variables:
    def __getattr__(self, name: str) -> Variable:
        return Variable(name)


op, var = _Patterns(), _Variables()


def any_of(op_types: str, *operands: _Operand) -> list[OpPattern]:
    """A pattern for each of these ops, with each choice of operands. With none given, it may have any."""
    choices = list(itertools.product(*map(_choices, operands or (...,))))
    return [getattr(op, op_type)(*each) for op_type in op_types.split() for each in choices]


def private(name: str, op_types: str, *operands: _Operand) -> list[OpPattern]:
    """One of these ops that nothing else reads. The rule gets it under this name."""
    return [once(named(name, each)) for each in any_of(op_types, *operands)]


def named(name: str, call: OpPattern) -> OpPattern:
    """The rule gets the node itself under this name."""
    return replace(call, name=name)


def is_a(node: Node, op_types: str) -> bool:
    """Whether it is one of these ops, and is neither kept nor foreign."""
    return node.op.name in _op_types(op_types)
