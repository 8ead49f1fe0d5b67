"""Tree ensembles."""

import numpy as np
import pytest
from ml_nodes import EDGES, FEATURES, MODES, check, ensemble, feeds_of, model_of, results, rows
from onnx_oracle import assert_close, normal, run, runtime

import fusewright as fw

REGRESSOR, CLASSIFIER = "TreeEnsembleRegressor", "TreeEnsembleClassifier"
TARGETS = {
    "one for each tree": lambda tree, leaf: [tree % 3],
    "all": lambda tree, leaf: [0, 1, 2],
    "some": lambda tree, leaf: [[0], [1, 2], [], [2, 2]][leaf % 4] if tree == 2 else [0],
}


@pytest.mark.parametrize("modes", [*([each] for each in MODES), MODES], ids=lambda modes: modes[0] * (len(modes) == 1))
def test_each_mode_at_the_edges_of_the_floats(modes):
    check(REGRESSOR, rows(200), counts=[None], n_targets=1, **ensemble("target", modes=modes))


@pytest.mark.parametrize("dtype", ["f8", "i8", "i4"])
def test_other_inputs(dtype):
    x = rows(dtype=dtype) + 1e-12 if dtype == "f8" else np.int_(normal(37, FEATURES) * 2).astype(dtype)
    check(CLASSIFIER, x, classlabels_int64s=[5, 6, 7], **ensemble("class", TARGETS["all"]))


def test_thresholds_and_weights_in_doubles():
    trees = ensemble("target")
    for name in "nodes_values", "target_weights":
        trees[f"{name}_as_tensor"] = np.array(trees.pop(name)) + 1e-12
    check(REGRESSOR, rows(dtype="f8"), n_targets=1, base_values_as_tensor=np.array([0.1]), **trees)


@pytest.mark.parametrize("targets", TARGETS)
@pytest.mark.parametrize("aggregate", ["AVERAGE", "MIN", "MAX"])
def test_aggregates(aggregate, targets):
    trees = ensemble("target", TARGETS[targets])
    check(REGRESSOR, rows(), n_targets=4, aggregate_function=aggregate, base_values=[1.0, 2, 3, 4], **trees)


@pytest.mark.parametrize("transform", ["SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"])
@pytest.mark.parametrize("count", [1, 3])
def test_post_transforms(transform, count):
    trees = ensemble("target", TARGETS["some"] if count > 1 else lambda *_: [0], low=0.02, high=0.06)
    check(REGRESSOR, rows(), counts=[None], n_targets=count, post_transform=transform, **trees)


@pytest.mark.parametrize("targets", TARGETS)
def test_a_class_without_a_weight_cannot_win(targets):
    check(CLASSIFIER, rows(), classlabels_int64s=[9, 4, 6, 1], **ensemble("class", TARGETS[targets], high=0.0))


@pytest.mark.parametrize("base", [None, [0.2], [0.2, -0.3]], ids=str)
@pytest.mark.parametrize(
    ("classes", "low", "transform"),
    [
        ([0], 0.0, "NONE"),
        ([0], 0.0, "LOGISTIC"),
        ([0], -0.17, "NONE"),
        ([1], -0.17, "LOGISTIC"),
        ([0, 1], -0.17, "SOFTMAX"),
    ],
    ids=str,
)
def test_two_classes(classes, low, transform, base):
    trees = ensemble("class", lambda *_: classes, low=low, high=0.17)
    check(
        CLASSIFIER,
        rows(),
        counts=[None],
        classlabels_int64s=[3, 7],
        base_values=base,
        post_transform=transform,
        **trees,
    )


@pytest.mark.parametrize("base", [None, [0.2, -0.3]], ids=str)
def test_two_classes_that_some_rows_give_no_weight(base):
    trees = ensemble("class", lambda tree, leaf: [[0], [1], [0, 1]][leaf % 3], sizes=[30])
    check(CLASSIFIER, rows(200), counts=[None], classlabels_int64s=[3, 7], base_values=base, **trees)


def test_only_the_lookup_of_a_string_is_left_to_the_host():
    trees = ensemble("class", TARGETS["all"])
    check(CLASSIFIER, rows(), on_host=["CategoryMapper"], classlabels_strings=["b", "é", "a"], **trees)


