"""Ops that compute on bytes, as ONNX Runtime's static and dynamic quantizers write them."""

import ml_dtypes
import numpy as np
import pytest
from onnx_oracle import normal, runtime
from quantized_nodes import QuantizedNode, assert_nearly_equal, assert_one_trace, integers, scales

import fusewright as fw

BYTES = [np.uint8, np.int8]


def grid(dtype=np.uint8, seed=0, scale=1.0):
    """A scale and a zero point."""
    return scales(seed=seed) * np.float32(scale), dtype((120 if dtype == np.uint8 else -8) + seed)


def quantized(*shape, dtype=np.uint8, seed=0):
    return integers(*shape, dtype=dtype, seed=seed), *grid(dtype, seed)


def weights(*shape, columns=(), dtype=np.int8, seed=5):
    """Of 7 bits, since on some processors ONNX Runtime's sums of pairs saturate."""
    zeros = integers(*columns, dtype=dtype, bits=3, seed=seed)
    return integers(*shape, dtype=dtype, seed=seed, bits=7), scales(*columns, seed=seed), zeros


def check_bytes(op_type, *inputs, is_native=True, **settings):
    QuantizedNode(op_type, *inputs, **settings).check(compare=assert_nearly_equal, is_native=is_native)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
def test_arithmetic(op_type, dtype):
    a, b = quantized(3, 1, 17, dtype=dtype), quantized(5, 17, dtype=dtype, seed=1)
    check_bytes(op_type, *a, *b, *grid(dtype, 2), fed=(0, 3))


def test_zero_points_may_be_left_out():
    """ONNX Runtime's inference fails without them, so it is given zeros."""
    a, b, scale, zero = quantized(40)[:2], quantized(seed=1)[:2], np.float32(0.1), np.uint8(0)
    want = QuantizedNode("QLinearAdd", *a, zero, *b, zero, scale, zero).expected()
    QuantizedNode("QLinearAdd", *a, None, *b, None, scale).check(*want, compare=assert_nearly_equal)


@pytest.mark.parametrize("dtype", BYTES)
def test_activations(dtype):
    x = quantized(3, 67, dtype=dtype)
    check_bytes("QLinearSigmoid", *x, *grid(dtype, 1, 0.1))
    check_bytes("QLinearLeakyRelu", *x, *grid(dtype, 1), **{"alpha": 0.3} if dtype == np.int8 else {})


@pytest.mark.parametrize(("opset", "axis"), [(13, 1), (13, None), (12, 1), (12, None)])
@pytest.mark.parametrize(("steps", "zero"), [(256, np.int8(-128)), (255, np.uint8(0))])
def test_softmax(opset, axis, steps, zero):
    x = quantized(2, 5, 7, dtype=type(zero))
    check_bytes("QLinearSoftmax", *x, np.float32(1 / steps), zero, opset=opset, axis=axis)


def test_reduce_mean():
    """ONNX Runtime has only its schema."""
    (x, scale, zero), (result_scale, result_zero) = quantized(3, 5, 7), grid(seed=1)
    means = np.rint((x.astype(float) - zero).mean((0, 2)) * scale / result_scale) + result_zero
    node = QuantizedNode("QLinearReduceMean", x, scale, zero, result_scale, result_zero, axes=[0, -1], keepdims=0)
    node.check(means.astype(np.uint8))


def test_where():
    check_bytes("QLinearWhere", normal(5, 1) > 0, *quantized(5, 9), *quantized(9, seed=1), *grid(seed=2), fed=(0, 1))


@pytest.mark.parametrize("middle", [0, 1])
def test_concat(middle):
    parts = [each for seed, n in enumerate([4, middle, 7]) for each in quantized(3, n, 5, seed=seed)]
    check_bytes("QLinearConcat", *grid(), *parts, axis=-2, fed=(2, 5))


