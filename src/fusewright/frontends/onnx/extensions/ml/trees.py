"""Tree ensembles: the two ops of opsets 1 to 4, which list nodes by their ids, and the one of opset 5."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from fusewright.frontends.onnx.extensions.ml.base import FLOAT32, MlOperator, as_rows, require_equal_lengths
from fusewright.frontends.onnx.extensions.ml.scores import (
    POST_TRANSFORMS,
    Classifier,
    Regressor,
    both_classes,
    first_best,
    transformed,
)
from fusewright.frontends.onnx.facts import INT64
from fusewright.frontends.onnx.operator import extends
from fusewright.ir.node import Node
from fusewright.ir.types import Array, DType
from fusewright.ops.comparison import where
from fusewright.ops.joining import concatenate
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.tensor import Numeric, Tensor
from fusewright.ops.trees.ensemble import Aggregate, Ensemble, LeafWeights
from fusewright.ops.trees.forest import Forest, Levels, NodeMode

_MODES = {f"BRANCH_{each.name}": int(each) for each in NodeMode if each < NodeMode.MEMBER} | {
    "LEAF": int(NodeMode.LEAF)
}
_AGGREGATES: dict[str, Aggregate] = {"AVERAGE": "sum", "SUM": "sum", "MIN": "min", "MAX": "max"}
"""In the order of TreeEnsemble's numbers for them."""
_NUMBERED_TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"]
"""ONNX Runtime's order. The standard has the second and the third the other way round."""
_MOST_WEIGHTS = 1 << 30


class _TreeModel:
    """An op's forest and weights. They are packed when a run shows in which float it compares."""

    def __init__(self, forest: Forest, weights: LeafWeights, base: Array, aggregate: str, post_transform: str) -> None:
        if weights.count < 1 or ((weights.targets < 0) | (weights.targets >= weights.count)).any():
            raise ValueError(f"a weight is for none of its {weights.count} targets")
        if weights.count * (1 + len(np.unique(weights.leaves))) > _MOST_WEIGHTS:
            raise ValueError(f"{weights.count} targets are too many for its leaves")
        self.forest, self.weights, self.base = forest, weights, base
        self.aggregate, self.post_transform = aggregate, post_transform
        self._packed: dict[tuple[DType, bool], Ensemble] = {}

    def scores(self, s: LoweringContext, rows: Tensor) -> Numeric:
        scores = self._ensemble(rows, counts=False).scores(s, rows)
        if self.aggregate in ("MIN", "MAX"):
            return where(self.is_scored(s, rows), scores, 0)
        return scores / len(self.forest.roots) if self.aggregate == "AVERAGE" else scores

    def is_scored(self, s: LoweringContext, rows: Tensor) -> Numeric:
        """Whether any leaf that a row reaches has a weight for each target."""
        if self._scores_every_target:
            return np.ones((1, self.weights.count), bool)
        return self._ensemble(rows, counts=True).scores(s, rows) > 0

    @functools.cached_property
    def _scores_every_target(self) -> bool:
        """Whether every row is sure to get a weight for each."""
        weights, is_inner = self.weights, self.forest.is_inner
        has = np.zeros((len(is_inner), weights.count), bool)
        has[weights.leaves, weights.targets] = True
        has = Levels(self.forest.children, is_inner).upward(np.packbits(has, 1), np.bitwise_and)
        return bool(np.unpackbits(has[self.forest.roots], 1, weights.count).any(0).all())

    def _ensemble(self, rows: Tensor, counts: bool) -> Ensemble:
        is_wide = np.float64 in (rows.dtype, self.forest.thresholds.dtype)
        key = np.dtype(np.float64) if is_wide else FLOAT32, counts
        if key not in self._packed:
            weights = replace(self.weights, values=np.ones(len(self.weights.values))) if counts else self.weights
            self._packed[key] = Ensemble(self.forest, weights, _AGGREGATES["SUM" if counts else self.aggregate], key[0])
        return self._packed[key]


