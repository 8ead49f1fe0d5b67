"""What is inferred of shapes and sizes is true, and is enough to shrink the chains that exporters write."""

import numpy as np
import pytest
from onnx_oracle import assert_close, feeds_for, ops_in, optimized, parse, run

import fusewright as fw
from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.io.loading import load
from fusewright.frontends.onnx.io.reader import read
from fusewright.symbolic import dims

B, N = map(facts.extent_named, "bn")
NUMBERS = {"zero": 0, "one": 1, "two": 2, "at0": [0], "at1": [1], "at2": [2], "minus": [-1], "end": [2**63 - 1]}


def model_of(inputs, nodes, output="float[?] y", opset=18, **weights):
    used = {name: value for name, value in NUMBERS.items() if name in nodes}
    return parse(f"g ({inputs}) => ({output}) {{ {nodes} }}", opset, **used, **weights)


def type_of(*arguments, **options):
    return read(load(model_of(*arguments, **options)), trust_names=True).graph.outputs[0].type


def left_of(model, sizes=((2, 5), (1, 1), (3, 0), (0, 4))):
    return ops_in(optimized(model, *(feeds_for(model, b=b, n=n, m=n) for b, n in sizes)))


def is_opaque(extent):
    return dims.symbol_name(extent) is not None and facts.name_of_extent(extent) is None


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        ("y = Concat<axis=1>(x, x)", (B, 2 * N, 8)),
        ("y = Flatten<axis=2>(x)", (B * N, 8)),
        ("y = Reshape(x, minus)", (8 * B * N,)),
        ("y = Slice(x, at0, end, at1, at2)", (B, (N + 1) // 2, 8)),
        ("s = Shape(x) n = Gather(s, one) y = Range(zero, n, one)", (N,)),
        ("s = Shape(x) n = Gather(s, at1) y, i = TopK<axis=0>(x, n)", (N, N, 8)),
        ("s = Shape(x) n = Gather(s, one) y = OneHot(s, n, pair)", (3, N)),
        ("s = Shape(x) p, q, r = Split<num_outputs=3>(s) t = Concat<axis=0>(q, p) y = ConstantOfShape(t)", (N, B)),
        ('y = Einsum<equation="...id, ...jd -> ...ij">(x, x)', (B, N, N)),
        ('y = Einsum<equation="cba">(x)', (8, N, B)),
        ('u = ReduceSum(x, at1) y = Einsum<equation="bnd,bnd->nb">(u, x)', (N, B)),
        ("p, y = MaxPool<kernel_shape=[3]>(x)", (B, N, 6)),
    ],
)
def test_shapes(nodes, wanted):
    assert type_of("float[b,n,8] x", nodes, pair=[0.0, 1.0]).shape == wanted


def test_extents_with_the_same_hash_stay_apart():
    """Python hashes -1 and -2 alike."""
    assert type_of("float[n,n] x", "p = Pad(x, pads) y = EyeLike(p)", pads=[0, 0, -1, -2]).shape == (N - 1, N - 2)


def test_a_negated_size_may_ask_for_the_remainder():
    nodes = "s = Shape<end=1>(x) t = Neg(s) y = Reshape(x, t)"
    assert type_of("float[b,n] x", nodes).shape != (-B,)


def test_a_size_that_is_negative_only_where_the_input_cannot_exist():
    """As in attention with relative positions."""
    nodes = """p = Concat<axis=0>(x, x) cut = Pad(p, crop) s = Shape(x) d = Add(s, s)
        e = Add(d, minus) t = Concat<axis=0>(at1, e) y = Reshape(cut, t)"""
    assert type_of("float[n] x", nodes, crop=[0, -1]).shape == (1, 2 * N - 1)


def test_a_window_that_may_not_fit():
    """Over one element, ONNX Runtime finds one window of two, and the standard finds none."""
    nodes = "p = MaxPool<kernel_shape=[2], strides=[2]>(x) s = Shape<start=2>(x) h = Div(s, two) t = Shape<start=2>(p)"
    model = model_of("float[1,1,n] x", nodes + " y = Sub(t, h)", "int64[1] y")
    left_of(model, [(1, 1), (1, 5)])


def test_broadcasting_two_extents_gives_neither():
    assert is_opaque(type_of("float[b] x, float[n] z", "y = Add(x, z)").shape[0])


# Chains

SIZES = "s = Shape(x) b = Gather(s, zero) n = Gather(s, one) ub = Unsqueeze(b, at0) un = Unsqueeze(n, at0) "


