"""Index-set splitting: splits loops where a clamp, division or choice by position changes, to make indices affine.

Every index is safe as it stands, so this is only for speed, and may stop at any point.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusewright.kernel import expr
from fusewright.kernel.expr import Apply, Axis, Combine, Expr, Load, Number, Position, ReductionExpr, Store, axes_in
from fusewright.ops.comparison import WHERE
from fusewright.schedule.loops.stores import expressions, indices_in, nests_in
from fusewright.symbolic import dims
from fusewright.symbolic.bounds import Domain
from fusewright.symbolic.dims import Dim
from fusewright.symbolic.sizes import Sizes

_MOST_PIECES = 24
SURE_PIECES = 8  # past this, only inner loops are split: an outer one can afford its clamps and divisions


class _Subrange(NamedTuple):
    """Loops that take over part of an axis, and the axis's value in terms of them."""

    axes: tuple[Axis, ...]
    position: Dim


def split_index_sets(stores: list[Store], sizes: Sizes) -> list[list[Store]]:
    """The stores, in sets that can run one after another."""
    exprs = expressions(stores)
    if not any(_is_test(each) for each in exprs) and not expr.nonlinear_axes(*indices_in(stores, exprs)):
        return [stores]
    stores = _Splitter(stores, exprs, sizes).run(stores)
    sets: dict[tuple[Axis, ...], list[Store]] = defaultdict(list)
    has_threads = any(not axis.is_small for store in stores for axis in store.axes)
    for store in stores:
        sets[store.axes[:1] if has_threads else ()].append(store)
    return list(sets.values())


def _is_test(each: Expr) -> bool:
    """Whether it is a condition on the position, such as the one that chooses a part of a concatenation."""
    return isinstance(each.form, Position) and each.dtype.kind == "b"


def _inner_axes(axes: Sequence[Axis]) -> Sequence[Axis]:
    """The axes that the vectorizer might choose."""
    return axes[max((place for place, axis in enumerate(axes) if not axis.is_small), default=0) :]


