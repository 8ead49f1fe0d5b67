"""From a traced graph to a plan of kernels, as one flat list of passes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from fusewright.driver.specialization import SpecializationKey
from fusewright.ir.graph import Graph
from fusewright.kernel.printer import format_stage
from fusewright.ops.loops import throughout
from fusewright.passes import simplify
from fusewright.passes.concatenation import flatten_concatenations, limit_nesting
from fusewright.passes.decompose import decompose, tile_products
from fusewright.passes.fold import fold_constants
from fusewright.passes.loops import simplify_loops
from fusewright.passes.manager import Pass, PassManager
from fusewright.passes.memory import bufferize, drop_dead_stores, forward_stores, skip_unread_parts
from fusewright.passes.rewrite.rules import Rule, rewrite
from fusewright.schedule.plan import Kernel, Plan
from fusewright.schedule.scheduler import schedule
from fusewright.support.debug import Debug
from fusewright.support.interpreter import no_full_collections
from fusewright.support.records import immutable
from fusewright.symbolic.dims import Values
from fusewright.symbolic.sizes import Sizes
from fusewright.targets.sizing.guards import GuardSet
from fusewright.targets.target import Program, Target


@immutable
class Options:
    """What the user chooses."""

    fastmath: bool = False
    rules: Sequence[Rule] = ()


@dataclass(eq=False)
class Planned:
    """A plan for one target, with the graphs that it came from, which reports show."""

    key: SpecializationKey
    target: Target
    traced: Graph
    optimized: Graph
    plan: Plan
    guards: GuardSet
    """What the plan assumes of the sizes: which views overlap, and where the parts of an array meet."""
    _program: Program | None = None

    def program(self) -> Program:
        if self._program is None:
            self._program = self.target.compile(self.plan, self.key.host_scalars)
        return self._program

    def source(self, kernel: Kernel, sizes: Values) -> tuple[str, str]:
        """The language and the text of a kernel's code."""
        return self.target.source(kernel, self.plan, self.key.host_scalars, sizes)


@no_full_collections()
def make_plan(
    key: SpecializationKey, target: Target, options: Options, values: Values, probes: Sequence[Values] = ()
) -> Planned:
    """Whatever a pass or the scheduler asks about the sizes is answered from `values`, and becomes a guard."""
    debug, sizes = Debug.from_environment(), Sizes(values, probes if target.capabilities.takes_empty_loops else ())
    traced = key.graph.substitute(dict(key.small_extents))
    optimized = optimize(traced, target, options, debug, sizes)
    plan = schedule(optimized, key.layouts, key.output_orders, sizes, target.capabilities, options.fastmath)
    debug.show("loops", lambda: "\n\n".join(map(format_stage, plan.stages)))
    return Planned(key, target, traced, optimized, plan, GuardSet(sizes.guards, plan.varying))


def optimize(graph: Graph, target: Target, options: Options, debug: Debug, sizes: Sizes) -> Graph:
    """From any graph to one of primitives only, whose writes can all be done in place."""

    def rewriting(rules: Iterable[Rule]) -> Callable[[Graph], Graph]:
        allowed = [rule for rule in rules if options.fastmath or not rule.changes_rounding]
        return lambda graph: rewrite(graph, allowed, debug.stop_after)

    passes: list[Pass] = [
        *target.passes,
        ("folding", fold_constants),
        ("rewriting", rewriting((*options.rules, *simplify.RULES))),
        ("skipping unread parts", partial(skip_unread_parts, sizes=sizes)),
        ("flattening concatenations", lambda graph: limit_nesting(flatten_concatenations(graph))),
        ("tiling products", partial(tile_products, tile=target.tile, sizes=sizes)),
        ("decomposition", decompose),
        ("forwarding", partial(forward_stores, sizes=sizes)),
        ("folding", fold_constants),
        ("rewriting", rewriting(simplify.RULES)),  # a user's rule might recover a composite
        ("contraction", rewriting(simplify.CONTRACTIONS if options.fastmath else ())),
        ("simplifying loops", lambda graph: forward_stores(simplify_loops(graph), sizes)),
        ("bufferization", bufferize),
        ("dropping dead stores", partial(drop_dead_stores, sizes=sizes)),
    ]
    manager = PassManager(debug)
    manager.begin(graph)
    return manager.run(graph, [(name, partial(throughout, run=run)) for name, run in passes])
