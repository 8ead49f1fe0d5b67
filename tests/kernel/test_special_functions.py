"""The error bounds of the functions of statistics, against mpmath."""

import mpmath as mp
import numpy as np
import pytest
from test_accuracy import TARGETS, each_dtype, run, ulp

from fusewright.kernel.math import special

ULP_BOUND = 6
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def erfcx(x):
    return mp.exp(x * x) * mp.erfc(x) if x < 1e6 else (1 - 1 / (2 * x * x)) / (x * mp.sqrt(mp.pi))


def erfcinv(q):
    return mp.erfinv(1 - q) if q > 1e-3 else mp.findroot(lambda x: mp.log(mp.erfc(x) / q), mp.sqrt(-mp.log(q)))


def log_ndtr(x):
    return mp.log(erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2 if x < 0 else mp.log1p(-mp.ncdf(-x))


# Each function's oracle, and the intervals to draw from. "tiny" and "huge" reach to the ends of the dtype's exponents.
CASES = {
    "erfcx": (erfcx, [(-27, 0), (-1, 1), (0, 12), "tiny", "huge"]),
    "ndtr": (mp.ncdf, [(-39, -37), (-37, -8), (-15, -12), (-8, 9), (-1, 1), "tiny"]),
    "log_ndtr": (log_ndtr, [(-1e9, 0), (-40, 39), (-8, 8), (-1, 1)]),
    "erfinv": (mp.erfinv, [(-1, 1), (0.998, 1), "tiny"]),
    "erfcinv": (erfcinv, [(0, 2), (0, 0.002), "tiny"]),
    "ndtri": (lambda p: -mp.sqrt(2) * erfcinv(2 * p), [(0, 1), (0.4999, 0.5001), (0.999, 1), "tiny"]),
    "logit": (lambda p: mp.log(p / (1 - p)), [(0, 1), (0.4999, 0.5001), (0.999, 1), "tiny"]),
    "log_expit": (lambda x: -mp.log1p(mp.exp(-x)), [(-750, 750), (-20, 20), (-1, 1)]),
    "gammaln": (mp.loggamma, [(0, 0.6), (0.5, 3), (0.999, 1.001), (1.999, 2.001), (3, 12), "tiny", "huge"]),
}


def drawn(intervals, dtype, count=40):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    exponents = {"tiny": (info.minexp - info.nmant, -1), "huge": (0, info.maxexp)}
    parts = [
        2 ** random.uniform(*exponents[x], count) if x in exponents else random.uniform(*x, count) for x in intervals
    ]
    return np.concatenate(parts).astype(dtype)


def assert_within_the_bound(name, x, oracle, size=None):
    """The error is in ULP of the result, or of `size` if that is larger."""
    with mp.workprec(100):
        truth = [oracle(mp.mpf(float(each))) for each in x]
        rounded = np.array(list(map(float, truth))).astype(x.dtype)
        units, is_finite = ulp(np.maximum(abs(rounded), 0 if size is None else size)), np.isfinite(rounded)
        for processor in TARGETS.values():
            result = run(getattr(special, name), processor, x)
            errors = np.array(
                [float(abs(a - b) / c) for a, b, c in zip(result.tolist(), truth, units.tolist(), strict=True)]
            )
            np.testing.assert_array_equal(result[~is_finite], rounded[~is_finite])
            assert (errors[is_finite] <= ULP_BOUND).all(), x[is_finite][errors[is_finite].argmax()]


@each_dtype
@pytest.mark.parametrize("name", CASES)
def test_the_error_is_within_the_bound(name, dtype):
    oracle, intervals = CASES[name]
    assert_within_the_bound(name, drawn(intervals, dtype), oracle)


@each_dtype
def test_gammaln_below_zero_is_accurate_relative_to_its_terms(dtype):
    x = -drawn([(0, 5), (2.4, 2.8), (2.999, 3.001), (5, 200), "tiny"], dtype)
    size = np.array([max(2, float(mp.loggamma(1 - float(each)))) for each in x], dtype)
    assert_within_the_bound("gammaln", x, lambda each: mp.loggamma(each).real, size)