class _Splitter:
    def __init__(self, stores: list[Store], exprs: list[Expr], sizes: Sizes) -> None:
        self._extents = {axis.name: axis.extent for nest in nests_in(stores, exprs) for axis in nest}
        self._sizes, self._domain = sizes, Domain(self._extents, sizes.guard_robustly, sizes.guard_divides)
        self._axes: dict[tuple[Axis, Dim, Dim], Axis] = {}
        self._simplest = functools.cache(self._domain.simplify)

    def run(self, stores: list[Store]) -> list[Store]:
        stores = self._simplified(stores)
        for only_inner, most in ((True, _MOST_PIECES), (False, SURE_PIECES)):
            while len({store.axes for store in stores}) < most and (found := self._split_once(stores, only_inner)):
                stores = self._simplified(found)
        return expr.with_values(stores, self._split_reduction)

    def _split_once(self, stores: list[Store], only_inner: bool) -> list[Store] | None:
        for axes in dict.fromkeys(store.axes for store in stores):
            for axis in reversed(_inner_axes(axes) if only_inner else axes):
                # Stores that share a loop must go on sharing it: one may replace what another loads.
                loops = axes[: axes.index(axis) + 1]
                inside = [store for store in stores if store.axes[: len(loops)] == loops]
                if pieces := self._pieces(axis, inside, expressions(inside), only_inner):
                    split = [new for each in pieces for new in expr.shifted(inside, axis, each.position, each.axes)]
                    return [store for store in stores if store not in inside] + split
        return None

    def _split_reduction(self, whole: Expr) -> Expr:
        if not (isinstance(whole.form, ReductionExpr) and whole.form.reducer.may_reorder):
            return whole
        reducer = whole.form.reducer
        pending = [(whole.form.axes, list(whole.operands))]
        reductions: list[Expr] = []
        while pending:
            axes, item = pending.pop(0)
            tries = ((axis, self._pieces(axis, [], expr.walk(item), is_inner=True)) for axis in reversed(axes))
            axis, pieces = next((each for each in tries if each[1]), (axes[0], None))
            if not pieces or len(pending) + len(reductions) >= SURE_PIECES:
                reductions.append(expr.reduction(reducer, axes, item))
                continue
            for each in pieces:
                moved = expr.transform(expr.substitute(item, axis, each.position), self._simplify)
                pending.append((expr.spliced(axes, axis, each.axes), moved))
        parts = [part for each in reductions for part in each.parts()]
        return reductions[0] if len(reductions) == 1 else Expr(Combine(reducer.of_parts()), whole.dtype, *parts)

    def _pieces(self, axis: Axis, stores: list[Store], exprs: list[Expr], is_inner: bool) -> list[_Subrange] | None:
        varying = [each for each in exprs if axis.name in each.free]
        return next(filter(None, self._ways_to_split(axis, stores, varying, is_inner)), None)

    def _ways_to_split(
        self, axis: Axis, stores: list[Store], exprs: list[Expr], is_inner: bool
    ) -> Iterator[list[_Subrange] | None]:
        for index in indices_in((), filter(_is_test, exprs)):
            yield self._at_change_of_sign(axis, index)
        compounds = dict.fromkeys(each for index in indices_in(stores, exprs) for each in dims.compounds(index))
        for kind, left, right in (each for each in compounds if axis.name in dims.factor_symbols(each)):
            if kind == "floordiv":
                yield self._by_periods(axis, left, right, is_inner)
            elif is_inner:
                yield self._at_change_of_sign(axis, left - right)

    def _as_linear(self, axis: Axis, index: Dim) -> tuple[int, Dim] | None:
        """The slope and the start, if the index moves with this axis alone, and by a fixed step."""
        slope = dims.coefficient(index, axis.name)
        start = index - slope * axis.index
        return (slope, start) if isinstance(slope, int) and slope and not axes_in(start) else None

    def _at_change_of_sign(self, axis: Axis, index: Dim) -> list[_Subrange] | None:
        if (line := self._as_linear(axis, index)) is None:
            return None
        slope, start = line
        return self._at(axis, dims.ceil_divide(-start, slope) if slope > 0 else start // -slope + 1)

    def _by_periods(self, axis: Axis, dividend: Dim, period: Dim, may_peel: bool) -> list[_Subrange] | None:
        """A loop over whole periods and one within a period, after any ragged ends have been peeled off."""
        for other in sorted(axes_in(dividend) - expr.nonlinear_axes(dividend) - {axis.name}):
            if self._sizes.guard_divides(period, dims.coefficient(dividend, other)):  # it moves by whole periods
                dividend = dims.substitute(dividend, {other: 0})
        if (line := self._as_linear(axis, dividend)) is None or abs(line[0]) != 1:
            return None
        head = self._remainder(-line[1] if line[0] == 1 else line[1] + 1, period)
        if not self._sizes.guard_widely(head, is_zero=True):
            return self._at(axis, head) if may_peel else None
        tail = self._remainder(axis.extent, period)
        if not self._sizes.guard_widely(tail, is_zero=True):
            return self._at(axis, axis.extent - tail) if may_peel else None
        if axis.extent == period:  # it would be split into itself, again and again
            return None
        outer, inner = self._axis(axis, -1, axis.extent // period), self._axis(axis, -2, period)
        return [_Subrange((outer, inner), outer.index * period + inner.index)]

    def _remainder(self, size: Dim, period: Dim) -> Dim:
        """Without a division, if it is within one period of the size."""
        for guess in (size, size + period, size - period):
            if self._sizes.guard_widely(guess) and self._sizes.guard_widely(period - 1 - guess):
                return guess
        return dims.remainder(size, period)

    def _at(self, axis: Axis, point: Dim) -> list[_Subrange] | None:
        if not (self._sizes.guard_trip_count(point) and self._sizes.guard_trip_count(axis.extent - point)):
            return None
        low, high = self._axis(axis, 0, point), self._axis(axis, point, axis.extent - point)
        return [_Subrange((low,), low.index), _Subrange((high,), high.index + point)]

    def _axis(self, whole: Axis, start: Dim, extent: Dim) -> Axis:
        """Equal pieces get the same name, so that passes over one row still share expressions."""
        axis = self._axes.setdefault((whole, start, extent), Axis.named(f"p{len(self._axes)}", extent))
        self._extents[axis.name] = extent
        return axis

    def _simplified(self, stores: list[Store]) -> list[Store]:
        stores = expr.with_values(stores, self._simplify)
        return [replace(each, index=self._simplest(each.index)) for each in stores]

    def _simplify(self, each: Expr) -> Expr:
        form = each.form
        if isinstance(form, (Load, Position)):
            index = self._simplest(form.index)
            if _is_test(each) and (answer := self._domain.is_nonnegative(index)) is not None:
                return expr.number(np.array(answer))
            return each if index == form.index else Expr(replace(form, index=index), each.dtype, *each.operands)
        if isinstance(form, Apply) and form.op is WHERE and isinstance(each.operands[0].form, Number):
            return each.operands[1 if each.operands[0].form.value else 2]
        return each
