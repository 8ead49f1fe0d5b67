"""The ops of `ai.onnx.ml` that prepare features and results, and the ops that read text."""

import numpy as np
import pytest
from ml_nodes import check, feeds_of, model_of, results, rows
from onnx_oracle import assert_close, normal, parse, run, runtime

import fusewright as fw

X, NAN = normal(7, 3), float("nan")
INTEGERS = np.int64([[3, 0, -1], [7, 2**40, 3], [0, 0, 0]])
WORDS = np.array([["a", "é"], ["", "b"], ["c", "a"]], object)


@pytest.mark.parametrize("x", [X, X.astype("f8"), INTEGERS, X[0], normal(2, 3, 2)], ids=lambda x: f"{x.dtype}{x.ndim}")
def test_scaler(x):
    check("Scaler", x, counts=[None], offset=[1.0, 2, 3], scale=[0.5, -1, 4])


def test_one_value_serves_all_features():
    check("Scaler", X, offset=[1.0], scale=[0.5])
    check("Imputer", rows(), imputed_value_floats=[9.0], replaced_value_float=0.0)


def test_imputer():
    check("Imputer", rows(), imputed_value_floats=[1.0, 2, 3, 4, 5], replaced_value_float=NAN)
    check("Imputer", INTEGERS, imputed_value_int64s=[4, 5, 6], replaced_value_int64=3)


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_normalizer(norm):
    check("Normalizer", np.float32([*X, [0, 0, 0], [-1, -2, -3], [NAN, 1, 2]]), norm=norm)


def test_binarizer():
    check("Binarizer", X, threshold=float(X[0, 0]))


@pytest.mark.parametrize("x", [X, X[0], normal(2, 2, 3), WORDS], ids=lambda x: f"{x.dtype}{x.ndim}")
def test_array_feature_extractor(x):
    on_host = ["ArrayFeatureExtractor"] * (x.dtype == object)
    check("ArrayFeatureExtractor", x, np.int64([[1, 0], [1, 1]]), on_host=on_host, counts=[None])
    for index in -1, 3:
        with pytest.raises(fw.InputError, match="out of range"):
            results("ArrayFeatureExtractor", x, np.int64([0, index]))


def test_feature_vectorizer_cuts_and_fills():
    check("FeatureVectorizer", X, X[:, :1] + 1, normal(7, 2, 2), inputdimensions=[2, 3, 4])


def test_one_hot_encoder():
    check("OneHotEncoder", INTEGERS, cats_int64s=[3, 2**40, -1, 3])
    check("OneHotEncoder", np.float32([1.5, -0.5, NAN, 7, 1e30]), cats_int64s=[1, 0, 7])
    check("OneHotEncoder", WORDS, on_host=["OneHotEncoder"], cats_strings=["b", "é", "a"])


@pytest.mark.parametrize(
    ("x", "listed"), [(INTEGERS[2], {"cats_int64s": [0, 3]}), (WORDS[0], {"cats_strings": ["a", "é"]})]
)
def test_an_unlisted_category_may_be_an_error(x, listed):
    assert results("OneHotEncoder", x, zeros=0, **listed)[0].sum() == len(x)
    with pytest.raises(fw.InputError, match="none of its categories"):
        results("OneHotEncoder", x + x[:1] if x.dtype == object else x + 1, zeros=0, **listed)


@pytest.mark.parametrize("opset", [2, 4])
def test_label_encoder_of_floats(opset):
    keys = [NAN, 1.0, 1.0, 0.0, float("inf"), -2.0]
    check("LabelEncoder", rows(), opset=opset, keys_floats=keys, values_int64s=[5, 6, 7, 8, 9, 10])
    check("LabelEncoder", rows(), opset=opset, on_host=["LabelEncoder"], keys_floats=keys, values_strings=[*"abcdef"])


@pytest.mark.parametrize("count", [1, 2, 37])
def test_label_encoder_of_integers(count):
    keys = np.random.default_rng(0).permutation(50)[:count].tolist()
    check("LabelEncoder", np.arange(-2, 53), keys_int64s=keys, values_floats=normal(count).tolist(), default_float=9.0)


def test_label_encoder_with_tensors():
    tensors = {"keys_tensor": WORDS[0], "values_tensor": np.int16([4, 5]), "default_tensor": np.int16([7])}
    check("LabelEncoder", WORDS, opset=4, on_host=["LabelEncoder"], **tensors)


