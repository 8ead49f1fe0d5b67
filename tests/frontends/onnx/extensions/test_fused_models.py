"""Whole models with fused ops, as ONNX Runtime's optimizer saves them."""

import numpy as np
import onnx
import pytest
from fused_nodes import Fed, FusedNode, below
from onnx_oracle import assert_close, feeds_for, normal, ops_in, parse, run, runtime

import fusewright as fw

UNFUSED = """g (float[batch, 3, length, 4] x) => (float[batch, length, 6] y) {
    c = Conv<pads=[1, 0, 1, 0]>(x, filters)
    r = Relu(c)
    t = Transpose<perm=[0, 2, 1, 3]>(r)
    h = Reshape(t, rows)
    m = ReduceMean<axes=[-1]>(h)
    d = Sub(h, m)
    d2 = Pow(d, two)
    v = ReduceMean<axes=[-1]>(d2)
    ve = Add(v, epsilon)
    sd = Sqrt(ve)
    n = Div(d, sd)
    ng = Mul(n, gain)
    nb = Add(ng, shift)
    p = MatMul(nb, w)
    q = Mul(p, two)
    g = Sigmoid(q)
    a = Mul(q, g)
    shape = Shape(a)
    y = Reshape(a, shape)
}"""


@pytest.fixture
def fused(tmp_path):
    weights = {"filters": (6, 3, 3, 4), "gain": (6,), "shift": (6,), "w": (6, 6)}
    model = parse(UNFUSED, opset=13, rows=[0, 0, 6], two=2.0, epsilon=1e-3, **weights)
    options, path = runtime().SessionOptions(), tmp_path / "fused.onnx"
    options.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    runtime().InferenceSession(model.SerializeToString(), options)
    assert {"FusedConv", "LayerNormalization", "FusedMatMul", "QuickGelu"} <= ops_in(onnx.load(path)).keys()
    return path


@pytest.mark.usefixtures("cache_folder")
def test_one_trace_serves_all_sizes_and_a_later_load(fused):
    model = onnx.load(fused)
    for traces in 1, 0:
        session = fw.load(fused)
        for batch, length in (2, 5), (3, 9):
            feeds = feeds_for(model, batch=batch, length=length)
            assert_close(session.run(None, feeds), run(model, feeds))
        assert session.cache_info().traces == traces


def test_the_optimizer_sees_shapes_through_them_and_keeps_them(fused):
    model = onnx.load(fused)
    result = fw.optimize(model)

    def extensions(each):
        nodes = (x for x in each.graph.node if x.domain or x.op_type == "LayerNormalization")
        return [(x.domain, x.op_type, sorted(map(str, x.attribute))) for x in nodes]

    assert extensions(result) == extensions(model)
    assert ops_in(model)["Shape"] and not ops_in(result)["Shape"]


def test_a_float16_table_is_read_where_it_lies():
    table = normal(4096, 4, dtype=np.float16)
    node = FusedNode(
        "RotaryEmbedding", Fed("b s 16", dtype=np.float16), below("b s", 4096, np.int64), table, table[::-1]
    )
    report = node.check({"b": 2, "s": 3}).explain(node.feeds(b=2, s=3))
    assert max(each.bytes_written for each in report.kernels) < table.nbytes


def test_a_wide_convolution_survives_an_outlier():
    """It speculates that Winograd's method is accurate, and must be able to take that back."""
    node = FusedNode("FusedConv", "1 64 8 8", (64, 64, 3, 3), pads=[1] * 4, activation="Relu")
    feeds = node.feeds()
    feeds["x0"][0, 0, 3, 3] = 1e9
    (got,), (want,) = fw.load(node.model).run(None, feeds), run(node.model, feeds)
    np.testing.assert_allclose(got, want, 1e-4, 1e-3)
