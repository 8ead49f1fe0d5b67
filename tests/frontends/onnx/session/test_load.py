"""`fw.load`: its answers, what it shares, and its likeness to `onnxruntime.InferenceSession`."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import hard_models
import numpy as np
import onnx
import pytest
from onnx_oracle import assert_close, feeds_for, normal, parse, run
from random_models import session

import fusewright as fw
from fusewright.targets.cpu.codegen import machine

CASES = {name[5:]: case for name, case in vars(hard_models).items() if name.startswith("case_")}
del CASES["custom_domain_op"]

ATTENTION = parse(
    """g (int64[B,T] ids) => (float[B,T,32] y) {
        x = Gather(table, ids)  q = MatMul(x, wq)  k = MatMul(x, wk)  kt = Transpose<perm=[0,2,1]>(k)
        scores = MatMul(q, kt)  scaled = Mul(scores, scale)  p = Softmax(scaled)  mixed = MatMul(p, x)
        sum = Add(mixed, x)  y = LayerNormalization(sum, gain)
    }""",
    table=(50, 32),
    wq=(32, 32),
    wk=(32, 32),
    gain=(32,),
    scale=0.01,
)


def tokens(batch, length):
    return {"ids": np.random.default_rng(length).integers(0, 50, (batch, length))}


def assert_runs(model, *all_feeds):
    loaded = fw.load(model)
    for feeds in all_feeds:
        assert_close(loaded.run(None, feeds), run(model, feeds))
    return loaded


def described(values):
    return [(each.name, each.type, each.shape) for each in values]


def layers(count, width):
    nodes = " ".join(f"m{n} = MatMul(x{n}, w{n})  x{n + 1} = Tanh(m{n})" for n in range(count))
    weights = {f"w{n}": (width, width) for n in range(count)}
    return parse(f"g (float[N,{width}] x0) => (float[N,{width}] x{count}) {{ {nodes} }}", **weights)


@pytest.mark.parametrize("name", CASES)
def test_hard_model(name):
    model, feeds = CASES[name]()
    loaded, oracle = assert_runs(model, *feeds), session(model)
    assert described(loaded.get_inputs()) == described(oracle.get_inputs())
    assert described(loaded.get_overridable_initializers()) == described(oracle.get_overridable_initializers())
    assert [x[:2] for x in described(loaded.get_outputs())] == [x[:2] for x in described(oracle.get_outputs())]


def test_what_it_says_of_itself():
    model, _ = hard_models.case_metadata_survives()
    model.producer_name = "orchard"
    loaded, oracle = fw.load(model), session(model)
    assert described(loaded.get_outputs()) == described(oracle.get_outputs())
    for name in (each for each in dir(oracle.get_modelmeta()) if not each.startswith("_")):
        assert getattr(loaded.get_modelmeta(), name) == getattr(oracle.get_modelmeta(), name)


def test_a_path_bytes_and_a_proto_serve_alike(tmp_path):
    onnx.save(ATTENTION, path := tmp_path / "m.onnx")
    for source in path, str(path), path.read_bytes():
        assert_close(fw.load(source).run(None, tokens(1, 1)), run(ATTENTION, tokens(1, 1)))


def test_the_arguments_of_an_inference_session():
    model = parse("g (float[2] x) => (float[2] y, float[2] z) { y = Neg(x)  z = Abs(x) }")
    loaded = fw.load(model, None, providers=[("CPUExecutionProvider", {})])
    assert [each.tolist() for each in loaded.run(["z", "y"], {"x": [1, -2]}, None)] == [[1, 2], [-1, 2]]
    assert len(loaded.run(output_names=[], input_feed={"x": normal(2)})) == 2


def test_a_new_length_costs_no_code_generation():
    loaded = assert_runs(ATTENTION, tokens(2, 71))  # a length within one tile is a class of its own
    before = loaded.cache_info()
    assert before.compiles > 0
    sizes = (2, 72), (3, 128), (5, 67), (2, 301), (4, 70), (2, 71)
    for feeds in (tokens(*each) for each in sizes):
        assert_close(loaded.run(None, feeds), run(ATTENTION, feeds))
    assert loaded.cache_info() == before._replace(hits=len(sizes))


def test_identical_layers_share_code(monkeypatch):
    def generated_for(count):
        texts.clear()
        fw.load(layers(count, 32)).run(None, {"x0": normal(9, 32)})
        return sum(map(len, texts))

    texts, compile_text = [], machine.object_code
    monkeypatch.setattr(machine, "object_code", lambda text, *a, **k: texts.append(text) or compile_text(text, *a, **k))
    generated_for(1)  # the first run of a process compiles the thread pool too
    assert generated_for(12) == generated_for(3) > 0


def test_several_threads_run_at_once():
    """They also meet in the first run of each size."""
    loaded, start = fw.load(ATTENTION), threading.Barrier(6)
    all_feeds = [tokens(1 + n % 3, 5 + 40 * n) for n in range(start.parties)]
    expected = [run(ATTENTION, each) for each in all_feeds]

    def work(number):
        start.wait()
        for place in ((number + turn) % len(all_feeds) for turn in range(20)):
            assert_close(loaded.run(None, all_feeds[place]), expected[place])

    with ThreadPoolExecutor(start.parties) as pool:
        list(pool.map(work, range(start.parties)))


_PEAK = """
import re, sys, numpy as np, fusewright as fw
def peak_after(path, width):
    fw.load(path).run(None, {"x0": np.ones((8, width), "f")})
    return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
