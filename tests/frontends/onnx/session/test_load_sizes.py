"""A model that has given one result needs no new code for another size, and computes only what is asked for."""

import numpy as np
import pytest
from onnx_oracle import assert_close, feeds_for, normal, parse, run

import fusewright as fw
from fusewright.frontends.onnx.session.reporting import Profiler
from fusewright.onnxruntime.session import run_watched
from fusewright.targets.cpu.runtime.program import CpuProgram

ATTENTION = parse(
    """g (float[B,T,32] x) => (float[B,T,32] y) {
        q = MatMul(x, a)  k = MatMul(x, b)  keys = Transpose<perm=[0,2,1]>(k)  scores = MatMul(q, keys)
        p = Softmax(scores)  mixed = MatMul(p, x)  y = LayerNormalization(mixed, gain) }""",
    a=normal(32, 32) / 8,
    b=normal(32, 32, seed=1) / 8,
    gain=(32,),
)
IMAGES = parse(
    """g (float[B,3,T,W] x) => (float[B,8,H,V] y) {
        c = Conv<pads=[1,1,1,1]>(x, a)  r = Relu(c)  d = Conv<pads=[1,1,1,1], group=8>(r, b)
        u = Resize<mode="nearest">(d, "", scales)  y = Pad<mode="edge">(u, pads) }""",
    a=(8, 3, 3, 3),
    b=(8, 1, 3, 3),
    scales=np.float32([1, 1, 2, 2]),
    pads=[0, 0, 1, 2, 0, 0, 2, 1],
)
SIZES = [(1, 1), (1, 5), (3, 16), (2, 17), (1, 70), (5, 2), (2, 64)]


@pytest.mark.parametrize("model", [ATTENTION, IMAGES], ids=["attention", "images"])
@pytest.mark.parametrize("first", SIZES[:5], ids=str)
def test_the_first_run_compiles_for_all_sizes(model, first):
    loaded = fw.load(model)
    for batch, length in first, *SIZES:
        feeds = feeds_for(model, B=batch, T=length, W=length + batch - 1)
        assert_close(loaded.run(None, feeds), run(model, feeds))
    assert loaded.cache_info().traces == 1 and loaded.cache_info().compiles <= 1


def test_an_extent_of_one_that_broadcasts_is_not_taken_for_any_other():
    model = parse("g (float[N,4] a, float[M,4] b) => (float[K,4] y) { y = Add(a, b) }")
    loaded = fw.load(model)
    for n, m in (1, 1), (1, 11), (11, 1), (11, 11), (1, 3):
        feeds = feeds_for(model, N=n, M=m)
        assert_close(loaded.run(None, feeds), run(model, feeds))


def test_a_squeeze_sees_the_extents_that_are_really_one():
    model = parse("g (float[N,M] x) => (float[] y) { y = Squeeze(x) }")
    loaded = fw.load(model)
    assert [loaded.run(None, {"x": normal(*each)})[0].shape for each in ((1, 1), (1, 3), (2, 3))] == [(), (3,), (2, 3)]


TWO_HEADS = parse(
    "g (float[N,4] x, int64[N] at) => (float[N,4] a, float[N,4] b) { a = MatMul(x, w)  b = Gather(w, at) }", w=(4, 4)
)


def test_outputs_that_are_not_asked_for_are_not_computed(cache_folder):
    feeds = {"x": normal(2, 4), "at": np.array([0, 3])}
    for _ in range(2):  # compiled, and then from the cache
        loaded = fw.load(TWO_HEADS)
        for _ in range(3):
            assert_close(loaded.run(["a"], feeds | {"at": np.array([0, 9])}), run(TWO_HEADS, feeds)[:1])
            assert_close(loaded.run(["b", "a"], feeds), run(TWO_HEADS, feeds)[::-1])
            assert_close(loaded.run(["b"], feeds), run(TWO_HEADS, feeds)[1:])
            with pytest.raises(fw.InputError, match="index 9"):
                loaded.run(["b"], feeds | {"at": np.array([0, 9])})
    assert not loaded.cache_info().traces


def test_repeated_runs_still_check_their_feeds_and_share_no_memory():
    model = parse("g (float[6] x, int64[2] n) => (float[A,B] y) { r = Reshape(x, n)  y = Softmax(r) }")
    loaded, x = fw.load(model), normal(12)
    for each, n in [(x[:6], [2, 3])] * 4 + [(x[:6], [3, 2]), *[(x[::2], [2, 3])] * 4, (x[6:], [2, 3])]:
        feeds = {"x": each, "n": np.array(n)}
        first, second = loaded.run(["y", "y"], feeds)
        assert not np.shares_memory(first, second)
        assert_close(loaded.run(None, feeds), run(model, feeds))
    with pytest.raises(fw.InputError, match="is float64"):
        loaded.run(None, feeds | {"x": np.ones(6)})
    with pytest.raises(TypeError, match="list of output names"):
        loaded.run("y", feeds)


def test_the_bits_of_a_result_do_not_depend_on_which_size_came_first():
    feeds, results = feeds_for(ATTENTION, B=2, T=40), []
    for batch, length in (1, 1), (2, 5), (40, 300):
        (loaded := fw.load(ATTENTION)).run(None, feeds_for(ATTENTION, B=batch, T=length))
        results.append(loaded.run(None, feeds)[0].tobytes())
    assert len(set(results)) == 1