@pytest.mark.parametrize(
    "settings",
    [
        {"pads": [1, 1, 1, 1]},
        {"pads": [1, 0, 2, 1], "count_include_pad": 1, "channels_last": 1},
        {"strides": [2, 2], "ceil_mode": 1},
        {"strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1, "pads": [1, 1, 0, 1]},
        {"strides": [2, 1], "auto_pad": "SAME_LOWER", "count_include_pad": 1},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_average_pool(settings):
    check_bytes("QLinearAveragePool", *quantized(2, 5, 9, 8), *grid(seed=1), kernel_shape=[3, 3], **settings)


@pytest.mark.parametrize(("dtype", "channels_last"), [(np.uint8, 0), (np.int8, 1)])
def test_global_average_pool(dtype, channels_last):
    x = quantized(2, 5, 3, 9, dtype=dtype)
    QuantizedNode("QLinearGlobalAveragePool", *x, *grid(dtype, 1, 0.3), channels_last=channels_last).check()


def test_max_pool():
    node = QuantizedNode("NhwcMaxPool", integers(2, 8, 9, 5), kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 0])
    node.check()
    with pytest.raises(fw.UnsupportedError, match="with dilations"):
        QuantizedNode("NhwcMaxPool", integers(2, 8, 9, 5), kernel_shape=[2, 2], dilations=[2, 2]).run()


@pytest.mark.parametrize(("channels_last", "groups"), [(0, 1), (1, 2), (1, 6)])
def test_convolution(channels_last, groups):
    filters, filter_scales, _ = weights(12, 6 // groups, 3, 2, columns=(12,))
    operands = *quantized(2, 6, 7, 6), filters, filter_scales, np.int8(0), *grid(scale=100), integers(12, dtype="i4")
    check_bytes("QLinearConv", *operands, channels_last=channels_last, group=groups, pads=[1, 0, 1, 1], strides=[1, 2])


def test_gemm():
    bias = integers(11, dtype="i4", bits=12)
    check_bytes("QGemm", *quantized(7, 19), *weights(11, 19, columns=(11,)), bias, *grid(scale=200), transB=1)
    a, b = quantized(19, 7, dtype=np.int8), weights(19, 11)
    QuantizedNode("QGemm", *a, *b, transA=1, alpha=0.5, fed=(0, 3)).check()


@pytest.mark.parametrize(("rows", "columns", "dtype"), [((2, 7), (11,), np.int8), ((), (), np.uint8)])
def test_products_that_give_floats(rows, columns, dtype):
    (a, a_scale, a_zero), (b, b_scale, b_zero) = quantized(*rows, 19), weights(19, 11, columns=columns, dtype=dtype)
    operands = a, b, a_scale, b_scale, a_zero, b_zero, normal(11)
    QuantizedNode("MatMulIntegerToFloat", *operands, fed=(0, 2, 4)).check()
    QuantizedNode("DynamicQuantizeMatMul", normal(*rows, 19), b, b_scale, *(b_zero, normal(11)) if rows else ()).check()


def test_a_batch_of_nothing():
    check_bytes("QLinearAdd", *quantized(0, 3), *quantized(3), *grid(), is_native=False)
    QuantizedNode("DynamicQuantizeMatMul", normal(0, 19), *weights(19, 11)).check(normal(0, 11), is_native=False)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16])
def test_conversions(dtype):
    grids = scales(5), integers(5, dtype=dtype, bits=6)
    QuantizedNode("QuantizeLinear", normal(3, 5, 7) * 9, *grids).check()
    QuantizedNode("DequantizeLinear", integers(3, 7, 5, dtype=dtype, bits=8), *grids, axis=-1).check()


def test_dequantizing_four_bits():
    x, zeros = (integers(*shape, dtype=ml_dtypes.int4, bits=4) for shape in ((3, 5), (3,)))
    QuantizedNode("DequantizeLinear", x, scales(3), zeros, axis=0, fed=(1,)).check(is_native=False)


def lstm(steps=5, batch=3, ways=2, per_column=False, dtype=np.int8, has_state=False, lengths=None, **settings):
    columns = (ways, 24) if per_column else (ways,)
    (w, w_scale, _), (r, r_scale, _) = (weights(ways, n, 24, columns=columns, dtype=dtype, seed=n) for n in (7, 6))
    zero = np.full(columns, 0 if dtype == np.int8 else 64, dtype)
    state = [normal(ways, batch, 6), normal(ways, batch, 6, seed=1), normal(ways, 18)] if has_state else [None] * 3
    operands = normal(steps, batch, 7), w, r, normal(ways, 48), lengths, *state, w_scale / 5, zero, r_scale / 5, zero
    settings = {"direction": "bidirectional" if ways == 2 else "forward", "hidden_size": 6} | settings
    return QuantizedNode("DynamicQuantizeLSTM", *operands, outputs=3, **settings)


@pytest.mark.parametrize(
    "form",
    [
        {"per_column": True},
        {"ways": 1, "direction": "reverse", "dtype": np.uint8, "has_state": True, "clip": 0.8},
        {"ways": 1, "steps": 1, "batch": 1},
        {"lengths": np.array([5, 2, 3], np.int32)},
    ],
    ids=lambda form: "-".join(form),
)
def test_lstm(form):
    """ONNX Runtime gives each sequence's state a range of its own if it has a thread for each."""
    node, options = lstm(**form), runtime().SessionOptions()
    options.intra_op_num_threads = 3
    model, feeds = node.model()
    node.check(*runtime().InferenceSession(model.SerializeToString(), options).run(None, feeds), has_reference=False)


def attention(batch, length, past=None, columns=(), **settings):
    (x, x_scale, x_zero), (w, w_scale, w_zero) = quantized(batch, length, 12), weights(12, 36, columns=columns)
    mask = np.arange(length, length - batch, -1, dtype=np.int32) if past is None else None
    cache = None if past is None else normal(2, batch, 3, past, 4)
    operands = x, w, normal(36), x_scale / 5, w_scale / 5, mask, x_zero, w_zero, cache
    fed = (0, 3, 6, 5 if past is None else 8)
    return QuantizedNode("QAttention", *operands, num_heads=3, fed=fed, outputs=1 if past is None else 2, **settings)


def test_attention():
    attention(2, 7, columns=(36,)).check()
    attention(2, 3, past=5, unidirectional=1).check()


def embedding(batch, length, dtype=np.uint8, has_segments=True):
    shapes = (32, 9), (20, 9), (2, 9), (9,), (9,)
    parts = [quantized(*x, dtype=dtype, seed=n) if has_segments or n != 2 else [None] * 3 for n, x in enumerate(shapes)]
    tables, *grids = zip(*parts, strict=True)
    tokens, segments, mask = (integers(batch, length, bits=n, seed=n).astype("i4") for n in (5, 1, 2))
    operands = tokens, segments if has_segments else None, *tables, np.minimum(mask, 1), *grids[0], *grids[1]
    return QuantizedNode("QEmbedLayerNormalization", *operands, outputs=2, fed=(0, 1, 7))


def test_embedding():
    embedding(2, 7).check()
    embedding(1, 1, np.int8, has_segments=False).check()


def test_a_scale_for_each_element_is_an_error():
    with pytest.raises(fw.InputError, match=r"QLinearSigmoid.*the shape \[3\] cannot become \[\]"):
        QuantizedNode("QLinearSigmoid", integers(3), scales(3), None, *grid()).run()


def test_filters_that_do_not_divide_into_groups_are_an_error():
    with pytest.raises(fw.InputError, match=r"QLinearConv.*\[5, 2, 3, 3\]"):
        QuantizedNode("QLinearConv", *quantized(1, 4, 6, 6), *weights(5, 2, 3, 3), *grid(), group=2).run()


def test_a_missing_operand_is_refused():
    with pytest.raises(fw.UnsupportedError, match="QLinearAdd"):
        QuantizedNode("QLinearAdd", *quantized(3), None, *grid(), *grid()).run()


def test_new_sizes_need_no_new_trace():
    assert_one_trace(lstm(9, 10), lstm(14, 11))
    assert_one_trace(attention(2, 17), attention(3, 22))
    images = (quantized(*shape) for shape in ((2, 5, 9, 8), (3, 5, 12, 7)))
    assert_one_trace(*(QuantizedNode("QLinearGlobalAveragePool", *x, *grid()) for x in images))
    assert_one_trace(*(QuantizedNode("DynamicQuantizeMatMul", normal(n, 19), *weights(19, 11)) for n in (17, 30)))
