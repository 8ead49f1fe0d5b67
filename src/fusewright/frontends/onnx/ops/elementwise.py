"""Ops that work element by element, and broadcast their operands."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.frontends.onnx import facts, library
from fusewright.frontends.onnx.attributes import with_changes
from fusewright.frontends.onnx.facts import BOOL, INT32, INT64, NotKnown, Unranked, code_for, dtype_for
from fusewright.frontends.onnx.nodes import ABSENT, floats_in, has_nan, known_dtype, stored_bytes
from fusewright.frontends.onnx.operator import Operator, defines
from fusewright.frontends.onnx.ops.common import SameShape
from fusewright.frontends.onnx.ops.text import numbers_as_text, text_as_numbers
from fusewright.ir.node import Node
from fusewright.ir.types import Array, DType, TensorType
from fusewright.ops.comparison import where
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.nn import activations
from fusewright.ops.registry import OPS, Definition
from fusewright.ops.tensor import Numeric, Tensor
from fusewright.ops.transcendental import expit
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape

_FEW_ELEMENTS = 64


def _of_all(combine: np.ufunc) -> Callable[..., Numeric]:
    return lambda *operands: functools.reduce(combine, operands)


def _divide(a: Numeric, b: Numeric) -> Numeric:
    """Integers divide toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _clip(x: Numeric, low: Numeric = None, high: Numeric = None, **bounds: float) -> Numeric:
    """A bound that is not given is the last finite number, so it acts on infinities."""
    if x.dtype.kind == "f":
        low = bounds.get("min", np.finfo(x.dtype).min) if low is None else low
        high = bounds.get("max", np.finfo(x.dtype).max) if high is None else high
    x = x if low is None else np.maximum(low, x)
    return x if high is None else np.minimum(high, x)


def _is_inf(x: Numeric, detect_negative: int, detect_positive: int) -> Numeric:
    return ((x == -np.inf) & np.bool_(detect_negative)) | ((x == np.inf) & np.bool_(detect_positive))


_PRIMITIVES = {each.onnx: each for each in OPS.values() if each.onnx}
"""The ops that name their ONNX op where they are declared."""

FORMULAS: dict[str, Callable[..., Numeric]] = {
    **_PRIMITIVES,
    "BitShift": lambda x, count, direction: x << count if direction == "LEFT" else x >> count,
    "Celu": activations.celu,
    "Clip": _clip,
    "Div": _divide,
    "Elu": activations.elu,
    "Gelu": activations.gelu,
    "HardSigmoid": activations.hard_sigmoid,
    "HardSwish": activations.hard_swish,
    "IsInf": _is_inf,
    "LeakyRelu": activations.leaky_relu,
    "Max": _of_all(np.maximum),
    "Mean": lambda *operands: _of_all(np.add)(*operands) / len(operands),
    "Min": _of_all(np.minimum),
    "Mish": activations.mish,
    "Mod": lambda a, b, fmod: np.fmod(a, b) if fmod else a % b,
    "PRelu": activations.leaky_relu,
    "Relu": activations.relu,
    "Selu": activations.selu,
    "Shrink": lambda x, bias, lambd: np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)),
    "Sigmoid": expit,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Sum": _of_all(np.add),
    "Swish": activations.swish,
    "ThresholdedRelu": activations.thresholded_relu,
}
"""What each op computes. Keywords are its attributes."""


def _gives_bools(definition: Definition) -> bool:
    ufunc = definition.on_arrays
    return isinstance(ufunc, np.ufunc) and all(each.endswith(("?", "O")) for each in ufunc.types)


def _quotient(a: Dim, b: Dim) -> Dim | None:
    """ONNX divides toward zero."""
    if (exact := dims.exact_quotient(a, b)) is not None:
        return exact if b != 0 else None
    return dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b if b != 0 and dims.is_nonnegative(b) else None


def _remainder(a: Dim, b: Dim, fmod: int) -> Dim | None:
    """With `fmod`, it has the sign of the dividend."""
    return dims.remainder(a, b) if dims.is_nonnegative(b - 1) and (not fmod or dims.is_nonnegative(a)) else None


def _equal(a: Dim, b: Dim) -> int | None:
    return 1 if a == b else 0 if False in (dims.is_nonnegative(a - b), dims.is_nonnegative(b - a)) else None


