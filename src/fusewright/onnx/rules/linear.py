"""Folds scales, shifts and padding into convolutions and matrix products. Constants combine in float64."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fusewright.ir.node import Node
from fusewright.ir.types import Array
from fusewright.onnx import facts
from fusewright.onnx.facts import FLOATS
from fusewright.onnx.operator import op_of, optional
from fusewright.onnx.rules.building import narrowed, stretches
from fusewright.onnx.rules.declaring import Outcome, Site, any_of, is_a, named, op, rule, var
from fusewright.onnx.weights import Scaled, Weight, stored_bytes
from fusewright.rewrite.patterns import const, once
from fusewright.rewrite.rules import Decline

MOST_SCALED_BYTES = 128 << 20
_LARGEST_COPIED = 1024  # bytes of a shared weight
_LAYERS = "Conv ConvTranspose Gemm MatMul BatchNormalization"


class Affine(NamedTuple):
    """`x * scale + shift`, with one of each for every channel. None is none."""

    scale: Array | None
    shift: Array | None


def _after_layers(op_types: str, *operands: Any) -> list[Any]:
    return [each for layer in any_of(_LAYERS) for each in any_of(op_types, once(named("layer", layer)), *operands)]


@rule(*_after_layers("BatchNormalization", *(const(getattr(var, name)) for name in "abcd")), changes_rounding=True)
def fold_batch_norm(at: Site, layer: Node) -> Outcome:
    """A BatchNormalization goes into the Conv, ConvTranspose, Gemm or BatchNormalization before it."""
    if not at.op.is_for_inference or (is_a(layer, "MatMul Gemm") and len(layer.shape) != 2):
        return Decline("it is training, or its channels are not the layer's")
    gain, bias, mean, variance = map(_wide, at.node.inputs[1:])
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + at.op["epsilon"])
        return _followed_by(at, layer, Affine(scale, bias - mean * scale))


@rule(*_after_layers("Mul Div", const(var.c)), changes_rounding=True)
def fold_scale(at: Site, layer: Node, c: Node) -> Outcome:
    """A factor for each output channel goes into the weights."""
    with np.errstate(all="ignore"):
        factor = _per_channel(c, layer, _channel_axis(layer))
        return _followed_by(at, layer, Affine(1 / factor if is_a(at.node, "Div") else factor, None))


@rule(*_after_layers("Add Sub", const(var.c)), changes_rounding=True)
def fold_bias(at: Site, layer: Node, c: Node) -> Outcome:
    """A constant for each output channel goes into the bias."""
    if is_a(layer, "MatMul"):
        return Decline("MatMul has no bias")
    shift = _per_channel(c, layer, _channel_axis(layer))
    return _followed_by(at, layer, Affine(None, -shift if is_a(at.node, "Sub") else shift))


def _followed_by(at: Site, layer: Node, affine: Affine) -> Outcome:
    op: Any = layer.op
    (x, weight), (scale, shift) = layer.inputs[:2], affine
    if layer.dtype not in FLOATS or is_a(x, "DequantizeLinear") or is_a(weight, "DequantizeLinear"):
        return Decline("the layer is not a plain float one")
    if is_a(layer, "BatchNormalization") and not op.is_for_inference:
        return Decline("the layer is training")
    bias = optional(layer.inputs, 2)
    if scale is not None:
        weight = _scaled(at, weight, _along_outputs(layer, scale))
    if bias or shift is not None:
        total = _wide(bias) * (op["beta"] if is_a(layer, "Gemm") else 1) if bias else np.zeros(())
        total = total * (1 if scale is None else scale) + (0 if shift is None else shift)
        if bias and isinstance(bias.op, Weight) and at.is_shared(bias) and total.size > _LARGEST_COPIED * 4:
            return Decline("a large bias is shared")
        bias = narrowed(total, bias or layer)
    inputs = (x, weight, *filter(None, [bias]), *layer.inputs[3:])
    if is_a(layer, "MatMul") and bias:
        return at.make.Gemm(*inputs)
    return op_of(layer).on(*inputs, **{"beta": None} if is_a(layer, "Gemm") else {})


def _along_outputs(layer: Node, scale: Array) -> Array:
    """A factor for each output channel, shaped to multiply the weights."""
    op, shape = op_of(layer), layer.inputs[1].shape
    if is_a(layer, "MatMul") and len(shape) < 2:
        raise ValueError("the weight is a vector")
    if is_a(layer, "ConvTranspose"):  # its weights are (inputs, outputs of a group, ...)
        scale = np.repeat(scale.reshape(op["group"], -1), shape[0] // op["group"], axis=0)
    elif is_a(layer, "MatMul") or (is_a(layer, "Gemm") and not op["transB"]):
        return scale
    return scale.reshape(scale.shape + (1,) * (len(shape) - scale.ndim))


def _channel_axis(layer: Node) -> int:
    return -1 if is_a(layer, "MatMul Gemm") else 1


def _per_channel(c: Node, x: Node, axis: int) -> Array:
    if c.dtype not in FLOATS:
        raise ValueError("the constant is not a float")
    channels, own = x.shape[axis], (1,) * (len(x.shape) - len(c.shape)) + c.shape
    if not isinstance(channels, int) or len(own) > len(x.shape) or facts.static_size(c.type) != own[axis]:
        raise ValueError("the constant varies along another axis than the channels")
    return np.broadcast_to(_wide(c).ravel(), channels)


def _wide(c: Node) -> Array:
    if not c.is_constant or (stored_bytes(c.type) or 0) > MOST_SCALED_BYTES // 16:
        raise ValueError("a parameter is not a small constant")
    return np.asarray(c.op.evaluate(), float)


def _scaled(at: Site, weight: Node, factor: Array) -> Node:
    size = stored_bytes(weight.type) or 0
    if not weight.is_constant or size > MOST_SCALED_BYTES or (at.is_shared(weight) and size > _LARGEST_COPIED):
        raise ValueError("the weight is not a constant, is shared, or is too large")
    if np.broadcast_shapes(factor.shape, weight.shape) != weight.shape:  # type: ignore[arg-type]
        raise ValueError("the factors do not fit the weight")
    old, new = weight.op.evaluate(), (scaled := Scaled(weight, factor)).value
    # Weights that were all normal numbers must not end up with only a few digits.
    axes = tuple(axis for axis in range(-old.ndim, 0) if -axis > factor.ndim or factor.shape[axis] == 1)
    before, after = (np.maximum(each.max(axes, initial=0), -each.min(axes, initial=0)) for each in (old, new))
    tiny = np.finfo(new.dtype).tiny
    if not np.isfinite(after).all() or (
        ((after < tiny) & (before >= tiny) & (factor.squeeze() != 0)).any() and new.dtype == FLOATS[0]
    ):
        raise ValueError("the scaled weights would overflow or underflow")
    return Node(scaled) if isinstance(weight.op, Weight) else narrowed(new, weight)


@rule(
    *(
        each
        for inner in any_of("Mul Div", var.x, const(var.c))
        for each in any_of("Conv Gemm", once(named("scaling", inner)), const(var.weight), ...)
    ),
    changes_rounding=True,
)
def fold_scale_of_input(at: Site, scaling: Node, x: Node, c: Node, weight: Node) -> Outcome:
    """A factor for each input channel goes into the weights of a Conv or a Gemm."""
    if is_a(x, "Mul") or stretches(c, x) or at.op["transA"]:  # runtimes know an activation by its last factor
        return Decline("the factor belongs to what comes before")
    with np.errstate(all="ignore"):
        factor = _per_channel(c, x, _channel_axis(at.node))
        factor = 1 / factor if is_a(scaling, "Div") else factor
    if is_a(at.node, "Conv"):
        factor = np.repeat(factor.reshape(at.op["group"], -1), weight.shape[0] // at.op["group"], axis=0)
        factor = factor.reshape(factor.shape + (1,) * (len(weight.shape) - 2))
    elif not at.op["transB"]:
        factor = factor[:, None]
    return op_of(at.node).on(x, _scaled(at, weight, factor), *at.node.inputs[2:])


@rule(
    op.Add(once(named("product", op.MatMul(var.a, var.b))), var.c),
    op.Add(once(named("product", op.Gemm(var.a, var.b))), var.c),
    changes_rounding=True,
)
def make_gemm(at: Site, product: Node, a: Node, b: Node, c: Node) -> Outcome:
    """A product of matrices and an Add become a Gemm."""
    if len(a.shape) != 2 or len(b.shape) != 2 or product.dtype not in FLOATS:
        return Decline("they are not float matrices")
    if len(c.shape) > 2 or facts.broadcast(product.shape, c.shape) != product.shape:
        return Decline("the addend may broadcast the product")
    if any(is_a(each, "DequantizeLinear") for each in (a, b, c)):
        return Decline("runtimes would no longer find the quantized product")
    gemm = op_of(product) if is_a(product, "Gemm") else op_of(at.make.Gemm(a, b, c))
    return replace(gemm, source=op_of(product).source).on(a, b, c, beta=None)


@rule(
    *(
        op.Reshape(once(named("gemm", op.Gemm(once(each), var.b, var.c))), ...)
        for each in any_of("Reshape Flatten", var.x, ...)
    ),
    changes_rounding=True,
)
def multiply_without_flattening(at: Site, gemm: Node, x: Node, b: Node, c: Node) -> Outcome:
    """A Gemm between two Reshapes that only merge and restore the leading axes is a MatMul and an Add."""
    op = op_of(gemm)
    if op["transA"] or op["transB"] or op["alpha"] != 1 or op["beta"] != 1 or len(c.shape) != 1:
        return Decline("the Gemm does more")
    if x.shape[-1] != b.shape[0] or at.node.shape != (*x.shape[:-1], b.shape[1]) or is_a(b, "DequantizeLinear"):
        return Decline("the Reshapes do more")
    return at.make.Add(at.make.MatMul(x, b), c)


@rule(*any_of("Conv ConvTranspose AveragePool", named("pad", op.Pad(var.x, ...)), ...))
def fold_pad(at: Site, pad: Node, x: Node) -> Outcome:
    """Padding with zeros becomes the own padding of a Conv, a ConvTranspose or an AveragePool."""
    padding: Any = pad.op
    margins, slides = padding.margins(*pad.inputs), list(at.op.slides(*at.node.inputs))
    is_plain = all(isinstance(each, int) and each >= 0 for pair in margins for each in pair)
    if padding.filling(*pad.inputs) != 0 or not is_plain or set(margins[:2]) != {(0, 0)} or at.op.pads_to_fit:
        return Decline("it is not a fixed margin of zeros around the spatial axes")
    steps = [-each.stride if is_a(at.node, "ConvTranspose") else 1 for each in slides]
    before, after = (
        [x[3 + n] + step * margin[n] for x, step, margin in zip(slides, steps, margins[2:], strict=True)]
        for n in (0, 1)
    )
    changes: dict[str, Any] = {"pads": before + after, "auto_pad": None}
    if min(before + after) < 0 or at.op["output_shape"] or any(at.op["output_padding"] or ()):
        return Decline("the result would need a margin of its own")
    if is_a(at.node, "AveragePool"):
        counts_own = at.op["count_include_pad"] or not any(each.before or each.after for each in slides)
        fits = all(max(a, b) < each.span for a, b, each in zip(before, after, slides, strict=True))
        if at.op["ceil_mode"] or not (counts_own and fits) or max(at.op["dilations"] or [1]) > 1:
            return Decline("the average would be over other elements")
        changes["count_include_pad"] = 1
    return op_of(at.node).on(x, *at.node.inputs[1:], **changes)
