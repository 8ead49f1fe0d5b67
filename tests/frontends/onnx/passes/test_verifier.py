"""A pass or a rule that breaks an ONNX graph is caught at once, and named. Every test runs with the verifier on."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto
from onnx_oracle import parse

import fusewright as fw
from fusewright.errors import VerificationError
from fusewright.frontends.onnx.nodes import Placeholder
from fusewright.frontends.onnx.passes import pipeline
from fusewright.frontends.onnx.passes.verifier import OnnxVerifier
from fusewright.frontends.onnx.rules.declaring import OnnxRule, op, var
from fusewright.frontends.onnx.session import building
from fusewright.ir.node import Node

PLAIN = parse("g (float[N,3] x) => (float[N,3] y) { y = Sin(x) }", 13)
BRANCHING = parse(
    """g (bool c, float[N,3] x) => (float[N,3] y) {
        y = If(c) <then_branch = t () => (float[N,3] a) { a = Sin(x) },
                   else_branch = e () => (float[N,3] b) { b = Neg(x) }>
    }""",
    13,
)


def break_sin(monkeypatch, replacement):
    monkeypatch.setattr(pipeline, "RULES", [OnnxRule("faulty", op.Sin(var.x), replacement, False, frozenset({"x"}))])


@pytest.mark.parametrize("model", [PLAIN, BRANCHING], ids=["main graph", "subgraph"])
@pytest.mark.parametrize(
    ("replacement", "fault"),
    [
        (lambda at, x: at.make.Gelu(x), r"<Gelu: .* schema of opset 13 \(made by faulty\)"),
        (lambda at, x: at.make.Add(x), r"<Add: .* schema of opset 13 \(made by faulty\)"),
        (lambda at, x: at.make.Relu(x, alpha=1.0), r"<Relu: .* schema of opset 13 \(made by faulty\)"),
        (lambda at, x: Node(Placeholder("stray", x.type)), r"<placeholder: .* not among the graph's inputs"),
        (lambda at, x: at.make.Cast(x, to=TensorProto.DOUBLE), r"the interface changed .* -> \(float64"),
        (lambda at, x: at.make.Concat(x, x, axis=1), r"the interface changed .* -> \(float32\[.*, 6\]"),
    ],
)
def test_a_broken_rule(monkeypatch, model, replacement, fault):
    break_sin(monkeypatch, replacement)
    with pytest.raises(VerificationError, match=f"^after rewriting: {fault}"):
        fw.optimize(model, check=False)


@pytest.mark.parametrize("start", [fw.optimize, lambda model: fw.load(model).run(None, {"x": np.ones((2, 3), "f")})])
@pytest.mark.parametrize("name", ["unify_extents", "merge_equal_weights"])
def test_a_broken_pass(monkeypatch, start, name):
    monkeypatch.setattr(pipeline, name, lambda graph: replace(graph, outputs=graph.outputs * 2))
    with pytest.raises(VerificationError, match=f"^after {name}: the interface changed"):
        start(PLAIN)


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda body: replace(body, inputs=()), "<If: .* no longer fits the inputs and outputs of its then_branch"),
        (lambda body: replace(body, outputs=()), "<If: .* no longer fits the inputs and outputs of its then_branch"),
        (
            lambda body: replace(body, inputs=(Node(Placeholder("x", body.inputs[0].type)),)),
            "in a subgraph of <If: .* not among the graph's inputs",
        ),
    ],
)
def test_a_pass_that_breaks_a_subgraph_from_outside(monkeypatch, damage, fault):
    def broken(graph):
        (node,) = graph.outputs
        bodies = tuple(each._replace(graph=damage(each.graph)) for each in node.op.bodies)
        return replace(graph, outputs=(Node(replace(node.op, bodies=bodies), *node.inputs),))

    monkeypatch.setattr(pipeline, "inline_branches", broken)
    with pytest.raises(VerificationError, match=f"^after inline_decided_branch: {fault}"):
        fw.optimize(BRANCHING, check=False)


def test_a_broken_pass_that_only_load_runs(monkeypatch):
    monkeypatch.setattr(building, "narrow_products", lambda graph, tile: replace(graph, inputs=()))
    with pytest.raises(VerificationError, match=r"^after narrowing products: .* not among the graph's inputs"):
        fw.load(PLAIN).run(None, {"x": np.ones((2, 3), np.float32)})


def test_nothing_is_verified_by_default(monkeypatch):
    verified = []
    monkeypatch.setattr(OnnxVerifier, "verify", lambda *arguments: verified.append(arguments))
    monkeypatch.delenv("FUSEWRIGHT_DEBUG")
    fw.optimize(BRANCHING, check=False)
    assert not verified


def test_the_log_names_rules_and_values(monkeypatch, capsys):
    monkeypatch.setenv("FUSEWRIGHT_DEBUG", "1")
    fw.optimize(parse("g (float[N] x) => (float[N] y) { a = Identity(x)  y = Relu(a) }"), check=False)
    printed = capsys.readouterr().err
    assert "rewrite 1: drop_identity at a" in printed and "drop_repeated_op declined at y: it is the first" in printed
