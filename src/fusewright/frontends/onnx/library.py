"""What the onnx package knows of an op: its schema, its result types and its reference."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx
from onnx import FunctionProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper
from onnx.defs import OpSchema

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.attributes import Attribute, AttributeType
from fusewright.frontends.onnx.facts import SizeTensor, code_for, dtype_for, proto_from, type_from
from fusewright.ir.node import Node
from fusewright.ir.types import Array, TensorType
from fusewright.support.interpreter import ignoring_warnings
from fusewright.support.locks import IMPORTING
from fusewright.symbolic.dims import Dim

if TYPE_CHECKING:
    from fusewright.frontends.onnx.io.source import SourceNode

NEWEST_OPSET = onnx.defs.onnx_opset_version()
OLDEST_OPSET = 7
_NEWEST_STUDIED = 29  # an op that a later opset changes is foreign to us

_DEPEND_ON_WIDTH = ("BitCast", "Cast", "CastLike", "DequantizeLinear", "DequantizePacked", "QuantizeLinear", "Range")


@functools.lru_cache(maxsize=4096)
def schema_for(op_type: str, opset: int) -> OpSchema | None:
    return onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None


@functools.lru_cache(maxsize=4096)
def defaults_for(op_type: str, opset: int) -> dict[str, Any]:
    schema = schema_for(op_type, opset)
    given = {name: each.default_value for name, each in schema.attributes.items()} if schema else {}
    values = {name: helper.get_attribute_value(each) for name, each in given.items() if each.type}
    return {name: each.decode() if isinstance(each, bytes) else each for name, each in values.items()}


def inferred(node: NodeProto, opset: int, inputs: Sequence[Node]) -> list[TensorType]:
    """The types of its outputs, by onnx's inference. Symbolic extents pass through that under made-up names."""
    names: dict[Dim, str] = {}

    def name_of(extent: Dim) -> str:
        return names.setdefault(extent, f"size{len(names)}")

    given = {name: each for name, each in zip(node.input, inputs, strict=True) if name}
    types = {name: proto_from(each.type, name_of) for name, each in given.items()}
    values = {name: _small_value(each) for name, each in given.items()}
    data = {name: numpy_helper.from_array(value) for name, value in values.items() if value is not None}
    found, extents = _result_types(node, opset, types, data), {name: extent for extent, name in names.items()}
    return [type_from(each, lambda name: extents.get(name) or facts.fresh()) for each in found]


@functools.lru_cache(maxsize=4096)
def has_reference(op_type: str) -> bool:
    with IMPORTING:
        from onnx.reference.ops import load_op

    schema: Any = schema_for(op_type, NEWEST_OPSET)
    try:
        return bool(schema.has_function or schema.has_context_dependent_function or load_op("", op_type))
    except (NotImplementedError, RuntimeError):
        return False


def function_for(node: NodeProto, opset: int, inputs: Sequence[Node]) -> FunctionProto | None:
    """The standard's own definition of the node in terms of other ops, if it has one."""
    schema: Any = schema_for(node.op_type, opset)
    plain = [x for x in schema.function_opset_versions if x <= opset]
    typed = [x for x in schema.context_dependent_function_opset_versions if x <= opset]
    try:
        if typed:
            pairs = zip(node.input, inputs, strict=True)
            types = [proto_from(each.type, str).SerializeToString() if name else b"" for name, each in pairs]
            data = schema.get_context_dependent_function_with_opset_version(max(typed), node.SerializeToString(), types)
        else:
            data = schema.get_function_with_opset_version(max(plain)) if plain else b""
    except Exception:  # it raises whatever its C++ happens to
        return None
    function: FunctionProto = FunctionProto.FromString(data)
    if not function.node:
        return None
    function.attribute_proto.extend(x.default_value for x in schema.attributes.values() if x.default_value.type)
    return function


def evaluated(node: NodeProto, opset: int, values: Sequence[Any]) -> list[Any]:
    """Its outputs, by onnx's reference, with None for absent ones. Raises ValueError for whatever that cannot do."""
    given = {name: value for name, value in zip(node.input, values, strict=True) if name}
    try:
        if node.op_type not in _DEPEND_ON_WIDTH and any(map(_is_half, values)):
            return _in_float32(node, opset, given)
        return _run(node, opset, given)
    except Exception as error:
        raise ValueError(f"the reference of {node.op_type} failed: {error}") from error


def _in_float32(node: NodeProto, opset: int, given: Mapping[str, Any]) -> list[Any]:
    """Runtimes round a 16-bit result once. The references would round, and overflow, at every step."""
    types = _result_types(node, opset, {name: _type_of(each) for name, each in given.items()}, {})
    if not all(of.tensor_type.elem_type for of, name in zip(types, node.output, strict=True) if name):
        return _run(node, opset, given)
    results = _run(node, opset, {name: x.astype(np.float32) if _is_half(x) else x for name, x in given.items()})
    return [
        None if each is None else np.asarray(each).astype(dtype_for(of.tensor_type.elem_type))
        for each, of in zip(results, types, strict=True)
    ]


