"""Each function and each kind of subscript that a nest knows, against NumPy."""

import math

import numpy as np
import pytest
from nests import check, counted
from sources import executed

import fusewright as fw

EXPRESSIONS = """
np.cumsum(v)
v.cumprod()
np.cumsum(v > 2)
np.append(v, i)
np.append(v[:i % 3], v)
np.concatenate([v, m[0] * 0.5, [1, 2]])
np.count_nonzero(m > i % 5)
np.trace(m)
np.diag(v)
np.diag(m) + 1
np.polyval(v[:3], i / 4)
np.interp(i / 8 - 3, knots, knots[::-1])
np.sort(v)
np.sort(v[: i % 7])
np.median(m[:3, 1:4])
np.median(v[: 1 + i % 6])
m.reshape(-1) * 2
m.reshape(len(v), -1)[1].copy()
v.reshape(-1, 1) * v
m.T.flatten()
m[:, 1].ravel()
np.nonzero(v > i % 4)[0] + 0
np.where(v % 2 == i % 2)[0].copy()
v[v > i % 6]
m[m[:, 0] > i % 6]
m[[i % 3, -1]]
m[:, [2, i % 2]]
m[1, order]
m[order, 2]
v[i % 2 :: i % 3 + 1].copy()
m[::2, i % 2 :: i % 3 + 1] * 1
v[::-1] + v[i % 3]
np.roll(v, i)
np.diff(v)
np.where(v > 2, v, i % 9)
np.clip(v, 1, i % 5)
m.sum(axis=0) - m.max(axis=0)
np.argmax(v * (i % 2)) + np.argmin(m[1])
np.searchsorted(knots, i / 9)
np.outer(v, v[:2]) @ v[:2]
len([x + i for x in v if x > i % 3])
np.array([x * 0.5 for x in range(i % 9)])
sum(k * k for k in range(i % 7) if k != 2)
v[i % 3].item() + math.log(i + 1, 2)
divmod(i - 90, 7), round(i / 2), math.gcd(i, 12)
""".strip().splitlines()

STATEMENTS = """
v[v > i % 7] = i % 5
m[m < i % 4] = 1
v[v > 2] -= 1
m[[i % 3, 3]] = m[[3, i % 3]]
m[:, [0, i % 3]] = m[:, [i % 3, 0]]
v[order] = v + 0
m[order[:2], 1] = i % 5
v[i % 2 :: i % 3 + 1] = i % 9
m.reshape(-1)[i % 16] = i % 7; v[0] = m[1, 1]
m.ravel()[1:] = m.ravel()[:-1]
m[i % 4] = np.cumsum(m[(i + 1) % 4]) % 7
""".strip().splitlines()

TEMPLATE = """
def program(v, m, order, knots, turns):
    result = None
    for i in range(turns):
        {}
    return result
"""


def arguments(dtype, size, turns):
    rng = np.random.default_rng(turns)
    v, m = rng.integers(1, 8, size).astype(dtype), rng.integers(0, 8, (size, size)).astype(dtype)
    return v, m, rng.integers(-size, size, size), np.linspace(0, 20, 50), turns


@pytest.mark.parametrize(("dtype", "size"), [(np.float64, 40), (np.int32, 6), (np.float32, 6)])
@pytest.mark.parametrize("body", [*(f"result = {each}" for each in EXPRESSIONS), *STATEMENTS])
def test_in_a_loop(body, dtype, size):
    program = executed(TEMPLATE.format(body), np=np, math=math)["program"]
    jitted = check(program, lambda: arguments(dtype, size, 3001))
    for turns in range(3002, 3006):
        ours, theirs = (arguments(dtype, size, turns) for _ in range(2))
        np.testing.assert_equal((jitted(*ours), ours), (program(*theirs), theirs))


DRAWS = ["random()", "uniform(-1,2)", "normal(1,2)", "standard_normal()", "exponential(2)"]
NEW_DRAWS = [
    "integers(1,7)",
    "integers(0,2**40)",
    "poisson(3)",
    "gamma(2,3)",
    "beta(1,2)",
    "standard_t(3)",
    "chisquare(2)",
    "laplace(0,1)",
]


@pytest.mark.parametrize("size", ["", "size=3", "size=i%50", "size=(7,i%9)"])
@pytest.mark.parametrize(
    ("kind", "call"),
    [
        *((np.random.default_rng, x) for x in (*DRAWS, *NEW_DRAWS)),
        *((np.random.RandomState, x) for x in (*DRAWS, "randint(1,7)")),
    ],
)
def test_draws_are_numpys_own(kind, call, size):
    call = call[:-1] + ("" if call.endswith("()") else ",") + size + ")"
    text = f"def program(rng):\n for i in range(1001):\n  drawn = rng.{call}\n return drawn"
    check(executed(text)["program"], lambda: [kind(3)])


def test_the_global_generator_keeps_its_spare_normal():
    def walk(path):
        np.random.seed(4)
        for i in range(1, len(path)):
            path[i] = path[i - 1] + np.random.randn(2) * np.random.randn() + np.random.rand()
        return np.random.randn()

    check(walk, lambda: [np.zeros((1000, 2))])


@pytest.mark.parametrize("count", [1, 2, 3, 7, 9, 16, 25, 36])
def test_a_sorting_network_of_each_size(count):
    program = executed(f"def program(m):\n for row in m:\n  row[:{count}] = np.sort(row[:{count}])", np=np)["program"]
    check(program, lambda: [np.random.default_rng(count).integers(0, 30, (3000, 40))])


def test_a_nan_is_left_to_numpy():
    def medians(x, result):
        for i in range(len(result)):
            result[i] = np.median(x[i : i + 5])

    check(medians, lambda: (np.where(np.arange(3005) == 700, np.nan, np.sin(np.arange(3005))), np.zeros(3000)), False)


def determinants(stack):
    found = np.zeros(len(stack))
    for i in range(len(stack)):
        found[i] = np.linalg.det(stack[i])
    return found


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_determinants(size):
    stack, jitted = np.random.default_rng(0).standard_normal((500, size, size)), fw.jit(determinants)
    with counted() as counts:
        np.testing.assert_allclose(jitted(stack), determinants(stack), rtol=1e-11)
    assert (counts.entries, counts.resumptions) == (1, 0)
    stack[100, -1], stack[200, 0, 0] = 0, np.nan
    stack[300] = np.diag([1e200, 1e200, 1e-200, 1e-200, 1, 1][:size])
    stack[400] = np.diag([1e-200, 1e-200, 1e200, 1e200, 1, 1][:size])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(jitted(stack), determinants(stack), rtol=1e-11)


def test_a_singular_matrix_raises():
    def inverses(stack):
        for i in range(len(stack)):
            stack[i] = np.linalg.inv(stack[i]) + np.linalg.solve(stack[i], stack[i])

    def arguments():
        stack = np.tile(np.diag([2.0, 4.0]), (500, 1, 1))
        stack[300] = [[1, 2], [2, 4]]
        return (stack,)

    check(inverses, arguments, stays_native=False)
