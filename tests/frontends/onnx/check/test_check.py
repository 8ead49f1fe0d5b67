"""The check must pass what is right, catch what is wrong, and say so when it could do neither."""

import importlib.util

import numpy as np
import pytest
from onnx_oracle import normal, parse, runtime

import fusewright as fw
from fusewright.frontends.onnx import job
from fusewright.frontends.onnx.check import runners
from fusewright.frontends.onnx.check.comparison import TOLERANCES, difference
from fusewright.frontends.onnx.nodes import constant
from fusewright.frontends.onnx.passes import pipeline
from fusewright.frontends.onnx.rules.declaring import OnnxRule, op, var


@pytest.fixture(autouse=True, params=["ONNX Runtime", "fusewright's interpreter"])
def runner(request, monkeypatch):
    if request.param == "ONNX Runtime":
        runtime()
    else:
        find_spec = importlib.util.find_spec
        monkeypatch.setattr(importlib.util, "find_spec", lambda x, *y: None if x == "onnxruntime" else find_spec(x, *y))
    return request.param


@pytest.fixture
def break_sin(monkeypatch):
    def install(replace):
        rule = OnnxRule("faulty_rule", op.Sin(var.x), replace, False, frozenset({"x"}))
        monkeypatch.setattr(pipeline, "RULES", [*pipeline.RULES, rule])

    return install


def verdict(model, **options):
    return job.run(model, job.OptimizeOptions(**options)).verdict


def chain():
    return parse("g (float[N,T] x) => (float[N,T] y) { a = Abs(x) b = Sin(a) c = Exp(b) y = Neg(c) }")


def chaotic(after):
    """It takes the sine of a huge multiple of a value whose last bits a rule changes."""
    text = f"""g (float[N,16] x) => (float[N,16] y) {{
        m = MatMul(x, w)  s = Mul(m, k)  a = Abs(s)  phase = Mul(a, huge)  wave = Cos(phase)  y = {after}(wave)
    }}"""
    return parse(text, w=(16, 16), k=(16,), huge=1e7)


def test_two_sets_of_sizes(runner):
    found = verdict(chain())
    assert (found.status, found.detail) == ("checked", f"the outputs agree under {runner}")
    (first, second) = (each["x"] for each in found.shapes)
    assert first[0] != second[0] and first[1] != second[1]


def test_a_wrong_value_is_named_with_its_rule(break_sin):
    break_sin(lambda at, x: at.make.Tanh(x))
    with pytest.raises(fw.MismatchError, match=r"first at 'b': a relative error .*--skip faulty_rule"):
        fw.optimize(chain())
    fw.optimize(chain(), check=False)
    fw.optimize(chain(), tolerance=1e3)


def test_a_rule_that_wrongly_removes_a_node_is_named(break_sin):
    break_sin(lambda at, x: x)
    with pytest.raises(fw.MismatchError, match=r"first at 'c'.*faulty_rule"):
        fw.optimize(chain())


def test_a_fault_that_shows_only_at_the_second_size(break_sin):
    text = "g (float[N,T] x) => (float[?,T] y) { y = Sin(x) }"
    first_row = lambda at, x: at.make.Gather(at.make.Cos(at.make.Sub(x, constant(np.pi / 2, "f"))), constant([0]))  # noqa: E731
    break_sin(first_row)
    with pytest.raises(fw.MismatchError, match=r"float32\[1, 19\] instead of float32\[2, 19\]"):
        fw.optimize(parse(text))


def test_a_result_that_does_not_run(break_sin):
    break_sin(lambda at, x: at.make.Gather(x, constant([1000])))
    with pytest.raises(fw.MismatchError, match="runs the original, but not the result"):
        fw.optimize(chain())


def test_a_model_that_amplifies_last_bits_is_compared_step_by_step():
    found = verdict(chaotic("Neg"))
    assert found.status == "checked" and "amplifies" in found.detail


STEPS = "m = MatMul(x, w)  s = Mul(m, k)  a = Abs(s)  phase = Mul(a, huge)  z = Cos(phase)"


