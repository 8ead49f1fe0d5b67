"""Binary search of many values in one sorted vector, with no branch.

The vector is laid out as a complete tree, level by level (Eytzinger's order), so that a step is a load, a comparison
and an addition. That copies it, and so suits a vector that is no longer than the values are many.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.ops.chasing import Chase, as_index
from fusewright.ops.memory import gather
from fusewright.ops.tensor import Numeric, Tensor, as_tensor
from fusewright.ops.trees.tables import keys_of
from fusewright.ops.views import coordinate
from fusewright.support.records import immutable
from fusewright.symbolic.index_map import IndexMap
from fusewright.symbolic.sizes import Sizes

_STEP_COST = 8


@immutable
class Bisection(Chase):
    """The tables are the value sought, the tree, and what each leaf gives. Both counts of steps are its depth."""

    passes_equals: bool
    tables = 3

    def step(self, position: Any, *tables: Any) -> Any:
        sought, tree = tables
        key, bound = sought[position & 0], tree[position]
        return 2 * position + as_index(bound <= key if self.passes_equals else bound < key)


def search_sorted(sizes: Sizes, vector: Tensor, values: Tensor, side: str) -> Tensor:
    """As `np.searchsorted`, for one real dtype and a vector that is not empty."""
    (length,), depth = vector.shape, 1
    while sizes.is_nonnegative(length - 2**depth):
        depth += 1
    leaves = 2**depth
    nodes, ends = (coordinate((count,), lambda at: at) for count in (leaves, 2 * leaves))
    # The bits of a node's number, after the first, are its path from the root.
    ranks: Numeric = ((2 * np.frexp(2.0 * nodes + 1)[0] - 1) * leaves).astype(np.int64) - 1
    keys = _keys(vector)
    tree = np.where(ranks < length, gather(keys, IndexMap((leaves,), (0,)), {0: ranks}), np.iinfo(keys.dtype).max)
    places = np.minimum(ends - leaves, as_tensor(length))
    operands = _keys(values)[..., None], tree, places, 1, depth, depth
    return Tensor.of(Bisection(_STEP_COST * depth, side == "right"), *map(as_tensor, operands))


def _keys(x: Tensor) -> Numeric:
    """Integers in the order of `np.sort`, which puts NaN last."""
    return keys_of(x, np.iinfo(f"u{x.dtype.itemsize}").max) if x.dtype.kind == "f" else x
