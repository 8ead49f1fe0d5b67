"""Tensors and types that are rare are written back as they were read."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_oracle import assert_close, feeds_for, ops_in, optimized, parse, run

import fusewright as fw


def test_a_weight_keeps_its_shorter_encoding():
    model = parse("g (int64[3000] x) => (int64[3000] y) { y = Add(x, k) }")
    model.graph.initializer.append(helper.make_tensor("k", TensorProto.INT64, [3000], [n % 7 for n in range(3000)]))
    assert optimized(model).graph.initializer == model.graph.initializer


@pytest.mark.parametrize("count", [5, 20_001])
def test_sub_byte_weights(count):
    text = f"g (float[{count}] x) => (float[{count}] y) {{ d = DequantizeLinear(w, s) y = Add(x, d) }}"
    model = parse(text, opset=21, w=(np.arange(count) % 15 - 7).astype(ml_dtypes.int4), s=0.5)
    stored = {(each.data_type, each.raw_data) for each in model.graph.initializer}
    assert {(each.data_type, each.raw_data) for each in optimized(model).graph.initializer} == stored


def test_sparse_tensors():
    model = parse("g (float[6] x) => (float[6] y) { a = Add(x, s) b = Identity(a) y = Mul(b, c) }")
    parts = numpy_helper.from_array(np.float32([1, 2]), "s"), numpy_helper.from_array(np.array([0, 4]))
    model.graph.sparse_initializer.append(sparse := helper.make_sparse_tensor(*parts, [6]))
    model.graph.node.insert(0, helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    result = fw.optimize(model)
    assert (result.graph.sparse_initializer, result.graph.node[0]) == (
        model.graph.sparse_initializer,
        model.graph.node[0],
    )
    assert ops_in(result) == {"Constant": 1, "Add": 1, "Mul": 1}
    assert_close(run(result, feeds_for(model)), run(model, feeds_for(model)))


def test_a_classifier_with_maps_and_keys_that_are_not_utf8():
    model = parse("g (float[N,2] x) => (float[N,2] y) { a = Identity(x) y = Softmax(a) }", domains=["ai.onnx.ml"])
    model.graph.node.append(
        helper.make_node("ZipMap", ["y"], ["m"], domain="ai.onnx.ml", classlabels_strings=["a", "b"])
    )
    maps = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model.graph.output.append(helper.make_value_info("m", helper.make_sequence_type_proto(maps)))
    result = fw.optimize(model)
    assert (result.graph.output, ops_in(result)) == (model.graph.output, {"Softmax": 1, "ZipMap": 1})
    model.graph.node[-1].attribute[0].strings[0] = b"caf\xe9"
    assert fw.optimize(model, check=False).graph.node[-1] == model.graph.node[-1]


def test_a_weights_metadata_stays_as_it_is():
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, k) }", k=(2,))
    helper.set_metadata_props(model.graph.initializer[0], {"unit": "metres"})
    assert optimized(model).graph.initializer == model.graph.initializer


def test_nodes_may_come_in_any_order():
    branches = "<then_branch = t () => (float[2] p) { p = Neg(a) }, else_branch = e () => (float[2] q) { q = Abs(x) }>"
    model = parse(f"g (float[2] x, bool c) => (float[2] y) {{ y = Exp(b) b = If(c) {branches} a = Sin(x) }}")
    assert [each.op_type for each in fw.optimize(model, check=False).graph.node] == ["Sin", "If", "Exp"]


def test_a_value_has_one_definition():
    with pytest.raises(fw.ModelError, match="'y' is defined twice"):
        fw.optimize(parse("g (float[2] x) => (float[2] y) { y = Exp(x) y = Sin(x) }"), check=False)


def test_a_custom_op_is_given_a_large_tensor_attribute():
    model = parse("g (float[2000] x) => (float[2000] y) { y = mine.Shift(x) }", domains=["mine"])
    table = np.arange(2000, dtype=np.float32)
    model.graph.node[0].attribute.append(helper.make_attribute("by", numpy_helper.from_array(table)))
    assert fw.optimize(model, check=False).graph.node[0] == model.graph.node[0]
    session = fw.load(model, custom_ops={"mine::Shift": lambda x, by: x + by})
    np.testing.assert_array_equal(session.run(None, {"x": table})[0], 2 * table)
