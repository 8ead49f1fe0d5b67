"""Rewrite rules, each a pattern and a function that gives the replacement, and the driver that applies them."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusewright.errors import DefinitionError
from fusewright.ir.graph import Graph, Origin
from fusewright.ir.node import Node
from fusewright.ops.tensor import Tensor, as_dtype, as_tensor, promotion_class
from fusewright.ops.views import broadcast_to
from fusewright.passes.rewrite.patterns import Kind, Match, OpPattern, Variable, kinds_around, matches, may_match
from fusewright.pickling import stable


@dataclass(frozen=True)
class Decline:
    """What a rule returns when its condition does not hold."""

    reason: str


@stable
@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    pattern: OpPattern
    replace: Callable[..., Any]
    changes_rounding: bool

    def may_apply(self, kinds: Sequence[Kind]) -> bool:
        """False if it applies to no node that has these kinds around it."""
        return may_match(self.pattern, kinds)

    def apply(self, node: Node, match: Match, use_counts: Mapping[Node, int]) -> Node | Decline:
        """The replacement for `node`, which has its type."""
        bound = {name: Tensor(value) if isinstance(value, Node) else value for name, value in match.bindings.items()}
        result = self.replace(**bound)
        if isinstance(result, Decline):
            return result
        if result is None:
            raise DefinitionError(f"the rule {self.name} returned None, not a replacement or a Decline")
        tensor = as_dtype(result, node.dtype) if isinstance(promotion_class(result), type) else as_tensor(result)
        try:
            replacement: Node = broadcast_to(tensor, node.shape).node
        except ValueError:
            replacement = tensor.node
        if replacement.type != node.type:
            raise DefinitionError(f"the rule {self.name} replaced {node.type} by {replacement.type}")
        return replacement


def rule(pattern: Callable[..., Any], *, changes_rounding: bool) -> Callable[[Callable[..., Any]], Rule]:
    """Declare a rewrite: what matches `pattern` becomes what the decorated function returns.

    Both take the same parameters, which are the pattern's variables. A rule that `changes_rounding`, or the
    overflow of an intermediate, is used only under `fastmath`.
    """
    names = list(inspect.signature(pattern).parameters)
    tree = pattern(*map(Variable, names))

    def declare(replace: Callable[..., Any]) -> Rule:
        if not isinstance(tree, OpPattern):
            raise DefinitionError(f"the pattern of {replace.__name__} must apply an op")
        if sorted(inspect.signature(replace).parameters) != sorted(names):
            raise DefinitionError(f"{replace.__name__} must take its pattern's variables: {', '.join(names)}")
        if unused := set(names) - tree.variables():
            raise DefinitionError(f"the pattern of {replace.__name__} does not use {min(unused)}")
        return Rule(replace.__name__, tree, replace, changes_rounding)

    return declare


_REWRITES_PER_NODE = 20  # far more than rules that simplify ever need
_LAST_BIT_MATTERS = Decline("it changes the rounding of a value whose last bit matters")


class _Candidate(NamedTuple):
    rule: Rule
    replacement: Node
    covered: tuple[Node, ...]


class _Attempt(NamedTuple):
    """What came of trying the rules at a node. A node never changes, so it holds while the use counts read do."""

    best: _Candidate | None
    counts_read: Mapping[Node, int | None]
    is_exact: bool | None
    """Whether its last bit mattered, if that was asked."""


def rewrite(graph: Graph, rules: Iterable[Rule], stop_after: int | None = None) -> Graph:
    """Rewrite to a fixed point, or until the graph's history holds `stop_after` rewrites."""
    return Rewriter(rules).run(graph, stop_after)