def test_an_amplifier_in_a_function():
    text = f"""g (float[N,16] x) => (float[N,16] y) {{ y = lab.F(x, w, k, huge) }}
        <domain: "lab", opset_import: ["" : 18]> F(x, w, k, huge) => (z) {{ {STEPS} }}"""
    assert "amplifies" in verdict(parse(text, domains=["lab"], w=(16, 16), k=(16,), huge=1e7)).detail


def test_an_amplifier_in_a_branch_rules_out_changes_of_rounding():
    text = f"""g (float[N,16] x, bool p) => (float[N,16] y) {{ y = If(p) <
        then_branch = t () => (float[N,16] z) {{ {STEPS} }}, else_branch = f () => (float[N,16] e) {{ e = Neg(x) }}
    > }}"""
    outcome = job.run(parse(text, w=(16, 16), k=(16,), huge=1e7), job.OptimizeOptions())
    assert outcome.verdict.detail.startswith("the outputs agree") and "rounding" in outcome.notes[0]


@pytest.mark.parametrize(
    "steps",
    [
        "s = Sin(x)  l = Log(x)  a = Add(l, s)  y = ReduceSum(a)",
        "p = RandomNormalLike(x)  q = RandomNormalLike(x)  d = Sub(p, q)  s = Sin(x)  m = Mul(d, s)  y = ReduceSum(m)",
        "f = Cast<to=1>(n)  s = Sin(f)  b = Sign(s)  y = ReduceSum(b)",
    ],
    ids=["behind NaN", "behind two draws", "on integers beyond 0 and 1"],
)
def test_a_fault_that_careless_inputs_would_hide(break_sin, steps):
    break_sin(lambda at, x: at.make.Abs(x))
    with pytest.raises(fw.MismatchError):
        fw.optimize(parse(f"g (float[8,8] x, int64[8,8] n) => (float[1,1] y) {{ {steps} }}"))


def test_a_loop_that_never_ends(monkeypatch):
    monkeypatch.setattr(runners, "MOST_SECONDS", 0.1)
    text = """g (float[1] x) => (float[1] y) { y = Loop(most, yes, x) <
        body = step (int64 i, bool more, float[1] a) => (bool again, float[1] b) { again = Identity(more) b = Sin(a) }
    > }"""
    assert "took more than" in verdict(parse(text, most=2**62, yes=True)).detail


def test_the_interpreter_takes_what_onnx_runtime_does_not():
    found = verdict(parse("g (float[N] x) => (bfloat16[N] y) { y = Cast<to=16>(x) }"))
    assert found.detail == "the outputs agree under fusewright's interpreter"


def test_a_fault_after_the_amplifier_is_still_caught(break_sin):
    break_sin(lambda at, x: at.make.Tanh(x))
    with pytest.raises(fw.MismatchError, match=r"first at 'y'.*faulty_rule"):
        fw.optimize(chaotic("Sin"))


def test_random_nodes_draw_alike_and_are_left_as_they_were():
    text = """g (float[N,4] x) => (float[N,4] y) {
        i = Identity(x)  a = RandomNormalLike(i)  b = RandomNormalLike(i)  c = RandomUniformLike(w)  y = Sum(a, b, c)
    }"""
    outcome = job.run(parse(text, w=(4,)), job.OptimizeOptions())
    assert outcome.verdict.detail.startswith("the outputs agree")
    assert [len(node.attribute) for node in outcome.result.proto.graph.node] == [0] * 4


def needs_seven():
    return parse("g (float[N] x) => (float[7,11] y) { y = Reshape(x, s) }", s=[7, 11])


def test_a_model_that_cannot_be_run_is_not_called_checked():
    found = verdict(needs_seven())
    assert found.status == "not checked" and "real inputs may help" in found.detail
    with pytest.warns(fw.NotCheckedWarning, match="on the given inputs"):
        fw.optimize(needs_seven(), check_inputs={"x": normal(5)})


@pytest.mark.parametrize(
    "save",
    [lambda path, x: np.savez(path, x=x), lambda path, x: np.savez_compressed(path, x.astype(float)), np.save],
    ids=["named", "unnamed and float64", "npy"],
)
def test_real_inputs(tmp_path, save):
    save(tmp_path / "inputs", normal(77))
    found = verdict(needs_seven(), check_inputs=next(tmp_path.iterdir()))
    assert (found.status, found.shapes) == ("checked", [{"x": (77,)}])