@pytest.mark.parametrize(("classes", "bytes_in_block"), [(1, 2500), (3, 2500), (20, 1 << 20)])
def test_sums_have_the_bits_of_a_plain_loop_at_any_size(classes, bytes_in_block, monkeypatch):
    """Votes that tie are decided by rounding."""
    monkeypatch.setattr("fusewright.ops.trees.ensemble._BYTES_IN_BLOCK", bytes_in_block)
    model = model_of(REGRESSOR, rows(), n_targets=classes, **ensemble("target", lambda *_: range(classes), [6] * 41))
    loaded = fw.load(model)
    for count in 1, 2, 5, 16, 35, 3000:
        feeds = feeds_of([rows(count)])
        np.testing.assert_array_equal(loaded.run(None, feeds), run(model, feeds))
    assert loaded.cache_info().traces == 1
    assert loaded.run(None, feeds_of([rows(0)]))[0].shape == (0, classes)


def test_each_width_of_vector(each_width):
    check(CLASSIFIER, rows(), classlabels_int64s=[0, 1, 2], **ensemble("class", TARGETS["all"], sizes=[20] * 19))


def test_a_vector_is_one_row():
    alone, first = (results(REGRESSOR, x, n_targets=1, **ensemble("target")) for x in (rows()[0], rows()[:1]))
    assert_close(alone, first)


def test_trees_that_are_only_leaves():
    check(REGRESSOR, rows(), n_targets=1, **ensemble("target", sizes=[0, 0]))


@pytest.mark.parametrize("other_feature", [0, 1])
def test_a_long_chain_whose_nodes_share_a_child(other_feature):
    """As a categorical split of LightGBM's is written. It is no set where its feature changes."""
    count = 300
    trees = {
        "nodes_treeids": [0] * (count + 2),
        "nodes_nodeids": list(range(count + 2)),
        "nodes_featureids": [other_feature * (each % 7 == 3) for each in range(count + 2)],
        "nodes_modes": ["BRANCH_EQ"] * count + ["LEAF"] * 2,
        "nodes_values": [2.0 * each + 100 for each in range(count + 2)],
        "nodes_missing_value_tracks_true": [int(each == 9) for each in range(count + 2)],
        "nodes_truenodeids": [count + 1] * count + [0, 0],
        "nodes_falsenodeids": [*range(1, count + 1), 0, 0],
    }
    weights = {"target_treeids": [0, 0], "target_nodeids": [count, count + 1], "target_ids": [0, 0]}
    x = np.float32([np.nan, *range(90, 720)])
    check(REGRESSOR, np.stack([x, x[::-1]], 1), n_targets=1, target_weights=[0.0, 1.0], **trees, **weights)


def opset_5(dtype="f4"):
    """Two trees, and one that is a single leaf."""
    sets = [1, 3, 40, 2, np.nan, -1, 3, -0.0, 3, np.nan]
    return {
        "opset": 5,
        "n_targets": 2,
        "tree_roots": [0, 3, 5],
        "nodes_modes": np.uint8([6, 1, 5, 3, 6, 0]),
        "nodes_featureids": [0, 1, 2, 3, 4, 0],
        "nodes_splits": np.array([0, 1, 0.5, 0, 0, 0], dtype),
        "nodes_missing_value_tracks_true": [0, 1, 0, 0, 1, 0],
        "nodes_truenodeids": [1, 0, 2, 4, 4, 7],
        "nodes_trueleafs": [0, 1, 1, 0, 1, 1],
        "nodes_falsenodeids": [2, 1, 3, 6, 5, 7],
        "nodes_falseleafs": [0, 1, 1, 1, 1, 1],
        "membership_values": np.array(sets, dtype),
        "leaf_targetids": [0, 1, 0, 1, 0, 0, 1, 1],
        "leaf_weights": normal(8, dtype=dtype),
    }


@pytest.mark.parametrize("settings", [{}, {"aggregate_function": 0, "post_transform": 1}, {"aggregate_function": 3}])
def test_opset_5(settings):
    """On whole numbers, since ONNX Runtime truncates a feature for some sets."""
    check("TreeEnsemble", np.trunc(rows(200)), **opset_5(), **settings)