def _is_nonzero(size: Dim | None) -> int | None:
    is_zero = None if size is None else _equal(size, 0)
    return None if is_zero is None else 1 - is_zero


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _quotient,
    "Neg": operator.neg,
    "Abs": lambda a: a if dims.is_nonnegative(a) else None,
    "Mod": _remainder,
    "Min": lambda *sizes: functools.reduce(dims.minimum, sizes),
    "Max": lambda *sizes: functools.reduce(dims.maximum, sizes),
    "Equal": _equal,
    "Less": lambda a, b: dims.is_nonnegative(b - a - 1),
    "Greater": lambda a, b: dims.is_nonnegative(a - b - 1),
    "LessOrEqual": lambda a, b: dims.is_nonnegative(b - a),
    "GreaterOrEqual": lambda a, b: dims.is_nonnegative(a - b),
    "Not": operator.not_,
    "And": operator.and_,
    "Or": operator.or_,
}
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: FORMULAS[name] for name in ("Add", "Sub", "Mul", "Neg", "Sqrt", "Equal", "Min", "Max")},
    **{name: FORMULAS[name] for name in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")},
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Not": np.logical_not,
    **{name: getattr(np, name.lower()) for name in ("Abs", "Floor", "Ceil", "Exp", "Log", "Sin", "Cos", "Tanh")},
    "Reciprocal": np.reciprocal,
    "Where": np.where,
    "Mean": lambda *arrays: np.mean(np.broadcast_arrays(*arrays), 0, float).astype(arrays[0].dtype),
    "Erf": lambda x: np.vectorize(math.erf, [float])(x).astype(x.dtype),
}
"""Among them are those that models often fold, since onnx's references take a tenth of a second to import."""


@defines(" ".join(FORMULAS))  # the subclasses below take over some of them
class OnnxPointwise(Operator):
    is_quick = True

    def dtype(self, *inputs: Node) -> DType:
        return known_dtype(*inputs)

    def shape(self, *inputs: Node) -> Shape:
        return facts.broadcast(*(each.shape for each in inputs if each is not ABSENT))

    def weaker_types(self, *inputs: Node) -> list[TensorType]:
        return [Unranked(self.dtype(*inputs))]

    def contents(self, *inputs: Node) -> Any:
        if (function := _ON_SIZES.get(self.op_type)) is None:
            raise NotKnown
        function = functools.partial(function, fmod=self["fmod"]) if self.op_type == "Mod" else function
        where_known = np.frompyfunc(lambda *sizes: None if None in sizes else function(*sizes), len(inputs), 1)
        return where_known(*map(facts.contents, inputs))

    def evaluate(self, *arrays: Any) -> Any:
        return _IN_NUMPY[self.op_type](*arrays) if self.op_type in _IN_NUMPY else super().evaluate(*arrays)

    def is_settled(self, operands: Sequence[Any], results: Sequence[Any]) -> bool:
        return True  # by IEEE 754

    def effort(self, node: Node) -> int:
        return super().effort(node) * (256 if self.op_type in ("Erf", "Gelu") else 1)  # NumPy has no erf

    def lower(self, s: LoweringContext, *inputs: Tensor) -> Numeric:
        if len({each.dtype for each in inputs}) > 1:
            raise ValueError(f"its operands are {' and '.join(str(each.dtype) for each in inputs)}")
        settings = library.defaults_for(self.op_type, self.opset) | self.attributes()
        return FORMULAS[self.op_type](*s.broadcast(*inputs), **settings)


@defines(" ".join(["IsInf", *(name for name, each in _PRIMITIVES.items() if _gives_bools(each))]))
class Predicate(OnnxPointwise):
    def dtype(self, *inputs: Node) -> DType:
        return BOOL


@defines("Div Mod")
class Division(OnnxPointwise):
    def evaluate(self, a: Array, b: Array) -> Any:
        if a.dtype.kind not in "iu":
            return a / b if self.op_type == "Div" else super().evaluate(a, b)
        if not b.all():
            raise ValueError("an integer is divided by zero")
        return FORMULAS["Mod"](a, b, self["fmod"]) if self.op_type == "Mod" else _divide(a, b)


@defines("Pow")
class Pow(OnnxPointwise):
    dtype = Operator.dtype

    def evaluate(self, base: Array, exponent: Array) -> Any:
        is_plain = base.dtype in facts.FLOATS[1:] and exponent.dtype in facts.FLOATS[1:]
        return np.power(base, exponent).astype(base.dtype) if is_plain else super().evaluate(base, exponent)

    def is_settled(self, operands: Sequence[Any], results: Sequence[Any]) -> bool:
        """Runtimes raise integers by way of float64."""
        base, exponent = operands
        if facts.is_float(base.dtype):
            return True
        power = np.power(base.astype(float), exponent.astype(float))
        return _fits(power, base.dtype) and bool((abs(power) < 2**53).all())

    def lower(self, s: LoweringContext, *inputs: Tensor) -> Tensor:
        base, exponent = s.broadcast(*inputs)
        if base.dtype.kind == "f":
            return base ** exponent.astype(base.dtype if exponent.dtype.itemsize <= base.dtype.itemsize else float)
        if exponent.dtype.kind == "f":
            return (base.astype(float) ** exponent).astype(base.dtype)
        reciprocal = np.where(abs(base) == 1, np.where(exponent & 1, base, 1), 0)
        return where(exponent < 0, reciprocal, base ** np.maximum(exponent, 0).astype(base.dtype))


