"""If, Loop, Scan and local functions."""

import numpy as np
import onnx
import pytest
from onnx_oracle import feeds_for, normal, ops_in, optimized, parse, run

import fusewright as fw


def both_ways(model):
    return [feeds_for(model) | {"p": np.array(flag)} for flag in (True, False)]


def test_a_branch_uses_outer_constants_and_shapes():
    model = parse(
        """g (float[N,3] x, bool p) => (float[N,3] y) {
            s = Shape(x)
            y = If(p) <
                then_branch = t () => (float[N,3] a) { n = Neg(k) r = Reshape(x, s) a = Add(r, n) },
                else_branch = f () => (float[N,3] a) { n = Identity(x) a = Abs(n) }
            >
        }""",
        k=(3,),
    )
    result = optimized(model, *both_ways(model))
    assert ops_in(result) == {"If": 1, "Add": 1, "Abs": 1}
    assert [each.g.output[0].name for each in result.graph.node[0].attribute] == ["a", "a"]


def test_a_branch_that_the_shapes_decide_is_inlined_with_its_names():
    model = parse(
        """g (float[N,1] x) => (float[N] y, float[N,1] z) {
            s = Shape<start=1>(x)
            is_one = Equal(s, one)
            y, z = If(is_one) <
                then_branch = t () => (float[N] a, float[N,1] b) {
                    inner = Exp(x) a = Squeeze(inner, one) b = Identity(x)
                },
                else_branch = f () => (float[N] c, float[N,1] d) { c = ReduceSum<keepdims=0>(x, one) d = Neg(x) }
            >
        }""",
        one=[1],
    )
    then_branch = model.graph.node[-1].attribute[0].g
    then_branch.node[0].name = "the Exp"
    result = optimized(model)
    assert ops_in(result) == {"Exp": 1, "Squeeze": 1, "Identity": 1}
    assert (result.graph.node[0].name, result.graph.node[0].output) == ("the Exp", ["inner"])


def test_decided_branches_within_each_other():
    inner = "r = Exp(x)"
    for depth in range(20):
        inner = f"""{"y" if depth == 19 else f"r{depth}"} = If(yes) <
            then_branch = t{depth} () => (float[N] {f"r{depth - 1}" if depth else "r"}) {{ {inner} }},
            else_branch = f{depth} () => (float[N] e) {{ e = Neg(x) }}
        >"""
    assert ops_in(optimized(parse(f"g (float[N] x) => (float[N] y) {{ {inner} }}", yes=True))) == {"Exp": 1}


def test_branches_that_give_a_constant_an_outer_value_or_one_value_twice():
    model = parse(
        """g (float[3] x, bool p) => (float[3] y, float[3] z) {
            y, z = If(p) <
                then_branch = t () => (float[3] a, float[3] b) { a = Neg(k) b = Identity(x) },
                else_branch = f () => (float[3] c, float[3] d) { c = Exp(x) d = Exp(x) }
            >
        }""",
        k=(3,),
    )
    optimized(model, *both_ways(model))


@pytest.mark.parametrize("version", [3, 8])
def test_a_weight_that_both_branches_read_is_stored_once(version):
    model = parse(
        """g (float[N,64] x, bool p) => (float[N,64] y) {
            y = If(p) <
                then_branch = t () => (float[N,64] a) { m = MatMul(x, w) h = Neg(two) a = Mul(m, h) },
                else_branch = f () => (float[N,64] b) { u = Neg(w) b = MatMul(x, u) }
            >
        }""",
        opset=8 if version == 3 else 18,
        w=(64, 64),
        two=2.0,
    )
    if version == 3:
        model.ir_version = 3
        model.graph.input.extend(onnx.helper.make_tensor_value_info(x.name, 1, x.dims) for x in model.graph.initializer)
    assert optimized(model, *both_ways(model)).ByteSize() < model.ByteSize() + 200


def test_a_loop_whose_state_grows():
    model = parse(
        """g (float[1] x, int64 n) => (float[?] y, int64[?,1] lengths) {
            y, lengths = Loop(n, , x) <
                body = step (int64 i, bool more, float[1] so_far) => (bool again, float[?] longer, int64[1] length) {
                    again = Identity(more)
                    same = Identity(so_far)
                    longer = Concat<axis=0>(same, x)
                    length = Shape(so_far)
                }
            >
        }"""
    )
    result = optimized(model, {"x": normal(1), "n": np.array(3)})
    assert ops_in(result) == {"Loop": 1, "Identity": 1, "Concat": 1, "Shape": 1}


