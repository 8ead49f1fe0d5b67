"""Splits full and column reductions into two stages: partial results by chunk, and then their merge.

Chunks depend on sizes alone, never on the number of threads, so the result has the same bits at any count.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from fusewright.algebra import dims
from fusewright.algebra.strides import dense_strides
from fusewright.kernel import expr
from fusewright.kernel.expr import Axis, Buffer, Expr, Fold, Store
from fusewright.support.dag import postorder

_ELEMENTS_PER_CHUNK = 1 << 13
_FEWEST_ROWS = 32  # with more, memory cannot stream them all; with fewer, the partial results grow


def split(stores: list[Store], outer: tuple[Axis, ...]) -> list[list[Store]]:
    """Stages for a kernel whose long folds run inside the loops `outer`, or one stage if they cannot be split."""
    by_axes: dict[tuple[Axis, ...], list[Expr]] = defaultdict(list)
    for each in _long_folds(store.value for store in stores if store.axes == outer):
        assert isinstance(each.form, Fold)
        if each.form.reducer.may_reorder and not set(each.form.axes) & set(outer):
            by_axes[each.form.axes].append(each)
    chosen = {each for folds in by_axes.values() for each in folds}
    inside = [operand for each in chosen for operand in each.operands]
    inside += [store.value for store in stores if len(store.axes) > len(outer)]
    if not chosen or chosen.intersection(expr.walk(inside)):
        return [stores]
    stages, merged = [], {}
    for axes, folds in by_axes.items():
        chunks = _Chunks(outer, axes)
        along = [store for store in stores if store.axes[: len(outer)] == outer and chunks.axis in store.axes]
        stores = [store for store in stores if store not in along]
        stages.append([chunks.moved(store) for store in along])
        for each in folds:
            partials, merged[each] = chunks.two_stages(each)
            stages[-1] += partials
    return [*stages, _replaced(stores, merged)]


class _Chunks:
    def __init__(self, outer: tuple[Axis, ...], axes: tuple[Axis, ...]) -> None:
        self.axis = next(axis for axis in axes if not axis.is_small)
        self._outer = outer
        others = dims.product(axis.extent for axis in (*outer, *axes) if axis != self.axis)
        length = dims.maximum(dims.ceil_divide(_ELEMENTS_PER_CHUNK, others), _FEWEST_ROWS if outer else 1)
        self._chunk = Axis(self.axis.name + "c", dims.ceil_divide(self.axis.extent, length))
        start = self._chunk.index * length
        self._within = Axis(self.axis.name + "w", dims.minimum(length, self.axis.extent - start))
        self._index = start + self._within.index

    def moved(self, store: Store) -> Store:
        """A store along the split axis, to be done in the same pass as the partial results."""
        (moved,) = expr.shifted([store], self.axis, self._index, [self._within])
        return replace(moved, axes=(self._chunk, *moved.axes))

    def two_stages(self, whole: Expr) -> tuple[list[Store], Expr]:
        assert isinstance(whole.form, Fold)
        nest = (self._chunk, *(axis for axis in self._outer if axis.name in whole.free))
        item = expr.substitute(whole.operands, self.axis, self._index)
        stores = []
        for part in expr.fold(
            whole.form.reducer, expr.spliced(whole.form.axes, self.axis, [self._within]), item
        ).parts():
            extents = [axis.extent for axis in nest]
            strides = dense_strides(extents, tuple(range(len(nest))), part.dtype.itemsize)
            buffer = Buffer("temporary", "partial", part.dtype, dims.product(extents))
            stores.append(Store(buffer, nest, dims.dot((axis.index for axis in nest), strides), part))
        partials = [expr.load(store.buffer, store.index) for store in stores]
        return stores, expr.fold(whole.form.reducer.of_parts(), [self._chunk], partials)


def _long_folds(roots: Iterable[Expr]) -> list[Expr]:
    """The folds that are not inside another, and have an axis worth splitting."""
    outermost = postorder(roots, lambda each: () if isinstance(each.form, Fold) else each.operands)
    return [each for each in outermost if isinstance(each.form, Fold) and not all(a.is_small for a in each.form.axes)]


def _replaced(stores: list[Store], merged: dict[Expr, Expr]) -> list[Store]:
    return expr.with_values(stores, lambda each: merged.get(each, each))
