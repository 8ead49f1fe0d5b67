"""Each op's kernels give ONNX Runtime's answers. One load serves all the sizes, so a missing guard shows."""

import re
from typing import NamedTuple

import numpy as np
import pytest
from one_node import Watcher
from onnx import TensorProto, ValueInfoProto, helper
from onnx_oracle import assert_close, normal, parse, run

import fusewright as fw
from fusewright.onnxruntime.session import run_watched

SIZES = (5, 2, 1, 0, 17, 3, 22, 6)


class Case(NamedTuple):
    """An input that is a function of the size is always fed. The others are fed in one test and constant in another."""

    nodes: str
    inputs: dict
    opset: int = 18
    in_numpy: bool = False
    sizes: tuple = SIZES


def floats(*shape, dtype=np.float32):
    """A text in the shape is the size."""
    return lambda n: normal(*(n if x == "n" else x for x in shape), seed=n + len(shape), dtype=dtype)


def integers(low, high, *shape, dtype=np.int64):
    def draw(n):
        bounds = ({"n": max(n, 1), "-n": -n}.get(x, x) for x in (low, high))
        return np.random.default_rng(n).integers(*bounds, [n if x == "n" else x for x in shape]).astype(dtype)

    return draw


def f32(*values):
    return np.array(values, np.float32)


def weights(*shape):
    return normal(*shape, seed=sum(shape)) * np.float32(0.3)


def bytes_of(dtype, *shape):
    return integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, *shape, dtype=dtype)


def model_for(case, as_constants):
    """Its outputs are the values whose names start with y."""
    fixed = {name: np.asarray(x) for name, x in case.inputs.items() if not callable(x)}
    model = parse(f"g () => () {{ {case.nodes} }}", case.opset, **(fixed if as_constants else {}))
    for name, given in case.inputs.items():
        if callable(given) or not as_constants:
            one, other = (np.asarray(given(n) if callable(given) else given) for n in (7, 9))
            shape = [a if a == b else f"{name}{k}" for k, (a, b) in enumerate(zip(one.shape, other.shape, strict=True))]
            code = helper.np_dtype_to_tensor_dtype(one.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, code, shape))
    names = (name for node in model.graph.node for name in node.output if name.startswith("y"))
    model.graph.output.extend(ValueInfoProto(name=name) for name in names)
    return model, {} if as_constants else fixed


def feeds_at(case, n):
    return {name: np.asarray(each(n)) for name, each in case.inputs.items() if callable(each)}


X, IMAGE, SIGNAL = {"x": floats("n", 4)}, {"x": floats(2, 3, "n", 7)}, {"x": floats(2, 4, "n")}
WIDE = (5, 17, 6, 22, 4)  # for windows that must fit
SOME = tuple(n for n in SIZES if n)  # where ONNX Runtime does not survive an empty input, or there is no answer
CASES = {}

for mode in ("constant", "edge", "reflect", "wrap"):
    sizes = SIZES if mode == "constant" else WIDE
    text = f'y = Pad <mode="{mode}"> (x, p)'
    CASES[f"pad_{mode}"] = Case(text, X | {"p": [2, 1, 3, 0]}, 19, sizes=sizes)
    CASES[f"pad_{mode}_and_crop"] = Case(text, X | {"p": [-1, 2, 1, -1]}, 19, sizes=WIDE)
