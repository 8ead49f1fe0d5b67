"""The pass manager. Every pipeline runs its passes through it, so all are verified and logged in the same way."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import field
from functools import partial
from typing import TypeAlias

from fusewright.errors import VerificationError
from fusewright.ir.graph import Graph, Origin
from fusewright.ir.printer import format_graph
from fusewright.ir.verifier import Verifier
from fusewright.support.debug import Debug
from fusewright.support.records import immutable

Pass: TypeAlias = tuple[str, Callable[[Graph], Graph]]
"""A name for logs and errors, and a pure function from graph to graph."""


@immutable
class PassManager:
    """It verifies and logs only as `FUSEWRIGHT_DEBUG` asks. The tests always ask it to verify."""

    debug: Debug
    verifier: Verifier = field(default_factory=Verifier)

    def begin(self, graph: Graph) -> None:
        """Log and verify the graph that a pipeline is given, so that no pass is blamed for its faults."""
        self.debug.show("the graph as given", partial(format_graph, graph))
        self._verify("before any pass", graph, None)

    def run(self, graph: Graph, passes: Iterable[Pass]) -> Graph:
        """Raises `VerificationError`, with the name of the first pass that breaks the graph."""
        for name, transform in passes:
            before, graph = graph, transform(graph)
            self.debug.show(f"after {name}", partial(_changes, before, graph))
            self._verify(f"after {name}", graph, before)
        return graph

    def _verify(self, when: str, graph: Graph, before: Graph | None) -> None:
        if self.debug.verifies and graph != before:
            try:
                self.verifier.verify(graph, before)
            except VerificationError as error:
                raise VerificationError(f"{when}: {error}") from None


def _changes(before: Graph, after: Graph) -> str:
    fired = list(enumerate(after.rewrites, start=1))[len(before.rewrites) :]
    earlier = _declined(before)
    declined = [each for each in _declined(after) if each not in earlier]
    lines = [f"rewrite {number}: {origin.rule} at {_place(origin)}" for number, origin in fired]
    lines += [f"{rule} declined at {place}: {why}" for place, rule, why in declined]
    return "\n".join([*lines, format_graph(after) if after != before else "(no change)"])


def _declined(graph: Graph) -> dict[tuple[str, str, str], None]:
    return dict.fromkeys((_place(origin), rule, why) for origin, reasons in graph.declined for rule, why in reasons)


def _place(origin: Origin) -> str:
    """A line of the user's source, or the name of a value of their model."""
    return str(origin.line or (origin.value.name if origin.value else "a new node"))
