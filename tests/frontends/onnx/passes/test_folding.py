"""Constants fold to what the model's own opset means, within the budget and the limits, or else they stay."""

import time

import numpy as np
import onnx
import pytest
from onnx_oracle import assert_close, normal, ops_in, optimized, parse, run

import fusewright as fw

NAN, INF = float("nan"), float("inf")


def counting(*shape, start=0):
    return np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def constant_model(nodes, opset=18, **weights):
    """Its outputs are `y`, and `z` if it has one."""
    model = parse(f"g () => (float y) {{ {nodes} }}", opset, **weights)
    made = [name for node in model.graph.node for name in node.output]
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in "yz" if name in made)
    return model


def folded(model, **options):
    result = fw.optimize(model, check=False, **{"max_growth": 1 << 24, **options})
    assert not result.graph.node
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in result.graph.initializer}
    return [constants[each.name] for each in result.graph.output]


def each_case(**cases):
    return pytest.mark.parametrize(("nodes", "opset", "weights"), cases.values(), ids=cases)


@pytest.fixture
def through_files(tmp_path):
    def optimize(model, **options):
        onnx.save(model, source := tmp_path / "in.onnx")
        onnx.checker.check_model(result := fw.optimize(source, **options), full_check=True)
        return result

    return optimize


# What folds


@pytest.mark.parametrize(
    ("op_type", "shape", "a", "b", "wanted"),
    [("Add", [2, 5, 3, 4], [7, 4], [3, 8], [10, 12]), ("Div", [2, 2, 2], [4, 12], [2, 3], [2, 4])],
)
def test_a_target_of_reshape(through_files, op_type, shape, a, b, wanted):
    text = f"g (float{shape} x) => (float[?,?] y) {{ s = {op_type}(a, b) y = Reshape(x, s) }}"
    result = through_files(parse(text, a=a, b=b))
    assert ops_in(result) == {"Reshape": 1}
    assert list(run(result, {"x": normal(*shape)})[0].shape) == wanted


@pytest.mark.parametrize(("fold_shared", "adds"), [(True, 2), (False, 3)])
def test_a_constant_that_another_node_reads(through_files, fold_shared, adds):
    text = "g (float[2,2] v) => (float[2,2] y) { a = Add(v, c0) b = Add(c0, c1) y = Add(a, b) }"
    result = through_files(parse(text, c0=(2, 2), c1=(2, 2)), fold_shared=fold_shared)
    assert ops_in(result) == {"Add": adds}
    assert "c0" in {each.name for each in result.graph.initializer}


SUMS = """g (float[3,4] x) => (float[3,4] y) {
    w = Add(w0, w1) c = Add(c0, c1) all = Add(w, c) y = MatMul(all, x)
}"""


def test_initializers_are_constants(through_files):
    assert ops_in(through_files(parse(SUMS, w0=(1, 3), w1=(3, 3), c0=(1, 3), c1=(1,)))) == {"MatMul": 1}


@pytest.mark.parametrize(("name", "left"), [("w", ["w", "all", "y"]), ("c0", ["c", "all", "y"])])
def test_a_kept_value_stays(through_files, name, left):
    result = through_files(parse(SUMS, w0=(1, 3), w1=(3, 3), c0=(1, 3), c1=(1,)), keep=[name])
    assert sorted(node.output[0] for node in result.graph.node) == sorted(left)


