"""Layers that scale a tensor by its own statistics, or by stored ones, and the reductions that they are made of."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np

from fusewright.ops.comparison import where
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.tensor import Numeric, Tensor, as_tensor
from fusewright.ops.views import nonnegative_at, view
from fusewright.symbolic import dims
from fusewright.symbolic.index_map import IndexMap, positions

Axes: TypeAlias = tuple[int, ...]

# These reductions keep their axes, and take arrays too.


def total(x: Numeric, axes: Axes) -> Numeric:
    return x.sum(axes, keepdims=True)


def mean(x: Numeric, axes: Axes) -> Numeric:
    count = dims.product(x.shape[axis] for axis in axes)
    return total(x, axes) / (count if isinstance(x, np.ndarray) else as_tensor(count).astype(x.dtype))


def norm(x: Numeric, axes: Axes, power: int) -> Numeric:
    if power < 1:
        raise ValueError("p must be positive")
    if power == 2:
        return np.sqrt(total(x * x, axes))
    return total(abs(x), axes) if power == 1 else total(abs(x) ** power, axes) ** (1 / power)


def log_sum_exp(x: Numeric, axes: Axes) -> Numeric:
    largest = x.max(axes, keepdims=True)
    shift = np.where(np.isfinite(largest), largest, 0)
    return np.log(total(np.exp(x - shift), axes)) + shift


class Standardized(NamedTuple):
    result: Tensor
    centre: Tensor
    scale: Tensor
    """The reciprocal of the standard deviation."""


def standardize(x: Tensor, axes: Axes, epsilon: float) -> Standardized:
    """To a mean of 0 and a variance of 1. It takes two passes, so an offset in the data costs no digits."""
    centre = mean(x, axes)
    deviation = x - centre
    scale = reciprocal_rms(deviation, axes, epsilon)
    return Standardized(deviation * scale, centre, scale)


def layer_norm(
    s: LoweringContext, x: Tensor, gain: Tensor, bias: Tensor | None, axes: Axes, epsilon: float
) -> Standardized:
    result, centre, scale = standardize(x, axes, epsilon)
    result = result * s.toward(gain, x.shape)
    return Standardized(result if bias is None else result + s.toward(bias, x.shape), centre, scale)


def rms_norm(s: LoweringContext, x: Tensor, gain: Tensor, axes: Axes, epsilon: float) -> Tensor:
    return x * reciprocal_rms(x, axes, epsilon) * s.toward(gain, x.shape)


def reciprocal_rms(x: Tensor, axes: Axes, epsilon: float) -> Tensor:
    return as_tensor(1 / np.sqrt(mean(x * x, axes) + epsilon))


def instance_norm(s: LoweringContext, x: Tensor, gain: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    return s.with_bias(standardize(x, tuple(range(2, x.ndim)), epsilon).result * s.along(gain, x, axis=1), bias)


def group_norm(
    s: LoweringContext, x: Tensor, gain: Tensor, bias: Tensor, groups: int, epsilon: float, per_channel: bool = True
) -> Tensor:
    """The gain and the bias have an element for each channel, or else for each group."""
    shape = (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    result = standardize(s.reshape(x, shape), tuple(range(2, len(shape))), epsilon).result
    each = (groups, shape[2] if per_channel else 1, *[1] * (x.ndim - 2))
    return s.reshape(result * s.reshape(gain, each) + s.reshape(bias, each), x.shape)


def batch_norm(x: Tensor, gain: Tensor, bias: Tensor, centre: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    """By stored statistics. They must all be ready to be broadcast to `x`."""
    return (x - centre) * (gain / np.sqrt(variance + epsilon)) + bias


def unit_norm(x: Tensor, axes: Axes, power: int = 2) -> Tensor:
    """Zeros stay zeros."""
    length = norm(x, axes, power)
    return where(length == 0, 0, x / length)


def local_response_norm(x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    """By the squares of `size` neighbouring channels."""
    shape, last = (*x.shape, size), x.shape[1] - 1
    batch, channel, *others, tap = positions(shape)
    neighbour = channel + tap - (size - 1) // 2
    seen = view(x, IndexMap(shape, (batch, dims.minimum(dims.maximum(neighbour, 0), last), *others)))
    squares = where(nonnegative_at(shape, dims.minimum(neighbour, last - neighbour)), seen * seen, 0)
    return x * (bias + alpha / size * squares.sum(-1)) ** -beta