class _NodesById:
    """Reads the attributes that name each node by its tree and its id there. A tree's first node is its root."""

    def __init__(self, op: MlOperator[Any]) -> None:
        names = "treeids", "nodeids", "featureids", "truenodeids", "falsenodeids"
        trees, ids, features, *children = (op.array(f"nodes_{name}", INT64) for name in names)
        listed, thresholds = op.array("nodes_modes", object), op.floats("nodes_values")
        require_equal_lengths("lists of nodes", [trees, ids, features, *children, listed, thresholds])
        modes = np.fromiter(map(_MODES.get, listed, itertools.repeat(-1)), np.int8, len(listed))
        if not modes.size or modes.min() < 0:
            raise ValueError(f"there is no node mode {listed[modes.argmin()]!r}" if modes.size else "it has no nodes")

        self._op, (self._trees, roots), self._ids = op, np.unique(trees, return_index=True), np.unique(ids)
        self._keys, self._nodes = np.unique(self._keys_of(trees, ids), return_index=True)
        if len(self._keys) < len(ids):
            raise ValueError("two nodes of a tree have one id")
        is_inner, found = modes != NodeMode.LEAF, np.zeros((len(ids), 2), INT64)
        found[is_inner] = np.stack([self._find(trees[is_inner], each[is_inner]) for each in children], 1)
        no_sets, missing = np.empty(0, INT64), _missing_is_yes(op, len(ids))
        self.forest = Forest(np.sort(roots), modes, features, thresholds, found, missing, thresholds[:0], no_sets)

    def weights(self, prefix: str, count: int) -> LeafWeights:
        """Old converters gave weights to inner nodes too, which mean nothing."""
        trees, ids, targets = (self._op.array(f"{prefix}_{name}", INT64) for name in ("treeids", "nodeids", "ids"))
        values = self._op.floats(f"{prefix}_weights")
        require_equal_lengths("lists of weights", [trees, ids, targets, values])
        nodes = self._find(trees, ids)
        kept = np.flatnonzero(~self.forest.is_inner[nodes])
        if count == 1:  # ONNX Runtime then keeps only a leaf's first weight
            kept = kept[np.unique(nodes[kept], return_index=True)[1]]
        return LeafWeights(nodes[kept], targets[kept], values[kept], count)

    def _keys_of(self, trees: Array, ids: Array) -> Array:
        return np.asarray(np.searchsorted(self._trees, trees) * (1 + len(self._ids)) + np.searchsorted(self._ids, ids))

    def _find(self, trees: Array, ids: Array) -> Array:
        keys = self._keys_of(trees, ids)
        places = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        if (is_bad := (self._keys[places] != keys) | ~np.isin(trees, self._trees) | ~np.isin(ids, self._ids)).any():
            raise ValueError(f"the tree {trees[is_bad][0]} has no node {ids[is_bad][0]}")
        return np.asarray(self._nodes[places])


def _missing_is_yes(op: MlOperator[Any], count: int) -> Array:
    """The list may be short."""
    flags = op.array("nodes_missing_value_tracks_true", INT64)[:count] == 1
    return np.pad(flags, (0, count - len(flags)))


@extends("TreeEnsembleRegressor")
class TreeEnsembleRegressor(Regressor[_TreeModel]):
    default_values: ClassVar = {"post_transform": "NONE", "aggregate_function": "SUM"}
    is_distinct = True  # comparing two would take longer than loading them

    def parse(self) -> _TreeModel:
        nodes, base = _NodesById(self), self.floats("base_values")
        if len(base) not in (0, self.columns):
            raise ValueError(f"it has {len(base)} base values for {self.columns} targets")
        settings = self.choice("aggregate_function", _AGGREGATES), self.choice("post_transform", POST_TRANSFORMS)
        return _TreeModel(nodes.forest, nodes.weights("target", self.columns), base, *settings)

    @property
    def columns(self) -> int:
        return int(self.number("n_targets"))

    def lower(self, s: LoweringContext, x: Tensor) -> Numeric:
        model = self.parameters
        scores = model.scores(s, as_rows(x))
        if model.base.size:
            scores = scores + model.base.astype(scores.dtype)
            if self.columns > 1:  # ONNX Runtime then drops the base of a target that has no weight
                scores = where(model.is_scored(s, as_rows(x)), scores, 0)
        return transformed(scores, model.post_transform)


