"""Every elementwise ufunc, cast and reduction against NumPy, on each dtype's hardest values."""

import itertools
import sys

import numpy as np
import pytest
import scipy.special
from oracle import DTYPES, FLOATS, INTEGERS, agrees, assert_same, check, normal, quietly

import fusewright as fw
from fusewright.frontends.numpy.elementwise import op_for
from fusewright.ops.registry import OPS

UFUNCS = sorted(
    {each for each in vars(np).values() if isinstance(each, np.ufunc) and each.signature is None} - {np.isnat},
    key=lambda ufunc: ufunc.__name__,
)
APPROXIMATE = """exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 power float_power cbrt hypot sin cos tan
    arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh"""
EITHER_ZERO = (np.maximum, np.minimum, np.fmax, np.fmin)  # NumPy's own choice depends on the position


def hard_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        numbers = [0, 1, 2, 3, 7, 8, 15, 31, 32, 63, 64, 100, -1, -2, -7, -100, info.min + 1, info.max - 1]
        return np.array([info.min, info.max, *(each for each in numbers if each >= info.min)], dtype)
    info = np.finfo(dtype)
    numbers = [
        0,
        info.smallest_subnormal,
        info.smallest_normal,
        0.1,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        7.25,
        1000,
        info.max,
        np.inf,
    ]
    return np.array([*numbers, *(-float(each) for each in numbers), np.nan], dtype)


def all_pairs(first, second):
    return tuple(grid.ravel() for grid in np.meshgrid(hard_values(first), hard_values(second)))


def accepts(function, *operands):
    try:
        quietly(function, *operands)
    except TypeError:
        return False
    return True


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_ufunc_on_every_dtype(ufunc):
    cases = [(hard_values(each),) if ufunc.nin == 1 else all_pairs(each, each) for each in DTYPES]
    if ufunc is np.ldexp:
        exponents = np.array([0, 1, -1, 30, -140, -1022, -1075, 1024, 2098, -2099, 2**31 - 1, -(2**31)])
        cases += [(hard_values(each)[:, None], exponents.astype(kind)) for each in FLOATS for kind in "il"]
    if ufunc is np.reciprocal:  # C leaves the integer for 1 / 0 open, and on AArch64 NumPy's own loops disagree
        cases = [(x[x != 0] if x.dtype.kind in "biu" else x,) for (x,) in cases]
    if ufunc is np.frexp and sys.platform == "win32":  # C leaves the exponent of inf and NaN open; there it is -1
        cases = [(x[np.isfinite(x)],) for (x,) in cases]
    if ufunc is np.power:
        cases = [(base, abs(power.clip(-127) if power.dtype.kind == "i" else power)) for base, power in cases] + cases[
            -3:
        ]
    valid = [case for case in cases if accepts(ufunc, *case)]
    tolerance = 6 * (ufunc.__name__ in APPROXIMATE.split())
    jitted = fw.jit(lambda cases: [ufunc(*case) for case in cases])
    agrees(jitted, valid, tolerance=tolerance, signed_zeros=ufunc not in EITHER_ZERO)
    for case in cases:
        if not accepts(ufunc, *case):
            agrees(jitted, [case])


@pytest.mark.parametrize("ufunc", [np.add, np.less, np.equal, np.floor_divide], ids=lambda ufunc: ufunc.__name__)
def test_mixed_dtypes(ufunc):
    pairs = itertools.permutations(["bool", "int8", "uint8", "int64", "uint64", "float16", "float32"], 2)
    check(lambda cases: [ufunc(*case) for case in cases], [all_pairs(*pair) for pair in pairs])


@pytest.mark.parametrize("source", DTYPES)
def test_casts(source, each_width):
    values = hard_values(source)
    in_range = values[(values >= 0) & (values < 127)] if values.dtype.kind == "f" else values
    check(
        lambda x, y: [x.astype(each) for each in ("bool", *FLOATS)] + [y.astype(each) for each in INTEGERS],
        values,
        in_range,
    )


def test_every_float16_converts_and_every_tie_rounds_to_even():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)]).astype(np.float64)
    ties = np.concatenate([(finite[1:] + finite[:-1]) / 2, [65520.0]])
    near = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    check(
        lambda h, x: (h.astype("f4"), np.spacing(h), h.round(1), x.astype("f2"), x.astype("f4").astype("f2")),
        halves,
        near,
    )


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64"])
def test_the_integer_reciprocal_of_zero_is_what_numpy_gives_for_one_element(dtype):
    check(np.reciprocal, np.zeros(1, dtype))


def test_casting_what_does_not_fit_gives_some_value():
    results = fw.jit(lambda x: [x.astype(each) for each in INTEGERS])(np.array([np.nan, np.inf, -1e300, 3.7] * 9))
    assert [result[3::4].tolist() for result in results] == [[3] * 9] * len(INTEGERS)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "float32", "float64"])