def _run(node: NodeProto, opset: int, given: Mapping[str, Any]) -> list[Any]:
    with IMPORTING:
        from onnx.reference import ReferenceEvaluator  # slow to import, and most models need none of it

    inputs = [helper.make_value_info(name, _type_of(each)) for name, each in given.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    with ignoring_warnings():
        graph = helper.make_graph([node], "node", inputs, outputs)
        results = iter(ReferenceEvaluator(graph, opsets={"": opset}).run(None, dict(given)))
    return [_with_blanks(next(results)) if name else None for name in node.output]


def _with_blanks(value: object) -> object:
    """References fill a tensor of strings with the number 0, where the standard means an empty string."""
    return np.where(value == 0, "", value) if isinstance(value, np.ndarray) and value.dtype.kind == "O" else value


def _result_types(
    node: NodeProto, opset: int, types: dict[str, TypeProto], data: dict[str, TensorProto]
) -> list[TypeProto]:
    try:
        schema, imports = onnx.defs.get_schema(node.op_type, opset), [helper.make_opsetid("", opset)]
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)
    except Exception:  # it raises whatever its C++ happens to
        found = {}
    return [found.get(name, TypeProto()) for name in node.output]


def _type_of(value: object) -> TypeProto:
    if not isinstance(value, np.ndarray):
        return TypeProto()
    return helper.make_tensor_type_proto(code_for(value.dtype), value.shape)


def _is_half(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in ("float16", "bfloat16")


def _small_value(node: Node) -> Array | None:
    if isinstance(node.type, SizeTensor) and all(isinstance(each, int) for each in node.type.contents):
        return np.array(node.type.contents, node.dtype).reshape(node.shape)
    is_numeric = node.is_constant and node.dtype.kind != "O"
    return node.constant if is_numeric and (facts.static_size(node.type) or 0) <= facts.MOST_CONTENTS else None


class _SchemaSummary(NamedTuple):
    """A schema in Python's own types, which are quicker to ask."""

    inputs: range
    outputs: range
    """How many inputs and outputs there may be."""
    optional_inputs: set[int]
    types: dict[str, int]
    required: set[str]
    """The types of its attributes, and which of those must be given."""


def fits_its_schema(source: SourceNode, opset: int) -> bool:
    """A node that breaks its schema is treated as foreign, so that rules can trust inputs and attributes."""
    inputs, outputs = tuple(map(bool, source.inputs)), tuple([bool(each.name) for each in source.outputs])
    attributes = attribute_types(source.attributes, [name for name, _ in source.bodies])
    return (
        not source.domain
        and fits(source.op_type, opset, inputs, outputs, attributes)
        and (not source.bodies or _fits_its_bodies(source))
    )


def attribute_types(given: Mapping[str, Attribute], bodies: Iterable[str]) -> tuple[tuple[str, AttributeType], ...]:
    """`bodies` has the names of those that are graphs."""
    return *[(name, each.type) for name, each in given.items()], *[(name, AttributeType.GRAPH) for name in bodies]


@functools.lru_cache(maxsize=4096)
def fits(
    op_type: str,
    opset: int,
    inputs: tuple[bool, ...],
    outputs: tuple[bool, ...],
    attributes: tuple[tuple[str, AttributeType], ...],
) -> bool:
    """Whether the opset has this op in this form. `inputs` and `outputs` say which of each are present."""
    if (schema := _summary(op_type, opset)) is None:
        return False
    return (
        len(inputs) in schema.inputs
        and schema.outputs.start <= sum(outputs)
        and 0 < len(outputs) < schema.outputs.stop
        and all(is_present or place in schema.optional_inputs for place, is_present in enumerate(inputs))
        and schema.required <= {name for name, _ in attributes}
        and all(schema.types.get(name) == of for name, of in attributes)
    )


def _fits_its_bodies(source: SourceNode) -> bool:
    """Whether each is a single graph, which takes and gives as many values as the node."""
    if any(each.type == AttributeType.GRAPHS for each in source.proto.attribute):
        return False
    if source.op_type == "If":
        return all(len(body.outputs) == len(source.outputs) and not body.inputs for _, body in source.bodies)
    extra = 1 if source.op_type == "Loop" else 0  # its condition
    return all(len(body.outputs) >= len(source.outputs) + extra for _, body in source.bodies)


@functools.lru_cache(maxsize=4096)
def _summary(op_type: str, opset: int) -> _SchemaSummary | None:
    if (schema := schema_for(op_type, opset)) is None or schema.since_version > _NEWEST_STUDIED:
        return None
    return _SchemaSummary(
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        {place for place, each in enumerate(schema.inputs) if each.option == schema.FormalParameterOption.Optional},
        {name: int(each.type) for name, each in schema.attributes.items()},  # type: ignore[call-overload]
        {name for name, each in schema.attributes.items() if each.required},
    )
