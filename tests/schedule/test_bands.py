"""Convolutions that run a band at a time with the depthwise layer or the pool that reads them."""

import numpy as np
import pytest
from onnx_oracle import assert_close, feeds_for, parse, run

import fusewright as fw
from fusewright.schedule.gemm import bands

EXPAND = "c = Conv(x, a) e = Relu(c)"


@pytest.fixture(autouse=True)
def short_bands(monkeypatch):
    """So that small images have several."""
    monkeypatch.setattr(bands, "_BAND_BYTES", 4096)


def model_of(body, shape="n, 5, h, w", others="", **initializers):
    """`y` is returned with its channels last, as a further layer would want it."""
    results = ", ".join(f"float {name}" for name in ["last", *others.split()])
    body += f" last = Transpose<perm={[0, *range(2, shape.count(',') + 1), 1]}>(y)"
    model = parse(f"layers (float[{shape}] x) => ({results}) {{ {body} }}", **initializers)
    for each in model.graph.output:
        each.type.tensor_type.ClearField("shape")
    return model


def goes_by_bands(model, *sizes):
    session = fw.load(model)
    for each in sizes:
        feeds = feeds_for(model, **each)
        assert_close(session.run(None, feeds), run(model, feeds))
    assert session.cache_info().traces == 1
    return any("for band" in kernel.loops for kernel in session.explain(feeds).kernels)


def test_one_plan_serves_every_image(each_width):
    body = f"{EXPAND} d = Conv<group=72, pads=[1, 1, 1, 1]>(e, k) y = Relu(d)"
    sizes = [{"n": n, "h": h, "w": w} for n, h, w in [(2, 23, 9), (1, 2, 2), (3, 7, 70), (1, 64, 3)]]
    assert goes_by_bands(model_of(body, a=(72, 5, 1, 1), k=(72, 1, 3, 3)), *sizes)


@pytest.mark.parametrize(
    ("reader", "shape", "kernel"),
    [
        ("Conv<group=20, strides=[2, 2], pads=[0, 0, 1, 1]>(e, k)", "1, 5, 30, 11", (3, 3)),
        ("Conv<group=20, strides=[3, 1], dilations=[2, 1], pads=[9, 2, 14, 0]>(e, k)", "n, 5, 21, 30", (2, 5)),
        ('Conv<group=20, strides=[2, 2], auto_pad="SAME_UPPER">(e, k)', "n, 5, h, w", (5, 5)),
        ("Conv<group=20>(e, k)", "n, 5, h, w", (4, 1)),
        ("Conv<group=20, pads=[4, 0]>(e, k)", "n, 5, h", (5,)),
        ("Conv<group=20, pads=[1, 0, 1, 1, 1, 0]>(e, k)", "2, 5, 9, 4, 5", (3, 2, 2)),
        ("MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(e)", "n, 5, h, w", (1, 1)),
        ("AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(e)", "n, 5, 31, 12", (1, 1)),
    ],
)
def test_windows(reader, shape, kernel):
    model = model_of(f"{EXPAND} y = {reader}", shape, a=(20, 5, *[1] * len(kernel)), k=(20, 1, *kernel))
    assert goes_by_bands(model, {"n": 2, "h": 151 if len(kernel) == 1 else 25, "w": 14})


@pytest.mark.parametrize(
    ("rest", "others"),
    [
        ("y = Conv<group=20>(e, k)", "e"),
        ("y = Conv<group=20>(e, k) z = MaxPool<kernel_shape=[2, 2]>(e)", "z"),
        ("f = Slice(e, back, before, lines, back) y = Conv<group=20>(f, k)", ""),
        ("f = Transpose<perm=[0, 1, 3, 2]>(e) g = Add(e, f) y = Conv<group=20>(g, k)", ""),
        ("y = Softmax<axis=2>(e)", ""),
        ("y = LRN<size=3>(e)", ""),
    ],
)
def test_other_readers_find_the_whole_image(rest, others):
    slices = {"back": [-1], "before": [-99], "lines": [2]}
    model = model_of(f"{EXPAND} {rest}", "n, 5, 16, 16", others, a=(20, 5, 1, 1), k=(20, 1, 3, 3), **slices)
    assert not goes_by_bands(model, {"n": 2})


def test_pads_of_bytes_hold_their_zero_point():
    rng = np.random.default_rng(0)
    weights = {x: rng.integers(-60, 60, shape, np.int8) for x, shape in (("a", (24, 5, 1, 1)), ("k", (24, 1, 3, 3)))}
    body = """q = QuantizeLinear(x, s, z) e = QLinearConv(q, s, z, a, s, none, t, z)
        d = ConvInteger<group=24, pads=[1, 1, 1, 1]>(e, k, z) y = Cast<to=1>(d)"""
    model = model_of(body, s=0.125, t=1.0, z=np.uint8(100), none=np.int8(0), **weights)
    assert goes_by_bands(model, {"n": 2, "h": 19, "w": 10})