class Rewriter:
    """Applies rules until none applies. Run again, it tries them only where the graph has changed."""

    def __init__(self, rules: Iterable[Rule], exact_nodes: Callable[[Graph], Container[Node]] = lambda _: ()) -> None:
        """No rule that changes rounding is used at the `exact_nodes` of a graph."""
        self._exact_nodes = exact_nodes
        # Rules are indexed by the ops of a node and of its operands, so that few are tried at each.
        self._by_op: dict[str, list[Rule]] = defaultdict(list)
        for each in sorted(rules, key=lambda each: -each.pattern.weight):
            self._by_op[each.pattern.definition.name].append(each)
        self._by_kinds: dict[tuple[Kind, ...], list[Rule]] = {}
        self._attempts: dict[Node, _Attempt] = {}

    def run(self, graph: Graph, stop_after: int | None = None) -> Graph:
        limit = len(graph.rewrites) + _REWRITES_PER_NODE * len(graph.nodes)
        while len(graph.rewrites) <= limit:
            self._attempts = {node: self._attempts[node] for node in graph.nodes if node in self._attempts}
            before, graph = graph, self._sweep(graph, stop_after)
            if len(graph.rewrites) == len(before.rewrites):
                return graph
        culprits = sorted({str(origin.rule) for origin in graph.rewrites[-10:]})
        raise DefinitionError(f"rewriting does not end; these rules keep firing: {', '.join(culprits)}")

    def _sweep(self, graph: Graph, stop_after: int | None) -> Graph:
        """One pass from inputs to outputs, with at most one rewrite at each node."""
        use_counts, exact = graph.use_counts(), functools.cache(lambda: self._exact_nodes(graph))
        declined: list[tuple[Origin, list[tuple[str, str]]]] = []

        def best_at(node: Node, original: Node) -> _Candidate | None:
            if node.op.name not in self._by_op:
                return None
            if attempt := self._attempts.get(node):
                best, counts, was_exact = attempt
                is_current = not counts or [*map(use_counts.get, counts)] == [*counts.values()]
                if is_current and (was_exact is None or was_exact == (original in exact())):
                    return best
            reasons: list[tuple[str, str]] = []
            attempt = self._attempts[node] = self._attempt(node, use_counts, lambda: original in exact(), reasons)
            if reasons:
                declined.append((graph.origin(original), reasons))
            return attempt.best

        # The weight of the heaviest match over each node, so that `1/y` waits for `(1/y) * x`.
        heaviest: dict[Node, int] = {}
        roots = [node for node in graph.nodes if node.op.name in self._by_op]
        deep = [node for node in roots if self._may_cover_others(node, use_counts)]
        for best in filter(None, map(best_at, deep, deep)):
            for covered in best.covered:
                heaviest[covered] = max(heaviest.get(covered, 0), best.rule.pattern.weight)
        made_by: dict[Node, str] = {}

        def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
            current = node.with_inputs(inputs)
            may_rewrite = stop_after is None or len(graph.rewrites) + len(made_by) < stop_after
            best = best_at(current, node) if may_rewrite else None
            if best and best.rule.pattern.weight >= heaviest.get(node, 0):
                current, made_by[node] = best.replacement, best.rule.name
            if current is not node:
                use_counts[current] = use_counts.get(current, 0) + use_counts[node]
            return current

        result = graph.rebuild(visit, made_by) if heaviest or any(map(best_at, roots, roots)) else graph
        return dataclasses.replace(result, declined=(*graph.declined, *declined)) if declined else result

    def _rules_at(self, node: Node) -> list[Rule]:
        if (rules := self._by_kinds.get(kinds := kinds_around(node))) is None:
            rules = self._by_kinds[kinds] = [each for each in self._by_op[node.op.name] if each.may_apply(kinds)]
        return rules

    def _may_cover_others(self, node: Node, use_counts: Mapping[Node, int]) -> bool:
        """Other nodes are not tried ahead of the sweep, which builds most of them anew and so tries them anyway."""
        if node in self._attempts:
            return True
        return any(each.pattern.is_nested and matches(each.pattern, node, use_counts) for each in self._rules_at(node))

    def _attempt(
        self, node: Node, use_counts: Counter[Node], is_exact: Callable[[], bool], reasons: list[tuple[str, str]]
    ) -> _Attempt:
        """Try the rules, the heaviest first, until one gives a replacement. Those that decline add to `reasons`."""
        counts, was_exact = _WatchedCounts(use_counts), None
        for each in self._rules_at(node):
            for match in matches(each.pattern, node, counts):
                outcome = each.apply(node, match, counts)
                if each.changes_rounding and isinstance(outcome, Node) and (was_exact := is_exact()):
                    outcome = _LAST_BIT_MATTERS
                if isinstance(outcome, Decline):
                    reasons.append((each.name, outcome.reason))
                elif outcome is not node:
                    return _Attempt(_Candidate(each, outcome, match.covered), counts.read, was_exact)
        return _Attempt(None, counts.read, was_exact)


class _WatchedCounts(Mapping[Node, int]):
    """Use counts that remember which of them were read."""

    def __init__(self, counts: Counter[Node]) -> None:
        self._counts = counts
        self.read: dict[Node, int | None] = {}

    def __getitem__(self, node: Node) -> int:
        count = self.read[node] = self._counts.get(node)
        if count is None:
            raise KeyError(node)
        return count

    def get(self, node: Node, default: Any = None) -> Any:
        count = self.read[node] = self._counts.get(node)
        return default if count is None else count

    def __iter__(self) -> Iterator[Node]:
        return iter(self._counts)

    def __len__(self) -> int:
        return len(self._counts)
