"""Work that NumPy never does is not done here either, and leaving it out changes no result."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
from oracle import agrees, assert_same, normal, quietly

import fusewright as fw
from fusewright.kernel.loops import loops_in
from fusewright.targets.cpu.codegen.skipping import skippable_arms

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it asks the system which pages were touched")


def touched_share(array):
    """Of its whole pages: those that have been read or written."""
    start = -array.ctypes.data % mmap.PAGESIZE
    pages = np.zeros((array.nbytes - start) // mmap.PAGESIZE, np.uint8)
    places = array.ctypes.data + start, len(pages) * mmap.PAGESIZE, pages.ctypes.data
    assert ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, places)) == 0
    return (pages & 1).mean()


def searches(mask, axis):
    return mask.any(axis), mask.argmax(axis), (~mask).all(axis), np.count_nonzero(mask, axis, keepdims=True)


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("name", ["any", "all", "argmax", "argmin", "sum"])
def test_a_search_finds_the_first_hit_wherever_it_is(name, axis):
    jitted, rng = fw.jit(lambda mask: getattr(mask, name)(axis), strict=True), np.random.default_rng(0)
    for shape in (37, 301), (67, 64), (19, 17):
        for share in 0, 1e-4, 0.003, 0.05, 1:
            mask = rng.random(shape) < share
            for each in mask, ~mask, (mask * np.uint8(2)).view(bool):
                assert_same(jitted(each), getattr(each != 0, name)(axis))


def test_searches_that_share_a_loop_or_go_across_memory():
    jitted, rng = fw.jit(searches, strict=True), np.random.default_rng(1)
    for share in 0, 0.002, 0.5:
        mask = rng.random((70, 130)) < share
        for each in mask, mask.T, mask[::-1, 1::2]:
            agrees(jitted, each, None)
    agrees(jitted, mask, 1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_the_first_extreme_of_narrow_integers(dtype):
    jitted = fw.jit(lambda x: (x.argmax(), x.argmin(0), x.argmax(1), (x > 100).sum()), strict=True)
    for shape in (130, 201), (20, 19):
        x = np.random.default_rng(4).integers(-120, 120, shape).astype(dtype)
        agrees(jitted, x)


@on_linux
@pytest.mark.parametrize("name", ["any", "argmax", "max"])
def test_a_search_reads_nothing_far_past_its_first_hit(name):
    mask = np.frombuffer(mmap.mmap(-1, 1 << 26), bool)
    mask[70_001] = True
    assert fw.jit(lambda mask: getattr(mask, name)(), strict=True)(mask) == (70_001 if name == "argmax" else True)
    assert touched_share(mask) < 0.25


def test_zeros_are_right_at_any_size_and_large_ones_are_left_untouched():
    def framed(row, height):
        grid = np.zeros((height, len(row)))
        grid[1] = row
        return grid, np.full_like(grid, -0.0)[:2]

    jitted = fw.jit(framed, strict=True)
    for height in 30, 9000, 31:
        agrees(jitted, normal(1000), height)

    def corner(row):
        grid = np.zeros((9000, 1000))
        grid[0, : len(row)] = row
        return grid

    assert sys.platform != "linux" or touched_share(fw.jit(corner, strict=True)(normal(100))) < 0.25


def masked_formula(x, mask):
    x[mask] = np.exp(-(np.sin(x[mask]) ** 2) - np.arctan(x[mask]))
    return x


def shared_and_nested(x, mask):
    shared = np.arctan(x)
    chosen = np.where(mask, np.where(x > 0, np.arcsinh(shared), np.tan(x)), np.sinh(x))
    return chosen, np.where(mask, shared, 0), shared.max(), np.where(mask, np.log1p(x * x), 0).max()


@pytest.mark.parametrize("function", [masked_formula, shared_and_nested])
def test_either_side_of_a_where_may_be_skipped(function):
    jitted, rng = fw.jit(function, strict=True), np.random.default_rng(2)
    for size in 1, 19, 1003:
        for share in 0, 0.01, 0.5, 1:
            x, mask = normal(size), rng.random(size) < share
            assert_same(jitted(x.copy(), mask), function(x.copy(), mask), tolerance=16)


def test_a_formula_under_a_mask_is_all_in_an_arm():
    jitted = fw.jit(masked_formula, strict=True)
    jitted(normal(100), normal(100) > 0)
    ((planned,),) = jitted._dispatcher.workspace.compiler._plans.values()
    (loop,) = (loop for stage in planned.plan.stages for loop in loops_in(stage.body))
    skipped = {each.form.op.name for each, arms in skippable_arms(loop.body, ()).items() if not arms}
    assert skipped >= {"exp", "sin", "arctan"}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_of_any_two_floats(dtype):
    bits = np.random.default_rng(3).integers(0, 256, (2, 20_001 * np.dtype(dtype).itemsize), np.uint8)
    limits = np.finfo(dtype)
    corners = np.array([0, limits.smallest_subnormal, limits.tiny, 1, 3, limits.max, np.inf, np.nan], dtype)
    x, y = np.concatenate([bits.view(dtype), np.reshape(np.meshgrid(corners, corners), (2, -1))], 1)
    jitted = fw.jit(lambda x, y: (np.fmod(x, y), x % y), strict=True)
    assert_same(quietly(jitted, x, y), quietly(jitted.__wrapped__, x, y))


@pytest.mark.parametrize("dtype", ["f2", "f8", "u1", "q", "c16", "?"])
def test_each_call_on_the_fast_path_gives_a_scalar_of_its_own(dtype):
    jitted, arrays = fw.jit(lambda x: (x[1] * x[2], (x * x)[3]), strict=True), normal(60, 5) * 9
    arrays = list(abs(arrays).astype(dtype))
    assert_same([jitted(x) for x in arrays], [jitted.__wrapped__(x) for x in arrays], tolerance=4)
