"""Decides which values are stored, and which kernel computes each.

The graph is walked from its outputs back. By the time a node is reached, all its readers have said at which index
and inside which loops they want it. It is computed right there, in each of them, unless that repeats real work;
then it is stored, by one of those kernels if one covers it. The graph is pure, so every grouping without a cycle
is correct, and only speed rests on these rules.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from fusewright.algebra import dims
from fusewright.algebra.dims import Dim, Shape
from fusewright.algebra.index_map import broadcast_index
from fusewright.algebra.strides import Order
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.kernel.expr import FOLD_COST, Axis, axes_in
from fusewright.ops.reductions import Reduce
from fusewright.ops.views import View
from fusewright.schedule.survey import Facts, is_computed
from fusewright.support.dag import postorder

Index: TypeAlias = tuple[Dim, ...]
Nest: TypeAlias = tuple[Axis, ...]

# Costs are in additions per element.
_CHEAP = 4  # less than a trip through memory
_WORTH_STORING = 12
_RUNAWAY = 2000  # bounds the code for long chains of recomputed values; no ordinary formula gets there
_MOST_STORES = 16  # unrelated results in one kernel; more streams than this defeat the prefetcher


@dataclass(frozen=True)
class Site:
    """A node computed at one index, with the index of each input and the axes that it reduces."""

    node: Node
    index: Index
    operands: tuple[Index, ...]
    reduced: Nest


@dataclass(frozen=True)
class Write:
    node: Node
    index: Index
    nest: Nest


@dataclass(eq=False)
class Group:
    """What becomes one kernel."""

    nest: Nest
    facts: Facts  # of the node that it was made for
    sites: list[Site] = field(default_factory=list)  # readers come before what they read
    writes: list[Write] = field(default_factory=list)
    waits_for: dict[Group, None] = field(default_factory=dict)


@dataclass(frozen=True)
class Fusion:
    groups: list[Group]
    """In an order in which they can run."""
    refusals: dict[Node, str]
    """Why each stored intermediate was not fused into its readers."""


@dataclass(frozen=True)
class _Use:
    group: Group
    index: Index
    nest: Nest
    reduction: Node | None  # the innermost one around it

    @property
    def own_nest(self) -> Nest:
        """The loops that the value changes with."""
        free = axes_in(*self.index)
        return tuple(axis for axis in self.nest if axis.name in free)

    @property
    def outer_nest(self) -> Nest:
        """The loops around the first one that repeats the value."""
        return tuple(itertools.takewhile(self.own_nest.__contains__, self.nest))


def fuse(graph: Graph, facts: Mapping[Node, Facts], output_orders: Mapping[Node, Order]) -> Fusion:
    fuser = _Fuser(facts, output_orders)
    for node in reversed(graph.nodes):
        fuser.place(node)
    return Fusion(postorder(reversed(fuser.groups), lambda group: group.waits_for), fuser.refusals)


class _Fuser:
    def __init__(self, facts: Mapping[Node, Facts], output_orders: Mapping[Node, Order]) -> None:
        self.groups: list[Group] = []
        self.refusals: dict[Node, str] = {}
        self._facts, self._output_orders = facts, output_orders
        self._uses: dict[Node, dict[_Use, None]] = defaultdict(dict)
        self._axes: dict[tuple[Dim, int], Axis] = {}

    def place(self, node: Node) -> None:
        uses = list(self._uses.pop(node, ()))
        if node in self._output_orders and 0 not in node.shape:
            uses = self._store(node, uses) if is_computed(node) else uses + self._store(node, [])
        elif is_computed(node) and (refusal := _refusal(node, self._facts[node], uses)):
            self.refusals[node] = refusal
            uses = self._store(node, uses)
        sites: dict[tuple[Group, Index], Site] = {}
        for use in uses:
            if (use.group, use.index) not in sites:
                sites[use.group, use.index] = self._site(node, use)
                use.group.sites.append(sites[use.group, use.index])
            self._demand_inputs(sites[use.group, use.index], use)

    def _site(self, node: Node, use: _Use) -> Site:
        if isinstance(node.op, View):
            return Site(node, use.index, (node.op.index_map(use.index),), ())
        if not isinstance(node.op, Reduce):
            return Site(node, use.index, tuple(broadcast_index(use.index, x.shape) for x in node.inputs), ())
        (source,) = node.inputs
        order = [axis for axis in self._facts[source].order(source.type.rank) if axis in node.op.axis]
        axes = self._loops(source.shape, order, use.own_nest)
        index = tuple(axes[place].index if place in axes else position for place, position in enumerate(use.index))
        return Site(node, use.index, (index,), tuple(axes.values()))

    def _demand_inputs(self, site: Site, use: _Use) -> None:
        is_hoisted = isinstance(site.node.op, Reduce) or _is_costly(site.node, self._facts[site.node])
        nest = (use.own_nest if is_hoisted else use.nest) + site.reduced
        for operand, index in zip(site.node.inputs, site.operands, strict=True):
            self._uses[operand][_Use(use.group, index, nest, site.node if site.reduced else use.reduction)] = None

    def _loops(self, shape: Shape, order: Sequence[int], taken: Nest = ()) -> dict[int, Axis]:
        """An axis for each dimension. Like extents get like axes, so that sweeps over one row share expressions."""
        loops: dict[int, Axis] = {}
        for place in order:
            if shape[place] != 1:
                candidates = (self._axis(shape[place], copy) for copy in itertools.count())
                loops[place] = next(axis for axis in candidates if axis not in (*taken, *loops.values()))
        return loops

    def _axis(self, extent: Dim, copy: int) -> Axis:
        return self._axes.setdefault((extent, copy), Axis.named(f"i{len(self._axes)}", extent))

    def _store(self, node: Node, uses: list[_Use]) -> list[_Use]:
        """Have one kernel write the node and the others load it. Returns the uses that still compute it."""
        facts = self._facts[node]
        readers = dict.fromkeys(use.group for use in uses)
        covering = (_covering_use(node, facts, [use for use in uses if use.group is group]) for group in readers)
        write = next((use for use in covering if use and not _waits_for_any(use.group, readers)), None)
        if write is None:
            write = self._own_use(node, readers)
        write.group.writes.append(Write(node, write.index, write.own_nest))
        for group in readers:
            if group is not write.group:
                group.waits_for[write.group] = None
        return [use for use in uses if use.group is write.group] or [write]

    def _own_use(self, node: Node, readers: Mapping[Group, None]) -> _Use:
        """Loops for the node's own sake, beside those of a kernel with the same domain if there is one."""
        facts = self._facts[node]
        order = self._output_orders.get(node) or facts.order(node.type.rank)
        axes = self._loops(node.shape, sorted(order, key=facts.swept.__contains__))
        nest = tuple(axes.values())
        group = next((each for each in self._siblings(nest, facts, readers) if not _waits_for_any(each, readers)), None)
        if group is None:
            self.groups.append(group := Group(nest, facts))
        return _Use(group, tuple(axes[place].index if place in axes else 0 for place in range(len(order))), nest, None)

    def _siblings(self, nest: Nest, facts: Facts, readers: Mapping[Group, None]) -> Iterator[Group]:
        for group in self.groups[: -_MOST_STORES - 1 : -1]:
            if group not in readers and len(group.writes) < _MOST_STORES and _share_a_domain(group, nest, facts):
                yield group


