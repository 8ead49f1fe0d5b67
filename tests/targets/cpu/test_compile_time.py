"""What shortens compiling must change no result."""

import ctypes

import numpy as np
import pytest
from onnx_oracle import assert_close, parse, run
from oracle import normal

import fusewright as fw
from fusewright.kernel.builder import INT
from fusewright.targets.cpu.codegen import code, machine, processors
from fusewright.targets.cpu.codegen.llvm import Module


def test_invariant_arithmetic_leaves_its_loops_but_a_division_stays_behind_its_test():
    module = Module(processors.host())
    with module.function("total", [INT, INT, INT], INT) as f:
        count, a, b = f.parameters

        def outer(i, state):
            def inner(j, state):
                (quotient,) = f.branch(b != 0, lambda: (a / b,), (f.constant(0),))
                return (state[0] + a * 7 + i * 11 + j * 13 + quotient,)

            return f.count(f.constant(0), count, 1, inner, state)

        (total,) = f.count(f.constant(0), count, 1, outer, (f.constant(0),))
        f.leave(total + a * 7)
    before, between, within = module.text().split("\nhead")
    assert [part.count(" = mul ") for part in (before, between, within)] == [1, 1, 1] and "sdiv" in within
    library = machine.Library(machine.object_code(module.text(), processors.host()), ["total"])
    total = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(library.address("total"))
    for count, a, b in (0, 5, 0), (3, 5, 0), (4, 9, 2):
        terms = (a * 7 + i * 11 + j * 13 + (b and a // b) for i in range(count) for j in range(count))
        assert total(count, a, b) == sum(terms) + a * 7


def test_stages_beside_large_products_are_not_optimized_and_give_the_same_bits(monkeypatch, capsys, each_width):
    text = "m (float[N, 2048] x) => (float[N, 50] y) { a = MatMul(x, w) b = Relu(a) y = Softmax(b) }"
    model, feeds = parse(text, w=normal(2048, 50, dtype=np.float32) / 50), {"x": normal(9, 2048, dtype=np.float32)}
    monkeypatch.setenv("FUSEWRIGHT_DEBUG", "code")
    (cold,) = fw.load(model).run(None, feeds)
    assert "optnone" in capsys.readouterr().err
    monkeypatch.setattr(code, "cold_stages", lambda *_: set())
    np.testing.assert_array_equal(cold, fw.load(model).run(None, feeds)[0])
    assert "optnone" not in capsys.readouterr().err
    assert_close([cold], run(model, feeds))


def test_a_function_without_products_is_optimized_throughout(monkeypatch, capsys):
    monkeypatch.setenv("FUSEWRIGHT_DEBUG", "code")
    fw.jit(lambda x, y: (np.exp(x).sum(), y + 1), strict=True)(normal(300, 300), normal(3))
    printed = capsys.readouterr().err
    assert "define" in printed and "optnone" not in printed


@pytest.mark.parametrize("function", [lambda x: x[20:-20] * 2, lambda x: x[16:] @ x[:, 16:]], ids=["crop", "product"])
def test_a_plan_that_needs_large_sizes_is_compiled_and_optimized(function, monkeypatch, capsys):
    monkeypatch.setenv("FUSEWRIGHT_DEBUG", "code")
    jitted = fw.jit(function, strict=True)
    for size in 200, 211:
        x = normal(size, size)
        np.testing.assert_allclose(jitted(x), function(x), atol=1e-10)
    printed = capsys.readouterr().err
    assert "define" in printed and "optnone" not in printed
