"""Applies rules until none applies."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from fusewright.errors import DefinitionError
from fusewright.ir.graph import Graph, Origin
from fusewright.ir.node import Node
from fusewright.rewrite.matcher import matches
from fusewright.rewrite.rules import Rule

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
        rewritten = _rewrite_once(graph, by_op, stop_after)
        if len(rewritten.rewrites) == len(graph.rewrites):
            return graph
        graph = rewritten
    culprits = sorted({str(origin.rule) for origin in graph.rewrites[-10:]})
    raise DefinitionError(f"rewriting does not end; these rules keep firing: {', '.join(culprits)}")


def _rewrite_once(graph: Graph, by_op: Mapping[str, list[Rule]], stop_after: int | None) -> Graph:
    """One sweep from inputs to outputs, with at most one rewrite at each node."""
    use_counts = graph.use_counts()
    claims = _claims(graph, by_op, use_counts)
    if not claims:
        return graph
    history, made_by = list(graph.rewrites), {}

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        current = node.with_inputs(inputs)
        best = next(_candidates(current, by_op, use_counts), None)
        may_go_on = stop_after is None or len(history) < stop_after
        if best and may_go_on and best.rule.pattern.weight >= claims.get(node, 0):
            current, made_by[node] = best.replacement, best.rule.name
            history.append(Origin(graph.origin(node).line, best.rule.name))
        if current is not node:
            use_counts[current] += use_counts[node]
        return current

    return replace(graph.rebuild(visit, made_by), rewrites=tuple(history))


def _claims(graph: Graph, by_op: Mapping[str, list[Rule]], use_counts: Counter[Node]) -> dict[Node, int]:
    """The weight of the heaviest match over each node, so that `1/y` waits for `(1/y) * x`."""
    claims: dict[Node, int] = {}
    for node in graph.nodes:
        if best := next(_candidates(node, by_op, use_counts), None):
            for covered in best.covered:
                claims[covered] = max(claims.get(covered, 0), best.rule.pattern.weight)
    return claims


def _candidates(node: Node, by_op: Mapping[str, list[Rule]], use_counts: Counter[Node]) -> Iterator[_Candidate]:
    for rule in by_op.get(node.op.name, ()):
        for match in matches(rule.pattern, node, use_counts):
            replacement = rule.apply(node, match)
            if replacement is not None and replacement is not node:
                yield _Candidate(rule, replacement, match.covered)
