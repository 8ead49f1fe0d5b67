"""What the onnx package knows of an op: its schema, its result types and its reference."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TypeProto, helper, numpy_helper
from onnx.defs import OpSchema

from fusewright.algebra.dims import Dim
from fusewright.ir.node import Node
from fusewright.ir.types import Array, TensorType
from fusewright.onnx.facts import MOST_CONTENTS, SizeTensor, Unranked, fresh, static_size
from fusewright.onnx.protos import proto_from, type_from

NEWEST_OPSET = onnx.defs.onnx_opset_version()


@functools.cache
def schema_for(op_type: str, opset: int) -> OpSchema | None:
    return onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None


@functools.cache
def defaults_for(op_type: str, opset: int) -> dict[str, Any]:
    schema = schema_for(op_type, opset)
    given = {name: each.default_value for name, each in schema.attributes.items()} if schema else {}
    values = {name: helper.get_attribute_value(each) for name, each in given.items() if each.type}
    return {name: each.decode() if isinstance(each, bytes) else each for name, each in values.items()}


def inferred(node: NodeProto, opset: int, inputs: Sequence[Node]) -> list[TensorType]:
    """Sizes pass through under made-up names."""
    extents: dict[str, Dim] = {}

    def name_of(extent: Dim) -> str:
        extents[name := f"size{hash(extent)}"] = extent
        return name

    given = {name: each for name, each in zip(node.input, inputs, strict=True) if name}
    types = {name: proto_from(each.type, name_of) for name, each in given.items()}
    data = {name: numpy_helper.from_array(x) for name, each in given.items() if (x := _small_value(each)) is not None}
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        imports = [helper.make_opsetid("", opset)]
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)
    except Exception:  # it raises whatever its C++ happens to
        return [Unranked()] * len(node.output)
    return [type_from(found.get(name, TypeProto()), lambda name: extents.get(name) or fresh()) for name in node.output]


def evaluated(node: NodeProto, opset: int, values: Sequence[Any]) -> list[Any]:
    """Raises ValueError for whatever the reference cannot do. An absent output is None."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and most models need none of it

    given = {name: value for name, value in zip(node.input, values, strict=True) if name}
    inputs, outputs = ([onnx.ValueInfoProto(name=x) for x in names if x] for names in (node.input, node.output))
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = helper.make_graph([node], "node", inputs, outputs)
            results = iter(ReferenceEvaluator(graph, opsets={"": opset}).run(None, given))
        return [next(results) if name else None for name in node.output]
    except Exception as error:
        raise ValueError(f"the reference of {node.op_type} failed: {error}") from error


def _small_value(node: Node) -> Array | None:
    if isinstance(node.type, SizeTensor) and all(isinstance(each, int) for each in node.type.contents):
        return np.array(node.type.contents, node.dtype).reshape(node.shape)
    is_small = node.is_constant and node.dtype.kind != "O" and (static_size(node.type) or 0) <= MOST_CONTENTS
    return node.constant if is_small else None
