"""Generated matrix products. The data are small whole numbers, so every order of summing gives NumPy's bits."""

import os
import random

import numpy as np
import pytest
from oracle import against_a_guard_page, agrees_in_effect, assert_same, check, normal

import fusewright as fw
from fusewright.ir.graph import Graph
from fusewright.ir.interpreter import interpret
from fusewright.ops.products import TileShape, pack, product
from fusewright.ops.tensor import as_tensor
from fusewright.symbolic.index_map import IndexMap
from fusewright.targets.cpu.codegen.microkernel import tile_for
from fusewright.targets.cpu.codegen.processors import AVX512

FIRST, LAST = map(int, os.environ.get("RANDOM_PROGRAMS", "0:25").split(":"))


def whole(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_every_ragged_edge_stays_inside_its_arrays(dtype, each_width):
    multiply = fw.jit(lambda a, b, bias: a @ b + bias, strict=True)
    for rows, depth, columns in (37, 21, 50), (38, 40, 64), (41, 17, 33), (601, 700, 100), (42, 19, 95):
        for at_end in False, True:
            shapes = (rows, depth), (depth, columns), (columns,)
            a, b, bias = (against_a_guard_page(whole(*shape, dtype=dtype), at_end) for shape in shapes)
            assert_same(multiply(a, b, bias), a @ b + bias)
        assert not multiply.explain(a, b, bias).calls


@pytest.mark.parametrize("columns", [5, 10, 16, 17, 32])
def test_few_columns_get_a_narrow_tile(columns, each_width):
    multiply = fw.jit(lambda a, b: a @ b + 1, strict=True)
    for rows in 35, 46:
        a, b = (against_a_guard_page(whole(*shape), True) for shape in ((rows, 28), (28, columns)))
        assert_same(multiply(a, b), a @ b + 1)
    assert not multiply.explain(a, b).calls


def test_columns_that_two_panels_share_are_updated_once(each_width):
    def accumulate(total, a, b):
        total += a @ b

    for columns in 7, 15:
        a, b, total = whole(35, 28, dtype=float), whole(28, columns, dtype=float), np.ones((35, columns))
        fw.jit(accumulate, strict=True)(total, a, b)
        assert_same(total, 1 + a @ b)


@pytest.mark.parametrize(
    ("columns", "width"), [(10, 16), (24, 32), (48, 16), (56, 64), (96, 32), (144, 32), (1000, 64)]
)
def test_panels_are_as_wide_as_wastes_least(columns, width):
    assert pack(as_tensor(whole(3, columns)), 1, tile_for(AVX512)).shape[-1] == width


def after_a_write(a, b):
    b[0, 0] = 1
    return a @ b[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a @ b[0],
        lambda a, b: (a @ (twice := b * 2)[0], twice),
        lambda a, b: (a @ b[0, ::-1], b[:, ::-1].copy("F")),
        after_a_write,
    ],
)
@pytest.mark.parametrize("columns", [8, 16])
def test_columns_that_have_the_shape_of_a_panel_are_still_packed(function, columns):
    jitted = fw.jit(function, strict=True)
    for make in lambda: whole(1, columns, 40).mT, lambda: whole(1, 40, 50)[..., :columns]:
        assert_same(jitted(whole(30, 40), make()), function(whole(30, 40), make()))


def test_new_sizes_need_no_new_code():
    multiply = check(lambda a, b: np.maximum(a @ b, 0), whole(48, 64), whole(64, 128))
    assert_same(multiply(whole(333, 41), whole(41, 99)), np.maximum(whole(333, 41) @ whole(41, 99), 0))
    assert multiply.cache_info().compiles == 1


def test_the_epilogue_is_in_the_products_kernel():
    def layer(x, w, bias, skip):
        y = x @ w + bias
        return y * np.tanh(y) + skip

    arguments = normal(70, 50), normal(50, 40), normal(40), normal(70, 40)
    packing, tiles = check(layer, *arguments, tolerance=4096).explain(*arguments).kernels
    assert (packing.ops, tiles.ops) == ([], ["product", "add", "tanh", "multiply", "add"])


@pytest.mark.parametrize(
    ("shape", "dtype", "in_blas"),
    [
        ((64, 64, 64), np.float32, False),
        ((1, 64, 64), np.float32, False),
        ((64, 64, 1), np.float64, False),
        ((1, 300, 300), np.float32, True),
        ((300, 300, 1), np.float32, False),
        ((1100, 1000, 1), np.float32, True),
        ((3, 64, 64), np.float64, True),
        ((64, 5000, 64), np.float32, True),
        ((64, 64, 64), np.complex64, True),
    ],
)
def test_the_choice_rests_on_dtype_and_shape(shape, dtype, in_blas):
    multiply = fw.jit(lambda a, b: a @ b)
    multiply(whole(70, 4500, dtype=dtype), whole(4500, 70, dtype=dtype))  # an earlier choice must not stick
    arguments = whole(*shape[:2], dtype=dtype), whole(*shape[1:], dtype=dtype)
    assert np.array_equal(multiply(*arguments), np.matmul(*arguments))
    assert bool(multiply.explain(*arguments).calls) == in_blas