def test_a_scan_body():
    model = parse(
        """g (float[2] start, float[T,2] xs) => (float[2] last, float[T,2] ys) {
            last, ys = Scan<num_scan_inputs=1, body = step (float[2] total, float[2] x) => (float[2] next, float[2] y) {
                k = Exp(w)
                scaled = Mul(x, k)
                next = Add(total, scaled)
                y = Identity(next)
            }>(start, xs)
        }""",
        w=(2,),
    )
    assert "Exp" not in ops_in(optimized(model))


def calling(times, body):
    calls = " ".join(f"x{n + 1} = lab.Step(x{n})" for n in range(times))
    text = f"""g (float[N] x0) => (float[N] x{times}) {{ {calls} }}
        <domain: "lab", opset_import: ["" : 18, "lab" : 1]>
        Step(v0) => (out) {{ {body} }}"""
    return parse(text, domains=["lab"])


def test_functions_are_inlined_and_optimized():
    result = optimized(calling(2, "a = Identity(v0) out = Sin(a)"))
    assert (ops_in(result), len(result.functions), len(result.opset_import)) == ({"Sin": 2}, 0, 1)


def test_functions_stay_if_inlining_would_grow_the_file():
    model = calling(40, " ".join(f"v{n + 1} = Sin(v{n})" for n in range(40)) + " out = Cos(v40)")
    result = optimized(model)
    assert (ops_in(result), result.functions) == ({"Step": 40}, model.functions)


def test_a_function_that_calls_itself():
    with pytest.raises(fw.ModelError, match="'Step' calls itself"):
        fw.optimize(calling(1, "out = lab.Step(v0)"))


def test_functions_that_would_expand_without_end_stay():
    header = '<domain: "lab", opset_import: ["" : 18, "lab" : 1]>'
    levels = [f"{header} F{n}(a) => (c) {{ b = lab.F{n + 1}(a) c = lab.F{n + 1}(b) }}" for n in range(40)]
    text = (
        f"g (float[N] x) => (float[N] y) {{ y = lab.F0(x) }} {' '.join(levels)} {header} F40(a) => (c) {{ c = Sin(a) }}"
    )
    assert ops_in(fw.optimize(parse(text, domains=["lab"]), check=False)) == {"F0": 1}


def test_defaults_absent_values_and_inputs_that_are_given_back():
    header = '<domain: "lab", opset_import: ["" : 18]>'
    text = f"""g (float[4] x) => (float[4] y) {{
        a = lab.Leak(x)  b = lab.Leak<slope=0.5>(x)  c = lab.Same(b)  d = lab.Limit(c)  y = Sum(a, c, d)
    }}
    {header} Leak<slope: float = 0.25>(u) => (v) {{ v = LeakyRelu<alpha: float = @slope>(u) }}
    {header} Same(u) => (u) {{ }}
    {header} Limit(u, low) => (v, negated) {{ negated = Neg(u) v = Clip(negated, low) }}"""
    result = fw.optimize(parse(text, domains=["lab"]), check=False)
    assert run(result, {"x": np.float32([-4, -8, 1, 2])})[0].tolist() == [-1, -2, 1, 2]


def test_a_foreign_node_in_a_branch_stays_though_nothing_reads_it():
    text = """g (float[3] x, bool p) => (float[3] y) {
        same = Identity(x)
        y = If(p) <
            then_branch = t () => (float[3] a) { shown = lab.Print(same) a = Exp(same) },
            else_branch = f () => (float[3] b) { b = Neg(same) }
        >
    }"""
    result = fw.optimize(parse(text, domains=["lab"]), check=False)
    onnx.checker.check_model(result)
    assert ops_in(result) == {"If": 1, "Print": 1, "Exp": 1, "Neg": 1}


@pytest.mark.parametrize(("op_type", "is_inlined"), [("Relu", True), ("Sin", False)])
def test_a_function_of_another_opset_is_inlined_if_its_ops_are_the_same(op_type, is_inlined):
    """Opset 22 has a new version of Sin."""
    function = f'<domain: "my", opset_import: ["" : 21]> f (a) => (b) {{ b = {op_type} (a) }}'
    model = parse(f"g (float[N] x) => (float[N] y) {{ y = my.f (x) }} {function}", opset=22, domains=["my"])
    assert ops_in(fw.optimize(model, check=False)) == {op_type if is_inlined else "f": 1}
