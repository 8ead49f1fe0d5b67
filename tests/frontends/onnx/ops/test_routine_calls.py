"""Ops that a plan leaves to a routine: they stay within one trace, at any size, and give the standard's answers."""

import numpy as np
import pytest
from one_node import OneNode, Watcher
from onnx_oracle import assert_close, normal, parse, run

import fusewright as fw
from fusewright.onnxruntime.session import run_watched

RANDOM = np.random.default_rng(0)


def in_one_trace(*nodes, fed=None):
    """Nodes that differ only in what is fed."""
    model, _ = nodes[0].model(fed, is_static=False)
    session, watcher = fw.load(model), Watcher()
    for node in nodes:
        feeds = node.model(fed)[1]
        assert_close(run_watched(session, watcher, feeds), run(model, feeds))
    assert session.cache_info().traces == 1 and not watcher.in_numpy


def by_sorting(x, k, largest):
    """NaN is the largest, and of equal elements the first is the better."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    places = np.argsort(-ranks if largest else ranks, kind="stable")[..., :k]
    return np.take_along_axis(x, places, -1), places


def awkward(dtype, *shape):
    if dtype.kind == "f":
        values = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, np.finfo(dtype).smallest_subnormal, *normal(40)]
    else:
        values = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, *range(1, 90, 3)]
    return RANDOM.choice(np.array(values, dtype), shape)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", list(map(np.dtype, ["f2", "f4", "f8", "i1", "u2", "i4", "i8", "u8"])), ids=str)
def test_top_k_of_extremes_ties_and_nan(dtype, largest):
    session = fw.load(
        OneNode("TopK", awkward(dtype, 3, 5), np.int64([1]), outputs=2, largest=largest).model(is_static=False)[0]
    )
    for length, k in [(7, 2), (9, 9), (33, 5), (65, 64), (511, 500), (513, 513), (700, 3), (3001, 1200)]:
        x = awkward(dtype, 4, length)
        x[1].sort()
        x[2] = x[1, ::-1]
        got = session.run(None, {"x0": x, "x1": np.int64([k])})
        for ours, wanted in zip(got, by_sorting(x, k, largest), strict=True):
            np.testing.assert_array_equal(ours, wanted, strict=True)


def test_top_k_takes_any_k_and_length():
    in_one_trace(*(OneNode("TopK", normal(n, 3), np.int64([k]), outputs=2, axis=0) for n, k in [(9, 2), (900, 77)]))


def test_many_rows_are_shared_among_threads():
    in_one_trace(OneNode("TopK", normal(700, 300).round(1), np.int64([20]), outputs=2))


@pytest.mark.parametrize("k", [-1, 6])
def test_top_k_of_too_many_is_refused(k):
    model, feeds = OneNode("TopK", normal(2, 5), np.int64([k]), outputs=2).model(is_static=False)
    with pytest.raises(fw.InputError, match="cannot take"):
        fw.load(model).run(None, feeds)


def test_a_routine_between_kernels_that_lay_arrays_out_otherwise():
    text = """g (float[n, 8, h, w] x) => (float[n, 4, h, w] y) {
        c = Conv <pads=[1, 1, 1, 1]> (x, f)  best, at = TopK <axis=1> (c, k)  y = Conv (best, g) }"""
    model, feeds = parse(text, f=(32, 8, 3, 3), k=[16], g=(4, 16, 1, 1)), {"x": normal(2, 8, 5, 7)}
    assert_close(fw.load(model).run(None, feeds), run(model, feeds))


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "i8", "?"])
def test_a_scatter_combines_in_order(reduction, dtype):
    ufunc = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction]
    for width in (1, 3, 67):
        x, values = (
            (normal(n, width, seed=n) * 2).astype("i8" if dtype == "?" else "f8").astype(dtype) for n in (5, 40)
        )
        if x.dtype.kind == "f":
            x[0, 0] = values[7, -1] = np.nan
        rows, want = RANDOM.integers(-5, 5, (40, 1)), x.copy()
        with np.errstate(all="ignore"):
            ufunc.at(want, rows[:, 0], values)
        for op, indices in ("ScatterND", rows), ("ScatterElements", rows.repeat(width, 1)):
            model, feeds = OneNode(op, x, indices, values, reduction=reduction).model(is_static=False)
            np.testing.assert_array_equal(fw.load(model).run(None, feeds)[0], want, strict=True)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_scattered_elements_may_span_less_than_their_target(axis):
    shapes = [(2, 3, 4), (5, 6, 7)]
    operands = [(normal(9, 10, 11), RANDOM.integers(-9, 9, shape), normal(*shape)) for shape in shapes]
    in_one_trace(*(OneNode("ScatterElements", *each, axis=axis, reduction="add") for each in operands))


@pytest.mark.parametrize("shape", [(3,), (2,), (7, 2), (2, 5, 3)])
def test_scattered_slices_of_any_depth(shape):
    x, indices = normal(4, 5, 6), RANDOM.integers(-4, 4, shape)
    OneNode("ScatterND", x, indices, normal(*shape[:-1], *x.shape[shape[-1] :]), reduction="add").check()


def test_a_scattered_mean_counts_what_was_there():
    x, values = np.float32([[3, 6], [1, 2]]), np.float32([[1, 2], [2, 1]])
    OneNode("ScatterND", x, np.int64([[0], [-2]]), values, opset=29, reduction="mean").check(
        np.float32([[2, 3], [1, 2]])
    )


@pytest.mark.parametrize("bad", [4, -5, 1 << 62])
def test_a_scatter_outside_its_target_is_refused(bad):
    model, feeds = OneNode("ScatterND", normal(4, 4), np.int64([[0, 1], [0, bad]]), normal(2), reduction="add").model()
    with pytest.raises(fw.InputError, match="out of range"):
        fw.load(model).run(None, feeds)


def test_a_spectrogram_of_any_length():
    settings = np.int64(5), normal(12), np.int64(12)
    in_one_trace(*(OneNode("STFT", normal(2, n, 1), *settings) for n in (30, 101, 4000)), fed=1)


def test_a_signal_shorter_than_a_frame_is_refused():
    model, feeds = OneNode("STFT", normal(1, 11, 1), np.int64(5), normal(12)).model(fed=1, is_static=False)
    with pytest.raises(fw.InputError, match="no frame of 12"):
        fw.load(model).run(None, feeds)


@pytest.mark.parametrize(("parts", "inverse", "onesided"), [(1, 0, 1), (1, 0, 0), (2, 0, 0), (2, 1, 0), (2, 1, 1)])
def test_a_transform_of_any_length(parts, inverse, onesided):
    in_one_trace(*(OneNode("DFT", normal(3, n, 4, parts), inverse=inverse, onesided=onesided) for n in (6, 9, 16)))


def regions(x, count, **attributes):
    boxes = np.sort(normal(count, 2, 2) * 14 + 10, axis=1).reshape(count, 4)
    return OneNode("RoiAlign", x, boxes, np.arange(count) % len(x), output_height=2, output_width=3, **attributes)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_few_regions_or_many_in_any_number_of_channels(mode):
    in_one_trace(*(regions(normal(2, c, 30, 40), n, mode=mode, sampling_ratio=2) for c, n in [(19, 3), (35, 300)]))


def test_a_huge_region_costs_only_its_samples_within_the_image():
    box = np.float32([[-2e6, -2e6, 2e6, 2e6]])
    model, feeds = OneNode("RoiAlign", np.ones((1, 1, 4, 6), "f"), box, np.int64([0])).model()
    inside = (4 + 2) * (6 + 2)  # one sample for each pixel, and a border
    np.testing.assert_allclose(fw.load(model).run(None, feeds)[0].item(), inside / 4e6**2, 1e-5)


def test_suppression_takes_nan_for_the_worst_score_and_for_no_overlap():
    boxes = np.float32([[[0, 0, 1, 1], [0, 0, 1, 1], [5, 5, 6, 6], [np.nan, 0, 1, 1]]])
    scores = np.float32([[[np.nan, -np.inf, np.nan, 3]]])
    model, feeds = OneNode("NonMaxSuppression", boxes, scores, np.int64([1 << 62]), np.float32([0.5])).model()
    assert fw.load(model).run(None, feeds)[0][:, 2].tolist() == [3, 1, 2]
