"""What is left to NumPy: the same result, from one run of the body, with one warning if nothing is compiled."""

import datetime
import hashlib
import inspect
import json
import math
import statistics
import warnings

import numpy as np
import pytest
import scipy.interpolate
import scipy.linalg
import scipy.ndimage
import scipy.optimize
import scipy.sparse
import scipy.special
from oracle import agrees_in_effect, assert_same

import fusewright as fw

MASKED, IDENTITY = np.ma.masked_less(np.arange(4.0), 1), scipy.sparse.eye(4).tocsr()


def ramp(length=4):
    return np.arange(1.0, length + 1)


def each_of(name, /, **cases):
    return pytest.mark.parametrize(name, cases.values(), ids=cases)


@pytest.fixture
def told():
    """Every warning, with none dropped as a repeat."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(place for place, line in enumerate(lines) if text in line)


def assert_told_once(told, line, reason):
    assert [(each.category, each.filename, each.lineno) for each in told] == [(fw.FallbackWarning, __file__, line)]
    assert f"{__file__}:{line}" in str(told[0].message)
    assert reason in str(told[0].message)


def amid_writes(operation, runs):
    def function(x):
        runs.append(None)
        x += 1
        result = operation(x)
        x *= 2
        return result

    return function


REFUSED = {
    "scipy": (lambda x: scipy.special.factorial(x), "scipy.special.factorial"),
    "scipy_output": (lambda x: scipy.ndimage.uniform_filter(x, 3, output=x), "scipy.ndimage.uniform_filter"),
    "sparse_operand": (lambda x: IDENTITY @ x, "scipy.sparse"),
    "sparse_constructor": (lambda x: scipy.sparse.csr_array(x[None]).toarray(), "scipy.sparse"),
    "masked_operand": (lambda x: (x + MASKED).sum(), "masked array"),
    "strings": (lambda x: np.where(x, "a", "b"), "dtype"),
    "objects": (lambda x: x.astype(object) * 2, "dtype object"),
    "vectorize": (lambda x: np.vectorize(math.sin)(x), "vectorize"),
    "frompyfunc": (lambda x: np.frompyfunc(math.sin, 1, 1)(x), "vectorize"),
}
HAS_LONG_DOUBLE = np.dtype(np.longdouble) != np.float64
if HAS_LONG_DOUBLE:
    REFUSED["longdouble"] = (lambda x: x.astype(np.longdouble) * 2, "dtype")

BREAKS = {
    "shuffle": (lambda x: np.random.default_rng(0).shuffle(x), "the call to numpy.random.Generator.shuffle"),
    "apply_along_axis": (lambda x: np.apply_along_axis(lambda row: row, 0, x), "a function as an argument"),
    "unique": (lambda x: np.unique(x), "np.unique"),
    "tobytes": (lambda x: x.tobytes(), ".tobytes"),
}


@each_of("case", **REFUSED, **BREAKS)
def test_with_nothing_compiled_there_is_one_warning(case, told):
    operation, reason = case
    jitted = fw.jit(operation)
    jitted(ramp())
    assert_told_once(told, operation.__code__.co_firstlineno, reason)
    for _ in range(2):
        jitted(ramp())
    assert len(told) == 1


@pytest.mark.parametrize("strict", [False, True])
@each_of("case", **REFUSED, **BREAKS)
def test_with_something_compiled_there_is_none(case, strict, told):
    runs = []
    jitted = fw.jit(amid_writes(case[0], runs), strict=strict)
    for _ in range(3):
        jitted(ramp())
    assert len(runs) == 3 and not told
    agrees_in_effect(jitted, lambda: (ramp(),))


@each_of("case", **REFUSED)
def test_strict_raises_and_explain_says_why(case):
    operation, _ = case
    where = f"{__file__}:{operation.__code__.co_firstlineno}"
    strict = fw.jit(operation, strict=True)
    for _ in range(2):
        with pytest.raises(fw.UnsupportedError) as caught:
            strict(ramp())
        assert str(caught.value.where) == where and len(caught.traceback) <= 5 and not caught.value.__context__
    x = ramp()
    assert where in fw.jit(operation).explain(x).fallback
    assert_same(x, ramp())


def test_strict_never_tires_of_raising():
    strict = fw.jit(REFUSED["scipy"][0], strict=True)
    for _ in range(100):
        with pytest.raises(fw.UnsupportedError):
            strict(ramp())


@each_of("case", **BREAKS)
def test_strict_only_warns_of_graph_breaks(case, told):
    operation, reason = case
    agrees_in_effect(jitted := fw.jit(operation, strict=True), lambda: (ramp(),))
    assert reason in jitted.explain(ramp()).fallback


def generator(x):
    yield x * 2


async def coroutine(x):
    return x * 2


@each_of("function", generator=generator, coroutine=coroutine)
def test_a_function_that_is_suspended(function, told):
    jitted = fw.jit(function)
    for _ in range(2):
        jitted(ramp()).close()
    assert_told_once(told, function.__code__.co_firstlineno, "a generator or a coroutine")
    with pytest.raises(fw.UnsupportedError, match="a generator"), warnings.catch_warnings(action="ignore"):
        fw.jit(function, strict=True)(ramp())


def views(x):
    print(x.shape, end="")
    try:
        return x.T[::2]
    finally:
        json.dumps([1])


@pytest.mark.parametrize("strict", [False, True])
@each_of(
    "function", views=views, python=lambda x: f"{statistics.mean([1, 2])}", library=lambda x: scipy.special.comb(5, 2)
)
def test_without_array_work_nothing_is_said(function, strict, told):
    assert_same(fw.jit(function, strict=strict)(ramp()), function(ramp()))
    assert not told


def test_a_call_that_raises_is_not_judged(told):
    @fw.jit(strict=True)
    def function(x):
        scipy.linalg.inv(x)
        return x * 2

    with pytest.raises(np.linalg.LinAlgError):
        function(np.zeros((2, 2)))
    assert_same(function(np.eye(2)), np.eye(2) * 2)


def test_a_recursive_call_is_judged_as_a_whole(told):
    @fw.jit(strict=True)
    def in_steps(x, depth):
        if not depth:
            return scipy.special.factorial(x)
        y = in_steps(x, depth - 1)
        return y * 2

    assert_same(in_steps(ramp(), 2), scipy.special.factorial(ramp()) * 4)


def test_an_except_clause_cannot_hide_a_strict_refusal():
    @fw.jit(strict=True)
    def function(x):
        try:
            return scipy.special.factorial(x)
        except Exception:
            return x

    with pytest.raises(fw.UnsupportedError, match="factorial"):
        function(ramp())


@each_of(
    "function",
    scipy_ufunc=lambda x: scipy.special.expit(x * 2) + 1,
    scipy_without_arrays=lambda x: x * scipy.special.comb(5, 2),
    scipy_calling_back=lambda x: scipy.optimize.brentq(lambda shift: (x - shift).sum(), -9, 9),
    library_routine=lambda x: np.sort(-x) + 1,
    graph_break=lambda x: x * 2 if x.sum() > 0 else x,
    flags=lambda x: (x * 2).flags.c_contiguous,
)
def test_what_is_no_fallback(function, told):
    jitted = fw.jit(function, strict=True)
    for _ in range(2):
        assert_same(jitted(ramp()), function(ramp()), tolerance=8)
    assert not told


@pytest.mark.filterwarnings("ignore::fusewright.FallbackWarning")
@each_of(
    "operation",
    json=lambda x: json.dumps({"loss": x.sum()}),
    timedelta=lambda x: datetime.timedelta(seconds=x.sum()),
    statistics=lambda x: statistics.mean(x),
    hashlib=lambda x: hashlib.sha256(x * 2).hexdigest(),
    bytes=lambda x: bytes(x * 2),
    memoryview=lambda x: memoryview(x * 2)[0],
    frombuffer=lambda x: np.frombuffer(x * 2),
    from_dlpack=lambda x: np.from_dlpack(x * 2),
)
def test_code_that_takes_only_real_arrays_and_numbers(operation):
    jitted = fw.jit(amid_writes(operation, []))
    for _ in range(2):
        agrees_in_effect(jitted, lambda: (ramp(),))


def test_a_librarys_callable_object(told):
    spline = scipy.interpolate.CubicSpline(ramp(), ramp() ** 2)

    @fw.jit
    def function(x):
        return spline(x)

    for _ in range(2):
        assert_same(function(ramp()), spline(ramp()))
    assert_told_once(told, line_of(function, "spline("), "CubicSpline")


@pytest.mark.filterwarnings("ignore::fusewright.FallbackWarning")
@each_of(
    "function",
    base=lambda x: x[1:].base,
    asarray=lambda x: (x.flat[0], np.asarray(x)),
    out=lambda x: (x.flat[0], np.add(x, 1, out=x)),
    # From Python 3.12, compiled code takes a proxy by the buffer protocol, and so returns a view of the array.
    overwritten=lambda x: scipy.linalg.blas.daxpy(x * 2, x)[:],
)
def test_an_array_is_still_itself_after_a_fallback(function):
    agrees_in_effect(fw.jit(function), lambda: (ramp(),))


# Kinds of argument


@each_of(
    "case",
    masked=(MASKED, "masked array"),
    **{"longdouble": (ramp().astype(np.longdouble), "an array of")} if HAS_LONG_DOUBLE else {},
    objects=(ramp().astype(object), "of object"),
    durations=(np.arange(4).astype("m8[s]"), "timedelta64"),
)
def test_one_kind_of_argument_falls_back_and_another_still_compiles(case, told):
    (argument, reason), jitted = case, fw.jit(lambda x: (x + x).max())
    for x in (argument, ramp()) * 2:
        assert_same(jitted(x), jitted.__wrapped__(x))
    assert jitted.explain(ramp()).kernels and jitted.cache_info().hits
    assert_told_once(told, jitted.__wrapped__.__code__.co_firstlineno, reason)


def in_one_segment(target, source):
    target += source * 2


def in_two_segments(target, source):
    target += source
    print(end="")
    target -= source


@pytest.mark.parametrize("calls_before", [1, 40])
@each_of("function", one=in_one_segment, two=in_two_segments)
@pytest.mark.parametrize("reason", ["object", "masked", "overlaps", "errstate"])
def test_a_later_call_that_compiles_nothing_says_so(function, reason, calls_before, told):
    def call(jitted, reason=None):
        x = ramp(50_000)
        source = {"object": x.astype(object), "masked": np.ma.array(x), "overlaps": x}.get(reason, x * 1)[1:]
        with np.errstate(all="raise" if reason == "errstate" else "warn"):
            jitted(x.astype(source.dtype, copy=False)[:-1], source)

    lenient, strict = fw.jit(function), fw.jit(function, strict=True)
    for _ in range(calls_before):
        call(lenient), call(strict)
    assert not told
    for _ in range(12):
        call(lenient, reason)
        assert [reason in str(each.message) for each in told] == [True]
        with pytest.raises(fw.UnsupportedError, match=reason):
            call(strict, reason)
        call(lenient), call(strict)


def test_a_fallback_inside_a_container_does_not_hold_for_other_contents(told):
    jitted = fw.jit(lambda batch: batch["x"] * 2)
    jitted({"x": MASKED})
    assert_same(jitted({"x": ramp()}), ramp() * 2)
    assert jitted.cache_info().compiles == 1


def test_strings_of_several_lengths_are_one_cause(told):
    jitted = fw.jit(lambda names: names == "a")
    for length in (1, 2, 3):
        jitted(np.array(["a" * length]))
    assert len(told) == 1


def test_arguments_that_overlap_in_part(told):
    @fw.jit
    def function(target, source):
        target += source

    for _ in range(2):
        function((x := ramp())[1:], x[:-1])
        assert x.tolist() == [1, 3, 5, 7]
    assert [each.category for each in told] == [fw.FallbackWarning]
    assert function.explain(x[1:], x[:-1]).fallback
    assert not function.explain(x[1:], ramp(3)).fallback


# np.errstate


def test_errstate_set_to_raise_around_the_call(told):
    jitted = fw.jit(lambda x: 1 / (x - 1))
    jitted(ramp())
    with np.errstate(divide="raise"):
        for _ in range(2):
            with pytest.raises(FloatingPointError):
                jitted(ramp())
        assert "errstate" in jitted.explain(ramp()).fallback
        jitted(ramp() + 1)
    assert_told_once(told, jitted.__wrapped__.__code__.co_firstlineno, "errstate")
    hits = jitted.cache_info().hits
    jitted(ramp())
    assert jitted.cache_info().hits == hits + 1


def test_errstate_set_to_raise_inside_holds_for_its_block_alone(told):
    @fw.jit
    def function(x):
        with np.errstate(divide="ignore"):
            inverse = 1 / (x - 2)
        try:
            with np.errstate(divide="raise"):
                return inverse + 1 / (x - 1)
        except FloatingPointError:
            return inverse

    for x in (ramp(), ramp() + 1, ramp()):
        assert_same(function(x), function.__wrapped__(x))
    assert not told and "errstate set to raise" in repr(function.explain(ramp()))


def test_errstate_set_to_ignore_silences_a_library_call(told):
    @fw.jit
    def function(x):
        with np.errstate(over="ignore"):
            return np.linalg.det(x)

    for _ in range(2):
        assert function(np.eye(3) * 1e200) == np.inf
    assert not told


# Where tracing cannot pay


def test_a_loop_over_single_elements_that_stays_in_python(told):
    @fw.jit
    def function(x):
        total = 0
        for place in range(len(x)):
            item = x[place] * 2
            total += float(repr(float(item)))
        return total

    for _ in range(2):
        assert function(ramp(12_000)) == 12_000 * 12_001
    assert_told_once(told, line_of(function, "repr("), "a call of repr")


def test_a_branch_on_small_arrays_is_not_traced_again(told):
    def function(x):
        while x.max() > 1e-6:
            x = x * 0.5
        return x

    lenient, strict = fw.jit(function), fw.jit(function, strict=True)
    for _ in range(40):
        assert_same((lenient(ramp()), strict(ramp())), (function(ramp()),) * 2)
    assert lenient.cache_info().traces <= 2 and strict.cache_info().traces == 1 and not told


@pytest.mark.parametrize("first", ["frame", "other labels", "dtype"])
def test_a_call_that_fell_back_does_not_keep_later_ones_in_python(first):
    pd, x = pytest.importorskip("pandas"), np.arange(50_000.0)
    function, refused, taken = {
        "frame": (lambda given: np.sin(given["x"]) * 2, {"x": pd.DataFrame({"a": x})}, {"x": x}),
        "other labels": (lambda s: s[0] * s[1] + 1, [pd.Series(x), pd.Series(x, x + 1)], [pd.Series(x)] * 2),
        "dtype": (lambda y: np.round(y, 30 if y.dtype == np.float32 else 3), x.astype(np.float32), x),
    }[first]
    jitted = fw.jit(function)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(12):
            jitted(refused)
        before = jitted.cache_info().compiles
        for _ in range(2):
            np.testing.assert_allclose(jitted(taken), function(taken))
    assert jitted.cache_info().compiles > before
