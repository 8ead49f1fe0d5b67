"""SciPy's functions under `jit`, against SciPy itself."""

import os
import subprocess
import sys

import numpy as np
import pytest
from nests import counted
from oracle import agrees, check, normal
from scipy import ndimage, signal, special, stats

import fusewright as fw
from fusewright.ops.special import SPECIAL

pytestmark = pytest.mark.filterwarnings("ignore::fusewright.FallbackWarning")

EDGES = [0.0, -0.0, 0.5, 1.0, -1.0, 2.0, -2.0, 1e-310, 50.0, -50.0, 1e308, -1e308, np.inf, -np.inf, np.nan]
METHODS = ["pdf", "logpdf", "cdf", "sf", "logcdf", "logsf", "ppf", "isf"]
MODES = ["reflect", "mirror", "nearest", "wrap", "constant"]


def spoiled(x):
    x = x.copy()
    x.flat[x.size // 3], x.flat[-2] = np.nan, np.inf
    return x


# scipy.special


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ufuncs_at_poles_and_beyond_their_domains(dtype):
    ufuncs = [getattr(special, name) for name, op in SPECIAL.items() if op.arity == 1]
    with np.errstate(over="ignore"):
        x = np.array([each for each in EDGES if each != 1e-310], dtype)
    got = check(
        lambda x: [*(f(x) for f in ufuncs), special.xlogy(x[:, None], x), special.xlog1py(x[:, None], x)],
        x,
        tolerance=16,
    )(x)
    for ufunc, result in zip(ufuncs, got, strict=False):
        np.testing.assert_array_equal(
            np.signbit(result[result == 0]), np.signbit(ufunc(x)[result == 0]), ufunc.__name__
        )


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)])
def test_reductions(axis):
    def function(x):
        totals = special.logsumexp(x, axis), special.logsumexp(x, axis=axis, keepdims=True)
        return *totals, special.softmax(x, axis), special.log_softmax(x, axis=axis)

    x = 30 * normal(19, 1, 21)
    jitted = check(function, x, tolerance=16)
    x[1], x[2, :, :5], x[3, :, 2], x[4, :, 3:6], x[5, :, 7] = -np.inf, -np.inf, np.inf, 900, np.nan
    agrees(jitted, x, tolerance=16)
    if axis == -1:
        agrees(jitted, np.asfortranarray(normal(3, 4, 5, dtype=np.float32)), tolerance=16)


def test_logsumexp_keeps_terms_that_one_would_swallow():
    x = np.array([0, *[-50.0] * 40])
    np.testing.assert_allclose(fw.jit(lambda x: special.logsumexp(x), strict=True)(x), 40 * np.exp(-50), rtol=1e-14)


# scipy.stats


def test_the_normal_distribution():
    def function(x, loc, scale):
        return [getattr(stats.norm, name)(x, loc, scale=scale) for name in METHODS]

    x = np.array([*EDGES, *normal(10), *np.linspace(0, 1, 9)])[:, None, None]
    check(
        function, x, np.array([[0], [1.5], [np.inf], [np.nan]]), np.array([1, 2.5, 0, -1, np.inf, np.nan]), tolerance=64
    )


@pytest.mark.parametrize(
    "x", [normal(5, 7, dtype=np.float32).T, np.arange(-3, 4), np.float64(0.3), normal(0)], ids=np.shape
)
def test_the_normal_distribution_gives_float64_in_c_order(x):
    check(lambda x: (stats.norm.cdf(x + 0), stats.norm.pdf(x + 0, 1, 2), stats.norm.ppf(0.975) * x), x, tolerance=16)


def test_new_parameters_and_sizes_need_no_new_trace():
    jitted = check(lambda x, scale: special.logsumexp(stats.norm.logpdf(x, scale=scale)), normal(40), 2.0, tolerance=16)
    for length, scale in (41, 3.0), (77, -1.0):
        agrees(jitted, normal(length), scale, tolerance=16)
    assert jitted.cache_info().traces == 1


def test_another_distribution_in_the_place_of_the_normal_one():
    jitted = fw.jit(lambda x, law: law.cdf(x * 2) + 1)
    for law in stats.norm, stats.cauchy, stats.norm(1, 2), stats.norm:
        agrees(jitted, normal(40), law, tolerance=16)


def test_in_a_loop_over_elements():
    def function(x, scale):
        out = np.zeros((len(x), 3))
        for i in range(len(x)):
            if x[i] > -1:
                out[i, 0] = special.ndtr(x[i]) + special.gammaln(i + 3) + special.xlogy(i, 2.0) + special.expit(x[i])
            out[i, 1] = stats.norm.pdf(x[i], 1, scale=scale[i]) + stats.norm.ppf(special.erfc(abs(x[i])))
            out[i, 2] = stats.norm.logcdf(x[i])
        return out

    x, scale = normal(300), np.full(300, 2.0)
    jitted = fw.jit(function)
    with counted() as counts:
        agrees(jitted, x, scale, tolerance=64)
    assert (counts.entries, counts.resumptions) == (1, 0)
    scale[100] = -1
    agrees(jitted, x, scale, tolerance=64)