CASES |= {
    "pad_old": Case("y = Pad <pads=[1, 0, 0, 2], value=1.5> (x)", X, 10),
    "pad_axes": Case("y = Pad (x, p, v, a)", X | {"p": [1, 2], "v": np.float32(7), "a": [-2]}),
    "pad_by_size": Case("y = Pad (x, p)", X | {"p": lambda n: [n, n % 3 - 1, n % 2, 1]}),
    "tile": Case("y = Tile (x, r)", X | {"r": [3, 2]}),
    "tile_by_size": Case("y = Tile (x, r)", X | {"r": lambda n: [n % 3, n]}),
    "triu": Case("y = Trilu (x, k)", SIGNAL | {"k": 1}),
    "tril": Case("y = Trilu <upper=0> (x)", {"x": integers(0, 9, "n", "n")}),
    "eye": Case("y = EyeLike <k=-1, dtype=7> (x)", X),
    "one_hot": Case("y = OneHot <axis=1> (i, d, v)", {"i": integers(-6, 7, "n", 2), "d": 5, "v": f32(2, 3)}),
    "one_hot_by_size": Case("y = OneHot (i, d, v)", {"i": [0, 1, 4], "d": lambda n: n, "v": f32(0, 1)}, sizes=SOME),
    "depth_to_space": Case("y = DepthToSpace <blocksize=2> (x)", {"x": floats(2, 8, "n", 3)}, 10),
    "depth_to_space_crd": Case('y = DepthToSpace <blocksize=2, mode="CRD"> (x)', {"x": floats(1, 8, 3, "n")}),
    "space_to_depth": Case("y = SpaceToDepth <blocksize=2> (x)", {"x": lambda n: normal(2, 3, 2 * n, 4)}),
    "reverse_sequence": Case("y = ReverseSequence (x, l)", X | {"l": integers(0, "n", 4)}, sizes=SOME),
    "dropout": Case("y, y2 = Dropout (x, r, t)", X | {"r": np.float32(0.5), "t": False}),
    "cast_like": Case("y = CastLike (x, like)", X | {"like": np.float16([1])}),
    "cumsum": Case("y = CumSum (x, a)", X | {"a": 0}, 11),
    "cumsum_backwards": Case("y = CumSum <reverse=1, exclusive=1> (x, a)", SIGNAL | {"a": -1}),
    "cumsum_integers": Case("y = CumSum <exclusive=1> (x, a)", {"x": integers(0, 9, "n", 3, dtype="i"), "a": 0}),
    "argmax": Case("y = ArgMax <keepdims=0> (x)", X, 11, sizes=SOME),
    "argmin_last": Case("y = ArgMin <select_last_index=1> (x)", {"x": integers(0, 2, "n", 3, dtype="f")}, sizes=SOME),
    "hardmax": Case("y = Hardmax <axis=1> (x)", SIGNAL, sizes=SOME),
    "hardmax_old": Case("y = Hardmax <axis=1> (x)", IMAGE, 11, sizes=SOME),
    "log_softmax": Case("y = LogSoftmax (x)", {"x": integers(0, 3, 3, "n", dtype="f")}, sizes=SOME),
    "gather_elements": Case("y = GatherElements (x, i)", X | {"i": integers("-n", "n", 3, 2)}, sizes=SOME),
    "gather_elements_last": Case("y = GatherElements <axis=-1> (x, i)", X | {"i": integers(-4, 4, "n", 6)}),
    "gather_nd": Case("y = GatherND (x, i)", {"x": weights(3, 4, 2), "i": integers(-3, 3, "n", 2)}, 11),
    "gather_nd_batched": Case("y = GatherND <batch_dims=1> (x, i)", X | {"i": integers(0, 4, "n", 3, 1)}, sizes=SOME),
    "scatter": Case(
        "y = Scatter <axis=1> (x, i, u)", X | {"i": integers(0, 4, "n", 1), "u": floats("n", 1)}, 10, sizes=SOME
    ),
    "scatter_elements": Case(
        "t = Neg (x) y = ScatterElements (t, i, u) y2 = Add (y, t)",
        X | {"i": integers("-n", "n", 1, 3), "u": weights(1, 3)},
        sizes=SOME,
    ),
    "scatter_nd": Case(
        "y = ScatterND (x, i, u)",
        {"x": weights(30, 2), "i": lambda n: -1 - np.arange(n)[:, None], "u": floats("n", 2)},
    ),
    "scatter_nd_add": Case(
        'y = ScatterND <reduction="add"> (x, i, u)',
        {"x": weights(3, 2), "i": integers(0, 3, "n", 1), "u": floats("n", 2)},
    ),
    "nonzero": Case("m = Greater (x, z) y = NonZero (m)", X | {"z": np.float32(0)}, in_numpy=True),
    "top_k": Case("y, y2 = TopK (x, k)", {"x": integers(0, 3, "n", 6), "k": [4]}, sizes=SOME),
    "range": Case("y = Range (a, b, c)", {"a": np.float32(1), "b": np.float32, "c": np.float32(0.75)}, in_numpy=True),
    "stft": Case("y = STFT (x, s, w)", {"x": lambda n: normal(2, 8 + n, 1), "s": 3, "w": weights(8)}),
    "batch_norm": Case(
        "y = BatchNormalization (x, g, b, m, v)", SIGNAL | dict.fromkeys("gbm", weights(4)) | {"v": f32(1, 2, 3, 4)}, 9
    ),
    "instance_norm": Case("y = InstanceNormalization (x, g, b)", IMAGE | dict.fromkeys("gb", weights(3)), sizes=SOME),
    "group_norm": Case(
        "y = GroupNormalization <num_groups=2> (x, g, b)", SIGNAL | dict.fromkeys("gb", weights(4)), 21, sizes=SOME
    ),
    "rms_norm": Case("y = RMSNormalization (x, g)", X | {"g": weights(4)}, 23),
    "lp_norm": Case("y = LpNormalization <axis=0> (x) y2 = LpNormalization <p=1> (x)", X, sizes=SOME),
    "mvn": Case("y = MeanVarianceNormalization (x)", IMAGE, sizes=SOME),
    "lrn": Case("y = LRN <size=3, alpha=0.5> (x)", {"x": floats(2, "n", 3, 2)}, sizes=SOME),
    "global_lp_pool": Case("y = GlobalLpPool <p=3> (x)", IMAGE, sizes=SOME),
    "max_pool_bytes": Case(
        "y = MaxPool <kernel_shape=[3], pads=[1, 1], strides=[2]> (x)", {"x": bytes_of(np.int8, 2, 3, "n")}, sizes=SOME
    ),
}