def test_opset_5_in_doubles():
    check("TreeEnsemble", np.trunc(rows(200, "f8")), **opset_5("f8"))


@pytest.mark.parametrize("size", [0, 1, 2, 3, 7, 100])
def test_sets_of_each_size(size):
    members = np.float32(np.random.default_rng(size).permutation(150)[:size] - 20)
    x = np.concatenate([np.arange(-30, 140, 0.5, np.float32), EDGES])[:, None]
    links = {"nodes_truenodeids": [1], "nodes_falsenodeids": [0], "nodes_trueleafs": [1], "nodes_falseleafs": [1]}
    node = {"nodes_modes": np.uint8([6]), "nodes_featureids": [0], "nodes_splits": np.float32([0]), **links}
    leaves = {"leaf_targetids": [0, 0], "leaf_weights": np.float32([0, 1])}
    listed = np.append(members, np.float32("nan"))
    (y,) = results("TreeEnsemble", x, opset=5, n_targets=1, tree_roots=[0], membership_values=listed, **node, **leaves)
    np.testing.assert_array_equal(y, np.isin(x, members))


def changed(attributes, name, place, value):
    values = list(attributes[name])
    values[place : place + 1] = [] if value is None else [value]
    return attributes | {name: values}


@pytest.mark.parametrize(
    ("name", "place", "value", "cause"),
    [
        ("nodes_truenodeids", 0, 0, "a tree has a cycle"),
        ("nodes_falsenodeids", 0, 19, "the tree 0 has no node 19"),
        ("nodes_falsenodeids", 0, 150, "the tree 0 has no node 150"),
        ("nodes_truenodeids", 0, -(2**63), "the tree 0 has no node -9"),
        ("nodes_nodeids", 1, 0, "two nodes of a tree have one id"),
        ("nodes_featureids", 0, -1, "tests the feature -1"),
        ("nodes_modes", 0, "BRANCH", "no node mode 'BRANCH'"),
        ("nodes_values", 0, None, "lists of nodes differ in length"),
        ("target_ids", 0, 1, "for none of its 1 targets"),
        ("target_treeids", 0, 1, "the tree 1 has no node"),
        ("target_weights", 0, None, "lists of weights differ in length"),
    ],
)
def test_a_malformed_tree_is_refused(name, place, value, cause):
    model = model_of(REGRESSOR, rows(), n_targets=1, **changed(ensemble("target"), name, place, value))
    with pytest.raises(fw.UnsupportedError, match=cause):
        fw.load(model)
    assert fw.optimize(model, check=False).graph.node[0].attribute == model.graph.node[0].attribute


@pytest.mark.parametrize(
    ("name", "place", "value", "cause"),
    [
        ("nodes_truenodeids", 3, 3, "a tree has a cycle"),
        ("nodes_truenodeids", 0, 6, "a child is not among its nodes"),
        ("nodes_truenodeids", 1, 8, "a child is not among its nodes"),
        ("nodes_truenodeids", 1, -1, "a child is not among its nodes"),
        ("tree_roots", 0, 6, "a root is not among its nodes"),
    ],
)
def test_a_malformed_tree_of_opset_5_is_refused(name, place, value, cause):
    with pytest.raises(fw.UnsupportedError, match=cause):
        results("TreeEnsemble", rows(), **changed(opset_5(), name, place, value))


@pytest.mark.parametrize("feature", [FEATURES, 2**63 - 1])
def test_a_feature_that_the_rows_lack(feature):
    with pytest.raises(fw.InputError, match=f"need {feature + 1} features, and a row has 5"):
        results(REGRESSOR, rows(), n_targets=1, **changed(ensemble("target"), "nodes_featureids", 0, feature))


def test_optimize_keeps_an_ensemble_and_passes_its_check():
    runtime()
    model = model_of(CLASSIFIER, rows(), classlabels_int64s=[0, 1, 2], **ensemble("class", TARGETS["all"]))
    result, feeds = fw.optimize(model), feeds_of([rows()])
    assert result.graph.node[0].attribute == model.graph.node[0].attribute
    assert_close(run(result, feeds), run(model, feeds))