def _share_a_domain(group: Group, nest: Nest, facts: Facts) -> bool:
    if facts.spanning or group.facts.spanning or nest == group.nest:
        return (nest, facts.spanning) == (group.nest, group.facts.spanning)
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(nest, group.nest, strict=False))
    # Threads divide only the shared axes, so a short one is not enough unless both go row by row anyway.
    both_go_by_rows = all(each.has_reduction or each.swept for each in (facts, group.facts))
    return any(both_go_by_rows or not axis.is_small for axis, _ in pairs)


def _is_costly(node: Node, facts: Facts) -> bool:
    return is_computed(node) and (facts.has_reduction or facts.cost > _CHEAP)


def _refusal(node: Node, facts: Facts, uses: Sequence[_Use]) -> str | None:
    """Why the node cannot be computed at each of its uses, if it cannot."""
    is_broadcast = facts.outgrows_inputs(node.shape)
    for use in uses if _is_costly(node, facts) else ():
        if facts.spanning and (use.reduction or use.own_nest != use.nest):
            return "it reduces across threads, which must all finish before it is read"
        if not _can_hoist(facts, use) and not (is_broadcast and _can_repeat(facts, use)):
            return "it is costly, and a broadcast would compute it again and again"
    # Sweeps over one row share a value by keeping it. Others may have to compute it again, which long chains multiply.
    places = len({(use.group, use.index, use.own_nest) for use in uses})
    if (len(uses) - 1) * facts.cost > _RUNAWAY or (not is_broadcast and (places - 1) * facts.cost > _WORTH_STORING):
        return f"it is costly, and is read in {len(uses)} places that cannot all share it"
    return None


def _can_hoist(facts: Facts, use: _Use) -> bool:
    """Whether the value can be computed once, above any loop that repeats it, in a register or a row."""
    if use.own_nest == use.nest:
        return True
    if all(axis.is_small for axis in use.nest) and not (facts.has_reduction and use.own_nest != use.outer_nest):
        return True
    if not use.outer_nest:  # each thread would do it all again
        return not use.own_nest and not facts.has_reduction
    return len(use.own_nest) - len(use.outer_nest) <= 1


def _can_repeat(facts: Facts, use: _Use) -> bool:
    """Whether computing the value again, on the way to a reduction, slows it by no more than a fixed factor."""
    repeats_a_little = all(axis.is_small for axis in use.nest if axis not in use.own_nest)
    return use.reduction is not None and (facts.cost < FOLD_COST or repeats_a_little)


def _covering_use(node: Node, facts: Facts, uses: Sequence[_Use]) -> _Use | None:
    """One kernel's use of the node, if that kernel computes each element exactly once."""
    use = uses[0]
    if any(other.index != use.index for other in uses) or _refusal(node, facts, uses):
        return None
    loops = [Axis(dims.symbol_name(at) or "", extent) for at, extent in zip(use.index, node.shape, strict=True)]
    needed = sorted((axis for axis in loops if axis.extent != 1), key=lambda axis: axis.name)
    return use if needed == sorted(use.outer_nest, key=lambda axis: axis.name) else None


def _waits_for_any(group: Group, others: Mapping[Group, None]) -> bool:
    """Whether making `others` wait for `group` would close a cycle."""
    return any(earlier in others for earlier in postorder(group.waits_for, lambda each: each.waits_for))