@pytest.mark.parametrize(
    ("function", "shape", "in_blas"),
    [
        (lambda x: x @ x.T, (100, 130), True),
        (lambda x: x[1:].T @ x[1:], (130, 100), True),
        (lambda x: x @ x.T, (100, 30), False),
        (lambda x: x[1:] @ x[:-1].T, (100, 130), False),
        (lambda x: x @ x, (100, 100), False),
    ],
)
def test_a_large_product_with_its_own_transpose_is_left_to_blas(function, shape, in_blas):
    jitted, x = fw.jit(function), whole(*shape, dtype=np.float64)
    assert np.array_equal(jitted(x), function(x)) and bool(jitted.explain(x).calls) == in_blas


@pytest.mark.parametrize("columns", [5, 16, 21, 37])
def test_the_reference_of_a_product(columns):
    a, b, tile = whole(3, 5, 7), whole(3, 1, 7, columns), TileShape(6, 64, 32)
    made = product(as_tensor(a), IndexMap.identity(a.shape), pack(as_tensor(b), 1, tile), 1, columns, tile)
    assert np.array_equal(interpret(Graph((), (made.node,)), [])[0], a @ b[:, 0])


STATEMENTS = [
    "{new} = {a} @ {b}",
    "{new} = {a}.T @ {b}[::-1]",
    "{new} = {a}[:, ::-1] @ {b}.T + {c}",
    "{new} = ({a} @ {b}).T - {c}[0]",
    "{new} = ({a} + 1) @ ({b} - {c})",
    "{new} = {a} @ {b} - {c} @ {a}",
    "{new} = {a} @ {b} + {c}.sum(0) - {c}.max()",
    "{new} = {a} @ {b}; {new} = {new} + {new}.T",
    "{new} = {a} @ {b}; {new} = {new} - {new}.max(1, keepdims=True)",
    "{new} = {a} @ {b}; {new} = np.where({new} > 0, {new}, {c})",
    "{new} = (np.stack([{a}, {c}]) @ {b}).reshape(-1, n)[n // 2 : n // 2 + n]",
    "{new} = (np.stack([{a}, {c}]) @ np.stack([{b}, {a}]) * 2).sum(0)",
    "{new} = (np.concatenate([{a}, {c}]) @ {b}).reshape(2, n, n).transpose(1, 0, 2)[:, 1] + 1",
    "{new} = np.einsum('ij,kj->ki', {a}, {b})",
    "{new} = ({a} @ {b}).astype(np.int64).astype({a}.dtype)[::-1]",
    "{new} = ({a} @ {b})[np.arange(n)[::-1]]",
    "{new} = ({a} @ {b}).cumsum(1)",
    "{new} = {a} + ({b} @ {c})[1, 2]",
    "{new} = {a} * {b} + {c}",
    "{a}[...] = {b} @ {c} % 5",
    "{a}[1:, :-1] = ({b}[1:] @ {c}[:, 1:] + {a}[:-1, 1:]) % 5",
    "{a} += {b} @ {c} % 3; {a} %= 5",
    "{a}[...], {b}[...] = {b} @ {c} % 5, {c} @ {a} % 3",
    "{a}.T[::2] = {b}[::2] @ {c} % 5",
    "for _ in range(5): {a}[...] = ({a} @ {b} + 1) % 5",
    "{new} = {a}\n    for _ in range(6): {new} = ({b} @ {new}) % 7",
]


@pytest.mark.parametrize("number", range(FIRST, LAST))
def test_random_program(number, each_width):
    choose, names, lines = random.Random(f"{number} {each_width}"), ["x", "y", "z"], ["def f(x, y, z):", "n = len(x)"]
    for new in "pqrs"[: choose.randint(1, 4)]:
        statement = choose.choice(STATEMENTS)
        lines.append(statement.format(new=new, **{role: choose.choice(names) for role in "abc"}))
        if "{new}" in statement:
            lines.append(choose.choice([f"{new} = {new} % 5", f"{new} = np.clip({new}, -3, 3)"]))
            names.append(new)
    lines.append(f"return [each + 0 for each in ({names[-1]}, {choose.choice(names)})]")
    print(source := "\n    ".join(lines))
    exec(source, scope := {"np": np})
    jitted, dtype = fw.jit(scope["f"], strict=True), choose.choice([np.float32, np.float64, np.int32])
    orders = [choose.choice("CCF") for _ in range(3)]
    for n in choose.sample([9, 16, 17, 32, 47, 130], 2):
        arrays = [whole(n, n, dtype=dtype, seed=seed).copy(order) for seed, order in enumerate(orders)]
        agrees_in_effect(jitted, lambda: [against_a_guard_page(x, number % 2) for x in arrays])  # noqa: B023