@pytest.mark.parametrize("contents", [b"", b"x,1,2", b"PK\x03\x04 and no more"])
def test_a_bad_file_of_inputs(tmp_path, contents):
    (path := tmp_path / "inputs.npz").write_bytes(contents)
    with pytest.raises(fw.ModelError, match=r"is not an \.npz file"):
        fw.optimize(chain(), check_inputs=path)


def test_sizes_are_found_for_a_model_that_needs_multiples_of_its_stride():
    text = """g (float[N,1,H,W] x) => (float[N,1,H,W] y) {
        small = MaxPool<kernel_shape=[16,16], strides=[16,16]>(x)  large = Resize(small, , scales)  y = Add(x, large)
    }"""
    assert len(verdict(parse(text, scales=[1.0, 1, 16, 16])).shapes) == 2


@pytest.mark.parametrize(
    ("got", "want", "is_same"),
    [
        ([1.00001, 0], [1, 0], True),
        ([1.001, 0], [1, 0], False),
        ([np.nan, np.inf], [np.nan, np.inf], True),
        ([0, 1], [np.nan, 1], False),
        ([np.nan, 1], [0, 1], False),
        ([-np.inf, 1], [np.inf, 1], False),
        ([-3e38, 2], [-3e38, 1], False),
        ([1e-9], [0], False),
        ([], [], True),
    ],
)
def test_tolerance(got, want, is_same):
    assert (difference(np.float32(got), np.float32(want), TOLERANCES) is None) == is_same


# Branches and constants


def branching(condition, inputs="int64 rate", then="a = Sin(x)", **constants):
    text = f"""g (float[N,T] x, {inputs}) => (float[N,T] y) {{ {condition}  y = If(p) <
        then_branch = t () => (float[N,T] a) {{ {then} }}, else_branch = e () => (float[N,T] b) {{ b = Abs(x) }}
    > }}"""
    return parse(text, **constants)


INNER = """q = Equal(mode, seven)  a = If(q) <
    then_branch = u () => (float[N,T] c) { c = Sin(x) }, else_branch = v () => (float[N,T] d) { d = Neg(x) } >"""
