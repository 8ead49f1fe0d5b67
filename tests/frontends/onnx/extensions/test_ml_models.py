"""Linear models and support vector machines."""

import numpy as np
import pytest
from ml_nodes import check, feeds_of, model_of, results
from onnx_oracle import assert_close, normal, run

import fusewright as fw

X = normal(23, 4)


def floats(count, seed=1):
    return normal(count, seed=seed).tolist()


@pytest.mark.parametrize(("targets", "transform"), [(1, "LOGISTIC"), (3, "NONE"), (19, "SOFTMAX")])
def test_linear_regressor(targets, transform):
    weights = {"coefficients": floats(4 * targets), "intercepts": floats(targets) if targets > 1 else None}
    check("LinearRegressor", X, targets=targets, post_transform=transform, **weights)


@pytest.mark.parametrize(
    ("planes", "classes", "transform", "dtype"),
    [
        (1, 2, "NONE", "f4"),
        (1, 2, "LOGISTIC", "f8"),
        (2, 2, "LOGISTIC", "i8"),
        (5, 5, "SOFTMAX", "f4"),
    ],
)
def test_linear_classifier(planes, classes, transform, dtype):
    weights = {"coefficients": floats(4 * planes), "intercepts": floats(planes), "post_transform": transform}
    check("LinearClassifier", (3 * X).astype(dtype), classlabels_ints=[9, 3, 5, 0, 1][:classes], **weights)


def test_labels_that_are_strings():
    weights = {"coefficients": floats(4), "intercepts": [0.1], "classlabels_strings": ["yes", "no"]}
    check("LinearClassifier", X, on_host=["CategoryMapper"], **weights)
    labels, scores = results("LinearClassifier", X[:0], **weights)
    assert (labels.dtype, labels.shape, scores.shape) == (object, (0,), (0, 2))


def machine(classes, kernel="RBF", has_probabilities=False):
    counts, pairs = [3, 1, 7, 2, 5][:classes], classes * (classes - 1) // 2
    return {
        "classlabels_ints": [9, 3, 5, 0, 1][:classes],
        "vectors_per_class": counts,
        "support_vectors": floats(4 * sum(counts)),
        "coefficients": floats((classes - 1) * sum(counts), seed=2),
        "rho": (normal(pairs) / 9).tolist(),
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
    } | ({"prob_a": floats(pairs, seed=4), "prob_b": floats(pairs, seed=5)} if has_probabilities else {})


@pytest.mark.parametrize(("classes", "kernel"), [(2, "RBF"), (2, "POLY"), (3, "SIGMOID"), (5, "LINEAR")])
@pytest.mark.parametrize("has_probabilities", [False, True])
def test_svm_classifier(classes, kernel, has_probabilities):
    check("SVMClassifier", X, **machine(classes, kernel, has_probabilities))


@pytest.mark.parametrize("transform", ["LOGISTIC", "SOFTMAX"])
def test_a_binary_svm_with_a_post_transform(transform):
    check("SVMClassifier", X, post_transform=transform, **machine(2))


@pytest.mark.parametrize("classes", [2, 3])
def test_svm_classifier_without_support_vectors(classes):
    weights = {"coefficients": floats(4 * classes), "rho": [0.2], "kernel_params": [0.0, 0.0, 0.0]}
    check("SVMClassifier", X, classlabels_ints=[9, 3, 5][:classes], **weights)


def test_probabilities_of_any_number_of_rows_take_one_trace():
    """Each row stops after its own number of sweeps, and one with NaN at once."""
    x = np.float32([[np.nan] * 4, *X])
    loaded = fw.load(model := model_of("SVMClassifier", X, **machine(3, has_probabilities=True)))
    for feeds in feeds_of([x]), feeds_of([x[5:8]]):
        assert_close(loaded.run(None, feeds), run(model, feeds))
    assert loaded.cache_info().traces == 1


@pytest.mark.parametrize(
    "form", [{"kernel_type": "RBF"}, {"kernel_type": "POLY"}, {"one_class": 1}, {"n_supports": 0}], ids=str
)
def test_svm_regressor(form):
    weights = {"n_supports": 4, "support_vectors": floats(16), "coefficients": floats(4, seed=2), "rho": [0.1]}
    check("SVMRegressor", X, kernel_params=[0.3, 0.5, 2.0], **weights | form)


@pytest.mark.parametrize(
    ("op_type", "attributes", "cause"),
    [
        ("LinearRegressor", {"coefficients": floats(4), "targets": 3}, "4 coefficients do not make 3 rows"),
        ("LinearRegressor", {"coefficients": ["a"]}, "coefficients cannot be read"),
        ("LinearRegressor", {"coefficients": floats(4), "post_transform": "X"}, "no post_transform 'X'"),
        ("LinearClassifier", {"coefficients": floats(4), "intercepts": [0.0]}, "either classlabels_ints or"),
        ("SVMClassifier", machine(3) | {"vectors_per_class": [3, 1, 8]}, "vectors_per_class do not fit"),
        ("SVMClassifier", machine(3) | {"prob_a": [1.0]}, "a value for each pair"),
        ("SVMRegressor", {"coefficients": floats(4)}, "rho have the wrong length"),
    ],
)
def test_bad_attributes_are_refused(op_type, attributes, cause):
    with pytest.raises(fw.UnsupportedError, match=cause):
        fw.load(model_of(op_type, X, **attributes))


def test_rows_of_the_wrong_length():
    with pytest.raises(fw.InputError, match="it takes 3 features, and a row has 4"):
        results("LinearRegressor", X, coefficients=floats(3))
