"""Transformations for the caches: tiling of transposes, AoS to SoA, and streaming (non-temporal) stores."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from fusewright.kernel import expr
from fusewright.kernel.expr import Axis, Expr, Load, ReductionExpr, Store
from fusewright.kernel.loops import overwrites_loads
from fusewright.schedule.loops.stores import expressions, replaced, temporary
from fusewright.symbolic import dims
from fusewright.symbolic.sizes import Sizes

_LINES_READ = 32  # at once; when rows are a power of two apart, they compete for the same few cache sets
_RUN_READ = 128
_FAR = 256  # bytes
_LINES_READ_IN_SQUARES = 128
_SQUARE, _LIGHT = 8, 12  # lines that are unrolled, to be transposed in registers; the most additions in each


def tile_transposes(stores: list[Store], sizes: Sizes) -> list[Store]:
    """Tile a kernel that reads along one axis of memory and writes along another, so that both stay in cache."""
    axes, exprs = stores[0].axes, expressions(stores)
    forms = [each.form for each in exprs]
    if any(store.axes != axes for store in stores) or any(isinstance(form, ReductionExpr) for form in forms):
        return stores
    large = [axis for axis in axes if not axis.is_small]
    all_loads = [form for form in forms if isinstance(form, Load)]
    crossing = (axis for axis in reversed(large[:-1]) for load in all_loads if _runs_across(load, axis, large[-1]))
    if (across := next(crossing, None)) is None:
        return stores
    # In place, no element may be done twice.
    is_light = sum(each.own_cost for each in exprs) <= _LIGHT and not overwrites_loads([*stores, *all_loads])
    spare = across.extent - _SQUARE  # a model's dynamic extent may be short
    is_light = is_light and sizes.guard_sign(spare) and sizes.guard_widely(spare)
    tiles, within = [], []
    square, lines = (_SQUARE, _LINES_READ_IN_SQUARES) if is_light else (1, _LINES_READ)
    for axis, length, step in ((across, _RUN_READ, square), (large[-1], lines, 1)):
        tiles.append(Axis(axis.name + "t", dims.ceil_divide(axis.extent, length)))
        left = dims.ceil_divide(axis.extent, step) - tiles[-1].index * (length // step)
        within.append(Axis(axis.name + "u", dims.minimum(length // step, left)))
        first = tiles[-1].index * length + within[-1].index * step
        first = first if step == 1 else dims.minimum(first, axis.extent - step)  # the last one reaches back
        stores = [each for line in range(step) for each in expr.shifted(stores, axis, first + line, [])]
    place = axes.index(large[-1]) - 1
    return [replace(store, axes=(*store.axes[:place], *tiles, *within, *store.axes[place:])) for store in stores]


def _runs_across(load: Load, outer: Axis, inner: Axis) -> bool:
    outer_stride, inner_stride = (dims.coefficient(load.index, axis.name) for axis in (outer, inner))
    is_near = isinstance(outer_stride, int) and 0 < abs(outer_stride) <= 32
    is_far = not isinstance(inner_stride, int) or abs(inner_stride) >= _FAR
    return is_near and is_far and not {outer.name, inner.name} & expr.nonlinear_axes(load.index)


_LONGEST_ROW, _MOST_ADDITIONS = 128, 12  # past these, merging the lanes costs little beside the row itself
_RUN = 16  # elements


def aos_to_soa(stores: list[Store], sizes: Sizes) -> list[list[Store]]:
    """Where the rows of two arrays meet in all pairs, first transpose the inner array. Returns the stages.

    Lanes then take neighbouring rows from neighbouring addresses, and sum along a row without merging lanes. The copy
    is made once, and read for every row of the outer array.
    """
    stages: dict[tuple[Axis, ...], list[Store]] = defaultdict(list)
    copied: dict[Expr, Expr] = {}
    for load, nest in _worth_copying(stores, sizes).items():
        copy = _copy(load, nest)
        stages[nest].append(copy)
        copied[load] = expr.load(copy.buffer, copy.index)
    return [*stages.values(), replaced(stores, copied)]


def _worth_copying(stores: list[Store], sizes: Sizes) -> dict[Expr, tuple[Axis, ...]]:
    """The strided loads, each with the loops that copy it. Empty unless all of them are worth copying."""
    axes, exprs = stores[0].axes, expressions(stores)
    reduced = (axis for each in reversed(exprs) if isinstance(each.form, ReductionExpr) for axis in each.form.axes)
    loops = list(dict.fromkeys((*axes, *reduced)))
    large = [axis for axis in loops if not axis.is_small]
    row = large.pop() if large and large[-1] not in axes else None
    if len(large) < 2 or any(store.axes != axes or _is_strided(store, large[-1]) for store in stores):
        return {}
    along, outer = large[-1], {axis.name for axis in large[:-1] if axis in axes}
    nests = {
        each: (*(axis for axis in loops if axis.name in each.free and axis != along), along)
        for each in exprs
        if isinstance(each.form, Load) and _is_strided(each.form, along)
    }
    are_reused = nests and all(outer - each.free and not each.operands for each in nests)
    spanned = (axis for axis in loops if axis == row or any(axis in nest for nest in nests.values()))
    if not are_reused or expr.axes_in(*(axis.extent for axis in spanned)):  # the loop within a chunk has no one length
        return {}
    return nests if not row or (_is_light(row, exprs) and sizes.guard_sign(_LONGEST_ROW - row.extent)) else {}


def _copy(load: Expr, nest: tuple[Axis, ...]) -> Store:
    """Its rows are an odd number of runs apart, or they might compete for the same few cache sets."""
    runs = 2 * dims.ceil_divide(nest[-1].extent - _RUN, 2 * _RUN) + 1
    return temporary("soa", nest, load, [*(axis.extent for axis in nest[:-1]), runs * _RUN])


def _is_light(row: Axis, exprs: list[Expr]) -> bool:
    return all(each.cost <= _MOST_ADDITIONS for each in exprs if row.name in each.free)


def _is_strided(memory: Load | Store, axis: Axis) -> bool:
    step, itemsize = dims.coefficient(memory.index, axis.name), memory.buffer.dtype.itemsize
    return step not in (-itemsize, 0, itemsize) or axis.name in expr.nonlinear_axes(memory.index)


_FEWEST_BYTES = 16 << 20  # with what it is made from, this overflows the share of a cache that a few cores get
_SHORTEST_ROW = 1024  # in bytes; the lines at its ends are written the usual way


def mark_streaming(stores: list[Store], sizes: Sizes) -> list[Store]:
    """Mark the stores of a result that no cache would hold. Bypassing the caches saves reading each line first."""

    def is_worth_it(store: Store) -> bool:
        if store.buffer.kind != "output" or not store.axes or expr.axes_in(*(axis.extent for axis in store.axes)):
            return False
        row, itemsize = store.axes[-1], store.buffer.dtype.itemsize
        if row.is_small or dims.coefficient(store.index, row.name) != itemsize:
            return False
        total = dims.product(axis.extent for axis in store.axes) * itemsize
        is_large = all(map(sizes.expects_nonnegative, (total - _FEWEST_BYTES, row.extent * itemsize - _SHORTEST_ROW)))
        forms = (each.form for each in expressions(stores))
        return is_large and not any(isinstance(form, Load) and form.buffer is store.buffer for form in forms)

    return [replace(store, streams=True) if is_worth_it(store) else store for store in stores]
