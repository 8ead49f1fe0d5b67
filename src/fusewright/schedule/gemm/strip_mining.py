"""Strip mining: runs two products, and the work on rows between them, a strip of rows at a time, as in attention.

Where narrow rows become long ones and then narrow ones again, the long ones are nearly all of the traffic. A thread
makes a strip of them and uses it up while it is in its cache, so they are never stored whole. This is found from which
kernel reads which rows, not by a pattern, and so serves every front end.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.kernel import expr
from fusewright.kernel.expr import Axis, Buffer
from fusewright.kernel.loops import Stage, nested
from fusewright.ops.products import Product, rows_of
from fusewright.ops.views import View
from fusewright.schedule.fusion.groups import Group, Index, Occurrence, lower
from fusewright.schedule.gemm.products import Strips, tiled_stage
from fusewright.schedule.loops.code_motion import build_loop_nest
from fusewright.schedule.loops.unrolling import nest_reductions
from fusewright.schedule.memory.timeline import memory_operands
from fusewright.schedule.plan import MemRef, MemRefs
from fusewright.support.alignment import ALIGNMENT
from fusewright.symbolic import dims
from fusewright.symbolic.sizes import Sizes

_ROWS = 48  # whole tiles of any height
_NARROW = 128  # the other operands are read again for each strip, so they must not be much larger than one
_WIDEST_HEAD = 256  # no quicker in strips, but memory then grows only in proportion to a length that may be any
_FEWEST_ROWS = 8 * _ROWS  # for the threads to share


class FusedGroups(NamedTuple):
    """Groups that run as one stage, in the place of the last of them."""

    groups: list[Group]
    stages: Callable[..., list[Stage]]
    """Makes it, from the groups, their memrefs and the setting."""
    setting: Hashable


class StripMiner:
    def __init__(self, graph: Graph, groups: Sequence[Group], memrefs: MemRefs, sizes: Sizes, fastmath: bool) -> None:
        self._groups, self._memrefs, self._sizes, self._fastmath = groups, memrefs, sizes, fastmath
        self._writers = {write.node: group for group in groups for write in group.writes}
        self._outputs = set(graph.outputs)
        self._sites: dict[Node, list[tuple[Group, Occurrence]]] = defaultdict(list)
        for group in groups if sum(bool(group.product) for group in groups) > 1 else ():
            for site in group.sites:
                self._sites[site.node].append((group, site))
        self._readers = graph.readers() if self._sites else {}

    def fusions(self, busy: Container[Group]) -> Iterator[FusedGroups]:
        """The groups that are worth fusing. None is `busy`, and none is fused twice."""
        taken: set[Group] = set()
        for last in self._groups if self._sites else ():
            site = _matrix_product(last)
            strips = site and _strips_of(last, site)
            if not (site and strips):
                continue
            groups = self._ending_in(last, site) or []
            is_free = not any(each in busy or each in taken for each in groups)
            if groups and is_free and self._pays(groups[0], site, strips):
                taken.update(groups)
                yield FusedGroups(groups, self._stages, strips)

    def _ending_in(self, last: Group, site: Occurrence) -> list[Group] | None:
        """A product, perhaps a kernel over its rows, and `last`, if each alone reads what the one before it writes."""
        leading, (rows, seen) = site.index[:-1], rows_of(site.node)
        depth = Axis.named("depth", rows.shape[-1]).index if rows.shape else 0
        if rows is not site.node.inputs[0] or tuple(seen([*leading, depth])) != (*leading, depth):
            return None
        before = self._writers.get(rows)
        if not (before and self._feeds(before, last, leading)):
            return None
        if before.product:
            return [before, last] if _matrix_product(before) else None
        views = (each.node.op for each in before.sites if isinstance(each.node.op, View))
        if before.is_ordered or before.facts.spanning or not all(view.index_map.is_affine for view in views):
            return None
        if any(axis.index in leading for each in before.sites for axis in each.reduced):  # it goes over all the rows
            return None
        writers = dict.fromkeys(self._writers.get(x) for each in before.sites for x in each.node.inputs)
        firsts = (x for x in writers if x and _matrix_product(x) and self._feeds(x, before, leading))
        return next(([first, before, last] for first in firsts), None)

    def _feeds(self, writer: Group, reader: Group, leading: Index) -> bool:
        """Whether each row that `writer` writes is wanted only for the same row of `reader`."""

        def reads_same_row(node: Node, value: Node) -> bool:
            sites = self._sites[node]
            is_whole = value in (node.inputs[1:] if isinstance(node.op, Product) else memory_operands(node))
            indices = (at for _, site in sites for x, at in site.reads if x is value)
            is_inside = bool(sites) and all(group in (writer, reader) for group, _ in sites)
            return is_inside and not is_whole and all(at[:-1] == leading for at in indices)

        if writer.effects or writer.epoch != reader.epoch or (writer.product and writer.product.index[:-1] != leading):
            return False
        return all(
            write.index[:-1] == leading
            and write.node not in self._outputs
            and is_plain_temporary(self._memrefs[write.node])
            and all(reads_same_row(node, write.node) for node in self._readers[write.node])
            for write in writer.writes
        )

    def _pays(self, first: Group, last: Occurrence, strips: Strips) -> bool:
        """The cost model. It asks about no size that a model is likely to vary: another answer would take new code."""
        assert first.product
        long, panels = first.product.node.shape[-1], last.node.inputs[1]
        narrow = first.product.node.inputs[0].shape[-1], last.node.shape[-1]
        if isinstance(long, int) and not all(isinstance(each, int) and each < long for each in narrow):
            return False
        rows = dims.product(axis.extent for axis in (*strips.outer, strips.rows))
        if any(extent != 1 for extent in panels.shape[:-3]):
            rows = _FEWEST_ROWS  # threads can share the stack
        elif panels.is_constant and not isinstance(rows, int):
            return False
        widest = _WIDEST_HEAD if dims.symbols(long) and not dims.symbols(*narrow) else _NARROW
        return all(map(self._sizes.guard_sign, (*(widest - each for each in narrow), rows - _FEWEST_ROWS)))

    def _stages(self, groups: Sequence[Group], memrefs: MemRefs, strips: Strips) -> list[Stage]:
        """The one stage of groups that are fused."""
        inner = {x.node: [_strip_for(x.node, strips)] for group in groups[:-1] for x in group.writes}
        memrefs = {**memrefs, **inner}
        stages = (
            tiled_stage(group, group.product, memrefs, strips)
            if group.product
            else self._by_rows(group, memrefs, strips)
            for group in groups
        )
        return [Stage(nested(strips.loops, [statement for stage in stages for statement in stage.body]))]

    def _by_rows(self, group: Group, memrefs: MemRefs, strips: Strips) -> Stage:
        first, leading = strips.axis.index * _ROWS, (*strips.outer, strips.rows)
        row = Axis.named("row", dims.minimum(_ROWS, strips.rows.extent - first))
        stores = [
            replace(x, axes=(*leading, *(axis for axis in x.axes if axis not in leading)))
            for x in lower(group, memrefs, self._fastmath, sizes=self._sizes)
        ]
        return build_loop_nest(
            nest_reductions(expr.shifted(stores, strips.rows, first + row.index, [strips.axis, row])), strips.loops
        )


def _matrix_product(group: Group) -> Occurrence | None:
    site = None if group.effects else group.product
    return site if site and isinstance(site.node.op, Product) and site.node.op.depth == 1 else None


def _strips_of(group: Group, site: Occurrence) -> Strips | None:
    """The strips of a product's group, if its loops are simply the axes of the product."""
    axes = {axis.index: axis for axis in group.nest}
    *stack, rows, _ = site.index if len(site.index) > 1 else (0, 0)
    if rows not in axes or {*site.index} - {0} != axes.keys():
        return None
    outer = tuple(axes[at] for at in stack if at != 0)
    return Strips(outer, axes[rows], Axis.named("strip", dims.ceil_divide(axes[rows].extent, _ROWS)), _ROWS)


def is_plain_temporary(memrefs: Sequence[MemRef]) -> bool:
    return [(memref.buffer.kind, memref.buffer.dtype) for memref in memrefs] == [("temporary", memrefs[0].type.dtype)]


def _strip_for(node: Node, strips: Strips) -> MemRef:
    """A buffer that every strip of the node reuses. Each of its rows starts a cache line."""
    itemsize, columns = node.dtype.itemsize, node.shape[-1]
    stride = itemsize if columns == 1 else dims.ceil_divide(columns * itemsize, ALIGNMENT) * ALIGNMENT
    length = dims.minimum(_ROWS, strips.rows.extent) * (stride // itemsize)
    strides = (*[0] * (node.type.rank - 2), stride, itemsize)
    buffer = Buffer("row", "strip", node.dtype, length, is_strip=True)
    return MemRef(buffer, node.type, strides, -strips.axis.index * _ROWS * stride)
