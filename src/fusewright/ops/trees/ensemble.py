"""Sends rows down every tree of a forest, and combines the weights of the leaves that they reach.

A kernel takes several rows through one tree at a time, so that their steps are equally many. One row alone goes through
several trees at a time. A large forest is cut into blocks that stay in cache, and all rows go through one block before
the next. Weights are always added in the order of the trees, since votes often tie, and rounding then decides a label.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from fusewright.ir.node import Constant
from fusewright.ir.types import Array, DType
from fusewright.ops.comparison import where
from fusewright.ops.joining import take
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.memory import Gather
from fusewright.ops.reductions import ordered_sum
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.trees.forest import Forest
from fusewright.ops.trees.tables import Descent, PackedForest, keys_of
from fusewright.support.records import immutable
from fusewright.symbolic.index_map import IndexMap, positions

Aggregate: TypeAlias = Literal["sum", "min", "max"]

_AGGREGATES: dict[Aggregate, tuple[np.ufunc, float]] = {
    "sum": (np.add, 0.0),
    "min": (np.minimum, np.inf),
    "max": (np.maximum, -np.inf),
}
_STEP_COST = 6
_SPARE_STEPS = 6  # beyond a balanced tree's depth; past those, looking for the end costs less than going on
_MOST_PADDING = 4
_BYTES_IN_BLOCK, _MOST_BLOCKS = 1 << 19, 32  # about a second-level cache; each block is a kernel


@immutable(eq=False)
class LeafWeights:
    """Triples of a leaf, one of the `count` targets, and a weight."""

    leaves: Array
    targets: Array
    values: Array
    count: int


class Ensemble:
    """The constants of a forest's kernel. A target that gets no weight has the aggregate's identity."""

    def __init__(self, forest: Forest, weights: LeafWeights, aggregate: Aggregate, dtype: DType) -> None:
        packed, (combine, identity) = PackedForest(forest, dtype), _AGGREGATES[aggregate]
        self._width, self._aggregate, self._dtype = forest.width, aggregate, dtype
        has_tests = packed.features.size > 0
        self._features = packed.features if has_tests else np.zeros(1, np.intp)
        self._keys_of_nan = packed.keys_of_nan if has_tests else packed.slots[:1]
        self._slots, trees = _held(packed.slots), _trees_by_target(packed, weights)

        leaves, rows = np.unique(weights.leaves, return_inverse=True)
        table = np.full((1 + len(leaves), weights.count if trees is None else 1), identity, dtype)
        combine.at(table, (1 + rows, weights.targets * (trees is None)), weights.values.astype(dtype))
        row_of_node = np.zeros(packed.size, np.int32)
        row_of_node[leaves] = 1 + np.arange(len(leaves))
        rows = row_of_node[packed.node_in_slot]
        # A slot gives its weight, or its row of the table if trees have several targets.
        self._given = _held(rows if trees is None else table[rows, 0])
        self._table = _held(table) if trees is None else None

        trees = np.arange(len(forest.roots) or 1)[None] if trees is None else trees
        depths = packed.levels.upward(np.zeros(packed.size, np.int64), lambda a, b: 1 + np.maximum(a, b))
        balanced = packed.levels.upward(np.zeros(packed.size), np.logaddexp2)
        blind = np.minimum(depths, np.ceil(balanced).astype(np.int64) + _SPARE_STEPS)
        blind, most = (each[packed.roots[trees]].astype(np.int32) for each in (blind, depths))
        self._counts = (blind,) if (blind == most).all() else (blind, most)
        self._trees = trees.astype(np.uint32)
        self._blocks = min(-(-packed.slots.nbytes // _BYTES_IN_BLOCK), _MOST_BLOCKS)
        self._descent = Descent(_STEP_COST * (1 + int(blind.mean())))

    def scores(self, s: LoweringContext, x: Tensor) -> Tensor:
        """From a matrix with a row of features for each sample, to one with a row of targets."""
        if not s.is_at_least(x.shape[1], max(self._width, 1)):
            raise ValueError(f"its trees need {max(self._width, 1)} features, and a row has {s.shown(x.shape)[1]}")
        keys = keys_of(take(x, self._features, axis=1).astype(self._dtype), self._keys_of_nan)
        if self._aggregate != "sum":
            return as_tensor(getattr(self._terms(keys, slice(None)), self._aggregate)(2))
        count = self._trees.shape[1]
        length = count if x.shape[0] == 1 else -(-count // self._blocks)
        total = ordered_sum(self._terms(keys, slice(length)), 2)
        for start in range(length, count, length):
            terms = self._terms(keys, slice(start, start + length))
            is_first = np.arange(min(length, count - start)) == 0
            total = ordered_sum(where(is_first, total[..., None] + terms, terms), 2)
        return total

    def _terms(self, keys: Tensor, block: slice) -> Tensor:
        """A weight for each row, target and tree."""
        starts, *counts = (_held(each[:, block]) for each in (self._trees, *self._counts))
        terms = Tensor.of(self._descent, keys[:, None, None], self._slots, self._given, starts, counts[0], counts[-1])
        if self._table is not None:
            shape = (keys.shape[0], self._table.shape[1], terms.shape[2])
            terms = Tensor.of(Gather(IndexMap(shape, (0, positions(shape)[1])), (0,)), self._table, terms.astype("i8"))
        return terms


def _held(array: Array) -> Tensor:
    return Tensor.of(Constant(np.ascontiguousarray(array), is_private=True))


def _trees_by_target(packed: PackedForest, weights: LeafWeights) -> Array | None:
    """A row of trees for each target, if every tree serves only one, as in boosting.

    Short rows are filled up with the last tree, which gives nothing.
    """
    roots = packed.roots
    lowest, highest = np.full(packed.size, weights.count), np.full(packed.size, -1)
    np.minimum.at(lowest, weights.leaves, weights.targets)
    np.maximum.at(highest, weights.leaves, weights.targets)
    lowest, highest = packed.levels.upward(lowest, np.minimum)[roots], packed.levels.upward(highest, np.maximum)[roots]
    trees = np.flatnonzero(highest >= 0)
    counts = np.bincount(highest[trees], minlength=weights.count)
    if (lowest < highest).any() or weights.count * counts.max() > _MOST_PADDING * len(roots):
        return None
    rows = np.full((weights.count, max(counts.max(), 1)), len(roots) - 1)
    rows[np.arange(rows.shape[1]) < counts[:, None]] = trees[np.argsort(highest[trees], kind="stable")]
    return rows