for op in ("MaxPool", "AveragePool", "LpPool"):
    for name, attributes in {
        "plain": "strides=[2, 1]",
        "ceil": "strides=[3, 2], pads=[1, 0, 1, 1], ceil_mode=1",
        "dilated": "dilations=[2, 2], pads=[2, 1, 1, 0], strides=[2, 1]",
        "same": 'auto_pad="SAME_LOWER", strides=[2, 2]',
    }.items():
        CASES[f"{op}_{name}"] = Case(f"y = {op} <kernel_shape=[3, 2], {attributes}> (x)", IMAGE, 19, sizes=WIDE)
CASES["AveragePool_with_pads"] = Case(
    "y = AveragePool <kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1, count_include_pad=1> (x)",
    SIGNAL,
    19,
    sizes=SOME,
)

for mode in ("nearest", "linear", "cubic"):
    for way in ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric"):
        text, sizes = f'y = Resize <mode="{mode}", coordinate_transformation_mode="{way}">', (5, 2, 18, 3)
        if way != "half_pixel_symmetric" or mode != "nearest":  # rounding errors decide its ties
            CASES[f"resize_{mode}_{way}"] = Case(
                f'{text} (x, "", s)', IMAGE | {"s": f32(1, 1, 2, 0.75)}, 19, sizes=sizes
            )
    CASES[f"resize_{mode}_to_sizes"] = Case(
        f'y = Resize <mode="{mode}"> (x, "", "", s)', IMAGE | {"s": lambda n: [2, 3, 16, 1 + n % 3 * 15]}, sizes=SOME
    )
for rounding in ("floor", "ceil", "round_prefer_ceil"):
    text = f'y = Resize <nearest_mode="{rounding}", coordinate_transformation_mode="asymmetric"> (x, r, s)'
    CASES[f"resize_{rounding}"] = Case(text, SIGNAL | {"r": f32(), "s": f32(1, 1, 4)}, 11, sizes=SOME)
