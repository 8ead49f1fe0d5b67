"""Linear layers: folds scales and shifts into their weights, in float64, and chooses between MatMul and Gemm."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.facts import FLOATS
from fusewright.frontends.onnx.nodes import Scaled, Weight, optional, stored_bytes
from fusewright.frontends.onnx.operator import op_of
from fusewright.frontends.onnx.ops.reductions import BatchNormalization
from fusewright.frontends.onnx.rules.builders import narrowed
from fusewright.frontends.onnx.rules.declaring import MatchSite, Outcome, any_of, is_a, op, private, rule, var
from fusewright.frontends.onnx.rules.queries import is_dequantized, order_of, stretches
from fusewright.ir.node import Node
from fusewright.ir.types import Array
from fusewright.passes.rewrite.patterns import const
from fusewright.passes.rewrite.rules import Decline
from fusewright.symbolic import dims

MOST_SCALED_BYTES = 128 << 20
_LARGEST_COPIED = 1024  # bytes of a shared weight
_MOST_COPIED_BIASES = 4096
_LAYER = private("layer", "Conv ConvTranspose Gemm MatMul BatchNormalization InstanceNormalization")


class Affine(NamedTuple):
    """`x * scale + shift`, with one of each for every channel. Either may be None."""

    scale: Array | None
    shift: Array | None


@rule(any_of("BatchNormalization", _LAYER, *map(const, (var.a, var.b, var.c, var.d))), changes_rounding=True)
def fold_batch_norm(at: MatchSite, layer: Node) -> Outcome:
    """A BatchNormalization goes into the convolution, the matrix product or the normalization before it."""
    if not at.op.is_for_inference:
        return Decline("it is training")
    if is_a(layer, "MatMul") and any(len(each.shape) != 2 for each in layer.inputs):
        return Decline("the product cannot be a Gemm")
    gain, bias, mean, variance = map(_in_float64, at.node.inputs[1:])
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + at.op["epsilon"])
        return _followed_by(at, layer, Affine(scale, bias - mean * scale))


@rule(any_of("Mul Div", _LAYER, const(var.c)), changes_rounding=True)
def fold_scale(at: MatchSite, layer: Node, c: Node) -> Outcome:
    """A factor for each output channel goes into the weights."""
    with np.errstate(all="ignore"):
        factor = _per_channel(c, layer, _channel_axis(layer))
        return _followed_by(at, layer, Affine(1 / factor if is_a(at.node, "Div") else factor, None))


@rule(any_of("Add Sub", _LAYER, const(var.c)), changes_rounding=True)
def fold_bias(at: MatchSite, layer: Node, c: Node) -> Outcome:
    """A constant for each output channel goes into the bias."""
    if is_a(layer, "MatMul"):
        return Decline("MatMul has no bias")
    shift = _per_channel(c, layer, _channel_axis(layer))
    return _followed_by(at, layer, Affine(None, -shift if is_a(at.node, "Sub") else shift))


def _followed_by(at: MatchSite, layer: Node, affine: Affine) -> Outcome:
    """The layer, with the affine map that follows it folded into its weights and its bias."""
    x, weight, bias = layer.inputs[0], layer.inputs[1], optional(layer.inputs, 2)
    if layer.dtype not in FLOATS or is_dequantized(x, weight):
        return Decline("the layer is not a plain float one")
    if isinstance(layer.op, BatchNormalization) and not layer.op.is_for_inference:
        return Decline("the layer is training")
    biases = [_new_bias(at, layer, affine)] if bias or affine.shift is not None else []
    if affine.scale is not None:
        weight = _scaled(at, weight, _along_outputs(layer, affine.scale))
    if is_a(layer, "MatMul") and biases:
        return at.make.Gemm(x, weight, *biases)
    return op_of(layer).on(x, weight, *biases, *layer.inputs[3:], beta=None)


def _new_bias(at: MatchSite, layer: Node, affine: Affine) -> Node:
    (scale, shift), bias = affine, optional(layer.inputs, 2)
    old = _in_float64(bias) * (op_of(layer)["beta"] if is_a(layer, "Gemm") else 1) if bias else np.zeros(())
    if old.size > 1 and old.shape[-1:] == (1,):
        raise ValueError("a bias for each row would become one for each element")
    if bias and at.is_shared(bias) and old.size > _MOST_COPIED_BIASES:
        raise ValueError("a large bias is shared")
    return narrowed(old * (1 if scale is None else scale) + (0 if shift is None else shift), bias or layer)


def _along_outputs(layer: Node, scale: Array) -> Array:
    """A factor for each output channel, shaped to multiply the weights."""
    op, shape = op_of(layer), _shape_of_constant(layer.inputs[1])
    if is_a(layer, "MatMul") and len(shape) < 2:
        raise ValueError("the weight is a vector")
    if is_a(layer, "ConvTranspose"):  # its weights are (inputs, outputs of a group, ...)
        scale = np.repeat(scale.reshape(op["group"], -1), shape[0] // op["group"], axis=0)
    elif is_a(layer, "MatMul") or (is_a(layer, "Gemm") and not op["transB"]):
        return scale
    return scale.reshape(scale.shape + (1,) * (len(shape) - scale.ndim))


def _shape_of_constant(weight: Node) -> tuple[int, ...]:
    if not weight.is_constant:
        raise ValueError("the weight is not a constant")
    return dims.evaluate_all(weight.shape, {})


def _channel_axis(layer: Node) -> int:
    return -1 if is_a(layer, "MatMul Gemm") else 1


def _per_channel(c: Node, x: Node, axis: int) -> Array:
    if c.dtype not in FLOATS:
        raise ValueError("the constant is not a float")
    channels, own = x.shape[axis], (1,) * (len(x.shape) - len(c.shape)) + c.shape
    if not isinstance(channels, int) or len(own) > len(x.shape) or facts.static_size(c.type) != own[axis]:
        raise ValueError("the constant varies along another axis than the channels")
    return np.broadcast_to(_in_float64(c).ravel(), channels)


def _in_float64(c: Node) -> Array:
    if not c.is_constant or (stored_bytes(c.type) or 0) > MOST_SCALED_BYTES // 16:
        raise ValueError("a parameter is not a small constant")
    return np.asarray(c.op.evaluate(), float)


def _scaled(at: MatchSite, weight: Node, factor: Array) -> Node:
    size, shape = stored_bytes(weight.type) or 0, _shape_of_constant(weight)
    if size > MOST_SCALED_BYTES or (at.is_shared(weight) and size > _LARGEST_COPIED):
        raise ValueError("the weight is shared, or is too large")
    if np.broadcast_shapes(factor.shape, shape) != shape:
        raise ValueError("the factors do not fit the weight")
    scaled = Scaled(weight, factor)
    if weight.dtype in FLOATS[1:] and scaled.peak < float(np.finfo(weight.dtype).max):  # so the product can wait
        return Node(scaled)
    new = scaled.value
    if not np.isfinite(_peaks(new, factor)).all() or _underflows(weight, new, factor):
        raise ValueError("the scaled weights would overflow or underflow")
    return Node(scaled) if isinstance(weight.op, Weight) else narrowed(new, weight)


def _underflows(weight: Node, new: Array, factor: Array) -> bool:
    """Whether float16 weights would be left with only a few digits. In wider types, such a channel is a dead one."""
    if new.dtype != np.float16:
        return False
    before, after, tiny = _peaks(weight.op.evaluate(), factor), _peaks(new, factor), np.finfo(np.float16).tiny
    return bool(((before >= tiny) & (after < tiny) & (factor.squeeze() != 0)).any())


def _peaks(weights: Array, factor: Array) -> Array:
    """The largest magnitude among the weights that each factor multiplies, without a copy of them."""
    axes = tuple(axis for axis in range(-weights.ndim, 0) if -axis > factor.ndim or factor.shape[axis] == 1)
    return np.asarray(np.maximum(weights.max(axes, initial=0), -weights.min(axes, initial=0)))


_SCALING = private("scaling", "Mul Div", var.x, const(var.c))


@rule(any_of("Conv Gemm", _SCALING, const(var.weight), ...), changes_rounding=True)
def fold_scale_of_input(at: MatchSite, scaling: Node, x: Node, c: Node, weight: Node) -> Outcome:
    """A factor for each input channel goes into the weights of a Conv or a Gemm."""
    if is_a(x, "Mul") or stretches(c, x) or at.op["transA"]:  # runtimes know an activation by its last factor
        return Decline("the factor belongs to what comes before")
    if is_dequantized(x):
        return Decline("runtimes would quantize the weights")
    with np.errstate(all="ignore"):
        factor = _per_channel(c, x, _channel_axis(at.node))
        factor = 1 / factor if is_a(scaling, "Div") else factor
    if is_a(at.node, "Conv"):
        factor = np.repeat(factor.reshape(at.op["group"], -1), weight.shape[0] // at.op["group"], axis=0)
        factor = factor.reshape(factor.shape + (1,) * (len(weight.shape) - 2))
    elif not at.op["transB"]:
        factor = factor[:, None]
    return op_of(at.node).on(x, _scaled(at, weight, factor), *at.node.inputs[2:])


@rule(any_of("Add", private("product", "MatMul Gemm", var.a, var.b), var.c), changes_rounding=True)
def make_gemm(at: MatchSite, product: Node, a: Node, b: Node, c: Node) -> Outcome:
    """A product of matrices and an Add become a Gemm."""
    if len(a.shape) != 2 or len(b.shape) != 2 or product.dtype not in FLOATS:
        return Decline("they are not float matrices")
    if c is product:
        return Decline("the product would be computed twice")
    if facts.broadcast(product.shape, c.shape) != product.shape:
        return Decline("the addend may broadcast the product")
    if is_dequantized(a, b, c):
        return Decline("runtimes would no longer find the quantized product")
    gemm = op_of(product) if is_a(product, "Gemm") else op_of(at.make.Gemm(a, b, c))
    return replace(gemm, source=op_of(product).source).on(a, b, c, beta=None)


_FLATTENED = private("flat", "Reshape Flatten", var.x, ...)


@rule(any_of("Reshape", private("gemm", "Gemm", _FLATTENED, var.b, var.c), ...), changes_rounding=True)
def multiply_without_flattening(at: MatchSite, gemm: Node, x: Node, b: Node, c: Node) -> Outcome:
    """A Gemm between two Reshapes that only merge and restore the leading axes is a MatMul and an Add."""
    op = op_of(gemm)
    if op["transA"] or op["transB"] or op["alpha"] != 1 or op["beta"] != 1 or len(c.shape) != 1:
        return Decline("the Gemm does more")
    if x.shape[-1] != b.shape[0] or at.node.shape != (*x.shape[:-1], b.shape[1]) or is_dequantized(b):
        return Decline("the Reshapes do more")
    return at.make.Add(at.make.MatMul(x, b), c)


@rule(op.Gemm(var.a, var.b, ...), op.MatMul(var.a, var.b), changes_rounding=True, reads="Transpose")
def fold_transpose_into_gemm(at: MatchSite, a: Node, b: Node) -> Outcome:
    """Gemm transposes its own operands. A MatMul of matrices becomes a Gemm for that."""
    flips = [is_a(each, "Transpose") and order_of(each) == [1, 0] for each in (a, b)]
    if not any(flips) or len(a.shape) != 2 or len(b.shape) != 2:
        return Decline("no operand is a transposed matrix")
    operands = [each.inputs[0] if flip else each for each, flip in zip((a, b), flips, strict=True)]
    flags = {name: int(not at.op[name]) or None for name, flip in zip(("transA", "transB"), flips, strict=True) if flip}
    if is_a(at.node, "Gemm"):
        return op_of(at.node).on(*operands, *at.node.inputs[2:], **flags)
    if at.make.opset < 11 or a.dtype not in FLOATS or is_dequantized(*operands):
        return Decline("Gemm cannot take its place")
    return at.make.Gemm(*operands, **flags)