# Filters


@pytest.mark.parametrize("mode", MODES)
def test_ndimage_weights(mode):
    def function(x, w):
        return ndimage.convolve(x, w, mode=mode, cval=0.1), ndimage.correlate(x, w, mode=mode, cval=0.1)

    weights = np.array([[0.3, 0, -1], [2, 0.7, 0]])
    jitted = check(function, spoiled(normal(19, 23, dtype=np.float32)), weights, tolerance=1)
    agrees(jitted, normal(2, 3, dtype=np.float32), weights, tolerance=1)


@pytest.mark.parametrize(("mode", "dtype"), list(zip(MODES, "dfdfd", strict=True)))
def test_ndimage_by_axis(mode, dtype):
    def function(x):
        options = {"mode": mode, "cval": 0.5}
        smooth = ndimage.gaussian_filter(x, (0.6, 0.3), **options), ndimage.uniform_filter(x, (2, 3), **options)
        return *smooth, ndimage.laplace(x, **options), ndimage.sobel(x, 0, **options)

    x = normal(21, 18, dtype=dtype).T
    agrees(check(function, x, tolerance=4), spoiled(x.T).T, tolerance=4)


def test_ndimage_in_one_and_three_dimensions():
    check(
        lambda x: (ndimage.convolve(x, [1, -2, 1, 4]), ndimage.gaussian_filter(x, 2), ndimage.gaussian_filter(x, 0)),
        normal(50),
        tolerance=4,
    )
    check(lambda x: ndimage.laplace(x) + ndimage.sobel(x), normal(3, 1, 5), tolerance=4)


@pytest.mark.parametrize("boundary", ["fill", "wrap", "symm"])
def test_convolve2d(boundary):
    def function(x, w):
        return [signal.convolve2d(x, w, mode, boundary, 0.5) for mode in ("full", "same", "valid")]

    check(function, spoiled(normal(19, 23)), np.array([[3, 0, -1], [2, 7, 0]]), tolerance=16)


# The rest is SciPy's


UNCOVERED = {
    "weights": lambda x: special.logsumexp(x, b=abs(x), return_sign=True),
    "empty": lambda x: special.logsumexp(x[:0], axis=0),
    "integers": lambda x: special.softmax(x.astype(np.int8)),
    "bad_axis": lambda x: special.log_softmax(x, 2),
    "complex": lambda x: special.ndtr(x + 1j),
    "shape_parameter": lambda x: stats.norm.cdf(x, 1, 2, 3),
    "named_point": lambda x: stats.norm.cdf(x=x),
    "origin": lambda x: ndimage.convolve(x, np.ones((3, 3)), origin=1),
    "integer_image": lambda x: ndimage.sobel(x.astype(np.uint8)),
    "wrong_rank": lambda x: ndimage.correlate(x, [1, 2]),
    "derivative": lambda x: ndimage.gaussian_filter(x, 1, 1),
    "wider_than_the_image": lambda x: ndimage.gaussian_filter(x, 3),
    "negative_truncation": lambda x: ndimage.gaussian_filter(x, 1, truncate=-2.0),
    "mode_for_each_axis": lambda x: ndimage.laplace(x, mode=["wrap", "mirror"]),
    "no_such_mode": lambda x: ndimage.uniform_filter(x, mode="edge"),
    "larger_weights": lambda x: signal.convolve2d(x[:2, :2], x, "valid"),
}


@pytest.mark.parametrize("function", UNCOVERED.values(), ids=UNCOVERED)
def test_other_forms_do_what_scipy_does(function):
    agrees(fw.jit(function), normal(6, 7))


def test_where_scipy_wraps_its_ufuncs_for_other_array_libraries():
    program = """if True:
        import numpy as np, fusewright as fw
        from scipy import special, stats
        def f(x):
            return special.dawsn(x) + special.ndtr(x) + special.softmax(x) + stats.norm.cdf(x)
        np.testing.assert_allclose(fw.jit(f)(np.ones(99)), f(np.ones(99)))
    """
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"SCIPY_ARRAY_API": "1"})


def test_scipy_is_imported_only_as_far_as_the_program_has():
    program = """if True:
        import sys, numpy as np, fusewright as fw
        fw.jit(lambda x: np.exp(x) + 1)(np.ones(99))
        assert not [name for name in sys.modules if "scipy" in name or name.endswith(".special")]
        from scipy.special import ndtr, softmax
        fw.jit(lambda x: softmax(ndtr(x)), strict=True)(np.ones(99))
        assert not {"scipy.stats", "scipy.ndimage", "scipy.signal"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", program], check=True)
