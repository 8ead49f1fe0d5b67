"""Searches among sorted points give NumPy's very answers, on the points themselves too."""

import numpy as np
import pytest
from oracle import agrees, check, check_effects, normal

import fusewright as fw

ODD = [0.0, -0.0, np.inf, -np.inf, np.nan]


def around(points):
    """Each point, the floats on both sides of it, and some others."""
    near = [np.nextafter(points, side) for side in (-np.inf, np.inf)]
    return np.concatenate([points, *near, np.array(ODD, points.dtype), 3 * normal(20, dtype=points.dtype)])


def searches(points, values):
    return np.searchsorted(points, values), points.searchsorted(values, side="right")


def test_searchsorted_of_floats():
    points = np.sort([*ODD, *ODD, *normal(21)])
    jitted = check(searches, points, around(points))
    assert "bisection" in str(jitted.explain(points, around(points))).lower()
    for length in 30, 17:
        agrees(jitted, points[-length:], around(points)[length:])
    assert jitted.cache_info().traces == 1
    for length in 0, 1, 2, 16:
        agrees(jitted, points[:length], around(points))


@pytest.mark.parametrize(("first", "second"), [("i1", "i1"), ("u8", "u8"), ("i8", "f4"), ("u1", "i2")])
def test_searchsorted_at_the_ends_of_integer_dtypes(first, second):
    limits = np.iinfo(first)
    points = np.array([limits.min, 1, 1, 7, limits.max], first)
    check(searches, points, np.stack([points, points - 1, points + 1]).astype(second).T)


def test_digitize():
    bins = np.array([-1, 0, 0, 0.5, 2], np.float32)
    jitted = check(lambda x, bins: (np.digitize(x, bins), np.digitize(x, bins, right=True)), around(bins), bins)
    for others in bins[::-1].copy(), bins * 0, np.roll(bins, 1):
        agrees(jitted, around(bins), others)


def test_interp():
    def function(x, xp, fp):
        return np.interp(x, xp, fp), np.interp(x, xp, fp, -7, right=0.5)

    xp = np.array([-2, -1, -1, 0, 0.3, 0.7, 1, 2, 2.5])
    jitted = check(function, around(xp), xp, normal(9), tolerance=2)
    agrees(jitted, around(xp), xp, np.array([np.inf, np.inf, 1, -np.inf, 2, np.nan, 1, 1, np.inf]), tolerance=2)
    agrees(jitted, around(xp), np.array([-np.inf, *xp[1:-1], np.inf]), normal(9), tolerance=2)
    agrees(jitted, around(xp), xp, normal(8))
    check(lambda x: np.interp(x, [0, 3, 4], [1, 0, 5]), np.arange(-2, 10).reshape(3, 4).T, tolerance=2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_histogram(dtype):
    x = around(np.linspace(-0.7, 1.9, 14).astype(dtype))
    check(lambda x: np.histogram(x, 13, (-0.7, 1.9)), x)
    jitted = check(lambda x: np.histogram(x, bins=13), x[(x >= -0.7) & (x <= 1.9)])
    for others in x, np.ones(40, dtype), x[:3], x[:0]:
        agrees(jitted, others)


def test_in_a_loop_that_writes_its_argument():
    def function(x, points):
        for turn in range(6):
            x[:] = np.interp(x, points, points[::-1]) + np.searchsorted(points, x) / 8 + np.histogram(x, 3)[0][turn % 3]
            points += 0.25

    check_effects(function, lambda: (normal(3, 21), np.linspace(-2, 40, 19)), tolerance=64)


def test_other_forms_are_numpys():
    def function(x):
        counts = np.histogram(x, 5, weights=x), np.histogram(x, [0, 1, 2]), np.histogram(x, "auto")
        return np.searchsorted(x, x, sorter=np.argsort(x)), np.interp(x, [0, 1], [2, 3], period=2), counts

    agrees(fw.jit(function), normal(40))
