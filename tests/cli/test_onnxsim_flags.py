"""onnxsim's command lines mean the same after `fusewright optimize`."""

import json
import os

import numpy as np
import onnx
import pytest
from onnx_oracle import normal, ops_in, parse

from fusewright.cli import main, onnxsim
from fusewright.frontends.onnx import library
from fusewright.frontends.onnx.check import runners
from fusewright.frontends.onnx.passes import pipeline
from fusewright.frontends.onnx.rules.declaring import OnnxRule, op, var

MODEL = parse(
    """g (float[N,2,H,W] x) => (float[N,3,H,W] y, float[N,2,H,W] z) {
        gain = Abs(g)  c = Conv(x, w)  n = BatchNormalization(c, gain, b, m, v)  r = Relu(n)  y = Identity(r)
        s = Sin(x)  z = Neg(s)
    }""",
    w=(3, 2, 1, 1),
    v=[1.0, 2.0, 3.0],
    **dict.fromkeys("gbm", (3,)),
)
USUAL = {"Conv", "Relu", "Sin", "Neg"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runners, "can_start_python", lambda: False)  # the interpreter is quicker on so small a model
    onnx.save(MODEL, "in.onnx")


def optimize(flags):
    try:
        return main(["optimize", "in.onnx", "out.onnx", *flags.split()])
    except SystemExit as exit:
        return exit.code


def result(flags):
    assert optimize(flags) == 0
    return onnx.load("out.onnx", load_external_data=False)


def checked(capsys, flags):
    assert optimize(f"{flags} --json") == 0
    return [each["x"] for each in json.loads(capsys.readouterr().out)["check"]["shapes"]]


@pytest.mark.parametrize("count", [0, 1, 3, 20])
def test_the_number_of_checks(capsys, count):
    assert len(checked(capsys, str(count))) == count


@pytest.mark.parametrize("line", ["in.onnx --skip-fuse-bn out.onnx 0", "in.onnx out.onnx --skip-fuse-bn 0"])
def test_flags_may_stand_between_the_paths_and_the_number(capsys, line):
    assert main(["optimize", *line.split(), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["check"]["status"] == "skipped"
    assert "BatchNormalization" in ops_in(onnx.load("out.onnx"))


@pytest.mark.parametrize("name", ["x:", ""])
def test_a_test_shape_leaves_the_model_dynamic(capsys, name):
    assert checked(capsys, f"3 --test-input-shape {name}4,2,5,6") == [[4, 2, 5, 6]] * 3
    assert onnx.load("out.onnx").graph.input == MODEL.graph.input


def test_input_data(capsys):
    np.save("data.npy", normal(1, 2, 3, 7))
    assert checked(capsys, "1 --input-data-path x:data.npy") == [[1, 2, 3, 7]]


@pytest.mark.parametrize(
    ("flags", "ops"),
    [
        ("--dynamic-input-shape --include-subgraph --enable-fuse-bn --mutable-initializer --no-large-tensor", USUAL),
        ("--skip-fuse-bn", USUAL | {"BatchNormalization"}),
        ("--skip-optimization", USUAL | {"BatchNormalization", "Identity"}),
        ("--skip-optimization fuse_bn_into_conv fuse_qkv", USUAL | {"BatchNormalization"}),
        ("--skip-optimizer eliminate_identity", USUAL | {"Identity"}),
        ("--skip-constant-folding", USUAL | {"Abs", "BatchNormalization"}),
        ("--unused-output z", {"Conv", "Relu"}),
    ],
)
def test_what_is_left(flags, ops):
    assert set(ops_in(result(flags))) == ops


def test_every_optimizer_stands_for_rules_that_exist():
    assert {rule for rules in onnxsim.PASSES.values() for rule in rules.split()} <= pipeline.STEPS.keys()


def test_arithmetic_on_shapes_stays_without_inference():
    text = "g (float[N,8] x) => (float[N,2,4] y) { n = Shape<end=1>(x)  s = Concat<axis=0>(n, k)  y = Reshape(x, s) }"
    onnx.save(parse(text, k=[2, 4]), "in.onnx")
    assert set(ops_in(result(""))) == {"Reshape"}
    assert set(ops_in(result("--skip-shape-inference"))) == {"Shape", "Concat", "Reshape"}


@pytest.mark.parametrize(("size", "is_folded"), [("", False), ("10KB", False), ("1M", True)])
def test_large_tensors(size, is_folded):
    onnx.save(parse("g (float[1] x) => (float[6000] y) { t = Tile(w, n)  y = Pow(x, t) }", w=(3,), n=[2000]), "in.onnx")
    assert ("Tile" not in ops_in(result(f"0 --no-large-tensor {size}"))) == is_folded


@pytest.mark.parametrize(("size", "has_data"), [("1KB", True), ("100MB", False)])
def test_the_threshold_of_external_data(size, has_data):
    onnx.save(parse("g (float[900] x) => (float[900] y) { y = Add(x, w) }", w=(900,)), "in.onnx")
    result(f"0 --external-data-threshold {size}")
    assert os.path.exists("out.onnx.data") == has_data


@pytest.mark.parametrize(("opset", "number"), [("19", 19), ("latest", library.NEWEST_OPSET)])
def test_a_target_opset(opset, number):
    assert result(f"0 --target-opset {opset}").opset_import[0].version == number


@pytest.mark.parametrize(("flags", "status"), [("--check-atol 0.1", 3), ("--check-atol 2", 0), ("--check-rtol 9", 0)])
def test_tolerances(monkeypatch, flags, status):
    rule = OnnxRule("faulty_rule", op.Sin(var.x), lambda at, x: at.make.Cos(x), False, frozenset({"x"}))
    monkeypatch.setattr(pipeline, "RULES", [rule])
    assert optimize(flags) == status


@pytest.mark.parametrize(
    ("flags", "message", "status"),
    [
        ("other.onnx", "not a number of checks", 2),
        ("--test-input-shape x:1,5,4,4", "has the shape [1, 5, 4, 4], but the model takes [?, 2, ?, ?]", 1),
        ("--test-input-shape w:1", "no input named 'w'", 1),
        ("--input-data-path x:none.npy", "cannot read none.npy", 1),
        ("--unused-output c", "no output named 'c'", 1),
        ("--unused-output y z", "no output would be left", 1),
        ("--skip-optimization eliminate_deadend", "cannot be skipped", 1),
        ("--skip-optimization fuse_all", "no rule named 'fuse_all'", 1),
        ("--check-atol -1", "not negative", 1),
    ],
)
def test_a_bad_flag(capsys, flags, message, status):
    assert optimize(flags) == status
    assert message in capsys.readouterr().err and not os.path.exists("out.onnx")
