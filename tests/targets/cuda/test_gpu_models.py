"""`load(device="cuda")`, held to ONNX Runtime. RANDOM_GPU_MODELS=first:last runs other random ones."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from control_models import LOOK_UP, NATIVE, PAGED, counts, loop
from ml_nodes import ensemble, model_of, rows
from onnx_oracle import assert_close, feeds_for, parse, run
from random_models import SIZES, RandomModel, has_plain_windows
from test_gpu_functions import spent

import fusewright as fw
from fusewright.targets.cuda.runtime import driver

FIRST, LAST = map(int, os.environ.get("RANDOM_GPU_MODELS", "0:10").split(":"))

ATTENTION = """g (int64[N, S] ids) => (float[N, S, 32] y) {
    x = Gather (table, ids)
    q = MatMul (x, wq)   k = MatMul (x, wk)
    qs = Reshape (q, heads)   ks = Reshape (k, heads)
    qt = Transpose <perm = [0, 2, 1, 3]> (qs)   kt = Transpose <perm = [0, 2, 3, 1]> (ks)
    scores = MatMul (qt, kt)   weights = Softmax (scores)   mixed = MatMul (weights, qt)
    back = Transpose <perm = [0, 2, 1, 3]> (mixed)   flat = Reshape (back, merged)
    sum = Add (flat, x)   y = LayerNormalization (sum, gain)
}"""
CONVOLUTIONS = """g (float[N, 6, H, W] x) => (float[N, 10] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)   r = Relu (a)
    d = Conv <group = 24, pads = [1, 1, 1, 1]> (r, w2)
    p = Conv <strides = [2, 2]> (d, w3)   g = Conv <group = 2> (p, w4)   t = ConvTranspose <strides = [2, 2]> (g, w5)
    m = GlobalAveragePool (t)   f = Flatten (m)   y = Gemm <transB = 1> (f, w6)
}"""
RECURRENT = "g (float[S, N, 20] x) => (float[S, 1, N, 24] y) { y = LSTM <hidden_size = 24> (x, w, r) }"


def attention():
    small = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32) / 6
    return parse(
        ATTENTION, table=(50, 32), wq=small[0], wk=small[1], heads=[0, 0, 2, 16], merged=[0, 0, 32], gain=(32,)
    )


def ids(*shape, seed=0):
    return {"ids": np.random.default_rng(seed).integers(0, 50, shape)}


def test_a_transformer_at_several_sizes(cp):
    model = attention()
    loaded = fw.load(model, device="cuda")
    for seed, shape in enumerate([(2, 20)] * 3 + [(3, 70), (2, 20), (2, 20), (1, 1), (2, 20)]):
        assert_close(loaded.run(None, ids(*shape, seed=seed)), run(model, ids(*shape, seed=seed)))
    assert_close(pickle.loads(pickle.dumps(loaded)).run(None, ids(2, 9)), run(model, ids(2, 9)))


def test_convolutions_and_recurrences(cp):
    filters = {
        "w1": (24, 6, 3, 3),
        "w2": (24, 1, 3, 3),
        "w3": (40, 24, 1, 1),
        "w4": (36, 20, 3, 3),
        "w5": (36, 20, 3, 3),
    }
    for model in (
        parse(CONVOLUTIONS, **filters, b1=(24,), w6=(10, 20)),
        parse(RECURRENT, w=(1, 96, 20), r=(1, 96, 24)),
    ):
        loaded, feeds = fw.load(model, device="cuda"), feeds_for(model, N=2, H=12, W=18, S=7)
        for _ in range(3):
            assert_close(loaded.run(None, feeds), run(model, feeds))


def test_quantized_products(cp):
    text = """g (float[N, 32] x) => (float[N, 32] y) {
        q = QuantizeLinear (x, s, z)   a = DequantizeLinear (q, s, z)   w = DequantizeLinear (bytes, s)
        p = MatMul (a, w)   sums = MatMulInteger (q, bytes, z)   floats = Cast <to = 1> (sums)
        b = DequantizeLinear <axis = 0, block_size = 16> (bytes, scales)   r = MatMul (floats, b)
        n = com.microsoft.MatMulNBits <K = 32, N = 32, block_size = 16> (p, codes, flat)   y = Add (n, r)
    }"""
    codes = np.random.default_rng(0).integers(0, 256, (32, 2, 8), np.uint8)
    weights = {"bytes": np.random.default_rng(1).integers(-64, 64, (32, 32), np.int8), "scales": (2, 32)}
    model = parse(text, 21, ["com.microsoft"], **weights, codes=codes, flat=(64,), s=0.5, z=np.uint8(100))
    feeds = feeds_for(model, N=5)
    assert_close(fw.load(model, device="cuda").run(None, feeds), run(model, feeds))


def test_a_run_is_one_graph_and_the_weights_stay(emulator):
    loaded = fw.load(attention(), device="cuda")
    assert spent(emulator, loaded.run, None, ids(2, 20))["products"] >= 4
    loaded.run(None, ids(2, 20))
    assert spent(emulator, loaded.run, None, ids(2, 20)) == {"uploads": 1, "graph_launches": 1, "waits": 1}
    assert spent(emulator, loaded.run, None, ids(1, 8))["uploads"] == 1


def test_new_sizes_wait_while_another_thread_records(emulator, monkeypatch):
    loaded, pool, waiting = fw.load(attention(), device="cuda"), ThreadPoolExecutor(), []
    loaded.run(None, ids(2, 20))

    def record(self, stream, enqueue, original=driver.CudaGraph.__init__):
        def enqueue_slowly():
            waiting.append(pool.submit(loaded.run, None, ids(1, 1)))
            wait(waiting, timeout=2)
            enqueue()

        original(self, stream, enqueue_slowly)

    monkeypatch.setattr(driver.CudaGraph, "__init__", record)
    assert_close(loaded.run(None, ids(2, 20)), run(attention(), ids(2, 20)))
    assert_close(waiting[0].result(), run(attention(), ids(1, 1)))


def test_a_bad_index_is_reported_even_from_a_graph(cp):
    loaded = fw.load(attention(), device="cuda")
    for _ in range(3):
        with pytest.raises(fw.InputError, match="the index 1000000 in the input 'ids'"):
            loaded.run(None, {"ids": np.full((2, 20), 10**6)})
    assert_close(loaded.run(None, ids(2, 20)), run(attention(), ids(2, 20)))


@pytest.mark.parametrize("name", ["no limit", "rows", "scan backwards", "if in a loop", "loop in a loop", "paged"])
def test_control_flow(cp, name):
    model, (first, second, *_) = NATIVE.get(name, PAGED)
    loaded = fw.load(model, device="cuda")
    for feeds in first, first, first, second:
        assert_close(loaded.run(None, feeds), run(model, feeds))


def test_a_bad_index_ends_a_loop(cp):
    with pytest.raises(fw.InputError, match="the index 5 "):
        fw.load(loop(LOOK_UP, "endless, yes"), device="cuda").run(None, *counts(0))


def test_the_providers_must_allow_the_device(cp):
    fw.load(attention(), providers=["CUDAExecutionProvider"], device="cuda")
    with pytest.raises(fw.UnsupportedError, match="do not list 'CUDAExecutionProvider'"):
        fw.load(attention(), providers=["CPUExecutionProvider"], device="cuda")


@pytest.mark.parametrize("number", range(FIRST, LAST))
def test_random_model(cp, number):
    case = RandomModel(number)
    loaded = fw.load(case.model, device="cuda")
    for _, feeds, values in case.comparable_runs(SIZES[:2]):
        for _ in range(2 * all(has_plain_windows(node) for node in case.nodes)):
            assert_close(loaded.run(None, feeds), [values[each.name] for each in case.model.graph.output])


@pytest.mark.parametrize("count", [1, 70])
def test_a_tree_ensemble(cp, count):
    trees = ensemble("class", lambda *_: range(3), sizes=[25] * 19)
    model, feeds = (
        model_of("TreeEnsembleClassifier", rows(), classlabels_int64s=[4, 5, 6], **trees),
        {"x0": rows(count)},
    )
    assert_close(fw.load(model, device="cuda").run(None, feeds), run(model, feeds))