@pytest.mark.parametrize("lengths", [(1, 6), (6, 1)])
def test_one_query_against_other_keys_has_code_of_its_own_that_packs_nothing(lengths):
    model = parse("g (float[B,Q,32] q, float[B,32,K] k) => (float[B,Q,K] y) { y = MatMul(q, k) }")
    loaded = fw.load(model)
    for length in lengths:
        assert_close(loaded.run(None, feeds := feeds_for(model, B=1, Q=length, K=50)), run(model, feeds))
    assert [len(loaded.explain(feeds_for(model, B=3, Q=n, K=9)).kernels) for n in (1, 2)] == [1, 2]
    assert loaded.cache_info().traces == 2


PAD_TO_A_MULTIPLE = """n = Shape<start=2>(x)  negated = Neg(n)  missing = Mod(negated, four)  first = Div(missing, two)
    last = Sub(missing, first)  pads = Concat<axis=0>(none, first, none, last)
    p = Pad<mode="{}">(x, pads, filling)  y = Softmax(p)"""
PERIODIC = {
    "max": "y = MaxPool<kernel_shape=[3,2], strides=[2,2], ceil_mode=1>(x)",
    "mean": "y = AveragePool<kernel_shape=[3,2], strides=[2,3], pads=[1,1,1,1], ceil_mode=1>(x)",
    "mean of pads": "y = AveragePool<kernel_shape=[3,3], strides=[2,3], pads=[1,0,1,1], ceil_mode=1, "
    "count_include_pad=1>(x)",
    **{mode: PAD_TO_A_MULTIPLE.format(mode) for mode in ("constant", "edge", "reflect")},
}


@pytest.mark.parametrize("body", PERIODIC.values(), ids=PERIODIC)
def test_the_remainder_of_an_extent_is_no_class_of_size(body):
    constants = {"four": [4], "two": [2], "none": [0, 0], "filling": np.float32(0.5)}
    model = parse(f"g (float[1,2,H,W] x) => (float[1,2,T,V] y) {{ {body} }}", **constants)
    loaded = fw.load(model)
    for height, width in (8, 12), (9, 12), (8, 13), (7, 6), (10, 3), (3, 35):
        assert_close(loaded.run(None, feeds := feeds_for(model, H=height, W=width)), run(model, feeds))
    assert loaded.cache_info().traces == 1


@pytest.mark.parametrize("fmod", [0, 1])
def test_the_remainder_of_a_size_that_may_be_negative(fmod):
    body = f"n = Shape(x)  d = Sub(five, n)  y = Mod<fmod={fmod}>(d, three)"
    loaded = fw.load(model := parse(f"g (float[N] x) => (int64[1] y) {{ {body} }}", five=[5], three=[3]))
    for n in 2, 4, 6, 7, 9:
        assert_close(loaded.run(None, feeds := feeds_for(model, N=n)), run(model, feeds))


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_a_recurrence_costs_a_few_words_of_its_launch_for_each_step(direction, monkeypatch):
    model = parse(
        f'g (float[T,B,8] x) => (float[T,1,B,8] y) {{ y = GRU<hidden_size=8, direction="{direction}">(x, w, r) }}',
        w=normal(1, 24, 8) / 3,
        r=normal(1, 24, 8, seed=1) / 3,
    )
    launches, bind = [], CpuProgram.bind
    monkeypatch.setattr(CpuProgram, "bind", lambda *given: launches.append(bind(*given)) or launches[-1])
    loaded = fw.load(model)
    for steps in 1, 2, 1000:
        feeds = feeds_for(model, T=steps, B=3)
        assert_close(loaded.run(None, feeds), run(model, feeds))
    assert 1000 < len(launches[-1].table) < 10 * 1000

    profiler = Profiler()
    assert_close(run_watched(loaded, profiler, feeds), run(model, feeds))
    profiler.end_run()
    assert max(each.calls for each in profiler.costs()) >= 1000


@pytest.mark.parametrize("depth", [64, 1100])
def test_equal_rows_of_a_product_give_equal_results(depth):
    model = parse(f"g (float[N,{depth}] x) => (float[N,48] y) {{ y = MatMul(x, w) }}", w=normal(depth, 48) / 32)
    loaded = fw.load(model)
    for rows in range(1, 20):
        feeds = {"x": np.repeat(normal(1, depth), rows, 0)}
        (y,) = loaded.run(None, feeds)
        assert_close([y], run(model, feeds))
        assert (y == y[0]).all()


@pytest.mark.parametrize("first", [219, 201])
def test_a_pad_that_a_stride_happens_to_skip_is_no_class_of_size(first):
    settings = "strides=[2,2], pads=[1,1,1,1]"
    text = f"""g (uint8[1,4,16,W] x) => (int32[1,16,4,V] y) {{
        c = ConvInteger<{settings}>(x, a)  f = Cast<to=1>(c)  q, scale, zero = DynamicQuantizeLinear(f)
        y = ConvInteger<{settings}>(q, b, zero, b_zero) }}"""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 256, (count, channels, 3, 3), np.uint8) for count, channels in ((8, 4), (16, 8)))
    loaded = fw.load(model := parse(text, a=a, b=b, b_zero=np.uint8(100)))
    for width in first, 200, 201, 202, 203:
        feeds = {"x": rng.integers(0, 256, (1, 4, 16, width), np.uint8)}
        np.testing.assert_array_equal(loaded.run(None, feeds), run(model, feeds))
    assert loaded.cache_info().compiles == 1
