"""Tiles a kernel that reads along one axis of memory and writes along another, so that both stay in cache."""

from __future__ import annotations

from dataclasses import replace

from fusewright.algebra import dims
from fusewright.kernel import expr
from fusewright.kernel.expr import Axis, Fold, Load, Store

_LINES_READ = 32  # at once; when rows are a power of two apart, they compete for the same few places in the cache
_RUN_READ = 128


def tile(stores: list[Store]) -> list[Store]:
    axes, forms = stores[0].axes, [each.form for each in expr.walk(store.value for store in stores)]
    if any(store.axes != axes for store in stores) or any(isinstance(form, Fold) for form in forms):
        return stores
    large = [axis for axis in axes if not axis.is_small]
    loads = [form for form in forms if isinstance(form, Load) and not expr.nonlinear_axes(form.index)]
    across = next(
        (axis for axis in reversed(large[:-1]) for load in loads if _runs_across(load, axis, large[-1])), None
    )
    if across is None:
        return stores
    tiles, within = [], []
    for axis, length in ((across, _RUN_READ), (large[-1], _LINES_READ)):
        tiles.append(Axis(axis.name + "t", dims.ceil_divide(axis.extent, length)))
        within.append(Axis(axis.name + "u", dims.minimum(length, axis.extent - tiles[-1].index * length)))
        stores = expr.shifted(stores, axis, tiles[-1].index * length + within[-1].index, [])
    place = axes.index(large[-1]) - 1
    return [replace(store, axes=(*store.axes[:place], *tiles, *within, *store.axes[place:])) for store in stores]


def _runs_across(load: Load, outer: Axis, inner: Axis) -> bool:
    outer_stride, inner_stride = (dims.coefficient(load.index, axis.name) for axis in (outer, inner))
    return isinstance(outer_stride, int) and 0 < abs(outer_stride) <= 32 and not isinstance(inner_stride, int)
