"""The layers, built on graph values with symbolic extents and no front end, against NumPy."""

import numpy as np
import pytest
from graphs import graph_of
from numpy.lib.stride_tricks import sliding_window_view

from fusewright.ir.interpreter import interpret
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.nn import (
    activations,
    attention,
    convolution,
    integer_products,
    normalization,
    pooling,
    quantization,
    winograd,
)
from fusewright.ops.nn.linear import matmul, prepare_matrix
from fusewright.ops.nn.resampling import Sampling, affine_grid, grid_sample
from fusewright.ops.nn.windows import Slide
from fusewright.ops.products import WHOLE, TileShape
from fusewright.ops.tensor import as_tensor
from fusewright.symbolic.dims import symbol
from fusewright.symbolic.sizes import Sizes

TILE = TileShape(rows=6, row_bytes=64, vector_bytes=32)


def data(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def computed(layer, x, symbolic=(0,), tile=TILE):
    """`layer(context, x)`, built with a symbol for some extents, and then interpreted."""
    context = LoweringContext(Sizes({f"n{axis}": x.shape[axis] for axis in symbolic}), tile)
    shape = tuple(symbol(f"n{axis}") if axis in symbolic else extent for axis, extent in enumerate(x.shape))
    return interpret(graph_of(lambda x: layer(context, x), (x.dtype, shape)), [x])[0]


def assert_close(got, want):
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * abs(want).max())


def slides_over(x, size, stride=1, pad=0, dilation=1):
    return [Slide(extent, dilation * (size - 1) + 1, stride, pad, pad, dilation) for extent in x.shape[2:]]


