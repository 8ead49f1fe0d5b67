"""A graph is only its inputs and outputs. A node that no output needs is not in it, so there is no dead code."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import field, replace
from typing import Any, NamedTuple

from fusewright.errors import SourceLine
from fusewright.ir.node import Node
from fusewright.support.dag import postorder
from fusewright.support.records import immutable
from fusewright.symbolic.dims import Dim


class Origin(NamedTuple):
    """The user's line that a node stands for, and the rule that last made it."""

    line: SourceLine | None = None
    rule: str | None = None
    value: Any = None
    """The value of an imported model that it computes, in that front end's own type."""


_NO_ORIGIN = Origin()
_INPUTS = operator.attrgetter("inputs")

Visit = Callable[[Node, tuple[Node, ...]], Node | None]


@immutable
class Graph:
    """Graphs with the same nodes are equal, whatever their history, which is how a new trace finds an old plan."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    written: tuple[int, ...] = ()
    """The inputs that are changed in place. The first outputs are their final contents, in this order."""
    # Interned nodes are shared between graphs, so their history is kept here.
    origins: Mapping[Node, Origin] = field(default_factory=dict, compare=False)
    rewrites: tuple[Origin, ...] = field(default=(), compare=False)
    declined: tuple[tuple[Origin, Collection[tuple[str, str]]], ...] = field(default=(), compare=False)
    """Places, each with the rules that match there and do not apply, and their reasons."""

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """Every node that the outputs need, each after its inputs."""
        return postorder(self.outputs, _INPUTS)

    def origin(self, node: Node) -> Origin:
        return self.origins.get(node, _NO_ORIGIN)

    def use_counts(self) -> Counter[Node]:
        """How many nodes read each node; being an output counts as one more."""
        counts = Counter(itertools.chain.from_iterable(map(set, map(_INPUTS, self.nodes))))
        counts.update(set(self.outputs))
        return counts

    def readers(self) -> dict[Node, list[Node]]:
        """The nodes that read each node, in the graph's order."""
        readers: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for operand in set(node.inputs):
                readers[operand].append(node)
        return readers

    def rebuild(self, visit: Visit, made_by: Mapping[Node, str] | None = None) -> Graph:
        """A new graph, with each node replaced by `visit(node, its new inputs)`, or kept where that is None.

        New nodes inherit the origin of the node that they replace. `made_by` names the rule behind a
        replacement, by old node; `visit` may fill it as it goes.
        """
        rebuilt: dict[Node, Node] = {}
        origins: dict[Node, Origin] = {}
        for node in dict.fromkeys((*self.inputs, *self.nodes)):
            inputs = tuple(map(rebuilt.__getitem__, node.inputs))
            new = rebuilt[node] = visit(node, inputs) or node.with_inputs(inputs)
            origin = self.origins.get(node, _NO_ORIGIN)
            if made_by and node in made_by:
                origin = Origin(origin.line, made_by[node], origin.value)
            if new.inputs != inputs and new not in origins:  # `visit` may have made intermediates too
                for made in postorder(new.inputs, lambda x: () if x in origins else x.inputs):
                    origins.setdefault(made, Origin(origin.line, origin.rule))
            if origins.setdefault(new, origin).value is None and origin.value is not None:
                origins[new] = origin
        return replace(
            self,
            inputs=tuple(rebuilt[node] for node in self.inputs),
            outputs=tuple(rebuilt[node] for node in self.outputs),
            origins=origins,
            rewrites=(*self.rewrites, *(self.origin(x)._replace(rule=rule) for x, rule in (made_by or {}).items())),
        )

    def substitute(self, sizes: Mapping[str, Dim]) -> Graph:
        """The same graph with symbols replaced."""
        return self.rebuild(lambda node, inputs: Node(node.op.substitute(sizes), *inputs)) if sizes else self
