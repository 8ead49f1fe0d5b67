"""Ops whose weights alone are quantized, to a few bits with a scale for each block."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from fusewright.frontends.onnx.extensions.quantized.base import QuantizedOp
from fusewright.frontends.onnx.facts import UNKNOWN_DTYPE, NotKnown, is_float
from fusewright.frontends.onnx.nodes import axis_in, optional
from fusewright.frontends.onnx.operator import extends
from fusewright.ir.node import Node
from fusewright.ir.types import DType
from fusewright.ops.comparison import where
from fusewright.ops.joining import take
from fusewright.ops.lowering import LoweringContext, Prepared
from fusewright.ops.nn.blocked import blocked_matmul, prepare_blocks
from fusewright.ops.nn.linear import matmul, prepare_matrix
from fusewright.ops.nn.packed import WIDTHS, bytes_for, dequantize_blocks, middle, pack_bits, unpack
from fusewright.ops.nn.quantization import per_block
from fusewright.ops.padding import pad_to_multiple
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape

_BYTES_ARE_ENOUGH = 4  # an accuracy_level
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]
_CODEBOOKS = np.array([[*_FP4, *-_FP4], _NF4], np.float32)
"""What each code of bitsandbytes stands for, by `quant_type`."""


class BlockProduct(QuantizedOp):
    """A product with a matrix of `K` rows and `N` columns, which is stored a column after another."""

    weights_at = 1

    @property
    def extents(self) -> tuple[int, int]:
        """The one that is summed over, and that of the result."""
        return self["K"], self["N"]

    def shape(self, *inputs: Node) -> Shape:
        return *inputs[0].shape[:-1], self.extents[1]

    def equalities(self, *inputs: Node) -> list[tuple[Dim, Dim]]:
        return [(inputs[0].shape[-1], self.extents[0])]

    @property
    def refusal(self) -> str | None:
        return None if min(self["K"], self["N"], self["block_size"]) > 0 else "K, N and block_size must be positive"


@extends("MatMulNBits")
class MatMulNBits(BlockProduct):
    """The input is rounded only if `accuracy_level` permits bytes."""

    takes, required = range(3, 7), ("K", "N", "block_size")
    default_values: ClassVar[Mapping[str, Any]] = {"bits": 4, "accuracy_level": 0, "weight_prepacked": 0}
    weights_with = (2, 3, 4)

    @property
    def refusal(self) -> str | None:
        if self["weight_prepacked"]:
            return "with weights that are laid out for a GPU"
        if self["bits"] not in WIDTHS or self["bits"] * self["block_size"] % 8:
            return f"with blocks of {self['block_size']} integers of {self['bits']} bits"
        return super().refusal

    def prepare(self, s: LoweringContext, weights: Tensor, *others: Any) -> Prepared:
        (scales, zeros, groups), (depth, columns) = others, self.extents
        bits, block = self["bits"], self["block_size"]
        blocks = dims.ceil_divide(depth, block)
        packed = s.reshape(weights, (columns, blocks, bytes_for(block, bits)))
        scales = s.reshape(scales, (columns, blocks))
        if zeros is not None and zeros.dtype.kind == "f":
            zeros = s.reshape(zeros, scales.shape)
        elif zeros is not None:
            zeros = unpack(s, s.reshape(zeros, (columns, bytes_for(blocks, bits))), bits, blocks)
        if groups is None:
            may_round = self["accuracy_level"] == _BYTES_ARE_ENOUGH
            return prepare_blocks(s, packed, scales, zeros, bits=bits, block=block, depth=depth, may_round=may_round)
        # Each row names its block.
        if groups.ndim != 1 or not s.is_at_least(groups.shape[0], depth):
            raise ValueError(f"g_idx has the shape {s.shown(groups.shape)}, where [{depth}] is needed")
        s.check_range("group", groups, 0, blocks - 1)
        zeros = s.expand(middle(bits), scales.shape) if zeros is None else zeros
        scales, zeros = (take(each, s.slice(groups, 0, 0, depth), axis=1) for each in (scales, zeros))
        integers = s.slice(s.reshape(unpack(s, packed, bits, block), (columns, blocks * block)), 1, 0, depth)
        return prepare_matrix(dequantize_blocks(s, integers, scales, zeros, 1).T, s.tile)

    def lower(self, s: LoweringContext, *inputs: Any) -> Tensor:
        result = blocked_matmul(s, inputs[0], inputs[1], self["block_size"])
        return s.with_bias(result, optional(inputs, 5), axis=-1)

    def primitives(self, s: LoweringContext, *inputs: Any) -> Any:
        """Empty weights stand for zeros: an adapter that is switched off."""
        if 0 not in inputs[1].shape:
            return super().primitives(s, *inputs)
        zeros = s.expand(as_tensor(np.float32(0)), self.shape(inputs[0].node))
        return s.with_bias(zeros, optional(inputs, 5), axis=-1)


class DequantizingMatMul(QuantizedOp):
    """No file has it. It stands for a MatMul with the result of a DequantizeLinear whose blocks run down the columns.

    It takes the input, and then the operands of the DequantizeLinear: integers of `bits` bits that may be `signed`.
    With `transB`, those have the columns first.
    """

    weights_at, weights_with, widens_weights = 1, (2, 3), True

    def shape(self, *inputs: Node) -> Shape:
        return *inputs[0].shape[:-1], inputs[1].shape[0 if self["transB"] else 1]

    def prepare(self, s: LoweringContext, weights: Tensor, *others: Any) -> Prepared:
        codes, scales, zeros = (x if x is None or self["transB"] else x.T for x in (weights, *others))
        (columns, depth), bits, block = codes.shape, self["bits"], self["block_size"]
        blocks, offset = (columns, dims.ceil_divide(depth, block)), self["signed"] << bits - 1
        codes = pad_to_multiple(s.sizes, (codes.astype(np.int16) + offset).astype(np.uint8), 1, block)
        if zeros is not None:
            zeros = s.conform(zeros, blocks).astype(np.float32) + offset
        elif not self["signed"]:
            zeros = s.expand(as_tensor(np.float32(0)), blocks)
        packed = pack_bits(s, s.reshape(codes, (*blocks, block)), bits)
        return prepare_blocks(s, packed, s.conform(scales, blocks), zeros, bits=bits, block=block, depth=depth)

    def lower(self, s: LoweringContext, a: Tensor, b: Prepared, *_: Any) -> Tensor:
        return blocked_matmul(s, a, b, self["block_size"])


@extends("MatMulBnb4")
class MatMulBnb4(BlockProduct):
    """Each weight is a code for one of 16 floats. Its blocks run on from one column to the next."""

    takes, required = range(3, 4), ("K", "N", "block_size", "quant_type")
    default_values: ClassVar[Mapping[str, Any]] = {"transB": 1, "training_mode": 0}
    weights_with = (2,)

    @property
    def extents(self) -> tuple[int, int]:
        return (self["K"], self["N"]) if self["transB"] else (self["N"], self["K"])

    @property
    def refusal(self) -> str | None:
        return super().refusal if self["quant_type"] in (0, 1) else f"with the quant_type {self['quant_type']}"

    def prepare(self, s: LoweringContext, weights: Tensor, *others: Any) -> Prepared:
        count = self["K"] * self["N"]
        codes = unpack(s, s.reshape(weights, (bytes_for(count, 4),)), 4, count, highest_first=True)
        scales = per_block(s, others[0], codes, 0, self["block_size"])
        values = take(as_tensor(_CODEBOOKS[self["quant_type"]]), codes, axis=0) * scales
        matrix = s.reshape(values, (self["N"], self["K"]))
        return prepare_matrix(matrix.T if self["transB"] else matrix, s.tile)

    def lower(self, s: LoweringContext, a: Tensor, b: Prepared, _: Any) -> Tensor:
        return matmul(s, a, b)


@extends("GatherBlockQuantized")
class GatherBlockQuantized(QuantizedOp):
    """Only the slices that are taken are dequantized. An index that is out of range gives zeros.

    A table of uint8 has several integers in each byte. One of another type has a number in each element.
    """

    takes = range(3, 5)
    default_values: ClassVar[Mapping[str, Any]] = {"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1}
    weights_at, weights_with, widens_weights = 0, (3,), True

    def dtype(self, *inputs: Node) -> DType:
        return inputs[2].dtype

    def shape(self, *inputs: Node) -> Shape:
        own = self._unpacked_shape(inputs[0])
        axis = axis_in(self["gather_axis"], len(own))
        return *own[:axis], *inputs[1].shape, *own[axis + 1 :]

    def _unpacked_shape(self, table: Node) -> Shape:
        if table.dtype == UNKNOWN_DTYPE:
            raise NotKnown
        return *table.shape[:-1], table.shape[-1] * (8 // self["bits"] if table.dtype == np.uint8 else 1)

    @property
    def refusal(self) -> str | None:
        is_known = self["bits"] in WIDTHS and self["block_size"] >= 0
        return None if is_known else f"with blocks of {self['block_size']} integers of {self['bits']} bits"

    def prepare(self, s: LoweringContext, weights: Tensor, *others: Any) -> Prepared:
        """The table and its zero points, if it has any, in the narrowest types that kernels hold."""
        dtype = weights.dtype if weights.dtype == np.uint8 else np.float16 if is_float(weights.dtype) else np.int8
        zeros = tuple(each.astype(dtype) for each in others if each is not None)
        return Prepared(self._unpacked_shape(weights.node), weights.astype(dtype), zeros)

    def lower(self, s: LoweringContext, table: Prepared, indices: Tensor, scales: Tensor, _: Any = None) -> Tensor:
        shape, bits, is_packed = table.shape, self["bits"], table.tensor.dtype == np.uint8
        axis, block_axis = (axis_in(self[name], len(shape)) for name in ("gather_axis", "quantize_axis"))
        if is_packed and not axis < block_axis == len(shape) - 1:
            raise ValueError("a table of uint8 must be quantized along its last axis, and gathered along another")
        block, extent = self["block_size"] or s.sizes.pin(shape[block_axis]), as_tensor(shape[axis])
        blocks = (*shape[:block_axis], dims.ceil_divide(shape[block_axis], block), *shape[block_axis + 1 :])
        is_inside = (indices >= -extent) & (indices < extent)
        places = where(is_inside, indices % extent, 0)
        values = take(table.tensor, places, axis=axis)
        values = (unpack(s, values, bits, shape[-1]) if is_packed else values).astype(scales.dtype)

        def of_each_value(parameter: Tensor, is_packed: bool = False) -> Tensor:
            whole = s.expand(parameter, (*blocks[:-1], bytes_for(blocks[-1], bits)) if is_packed else blocks)
            if axis == block_axis:
                return take(whole, places // block, axis=axis)
            taken = take(whole, places, axis=axis)
            moved_axis = block_axis if block_axis < axis else block_axis + indices.ndim - 1
            return per_block(s, unpack(s, taken, bits, blocks[-1]) if is_packed else taken, values, moved_axis, block)

        if table.others or is_packed:
            zeros = of_each_value(table.others[0], is_packed) if table.others else middle(bits)
            values = values - zeros.astype(scales.dtype)
        return where(is_inside[(..., *[None] * (len(shape) - axis - 1))], values * of_each_value(scales), 0)
