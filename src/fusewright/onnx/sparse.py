"""Carries sparse tensors through onnx-ir, which has no place for them, as attributes of foreign nodes."""

from __future__ import annotations

from onnx import AttributeProto, SparseTensorProto, helper

from fusewright.onnx.files.model import Model

_MARK = "fusewright.sparse."
_INITIALIZER = _MARK + "initializer"


def wrap(model: Model) -> None:
    """The model is changed in place."""
    for scope, _ in model.scopes():
        for attribute in (attribute for node in scope.node for attribute in node.attribute):
            if attribute.type in (AttributeProto.SPARSE_TENSOR, AttributeProto.SPARSE_TENSORS):
                attribute.CopyFrom(_text_attribute(_MARK + attribute.name, attribute.SerializeToString()))
        if tensors := getattr(scope, "sparse_initializer", None):
            defaults = {each.name for each in scope.input}
            for tensor in (each for each in tensors if each.values.name not in defaults):
                node = scope.node.add(op_type=_INITIALIZER, output=[tensor.values.name])
                node.attribute.append(_text_attribute("tensor", tensor.SerializeToString()))


def unwrap(model: Model) -> None:
    for scope, _ in model.scopes():
        for place, node in reversed(list(enumerate(scope.node))):
            for attribute in (each for each in node.attribute if each.name.startswith(_MARK)):
                attribute.ParseFromString(bytes.fromhex(attribute.s.decode()))
            if node.op_type == _INITIALIZER:
                scope.sparse_initializer.append(
                    SparseTensorProto.FromString(bytes.fromhex(node.attribute[0].s.decode()))
                )
                scope.sparse_initializer[-1].values.name = node.output[0]
                del scope.node[place]


def _text_attribute(name: str, data: bytes) -> AttributeProto:
    return helper.make_attribute(name, data.hex())
