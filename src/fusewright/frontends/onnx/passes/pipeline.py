"""From an imported graph to the smallest that we can find: one flat list of passes that runs to a fixed point."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import partial

from fusewright.frontends.onnx.io.reader import Imported
from fusewright.frontends.onnx.nodes import ABSENT, stored_bytes
from fusewright.frontends.onnx.operator import bodies_in
from fusewright.frontends.onnx.passes.bodies import INLINING, inline_branches, optimize_bodies
from fusewright.frontends.onnx.passes.exactness import exact_nodes
from fusewright.frontends.onnx.passes.folding import FOLDING, MERGING, OnnxFolder, merge_equal_weights
from fusewright.frontends.onnx.passes.sizes import SHARING, operator_count, share_sizes, unify_extents
from fusewright.frontends.onnx.passes.splits import SPLITTING, merge_slices_into_split
from fusewright.frontends.onnx.passes.verifier import OnnxVerifier
from fusewright.frontends.onnx.rules import RULES
from fusewright.ir.graph import Graph
from fusewright.passes.fold import fold_constants
from fusewright.passes.manager import Pass, PassManager
from fusewright.passes.rewrite.rules import Rewriter
from fusewright.support.debug import Debug
from fusewright.support.records import immutable

UNIFYING = "unify_extents"
STEPS = {
    FOLDING: "A node whose inputs are all constants becomes a constant, within the budget.",
    UNIFYING: "Extents of the inputs that some node needs to be equal, or not to be zero, are taken to be so.",
    SHARING: "Each tensor of sizes is computed once, by the shortest way, or becomes a constant.",
    INLINING: "An If whose condition is known becomes its branch.",
    SPLITTING: "Slices that cut one value into all its parts become one Split.",
    MERGING: "Large weights that are equal become one.",
} | {rule.name: (rule.replace.__doc__ or "").partition("\n")[0] for rule in RULES}
"""What each rule and pass that can be skipped does."""

ROUNDING = tuple(dict.fromkeys(rule.name for rule in RULES if rule.changes_rounding))

_MOST_ROUNDS = 12


@immutable
class Settings:
    budget: int
    """The bytes that folding may add."""
    fold_shared: bool = True
    skip: Collection[str] = ()
    patience: int | None = None
    """A round that changes fewer than one node in so many is the last. Without this, only one that changes none is."""


def optimize(imported: Imported, settings: Settings, tell: Callable[[str], None], then: Iterable[Pass] = ()) -> Graph:
    """`tell` is given a line of progress for each round. The passes in `then` run once, at the end."""
    return _Optimizer(imported, settings).run(imported.graph, tell, then)


def could_fold_more(imported: Imported, graph: Graph) -> bool:
    """Whether a larger budget might make a difference."""
    ready = (x for x in graph.nodes if x.inputs and all(each.is_constant or each is ABSENT for each in x.inputs))
    return any(map(OnnxFolder(imported.model.blobs.scratch).may_fold, ready))


class _Optimizer:
    """Holds what the main graph and its subgraphs share: the rules, the folder and its budget."""

    def __init__(self, imported: Imported, settings: Settings) -> None:
        self._dialect, self._settings = imported.dialect, settings
        self._folder, self._budget = OnnxFolder(imported.model.blobs.scratch), settings.budget
        present = _op_names(imported.graph)
        self._rules = [x for x in RULES if x.name not in settings.skip and x.suits(self._dialect, present)]
        self._manager = PassManager(Debug.from_environment(), OnnxVerifier())

    def run(self, graph: Graph, tell: Callable[[str], None], then: Iterable[Pass]) -> Graph:
        self._manager.begin(graph)
        # Only the main graph's extents are unified: what a branch implies does not hold where it is not taken.
        passes = [(UNIFYING, unify_extents), *self._passes(outputs_are_sensitive=False)]
        for number in range(_MOST_ROUNDS):
            tell(f"Optimizing, round {number + 1}: {operator_count(graph):,} nodes")
            graph, is_done = self._round(graph, passes)
            if is_done:
                break
        return self._manager.run(graph, then)

    def _run_on_body(self, body: Graph, outputs_are_sensitive: bool) -> Graph:
        """One round only. It has its next with the graph around it."""
        return self._round(body, self._passes(outputs_are_sensitive))[0]

    def _passes(self, outputs_are_sensitive: bool) -> list[Pass]:
        rewriter = Rewriter(self._rules, partial(exact_nodes, outputs_are_sensitive=outputs_are_sensitive))
        return [
            (INLINING, inline_branches),
            (FOLDING, self._fold),
            ("rewriting", partial(rewriter.run, stop_after=self._manager.debug.stop_after)),
            (SHARING, partial(share_sizes, dialect=self._dialect)),
            (SPLITTING, partial(merge_slices_into_split, dialect=self._dialect)),
            ("subgraphs", partial(optimize_bodies, self._run_on_body, outputs_are_sensitive)),
        ]

    def _round(self, before: Graph, passes: list[Pass]) -> tuple[Graph, bool]:
        """The graph after each pass has run once, and whether it has reached a fixed point."""
        graph = self._run_unless_skipped(before, passes)
        if not self._has_settled(before, graph):
            return graph, False
        # Merging comes last, since a weight that is shared can take in no BatchNormalization.
        merged = self._run_unless_skipped(graph, [(MERGING, merge_equal_weights)])
        return merged, merged is graph or self._settings.patience is not None

    def _has_settled(self, before: Graph, after: Graph) -> bool:
        old, new, patience = _progress(before), _progress(after), self._settings.patience
        if patience is None or len(old) != len(new):
            return old == new
        return all(
            (changes - earlier) * patience < max(count, 1)
            for (_, earlier), (count, changes) in zip(old, new, strict=True)
        )

    def _run_unless_skipped(self, graph: Graph, passes: list[Pass]) -> Graph:
        return self._manager.run(graph, [(name, run) for name, run in passes if name not in self._settings.skip])

    def _fold(self, graph: Graph) -> Graph:
        """One budget serves all rounds and all subgraphs."""
        result = fold_constants(graph, budget=self._budget, fold_shared=self._settings.fold_shared, folder=self._folder)
        if result is not graph:
            self._budget = max(0, self._budget - max(0, self._weight_of(result) - self._weight_of(graph)))
        return result

    def _weight_of(self, graph: Graph) -> int:
        return sum(stored_bytes(x.type) or 0 if x.is_constant else self._folder.node_bytes for x in graph.nodes)


def _op_names(graph: Graph) -> set[str]:
    inner = (_op_names(body.graph) for node in graph.nodes for body in bodies_in(node))
    return {node.op.name for node in graph.nodes}.union(*inner)


def _progress(graph: Graph) -> list[tuple[int, int]]:
    """A measure that changes with any gain. Sizes may be built anew in every round, so graphs cannot be compared."""
    inner = (each for node in graph.nodes for body in bodies_in(node) for each in _progress(body.graph))
    return [(operator_count(graph), sum(each.rule != SHARING for each in graph.rewrites)), *inner]
