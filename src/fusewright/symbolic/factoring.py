"""Any chain of reshapes and transposes, as at most one transpose between two reshapes.

The source's axes are cut into factors, as finely as all the reshapes need. The chain then only reorders those.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape

Place: TypeAlias = tuple[int, ...]
"""Where a factor is in the source: its axis, and which half it is at each cut. Places sort in the source's order."""


class Steps(NamedTuple):
    """Reshape to `split`, transpose by `order`, and reshape to the result."""

    split: Shape
    order: tuple[int, ...]

    @property
    def moved(self) -> Shape:
        return tuple(self.split[axis] for axis in self.order)


@immutable
class Factored:
    """A view of an array of shape `source`, as a permutation of factors of its axes."""

    source: Shape
    shape: Shape
    factors: tuple[tuple[Place, Dim], ...]
    """Each with its extent, which is never 1, in the order of the result."""

    @classmethod
    def of(cls, shape: Shape) -> Factored:
        return cls(shape, shape, tuple(((axis,), extent) for axis, extent in enumerate(shape) if extent != 1))

    def reshaped(self, shape: Shape) -> Factored:
        return Factored(self.source, shape, self.factors)

    def transposed(self, order: Sequence[int]) -> Factored | None:
        """None if an axis that moves straddles a factor that it does not divide."""
        moved = [axis for axis in order if self.shape[axis] != 1]
        shape = tuple(self.shape[axis] for axis in order)
        if moved == sorted(moved):
            return self.reshaped(shape)
        if (groups := self._by_axis()) is None:
            return None
        return Factored(self.source, shape, tuple(factor for axis in order for factor in groups[axis]))

    def candidates(self) -> Iterator[Steps]:
        """Ways to make the view: by transposing the source's axes, the result's axes, or as few axes as can be."""
        places = sorted(place for place, _ in self.factors)
        if [place for place, _ in self.factors] == places:
            yield Steps(self.source, tuple(range(len(self.source))))
            return
        runs = [(axis, list(run)) for axis, run in itertools.groupby(self.factors, lambda factor: factor[0][0])]
        whole = {axis: None for axis, run in runs if _is_sorted(run)}
        if len(whole) == len(runs):
            yield Steps(self.source, _with_unit_axes(list(whole), self.source, self.shape))
        pairs = set(itertools.pairwise(places))
        blocks = [[self.factors[0]]]
        for last, factor in itertools.pairwise(self.factors):
            if (last[0], factor[0]) not in pairs:
                blocks.append([])
            blocks[-1].append(factor)
        yield from filter(None, (_steps_for(groups) for groups in (self._by_axis(), blocks) if groups))

    def _by_axis(self) -> list[list[tuple[Place, Dim]]] | None:
        """The factors of each of the result's axes, cut where they must be. None if they cannot be."""
        pending, groups = self._merged()[::-1], []
        for wanted in self.shape:
            group: list[tuple[Place, Dim]] = []
            groups.append(group)
            while wanted != 1:
                if not pending or wanted == 0:
                    return None
                place, extent = pending.pop()
                if (rest := dims.exact_quotient(wanted, extent)) is not None:
                    group.append((place, extent))
                elif (inner := dims.exact_quotient(extent, wanted)) is not None:
                    group.append(((*place, 0), wanted))
                    pending.append(((*place, 1), inner))
                else:
                    return None
                wanted = 1 if rest is None else rest
        return None if pending else groups

    def _merged(self) -> list[tuple[Place, Dim]]:
        """The halves of a cut that are side by side again are one factor, which may be cut another way."""
        merged: list[tuple[Place, Dim]] = []
        for place, extent in self.factors:
            while merged and len(place) > 1 and place[-1] == 1 and merged[-1][0] == (*place[:-1], 0):
                place, extent = place[:-1], merged.pop()[1] * extent
            merged.append((place, extent))
        return merged


def _is_sorted(factors: Sequence[tuple[Place, Dim]]) -> bool:
    return all(a[0] < b[0] for a, b in itertools.pairwise(factors))


def _with_unit_axes(axes: list[int], source: Shape, shape: Shape) -> tuple[int, ...]:
    """Axes of extent 1 may go anywhere, so they go where the result has them."""
    order = list(axes)
    free = itertools.chain((axis for axis, extent in enumerate(shape) if extent == 1), itertools.repeat(len(source)))
    for unit, place in zip((axis for axis, extent in enumerate(source) if extent == 1), free, strict=False):
        order.insert(place, unit)
    return tuple(order)


def _steps_for(groups: list[list[tuple[Place, Dim]]]) -> Steps | None:
    """The steps that transpose each group as one axis, if each is contiguous in the source."""
    places: list[Place] = []
    for group in groups:  # an axis of extent 1 stays beside the one before it
        places.append(group[0][0] if group else places[-1] if places else ())
    in_source = sorted(range(len(groups)), key=places.__getitem__)
    if not _is_sorted([factor for number in in_source for factor in groups[number]]):
        return None
    split = tuple(dims.product(extent for _, extent in groups[number]) for number in in_source)
    return Steps(split, tuple(map(in_source.index, range(len(groups)))))
