"""Alias analysis: how the elements of views of one array relate. Every pass that needs to know asks here.

The answer depends on sizes, so it is found for those of this call, and a yes adds a guard to `sizes`. No is always
safe. Each question tries the cheapest proof first: equal maps; then bounds, which hold for all iterations of a loop
at once; then the exact regions that chains reach, which tell even from odd elements and see through reshapes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusewright.support.records import memoized
from fusewright.symbolic.chains import Chain
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap
from fusewright.symbolic.regions import Region, TooIntricate
from fusewright.symbolic.sizes import Sizes


class ViewAccess(NamedTuple):
    """A read through a view, or a write of all its elements."""

    index_map: IndexMap
    is_write: bool = False

    @property
    def symbols(self) -> frozenset[str]:
        return self.index_map.symbols

    def substitute(self, sizes: Mapping[str, Dim]) -> ViewAccess:
        return ViewAccess(self.index_map.substitute(sizes), self.is_write)


def are_disjoint(a: IndexMap, b: IndexMap, sizes: Sizes) -> bool:
    """Whether no element is in both."""
    if 0 in a.shape or 0 in b.shape:
        return True
    for first, second in zip(_bounds(a, sizes), _bounds(b, sizes), strict=True):
        gaps = (second[0] - first[1] - 1, first[0] - second[1] - 1) if first and second else ()
        if any(map(sizes.is_nonnegative_by_chance, gaps)):
            return False
        if any(map(sizes.guard_nonnegative, gaps)):
            return True
    return a != b and is_never_read(a, [ViewAccess(b)], sizes)


def covers(outer: IndexMap, inner: IndexMap, source_shape: Shape, sizes: Sizes) -> bool:
    """Whether each element of `inner` is in `outer`."""
    if outer == inner or outer.is_identity(source_shape):
        return True
    if outer.inverse(source_shape):  # it is a box, and so has every element between its bounds
        spans, holds = zip(_bounds(inner, sizes), _bounds(outer, sizes), strict=True), sizes.guard_nonnegative
        if all(own and box and holds(own[0] - box[0]) and holds(box[1] - own[1]) for own, box in spans):
            return True
        if inner.is_affine:  # it reaches its bounds, so regions would say the same
            return False
    return is_never_read(inner, [ViewAccess(outer, is_write=True), ViewAccess(inner)], sizes)


def are_same(a: IndexMap | None, b: IndexMap | None, sizes: Sizes) -> bool:
    """Whether both have the same element at each position. None stands for a map that is not known."""
    if a is None or b is None or a.shape != b.shape:
        return False
    if a == b or (a.is_affine and b.is_affine):  # only divisions and clamps give one map several forms
        return a == b
    # Maps that differ nearly always do so at a position off the diagonal, which saves working out regions.
    shape = sizes.peek_shape(a.shape)
    sample = [extent // (axis + 2) for axis, extent in enumerate(shape)]
    if 0 in shape or not all(map(np.array_equal, a.at(sample, sizes.values), b.at(sample, sizes.values))):
        return False
    return sizes.guard_that(_are_same, a, b)


def is_never_read(written: IndexMap, later: Sequence[ViewAccess], sizes: Sizes) -> bool:
    """Whether each element that `written` reaches is overwritten before it is read, or not read at all."""
    return sizes.guard_that(_is_never_read, written, *later)


@memoized
def _are_same(a: IndexMap, b: IndexMap) -> bool:
    try:
        return Chain(a).contains(Chain(b))
    except TooIntricate:
        return False


@memoized
def _is_never_read(written: IndexMap, *later: ViewAccess) -> bool:
    try:
        live = _reached(written)
        for index_map, is_write in later:
            if is_write:
                live -= _reached(index_map)
            elif live and live & _reached(index_map):
                return False
    except TooIntricate:
        return False
    return True


@memoized
def _reached(index_map: IndexMap) -> Region:
    return Chain(index_map).backward()


def _bounds(index_map: IndexMap, sizes: Sizes) -> Iterator[tuple[Dim, Dim] | None]:
    return index_map.bounds(sizes.guard_nonnegative)