def windows_of(x, size, stride=1, pad=0, dilation=1, filling=0):
    x = np.pad(x.astype(float), [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=filling)
    span = dilation * (size - 1) + 1
    return sliding_window_view(x, (span, span), (2, 3))[:, :, ::stride, ::stride, ::dilation, ::dilation]


def correlated(x, filters, groups=1, **steps):
    pairs = zip(np.split(windows_of(x, filters.shape[-1], **steps), groups, 1), np.split(filters, groups), strict=True)
    return np.concatenate([np.einsum("ncyxij,ocij->noyx", *pair) for pair in pairs], 1)


@pytest.mark.parametrize("tile", [TILE, WHOLE], ids=["tiles", "library"])
@pytest.mark.parametrize(("results", "groups"), [(20, 1), (1, 1), (10, 2), (8, 4)])
def test_convolution(results, groups, tile):
    x, filters, steps = data(2, 4, 9, 8), data(results, 4 // groups, 3, 3), {"stride": 2, "pad": 2, "dilation": 2}

    def layer(s, x):
        prepared = convolution.prepare_filters(as_tensor(filters), s.tile, groups)
        return convolution.convolve(s, x, prepared, slides_over(x, 3, **steps), groups)

    assert_close(computed(layer, x, (0, 2, 3), tile), correlated(x, filters, groups, **steps))


def test_winograd():
    x, filters = data(2, 5, 7, 6), data(20, 5, 3, 3)

    def layer(s, x):
        return convolution.convolve(s, x, winograd.prepare(as_tensor(filters), s.tile), slides_over(x, 3, pad=1))

    assert_close(computed(layer, x, (2, 3)), correlated(x, filters, pad=1))


def test_transposed_convolution():
    x, filters, whole = data(2, 3, 4, 5), data(3, 6, 3, 3), np.zeros((2, 6, 9, 11))
    for i, j in np.ndindex(3, 3):
        whole[:, :, i : i + 8 : 2, j : j + 10 : 2] += np.einsum("ncyx,co->noyx", x, filters[:, :, i, j])

    def layer(s, x):
        slides = slides_over(x, 3, stride=2, pad=1)
        return convolution.convolve_transposed(
            s, x, convolution.prepare_transposed(s, as_tensor(filters), slides), slides
        )

    assert_close(computed(layer, x, (2, 3)), whole[:, :, 1:-1, 1:-1])


@pytest.mark.parametrize(("size", "stride"), [(3, 2), (5, 1)], ids=["at once", "an axis at a time"])
def test_pooling(size, stride):
    x = data(2, 3, 9, 8)
    seen = windows_of(x, size, stride, pad=1, filling=np.nan)

    def pooled(pool, *settings):
        return computed(lambda s, x: pool(s, x, slides_over(x, size, stride, pad=1), *settings), x, (2, 3))

    assert_close(pooled(pooling.max_pool), np.nanmax(seen, (4, 5)))
    assert_close(pooled(pooling.average_pool), np.nanmean(seen, (4, 5)))
    assert_close(pooled(pooling.average_pool, [(1, 1), (1, 1)]), np.nansum(seen, (4, 5)) / size**2)
    assert_close(pooled(pooling.norm_pool, 2), np.sqrt(np.nansum(seen**2, (4, 5))))


@pytest.mark.parametrize("shape", [(2, 5, 7), (7,)])
def test_dense_layer(shape):
    x, matrix = data(*shape), data(7, 21)
    assert_close(computed(lambda s, x: matmul(s, x, prepare_matrix(as_tensor(matrix), s.tile)), x), x @ matrix)


def test_layer_norm_of_data_with_an_offset():
    x, gain, bias = data(3, 16).astype(float) + 1e7, data(16), data(1)
    got = computed(lambda s, x: normalization.layer_norm(s, x, as_tensor(gain), as_tensor(bias), (1,), 1e-5).result, x)
    assert_close(got, (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gain + bias)


def test_a_gain_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"the shape \[5\], where \[16\] is needed"):
        computed(lambda s, x: normalization.rms_norm(s, x, as_tensor(data(5)), (1,), 0), data(3, 16))


def test_softmax_does_not_overflow():
    x = data(4, 9) * 100
    powers = np.exp(x.astype(float))
    want = powers / powers.sum(1, keepdims=True)
    assert_close(computed(lambda s, x: activations.softmax(x, (1,)), x), want)
    assert_close(computed(lambda s, x: activations.log_softmax(x, (1,)), x), np.log(want))


def test_rotary_embedding_is_a_complex_product():
    x, angles = data(2, 5, 10), data(5, 4)
    cosines, sines = as_tensor(np.cos(angles)), as_tensor(np.sin(angles))
    got = computed(lambda s, x: attention.rotary_embedding(s, x, cosines, sines, 8, interleaved=True), x)
    rotated = (x[..., 0:8:2] + 1j * x[..., 1:8:2]) * np.exp(1j * angles)
    assert_close(got, np.concatenate([np.stack([rotated.real, rotated.imag], -1).reshape(2, 5, 8), x[..., 8:]], -1))


@pytest.mark.parametrize("depth", [8, 3000], ids=["in float32", "in int32"])
def test_products_of_bytes_are_exact(depth):
    random = np.random.default_rng(0)
    a, b = random.integers(200, 256, (3, depth), np.uint8), random.integers(100, 128, (depth, 17), np.int8)
    zeros = random.integers(-128, -100, 17, np.int8)

    def layer(s, a):
        prepared = integer_products.prepare_widened_matrix(s, as_tensor(b), as_tensor(zeros))
        return integer_products.integer_matmul(s, a, as_tensor(np.uint8(3)), prepared)

    np.testing.assert_array_equal(
        computed(layer, a), (a.astype(np.int32) - 3) @ (b.astype(np.int32) - zeros), strict=True
    )


def test_quantizing_by_range_loses_half_a_step_at_most():
    x = data(6, 50)
    restored = computed(lambda s, x: quantization.dequantize(*quantization.quantize_by_range(x)), x)
    assert 0 < abs(restored - x).max() <= np.ptp(x) / 255 * 0.501


def test_linear_sampling():
    x = data(5)
    got = computed(lambda s, x: Sampling(0, x.shape[0], 13, step=1, start=3, unit=3).linear(x), x)
    assert_close(got, np.interp(np.arange(13) / 3, np.arange(5), x))


def test_a_mirroring_grid_flips_the_image():
    x, mirror = data(1, 2, 4, 5), as_tensor(np.array([[[-1, 0, 0], [0, 1, 0]]], np.float32))

    def layer(s, x):
        return grid_sample(s, x, affine_grid(s, mirror, x.shape[2:], False), "linear", "border", False)

    assert_close(computed(layer, x, (2, 3)), x[..., ::-1])
