"""Matrix products, library routines inside a plan, scans and complex numbers."""

import numpy as np
import pytest
from oracle import DTYPES, agrees, check, check_effects, normal

import fusewright as fw


def whole(*shape, dtype=np.float64):
    return (normal(*shape) * 2).round().astype(dtype)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float16", "float32", "float64", "complex128"])
def test_matrix_products(dtype):
    jitted = fw.jit(lambda a, b: a @ b + 0, strict=True)
    for a, b in [
        ((30, 40), (40, 50)), ((40,), (40,)), ((30, 40), (40,)), ((40,), (2, 40, 30)), ((5, 1, 20, 3), (4, 3, 3)),
        ((30, 0), (0, 20)), ((0, 30), (30, 20)), ((30, 40), (41, 50)), ((2, 3, 4), (3, 4, 5)), ((), (3,)),
    ]:  # fmt: skip
        agrees(jitted, whole(*a, dtype=dtype), whole(*b, dtype=dtype))


def test_blas_reads_views_where_they_are_and_the_work_around_it_is_fused():
    def function(x, w):
        return np.maximum(x[::2, 1:].T @ w.reshape(-1, 3), 0) * 2

    report = check(function, whole(80, 41), whole(120)).explain(whole(80, 41), whole(120))
    assert ([call.op for call in report.calls], len(report.kernels)) == (["matmul"], 1)


def test_a_product_into_one_of_its_operands():
    def function(a, b):
        a @= b
        np.matmul(a, b, out=b)

    check_effects(function, lambda: (whole(20, 20), whole(20, 20)))


@pytest.mark.parametrize(
    "routine",
    [
        np.sort, lambda x: np.argsort(x, 0), np.fft.rfft, np.linalg.inv, np.linalg.slogdet, np.median,
        lambda x: np.linalg.solve(x, x[0]), lambda x: np.linalg.eigh(x + x.T), lambda x: np.percentile(x, [10, 90], 1),
        lambda x: np.convolve(x[0], x[1, :5]), lambda x: x.sum(where=x > 0), lambda x: np.tanh(x * 1j),
    ],
)  # fmt: skip
def test_a_library_routine_runs_inside_the_plan(routine):
    jitted = check(lambda x: routine(x * 2 + 1), normal(20, 20))
    assert (jitted.cache_info().hits, len(jitted.explain(normal(20, 20)).calls)) == (1, 1)
    for x in (normal(30, 30), normal(20, 20).T, normal(5, 6)):
        agrees(jitted, x, tolerance=64)


@pytest.mark.parametrize("dtype", DTYPES)
def test_scans_have_numpys_bits(dtype, each_width):
    def function(x):
        return x.cumsum(0), np.cumsum(x, -1), x.cumprod(1), x.T.cumsum()

    jitted = fw.jit(function, strict=True)
    for shape in ((37, 41), (3, 1), (0, 4)):
        agrees(jitted, (normal(*shape) * 2).astype(np.int64 if "int" in dtype else dtype).astype(dtype))


def complex_normal(*shape, dtype=np.complex128, seed=0):
    return (normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 1)).astype(dtype)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize(
    "function",
    [
        lambda z, x: z * z[::-1] + 2j * x,
        lambda z, x: (z / (x + 3), z**2, z**3, 1 / z, -z.conj(), abs(z), z == z[0]),
        lambda z, x: np.exp(1j * x) * np.sqrt(z),
        lambda z, x: (z.real, z.imag * 2, z[0, 0].imag, z.real.T[1:], np.where(x > 0, z, 0), z.astype(bool)),
        lambda z, x: (z.sum(0), z.mean(), z.var(1), z.cumsum(1), z.round(1)),
        lambda z, x: (np.roll(z, 1, 1), np.concatenate([z, x]), z[[3, 1]], z.T.copy(), np.zeros(3, z.dtype) + x[0, 0]),
    ],
)
def test_complex_numbers_are_compiled(function, dtype, each_width):
    z = complex_normal(20, 37, dtype=dtype)
    x = normal(20, 37, dtype=z.real.dtype)
    assert check(function, z, x, tolerance=16).explain(z, x).calls == []


def test_writes_to_complex_arrays_and_their_parts():
    def function(z):
        z.imag[1:] = z.real[:-1]
        z.real *= 2
        z[::2] += 1j
        z[[1, 3]] = z[0]

    check_effects(function, lambda: (complex_normal(30),))
