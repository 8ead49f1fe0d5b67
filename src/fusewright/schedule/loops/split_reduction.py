"""Split reduction: a long reduction or scan becomes stages, with partial results by chunk and then their merge.

Chunks depend on sizes alone, never on the number of threads, so the result has the same bits at any count.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fusewright.kernel import expr
from fusewright.kernel.builder import BOOL
from fusewright.kernel.expr import Apply, Axis, Combine, Expr, Position, ReductionExpr, ScanExpr, Store
from fusewright.ops.comparison import WHERE
from fusewright.schedule.loops.stores import replaced, temporary
from fusewright.support.dag import postorder
from fusewright.symbolic import dims

_ELEMENTS_PER_CHUNK = 1 << 13
_SEARCH_COST = 1  # a load
_FEWEST_ROWS = 16  # with more, memory cannot stream them all; with fewer, the partial results grow


def split_reductions(stores: list[Store], outer: tuple[Axis, ...]) -> list[list[Store]]:
    """Stages for a kernel whose long reductions run inside the loops `outer`, or one if they cannot be split."""
    by_axes: dict[tuple[Axis, ...], list[Expr]] = defaultdict(list)
    for each in _long_reductions(store.value for store in stores if store.axes == outer):
        assert isinstance(each.form, ReductionExpr)
        if each.form.reducer.may_reorder and not set(each.form.axes) & set(outer):
            by_axes[each.form.axes].append(each)
    chosen = {each for reductions in by_axes.values() for each in reductions}
    inside = [operand for each in chosen for operand in each.operands]
    inside += [store.value for store in stores if len(store.axes) > len(outer)]
    if not chosen or chosen.intersection(expr.walk(inside)):
        return [stores]
    if not outer and all(map(_is_search, chosen)) and not any(store.axes for store in stores):
        return [stores]
    stages, merged = [], {}
    for axes, reductions in by_axes.items():
        chunks = _Chunks(outer, axes)
        along = [store for store in stores if store.axes[: len(outer)] == outer and chunks.axis in store.axes]
        stores = [store for store in stores if store not in along]
        stages.append([chunks.moved(store) for store in along])
        for each in reductions:
            partials, merged[each] = chunks.two_stages(each)
            stages[-1] += partials
    return [*stages, replaced(stores, merged)]


def _is_search(reduction: Expr) -> bool:
    """One through a mask in memory. Whole, it stops at the first hit, where every chunk would have to be started."""
    assert isinstance(reduction.form, ReductionExpr)
    return reduction.form.reducer.stops_early and reduction.operands[0].cost <= _SEARCH_COST


def split_scans(stores: list[Store]) -> list[list[Store]]:
    """Three stages: the total of each chunk, a scan of those, and a scan of each chunk from there."""
    scans = [store.value for store in stores]
    if not all(isinstance(each.form, ScanExpr) and each.form.reducer.may_regroup for each in scans):
        return [stores]
    *outer, axis = stores[0].axes
    chunks = _Chunks(tuple(outer), (axis,))
    return [list(stage) for stage in zip(*map(chunks.three_stages, stores), strict=True)]


class _Chunks:
    """The first large one of `axes`, as a loop over chunks and a loop within one."""

    def __init__(self, outer: tuple[Axis, ...], axes: tuple[Axis, ...]) -> None:
        self.axis = next(axis for axis in axes if not axis.is_small)
        self._outer = outer
        others = dims.product(axis.extent for axis in (*outer, *axes) if axis != self.axis)
        length = dims.maximum(
            dims.ceil_divide(_ELEMENTS_PER_CHUNK, dims.maximum(others, 1)), _FEWEST_ROWS if outer else 1
        )
        self._chunk = Axis(self.axis.name + "c", dims.ceil_divide(self.axis.extent, length))
        start = self._chunk.index * length
        self._within = Axis(self.axis.name + "w", dims.minimum(length, self.axis.extent - start))
        self._index = start + self._within.index

    def moved(self, store: Store) -> Store:
        """A store along the split axis, to be done in the same pass as the partial results."""
        (moved,) = expr.shifted([store], self.axis, self._index, [self._within])
        return replace(moved, axes=(self._chunk, *moved.axes))

    def two_stages(self, whole: Expr) -> tuple[list[Store], Expr]:
        """The stores of the partial results, and the reduction that merges them."""
        assert isinstance(whole.form, ReductionExpr)
        nest = (self._chunk, *(axis for axis in self._outer if axis.name in whole.free))
        item = expr.substitute(whole.operands, self.axis, self._index)
        axes = expr.spliced(whole.form.axes, self.axis, [self._within])
        parts = expr.reduction(whole.form.reducer, axes, item).parts()
        stores = [temporary("partial", nest, part) for part in parts]
        partials = [expr.load(store.buffer, store.index) for store in stores]
        return stores, expr.reduction(whole.form.reducer.of_parts(), [self._chunk], partials)

    def three_stages(self, store: Store) -> tuple[Store, Store, Store]:
        scan, nest = store.value, (*self._outer, self._chunk)
        assert isinstance(scan.form, ScanExpr)
        reducer, item = scan.form.reducer, expr.substitute(scan.operands, self.axis, self._index)
        (total,) = expr.reduction(replace(reducer, may_reorder=True), [self._within], item).parts()
        totals = temporary("partial", nest, total)
        running = Expr(ScanExpr(reducer, self._chunk), scan.dtype, expr.load(totals.buffer, totals.index))
        ends = temporary("partial", nest, running)
        previous = self._chunk.index - 1
        earlier = expr.load(ends.buffer, dims.substitute(ends.index, {self._chunk.name: dims.maximum(previous, 0)}))
        nothing = expr.number(np.array(reducer.identity[0], scan.dtype))
        start = Expr(Apply(WHERE), scan.dtype, Expr(Position(previous), BOOL), earlier, nothing)
        within = Expr(ScanExpr(reducer, self._within), scan.dtype, *item)
        (value,) = Expr(Combine(reducer), scan.dtype, start, within).parts()
        index = dims.substitute(store.index, {self.axis.name: self._index})
        return totals, ends, replace(store, axes=(*nest, self._within), index=index, value=value)


def _long_reductions(roots: Iterable[Expr]) -> list[Expr]:
    """The reductions that are not inside another, and have an axis worth splitting."""
    outermost = postorder(roots, lambda each: () if isinstance(each.form, ReductionExpr) else each.operands)
    return [x for x in outermost if isinstance(x.form, ReductionExpr) and not all(a.is_small for a in x.form.axes)]