@pytest.mark.parametrize(
    ("nodes", "weights", "wanted"),
    [
        ("c = Transpose(a)", {"a": counting(5, 2, start=1)}, [[1, 3, 5, 7, 9], [2, 4, 6, 8, 10]]),
        ("c = Transpose<perm=[2,0,1]>(a)", {"a": counting(2, 3, 4)}, np.moveaxis(counting(2, 3, 4), 2, 0)),
        ("c = Slice(a, s, e)", {"a": counting(2, 4, start=1), "s": [1, 0], "e": [2, 3]}, [[5, 6, 7]]),
        (
            "c = Gather<axis=1>(a, i)",
            {"a": counting(2, 5, 3, 4), "i": [[1, 3, 0], [2, 4, 1]]},
            counting(2, 5, 3, 4)[:, [[1, 3, 0], [2, 4, 1]]],
        ),
        ("c = Concat<axis=1>(a, b)", {"a": ones(2, 2, 3), "b": 2 * ones(2, 2, 3)}, [[[1] * 3] * 2 + [[2] * 3] * 2] * 2),
        ("c = Unsqueeze(a, n)", {"a": counting(2, 3, 4), "n": [2, 4]}, counting(2, 3, 1, 4, 1)),
        ("c = ReduceProd<keepdims=0>(a, n)", {"a": 2 * ones(2, 3, 5), "n": [1, -1]}, [2**15] * 2),
        ("c = ReduceProd(a, n)", {"a": 2 * ones(2, 3, 5), "n": [1, -3]}, [[[64] * 5]]),
        ("c = Slice(a, s, e, e, t)", {"a": counting(4, start=1), "s": [3], "e": [0], "t": [-1]}, [4, 3, 2]),
        ("c = ConstantOfShape(s)", {"s": [2, 3]}, [[0, 0, 0], [0, 0, 0]]),
    ],
)
def test_values(through_files, nodes, weights, wanted):
    wanted = np.float32(wanted)
    result = through_files(
        parse(f"g (float x) => (float{list(wanted.shape)} y) {{ {nodes} y = Max(x, c) }}", **weights)
    )
    assert ops_in(result) == {"Max": 1}
    assert_close(run(result, {"x": np.array(-1, np.float32)}), [wanted])


def test_only_the_constant_half_of_a_sum(through_files):
    text = """g (float[2,2] a, float[2,2] b) => (float[2,2] y) {
        p = MatMul(a, b) l = Mul(half, p) r = Mul(half, c) y = Add(l, r)
    }"""
    result = through_files(parse(text, half=0.5, c=[[2.0, 4], [6, 8]]))
    assert ops_in(result)["Mul"] <= 1
    feeds = {"a": counting(2, 2, start=1), "b": counting(2, 2, start=5)}
    assert run(result, feeds)[0].tolist() == [[10.5, 13], [24.5, 29]]


def test_a_graph_without_inputs(through_files):
    text = "g () => (float[2,2] y) { l = Add(a, b) r = Add(c, d) y = Add(l, r) }"
    result = through_files(parse(text, **{name: counting(2, 2, start=n) for n, name in enumerate("abcd")}))
    assert not result.graph.node
    assert run(result, {})[0].tolist() == [[6, 10], [14, 18]]


IMAGE = (1, 2, 5, 5)
LOOP = """y = Loop<body = b (int64 i, bool c, float[?] s) => (bool d, float[?] t) {{
    d = Identity(c) t = {}
}}>(n, go, a)"""


@each_case(
    old_softmax=("y = Softmax<axis=1>(a)", 11, {"a": (2, 3, 4)}),
    masked_softmax=("y = Softmax(a)", 13, {"a": [1.0, -INF, 2.0]}),
    mask=("m = Trilu(a) y = Transpose(m)", 14, {"a": -INF * ones(3, 3)}),
    old_scatter=("y = Scatter(a, i, b)", 9, {"a": (4,), "i": [2, 0], "b": (2,)}),
    old_upsample=('y = Upsample<mode="linear", scales=[1.0,1.0,2.0,1.5]>(a)', 7, {"a": IMAGE}),
    old_resize=("y = Resize(a, s)", 10, {"a": IMAGE, "s": [1.0, 1, 2, 3]}),
    table_of_positions=('y = Resize<mode="cubic">(a, "", "", s)', 18, {"a": (1, 96, 37, 37), "s": [1, 96, 16, 16]}),
    one_hot_of_floats=("y = OneHot(a, n, v)", 11, {"a": [1.5, -1.5, 2.0], "n": 4.0, "v": [0.0, 1.0]}),
    lower_pads=('y, z = MaxPool<kernel_shape=[2,2], strides=[2,2], auto_pad="SAME_LOWER">(a)', 12, {"a": IMAGE}),
    by_columns=("y, z = MaxPool<kernel_shape=[2,3], storage_order=1>(a)", 12, {"a": (2, 2, 4, 5)}),
    counted_pads=("y = AveragePool<kernel_shape=[3,3], pads=[1,0,1,2], count_include_pad=1>(a)", 22, {"a": IMAGE}),
    half_does_not_overflow=("y = LpNormalization(a)", 13, {"a": np.float16([300, 400])}),
    unlikely_label=("y = SoftmaxCrossEntropyLoss(a, i)", 13, {"a": [[0.0, 200.0]], "i": [0]}),
    defined_by_a_function=("y = GroupNormalization<num_groups=2>(a, s, b)", 21, {"a": (1, 4, 3), "s": (4,), "b": (4,)}),
    broadcast_letter=('y = Einsum<equation="ij,ij->ij">(a, b)', 12, {"a": (1, 3), "b": (2, 3)}),
    two_outputs=("y, z = TopK(a, k)", 11, {"a": (2, 5), "k": [2]}),
    sizes_that_values_decide=('y, "", z = Unique(a)', 11, {"a": [2.0, 1, 2, 5]}),
    absent_output=('"", y = GRU<hidden_size=2>(a, w, r)', 14, {"a": (3, 1, 4), "w": (1, 6, 4), "r": (1, 6, 2)}),
    loop=(LOOP.format("Concat<axis=0>(s, s)"), 18, {"n": 3, "go": True, "a": (2,)}),
)
def test_it_folds_to_what_the_runtime_gives(nodes, opset, weights):
    model = constant_model(nodes, opset, **weights)
    assert_close(folded(model), run(model, {}))