before = peak_after(sys.argv[1], 32)
print(peak_after(sys.argv[2], 1024) - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_peak_memory_is_under_twice_the_weights(tmp_path):
    onnx.save(layers(2, 32), small := tmp_path / "small.onnx")
    onnx.save(layers(16, 1024), large := tmp_path / "large.onnx")
    done = subprocess.run([sys.executable, "-c", _PEAK, small, large], capture_output=True, text=True, check=True)
    assert 0.5 < int(done.stdout) / large.stat().st_size < 2


def test_a_feed_beside_an_empty_one_becomes_no_constant_of_another_model():
    loaded = fw.load(parse("g (float[N,5000] x, int64[1] k) => (float[N,K] y, int64[N,K] at) { y, at = TopK(x, k) }"))
    k = np.array([4321])
    assert loaded.run(None, {"x": normal(0, 5000), "k": k})[0].shape == (0, 4321)
    k[0] = 1
    other = fw.load(parse("g (int64[1] x) => (int64[1] y) { y = Mul(x, c) }", c=[4321]))
    assert other.run(None, {"x": np.array([2])})[0].tolist() == [8642]


def test_results_share_memory_with_nothing():
    model = parse(
        """g (float[N,2] x, seq(float[N,2]) s) => (
            float[N,2] x, float[N,2] same, float[?] flat, float[2] w, float[2] k, float[N,2] a, float[N,2] b,
            int64[2] shape, float[N,2] item, seq(float[N,2]) pair
        ) {
            same = Identity(x)  flat = Reshape(x, all)  k = Identity(w)  a = Neg(x)  b = Neg(x)  shape = Shape(x)
            item = SequenceAt(s, zero)  pair = SequenceConstruct(a, a)
        }""",
        w=(2,),
        all=[-1],
        zero=0,
    )
    loaded, feeds = fw.load(model), {"x": normal(3, 2), "s": [normal(3, 2, seed=1)]}
    expected = run(model, feeds)
    *arrays, pair = loaded.run(None, feeds)
    arrays += [*pair, *loaded.run(["a", "a"], feeds), feeds["x"], *feeds["s"]]
    for number, each in enumerate(arrays):
        each[...] = number
    assert [set(each.flat) for each in arrays] == [{number} for number in range(len(arrays))]
    assert_close(loaded.run(None, {"x": normal(3, 2), "s": [normal(3, 2, seed=1)]}), expected)


def test_feeds_may_have_any_strides_and_be_read_only():
    model, x = layers(1, 32), normal(32, 12)
    x.flags.writeable = False
    loaded = fw.load(model)
    for each in x.T, x.T[::-2], np.broadcast_to(x[:, 0], (3, 32)), x.T.astype(">f4"):
        assert_close(loaded.run(None, {"x0": each}), run(model, {"x0": np.ascontiguousarray(each, "f")}))


def test_an_initializer_can_be_overridden_for_one_run():
    model = parse("g (float[N,8] x, float[8,8] w) => (float[N,8] y) { t = Transpose(w)  y = MatMul(x, t) }", w=(8, 8))
    plain = feeds_for(model)
    assert_runs(model, plain, plain | {"w": normal(8, 8)}, plain | {"w": normal(8, 8, seed=1)}, plain)


def test_if_takes_the_branch_of_each_run():
    model = parse(
        """g (float[N] x) => (float[?] y) {
            total = ReduceSum<keepdims=0>(x)  positive = Greater(total, zero)
            y = If(positive) <
                then_branch = t () => (float[?] a) { a = Concat<axis=0>(x, w) },
                else_branch = e () => (float[?] b) { b = Sin(x) }
            >
        }""",
        w=(2,),
        zero=0.0,
    )
    assert_runs(model, *({"x": sign * abs(normal(n))} for n in (3, 20) for sign in (1, -1)))


def test_a_loop_grows_its_state_until_the_data_stops_it():
    model = parse(
        """g (float[N] x, int64 most) => (float[?] y, float[?] totals) <bool yes = {1}> {
            y, totals = Loop(most, yes, x) <body = b (int64 i, bool c, float[?] s) => (bool d, float[?] t, float sum) {
                t = Concat<axis=0>(s, x)  sum = ReduceL1<keepdims=0>(t)  d = Less(sum, limit)
            }>
        }""",
        limit=30.0,
    )
    assert_runs(model, *({"x": normal(n), "most": np.array(most)} for n, most in ((3, 100), (7, 2), (2, 0))))


def test_a_scan_carries_its_state():
    model = parse(
        """g (float[B,8] h, float[T,B,8] x) => (float[B,8] last, float[T,B,8] y) {
            last, y = Scan<num_scan_inputs=1, scan_input_directions=[1], body = b (float[B,8] s, float[B,8] row)
                => (float[B,8] t, float[B,8] u) { m = MatMul(s, w)  a = Add(m, row)  t = Tanh(a)  u = Neg(t) }>(h, x)
        }""",
        w=(8, 8),
    )
    assert_runs(model, feeds_for(model, B=2, T=4), feeds_for(model, B=1, T=1))


def test_shapes_may_depend_on_data():
    model = parse(
        """g (float[N] x, int64 end) => (float[?,?] y) {
            kept = Relu(x)  where = NonZero(kept)  chosen = Gather(x, where)  column = Transpose(chosen)
            steps = Range(zero, end, two)  row = Cast<to=1>(steps)  y = Mul(column, row)
        }""",
        zero=0,
        two=2,
    )
    cases = (normal(9), 7), (normal(9, seed=1), 40), (-abs(normal(9)), 5), (normal(9), -3), (normal(9), 1)
    assert_runs(model, *({"x": x, "end": np.array(end)} for x, end in cases))


CUSTOM = parse(
    "g (float[N] x) => (float[?] y) { a = Sin(x)  b, c = my.Cut<at=2>(a)  d = Concat<axis=0>(c, b)  y = Add(d, a) }",
    domains=["my"],
)


def test_a_custom_op_takes_arrays_and_attributes():
    loaded = fw.load(CUSTOM, custom_ops={"my::Cut": lambda x, at: (x[:at], x[at:])})
    for x in normal(5), normal(30):
        assert_close(loaded.run(None, {"x": x}), [np.roll(np.sin(x), -2) + np.sin(x)])


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, at: x, fw.Error, "gave 1 results for a node that has 2"),
        (lambda x, at: x.fill(0), ValueError, "read-only"),
        (lambda x, at: (x, x), fw.InputError, "do not broadcast"),
        (lambda x, at: {}["its own"], KeyError, "its own"),
    ],
)
def test_a_custom_op_that_misbehaves(function, error, message):
    with pytest.raises(error, match=message):
        fw.load(CUSTOM, custom_ops={"my::Cut": function}).run(None, {"x": normal(5)})
