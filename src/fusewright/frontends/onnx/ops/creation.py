"""Ops that give shapes, make tensors from shapes, or draw random numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.facts import INT64, NotKnown, dtype_for
from fusewright.frontends.onnx.operator import Operator, defines
from fusewright.frontends.onnx.ops.common import extents_in
from fusewright.ir.node import Node
from fusewright.ir.types import Array, DType
from fusewright.ops.lowering import LoweringContext, NotLowered
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import coordinate
from fusewright.support.seeds import next_seed
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape


@defines("Shape")
class ShapeOf(Operator):
    is_quick = only_moves = True

    def dtype(self, *inputs: Node) -> DType:
        return INT64

    def shape(self, *inputs: Node) -> Shape:
        return (len(self.contents(*inputs)),)

    def contents(self, *inputs: Any) -> Any:
        return list(inputs[0].shape[self["start"] : self["end"]])

    def evaluate(self, *arrays: Any) -> Any:
        return np.array(self.contents(*arrays), INT64)

    def lower(self, s: LoweringContext, x: Tensor) -> Tensor:
        raise NotLowered  # its contents are all that there is to it, and a trace has tried those


@defines("Size")
class Size(ShapeOf):
    def shape(self, *inputs: Node) -> Shape:
        return ()

    def contents(self, *inputs: Any) -> Any:
        return dims.product(inputs[0].shape)


@defines("ConstantOfShape")
class ConstantOfShape(Operator):
    is_quick = only_moves = True
    sizes_at = (0,)

    def filling(self) -> Array:
        return np.zeros((), np.float32) if self["value"] is None else self["value"].reshape(())

    def dtype(self, *inputs: Node) -> DType:
        return np.result_type(self.filling())

    def shape(self, *inputs: Node) -> Shape:
        return extents_in(inputs[0])

    def contents(self, *inputs: Node) -> Any:
        return np.full(facts.integers_in(inputs[0]), int(self.filling()), object)

    def evaluate(self, *arrays: Any) -> Any:
        return np.full(arrays[0].tolist(), self.filling())

    def lower(self, s: LoweringContext, shape: Array) -> Tensor:
        return s.expand(as_tensor(self.filling()), tuple(facts.sizes_in(shape)))


@defines("Range")
class Range(Operator):
    is_quick = True
    sizes_at, settings_at = (0, 1), (2,)

    def shape(self, *inputs: Node) -> Shape:
        if all(each.is_constant for each in inputs) and facts.is_float(inputs[0].dtype):
            start, limit, step = (float(each.op.evaluate().item()) for each in inputs)
            count = (limit - start) / step
            is_clear = np.isfinite(count) and (count.is_integer() or 1e-3 < count % 1 < 1 - 1e-3)  # or rounding decides
            return (max(int(np.ceil(count)), 0) if is_clear else facts.fresh(),)
        return (self._length(*inputs),)

    def _length(self, *inputs: Node) -> Dim:
        (start,), (limit,), (step,) = *map(facts.sizes_in, inputs[:2]), facts.integers_in(inputs[2])
        return dims.ceil_divide(dims.maximum((limit - start) * (1 if step > 0 else -1), 0), abs(step))

    def contents(self, *inputs: Node) -> Any:
        (start,), (step,) = facts.sizes_in(inputs[0]), facts.integers_in(inputs[2])
        length = self._length(*inputs)
        if not isinstance(length, int):
            raise NotKnown
        return [start + step * place for place in range(length)]

    def evaluate(self, *arrays: Any) -> Any:
        if arrays[0].dtype.itemsize == 2:
            return super().evaluate(*arrays)
        start, limit, step = (each.item() for each in arrays)
        count = math.ceil((limit - start) / step) if isinstance(step, float) else -((start - limit) // step)
        return (start + step * np.arange(max(count, 0))).astype(arrays[0].dtype)

    def lower(self, s: LoweringContext, start: Array, limit: Array, step: Array) -> Tensor:
        if step.dtype.kind == "f":
            raise NotLowered  # each other limit would be another trace
        (first,), (last,), stride = facts.sizes_in(start), facts.sizes_in(limit), step.item()
        length = dims.ceil_divide(s.greatest((last - first) * (1 if stride > 0 else -1), 0), abs(stride))
        return coordinate((length,), lambda at: first + stride * at).astype(step.dtype)


@defines("EyeLike")
class EyeLike(Operator):
    def lower(self, s: LoweringContext, x: Tensor) -> Tensor:
        ones: Tensor = coordinate(x.shape, lambda row, column: column - row) == self["k"]
        return ones.astype(dtype_for(self["dtype"]) if self["dtype"] else x.dtype)


class Random(Operator):
    """An op that draws random numbers, and so is never merged or folded."""

    is_distinct = True

    @functools.cached_property
    def _generator(self) -> np.random.Generator:
        """A seed fixes the sequence of runs, and not each run."""
        seed = self["seed"]
        return np.random.default_rng(next_seed() if seed is None else np.float32(seed).view(np.uint32))


@defines("Bernoulli")
class Bernoulli(Random):
    def evaluate(self, chances: Array) -> Any:
        dtype = dtype_for(self["dtype"]) if self["dtype"] else chances.dtype
        return np.asarray(self._generator.random(chances.shape) < chances.astype(float)).astype(dtype)


@defines("Multinomial")
class Multinomial(Random):
    def evaluate(self, *arrays: Any) -> Any:
        """As in ONNX Runtime, a class whose logit is not finite is never drawn."""
        logits = arrays[0].astype(float)
        if logits.ndim != 2 or not np.isfinite(logits).any(1).all():
            raise ValueError("it needs a matrix with a finite logit in each row")
        logits[~np.isfinite(logits)] = -np.inf
        bounds = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1)
        draws = self._generator.random((len(bounds), self["sample_size"])) * bounds[:, -1:]
        classes = [np.searchsorted(row, drawn, "right") for row, drawn in zip(bounds, draws, strict=True)]
        return np.array(classes, dtype_for(self["dtype"])).reshape(draws.shape)


@defines("RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
class Noise(Random):
    def evaluate(self, *arrays: Any) -> Any:
        shape = arrays[0].shape if arrays else self["shape"]
        dtype = dtype_for(self["dtype"]) if self["dtype"] else arrays[0].dtype
        drawn: Any = np.float64 if dtype == np.float64 else np.float32
        if "Normal" in self.op_type:
            return np.asarray(self._generator.standard_normal(shape, drawn) * self["scale"] + self["mean"], dtype)
        return np.asarray(self._generator.random(shape, drawn) * (self["high"] - self["low"]) + self["low"], dtype)


@defines("Dropout")
class Dropout(Random):
    settings_at = (1, 2)

    @functools.cached_property
    def _state(self) -> np.random.RandomState:
        """The standard's tests expect the draws of this older generator."""
        return np.random.RandomState(next_seed() if self["seed"] is None else self["seed"] % 2**32)

    def evaluate(self, x: Array, *settings: Array | None) -> Any:
        result, mask = x, np.full(x.shape, self._mask_if_not_training)
        if ratio := _share_dropped(*settings):
            mask = np.asarray(self._state.random(x.shape) >= ratio)
            result = np.asarray(x.astype(float) * mask / (1 - ratio)).astype(x.dtype)
        return (result, mask.astype(x.dtype) if self.opset < 10 else mask) if len(self.outputs) > 1 else result

    def lower(self, s: LoweringContext, x: Tensor, *settings: Any) -> Sequence[Tensor]:
        if _share_dropped(*settings):
            raise NotLowered
        return x, s.expand(as_tensor(self._mask_if_not_training), x.shape)

    @property
    def _mask_if_not_training(self) -> bool:
        """Before opset 12 the standard does not say, and ONNX Runtime gives zeros."""
        return self.opset >= 12


def _share_dropped(ratio: Array | None = None, is_training: Array | None = None) -> float:
    if is_training is None or not is_training.item():
        return 0
    share = 0.5 if ratio is None else float(ratio.item())
    if not 0 <= share < 1:
        raise ValueError(f"its ratio must be at least 0 and less than 1, not {share}")
    return share
