"""One program for each kind of generated code. It is short enough to run on an emulated processor in CI."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from oracle import assert_same, check, normal
from processes import run_python

import fusewright as fw

X, SINGLE = normal(37, 53), normal(37, 53, dtype=np.float32)
COUNTS = (X * 1000).astype(np.int32)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def diffuse(start):
    u = start.copy()
    for _ in range(40):
        u[1:-1, 1:-1] += 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
    return u


def gather_and_scatter(x, places):
    sums = np.zeros(len(x))
    sums[places] = x[places, 3]
    return np.sort(sums)


PROGRAMS = {
    "arithmetic": (lambda x: np.where(x > 0, np.sqrt(abs(x)) * x + x, np.floor(x) / 3), [SINGLE], 0),
    "integers": (lambda k: (k // 7 + k % (abs(k) + 1)) << 2 ^ k.astype(np.uint8), [COUNTS], 0),
    "float16": (lambda x: x * x + x, [X.astype(np.float16)], 0),
    "complex": (lambda z: z * z[::-1] + 1j, [X + 2j * X[::-1]], 8),
    "polynomials": (lambda x, y: (np.tanh(x), np.log1p(x * x), np.sin(y * 1e6)), [SINGLE, X], 8),
    "c_library": (lambda x: np.fmod(x * 1e30, np.where(x > 1, 0, 7)), [X], 0),
    "strides": (lambda x: x.T[::-1, ::2] + x[:19, 0], [SINGLE], 0),
    "interleaved": (lambda x: np.stack([x[:, 0] + x[:, 2], x[:, 1]], -1), [normal(101, 3, dtype=np.float32)], 0),
    "rows": (softmax, [SINGLE], 16),
    "reductions": (lambda x: (abs(x).sum(0), x.max(), x.argmin(1), (x > 2).any(1)), [X], 16),
    "scan": (lambda x: x.cumsum(1), [X], 0),
    "indices": (gather_and_scatter, [X, COUNTS[0] % 37], 0),
    "loop": (diffuse, [X], 0),
    "product": (lambda x: np.maximum(abs(x) @ abs(x).T - 1, 0), [SINGLE], 64),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_function(name):
    function, arguments, tolerance = PROGRAMS[name]
    assert check(function, *arguments, tolerance=tolerance).cache_info().compiles


def test_callers_on_several_threads_reach_the_fast_path_and_the_allocator():
    jitted, inputs = fw.jit(lambda x: x * 2 + 1, strict=True), [normal(20_000, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(jitted, inputs), strict=True):
            assert_same(result, x * 2 + 1)


def test_workers_give_the_bits_of_one_thread():
    source = """
from fusewright.support.threads import limited_to
f, x = fw.jit(lambda x: (x * x).sum(), strict=True), np.random.default_rng(0).random(2_000_000)
with limited_to(1):
    alone = f(x)
print(all(f(x) == alone for _ in range(10)), np.isclose(alone, x @ x))
"""
    assert run_python(source, FUSEWRIGHT_NUM_THREADS="3") == "True True\n"


def test_a_model():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        classifier (float[n,3,10,10] x) => (float[n,5] y) {
            features = Conv(x, filters)
            active = Relu(features)
            pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(active)
            flat = Flatten(pooled)
            scores = MatMul(flat, weights)
            y = Softmax(scores)
        }""")
    filters, weights = normal(8, 3, 3, 3, dtype=np.float32), normal(128, 5, dtype=np.float32) / 50
    for name, array in ("filters", filters), ("weights", weights):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    x = normal(2, 3, 10, 10, dtype=np.float32)
    active = np.einsum("nchwij,kcij->nkhw", sliding_window_view(x, (3, 3), (2, 3)), filters).clip(0)
    pooled = active.reshape(2, 8, 4, 2, 4, 2).max((3, 5))
    (got,) = fw.load(model).run(None, {"x": x})
    np.testing.assert_allclose(got, softmax(pooled.reshape(2, -1) @ weights), rtol=1e-4)
