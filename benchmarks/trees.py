"""Race `fusewright.load` against ONNX Runtime on tree ensembles. Prints a table of microseconds.

It trains its models, so it needs scikit-learn, lightgbm, xgboost, skl2onnx and onnxmltools.
"""

import blas_defaults  # noqa: F401

# isort: split
import argparse
import itertools
import os
import timeit

import numpy as np

import fusewright as fw

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

FEATURES, TRAINED_ON, BATCH, SINGLE_ROWS = 30, 6000, 4096, 1000


def models():
    """Each one's name, its ONNX form, and rows that it has not seen."""
    import onnxmltools
    import skl2onnx
    from lightgbm import LGBMClassifier
    from onnxmltools.convert.common.data_types import FloatTensorType
    from sklearn.datasets import make_classification
    from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
    from xgboost import XGBClassifier

    types = [("X", FloatTensorType([None, FEATURES]))]

    def from_sklearn(model):
        options = {"zipmap": False} if hasattr(model, "classes_") else None
        return skl2onnx.to_onnx(model, np.zeros((1, FEATURES), np.float32), options=options)

    def from_lightgbm(model):
        return onnxmltools.convert_lightgbm(model, initial_types=types, zipmap=False)

    def from_xgboost(model):
        return onnxmltools.convert_xgboost(model, initial_types=types)

    for name, classes, model, convert in (
        ("Random forest, 100 full trees", 2, RandomForestClassifier(100, random_state=0), from_sklearn),
        ("Random forest, 50 full trees, 5 classes", 5, RandomForestClassifier(50, random_state=0), from_sklearn),
        (
            "Gradient boosting, 200 trees of depth 3",
            2,
            GradientBoostingRegressor(n_estimators=200, max_features=5),
            from_sklearn,
        ),
        ("LightGBM, 200 trees of 31 leaves", 2, LGBMClassifier(n_estimators=200, verbose=-1), from_lightgbm),
        ("LightGBM, 100 trees of up to 255 leaves", 2, LGBMClassifier(num_leaves=255, verbose=-1), from_lightgbm),
        ("XGBoost, 200 trees of depth 6", 2, XGBClassifier(n_estimators=200), from_xgboost),
        ("XGBoost, 250 trees of depth 6, 5 classes", 5, XGBClassifier(n_estimators=50), from_xgboost),
    ):
        x, y = make_classification(
            TRAINED_ON + BATCH, FEATURES, n_informative=15, n_classes=classes, flip_y=0.05, random_state=0
        )
        x = x.astype(np.float32)
        yield name, convert(model.fit(x[:TRAINED_ON], y[:TRAINED_ON])), x[TRAINED_ON:]


def microseconds(session, batches):
    """For one batch. They are taken in turn, since a processor would learn the branches of one row."""
    feeds = itertools.cycle([{"X": each} for each in batches])
    calls = max(len(batches), 3)
    return min(timeit.repeat(lambda: session.run(None, next(feeds)), number=calls, repeat=9)) / calls * 1e6


def main():
    import onnxruntime

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=0, help="for both runtimes; by default, each one's own choice")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = parser.parse_args().threads
    onnxruntime.set_default_logger_severity(3)
    print(
        f"| Model | {BATCH} rows: ONNX Runtime | fusewright | Speedup | One row: ONNX Runtime | fusewright | Speedup |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, proto, x in models():
        source, cells = proto.SerializeToString(), []
        sessions = onnxruntime.InferenceSession(source, options), fw.load(source, options)
        for want, got in zip(*(each.run(None, {"X": x}) for each in sessions), strict=True):
            # On several threads ONNX Runtime adds in another order, which breaks tied votes another way.
            assert np.isclose(got, want, atol=1e-4).mean() >= (0.98 if want.dtype.kind == "i" else 1)
        for batches in [x], x[:SINGLE_ROWS, None]:
            theirs, ours = (microseconds(each, batches) for each in sessions)
            cells += [f"{theirs:.0f}", f"{ours:.0f}", f"{theirs / ours:.2f}x"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
