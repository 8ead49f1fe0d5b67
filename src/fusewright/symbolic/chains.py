"""Chains of views: which elements of a source array a reader sees, and at which of its own positions.

Building a chain needs no sizes. Questions about elements need all of them, and may raise `TooIntricate`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.images import image, preimage
from fusewright.symbolic.index_map import IndexMap, positions
from fusewright.symbolic.regions import Region


@immutable
class Chain:
    """Views in series, composed into one map from the reader's positions to the source's."""

    index_map: IndexMap
    filters: tuple[tuple[IndexMap, Shape], ...] = ()
    """One for each pad on the way. A position reads nothing unless each of these maps takes it inside its shape."""

    @classmethod
    def placed(cls, source_shape: Shape, offsets: Sequence[Dim], shape: Shape) -> Chain:
        """The source set at `offsets` in an array of `shape`: a pad, or one part of a concatenation."""
        index_map = IndexMap(shape, tuple(at - offset for at, offset in zip(positions(shape), offsets, strict=True)))
        return cls(index_map, ((index_map, source_shape),))

    def then(self, outer: Chain) -> Chain:
        """The two in series: the source of `outer` is the reader of this chain."""
        if len(outer.index_map.source) != len(self.index_map.shape):
            raise ValueError(f"the map {outer.index_map} does not index a reader of shape {self.index_map.shape}")
        filters = ((inner.then(outer.index_map), shape) for inner, shape in self.filters)
        return Chain(self.index_map.then(outer.index_map), (*filters, *outer.filters))

    @functools.cached_property
    def domain(self) -> Region:
        """The reader's positions that read something. If there are none, the chain is not traversable."""
        passed = (preimage(index_map, _whole(shape)) for index_map, shape in self.filters)
        return functools.reduce(Region.__and__, passed, _whole(self.index_map.shape))

    def backward(self, region: Region | None = None) -> Region:
        """The source elements that a region of the reader, by default all of it, reads."""
        return image(self.index_map, self.domain if region is None else region & self.domain)

    def forward(self, region: Region) -> Region:
        """The reader's positions that see any of these source elements."""
        return preimage(self.index_map, region) & self.domain

    def contains(self, other: Chain) -> bool:
        """Whether each position that reads an element through `other` reads the same one through this chain.

        Comparing the regions that they reach would not do: a square and its transpose reach the same elements.
        """
        pairs = zip(self.index_map.source, other.index_map.source, strict=True)
        gaps = (IndexMap(self.index_map.shape, (mine - theirs,)) for mine, theirs in pairs)
        return other.domain <= self.domain and all(image(gap, other.domain) <= Region.whole((1,)) for gap in gaps)


class Chains(frozenset[Chain]):
    """Chains in parallel, for a reader that sees one source in several ways, as `concatenate([x, x])` does."""

    def backward(self, region: Region | None = None) -> Region:
        return _union(chain.backward(region) for chain in self)

    def forward(self, region: Region) -> Region:
        return _union(chain.forward(region) for chain in self)


def _union(regions: Iterable[Region]) -> Region:
    return functools.reduce(Region.__or__, regions, Region())


def _whole(shape: Shape) -> Region:
    return Region.whole(dims.evaluate_all(shape, {}))
