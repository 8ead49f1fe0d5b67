"""Decision trees as arrays with an entry for each node. All work on them goes level by level, never node by node."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fusewright.ir.types import Array
from fusewright.support.records import immutable


class NodeMode(enum.IntEnum):
    """What a node asks of its feature, with the numbers of ONNX's TreeEnsemble."""

    LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)


@immutable(eq=False)
class Forest:
    """Nodes may share children. A leaf's entries, other than its mode, mean nothing."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    children: Array
    """Two for each node: where a row goes if the answer is yes, and if it is no."""
    missing_is_yes: Array
    members: Array
    owners: Array
    """For each of the `members`, the node in whose set it is."""

    def __post_init__(self) -> None:
        """Raises ValueError unless every descent ends at a leaf."""
        is_inner = self.is_inner
        for noun, nodes in ("root", self.roots), ("child", self.children[is_inner]):
            if ((nodes < 0) | (nodes >= len(is_inner))).any():
                raise ValueError(f"a {noun} is not among its nodes")
        if (self.features[is_inner] < 0).any():
            raise ValueError(f"a node tests the feature {self.features[is_inner].min()}")
        Levels(self.children, is_inner)

    @property
    def is_inner(self) -> Array:
        return np.not_equal(self.modes, NodeMode.LEAF)

    @property
    def width(self) -> int:
        """How many features a row must have."""
        return int(self.features[self.is_inner].max(initial=-1)) + 1

    def with_chains_as_sets(self) -> Forest:
        """Tests for equality that follow each other to one child become a set, as LightGBM's categories were."""
        (yes, no), is_single = self.children.T, self.modes == NodeMode.EQ
        parents = np.bincount(np.append(self.children[self.is_inner], self.roots), minlength=len(yes))
        upper = np.flatnonzero(is_single)
        lower = no[upper]
        goes_on = is_single[lower] & (parents[lower] == 1)
        goes_on &= (yes[lower] == yes[upper]) & (self.features[lower] == self.features[upper])
        if not goes_on.any():
            return self
        heads = np.arange(len(yes))
        heads[lower[goes_on]] = upper[goes_on]
        while (heads != heads[heads]).any():  # pointer jumping
            heads = heads[heads]
        modes, children, missing = self.modes.copy(), self.children.copy(), self.missing_is_yes.copy()
        modes[upper], modes[lower[goes_on]] = NodeMode.MEMBER, NodeMode.LEAF
        children[heads[upper[~goes_on]], 1] = lower[~goes_on]
        missing[heads[upper[missing[upper]]]] = True
        members, owners = np.append(self.members, self.thresholds[upper]), np.append(self.owners, heads[upper])
        return replace(self, modes=modes, children=children, missing_is_yes=missing, members=members, owners=owners)


class Levels:
    """The inner nodes in groups, each after all its parents: a topological sort by Kahn's method."""

    def __init__(self, children: Array, is_inner: Array) -> None:
        self._children, self.groups = children, list[Array]()
        parents = np.bincount(children[is_inner].ravel(), minlength=len(is_inner))
        ready = np.flatnonzero(is_inner & (parents == 0))
        while ready.size:
            self.groups.append(ready)
            reached, counts = np.unique(children[ready], return_counts=True)
            parents[reached] -= counts
            ready = reached[is_inner[reached] & (parents[reached] == 0)]
        if parents.any():
            raise ValueError("a tree has a cycle")

    def upward(self, at_leaves: Array, combine: Callable[[Array, Array], Array]) -> Array:
        """A value for each node, from those of its two children."""
        values = at_leaves.copy()
        for group in reversed(self.groups):
            values[group] = combine(*values[self._children[group].T])
        return values

    def downward(self, at_roots: Array) -> Array:
        """For each node, the value of a root above it."""
        values = at_roots.copy()
        for group in self.groups:
            values[self._children[group]] = values[group, None]
        return values