LENGTH = "s = Shape(x)  n = Gather(s, one)"
HIDDEN = {
    "a rate": branching("p = Equal(rate, k)", k=16000),
    "arithmetic": branching("f = Cast<to=1>(rate)  h = Div(f, k)  p = Less(most, h)", k=1000.0, most=44.0),
    "a length": branching(f"{LENGTH}  p = Equal(n, k)", one=1, k=300),
    "a remainder": branching(f"{LENGTH}  r = Mod(n, k)  p = Equal(r, zero)", one=1, k=50, zero=0),
    "the data": branching("m = ReduceMean<keepdims=0>(x)  p = Greater(m, k)", k=40.0),
    "two at once": branching(f"{LENGTH}  i = Equal(rate, k)  j = Greater(n, m)  p = And(i, j)", one=1, k=77, m=500),
    "nested": branching("p = Equal(rate, k)", "int64 rate, int32[1] mode", INNER, k=16000, seven=np.int32(7)),
    "a Where": parse(
        "g (float[N] x, int64 rate) => (float[N] y) { p = Equal(rate, k)  s = Sin(x)  y = Where(p, s, x) }", k=16000
    ),
    "a token": parse(
        "g (float[N,T] x, int64[N,T] ids) => (float[N,T] y) { p = Equal(ids, k)  s = Sin(x)  y = Where(p, s, x) }",
        k=50256,
    ),
    "a Loop": parse(
        """g (float[N] x, int64 rate) => (float[N] y) { p = Equal(rate, k)  y = Loop(two, p, x) <
            body = step (int64 i, bool c, float[N] a) => (bool d, float[N] b) { d = Identity(c)  b = Sin(a) }
        > }""",
        k=99,
        two=2,
    ),
    "a function": parse(
        """g (float[N] x, int64 rate) => (float[N] y) { y = lab.F(x, rate) }
        <domain: "lab", opset_import: ["" : 18]> F(x, r) => (y) { k = Constant<value_int=99>()  p = Equal(r, k)
            y = If(p) <then_branch = t () => (a) { a = Sin(x) }, else_branch = e () => (b) { b = Abs(x) }>
        }""",
        domains=["lab"],
    ),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_fault_behind_a_comparison(break_sin, name):
    break_sin(lambda at, x: at.make.Cos(x))
    with pytest.raises(fw.MismatchError, match="faulty_rule"):
        fw.optimize(HIDDEN[name])


def test_nothing_is_said_when_every_branch_is_reached(runner):
    found = verdict(HIDDEN["nested"])
    assert (found.detail, found.unreached) == (f"the outputs agree under {runner}", [])


def test_an_optional_input_is_also_left_empty():
    assert verdict(branching("p = OptionalHasElement(bias)", "optional(float[1]) bias")).unreached == []


def test_a_branch_that_needs_other_sizes():
    model = branching("p = Equal(rate, k)", then="r = Reshape(x, s)  z = Shape(x)  a = Reshape(r, z)", k=9, s=[-1, 32])
    assert not verdict(model, skip=pipeline.STEPS).unreached


def test_only_the_outermost_branch_that_is_not_reached_is_named():
    model = branching(
        "c0 = Cos(x)  m = ReduceMax<keepdims=0>(c0)  p = Greater(m, k)",
        "int32[1] mode",
        INNER,
        k=2.0,
        seven=np.int32(7),
    )
    with pytest.warns(fw.NotCheckedWarning, match="agree under .*, but the then_branch of the If 'y' was not reached"):
        fw.optimize(model)


def test_a_branch_in_a_scan_is_followed():
    text = """g (float[N,2] x) => (float[N,2] y) { y = Scan(x) <num_scan_inputs=1,
    body = row (float[2] r) => (float[2] o) {
        c = Cos(r)  m = ReduceMax<keepdims=0>(c)  p = Less(m, two)
        o = If(p) <then_branch = t () => (float[2] a) { a = Sin(r) }, else_branch = e () => (float[2] b) { b = Abs(r) }>
    }> }"""
    assert verdict(parse(text, two=2.0)).unreached == ["the else_branch of the If 'o'"]


def test_a_branch_that_was_decided_is_not_missed():
    found = verdict(branching("p = Less(k, m)", k=1, m=2))
    assert (found.status, found.unreached) == ("checked", [])


def test_extents_that_share_a_name_are_tried_apart():
    text = """g (float[N,seq] t, float[N,seq] m) => (float[N,1] y) {
        a = ReduceSum(t, one)  b = ReduceSum(m, one)  y = Sub(a, b)
    }"""
    model = parse(text, one=[1])
    assert any(each["t"][1] != each["m"][1] for each in verdict(model).shapes)
    assert all(each["t"] == each["m"] for each in verdict(model, trust_names=True).shapes)


# Near zero

FAINT = "c = Conv(x, w)  n = BatchNormalization(c, g, b, m, v)  a = Sigmoid(n)"
FAINT_WEIGHTS = {"w": (1, 4, 1, 1), "g": [0.3], "b": [-16.0], "m": [0.1], "v": [0.7]}


@pytest.mark.parametrize(
    "steps",
    [
        f"{FAINT}  y = Neg(a)",
        f"""y = If(p) <then_branch = t () => (float[N,1,H,W] a) {{ {FAINT} }},
            else_branch = e () => (float[N,1,H,W] z) {{ z = Conv(x, w) }}>""",
    ],
    ids=["in the graph", "in a branch"],
)
def test_scores_near_zero_raise_no_alarm(runner, steps):
    model = parse(f"g (float[N,4,H,W] x, bool p) => (float[N,1,H,W] y) {{ {steps} }}", **FAINT_WEIGHTS)
    outcome = job.run(model, job.OptimizeOptions())
    assert (outcome.verdict.detail, outcome.notes) == (f"the outputs agree under {runner}", [])
    assert outcome.fired["fold_batch_norm"]


def test_small_outputs_that_are_wrong_are_caught(break_sin):
    break_sin(lambda at, x: at.make.Tanh(x))
    with pytest.raises(fw.MismatchError, match="faulty_rule"):
        fw.optimize(parse("g (float[N,T] x) => (float[N,T] y) { s = Mul(x, k)  t = Sin(x)  y = Mul(s, t) }", k=1e-9))
