"""Activation functions, and the softmax family. Those that work element by element take arrays too."""

from __future__ import annotations

import math

import numpy as np

from fusewright.ops.comparison import where
from fusewright.ops.nn.normalization import Axes, total
from fusewright.ops.registry import OPS
from fusewright.ops.tensor import Numeric, Tensor, as_tensor
from fusewright.ops.transcendental import expit
from fusewright.ops.views import coordinate


def relu(x: Numeric) -> Numeric:
    return np.maximum(0, x)


def leaky_relu(x: Numeric, alpha: Numeric) -> Numeric:
    """With a tensor for `alpha`, this is PReLU."""
    return np.where(x < 0, alpha * x, x)


def thresholded_relu(x: Numeric, alpha: float) -> Numeric:
    return np.where(x > alpha, x, 0)


def elu(x: Numeric, alpha: float) -> Numeric:
    return np.where(x < 0, alpha * np.expm1(x), x)


def celu(x: Numeric, alpha: float) -> Numeric:
    return np.maximum(x, 0) + np.minimum(alpha * np.expm1(x / alpha), 0)


def selu(x: Numeric, alpha: float, gamma: float) -> Numeric:
    return gamma * np.where(x > 0, x, alpha * np.expm1(x))


def gelu(x: Numeric, approximate: str = "none") -> Numeric:
    """`approximate` may be "tanh", which is computed as a sigmoid, since 1 + tanh would cancel."""
    if approximate == "tanh":
        return x * expit(x * (2 * math.sqrt(2 / math.pi)) * (1 + 0.044715 * x * x))
    return 0.5 * x * (1 + OPS["erf"](x * math.sqrt(0.5)))


def swish(x: Numeric, alpha: float = 1.0) -> Numeric:
    return x * expit(alpha * x)


def hard_sigmoid(x: Numeric, alpha: float, beta: float) -> Numeric:
    return np.minimum(1, np.maximum(0, alpha * x + beta))


def hard_swish(x: Numeric) -> Numeric:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def softplus(x: Numeric) -> Numeric:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def parametric_softplus(x: Numeric, alpha: float, beta: float) -> Numeric:
    return alpha * softplus(beta * x)


def scaled_tanh(x: Numeric, alpha: float, beta: float) -> Numeric:
    return alpha * np.tanh(beta * x)


def affine(x: Numeric, alpha: float, beta: float) -> Numeric:
    return alpha * x + beta


def softsign(x: Numeric) -> Numeric:
    return x / (1 + abs(x))


def mish(x: Numeric) -> Numeric:
    return x * np.tanh(softplus(x))


def softmax(x: Tensor, axes: Axes, sink: Tensor | None = None) -> Tensor:
    """A `sink` is one more element, which takes its share but is left out of the result."""
    largest = x.max(axes, keepdims=True)
    shift = largest if sink is None else np.maximum(largest, sink)  # it prevents overflow
    powers = as_tensor(np.exp(x - shift))
    whole = powers.sum(axes, keepdims=True)
    return powers * (1 / (whole if sink is None else whole + np.exp(sink - shift)))


def log_softmax(x: Tensor, axes: Axes) -> Tensor:
    shifted = x - x.max(axes, keepdims=True)
    is_largest = shifted == 0  # its term is 1, which would swallow the small ones
    others = total(where(is_largest, 0, np.exp(shifted)), axes) + (total(is_largest.astype(x.dtype), axes) - 1)
    return as_tensor(shifted - np.log1p(others))


def hardmax(x: Tensor, axis: int) -> Tensor:
    """1 at the first largest element along the axis, and 0 elsewhere."""
    return as_tensor(coordinate(x.shape, lambda *at: at[axis]) == x.argmax(axis, keepdims=True)).astype(x.dtype)
