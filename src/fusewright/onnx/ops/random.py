"""Ops that draw random numbers. They are never merged or folded."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from fusewright.onnx.operator import (
    Operator,
    defines,
)
from fusewright.onnx.protos import dtype_for
from fusewright.onnx.staging import NotLowered, Staging
from fusewright.ops.tensor import as_tensor


@defines("Bernoulli Multinomial")
class Random(Operator):
    is_distinct = True


@defines("RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
class Noise(Random):
    @functools.cached_property
    def _generator(self) -> np.random.Generator:
        """A seed fixes the sequence of runs, and not each run."""
        return np.random.default_rng(None if self["seed"] is None else np.float32(self["seed"]).view(np.uint32))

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

    def lower(self, s: Staging, x: Any, ratio: Any = None, is_training: Any = None) -> Any:
        if is_training is not None and is_training.item() and (ratio is None or ratio.item()):
            raise NotLowered
        return x, s.expand(as_tensor(True), x.shape)