CASES |= {
    "resize_by_size": Case('y = Resize (x, "", s)', SIGNAL | {"s": lambda n: f32(1, 1, 2 ** (n % 3))}, sizes=SOME),
    "resize_old": Case("y = Resize (x, s)", IMAGE | {"s": f32(1, 1, 3, 0.5)}, 10, sizes=SOME),
    "upsample": Case('y = Upsample <mode="linear", scales=[1.0, 1.0, 2.0, 1.5]> (x)', IMAGE, 7, sizes=SOME),
    "resize_between_convolutions": Case(
        'a = Conv (x, w) b = Resize <mode="linear"> (a, "", s) y = Conv <pads=[1, 1, 1, 1]> (b, v)',
        IMAGE | {"w": weights(20, 3, 1, 1), "s": f32(1, 1, 2, 2), "v": weights(2, 20, 3, 3)},
        sizes=SOME,
    ),
}

for mode in ("nearest", "bilinear", "bicubic"):
    for aligned, padding in enumerate(("zeros", "reflection", "border", "reflection")):
        text = f'y = GridSample <mode="{mode}", padding_mode="{padding}", align_corners={aligned // 2}> (x, g)'
        CASES[f"grid_{mode}_{padding}_{aligned}"] = Case(
            text, IMAGE | {"g": floats(2, 3, "n", 2)}, 16, sizes=(5, 1, 18)
        )

for equation, shapes in {
    "ij,jk": [("n", 4), (4, "n")],
    "bhid,bhjd->bhij": [(2, 3, "n", 4), (2, 1, "n", 4)],
    "...ii->...i": [(2, "n", "n")],
    "ij,j,jkl->li": [(3, "n"), ("n",), ("n", 2, 5)],
    "i,j->ji": [("n",), (3,)],
}.items():
    operands = {f"x{place}": floats(*shape) for place, shape in enumerate(shapes)}
    CASES[f"einsum_{equation}"] = Case(f'y = Einsum <equation="{equation}"> ({", ".join(operands)})', operands)

