"""The slips that are easy to make in a new rule are named, since most would only keep it from ever firing."""

import pkgutil
import sys

import pytest
from onnx_oracle import ops_in, parse

import fusewright as fw
from fusewright.errors import DefinitionError
from fusewright.frontends.onnx import rules
from fusewright.frontends.onnx.passes import pipeline
from fusewright.frontends.onnx.rules import declaring
from fusewright.frontends.onnx.rules.declaring import op, rule, var

MODEL = parse("g (float[N] x) => (float[N] y) { a = Neg(x)  y = Cos(a) }")


@pytest.fixture
def only_new_rules(monkeypatch):
    monkeypatch.setattr(declaring, "RULES", [])
    monkeypatch.setattr(pipeline, "RULES", declaring.RULES)


def test_a_new_rule_fires(only_new_rules):
    @rule(op.Cos(op.Neg(var.x)))
    def drop_sign_of_angle(at, x):
        return at.make.Cos(x)

    assert ops_in(fw.optimize(MODEL, check=False)) == {"Cos": 1}


@pytest.mark.parametrize(
    ("narrowed", "fires"),
    [
        ({"reads": "Abs Neg"}, True),
        ({"reads": "Cos"}, False),
        ({"needs": "Cos"}, True),
        ({"needs": "Abs"}, False),
        ({"makes": "Sin"}, True),
        ({"makes": "Gelu"}, False),
    ],
)
def test_a_rule_may_be_narrowed(only_new_rules, narrowed, fires):
    rule(op.Cos(var.x), **narrowed)(lambda at, x: at.make.Sin(x))
    assert ("Sin" in ops_in(fw.optimize(MODEL, check=False))) == fires


def test_a_misspelt_op():
    with pytest.raises(DefinitionError, match="ERF, which is not a standard ONNX op"):
        rule(op.Cos(var.x), needs="ERF")
    with pytest.raises(DefinitionError, match="ReLU, which is not a standard ONNX op"):
        op.ReLU(var.x)


def test_a_number_in_a_pattern():
    with pytest.raises(DefinitionError, match=r"const\(var.c\)"):
        op.Mul(var.x, 2)


def test_a_parameter_that_the_pattern_lacks(only_new_rules):
    with pytest.raises(DefinitionError, match="takes angle, which its pattern does not name"):
        rule(op.Cos(var.x))(lambda at, angle: angle)


def test_a_rule_that_returns_nothing(only_new_rules):
    rule(op.Cos(var.x))(lambda at, x: None)
    with pytest.raises(DefinitionError, match="returned None"):
        fw.optimize(MODEL, check=False)


def test_every_file_of_rules_is_imported_by_the_package():
    files = {f"{rules.__name__}.{each.name}" for each in pkgutil.iter_modules(rules.__path__)}
    assert files <= sys.modules.keys()


def test_every_rule_has_a_line_for_the_list_of_rules():
    assert [name for name, text in pipeline.STEPS.items() if not text] == []