@pytest.mark.parametrize("opset", [13, 18])
def test_splitting_heads_needs_no_sizes(opset):
    nodes = SIZES + "t = Concat<axis=0>(ub, un, heads) y = Reshape(x, t)"
    assert left_of(model_of("float[b,n,8] x", nodes, "float[?,?,?,?] y", opset, heads=[2, 4])) == {"Reshape": 1}


def test_a_static_extent_among_dynamic_ones():
    nodes = "s = Shape(x) d = Gather(s, two) f = Cast<to=1>(d) r = Sqrt(f) y = Div(x, r)"
    assert left_of(model_of("float[b,n,8] x", nodes, "float[?,?,?] y")).total() == 1


EXPAND = """ r = Shape(t) ones = ConstantOfShape<value = int64[1] {1}>(r) kept = Mul(ones, minus)
    is_kept = Equal(t, kept) target = Where(is_kept, ones, t) y = Expand(w, target)"""


def test_expand_as_pytorch_writes_it():
    model = model_of("float[b,n] x", SIZES + "t = Concat<axis=0>(ub, un, minus)" + EXPAND, "float[?,?,?] y", w=(4,))
    assert left_of(model).keys() <= {"Shape", "Concat", "Expand", "Gather"}


def test_a_slice_of_everything():
    assert left_of(model_of("float[b,n] x", SIZES + "c = Slice(x, at0, un, at1) y = Relu(c)", "float[?,?] y")) == {
        "Relu": 1
    }


def test_a_branch_on_a_static_extent():
    nodes = """s = Shape(x) d = Gather(s, two) c = Equal(d, one) y = If<
        then_branch = t () => (float[?,?,?] p) { p = Neg(x) }, else_branch = e () => (float[?,?,?] q) { q = Relu(x) }
    >(c)"""
    assert left_of(model_of("float[b,n,8] x", nodes, "float[?,?,?] y")) == {"Relu": 1}


def test_a_kept_part_of_a_shape_stays():
    model = model_of("float[b,4] x", "s = Shape(x) p, y = Split<num_outputs=2>(s)", "int64[1] y")
    assert ops_in(optimized(model)) == {}
    assert "Split" in ops_in(optimized(model, keep=["y"]))


# Equalities

DIFFERENCE = " sx = Shape<start=1, end=2>(x) sz = Shape<start=1, end=2>(z) d = Sub(sx, sz)"


@pytest.mark.parametrize(
    ("z", "nodes"),
    [
        ("float[b,m,3] z", "t = Transpose<perm=[0,2,1]>(x) y = MatMul(t, z)"),
        ("float[2,m,3] z", "y = Conv(x, z)"),
    ],
)
def test_what_an_op_implies_is_used(z, nodes):
    model = model_of(f"float[b,n,3] x, {z}", nodes + DIFFERENCE, "float[?,?,?] y, int64[1] d")
    assert not left_of(model, [(2, 5), (1, 1)]).keys() & {"Shape", "Sub"}


def test_broadcasting_implies_nothing():
    model = model_of("float[b,n] x, float[b,m] z", "y = Add(x, z)" + DIFFERENCE, "float[?,?] y, int64[1] d")
    optimized(model, feeds_for(model, n=1, m=4), feeds_for(model, n=4, m=1))


def test_what_a_branch_implies_is_not_used():
    nodes = """y = If<
        then_branch = t () => (float[?,?] p) { p = Gemm<transB=1>(x, z) },
        else_branch = e () => (float[?,?] q) { q = Relu(x) }
    >(c)"""
    model = model_of("float[b,n] x, float[b,m] z, bool c", nodes + DIFFERENCE, "float[?,?] y, int64[1] d")
    optimized(model, feeds_for(model, n=2, m=5) | {"c": np.array(False)}, feeds_for(model) | {"c": np.array(True)})


def test_like_nodes_do_not_share_an_extent_that_depends_on_data():
    model = parse(
        """g (float[6] a, float[6] b) => (int64[2] one, int64[2] other) {
            x = NonZero(a)  y = NonZero(b)  one = Shape(x)  other = Shape(y) }"""
    )
    feeds = {"a": np.ones(6, "f"), "b": np.eye(6, dtype="f")[0]}
    assert_close(run(fw.optimize(model, check=False), feeds), run(model, feeds))


def test_broadcasting_again_gives_the_same_extent():
    a, b = (facts.fresh(),), (facts.fresh(),)
    joined = facts.broadcast(a, b)
    assert facts.broadcast(joined, a) == facts.broadcast(b, joined) == joined