SCALE, BYTE = np.float32(0.02), np.uint8(121)
CASES |= {
    "quantize": Case("y = QuantizeLinear (x, s, z)", X | {"s": np.float32(0.01), "z": BYTE}, 10),
    "quantize_per_axis": Case(
        "y = QuantizeLinear (x, s, z)", X | {"s": f32(1, 0.1, 0.01, 2), "z": np.int8([1, 0, -9, 4])}
    ),
    "quantize_blocked": Case(
        "y = QuantizeLinear <block_size=3> (x, s, z)",
        X | {"s": lambda n: abs(normal(n, 2)) + np.float32(0.01), "z": bytes_of(np.int16, "n", 2)},
        21,
    ),
    "dequantize": Case("y = DequantizeLinear (x, s, z)", {"x": bytes_of(np.uint8, "n"), "s": SCALE, "z": BYTE}, 10),
    "dequantize_blocked": Case(
        "y = DequantizeLinear <block_size=4, axis=0> (x, s)",
        {"x": bytes_of(np.int8, "n", 3), "s": lambda n: normal((n + 3) // 4, 3)},
        21,
    ),
    "dequantized_weights": Case(
        "w = DequantizeLinear (q, s) y = MatMul (x, w)", X | {"q": bytes_of(np.int8, 4, 30)(0), "s": weights(30)}
    ),
    "dequantized_table": Case(
        "t = DequantizeLinear <axis=0> (q, s) y = Gather (t, i)",
        {"q": bytes_of(np.int8, 30, 4)(0), "s": weights(30), "i": integers(0, 30, "n")},
    ),
    "widened_table": Case(
        "t = Cast <to=1> (h) y = Gather (t, i)", {"h": weights(30, 5).astype("e"), "i": integers(0, 30, "n")}
    ),
    "dynamic_quantize": Case("y, y2, y3 = DynamicQuantizeLinear (x)", X, 11, sizes=SOME),
    "matmul_integer": Case(
        "y = MatMulInteger (x, w, a, b)",
        {"x": bytes_of(np.uint8, 2, "n", 9), "w": bytes_of(np.uint8, 9, 3)(0), "a": BYTE, "b": np.uint8([3, 200, 0])},
    ),
    "matmul_integer_beyond_float32": Case(
        "y = MatMulInteger (x, w)",
        {"x": integers(200, 256, "n", 999, dtype="B"), "w": integers(200, 256, 999, 5, dtype="B")(0)},
    ),
    "qlinear_matmul": Case(
        "y = QLinearMatMul (x, s, z, w, s, z, t, z)",
        {
            "x": bytes_of(np.uint8, "n", 9),
            "w": bytes_of(np.uint8, 9, 3)(0),
            "s": SCALE,
            "z": BYTE,
            "t": np.float32(0.3),
        },
    ),
    "conv_integer": Case(
        "y = ConvInteger <pads=[1, 1, 1, 1]> (x, w, z, z)",
        {"x": bytes_of(np.uint8, 1, 32, "n", 20), "w": bytes_of(np.uint8, 32, 32, 3, 3)(0), "z": BYTE},
        sizes=SOME,
    ),
    "qlinear_conv": Case(
        "y = QLinearConv <group=4, pads=[1, 1]> (x, s, z, w, c, z, t, z, b)",
        {"x": bytes_of(np.uint8, 2, 4, "n"), "w": bytes_of(np.uint8, 4, 1, 3)(0), "s": SCALE, "z": BYTE}
        | {"c": f32(0.01, 0.02, 0.03, 0.04), "t": np.float32(0.13), "b": np.int32([5, -900, 0, 77])},
        sizes=SOME,
    ),
    "attention": Case(
        "y = Attention <is_causal=1> (q, k, k)", {"q": floats(2, 4, "n", 8), "k": floats(2, 2, "n", 8)}, 23, sizes=SOME
    ),
    "attention_with_past": Case(
        'y, y2, y3 = Attention <q_num_heads=2, kv_num_heads=2> (q, q, q, "", p, p)',
        {"q": floats(1, 3, 16), "p": floats(1, 2, "n", 8)},
        23,
        sizes=SOME,
    ),
    "rotary": Case(
        "y = RotaryEmbedding (x, c, s, i)",
        {"x": floats(2, 3, "n", 8), "c": weights(30, 4), "s": -weights(30, 4), "i": integers(0, 30, 2, "n")},
        23,
        sizes=SOME,
    ),
}

for op, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
    for direction, ways in {"forward": 1, "reverse": 1, "bidirectional": 2}.items():
        given = {"x": floats("n", 3, 4), "w": weights(ways, gates * 5, 4), "r": weights(ways, gates * 5, 5)}
        text = f'{"y, y2, y3" if op == "LSTM" else "y, y2"} = {op} <hidden_size=5, direction="{direction}"'
        CASES[f"{op}_{direction}"] = Case(f"{text}> (x, w, r)", given, 7, sizes=SOME)
    given |= {"b": weights(2, gates * 10), "l": integers(0, "n", 3, dtype="i"), "h": weights(2, 3, 5)}
    CASES[f"{op}_ragged"] = Case(f"{text}, clip=0.5> (x, w, r, b, l, h)", given, sizes=(5, 3, 17, 22))
    CASES[f"{op}_any_batch"] = Case(f"{text}> (x, w, r, b)", given | {"x": floats(3, "n", 4)}, sizes=SOME)
    if op == "GRU":
        CASES["GRU_linear_before_reset"] = Case(f"{text}, linear_before_reset=1> (x, w, r, b)", given, sizes=SOME)
CASES["LSTM_in_full"] = Case(
    f'{text}, input_forget=1, activations=["HardSigmoid", "Softsign", "Tanh", "Sigmoid", "LeakyRelu", "Relu"],'
    ' activation_alpha=[0.3, 0.1], activation_beta=[0.4]> (x, w, r, b, "", h, h, p)',
    given | {"p": weights(2, 15)},
    sizes=SOME,
)

CASES |= {
    "loop_of_any_length": Case(
        """y, y2 = Loop (n, "", x) <body = b (int64 i, bool c, float[4] s) => (bool d, float[4] t, float[4] u) {
            d = Identity (c) t = Tanh (s) u = Add (s, t) }>""",
        {"n": lambda n: n, "x": weights(4)},
        in_numpy=True,
    ),
    "scan": Case(
        """y, y2 = Scan (s, x) <num_scan_inputs = 1, body = b (float[4] a, float[4] e) => (float[4] t, float[4] u) {
            t = Add (a, e) u = Neg (t) }>""",
        X | {"s": weights(4)},
        in_numpy=True,
        sizes=SOME,
    ),
}


def variants():
    for name, case in CASES.items():
        yield pytest.param(case, True, id=name)
        if not all(map(callable, case.inputs.values())):  # these differ only in how the trace learns a value
            yield pytest.param(case._replace(sizes=case.sizes[:1]), False, id=f"{name}-fed")


@pytest.mark.parametrize(("case", "as_constants"), list(variants()))
def test_answers_at_each_size(case, as_constants):
    model, fixed = model_for(case, as_constants)
    session = fw.load(model)
    for n in case.sizes:
        feeds = feeds_at(case, n) | fixed
        before = {name: each.copy() for name, each in feeds.items()}
        assert_close(run_watched(session, watcher := Watcher(), feeds), run(model, feeds))
        assert case.in_numpy or not n or not watcher.in_numpy
        assert_close(feeds.values(), before.values())


@pytest.mark.parametrize("name", ["LSTM_bidirectional", "pad_reflect", "resize_linear_half_pixel", "AveragePool_plain"])
def test_a_new_length_needs_no_new_code(name):
    session = fw.load(model_for(CASES[name], True)[0])
    session.run(None, feeds_at(CASES[name], 20))
    compiles = session.cache_info().compiles
    session.run(None, feeds_at(CASES[name], 46))
    assert session.cache_info().compiles == compiles


@pytest.mark.parametrize("mode", ["wrap", "reflect", "edge"])
def test_pads_as_long_as_the_axis_and_longer(mode):
    case = CASES[f"pad_{mode}"]
    session = fw.load(model_for(case, True)[0])
    for n in 2, 1, 3, 4:
        feeds = feeds_at(case, n)
        assert_close(session.run(None, feeds), [np.pad(feeds["x"], [(2, 3), (1, 0)], mode)])


def test_a_recurrent_layer_takes_no_steps_and_no_batch():
    case = CASES["LSTM_in_full"]
    rows, hidden, _ = fw.load(model_for(case, True)[0]).run(None, feeds_at(case, 0))
    assert_close([rows, hidden], [np.empty((0, 2, 3, 5), np.float32), case.inputs["h"]])
    case = CASES["GRU_any_batch"]
    assert [x.shape for x in fw.load(model_for(case, True)[0]).run(None, feeds_at(case, 0))] == [
        (3, 2, 0, 5),
        (2, 0, 5),
    ]


def test_nothing_is_quantized_with_a_scale_of_one():
    case = CASES["dynamic_quantize"]
    values, scale, zero = fw.load(model_for(case, True)[0]).run(None, feeds_at(case, 0))
    assert (values.shape, scale, zero) == ((0, 4), 1, 0)


def test_stacked_layers_run_one_after_another():
    """With one name for their counters, each loop would be taken into the next one's turn."""
    layers = (f"t{n} = LSTM <hidden_size=4> (x{n}, w, w) x{n + 1} = Squeeze (t{n}, a)" for n in range(6))
    case = Case(" ".join(layers) + " y = Neg (x6)", {"x0": floats("n", 1, 4), "w": weights(1, 16, 4), "a": [1]})
    model, feeds = model_for(case, True)[0], feeds_at(case, 300)
    assert_close(fw.load(model).run(None, feeds), run(model, feeds))


@pytest.mark.parametrize("opset", [10, 13, 19, 21])
def test_quantized_weights_are_widened_once(opset):
    case = CASES["dequantized_weights"]
    case = case._replace(inputs=case.inputs | {"s": SCALE}, opset=opset)
    session = fw.load(model_for(case, True)[0])
    assert len(session.explain(feeds_at(case, 20)).kernels) == 1


def test_a_scan_of_nothing_keeps_its_state():
    case = CASES["scan"]
    state, rows = fw.load(model_for(case, True)[0]).run(None, feeds_at(case, 0))
    assert_close([state, rows], [case.inputs["s"], np.empty((0, 4), np.float32)])


@pytest.mark.parametrize("bad", [1 << 30, -(1 << 30), 31])
@pytest.mark.parametrize(
    "name",
    ["gather_elements", "gather_nd", "scatter_elements", "scatter_nd", "scatter_nd_add", "rotary", "widened_table"],
)
def test_an_index_out_of_range_is_refused(name, bad):
    session, feeds = fw.load(model_for(CASES[name], True)[0]), feeds_at(CASES[name], 5)
    session.run(None, feeds)
    feeds["i"].flat[-1] = bad
    with pytest.raises(fw.InputError, match=re.escape(str(bad))):
        session.run(None, feeds)


@pytest.mark.parametrize("name", ["LSTM_ragged", "reverse_sequence"])
def test_a_length_beyond_the_sequence_is_refused(name):
    session, feeds = fw.load(model_for(CASES[name], True)[0]), feeds_at(CASES[name], 5)
    feeds["l"][0] = 6
    with pytest.raises(fw.InputError, match="length 6 in the input 'l'"):
        session.run(None, feeds)


MISFITS = {
    "gather_elements": {"i": integers(0, 1, 3, "n")},
    "gather_nd_batched": {"i": integers(0, 1, 6, 3, 1)},
    "gather_nd": {"i": integers(0, 1, 2, "n")},
    "scatter_nd": {"u": floats(4, 2)},
    "scatter_elements": {"u": floats(1, 2)},
    "pad_edge": {"p": [-9, 0, 0, 0]},
    "tile": {"r": [-1, 1]},
    "depth_to_space": {"x": floats(1, "n", 2, 2)},
    "group_norm": {"x": floats(1, "n", 2)},
    "instance_norm": {"g": weights(2)},
    "dequantize_blocked": {"s": floats(1, 3)},
    "dequantized_table": {"s": weights(7)},
    "dequantized_weights": {"s": weights(7)},
    "matmul_integer": {"b": np.uint8([1, 2])},
    "resize_old": {"s": f32(1, 1, np.nan, 1)},
    "resize_linear_to_sizes": {"s": [2, 3, -4, 1]},
    "einsum_ij,jk": {"x1": floats("n", 2)},
    "LSTM_forward": {"r": weights(1, 20, 4)},
    "GRU_ragged": {"h": weights(2, 2, 5)},
    "RNN_forward": {"x": floats(2, 3, "n")},
}


@pytest.mark.parametrize("as_constants", [True, False])
@pytest.mark.parametrize("name", MISFITS)
def test_operands_that_do_not_fit_are_refused(name, as_constants):
    case = CASES[name]._replace(inputs=CASES[name].inputs | MISFITS[name])
    model, fixed = model_for(case, as_constants)
    with pytest.raises(fw.InputError):
        fw.load(model).run(None, feeds_at(case, 5) | fixed)


def test_noise_is_new_in_each_run_and_follows_its_seed():
    case = Case("y = RandomNormalLike <mean=3.0, scale=2.0, seed=1.0> (x) y2 = RandomUniformLike <dtype=11> (x)", X)
    model, feeds = model_for(case, True)[0], feeds_at(case, 5000)
    session = fw.load(model)
    (first, uniform), (second, _) = session.run(None, feeds), session.run(None, feeds)
    assert abs(first.mean() - 3) < 0.1 and abs(first.std() - 2) < 0.1 and (first != second).any()
    assert (
        uniform.dtype == helper.tensor_dtype_to_np_dtype(TensorProto.DOUBLE) and 0 <= uniform.min() < uniform.max() < 1
    )
    assert (fw.load(model).run(None, feeds)[0] == first).all()
