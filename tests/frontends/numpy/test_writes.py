"""Writes: what they leave in memory, and how little they copy. F and R numbers are cases from CuPy and PopART."""

import tracemalloc

import numpy as np
import pytest
from oracle import against_a_guard_page, agrees_in_effect, check, check_effects, normal

import fusewright as fw


def report_of(function, make_arguments, tolerance=0):
    return check_effects(function, make_arguments, tolerance).explain(*make_arguments())


def arrays(*shapes):
    return lambda: tuple(normal(*np.atleast_1d(shape), seed=seed) for seed, shape in enumerate(shapes))


def test_f3_updates_of_two_arrays_are_one_loop_with_two_stores():
    def function(x, y):
        x += y
        y += x
        x += y

    x, y = np.arange(12).reshape(3, 4), np.ones((3, 4), int)
    (kernel,) = fw.jit(function).explain(x, y).kernels
    assert kernel.bytes_written == 2 * x.nbytes
    fw.jit(function)(x, y)
    assert (x[0].tolist(), y[0].tolist()) == ([3, 5, 7, 9], [2, 3, 4, 5])


def test_f4_an_array_and_its_own_transpose():
    def function(a):
        z = a.T
        a += z
        a += z

    a = np.array([[0, 1], [2, 3]])
    assert len(fw.jit(function).explain(a).kernels) <= 4
    fw.jit(function)(a)
    assert a.tolist() == [[0, 6], [6, 12]]


def test_f11_batch_norm_with_running_statistics():
    def batch_norm(x, gain, running_mean, running_variance):
        count = x.size // x.shape[1]
        mean = x.sum((0, 2, 3)) / count
        centred = x - mean[:, None, None]
        variance = (centred * centred).sum((0, 2, 3)) / count
        running_mean *= 0.9
        running_mean += 0.1 * mean
        running_variance[...] = 0.9 * running_variance + 0.1 * variance
        return centred * (gain / np.sqrt(variance + 1e-5))[:, None, None]

    x = normal(8, 64, 112, 112)
    report = report_of(batch_norm, lambda: (x, *arrays(64, 64, 64)()), tolerance=4096)
    assert report.temporary_bytes < x.nbytes / 100


def test_f12_the_later_of_two_overlapping_stores_counts():
    def function(a, p, q):
        a[...] = p
        a[::-1][...] = q

    a, p, q = np.zeros(3, int), np.array([1, 2, 3]), np.array([4, 5, 6])
    (kernel,) = fw.jit(function).explain(a, p, q).kernels
    assert kernel.bytes_read == q.nbytes
    fw.jit(function)(a, p, q)
    assert a.tolist() == [6, 5, 4]


def test_r12_a_series_in_place_and_a_reader_that_goes_first():
    def series(x):
        for step in (np.abs, np.abs, np.exp, np.exp, np.abs):
            step(x, out=x)

    def two_readers(x):
        before = np.maximum(x, 0)
        np.exp(x, out=x)
        return before

    for function in (series, two_readers):
        report = report_of(function, arrays(100), tolerance=64)
        assert (len(report.kernels), report.temporary_bytes) == (1, 0)


def test_r13_overlapping_slices_that_feed_a_product():
    def function(x):
        left, right = x[:, :4], x[:, 2:]
        rectified = np.maximum(left, 0)
        np.exp(right, out=right)
        return rectified @ right

    assert report_of(function, arrays((4, 6)), tolerance=64).temporary_bytes <= 4 * 4 * 8


def test_r14_only_an_operand_of_the_full_shape_can_be_the_target():
    for shapes in ((2, 2), (1, 2)), (2, (2, 2)):
        for function in (lambda a, b: np.add(a, b, out=a), lambda a, b: np.add(a, b, out=b)):
            agrees_in_effect(fw.jit(function, strict=True), arrays(*shapes))