@defines("Celu Clip Shrink")
class Piecewise(SameShape, OnnxPointwise):
    dtype = Operator.dtype

    def is_settled(self, operands: Sequence[Any], results: Sequence[Any]) -> bool:
        """Which piece a NaN falls in is up to each runtime, and so is how integers meet the floats of Shrink."""
        if self.op_type == "Clip":  # the library's reference lets an infinity pass a bound that is not given
            return all(np.isfinite(each).all() for each in floats_in(*results)) and not has_nan(*operands)
        return not has_nan(*operands, *results) and (self.op_type != "Shrink" or facts.is_float(operands[0].dtype))

    def lower(self, s: LoweringContext, *inputs: Tensor) -> Numeric:
        x, settings = inputs[0], library.defaults_for(self.op_type, self.opset) | self.attributes()
        others = (each if each is None else s.toward(each, x.shape) for each in inputs[1:])
        return FORMULAS[self.op_type](x, *others, **settings)


@defines("PRelu")
class PRelu(Piecewise):
    """ONNX Runtime also stretches the input to the slope's shape, which the standard does not allow."""

    shape, lower = OnnxPointwise.shape, OnnxPointwise.lower


@defines("Where")
class Where(OnnxPointwise):
    def dtype(self, *inputs: Node) -> DType:
        return known_dtype(*inputs[1:])

    def contents(self, *inputs: Node) -> Any:
        choose = np.frompyfunc(lambda test, a, b: a if test == 1 or a == b else b if test == 0 else None, 3, 1)
        return choose(*map(facts.contents, inputs))

    def lower(self, s: LoweringContext, *inputs: Tensor) -> Tensor:
        return where(*s.broadcast(*inputs))


@defines("Cast")
class OnnxCast(OnnxPointwise):
    def dtype(self, *inputs: Node) -> DType:
        return dtype_for(self["to"])

    def contents(self, *inputs: Node) -> Any:
        sizes = facts.contents(inputs[0])
        if self.dtype(*inputs) in (INT64, INT32):
            return sizes
        return np.frompyfunc(_is_nonzero, 1, 1)(sizes)

    def may_fold(self, *inputs: Node) -> bool:
        """A weight that is stored narrow stays so. How numbers read as text is up to each runtime."""
        (x, *_), to = inputs, self.dtype(*inputs)
        if "O" in (x.dtype.kind, to.kind):
            return False
        is_widened = (stored_bytes(TensorType(to, (8,))) or 0) > (stored_bytes(TensorType(x.dtype, (8,))) or 0)
        is_weight = x.is_constant and (facts.static_size(x.type) or 0) > _FEW_ELEMENTS
        return super().may_fold() and not (is_widened and is_weight)

    def evaluate(self, x: Array) -> Any:
        to = dtype_for(self["to"])
        if to.kind == "O":
            return x if x.dtype.kind == "O" else numbers_as_text(x)
        if x.dtype.kind == "O":
            x = text_as_numbers(x, to)
        return x.astype(to) if {x.dtype.char, to.char} <= set("?bBhHiIlLqQefd") else super().evaluate(x)

    def is_settled(self, operands: Sequence[Any], results: Sequence[Any]) -> bool:
        """What comes of a number that an integer type cannot hold is up to each processor."""
        x, to = operands[0], results[0].dtype
        return x.dtype.kind in "biu" or to.kind not in "iu" or _fits(x.astype(float), to)

    def lower(self, s: LoweringContext, *inputs: Tensor) -> Tensor:
        return inputs[0].astype(dtype_for(self["to"]))


@defines("CastLike")
class CastLike(SameShape):
    def dtype(self, *inputs: Node) -> DType:
        return inputs[1].dtype

    def may_fold(self, *inputs: Node) -> bool:
        return False  # a rule makes it a Cast first

    def evaluate(self, x: Array, like: Array) -> Any:
        return OnnxCast(self.dialect, "Cast", with_changes(self.given, {"to": code_for(like.dtype)})).evaluate(x)

    def lower(self, s: LoweringContext, x: Tensor, like: Tensor) -> Tensor:
        return x.astype(like.dtype)


def _fits(x: Array, to: DType) -> bool:
    limits = np.iinfo(to)
    return bool(((x > limits.min - 1.0) & (x < limits.max + 1.0)).all())