@pytest.mark.parametrize("x", [WORDS, INTEGERS], ids=["strings", "integers"])
def test_lookups_that_go_both_ways(x):
    check("CategoryMapper", x, on_host=["CategoryMapper"], cats_strings=["a", "é", "a"], cats_int64s=[3, 3, 7])
    check("LabelEncoder", x, opset=1, on_host=["LabelEncoder"], classes_strings=["b", "a", "a"], default_string="?")


@pytest.mark.parametrize("labels", [{"classlabels_int64s": [4, 5, 9]}, {"classlabels_strings": ["b", "a", "b"]}])
def test_zip_map(labels):
    model = model_of("ZipMap", X, **labels)
    for count in 7, 1, 0:
        (got,), (want,) = fw.load(model).run(None, feeds := feeds_of([X[:count]])), run(model, feeds)
        assert [list(each.items()) for each in got] == [list(each.items()) for each in want]
    with pytest.raises(fw.InputError, match="it has 3 labels"):
        results("ZipMap", X[:, :2], **labels)


def test_dict_vectorizer():
    form = {"counts": [None], "on_host": ["DictVectorizer"]}
    check("DictVectorizer", {"a": 1.5, "q": 3.0}, string_vocabulary=["b", "a", "a"], **form)
    check("DictVectorizer", {4: 1.5}, int64_vocabulary=[4, 1], **form)
    assert results("DictVectorizer", {4: "x"}, int64_vocabulary=[1, 4])[0].tolist() == [["", "x"]]


@pytest.mark.parametrize("to", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
def test_cast_map(to, form):
    check(
        "CastMap", {3: 1.5, 1: -2.7, 9: 4.0}, counts=[None], on_host=["CastMap"], cast_to=to, map_form=form, max_map=5
    )


TEXTS = np.array(["ab  cd,é abc", "x", "", "a\nab. cd"], object)


@pytest.mark.parametrize(
    "form",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": r"\b\w\w+\b", "mark": 1},
        {"tokenexp": r"(a|ab|abc)\b|c|cd"},
        {"tokenexp": "q", "mark": 1},
        {"tokenexp": ".", "mark": 1},
        {"separators": [""]},
        {"separators": [" ", "[.]", "d|d,"], "mincharnum": 2},
    ],
    ids=str,
)
def test_tokenizer(form):
    settings = {"domain": "com.microsoft", "opset": 1, "mark": 0, "mincharnum": 1, "pad_value": "#"}
    check("Tokenizer", TEXTS, on_host=["Tokenizer"], **settings | form)


@pytest.mark.parametrize("x", [TEXTS, INTEGERS, X], ids=lambda x: str(x.dtype))
def test_murmur_hash(x):
    settings = {"domain": "com.microsoft", "opset": 1, "seed": 42, "positive": int(x.dtype == object)}
    check("MurmurHash3", x, on_host=["MurmurHash3"], **settings)


PIPELINE = """g (string[N, 1] city, float[N, 2] numbers) => (string[N] label, seq(map(string, float)) chances) {
    cities = ai.onnx.ml.OneHotEncoder<cats_strings=["a", "b"]>(city)
    flat = Flatten(cities)
    scaled = ai.onnx.ml.Scaler<offset=[0.5, 1.0], scale=[2.0, 3.0]>(numbers)
    x = Concat<axis=1>(flat, scaled)
    label, scores = ai.onnx.ml.LinearClassifier<classlabels_strings=["no", "yes"], coefficients=[1.0, -2.0, 0.5, 0.1],
        intercepts=[0.5], post_transform="LOGISTIC">(x)
    chances = ai.onnx.ml.ZipMap<classlabels_strings=["no", "yes"]>(scores)
}"""


def test_a_pipeline_is_optimized_and_is_loaded_again_from_the_cache(cache_folder):
    runtime()
    model, feeds = parse(PIPELINE, domains=["ai.onnx.ml"]), {"city": WORDS[:, :1], "numbers": X[:3, :2]}
    labels, chances = run(model, feeds)
    optimized = fw.optimize(model)
    assert [x.attribute for x in optimized.graph.node if x.domain] == [
        x.attribute for x in model.graph.node if x.domain
    ]
    for is_cached in False, True:
        loaded = fw.load(optimized)
        got = loaded.run(None, feeds)
        assert_close(got[:1], [labels])
        assert got[1] == [pytest.approx(each, abs=1e-6) for each in chances]
        assert (loaded.cache_info().traces == 0) == is_cached