def test_division_of_random_values_and_by_literals(dtype):
    bits = np.random.default_rng(0).integers(0, 256, (2, 4000 * np.dtype(dtype).itemsize), np.uint8)
    a, b = bits.view(dtype)
    check(lambda a, b: (divmod(a, b), np.fmod(a, b), a // 7, a % 24, a // 0, a % 1, 100 // b), a, b)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 300,
        lambda x: x + -1,
        lambda x: (x < 300, x == -1, x <= -(2**70)) if x.dtype != bool else x,
        lambda x: (x**2, x**1, x**0),
        lambda x: x**-1,
        lambda x: ((root := np.power(x, 0.5)).dtype, root.astype(np.float32)),  # NumPy 2.0's can be a ULP off
        lambda x: np.where(x > 1, x, 300),
        lambda x: np.where(x, 1, 2.5),
        lambda x: np.where(x > 1, x, 2**63),
        lambda x: (np.clip(x, -300, 300), x.clip(0.0, 1.5), np.clip(x, None, 1) + 0),
        lambda x: np.clip(x, 300, 400),
        lambda x: np.add(x, 1, dtype=np.float32),
        lambda x: np.multiply(x, 1.5, dtype=np.int32),
        lambda x: x * [2],
        lambda x: x + "text",
        lambda x: x + None,
    ],
)
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int64", "float32"])
def test_literals_promote_and_fail_as_in_numpy(function, dtype):
    agrees(fw.jit(function), hard_values(dtype))


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float32"])
def test_the_power_operators_shortcuts(dtype):
    check(lambda x: (x**0.5, x**2.0, x ** np.float64(2), x ** np.int64(1)), hard_values(dtype), tolerance=2)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_half_power_is_a_root_only_where_numpys_is(dtype):
    def roots(x):
        y = x.copy()
        y **= 0.5
        return np.power(x, 0.5), x**0.5, y

    check(roots, np.array([-np.inf, -0.0, 4] * 9, dtype))


def test_f9_weak_and_strong_scalars():
    small, single = np.ones(3, np.int8), np.ones(3, np.float32)
    results = fw.jit(lambda i, f, s: (i + 1, i + 1.0, f + 1.0, f + s, i.sum()))(small, single, np.float64(1))
    assert [each.dtype.name for each in results] == ["int8", "float64", "float32", "float64", "int64"]


def test_a_negative_integer_exponent_raises_on_a_cached_call_even_if_unused():
    jitted = check(lambda a, b: (a**b, a + 1)[1], np.arange(40), np.arange(40))
    with pytest.raises(ValueError, match="negative integer powers"):
        jitted(np.arange(40), 38 - np.arange(40))


SPECIAL = [each for each in vars(scipy.special).values() if isinstance(each, np.ufunc) and op_for(each)]


@pytest.mark.parametrize("ufunc", SPECIAL, ids=lambda ufunc: ufunc.__name__)
def test_scipys_functions_have_its_values_and_its_dtypes(ufunc):
    floats = [normal(99).astype(each) for each in FLOATS]
    cases = [*floats, np.arange(-5, 5, dtype=np.int8), np.arange(-5, 5, dtype=np.int16), np.array([False, True])]
    check(lambda cases: [ufunc(*[x] * ufunc.nin) for x in cases], cases, tolerance=16)


def test_scipys_error_functions_and_sigmoid_are_compiled():
    assert {scipy.special.erf, scipy.special.erfc, scipy.special.expit} <= set(SPECIAL)


@pytest.mark.filterwarnings("ignore::fusewright.FallbackWarning")
def test_scipy_computes_what_no_op_of_ours_means(monkeypatch):
    def dawsn(x):
        return x + 1

    for table in "_defined", "_forwarded":
        monkeypatch.setattr(OPS, table, dict(getattr(OPS, table)))
    fw.composite(dawsn), fw.forward(psi="exp", ndtr="exp")
    x = np.linspace(0.1, 0.9, 40)
    cases = {"dawsn": x, "psi": x, "ndtr": x, "round": np.arange(40), "erf": x + 1j}
    for name, given in cases.items():
        ufunc = getattr(scipy.special, name)
        assert_same(fw.jit(lambda x, ufunc=ufunc: ufunc(x))(given), ufunc(given), tolerance=8 * (name == "ndtr"))


def test_fastmath_contracts_and_the_default_does_not():
    def gap(a, b):
        return a * a - b * b

    a = normal(67)
    assert not check(gap, a, a.copy())(a, a.copy()).any()
    assert "fma" in fw.jit(gap, fastmath=True).explain(a, a.copy()).kernels[0].ops
    assert_same(fw.jit(gap, fastmath=True)(a, 2 * a), gap(a, 2 * a), tolerance=4)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_floats_become_int64_on_both_sides_of_int32s_range(each_width, dtype):
    edges = np.array([2**31 - 0.5, 2**31, -(2**31) - 0.5, -(2**31) - 1, 2**62, -1.9], dtype)
    check(lambda x: x.astype(np.int64), np.concatenate([np.linspace(-9, 9, 64, dtype=dtype), np.repeat(edges, 33)]))
