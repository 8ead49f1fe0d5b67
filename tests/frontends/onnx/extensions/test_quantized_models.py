"""Whole models, as ONNX Runtime's own quantizers write them."""

import numpy as np
import onnx
import pytest
from onnx_oracle import normal, ops_in, parse, run

import fusewright as fw

pytestmark = pytest.mark.usefixtures("cache_folder")

IMAGES = [{"x": normal(2, 3, 12, 14)}, {"x": normal(3, 3, 16, 10, seed=1)}]
TOKENS = [{"x": np.random.default_rng(0).integers(0, 50, (length, 1))} for length in (17, 25)]


@pytest.fixture
def quantization():
    return pytest.importorskip("onnxruntime.quantization")


def classifier():
    text = """g (float[N,3,H,W] x) => (float[N,10] y) {
        c = Conv<pads=[1,1,1,1]>(x, w, b)
        s = Sigmoid(c)
        m = Mul(c, s)
        a = Add(m, c)
        p = GlobalAveragePool(a)
        f = Flatten(p)
        y = Gemm<transB=1>(f, v, d)
    }"""
    return parse(text, w=(8, 3, 3, 3), b=(8,), v=(10, 8), d=(10,))


def tagger():
    text = """g (int64[T,1] x) => (float[T,1,1,10] y) {
        e = Gather(table, x)
        h = LSTM<hidden_size=8>(e, w, r)
        y = MatMul(h, u)
    }"""
    return parse(text, table=(50, 16), w=normal(1, 32, 16) / 4, r=normal(1, 32, 8) / 4, u=(8, 10))


def check(path, feeds, op_type):
    """One trace serves all sizes, the disk cache serves a second load, and `optimize` passes its check."""
    for traces in (1, 0):
        session = fw.load(path)
        for each in feeds:
            (got,), (want,) = session.run(None, each), run(str(path), each)
            np.testing.assert_allclose(got, want, atol=abs(want).max() / 50)
        assert session.cache_info().traces == traces
    assert ops_in(fw.optimize(onnx.load(path)))[op_type] == 1


def test_static_quantization(quantization, tmp_path):
    class Samples(quantization.CalibrationDataReader):
        feeds = iter(IMAGES)

        def get_next(self):
            return next(self.feeds, None)

    onnx.save(classifier(), path := tmp_path / "model.onnx")
    settings = {"quant_format": quantization.QuantFormat.QOperator, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(path, path, Samples(), per_channel=True, reduce_range=True, **settings)
    check(path, IMAGES, "QLinearAdd")


def test_dynamic_quantization(quantization, tmp_path):
    onnx.save(tagger(), path := tmp_path / "model.onnx")
    quantization.quantize_dynamic(path, path, reduce_range=True)
    check(path, TOKENS, "DynamicQuantizeLSTM")
