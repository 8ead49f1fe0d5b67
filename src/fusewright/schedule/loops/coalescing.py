"""Loop coalescing: merges nested loops that walk memory as one loop would, so that short rows cost nothing."""

from __future__ import annotations

import itertools
from dataclasses import replace

from fusewright.kernel import expr
from fusewright.kernel.expr import Axis, Expr, ReductionExpr, Store
from fusewright.schedule.loops.stores import expressions, indices_in, is_contiguous, nests_in
from fusewright.support.records import memoized
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim


def coalesce(stores: list[Store], only_uneven: bool = False) -> list[Store]:
    """With `only_uneven`, merge just the loops that indices divide, such as those of a reshape.

    That is done before index-set splitting, which can then split the merged loop into those of the reshape's source.
    """
    while pair := _contiguous_pair(stores, only_uneven):
        stores = _join(stores, *pair)
    return stores


def _contiguous_pair(stores: list[Store], only_uneven: bool) -> tuple[Axis, Axis] | None:
    exprs = expressions(stores)
    nests, indices = dict.fromkeys(nests_in(stores, exprs)), set(indices_in(stores, exprs))
    uneven = expr.nonlinear_axes(*indices)
    for outer, inner in dict.fromkeys(pair for nest in nests for pair in itertools.pairwise(nest)):
        if only_uneven and not (outer.name in uneven and inner.name in uneven):
            continue
        always_together = all(
            (outer, inner) in itertools.pairwise(nest) for nest in nests if outer in nest or inner in nest
        )
        if always_together and all(_walk_as_one(index, outer, inner) for index in indices):
            return outer, inner
    return None


@memoized
def _walk_as_one(index: Dim, outer: Axis, inner: Axis) -> bool:
    if expr.nonlinear_axes(index).isdisjoint((outer.name, inner.name)):
        return is_contiguous(index, outer, inner)
    along_inner = dims.substitute(index, {outer.name: 0})
    return dims.substitute(along_inner, {inner.name: outer.index * inner.extent + inner.index}) == index


def _join(stores: list[Store], outer: Axis, inner: Axis) -> list[Store]:
    joined = Axis(outer.name + inner.name, outer.extent * inner.extent)
    indices = {outer.name: 0, inner.name: joined.index}

    def nest(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return tuple(joined if axis == inner else axis for axis in axes if axis != outer)

    def visit(each: Expr) -> Expr:
        form = each.form
        form = replace(form, axes=nest(form.axes)) if isinstance(form, ReductionExpr) else expr.reindex(form, indices)
        return each if form is each.form else Expr(form, each.dtype, *each.operands)

    return [
        replace(store, axes=nest(store.axes), index=dims.substitute(store.index, indices))
        for store in expr.with_values(stores, visit)
    ]
