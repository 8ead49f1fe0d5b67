"""`precision="bfloat16"`, against NumPy and ONNX Runtime on factors that are rounded beforehand."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from onnx_oracle import assert_close, feeds_for, normal, parse, run
from other_processors import PROCESSORS, WITH_BFLOAT16, pretend

import fusewright as fw
from fusewright.ir.graph import Graph
from fusewright.ir.interpreter import interpret
from fusewright.onnxruntime import InferenceSession
from fusewright.ops.elementwise import ToBfloat16
from fusewright.ops.products import TileShape, matrix_product, pack
from fusewright.ops.tensor import as_tensor
from fusewright.passes.decompose import decompose


@pytest.fixture
def used(monkeypatch):
    return pretend(monkeypatch, WITH_BFLOAT16)


def rounded(x):
    with np.errstate(invalid="ignore"):
        return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def dense(weights):
    depth, columns = weights.shape
    return parse(f"g (float[N,{depth}] x) => (float[N,{columns}] y) {{ y = MatMul(x, w) }}", w=weights)


@pytest.mark.parametrize(("depth", "columns"), [(2, 1), (130, 83), (1030, 20)])
def test_a_matrix_product_has_rounded_factors(used, depth, columns):
    x, weights = normal(50, depth), normal(depth, columns, seed=1)
    model = fw.load(dense(weights), precision="bfloat16")
    for rows in 50, 1, 2, 5, 7, 0:
        assert_close(model.run(None, {"x": x[:rows]}), [rounded(x[:rows]) @ rounded(weights)])
        assert model.cache_info().traces == 1 or not rows
    assert used == {"pair_products"}


LAYERS = {
    "padded": ("float[N,6,9,7] x", "y = Conv<pads=[1,1,1,1], strides=[2,1]>(x, w)", {"w": (70, 6, 3, 3)}),
    "grouped": ("float[N,8,9] x", "y = Conv<group=2, dilations=[2]>(x, w)", {"w": (40, 4, 2)}),
    "transposed": ("float[N,4,3,3] x", "y = ConvTranspose<strides=[2,2]>(x, w)", {"w": (4, 20, 2, 2)}),
    "stack": ("float[2,3,N,10] x", "y = MatMul(x, w)", {"w": (3, 10, 20)}),
    "fed": ("float[2,N,10] x, float[2,10,M] z", "y = MatMul(x, z)", {}),
    "any even depth": ("float[4,N] x, float[N,M] z", "a=Concat<axis=1>(x,x) b=Concat<axis=0>(z,z) y=MatMul(a,b)", {}),
    "by columns": ("float[8,N] x", "y = Gemm<transA=1>(x, w)", {"w": (8, 20)}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_other_layers_have_rounded_factors(used, name):
    inputs, body, shapes = LAYERS[name]
    text, weights = f"g ({inputs}) => (y) {{ {body} }}", {n: normal(*shape) for n, shape in shapes.items()}
    model, oracle = parse(text, **weights), parse(text, **{n: rounded(x) for n, x in weights.items()})
    feeds = feeds_for(model, N=5, M=21)
    want = run(oracle, {n: rounded(x) for n, x in feeds.items()})
    assert_close(fw.load(model, precision="bfloat16").run(None, feeds), want)


def test_a_recurrent_layer_is_near(used):
    weights = {"w": normal(1, 32, 6) / 4, "r": normal(1, 32, 8) / 4}
    model = parse("g (float[4,N,6] x) => (float[4,1,N,8] y) { y = LSTM<hidden_size=8>(x, w, r) }", **weights)
    feeds = feeds_for(model)
    assert 1e-5 < abs(fw.load(model, precision="bfloat16").run(None, feeds)[0] - run(model, feeds)[0]).max() < 2e-2


EXACT = {
    "odd depth": lambda: dense(normal(7, 20)),
    "float64": lambda: parse("g (double[N,8] x) => (y) { y = MatMul(x, w) }", w=normal(8, 20, dtype=float)),
    "Winograd": lambda: parse("g (float[1,64,6,6] x) => (y) { y = Conv(x, w) }", w=(64, 64, 3, 3)),
}


@pytest.mark.parametrize("name", EXACT)
def test_what_is_not_rounded(used, name):
    feeds = feeds_for(model := EXACT[name]())
    assert_close(fw.load(model, precision="bfloat16").run(None, feeds), run(model, feeds))


def test_bytes_that_are_multiplied_as_floats_stay_exact(used):
    text = "g (uint8[N,64] x, int8[64,20] z) => (int32[N,20] y) { y = MatMulInteger(x, z, a, b) }"
    model, rng = fw.load(parse(text, a=np.uint8(255), b=np.int8(-128)), precision="bfloat16"), np.random.default_rng(0)
    x, z = rng.integers(256, size=(9, 64), dtype=np.uint8), rng.integers(-128, 128, (64, 20), np.int8)
    np.testing.assert_array_equal(model.run(None, {"x": x, "z": z})[0], (x.astype(int) - 255) @ (z.astype(int) + 128))


def test_ties_go_to_even_and_a_nan_stays_one(used):
    upper = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    x = (upper | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32).reshape(-1)
    np.testing.assert_array_equal(ToBfloat16().evaluate(x).view(ml_dtypes.bfloat16).astype("f"), rounded(x))
    x = x[~(abs(x) < np.finfo(np.float32).tiny)]  # the instructions take those for zero
    model = fw.load(dense(np.ones((2, 1), np.float32)), precision="bfloat16")
    np.testing.assert_array_equal(model.run(None, {"x": np.pad(x[:, None], [(0, 0), (0, 1)])})[0][:, 0], rounded(x))


def test_the_references_read_what_is_packed():
    tile, x, matrix = TileShape(6, 64, 32, rounds=True), normal(5, 6), normal(6, 32, seed=1)
    panels = pack(as_tensor(matrix), 1, tile)
    graph = Graph((), (panels.node, matrix_product(as_tensor(x), x.shape, panels, 32, tile).node))
    want = [rounded(matrix).reshape(6, 2, 16).swapaxes(0, 1), rounded(x) @ rounded(matrix)]
    assert_close(interpret(graph, []), want)
    assert_close(interpret(decompose(graph), []), want)


def test_a_processor_without_the_instruction_rounds_nothing(monkeypatch):
    pretend(monkeypatch, next(iter(PROCESSORS)))
    feeds = feeds_for(model := dense(normal(8, 20)))
    assert np.array_equal(*(fw.load(model, precision=each).run(None, feeds) for each in ("bfloat16", "float32")))


def test_the_cache_and_a_pickle_keep_the_precisions_apart(used, cache_folder):
    model, x = dense(weights := normal(8, 20)), normal(3, 8, seed=1)
    wanted = [({}, x @ weights), ({"precision": "bfloat16"}, rounded(x) @ rounded(weights))]
    for traces in 1, 0:
        for options, want in wanted:
            session = InferenceSession(model, **options)
            for each in session, pickle.loads(pickle.dumps(session)):
                assert_close(each.run(None, {"x": x}), [want])
            assert session.cache_info().traces == traces


@pytest.mark.parametrize("precision", ["bf16", "float16", None, np.float32])
def test_an_unknown_precision(precision):
    with pytest.raises(ValueError, match="the precision must be 'float32' or 'bfloat16', not "):
        fw.load(dense(normal(2, 2)), precision=precision)
