"""Packs a forest for a descent in which every step is the same few instructions, with no branch.

Features become *keys*: unsigned integers in the same order. NaN's key is below all others or above, and a feature has a
column of keys for each of the two that its nodes need. Every test is then whether a key exceeds a bound, and a set is a
binary search among the ends of its members. A node's children lie side by side, so the answer is added to the place of
the first. A leaf is its own first child, with a bound that nothing exceeds.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fusewright.ir.types import Array, DType
from fusewright.ops.chasing import Chase, as_index
from fusewright.ops.elementwise import bitcast
from fusewright.ops.tensor import Numeric, Tensor
from fusewright.ops.trees.forest import Forest, Levels, NodeMode
from fusewright.support.records import immutable

_LOW_NAN, _NO_KEY = 1, 3  # both are below the key of -inf
_FIELDS = 3


@immutable
class Descent(Chase):
    """The tables are a row's keys, the slots' fields, and what each slot gives."""

    tables = 3

    def step(self, position: Any, *tables: Any) -> Any:
        keys, slots = tables
        bound, column, first = (slots[_FIELDS * position + field] for field in range(_FIELDS))
        return as_index(first) + as_index(bound < keys[as_index(column)])


def keys_of(x: Numeric, of_nan: Any) -> Numeric:
    """Both zeros have one key."""
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    bits, middle = bitcast(x, unsigned) if isinstance(x, Tensor) else x.view(unsigned), 1 << 8 * unsigned.itemsize - 1
    magnitude = bits & unsigned.type(middle - 1)
    return np.where(x != x, of_nan, np.where(x < 0, unsigned.type(middle) - magnitude, bits | unsigned.type(middle)))


class _Comparisons(NamedTuple):
    """Nodes that go to their second child if their key exceeds their bound."""

    bounds: Array
    columns: Array
    """Twice the feature, plus one if NaN is to be above all."""
    children: Array
    is_inner: Array


class PackedForest:
    """A slot for each root, and then two for the children of each inner node.

    Nodes keep the forest's numbers. After them come those that search sets, and a leaf that is one more tree.
    """

    def __init__(self, forest: Forest, dtype: DType) -> None:
        """`dtype` is the float in which features are compared."""
        forest = forest.with_chains_as_sets()
        nodes = _with_sets(forest, dtype, _inequalities(forest, dtype))
        nodes = _Comparisons(*(np.concatenate([each, np.zeros((1, *each.shape[1:]), each.dtype)]) for each in nodes))
        self.levels, self.size = Levels(nodes.children, nodes.is_inner), len(nodes.is_inner)
        self.roots = np.append(forest.roots, self.size - 1)
        inner = self._tree_by_tree()
        self.node_in_slot = node = np.concatenate([self.roots, nodes.children[inner].ravel()])

        first_children, columns = np.zeros((2, self.size), np.intp)
        first_children[inner] = len(self.roots) + 2 * np.arange(len(inner))
        used, columns[inner] = np.unique(nodes.columns[inner], return_inverse=True)
        unsigned, highest = nodes.bounds.dtype, np.iinfo(nodes.bounds.dtype).max
        self.features, self.keys_of_nan = used // 2, np.array([_LOW_NAN, highest], unsigned)[used % 2]
        """For each column of keys."""

        is_inner = nodes.is_inner[node]
        first = np.where(is_inner, first_children[node], np.arange(len(node)))
        fields = np.where(is_inner, nodes.bounds[node], highest), columns[node], first
        self.slots = np.stack([each.astype(unsigned) for each in fields], 1).ravel()

    def _tree_by_tree(self) -> Array:
        """The inner nodes. Within a tree the upper ones, which every row visits, are together."""
        inner, trees = np.concatenate([np.empty(0, np.intp), *self.levels.groups]), np.zeros(self.size, np.intp)
        trees[self.roots] = np.arange(len(self.roots))
        return inner[np.argsort(self.levels.downward(trees)[inner], kind="stable")]


def _inequalities(forest: Forest, dtype: DType) -> _Comparisons:
    """The nodes that test for equality or membership are yet to be filled in."""
    thresholds, is_flipped = forest.thresholds.astype(dtype), np.isin(forest.modes, (NodeMode.GT, NodeMode.GTE))
    bounds = keys_of(thresholds, 0) - np.isin(forest.modes, (NodeMode.LT, NodeMode.GTE))
    never = np.array([_LOW_NAN, np.iinfo(bounds.dtype).max - 1], bounds.dtype)[is_flipped.astype(np.intp)]
    columns = 2 * forest.features + (forest.missing_is_yes == is_flipped)
    children = np.where(is_flipped[:, None], forest.children[:, ::-1], forest.children)
    return _Comparisons(np.where(np.isnan(thresholds), never, bounds), columns, children, forest.is_inner)


def _with_sets(forest: Forest, dtype: DType, nodes: _Comparisons) -> _Comparisons:
    """Each member gives two bounds, and each bound a node. A key is in the set if it exceeds an odd number of them."""
    owners, keys = _members(forest, dtype)
    owners, bounds = np.repeat(owners, 2), np.stack([keys - 1, keys], 1).ravel()
    sets, low, counts = np.unique(owners, return_index=True, return_counts=True)
    high, children, size = low + counts, np.empty((len(bounds), 2), np.intp), len(nodes.bounds)
    tops = (low + high) // 2
    while low.size:
        middle = (low + high) // 2
        is_negated = forest.modes[owners[middle]] == NodeMode.NEQ
        for side, (start, stop) in enumerate([(low, middle), (middle + 1, high)]):
            outcome = forest.children[owners[middle], (start + 1 + is_negated) % 2]
            children[middle, side] = np.where(start < stop, size + (start + stop) // 2, outcome)
        low, high = np.concatenate([low, middle + 1]), np.concatenate([middle, high])
        low, high = low[low < high], high[low < high]
    added = _Comparisons(bounds, 2 * forest.features[owners], children, np.ones(len(bounds), bool))
    joined = _Comparisons(*map(np.concatenate, zip(nodes, added, strict=True)))
    for field in joined:  # the first comparison of a search takes its owner's place
        field[sets] = field[size + tops]
    joined.is_inner[size + tops] = False
    return joined


def _members(forest: Forest, dtype: DType) -> tuple[Array, Array]:
    """The distinct pairs of a node and a key in its set, sorted. No set is empty."""
    modes = forest.modes
    single = np.flatnonzero(np.isin(modes, (NodeMode.EQ, NodeMode.NEQ)))
    with_nan = np.flatnonzero(np.isin(modes, (NodeMode.EQ, NodeMode.MEMBER)) & forest.missing_is_yes)
    without = np.setdiff1d(np.flatnonzero(modes == NodeMode.MEMBER), forest.owners)
    keys = keys_of(np.concatenate([forest.thresholds[single], forest.members]).astype(dtype), _NO_KEY)
    keys = np.concatenate([keys, np.repeat([_LOW_NAN, _NO_KEY], [len(with_nan), len(without)]).astype(keys.dtype)])
    owners = np.concatenate([single, forest.owners, with_nan, without])
    order = np.lexsort((keys, owners))
    owners, keys = owners[order], keys[order]
    is_new = np.ones(len(keys), bool)
    is_new[1:] = (owners[1:] != owners[:-1]) | (keys[1:] != keys[:-1])
    return owners[is_new], keys[is_new]
