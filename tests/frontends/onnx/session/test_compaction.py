"""Float32 weights that fit bfloat16 are held in half the bytes, and give the same results."""

import numpy as np
import pytest
from onnx_oracle import assert_close, feeds_for, normal, parse, run

import fusewright as fw
from fusewright.frontends.onnx.session import compaction
from fusewright.frontends.onnx.session.compaction import _as_halves


def truncated(*shape, seed=0):
    return ((normal(*shape, seed=seed) / np.float32(16)).view(np.uint32) & 0xFFFF0000).view(np.float32)


MODELS = {
    "matmul": lambda: parse("g (float[N,300] x) => (float[N,333] y) { y = MatMul(x, w) }", w=truncated(300, 333)),
    "gemm": lambda: parse(
        "g (float[N,600] x) => (float[N,128] y) { y = Gemm<transB=1>(x, w, b) }", w=truncated(128, 600), b=(128,)
    ),
    "stack": lambda: parse(
        "g (float[2,3,N,99] x) => (float[2,3,N,250] y) { y = MatMul(x, w) }", w=truncated(3, 99, 250)
    ),
    "conv": lambda: parse(
        "g (float[N,96,5,5] x) => (float[N,176,4,4] y) { y = Conv(x, w) }", w=truncated(176, 96, 2, 2)
    ),
    "depthwise": lambda: parse(
        "g (float[N,8192,12] x) => (float[N,8192,4] y) { y = Conv<group=8192>(x, w) }", w=truncated(8192, 1, 9)
    ),
    "one filter": lambda: parse(
        "g (float[N,8192,12] x) => (float[N,1,4] y) { y = Conv(x, w) }", w=truncated(1, 8192, 9)
    ),
    "lstm": lambda: parse(
        "g (float[3,N,160] x) => (float[3,1,N,160] y) { y = LSTM<hidden_size=160>(x, w, r) }",
        w=truncated(1, 640, 160),
        r=truncated(1, 640, 160, seed=1),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_results_are_the_same_to_the_bit(name, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_MB", "0")
    model, held = MODELS[name](), []
    monkeypatch.setattr(compaction, "_as_halves", lambda value: held.append(_as_halves(value)) or held[-1])
    narrow = fw.load(model)
    assert held and all(each.array.dtype == np.uint16 for each in held)
    monkeypatch.setattr(compaction, "_as_halves", lambda value: None)
    wide = fw.load(model)
    for rows in 1, 5, 40:
        feeds = feeds_for(model, N=rows)
        assert_close(narrow.run(None, feeds), run(model, feeds))
        assert np.array_equal(narrow.run(None, feeds)[0], wide.run(None, feeds)[0])


@pytest.mark.parametrize("name", ["matmul", "stack"])
def test_a_run_does_not_widen_them_into_memory(name):
    model = MODELS[name]()
    assert "g: 1 kernel," in str(fw.load(model).explain(feeds_for(model, N=5)))


def test_they_come_back_from_the_cache(cache_folder):
    model = MODELS["matmul"]()
    feeds = feeds_for(model, N=2)
    for traces in 1, 0:
        loaded = fw.load(model)
        assert_close(loaded.run(None, feeds), run(model, feeds))
        assert loaded.cache_info().traces == traces


def test_every_bit_survives():
    value = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32).reshape(256, 256).T
    halves, widening = _as_halves(value)
    assert halves.dtype == np.uint16 and widening.evaluate(halves).tobytes() == value.tobytes()


def test_one_value_that_does_not_fit_keeps_them_all_wide():
    value = truncated(300, 300)
    value[-1, -1] = np.nextafter(np.float32(1), np.float32(2))
    assert _as_halves(value) is None