# What stays

RECURRENT = {"a": (3, 2, 4), "w": (1, 2, 4), "r": (1, 2, 2)}


@each_case(
    clipped_state=("y = RNN<hidden_size=2, clip=0.1>(a, w, r)", 14, RECURRENT),
    other_activation=('y = RNN<hidden_size=2, activations=["Relu"]>(a, w, r)', 14, RECURRENT),
    ragged_batch=('y = RNN<hidden_size=2>(a, w, r, "", n)', 14, {**RECURRENT, "n": np.int32([3, 1])}),
    place_of_nan=("y = ArgMax(a)", 13, {"a": [1.0, NAN, 2.0]}),
    bound_of_nan=("y = Clip(a, b)", 13, {"a": (3,), "b": NAN}),
    mean_of_nothing=("y = ReduceMean(a)", 13, {"a": (0, 2)}),
    product_that_overflows=("y = ReduceProd(a)", 13, {"a": np.full(200, 3, np.int32)}),
    power_that_overflows=("y = Pow(a, b)", 15, {"a": np.int32([88]), "b": np.int32([5])}),
    division_by_zero=("y = Div(a, b)", 14, {"a": [1], "b": [0]}),
    cast_out_of_range=("y = Cast<to=2>(a)", 13, {"a": [-3.0]}),
    unsorted=("y, z = TopK<sorted=0>(a, k)", 11, {"a": (5,), "k": [3]}),
    old_negative_index=("y = OneHot(a, n, v)", 9, {"a": [-1], "n": 3, "v": [0.0, 1.0]}),
    interpolated_integers=('y = Resize<mode="linear">(a, "", s)', 13, {"a": np.uint8([[1, 2]]), "s": [1.0, 2]}),
    scale_that_adds_nothing=('y = Resize<mode="linear">(a, "", s)', 13, {"a": (1, 4), "s": [1.0, 1.1]}),
    nearly_a_tie=('y = Resize(a, "", s)', 13, {"a": (1, 6), "s": [1.0, 2.3]}),
    dilated_to_fit=('y = MaxPool<kernel_shape=[2,2], dilations=[2,2], auto_pad="SAME_LOWER">(a)', 12, {"a": IMAGE}),
    beyond_the_pads=(
        "y = AveragePool<kernel_shape=[3,3], strides=[3,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(a)",
        22,
        {"a": (1, 3, 2, 2)},
    ),
    random=("y = RandomUniformLike(a)", 13, {"a": (3,)}),
)
def test_it_stays_where_runtimes_differ(nodes, opset, weights):
    model = constant_model(nodes, opset, **weights)
    assert ops_in(fw.optimize(model, check=False, max_growth=1 << 24)) == ops_in(model)


