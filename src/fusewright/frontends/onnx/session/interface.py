"""Reads a model's inputs, outputs and metadata from its message."""

from __future__ import annotations

from onnx import ModelProto, TensorProto, TypeProto

from fusewright.frontends.onnx.facts import dtype_for
from fusewright.frontends.onnx.session.signature import DeclaredInput, Metadata, ModelInterface, Signature, ValueInfo


def interface_of(model: ModelProto) -> ModelInterface:
    graph, entries = model.graph, {each.key: each.value for each in model.metadata_props}
    weights = {each.name for each in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    inputs = [each for each in graph.input if each.name not in weights or model.ir_version >= 4]
    overridable = [_info(each.name, each.type) for each in inputs if each.name in weights]
    descriptions = model.doc_string, graph.doc_string
    return ModelInterface(
        inputs=[_info(each.name, each.type) for each in inputs if each.name not in weights],
        overridable=overridable,
        outputs=[_info(each.name, each.type) for each in graph.output],
        metadata=Metadata(model.producer_name, graph.name, model.domain, *descriptions, model.model_version, entries),
        signature=Signature([_declared(each.name, each.type) for each in inputs], {x.name for x in overridable}),
    )


def _info(name: str, of: TypeProto) -> ValueInfo:
    return ValueInfo(name, _type_text(of), _extents(of))


def _declared(name: str, of: TypeProto) -> DeclaredInput:
    kind, tensor = of.WhichOneof("value") or "", of.tensor_type
    inner = _declared(name, getattr(of, kind).elem_type) if kind in ("sequence_type", "optional_type") else None
    return DeclaredInput(_info(name, of), kind, dtype_for(tensor.elem_type), tensor.HasField("shape"), inner)


def _type_text(of: TypeProto) -> str:
    match of.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_text(of.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(of.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element_text(of.map_type.key_type)},{_type_text(of.map_type.value_type)})"
    return f"tensor({_element_text(of.tensor_type.elem_type)})"


def _element_text(code: int) -> str:
    return str(TensorProto.DataType.Name(code)).lower() if code in TensorProto.DataType.values() else "undefined"


def _extents(of: TypeProto) -> list[int | str | None]:
    found = of.tensor_type.shape.dim
    return [x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None for x in found]
