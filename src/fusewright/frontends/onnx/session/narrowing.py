"""Takes DequantizeLinear into the Conv, Gemm or MatMul that reads it, so that the factors stay as narrow as the file's.

Bytes times bytes become an integer product, whose exact sums are then scaled. A QuantizeLinear that follows is
elementwise work like any other, and fuses into the product's epilogue. If only the weights are quantized, the sums are
floats: blocks are unpacked in the microkernel, and any other scale moves behind the product. A MaxPool
compares the bytes themselves.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.extensions.quantized.blocks import DequantizingMatMul
from fusewright.frontends.onnx.nodes import ABSENT, constant, optional
from fusewright.frontends.onnx.operator import Operator, op_of
from fusewright.frontends.onnx.ops.quantization import ConvInteger, Dequantize, Quantize
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ir.types import Array
from fusewright.ops.products import WHOLE, TileShape

_BITS = {"int8": 8, "uint8": 8, "int4": 4, "uint4": 4, "int2": 2, "uint2": 2}
_POOLS_BYTES = 12  # the opset
_SMALLEST_SCALE, _LARGEST_RESCALED = 1e-30, 1e15
_MOST_RESCALED = 1 << 16  # elements
_DEEPEST = (1 << 31) // 255**2  # more products of bytes might overflow their int32 sum


def narrow_products(graph: Graph, tile: TileShape) -> Graph:
    """For a graph that is to be run. It may then have ops that no file can."""
    if not any(isinstance(node.op, Dequantize) for node in graph.nodes):
        return graph
    graph = graph.rebuild(partial(_narrowed, in_integers=tile != WHOLE))  # the library multiplies only floats
    rounded: set[Node] = set()  # by the scaling of integer sums, so that one more rounding changes nothing in kind
    for node in graph.nodes:
        if node.op.name in ("ConvInteger", "MatMulInteger") or not rounded.isdisjoint(node.inputs):
            rounded.add(node)
    return graph.rebuild(lambda node, inputs: _without_division(node, inputs) if node in rounded else None)


def _without_division(node: Node, inputs: tuple[Node, ...]) -> Node | None:
    """A QuantizeLinear multiplies by its scale's reciprocal, since dividing would take half of an epilogue's time.

    Even that is saved if it reads a scaled value, or a sum of two, whose own constants can take the factor.
    """
    if not isinstance(op := node.op, Quantize) or op["precision"] or not inputs[0].dtype == inputs[1].dtype == "f":
        return None
    scale = inputs[1].constant
    if scale is None or scale.size != 1 or not _SMALLEST_SCALE < abs(scale.item()) < 1 / _SMALLEST_SCALE:
        return None
    x, factor = inputs[0], 1 / scale.reshape(())
    if x.op.name == "Add":
        first, second = (_rescaled(term, factor) for term in x.inputs)
        steps = first and second and Node(x.op, first, second)
    else:
        steps = _rescaled(x, factor)
    return Node(op, steps or _beside(op, "Mul", x, constant(factor)), constant(np.ones_like(scale)), *inputs[2:])


def _rescaled(x: Node, factor: Array) -> Node | None:
    """`x` times the factor, if that only changes a constant, and leaves it of moderate size."""
    if x.op.name == "Reshape" and x.inputs[0].op.name != "Reshape":  # as a bias is
        inner = _rescaled(x.inputs[0], factor)
        return inner and Node(x.op, inner, *x.inputs[1:])
    own = x.inputs[1] if x.op.name == "Mul" or _gives_float32(x) else x
    if not own.is_constant or facts.bulk(own.type) > _MOST_RESCALED:
        return None
    values = own.op.evaluate().astype(float) * float(factor)
    if not np.all((values == 0) | ((abs(values) > _SMALLEST_SCALE) & (abs(values) < _LARGEST_RESCALED))):
        return None
    scaled = constant(values.astype(np.float32))
    return scaled if own is x else Node(x.op, x.inputs[0], scaled, *x.inputs[2:])


def _narrowed(node: Node, inputs: tuple[Node, ...], in_integers: bool) -> Node | None:
    op = node.op
    if op.name == "MaxPool":
        return _pooled_in_bytes(op_of(node), inputs[0])
    if not isinstance(op, Operator) or (axes := _result_axes(op, inputs)) is None:
        return None
    (x, weights), bias, (own_axis, later_axes) = inputs[:2], optional(inputs, 2), axes
    along = [-1, *[1] * later_axes]
    if op_of(weights)["block_size"]:
        result = _with_blocks(op, x, weights, own_axis)
    elif (scales := _scales_along(weights, own_axis)) is None:
        return None
    elif in_integers and (sums := _integer_sums(op, x, weights, own_axis)):
        scales = scales * x.inputs[1].op.evaluate().reshape(()) * np.float32(op["alpha"] if op.name == "Gemm" else 1)
        result = _beside(op, "Mul", _beside(op, "Cast", sums, to=TensorProto.FLOAT), constant(scales.reshape(along)))
    else:
        whole = op_of(weights).on(weights.inputs[0], constant(np.ones_like(scales)), *weights.inputs[2:])
        result = _beside(op, "Mul", op.on(x, whole), constant(scales.reshape(along)))
    if result is None or bias is None:
        return result
    return _beside(op, "Add", result, _beside(op, "Reshape", bias, constant(along, np.int64)) if later_axes else bias)


def _pooled_in_bytes(pool: Operator, x: Node) -> Node | None:
    """The largest byte stands for the largest float, if the scale is positive."""
    if not (_is_of_bytes(x) and pool.outputs == (True,) and pool.opset >= _POOLS_BYTES):
        return None
    may_miss_the_image = max(pool["dilations"] or [1]) > 1 or max(pool["pads"] or [0]) >= min(pool["kernel_shape"])
    if may_miss_the_image or not 0 < x.inputs[1].op.evaluate().item() < np.inf:
        return None
    return Node(x.op, Node(pool, x.inputs[0]), *x.inputs[1:])


def _is_of_bytes(node: Node) -> bool:
    """Whether it is dequantized from bytes, all with one constant scale and zero point."""
    if not _gives_float32(node) or node.inputs[0].dtype.char not in "bB":
        return False
    return all(each is ABSENT or (each.is_constant and facts.bulk(each.type) == 1) for each in node.inputs[1:])


def _result_axes(op: Operator, inputs: tuple[Node, ...]) -> tuple[int, int] | None:
    """The axis of the weights that has the results, and how many axes follow those in the product."""
    if op.name not in ("Conv", "Gemm", "MatMul") or not _gives_float32(weights := inputs[1]):
        return None
    if not all(each.is_constant or each is ABSENT for each in weights.inputs):
        return None
    rank = len(facts.shape_if_known(weights.type) or ())
    if op.name == "Conv":
        return (0, rank - 2) if rank > 2 else None
    return (0 if op["transB"] else 1, 0) if rank == 2 and op["beta"] in (None, 1) else None


def _gives_float32(node: Node) -> bool:
    """Whether it is a DequantizeLinear, and does its arithmetic in float32."""
    return isinstance(node.op, Dequantize) and node.dtype == node.inputs[1].dtype == np.float32


def _scales_along(weights: Node, axis: int) -> Array | None:
    """If they vary along no other axis."""
    scales: Array = weights.inputs[1].op.evaluate()
    is_along = scales.ndim == 1 and op_of(weights)["axis"] in (axis, axis - weights.type.rank)
    return scales if scales.size == 1 or is_along else None


def _integer_sums(op: Operator, x: Node, weights: Node, own_axis: int) -> Node | None:
    """The product of the integers themselves, if all are bytes, and the input has one constant scale."""
    if not _is_of_bytes(x) or op["transA"] or weights.inputs[0].dtype.char not in "bB":
        return None
    data, stored = x.inputs[0], weights.inputs[0]
    is_shallow = facts.bulk(stored.type) <= _DEEPEST * stored.shape[own_axis]  # type: ignore[operator]
    if not (is_shallow and op.dialect.has("MatMulInteger")):
        return None
    zeros = [optional(each.inputs, 2) or ABSENT for each in (x, weights)]
    if op.name == "Conv":
        return _named_as(op, Node(ConvInteger(op.dialect, "ConvInteger", op.given), data, stored, *zeros))
    return _beside(op, "MatMulInteger", data, _beside(op, "Transpose", stored) if op["transB"] else stored, *zeros)


def _with_blocks(op: Operator, x: Node, weights: Node, own_axis: int) -> Node | None:
    """If the blocks lie along the axis that is summed."""
    dequantize, (codes, scales, *_) = op_of(weights), weights.inputs
    is_plain = op.name != "Conv" and not op["transA"] and op["alpha"] in (None, 1)
    is_summed = dequantize["axis"] in (1 - own_axis, -1 - own_axis) and dequantize["block_size"] > 0
    if not (is_plain and is_summed and codes.dtype.name in _BITS and scales.type.rank == 2):
        return None
    form = {"bits": _BITS[codes.dtype.name], "signed": int(codes.dtype.name[0] == "i"), "transB": 1 - own_axis}
    blocked = DequantizingMatMul(op.dialect, "DequantizingMatMul")
    return _named_as(op, blocked.on(x, *weights.inputs, block_size=dequantize["block_size"], **form))


def _beside(owner: Operator, op_type: str, *inputs: Node, **attributes: Any) -> Node:
    return _named_as(owner, getattr(owner.dialect, op_type)(*inputs, **attributes))


def _named_as(owner: Operator, node: Node) -> Node:
    """A node that errors and reports call by its owner's name."""
    return Node(replace(op_of(node), source=owner.source), *node.inputs)
