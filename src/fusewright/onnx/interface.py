"""The changes that a user may ask for in a model's inputs, outputs and opset. Each gives a new model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx import TensorShapeProto, ValueInfoProto, helper, version_converter

from fusewright.errors import ModelError
from fusewright.onnx import sparse
from fusewright.onnx.files.model import STANDARD_DOMAINS, Model
from fusewright.onnx.functions import can_inline
from fusewright.onnx.library import NEWEST_OPSET
from fusewright.onnx.reader import OLDEST_OPSET, deserialized

Extent = int | str | None
"""A number, the name of a dynamic extent, or None for one without a name."""


def required_inputs(model: Model) -> list[ValueInfoProto]:
    graph = model.proto.graph
    defaults = {each.name for each in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))}
    return [each for each in graph.input if each.name not in defaults]


def with_input_shapes(model: Model, shapes: Mapping[str, Sequence[Extent]]) -> Model:
    """The name "" is the model's only input."""
    model = model.copy()
    graph, required = model.proto.graph, required_inputs(model)
    inputs = {each.name: each for each in graph.input} | ({"": required[0]} if len(required) == 1 else {})
    for name, shape in shapes.items():
        if name not in inputs:
            fault = f"there is no input named {name!r}" if name else "a shape needs the name of its input"
            raise ModelError(f"{fault}; the inputs are {', '.join(repr(each.name) for each in required)}")
        if not inputs[name].type.HasField("tensor_type"):
            raise ModelError(f"the input {name!r} is not a tensor")
        old, new = (tensor := inputs[name].type.tensor_type).shape.dim, list(map(_dimension, shape))
        if tensor.HasField("shape") and len(old) != len(new):
            raise ModelError(f"the input {inputs[name].name!r} has {len(old)} axes, not {len(new)}")
        if any(
            a.HasField("dim_value") and a.dim_value >= 0 and a.dim_value != b.dim_value
            for a, b in zip(old, new, strict=False)
        ):
            _forget_fixed_extents(model)
        tensor.shape.CopyFrom(TensorShapeProto(dim=new))
    return model


def _dimension(extent: Extent) -> TensorShapeProto.Dimension:
    if isinstance(extent, str):
        return TensorShapeProto.Dimension(dim_param=extent)
    return TensorShapeProto.Dimension(dim_value=None if extent is None or extent == -1 else _checked(extent))


def _checked(extent: int) -> int:
    if int(extent) != extent or not 0 <= extent < 2**63:
        raise ModelError(f"{extent!r} is not an extent")
    return int(extent)


def _forget_fixed_extents(model: Model) -> None:
    """They followed from an extent that has now changed."""
    for scope, depth in model.scopes():
        declared = (*scope.value_info, *scope.output, *(scope.input if depth else ()))
        for value in (each for each in declared if isinstance(each, ValueInfoProto)):
            for dimension in value.type.tensor_type.shape.dim:
                dimension.ClearField("dim_value")


def with_outputs(model: Model, names: Sequence[str]) -> Model:
    model = model.copy()
    graph = model.proto.graph
    known = {name for node in graph.node for name in node.output} | {x.name for x in (*graph.input, *graph.initializer)}
    if missing := [name for name in names if not name or name not in known]:
        raise ModelError(f"there is no value named {missing[0]!r} in the main graph")
    declared = {each.name: each for each in (*map(_without_extents, graph.value_info), *graph.input, *graph.output)}
    outputs = [declared.get(name, ValueInfoProto(name=name)).SerializeToString() for name in dict.fromkeys(names)]
    graph.ClearField("output")
    graph.output.extend(map(ValueInfoProto.FromString, outputs))
    return model


def _without_extents(value: ValueInfoProto) -> ValueInfoProto:
    """Those of an inner value may be stale."""
    copy: ValueInfoProto = ValueInfoProto.FromString(value.SerializeToString())
    for dimension in copy.type.tensor_type.shape.dim:
        dimension.Clear()
    return copy


def with_opset(model: Model, opset: int) -> Model:
    if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise ModelError(f"the opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, not {opset}")
    if opset == model.opset:
        return model
    if model.proto.functions and not can_inline(model):
        raise ModelError("the opset cannot be changed, since the model's local functions cannot be inlined")
    source = deserialized(model, inline=True)
    notes = {node.name: node.metadata_props for node in source.graph if node.name and node.metadata_props}
    try:
        converted = version_converter.convert_version(ir.serde.serialize_model(source), opset)
    except Exception as error:  # it raises whatever its C++ happens to
        reason = str(error).rpartition("failed: ")[2].strip()
        raise ModelError(f"cannot convert the model from opset {model.opset} to {opset}: {reason}") from None
    result = model.copy()  # the converter drops metadata, and infers shapes for the outputs
    proto, graph = result.proto, result.proto.graph
    for name in ("node", "initializer"):
        graph.ClearField(name)
        getattr(graph, name).extend(getattr(converted.graph, name))
    graph.ClearField("sparse_initializer")
    for node in graph.node:
        if not node.metadata_props:
            helper.set_metadata_props(node, notes.get(node.name, {}))
    proto.ClearField("functions")
    proto.ClearField("opset_import")
    proto.opset_import.extend(each for each in converted.opset_import if each.domain not in STANDARD_DOMAINS)
    proto.opset_import.append(helper.make_opsetid("", opset))
    version = max(proto.ir_version, helper.find_min_ir_version_for(proto.opset_import[-1:], ignore_unknown=True))
    if proto.ir_version < 4 <= version:  # from then on, a weight that is listed as an input is only a default
        inputs = [each.SerializeToString() for each in required_inputs(result)]
        graph.ClearField("input")
        graph.input.extend(map(ValueInfoProto.FromString, inputs))
    proto.ir_version = version
    sparse.unwrap(result)
    return result
