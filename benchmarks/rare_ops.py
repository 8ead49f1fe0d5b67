"""Race `fusewright.load` against ONNX Runtime on ops that sort, scatter or transform. Prints a table of microseconds.

Words on the command line choose the cases whose names have one of them.
"""

import blas_defaults  # noqa: F401

# isort: split
import os
import sys
import time
import timeit

import numpy as np
import onnx.parser

import fusewright as fw

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def case(node, feeds, **constants):
    """A model of one node, in which every extent is dynamic, and its feeds."""
    made = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> g () => () {{ {node} }}')
    for name, x in feeds.items():
        extents = [f"{name}{axis}" if extent > 4 else extent for axis, extent in enumerate(x.shape)]
        kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        made.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, extents))
    made.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    made.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made.graph.node[0].output)
    return onnx.shape_inference.infer_shapes(made), feeds


def top(k, *shape):
    return case("values, places = TopK(x, k)", {"x": normal(*shape)}, k=[k])


def suppression(count, classes, least_score, most=100):
    """As a detector's head gives them: boxes crowd around 30 objects, and most scores are near zero."""
    owners = RANDOM.integers(0, 30, count)
    centres = RANDOM.uniform(0, 640, (30, 2))[owners] + 12 * normal(count, 2)
    sides = RANDOM.uniform(30, 200, (30, 2))[owners] * np.exp(0.2 * normal(count, 2))
    logits = 1.5 * normal(classes, count) - 10 + 7 * (owners % classes == np.arange(classes)[:, None])
    feeds = {"boxes": np.hstack([centres - sides / 2, centres + sides / 2]), "scores": 1 / (1 + np.exp(-logits))}
    feeds = {name: x[None].astype(np.float32) for name, x in feeds.items()}
    limits = {"most": [most], "overlap": np.float32([0.5]), "least": np.float32([least_score])}
    return case("y = NonMaxSuppression(boxes, scores, most, overlap, least)", feeds, **limits)


def spectrogram(samples, size, step):
    window = np.hanning(size).astype(np.float32)
    return case("y = STFT(x, step, window, size)", {"x": normal(1, samples, 1)}, step=step, window=window, size=size)


def regions(count, channels, side, attributes):
    corners = RANDOM.uniform(0, 0.7 * side, (count, 2))
    boxes = np.hstack([corners, corners + RANDOM.uniform(2, 0.3 * side, (count, 2))]).astype(np.float32)
    feeds = {"x": normal(1, channels, side, side), "boxes": boxes, "images": np.zeros(count, np.int64)}
    return case(f"y = RoiAlign<output_height=7, output_width=7, {attributes}>(x, boxes, images)", feeds)


def scatter(op, reduction, shape, indices, values):
    feeds = {"x": normal(*shape), "at": np.ascontiguousarray(indices), "values": normal(*values)}
    return case(f'y = {op}<reduction="{reduction}">(x, at, values)', feeds)


EDGES = RANDOM.integers(0, 10_000, (100_000, 1))
CASES = {
    "TopK, 50 of 50,000": lambda: top(50, 1, 50_000),
    "TopK, 5 of 50,000, batch 32": lambda: top(5, 32, 50_000),
    "TopK, 1 of 50,000, batch 32": lambda: top(1, 32, 50_000),
    "TopK, 300 of 672,000": lambda: top(300, 1, 672_000),
    "TopK, 1,000 of 25,000": lambda: top(1000, 1, 25_000),
    "TopK, 5 of 1,000": lambda: top(5, 1, 1000),
    "TopK, 2 of 8, 4,096 rows": lambda: top(2, 4096, 8),
    "TopK, 8 of 64, 512 rows": lambda: top(8, 512, 64),
    "TopK, 20 of 1,024, 1,024 rows": lambda: top(20, 1024, 1024),
    "NonMaxSuppression, 8,400 boxes, 80 classes, scores over 0.25": lambda: suppression(8400, 80, 0.25),
    "NonMaxSuppression, 25,000 boxes, 80 classes, over 0.25": lambda: suppression(25_000, 80, 0.25),
    "NonMaxSuppression, 8,400 boxes, 80 classes, over 0.001": lambda: suppression(8400, 80, 0.001),
    "NonMaxSuppression, 25,000 boxes, 80 classes, all scores": lambda: suppression(25_000, 80, 0),
    "NonMaxSuppression, 5,000 boxes, 1 class, 1,000 kept": lambda: suppression(5000, 1, 0, most=1000),
    "NonMaxSuppression, 300 boxes, 1 class": lambda: suppression(300, 1, 0.05),
    "STFT, 30 s at 16 kHz, frames of 400": lambda: spectrogram(480_000, 400, 160),
    "STFT, 30 s at 16 kHz, frames of 512": lambda: spectrogram(480_000, 512, 160),
    "STFT, 32 ms, frames of 256": lambda: spectrogram(512, 256, 128),
    "DFT, 3,000 rows of 512": lambda: case("y = DFT<onesided=1>(x)", {"x": normal(3000, 512, 1)}),
    "DFT, inverse, 64 rows of 1,024": lambda: case("y = DFT<inverse=1>(x)", {"x": normal(64, 1024, 2)}),
    "ScatterND, add, 100,000 rows of 64": lambda: scatter("ScatterND", "add", (10_000, 64), EDGES, (100_000, 64)),
    "ScatterElements, add, 100,000 rows of 64": lambda: scatter(
        "ScatterElements", "add", (10_000, 64), EDGES.repeat(64, 1), (100_000, 64)
    ),
    "ScatterElements, max, 100,000 numbers": lambda: scatter(
        "ScatterElements", "max", (10_000,), EDGES[:, 0], (100_000,)
    ),
    "RoiAlign, 1,000 regions, 256 channels, 2x2 samples": lambda: regions(1000, 256, 100, "sampling_ratio=2"),
    "RoiAlign, 1,000 regions, 256 channels, adaptive": lambda: regions(1000, 256, 100, "sampling_ratio=0"),
    "RoiAlign, 100 regions, 256 channels, max": lambda: regions(100, 256, 50, 'sampling_ratio=2, mode="max"'),
    "RoiAlign, 10 regions, 256 channels, 2x2 samples": lambda: regions(10, 256, 200, "sampling_ratio=2"),
}


def microseconds(session, feeds):
    timer = timeit.Timer(lambda: session.run(None, feeds), timer=time.process_time)
    count = max(1, int(0.01 / min(timer.repeat(2, 1))))
    return min(timer.repeat(5, count)) / count * 1e6


def main(words):
    """Both run on one thread, and the times are CPU time."""
    os.environ["FUSEWRIGHT_NUM_THREADS"] = "1"
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    print("| Op | ONNX Runtime | fusewright | Speedup |\n|---|--:|--:|--:|")
    for name in (name for name in CASES if not words or any(word in name for word in words)):
        proto, feeds = CASES[name]()
        sessions = onnxruntime.InferenceSession(proto.SerializeToString(), options), fw.load(proto)
        for want, got in zip(*(each.run(None, feeds) for each in sessions), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-2)
        theirs, ours = (microseconds(each, feeds) for each in sessions)
        print(f"| {name} | {theirs:.0f} | {ours:.0f} | {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