@each_case(
    fill=("y = ConstantOfShape(s)", 18, {"s": [10**6, 10**6]}),
    range=("y = Range(a, b, c)", 18, {"a": 0, "b": 10**12, "c": 1}),
    tile=("y = Tile(a, n)", 18, {"a": (2, 2), "n": [10**5, 10**5]}),
    tile_of_nothing=("y = Tile(a, n)", 18, {"a": [[1, 2], [3, 4]], "n": [10**11, 0]}),
    expand=("y = Expand(a, n)", 18, {"a": (2,), "n": [10**12, 2]}),
    long_text=("y = Expand(a, n)", 18, {"a": np.array(["a" * 10**5], object), "n": [10**6]}),
    joined_text=(
        "y = StringConcat(a, b)",
        20,
        {"a": np.array(["a" * 10**6], object), "b": np.full(50_000, "", object)},
    ),
    one_hot_of_nothing=("y = OneHot(a, n, v)", 18, {"a": np.int64([]), "n": 10**10, "v": [0.0, 1.0]}),
    einsum=('y = Einsum<equation="ab,cd,ef,ac,be,df->">(a, a, a, a, a, a)', 18, {"a": (90, 90)}),
    outer_product=("y = MatMul(a, b)", 18, {"a": (10**5, 1), "b": (1, 10**5)}),
    integer_product=("y = MatMul(a, a)", 18, {"a": ones(1500, 1500, dtype=np.int32)}),
    wide_filter=("y = Conv(a, w)", 18, {"a": (1, 1, 200, 200), "w": (1, 1, 100, 100)}),
    wide_pads=("y = Conv<pads=[0,0,50000,50000], strides=[90000,90000]>(a, w)", 18, {"a": IMAGE, "w": (1, 2, 2, 2)}),
    wide_window=("y = MaxPool<kernel_shape=[120,120]>(a)", 18, {"a": (1, 1, 240, 240)}),
    attention=("y = Attention(a, a, a)", 23, {"a": (1, 1, 16000, 1)}),
    endless_loop=(LOOP.format("Mul(s, s)"), 18, {"n": 10**15, "go": True, "a": [1.0]}),
    doubling_loop=(LOOP.format("Concat<axis=0>(s, s)"), 18, {"n": 100, "go": True, "a": (1,)}),
)
def test_it_stays_beyond_the_limits(nodes, opset, weights):
    model, start = constant_model(nodes, opset, **weights), time.process_time()
    assert model.graph.node[0].op_type in ops_in(fw.optimize(model, check=False, max_growth=1 << 50))
    assert time.process_time() - start < 10


# The budget


@pytest.mark.parametrize(("max_growth", "fills"), [(0, 1), (3000, 1), (5000, 0)])
def test_growth(through_files, max_growth, fills):
    text = "g (float x) => (float[1000] y) { c = ConstantOfShape(s) y = Max(x, c) }"
    assert ops_in(through_files(parse(text, s=[1000]), max_growth=max_growth))["ConstantOfShape"] == fills


@pytest.mark.parametrize(
    ("other", "max_growth", "negations"), [("x", 0, 0), ("w", 0, 1), ("w", 30_000, 1), ("w", 50_000, 0)]
)
def test_a_shared_weight_is_not_given_back(other, max_growth, negations):
    text = f"g (float[100,100] x) => (float[100,100] y) {{ n = Neg(w) a = Max(x, n) y = Min(a, {other}) }}"
    assert ops_in(optimized(parse(text, w=(100, 100)), max_growth=max_growth))["Neg"] == negations


@pytest.mark.parametrize("options", [{}, {"max_growth": 0}, {"fold_shared": False}])
@pytest.mark.parametrize("other", ["x", "w"])
@pytest.mark.parametrize("length", [8, 480, 4000])
def test_parts_that_the_budget_may_not_cover(length, other, options):
    text = f"""g (float[1] x) => (float[?] y, float[?] z, float[?] u) {{
        a, b = Split<num_outputs=2>(w) y = Max(x, a) z = Min(x, b) u = Sub(x, {other})
    }}"""
    result = optimized(parse(text, w=(length,)), **options)
    if other == "x" and "fold_shared" not in options:
        assert "Split" not in ops_in(result)
    elif length == 4000:
        assert "Split" in ops_in(result)


def test_a_long_chain_of_rearranged_weights():
    steps = " ".join(f"t{n} = Transpose(w{n}) w{n + 1} = Reshape(t{n}, shape)" for n in range(400))
    model = parse(f"g (float[30,50] x) => (float[30,50] y) {{ {steps} y = Add(x, w400) }}", w0=(30, 50), shape=[30, 50])
    assert ops_in(optimized(model)) == {"Add": 1}


def test_a_transposed_weight_is_merged_with_a_stored_one():
    w, near = normal(40, 50), normal(40, 50)
    near[-1, -1] += 1
    text = (
        "g (float[40,50] x) => (float[40,50] y) { t = Transpose(turned) a = Add(x, t) b = Mul(a, w) y = Sub(b, near) }"
    )
    assert len(optimized(parse(text, w=w, near=near, turned=w.T.copy())).graph.initializer) == 2