@extends("TreeEnsemble")
class TreeEnsemble(TreeEnsembleRegressor):
    """Its leaves are listed apart from the other nodes, and each has one weight."""

    default_values: ClassVar = {"post_transform": 0, "aggregate_function": 1}

    def parse(self) -> _TreeModel:
        targets, values = self.array("leaf_targetids", INT64), self.array("leaf_weights")
        require_equal_lengths("lists of leaves", [targets, values])
        forest = self._forest(len(targets))
        weights = LeafWeights(np.flatnonzero(~forest.is_inner), targets, values, self.columns)
        choices = {"aggregate_function": [*_AGGREGATES], "post_transform": _NUMBERED_TRANSFORMS}
        settings = (names[self.choice(name, range(len(names)))] for name, names in choices.items())
        return _TreeModel(forest, weights, np.empty(0), *settings)

    def _forest(self, leaves: int) -> Forest:
        names = "modes", "featureids", "truenodeids", "falsenodeids", "trueleafs", "falseleafs"
        modes, features, *links = (self.array(f"nodes_{name}", INT64) for name in names)
        thresholds, roots = self.array("nodes_splits"), self.array("tree_roots", INT64)
        require_equal_lengths("lists of nodes", [modes, features, *links, thresholds])
        if not roots.size or not np.isin(modes, range(NodeMode.LEAF)).all():
            raise ValueError("a node has an unknown mode" if roots.size else "it has no trees")
        count, children, are_leaves = len(modes), np.stack(links[:2], 1), np.stack(links[2:], 1) != 0
        exists = (children >= 0) & (children < np.where(are_leaves, leaves, count))
        children = np.where(exists, children + count * are_leaves, -1)

        listed, sets = self.array("membership_values"), np.flatnonzero(modes == NodeMode.MEMBER)
        numbers, is_member = np.cumsum(np.isnan(listed)), ~np.isnan(listed)  # NaN ends a set
        is_member &= numbers < len(sets)
        features, thresholds = (np.pad(each, (0, leaves)) for each in (features, thresholds))
        return Forest(
            np.where(roots < count, roots, -1),
            np.pad(modes, (0, leaves), constant_values=NodeMode.LEAF),
            features,
            thresholds,
            np.pad(children, [(0, leaves), (0, 0)]),
            _missing_is_yes(self, count + leaves),
            listed[is_member],
            sets[numbers[is_member]],
        )

    def dtype(self, *inputs: Node) -> DType:
        return inputs[0].dtype


@extends("TreeEnsembleClassifier")
class TreeEnsembleClassifier(Classifier[_TreeModel]):
    integer_labels = "classlabels_int64s"
    is_distinct = True

    def parse(self) -> _TreeModel:
        nodes, base, classes = _NodesById(self), self.floats("base_values"), self.columns
        if len(base) not in (0, classes) and (len(base), classes) != (1, 2):
            raise ValueError(f"it has {len(base)} base values for {classes} classes")
        weights = nodes.weights("class", classes)
        if classes == 2 and not weights.targets.any():
            weights = replace(weights, count=1)
        return _TreeModel(nodes.forest, weights, base, "SUM", self.choice("post_transform", POST_TRANSFORMS))

    @property
    def columns(self) -> int:
        return len(self.labels)

    def classify(self, s: LoweringContext, rows: Tensor) -> tuple[Numeric, Numeric]:
        model = self.parameters
        scores = model.scores(s, rows)
        base = model.base.astype(scores.dtype)
        if self.columns == 2:
            binary = self._by_one_column if model.weights.count == 1 else self._by_two_columns
            return binary(scores, base, model.is_scored(s, rows))
        candidates = scores = scores + base if base.size else scores
        if not (base.size or (model.weights.values > 0).all()):
            candidates = where(model.is_scored(s, rows), scores, -np.inf)
        labels = scores[:, 0] > 0 if self.columns == 1 else self.label_at(first_best(candidates))
        return labels, transformed(scores.astype(FLOAT32), model.post_transform)

    # Two classes, with ONNX Runtime's rules. Converters give all weights to the first, and mean the second.

    def _by_one_column(self, score: Numeric, base: Array, is_scored: Numeric) -> tuple[Numeric, Numeric]:
        name, score = self.parameters.post_transform, where(is_scored, score + base[0], 0) if base.size else score
        labels, score = self._binary_label(score), score.astype(FLOAT32)
        if len(base) == 2:
            return labels, transformed(where(np.array([True, False]), score, 0), name)
        return labels, both_classes(score, name, self._are_probabilities)

    def _by_two_columns(self, scores: Numeric, base: Array, is_scored: Numeric) -> tuple[Numeric, Numeric]:
        name, first, second, has_second = self.parameters.post_transform, scores[:, :1], scores[:, 1:], is_scored[:, 1:]
        if len(base) == 2:
            second = first + base[1]
            first = where(has_second, -second, first + base[0])
        elif len(base) == 1:
            first = first + base[0]
        scores = where(is_scored, concatenate(first, second, axis=1), 0)
        both, labels = (
            transformed(scores.astype(FLOAT32), name),
            self._binary_label(where(has_second, second, scores[:, :1])),
        )
        alone = both if len(base) == 2 else both_classes(scores[:, :1].astype(FLOAT32), name, is_probability=False)
        return labels, where(has_second, both, alone)

    def _binary_label(self, score: Numeric) -> Numeric:
        if not self._is_one_sided:
            return score[:, 0] > 0  # and not the model's own labels
        return self.label_at(score[:, 0] > (0.5 if self._are_probabilities else 0))

    @functools.cached_property
    def _is_one_sided(self) -> bool:
        return len(np.unique(self.array("class_ids", INT64))) == 1

    @functools.cached_property
    def _are_probabilities(self) -> bool:
        return not (self.floats("class_weights") < 0).any()