def test_writing_ten_elements_of_a_huge_array_copies_nothing():
    def function(x):
        x[5:15] = x[:10] + 1
        x[-1] += 2

    x, jitted = np.zeros(10**8), fw.jit(function, strict=True)
    tracemalloc.start()
    jitted(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7
    assert (x[:16].tolist(), x[-1]) == ([0] * 5 + [1] * 10 + [0], 2)
    assert jitted.explain(x).bytes_moved < 1000


def halves(x):
    x[: len(x) // 2] = x[len(x) // 2 :] * 2


def even_from_odd(x):
    x[::2] += x[1::2]


def columns(x):
    x = x.reshape(-1, 4)
    x[:, 0], x[:, 1] = x[:, 2] + x[:, 3], x[:, 2] - x[:, 3]


def masked(x):
    x[x < 0] = np.sqrt(-x[x < 0]) * 2


def stored_and_read_back(x):
    x[1:-1] *= 3
    x[1:-1] += 1
    return x[1:-1] * 2


@pytest.mark.parametrize("function", [halves, even_from_odd, columns, masked, stored_and_read_back])
def test_a_safe_write_is_one_kernel_in_place(function):
    report = report_of(function, arrays(400))
    assert (len(report.kernels), report.temporary_bytes, report.breaks) == (1, 0, 0)


def test_only_what_would_be_spoilt_is_staged():
    def minus_first_row(x):
        x -= x[0]

    def centred(x):
        x -= x.max(1, keepdims=True)

    def one_row_shifted(x):
        x[3, 1:] = x[3, :-1]

    for function in (minus_first_row, centred, one_row_shifted):
        assert 0 < report_of(function, arrays((200, 200))).temporary_bytes <= 200 * 8


def test_a_plan_that_rests_on_sizes_is_not_used_for_others():
    def function(x):
        x[:20] = x[-20:] * 2

    jitted = fw.jit(function, strict=True)
    for length in (100, 40, 39, 25, 20, 7, 100):
        agrees_in_effect(jitted, arrays(length))


def test_stores_that_are_overwritten_in_pieces_are_dropped():
    def function(x):
        out = np.zeros(x.shape)
        out[1:] = x[:-1]
        out[0] = 7
        return out

    assert sum(kernel.bytes_written for kernel in report_of(function, arrays(100)).kernels) == 800


def test_a_temporary_that_is_only_read_back_is_never_stored():
    def function(x):
        padded = np.zeros(len(x) + 2)
        padded[1:-1] = x * 2
        return padded[2:-2] + 1

    report = report_of(function, arrays(100))
    assert (len(report.kernels), report.temporary_bytes) == (1, 0)


def test_swaps_and_old_values():
    def function(a, b):
        old = a.copy()
        a[...], b[...] = b[::-1].copy(), a.copy()
        twin = old.copy()
        twin[0] = 1
        return old, twin, a + old

    check_effects(function, arrays(50, 50))


CAPTURED = np.zeros(30)


def test_the_same_memory_under_two_names():
    def function(a, b, unused):
        a += 1
        return b * 2

    def also_captured(a):
        a += 1
        return CAPTURED * 2

    jitted = fw.jit(function, strict=True)
    for second in (lambda x: x.copy(), lambda x: x, lambda x: x[...], lambda x: x.copy()):
        agrees_in_effect(jitted, lambda second=second: ((x := normal(30)), second(x), x[3:]))
    agrees_in_effect(jitted, lambda: ((x := normal(30, 2))[:, 0], x[:, 1], x))
    assert fw.jit(also_captured, strict=True)(CAPTURED).tolist() == [2] * 30


KEYS = [
    lambda i, j: i, lambda i, j: (i, j), lambda i, j: (slice(None), j), lambda i, j: (i, ..., j),
    lambda i, j: (i[:, None], j), lambda i, j: (1, slice(1, None), j), lambda i, j: (None, i, slice(None, None, -1), 2),
    lambda i, j: ([0, -1, 0], 1), lambda i, j: (i.astype(np.uint8) % 3, j[0]),
]  # fmt: skip


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, lambda x: x[::-1, :, ::-1]])
def test_gathers_and_scatters(key, layout, each_width):
    def function(x, i, j):
        taken = x[key(i, j)]
        x[key(i, j)] = np.cumsum(taken, 0)
        x[1:][key(i // 2, j)] += 1
        return taken

    def arguments():
        i, j = np.random.default_rng(0).integers(-5, 5, (2, 21))
        return against_a_guard_page(layout(normal(20, 5, 6)), at_end=True), i, j

    assert check_effects(function, arguments).cache_info().hits == 1


@pytest.mark.parametrize("bad", [20, -21, 2**62, -(2**63)])
@pytest.mark.parametrize("scatters", [False, True])
def test_a_bad_index_raises_between_the_writes_around_it(bad, scatters):
    def function(x, y, indices):
        x += 1
        y[:3] = 7
        if scatters:
            x[indices] = 5
        else:
            x[indices]
        x *= 2
        y += 1

    def arguments(index):
        return lambda: (against_a_guard_page(normal(20), at_end=True), normal(20), np.array([3, index, -1]))

    jitted = check_effects(function, arguments(0))
    agrees_in_effect(jitted, arguments(bad))
    assert jitted.cache_info().traces == 1
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds for axis 0 with size 20"):
        jitted(*arguments(bad)())


def test_a_library_routine_that_raises_does_so_between_the_writes_around_it():
    def function(x, matrix):
        x += 1
        x += np.linalg.solve(matrix, x)
        x *= 2

    jitted = check_effects(function, lambda: (normal(5), np.eye(5)))
    agrees_in_effect(jitted, lambda: (normal(5), np.zeros((5, 5))))
    assert jitted.cache_info().traces == 1


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "second",
    [lambda: read_only(normal(20)), lambda: np.arange(20), lambda: normal(19), lambda: normal(2), lambda: normal()],
)
def test_errors_of_shape_dtype_and_access_leave_the_earlier_writes(second):
    def function(x, y):
        x += 1
        y[2] = 4
        y += x
        x *= 2

    agrees_in_effect(check_effects(function, arrays(20, 20)), lambda: (normal(20), second()))


@pytest.mark.parametrize("value", [300, -1, 2.7, np.nan, np.inf, 1j, [1, 2], [1, 2, 300], None, np.int64(300), True])
@pytest.mark.parametrize("key", [0, slice(3), [0, 1, 2]])
def test_what_an_integer_array_takes(value, key):
    def function(x):
        x[key] = value

    agrees_in_effect(fw.jit(function), lambda: (np.zeros(5, np.uint8),))


def test_unbuffered_updates_run_between_segments():
    def histogram(bins, weights):
        totals = np.zeros(10)
        np.add.at(totals, bins, weights * 2)
        return totals + 1

    jitted = fw.jit(histogram, strict=True)
    agrees_in_effect(jitted, lambda: (np.arange(50) % 7, normal(50)))
    assert jitted.cache_info().compiles


def test_an_unbuffered_update_copies_nothing():
    jitted = fw.jit(lambda x, places: np.add.at(x, places * 2 - 1, 1.0), strict=True)
    x, places = np.zeros(10**6), np.ones(5, int)
    jitted(x, places)
    tracemalloc.start()
    try:
        jitted(x, places)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes // 8
    finally:
        tracemalloc.stop()
    assert x[1] == x.sum() == 10


def test_selections_by_one_mask_need_no_length():
    def function(x, y):
        hot = x > 0
        y[hot] -= x[hot] ** 2
        x[~hot] = 0
        return y[hot].sum(), y[y > 0].mean()

    assert check_effects(function, arrays((30, 20), (30, 20)), tolerance=64).cache_info().hits == 1


def test_a_mask_that_has_changed_is_another_mask():
    def function(x):
        mask = x > 0
        chosen = x[mask]
        mask[...] = mask[::-1]
        x[mask] = chosen
        chosen = x[x > 0]
        x[...] = x[::-1]
        x[x > 0] = chosen

    check_effects(function, arrays(40), breaks=True)


def test_a_mask_beside_other_indices():
    def function(f, solid):
        before = f.copy()
        for direction in np.arange(3).tolist():
            f[direction, solid] = before[2 - direction, solid]
        f[1:, ~solid] *= 2
        f[..., solid[0]] = 0
        return f[0][solid[:, 0]].mean(axis=0)

    def arguments():
        return normal(3, 20, 30), normal(20, 30, seed=1) > 0

    assert check_effects(function, arguments, tolerance=64).cache_info().hits == 1
    check(
        lambda f, solid: (f[:, solid], f[1, solid], f[:, solid[:, 0], 2], f[0, :, solid[0]]), *arguments(), breaks=True
    )


def test_an_element_of_an_argument_as_an_index_needs_no_break():
    def function(table, picks):
        total = np.zeros(len(table))
        for pick in picks:
            total = total * 0.5 + table[:, pick]
        return total

    arguments = normal(20, 5), np.arange(50) ** 2 % 5
    assert check(function, *arguments).explain(*arguments).breaks == 0


def test_an_index_that_has_been_written_is_read_as_it_is_now():
    def function(table, picks, same):
        same += 1
        return table[picks[0]] * 2

    check_effects(function, lambda: (normal(5, 3), (picks := np.zeros(2, int)), picks[...]), breaks=True)


@pytest.mark.parametrize(("key", "value"), [(99, 1), ((0, 0, 0), 1), ((..., -99), 1), ([99], 1), (0, "text")])
def test_a_read_only_target_is_the_first_thing_wrong(key, value):
    def write(x):
        x += 1
        x.diagonal()[key] = value

    with pytest.raises(ValueError, match="read-only"):
        fw.jit(write)(x := np.zeros((20, 20)))
    assert (x == 1).all()


@pytest.mark.parametrize(("wide", "narrow"), [("i8", "i4"), ("i8", "i1"), ("f8", "f2")])
def test_a_narrowed_tail_of_one_element_leaves_its_neighbour_alone(wide, narrow):
    def write(out, x):
        out[:, :9] = x % 5

    check_effects(write, lambda: (np.full((40, 29), -1, narrow), np.arange(360, dtype=wide).reshape(40, 9)))
