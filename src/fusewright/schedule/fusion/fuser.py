"""Decides which values are stored, and which kernel computes each.

The graph is walked from its outputs back. By the time a node is reached, all its readers have said at which index and
inside which loops they want it. It is computed right there, in each of them, unless that repeats real work; then it is
stored, by one of those kernels if one covers it. Every grouping is correct that has no cycle and keeps each value
within the epochs that the timeline allows it, so only speed rests on the cost model, `_refusal`.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Sequence

from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.kernel.expr import REDUCTION_COST, Axis, axes_in
from fusewright.ops.chasing import Chase
from fusewright.ops.loops import Iterate, Scan
from fusewright.ops.memory import Gather, Update, is_memory
from fusewright.ops.products import Product
from fusewright.ops.reductions import Reduce
from fusewright.ops.views import View
from fusewright.schedule.fusion.analysis import Facts, FusionAnalysis, is_computed
from fusewright.schedule.fusion.groups import Group, Index, Nest, Occurrence, Use, Write
from fusewright.schedule.loops.index_set_splitting import SURE_PIECES
from fusewright.schedule.memory.ordering import MOST_STORES, is_effect, reads_in_step
from fusewright.schedule.memory.timeline import Timeline, memory_operands
from fusewright.support.dag import postorder
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import are_tangled, broadcast_index
from fusewright.symbolic.sizes import Sizes

_MOST_SITES = 1000  # LLVM takes more than linear time over one function

# Costs are in additions per element.
_CHEAP = 4  # less than a trip through memory
_WORTH_STORING = 12
_RUNAWAY = 2000  # bounds the code for long chains of recomputed values; no ordinary formula gets there


def fuse(
    graph: Graph, analysis: FusionAnalysis, timeline: Timeline, sizes: Sizes
) -> tuple[list[Group], dict[Node, str]]:
    """The groups, in an order in which they can run, and why each stored intermediate was not fused."""
    fuser = _Fuser(graph, analysis, timeline, sizes)
    for node in reversed(graph.nodes):
        fuser.place(node)
    groups = postorder(reversed(fuser.groups), lambda group: group.waits_for)
    return sorted(groups, key=lambda group: (group.epoch, bool(group.effects))), fuser.refusals


class _Fuser:
    def __init__(self, graph: Graph, analysis: FusionAnalysis, timeline: Timeline, sizes: Sizes) -> None:
        self.groups: list[Group] = []
        self.refusals: dict[Node, str] = {}
        self._analysis, self._facts, self._timeline, self._sizes = analysis, analysis.facts, timeline, sizes
        self._outputs = set(graph.outputs)
        self._panels = {node.inputs[1] for node in graph.nodes if isinstance(node.op, Product)}
        self._uses: dict[Node, dict[Use, None]] = defaultdict(dict)
        self._axes: dict[tuple[Dim, int], Axis] = {}
        self._effects = [self._effect_use(epoch, effects) for epoch, effects in enumerate(timeline.epochs)]

    def place(self, node: Node) -> None:
        uses = list(self._uses.pop(node, ()))
        if is_effect(node):
            uses = [self._effects[self._timeline.epoch_of[node]]]
            if isinstance(node.op, Update):
                uses[0].group.writes.append(Write(node, uses[0].index, uses[0].nest))
        elif is_memory(node):
            return
        elif reason := self._why_apart(node, uses):
            if node not in self._outputs:
                self.refusals[node] = reason
            uses = self._store(node, uses, may_cover=False)
        elif node in self._outputs:
            uses = self._store(node, uses) if is_computed(node) else uses + self._store(node, [])
        elif is_computed(node) and (reason := _refusal(node, self._facts[node], uses, self._sizes)):
            self.refusals[node] = reason
            uses = self._store(node, uses)
        sites: dict[tuple[Group, Index], Occurrence] = {}
        for use in uses:
            if (site := sites.get((use.group, use.index))) is None:
                site = sites[use.group, use.index] = self._site(node, use)
                use.group.sites.append(site)
            self._demand_inputs(site, use)

    def _why_apart(self, node: Node, uses: Sequence[Use]) -> str | None:
        """Why none of the kernels that read the node may compute it, whatever that would save."""
        if node in self._timeline.stored:
            return self._timeline.stored[node]
        if isinstance(node.op, View) and any(are_tangled(node.op.index_map.source, use.index) for use in uses):
            return "its index would take too many divisions"
        is_long = is_computed(node) and any(len(use.group.sites) >= _MOST_SITES for use in uses)
        return "its kernel would be too long" if is_long else None

    def _site(self, node: Node, use: Use) -> Occurrence:
        op, inputs = node.op, node.inputs
        if isinstance(op, View):
            return Occurrence(node, use.index, (op.index_map(use.index),), ())
        if isinstance(op, Reduce):
            order = [axis for axis in self._analysis.seen(inputs[0]).order(inputs[0].type.rank) if axis in op.axis]
            axes = self._loops(inputs[0].shape, order, use.own_nest)
            index = tuple(axes[place].index if place in axes else position for place, position in enumerate(use.index))
            return Occurrence(node, use.index, (index,), tuple(axes.values()))
        if isinstance(op, Iterate):
            (loop,) = self._loops((op.trip_count,), [0], use.own_nest).values()
            operands = tuple(broadcast_index((loop.index, *use.index), x.shape) for x in inputs)
            return Occurrence(node, use.index, operands, (loop,))
        if isinstance(op, Chase):
            operands = tuple(broadcast_index(use.index, x.shape) for x in inputs[op.tables :])
            return Occurrence(node, use.index, operands, ())
        # The first input of these is not read at the site's own index.
        if isinstance(op, (Gather, Update)):
            read = inputs[1:]
        else:
            read = () if memory_operands(node) or is_effect(node) else inputs
        return Occurrence(node, use.index, tuple([broadcast_index(use.index, x.shape) for x in read]), ())

    def _demand_inputs(self, site: Occurrence, use: Use) -> None:
        """Record where the site wants each of its operands."""
        is_hoisted = isinstance(site.node.op, Reduce) or _is_costly(site.node, self._facts[site.node])
        nest = (use.own_nest if is_hoisted else use.nest) + site.reduced
        for operand, index in site.reads:
            self._uses[operand][Use(use.group, index, nest, site.node if site.reduced else use.reduction)] = None
        for operand in memory_operands(site.node):
            self._uses[self._timeline.memory_behind(operand)][Use(use.group, (), (), None)] = None

    def _loops(self, shape: Shape, order: Sequence[int], taken: Nest = ()) -> dict[int, Axis]:
        """A loop for each axis. Equal extents get the same name, so that the passes of a softmax share expressions."""
        loops: dict[int, Axis] = {}
        for place in order:
            if shape[place] != 1:
                loops[place] = self._axis(shape[place], (*taken, *loops.values()))
        return loops

    def _axis(self, extent: Dim, taken: Nest) -> Axis:
        copy = 0
        while self._axes.get((extent, copy)) in taken:
            copy += 1
        if (extent, copy) not in self._axes:
            self._axes[extent, copy] = Axis.named(f"i{len(self._axes)}", extent)
        return self._axes[extent, copy]

    def _domain(self, shape: Shape, order: Sequence[int], innermost: Container[int]) -> tuple[Index, Nest]:
        axes = self._loops(shape, sorted(order, key=innermost.__contains__))
        return tuple(axes[place].index if place in axes else 0 for place in range(len(shape))), tuple(axes.values())

    def _effect_use(self, epoch: int, effects: Sequence[Node]) -> Use:
        first, facts = effects[0], self._facts[effects[0]]
        index, nest, is_ordered = Index(), Nest(), True
        if isinstance(first.op, Update):
            scatters, order = bool(first.op.axes), self._analysis.write_order(first)
            index, nest = self._domain(first.op.index_map.shape, order, () if scatters else facts.swept)
            is_ordered = scatters or first in self._timeline.in_products
        self.groups.append(Group(nest, facts, epoch, effects, is_ordered))
        return Use(self.groups[-1], index, nest, None)

    def _store(self, node: Node, uses: list[Use], may_cover: bool = True) -> list[Use]:
        """Have one kernel write the node and the others load it. Returns the uses that still compute it."""
        if 0 in node.shape:
            return []
        readers = dict.fromkeys(use.group for use in uses)
        covering = (
            _covering_use(node, self._facts[node], [use for use in uses if use.group is group], self._sizes)
            for group in readers
            if may_cover and _can_precede(group, readers)
        )
        write = next(filter(None, covering), None) or self._own_use(node, readers)
        write.group.writes.append(Write(node, write.index, write.own_nest))
        for group in readers:
            if group is not write.group:
                group.waits_for[write.group] = None
        return [use for use in uses if use.group is write.group] or [write]

    def _own_use(self, node: Node, readers: Collection[Group]) -> Use:
        """A loop nest made for the node, in a kernel with the same domain if there is one (horizontal fusion)."""
        facts, scan = self._facts[node], node.op if isinstance(node.op, Scan) else None
        order = self._analysis.output_order(node) or facts.order(node.type.rank)
        index, nest = self._domain(node.shape, order, [scan.axis] if scan else facts.swept)
        epoch = min([self._timeline.deadline(node), *(group.epoch for group in readers)])
        is_ordered = scan is not None or node in self._timeline.in_products
        is_apart = is_ordered or node in self._panels  # a sibling would prevent strip mining
        siblings = () if is_apart else self._siblings(node, index, nest, epoch)
        group = next((each for each in siblings if each not in readers and _can_precede(each, readers)), None)
        if group is None:
            group = Group(nest, facts, epoch, is_ordered=is_ordered)
            self.groups.append(group)
        return Use(group, index, nest, None)

    def _siblings(self, node: Node, index: Index, nest: Nest, last_epoch: int) -> Iterator[Group]:
        """Recent groups that have room for the node, loop over its domain, and run while it can be computed."""
        clobbers = self._timeline.hazards.of[node]
        effects = [use.group for use in self._effects[last_epoch::-1][:MOST_STORES]]
        for group in dict.fromkeys((*self.groups[: -MOST_STORES - 1 : -1], *effects)):
            is_in_time = self._timeline.earliest[node] < group.epoch <= last_epoch
            has_room = len(group.writes) < MOST_STORES and len(group.sites) < _MOST_SITES
            has_room = has_room and not any(write.node in self._panels for write in group.writes)
            if is_in_time and has_room and _share_a_domain(group, nest, self._facts[node], self._sizes):
                writers = [writer for writer in group.effects if writer in clobbers]
                in_step = all(reads_in_step(writer, clobbers[writer], self._sizes) for writer in writers)
                if not writers or (in_step and (index, nest) == (self._effects[group.epoch].index, group.nest)):
                    yield group


def _can_precede(group: Group, readers: Collection[Group]) -> bool:
    """Whether the group may store a value that all the other readers then wait for."""
    others = [each for each in readers if each is not group]
    if group.is_ordered or any(each.epoch < group.epoch + bool(group.effects) for each in others):
        return False
    return not any(earlier in others for earlier in postorder(group.waits_for, lambda each: each.waits_for))


def _share_a_domain(group: Group, nest: Nest, facts: Facts, sizes: Sizes) -> bool:
    if facts.spanning or group.facts.spanning or nest == group.nest:
        return (nest, facts.spanning) == (group.nest, group.facts.spanning)
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(nest, group.nest, strict=False))
    # Threads divide only the shared axes, so a short one is not enough unless both go row by row anyway.
    both_go_by_rows = all(each.has_reduction or each.swept for each in (facts, group.facts))
    shared = [axis for axis, _ in pairs]
    return bool(shared) and (both_go_by_rows or not _are_short(shared, sizes))


def _are_short(outermost: Sequence[Axis], sizes: Sizes) -> bool:
    """Whether these loops may have too few iterations for the threads."""
    return sizes.may_be_short(outermost[0].extent) and all(axis.is_small for axis in outermost[1:])


def _is_costly(node: Node, facts: Facts) -> bool:
    return is_computed(node) and (facts.has_reduction or facts.cost > _CHEAP)


def _refusal(node: Node, facts: Facts, uses: Sequence[Use], sizes: Sizes) -> str | None:
    """Why the node is not worth computing at each of its uses, or None if it is.

    A value larger than the arrays behind it, such as a matrix of pairwise distances, is recomputed rather than stored,
    unless it is itself a long reduction that a large axis would repeat.
    """
    is_broadcast = facts.outgrows_inputs(node.shape)
    for use in uses if _is_costly(node, facts) else ():
        if facts.spanning and (use.reduction or use.own_nest != use.nest):
            return "it reduces across threads, which must all finish before it is read"
        if not _can_hoist(facts, use) and not (is_broadcast and _can_repeat(facts, use)):
            return "it is costly, and a broadcast would compute it again and again"
        if _is_revisited(node, facts, use, sizes):
            return "it is costly, and a view would compute it again and again"
    if facts.cost >= _CHEAP and any(_is_a_few_rows(use, sizes) for use in uses):
        return "it is small, and a broadcast would compute it again and again"
    if len(uses) < 2:
        return None
    # Sweeps over one row share a value by keeping it. Others may have to compute it again, which long chains multiply.
    places = len({(use.group, use.index, use.own_nest) for use in uses})
    if (len(uses) - 1) * facts.cost > _RUNAWAY or (not is_broadcast and (places - 1) * facts.cost > _WORTH_STORING):
        return f"it is costly, and is read in {len(uses)} places that cannot all share it"
    return None


def _can_hoist(facts: Facts, use: Use) -> bool:
    """Whether the value can be computed once, above any loop that repeats it, in a register or a row."""
    if use.own_nest == use.nest:
        return True
    if all(axis.is_small for axis in use.nest) and not (facts.has_reduction and use.own_nest != use.outer_nest):
        return True
    if not use.outer_nest:  # each thread would do it all again
        return not use.own_nest and not facts.has_reduction
    return len(use.own_nest) - len(use.outer_nest) <= 1


def _is_a_few_rows(use: Use, sizes: Sizes) -> bool:
    """Whether a large kernel reads a few rows again and again, as attention does a decoder's query and its mask.

    Storing them costs next to nothing. Hoisting them would leave threads only the short loops around them to divide.
    """
    is_row = bool(use.outer_nest) and len(use.own_nest) == len(use.outer_nest) + 1
    return is_row and _are_short(use.outer_nest, sizes) and not all(axis.is_small for axis in use.nest)


def _is_revisited(node: Node, facts: Facts, use: Use, sizes: Sizes) -> bool:
    """Whether the loops that the value changes with still come back to its elements, as windows and repeats do."""
    is_mixed = any(len(axes_in(position)) > 1 for position in use.index)
    kinds = {each.kind for at in use.index for each in dims.compounds(at) if axes_in(each.left, each.right)}
    if not (is_mixed or kinds):
        return False
    iterations, size = dims.product(axis.extent for axis in use.own_nest), dims.product(node.shape)
    if not (is_mixed or "floordiv" in kinds or use.group.is_ordered):  # index sets are split at clamps, if they are few
        return sizes.guard_sign(iterations - SURE_PIECES * size - 1)
    return sizes.guard_sign((iterations - size) * facts.cost - _WORTH_STORING * size - 1)


def _can_repeat(facts: Facts, use: Use) -> bool:
    """Whether computing the value again, on the way to a reduction, slows it by no more than a fixed factor."""
    repeats_a_little = all(axis.is_small for axis in use.nest if axis not in use.own_nest)
    return use.reduction is not None and (facts.cost < REDUCTION_COST or repeats_a_little)


def _covering_use(node: Node, facts: Facts, uses: Sequence[Use], sizes: Sizes) -> Use | None:
    """One kernel's use of the node, if that kernel computes each element exactly once."""
    use = uses[0]
    if any(other.index != use.index for other in uses) or _refusal(node, facts, uses, sizes):
        return None
    loops = [Axis(dims.symbol_name(at) or "", extent) for at, extent in zip(use.index, node.shape, strict=True)]
    needed = sorted((axis for axis in loops if axis.extent != 1), key=lambda axis: axis.name)
    return use if needed == sorted(use.outer_nest, key=lambda axis: axis.name) else None
