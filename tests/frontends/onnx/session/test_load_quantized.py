"""Products between DequantizeLinear and QuantizeLinear: their answers, and how narrow their factors stay."""

import ml_dtypes
import numpy as np
import pytest
from onnx_oracle import assert_close, normal, parse, run

import fusewright as fw
from fusewright.frontends.onnx.session.weights import Weights


@pytest.fixture
def encodings(monkeypatch):
    """The name of the encoding of each weight that is prepared, or None."""
    found, prepared = [], Weights.prepared

    def spy(*arguments):
        result = prepared(*arguments)
        found.append(result.encoding and type(result.encoding).__name__)
        return result

    monkeypatch.setattr(Weights, "prepared", spy)
    return found


def integers(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(*shape):
    """Powers of two, so that no method rounds, and results must be equal even after they are quantized."""
    return (2.0 ** np.random.default_rng(shape).integers(-9, -6, shape)).astype(np.float32)


def check(model, shape):
    loaded = fw.load(model)
    for batch in 3, 1, 10, 0:
        feeds = {"x": normal(batch, *shape)}
        got = loaded.run(None, feeds)
        assert_close(got, run(model, feeds) if batch else [each[:0] for each in run(model, {"x": normal(1, *shape)})])
        assert not batch or loaded.cache_info().traces == 1
    return loaded


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_residual_block_stays_in_bytes(dtype, encodings):
    text = """g (float[n, 16, 6, 5] x) => (float[n, 16, 6, 5] y) {
        q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)
        w1 = DequantizeLinear<axis=0>(f1, s1) w2 = DequantizeLinear<axis=0>(f2, s2) b = DequantizeLinear(bias, sb)
        c1 = Conv<pads=[1, 1, 1, 1]>(a, w1, b) r = Relu(c1) q1 = QuantizeLinear(r, t, z) d1 = DequantizeLinear(q1, t, z)
        c2 = Conv(d1, w2) q2 = QuantizeLinear(c2, u, z) d2 = DequantizeLinear(q2, u, z)
        sum = Add(d2, a) q3 = QuantizeLinear(sum, u, z) y = DequantizeLinear(q3, u, z) }"""
    weights = {"f1": integers(np.int8, 24, 16, 3, 3), "f2": integers(np.int8, 16, 24, 1, 1), "s1": scales(24)}
    weights |= {"s2": scales(16), "bias": integers(np.int16, 24).astype(np.int32), "sb": 2.0**-13}
    loaded = check(parse(text, **weights, s=1 / 32, t=1 / 4, u=1 / 2, z=dtype(9)), (16, 6, 5))
    assert encodings == ["Quads", "Quads"]
    written = sorted(each.bytes_written for each in loaded.explain({"x": normal(1, 16, 6, 5)}).kernels)
    assert written[-1] == 16 * 30 * 4 and written[-2] <= 24 * 8 * 7  # only the result is in floats


@pytest.mark.parametrize(
    ("steps", "factor"),
    [("Mul(m, k)", 0.25), ("Mul(m, k)", 2.0**125), ("Add(m, k)", 0.25), ("Add(m, x)", 1.0), ("Sub(k, m)", 0.25)],
)
def test_constants_take_the_scale_of_a_quantization_that_follows(steps, factor):
    text = f"""g (float[n, 8] x) => (uint8[n, 8] y, float[n, 8] m) {{
        q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) w = DequantizeLinear(f, sf)
        m = MatMul(a, w) v = {steps} y = QuantizeLinear(v, s, z) }}"""
    weights = integers(np.int8, 8, 8) * np.int8([0, 1] * 4)
    check(parse(text, f=weights, sf=2.0**-8, k=factor, s=1 / 32, z=np.uint8(130)), (8,))


@pytest.mark.parametrize(("scale", "most_bytes"), [(1 / 32, 32 * 10 * 10), (-1 / 32, 32 * 10 * 10 * 4)])
def test_a_pool_and_two_branches_that_meet(scale, most_bytes):
    text = """g (float[n, 4, 8, 8] x) => (uint8[n, 32, 8, 8] y) {
        q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)
        w1 = DequantizeLinear(f1, sf) w2 = DequantizeLinear(f2, sf) w3 = DequantizeLinear(f3, sf)
        c1 = Conv(a, w1) q1 = QuantizeLinear(c1, t, z) d1 = DequantizeLinear(q1, t, z)
        p = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(d1)
        qp = QuantizeLinear(p, t, z) b = DequantizeLinear(qp, t, z)
        c2 = Conv(b, w2) q2 = QuantizeLinear(c2, s, z) d2 = DequantizeLinear(q2, s, z)
        c3 = Conv(a, w3) q3 = QuantizeLinear(c3, s, z) d3 = DequantizeLinear(q3, s, z)
        sum = Add(d2, d3) y = QuantizeLinear(sum, s, z) }"""
    first = integers(np.int8, 32, 4, 1, 1)
    weights = {"f1": first, "f2": integers(np.int8, 32, 32, 1, 1) // 8, "f3": first[::-1], "sf": 2.0**-8}
    loaded = check(parse(text, **weights, s=1 / 32, t=scale, z=np.uint8(130)), (4, 8, 8))
    assert max(each.bytes_written for each in loaded.explain({"x": normal(1, 4, 8, 8)}).kernels) <= most_bytes


@pytest.mark.parametrize(
    ("product", "shape", "axis", "encoding"),
    [
        ("MatMul(a, w)", (21, 18), 1, "Quads"),
        ("Gemm<transB=1, alpha=0.5>(a, w, b)", (18, 21), 0, "Quads"),
        ("Gemm<beta=2.0>(a, w, b)", (21, 18), 1, None),
        ("MatMul(a, w)", (21, 18), 0, None),  # its scales lie along the sum
        ("MatMul(x, w)", (21, 18), 1, None),
    ],
)
def test_matrices(product, shape, axis, encoding, encodings):
    text = f"""g (float[n, 21] x) => (float[n, 18] y) {{
        q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)
        w = DequantizeLinear<axis={axis}>(f, sf, zf) y = {product} }}"""
    weights = {"f": integers(np.uint8, *shape), "sf": scales(shape[axis]), "zf": integers(np.uint8, shape[axis])}
    check(parse(text, **weights, b=(18,), s=1 / 32, z=np.uint8(120)), (21,))
    assert encodings == [encoding]


def test_an_input_with_a_scale_for_each_channel_is_multiplied_in_floats(encodings):
    text = """g (float[n, 8] x) => (float[n, 8] y) {
        q = QuantizeLinear(x, s) a = DequantizeLinear(q, s) w = DequantizeLinear(f, sf) y = MatMul(a, w) }"""
    check(parse(text, f=integers(np.int8, 8, 8), sf=0.1, s=scales(8)), (8,))
    assert encodings == [None]


@pytest.mark.parametrize(
    ("product", "dtype", "axis", "block", "has_zeros", "encoding"),
    [
        ("MatMul(x, w)", ml_dtypes.int4, 0, 16, False, "Blocks"),
        ("MatMul(x, w)", ml_dtypes.uint4, 0, 7, False, "Blocks"),
        ("MatMul(x, w)", ml_dtypes.int4, -2, 64, True, "Blocks"),
        ("Gemm<transB=1>(x, w, b)", np.uint8, 1, 5, True, "Blocks"),
        ("Gemm(x, w, b)", np.int8, 0, 32, False, "Blocks"),
        ("MatMul(x, w)", ml_dtypes.uint4, 0, 3, True, None),
        ("MatMul(x, w)", np.int8, 1, 8, True, None),  # its blocks lie along the rows
    ],
)
def test_blocked_weights(product, dtype, axis, block, has_zeros, encoding, encodings):
    text = f"""g (float[n, 50] x) => (float[n, 19] y) {{
        w = DequantizeLinear<axis={axis}, block_size={block}>(f, s{", z" * has_zeros}) y = {product} }}"""
    shape = [19, 50] if "transB" in product else [50, 19]
    codes, shape[axis] = integers(dtype, *shape), -(-shape[axis] // block)
    check(parse(text, 21, f=codes, s=scales(*shape), z=integers(dtype, *shape), b=(19,)), (50,))
    assert encodings == [encoding]
