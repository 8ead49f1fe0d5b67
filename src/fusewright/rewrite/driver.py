"""Applies rules until none applies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from fusewright.errors import DefinitionError
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.rewrite.matcher import matches
from fusewright.rewrite.rules import Decline, Rule

_REWRITES_PER_NODE = 20  # far more than rules that simplify ever need


class _Candidate(NamedTuple):
    rule: Rule
    replacement: Node
    covered: tuple[Node, ...]


def rewrite(graph: Graph, rules: Iterable[Rule], stop_after: int | None = None) -> Graph:
    """Rewrite to a fixed point, or until the graph's history holds `stop_after` rewrites."""
    by_op: dict[str, list[Rule]] = defaultdict(list)
    for rule in sorted(rules, key=lambda rule: -rule.pattern.weight):
        by_op[rule.pattern.definition.name].append(rule)
    limit = len(graph.rewrites) + _REWRITES_PER_NODE * len(graph.nodes)
    while len(graph.rewrites) <= limit:
        before, graph = graph, _Sweep(graph, by_op).run(stop_after)
        if len(graph.rewrites) == len(before.rewrites):
            return graph
    culprits = sorted({str(origin.rule) for origin in graph.rewrites[-10:]})
    raise DefinitionError(f"rewriting does not end; these rules keep firing: {', '.join(culprits)}")


class _Sweep:
    """From inputs to outputs, with at most one rewrite at each node."""

    def __init__(self, graph: Graph, by_op: Mapping[str, list[Rule]]) -> None:
        self._graph, self._by_op = graph, by_op
        self._use_counts = graph.use_counts()
        self._declined = dict.fromkeys(graph.declined)

    def run(self, stop_after: int | None) -> Graph:
        graph, claims = self._graph, self._claims()
        made_by: dict[Node, str] = {}

        def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
            current = node.with_inputs(inputs)
            best = (
                self._best(current, node)
                if stop_after is None or len(graph.rewrites) + len(made_by) < stop_after
                else None
            )
            if best and best.rule.pattern.weight >= claims.get(node, 0):
                current, made_by[node] = best.replacement, best.rule.name
            if current is not node:
                self._use_counts[current] += self._use_counts[node]
            return current

        rewritten = graph.rebuild(visit, made_by) if claims else graph
        return replace(rewritten, declined=self._declined.keys())

    def _claims(self) -> dict[Node, int]:
        """The weight of the heaviest match over each node, so that `1/y` waits for `(1/y) * x`."""
        claims: dict[Node, int] = {}
        for node in self._graph.nodes:
            if best := self._best(node, node):
                for covered in best.covered:
                    claims[covered] = max(claims.get(covered, 0), best.rule.pattern.weight)
        return claims

    def _best(self, node: Node, original: Node) -> _Candidate | None:
        for rule in self._by_op.get(node.op.name, ()):
            for match in matches(rule.pattern, node, self._use_counts):
                outcome = rule.apply(node, match, self._use_counts)
                if isinstance(outcome, Decline):
                    self._declined[self._graph.origin(original)._replace(rule=rule.name), outcome.reason] = None
                elif outcome is not node:
                    return _Candidate(rule, outcome, match.covered)
        return None
