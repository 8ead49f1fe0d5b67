"""Race `fusewright.load` against ONNX Runtime on models with If, Loop and Scan. Prints a table of microseconds."""

import blas_defaults  # noqa: F401

# isort: split
import os
import timeit

import numpy as np
import onnx.parser

import fusewright as fw

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

RANDOM = np.random.default_rng(0)
CONSTANTS = """<bool yes = {1}, int64 endless = {9223372036854775807}, int64 zero = {0}, int64 one = {1},
    int64 two = {2}, float half = {0.5}, float tolerance = {1e-4}, float nought = {0}>"""


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)


def model(signature, nodes, **weights):
    made = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> g {signature} {CONSTANTS} {{ {nodes} }}')
    made.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return made


RNN = model(
    "(float[B,128] h0, float[T,B,64] x) => (float[B,128] last, float[T,B,128] all)",
    """last, all = Scan<num_scan_inputs=1, body = b (float[B,128] h, float[B,64] row)
        => (float[B,128] t, float[B,128] o) {
        p = MatMul(row, w) q = MatMul(h, u) s = Add(p, q) t = Tanh(s) o = Identity(t) }>(h0, x)""",
    w=normal(64, 128), u=normal(128, 128),
)  # fmt: skip
COUNTED = model(
    "(int64 n, float[N] x) => (float[N] y)",
    """y = Loop(n, yes, x) <body = b (int64 i, bool c, float[N] s) => (bool d, float[N] t) {
        d = Identity(c) a = Mul(s, half) e = Sin(s) t = Add(a, e) }>""",
)
CONVERGING = model(
    "(float[1,64] x) => (float[1,64] y)",
    """y = Loop(endless, yes, x) <body = b (int64 i, bool c, float[1,64] s) => (bool d, float[1,64] t) {
        p = MatMul(s, w) t = Add(p, x) e = Sub(t, s) a = Abs(e)
        m = ReduceMax<keepdims=0>(a) d = Greater(m, tolerance) }>""",
    w=np.linalg.qr(normal(64, 64))[0] * np.float32(0.95),
)
DECODER = model(
    "(int64 n, int64[1] first, float[1,128] h0) => (int64[1] last, float[1,128] hn, int64[T,1] tokens)",
    """last, hn, tokens = Loop(n, yes, first, h0) <body = b (int64 i, bool c, int64[1] k, float[1,128] h)
        => (bool d, int64[1] next, float[1,128] t, int64[1] o) {
        e = Gather(table, k) q = MatMul(h, u) s = Add(e, q) t = Tanh(s) logits = MatMul(t, w)
        next = ArgMax<axis=1, keepdims=0>(logits) o = Identity(next) end = Equal(next, zero) d = Not(end) }>""",
    table=normal(1000, 128) * 30, u=normal(128, 128), w=normal(128, 1000),
)  # fmt: skip
BRANCHES = """y = If(c) <then_branch = t () => (float[N,128] a) { p = MatMul(r, u) a = Relu(p) },
    else_branch = e () => (float[N,128] b) { q = MatMul(r, w) b = Tanh(q) }> z = Add(y, x)"""
ON_SHAPE, ON_DATA = (
    model(
        "(float[N,128] x) => (float[N,128] z)", f"r = Relu(x) {test} {BRANCHES}", u=normal(128, 128), w=normal(128, 128)
    )
    for test in (
        "s = Shape(x) n = Gather(s, zero) c = Greater(n, one)",
        "s = ReduceSum<keepdims=0>(x) c = Greater(s, nought)",
    )
)
IF_IN_LOOP = model(
    "(int64 n, float[1,64] x) => (float[1,64] y)",
    """y = Loop(n, yes, x) <body = b (int64 i, bool c, float[1,64] s) => (bool d, float[1,64] t) {
        d = Identity(c) m = ReduceMean<keepdims=0>(s) big = Greater(m, half)
        t = If(big) <then_branch = t () => (float[1,64] a) { p = MatMul(s, w) a = Tanh(p) },
                     else_branch = e () => (float[1,64] h) { h = Add(s, half) }> }>""",
    w=normal(64, 64) / 2,
)
CASES = {
    "RNN by Scan, 100 steps, batch 1": (RNN, {"h0": normal(1, 128), "x": normal(100, 1, 64)}),
    "RNN by Scan, 100 steps, batch 32": (RNN, {"h0": normal(32, 128), "x": normal(100, 32, 64)}),
    "counted Loop, 3 iterations": (COUNTED, {"n": np.array(3), "x": normal(256)}),
    "counted Loop, 1000 iterations": (COUNTED, {"n": np.array(1000), "x": normal(256)}),
    "Loop to a tolerance": (CONVERGING, {"x": normal(1, 64)}),
    "greedy decoding, 50 tokens": (DECODER, {"n": np.array(50), "first": np.array([5]), "h0": normal(1, 128)}),
    "If on a shape": (ON_SHAPE, {"x": normal(16, 128)}),
    "If on data": (ON_DATA, {"x": normal(16, 128)}),
    "If within Loop, 200 iterations": (IF_IN_LOOP, {"n": np.array(200), "x": normal(1, 64)}),
}


def microseconds(session, feeds):
    timer = timeit.Timer(lambda: session.run(None, feeds))
    count = max(1, int(0.01 / min(timer.repeat(3, 1))))
    return min(timer.repeat(20, count)) / count * 1e6


def main():
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    print("| Model | ONNX Runtime | fusewright | Speedup |\n|---|--:|--:|--:|")
    for name, (proto, feeds) in CASES.items():
        sessions = onnxruntime.InferenceSession(proto.SerializeToString()), fw.load(proto)
        for want, got in zip(*(each.run(None, feeds) for each in sessions), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-3)
        theirs, ours = (microseconds(each, feeds) for each in sessions)
        print(f"| {name} | {theirs:.0f} | {ours:.0f} | {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
