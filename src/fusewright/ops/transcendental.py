"""Functions that `kernel.math` approximates: within 4 ULP in float32 and 2 ULP in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.ir.node import Node
from fusewright.ir.types import Array, TensorType
from fusewright.kernel.builder import Value, select, sqrt
from fusewright.kernel.math import exponential, hyperbolic, powers, trigonometric
from fusewright.ops.arithmetic import integer_power
from fusewright.ops.composite import composite
from fusewright.ops.elementwise import Pointwise, elementwise, special_function
from fusewright.ops.tensor import Numeric, Tensor, as_tensor
from fusewright.support.records import immutable
from fusewright.symbolic.index_map import broadcast_shapes

elementwise(np.exp, cost=16, onnx="Exp")(exponential.exp)
elementwise(np.exp2, cost=16)(exponential.exp2)
elementwise(np.expm1, cost=24, onnx="Expm1")(exponential.expm1)
elementwise(np.log, cost=30, onnx="Log")(exponential.log)
elementwise(np.log2, cost=32)(exponential.log2)
elementwise(np.log10, cost=32)(exponential.log10)
elementwise(np.log1p, cost=40, onnx="Log1p")(exponential.log1p)
elementwise(np.logaddexp, cost=64, commutative=True)(exponential.logaddexp)
elementwise(np.logaddexp2, cost=64, commutative=True)(exponential.logaddexp2)
elementwise(np.float_power, cost=90)(powers.power)
elementwise(np.cbrt, cost=44)(powers.cbrt)
elementwise(np.hypot, cost=30, commutative=True)(powers.hypot)
elementwise(np.sin, cost=30, onnx="Sin")(trigonometric.sin)
elementwise(np.cos, cost=30, onnx="Cos")(trigonometric.cos)
elementwise(np.tan, cost=48, onnx="Tan")(trigonometric.tan)
elementwise(np.arcsin, cost=40, onnx="Asin")(trigonometric.arcsin)
elementwise(np.arccos, cost=40, onnx="Acos")(trigonometric.arccos)
elementwise(np.arctan, cost=40, onnx="Atan")(trigonometric.arctan)
elementwise(np.arctan2, cost=52)(trigonometric.arctan2)
elementwise(np.sinh, cost=40, onnx="Sinh")(hyperbolic.sinh)
elementwise(np.cosh, cost=30, onnx="Cosh")(hyperbolic.cosh)
elementwise(np.tanh, cost=26, onnx="Tanh")(hyperbolic.tanh)
elementwise(np.arcsinh, cost=68, onnx="Asinh")(hyperbolic.arcsinh)
elementwise(np.arccosh, cost=60, onnx="Acosh")(hyperbolic.arccosh)
elementwise(np.arctanh, cost=52, onnx="Atanh")(hyperbolic.arctanh)
special_function(math.erf, cost=48, onnx="Erf")(exponential.erf)
special_function(math.erfc, cost=64)(exponential.erfc)


@elementwise(np.power, cost=90)
def power(base: Value, exponent: Value) -> Value:
    return powers.power(base, exponent) if base.is_float else integer_power(base, exponent)


@immutable
class FixedPower(Pointwise):
    """A float32 or float64 raised to a small multiple of a half."""

    exponent: float

    name = "power"

    @property
    def cost(self) -> int:
        return 12 + 4 * int(abs(self.exponent)).bit_length()

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType(inputs[0].dtype, inputs[0].shape)

    def evaluate(self, *arrays: Array) -> Any:
        return np.power(arrays[0], np.full_like(arrays[0], self.exponent))  # given one number, NumPy may take a root

    def emit(self, *operands: Value) -> Value:
        return powers.fixed_power(operands[0], self.exponent)


@immutable
class PowerWithExactCases(Pointwise):
    """`power` of floats, as NumPy does it for an exponent that stays the same along a row.

    Its third input says where the exponent is -1, 0.5, 1 or 2. The result is then correctly rounded.
    """

    takes_roots: bool
    """Whether 0.5 means `sqrt`, which differs from `pow` at -0.0 and -inf."""

    name, cost = "power", 90

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType(inputs[0].dtype, broadcast_shapes(*(node.shape for node in inputs)))

    def evaluate(self, *arrays: Array) -> Any:
        x, y = (each.copy() for each in np.broadcast_arrays(*arrays[:2]))  # so that NumPy takes no special case
        general = np.power(x.ravel(), y.ravel()).reshape(x.shape)
        return self._exact_cases(x, y, general, np.sqrt(x), np.where)

    def expand(self, *inputs: Node) -> Node | None:
        """A constant exponent has rules of its own."""
        x, y = map(Tensor, inputs[:2])
        return as_tensor(x**y).node if y.constant is not None and not np.any(y.constant == 0.5) else None

    def emit(self, *operands: Value) -> Value:
        x, y, is_special = operands
        general = powers.power(x, y)
        return x.builder.rarely(is_special, lambda: (self._exact_cases(x, y, general, sqrt(x), select),), (general,))[0]

    def _exact_cases(self, x: Any, y: Any, general: Any, root: Any, choose: Callable[..., Any]) -> Any:
        is_root = y == 0.5 if self.takes_roots else (y == 0.5) & (x > 0)
        return choose(y == 2, x * x, choose(y == -1, 1 / x, choose(y == 1, x, choose(is_root, root, general))))


@composite
def expit(x: Numeric) -> Numeric:
    return 1 / (1 + np.exp(-x))
