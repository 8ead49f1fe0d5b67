"""How elementwise ops are declared: a NumPy reference, which also gives the type rule, and a scalar body."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import field
from typing import Any, TypeAlias

import numpy as np

from fusewright.ir.node import Node, Op
from fusewright.ir.types import Array, DType, TensorType
from fusewright.kernel.builder import Value, select
from fusewright.kernel.math import floats
from fusewright.ops import complex_numbers
from fusewright.ops.registry import OPS, Definition, define
from fusewright.ops.tensor import Tensor, as_dtype, as_tensor, promotion_class
from fusewright.support.records import immutable
from fusewright.symbolic.index_map import broadcast_shapes

ScalarBody: TypeAlias = Callable[..., Value]
TypeRule: TypeAlias = Callable[[tuple[Any, ...]], tuple[DType, ...]]
"""From the operands' promotion classes to the dtypes that they are converted to, and then the result's."""

_BFLOAT16_NAN = 0x7FC0


class Pointwise(Op):
    """An op whose every element comes from the same position of its broadcast inputs."""

    @property
    def cost(self) -> int:
        """Roughly the time for one element, counted in additions."""
        return 1

    @abstractmethod
    def emit(self, *operands: Value) -> Value: ...


@immutable(eq=False)
class Elementwise(Pointwise):
    label: str = field(repr=False)
    reference: Callable[..., Any] = field(repr=False)
    type_rule: TypeRule = field(repr=False)
    body: ScalarBody = field(repr=False)
    cost: int = field(default=1, repr=False)
    reads_half_bits: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        _BY_LABEL[self.label] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _labelled, (self.label,)

    @property
    def name(self) -> str:
        return self.label

    def infer(self, *inputs: Node) -> TensorType:
        given = tuple(node.dtype for node in inputs)
        *wanted, result = self.type_rule(given)
        if tuple(wanted) != given:
            raise TypeError(f"{self.name} has no form for ({', '.join(map(str, given))}) without a cast")
        return TensorType(result, broadcast_shapes(*(node.shape for node in inputs)))

    def evaluate(self, *arrays: Array) -> Any:
        return self.reference(*arrays)

    def emit(self, *operands: Value) -> Value:
        if self.reads_half_bits or not any(map(floats.is_half, operands)):
            return self.body(*operands)
        result = self.body(*map(floats.widen, operands))
        return floats.narrow(result) if result.is_float else result

    def build(self, *operands: Any) -> Tensor:
        """Apply the op to operands of any dtypes, converting them as NumPy would."""
        dtypes = self.type_rule(tuple(map(promotion_class, operands)))
        typed = list(map(as_dtype, operands, dtypes))
        if not any(dtype.kind == "c" for dtype in dtypes):
            return Tensor.of(self, *typed)
        return as_tensor(complex_numbers.apply_formula(self.name, *typed))


_BY_LABEL: dict[str, Elementwise] = {}


def _labelled(label: str) -> Elementwise:
    return _BY_LABEL[label]


def ufunc_type_rule(ufunc: np.ufunc, result: int = 0) -> TypeRule:
    @functools.cache
    def resolve(classes: tuple[Any, ...]) -> tuple[DType, ...]:
        dtypes = ufunc.resolve_dtypes((*classes, *[None] * ufunc.nout))
        return *dtypes[: ufunc.nin], dtypes[ufunc.nin + result]

    return resolve


def elementwise(
    ufunc: np.ufunc, *, cost: int = 1, commutative: bool = False, reads_half_bits: bool = False, onnx: str | None = None
) -> Callable[[ScalarBody], ScalarBody]:
    """Declare the op for a NumPy ufunc. The scalar body is returned, for other bodies to call.

    This is all that folding, both front ends and every back end need. `cost` is about the time for one element, counted
    in additions. The body sees float16 as float32, unless it `reads_half_bits`. `onnx` names ONNX's op for the same.
    """

    def declare(body: ScalarBody) -> ScalarBody:
        op = Elementwise(ufunc.__name__, ufunc, ufunc_type_rule(ufunc), body, cost, reads_half_bits)
        OPS.define(Definition(op.name, op.build, ufunc.nin, ufunc, commutative, onnx=onnx))
        return body

    return declare


def special_function(
    scalar: Callable[[float], float], *, cost: int, onnx: str | None = None
) -> Callable[[ScalarBody], ScalarBody]:
    """As `elementwise`, for a function of one float that NumPy lacks. `scalar` is its reference, and gives its name.

    If `scipy.special` has a ufunc of that name, it is compiled as this op.
    """
    type_rule = ufunc_type_rule(np.cbrt)  # any ufunc from floats to floats would do

    def reference(x: Array) -> Array:
        return np.asarray(np.vectorize(scalar, otypes=[type_rule((np.asarray(x).dtype,))[-1]])(x))

    def declare(body: ScalarBody) -> ScalarBody:
        op = Elementwise(scalar.__name__, reference, type_rule, body, cost)
        OPS.define(Definition(op.name, op.build, 1, reference, onnx=onnx))
        return body

    return declare


def elementwise_pair(ufunc: np.ufunc, first: ScalarBody, second: ScalarBody, *, cost: int) -> None:
    """Declare a ufunc with two results, as one op for each."""

    def part(index: int, body: ScalarBody) -> Elementwise:
        name = f"{ufunc.__name__}[{index}]"
        return Elementwise(name, lambda *arrays: ufunc(*arrays)[index], ufunc_type_rule(ufunc, index), body, cost)

    parts = part(0, first), part(1, second)
    OPS.define(Definition(ufunc.__name__, lambda *operands: tuple(p.build(*operands) for p in parts), ufunc.nin, ufunc))


@immutable
class Cast(Pointwise):
    dtype: DType

    def infer(self, *inputs: Node) -> TensorType:
        (x,) = inputs
        return TensorType(self.dtype, x.shape)

    def evaluate(self, *arrays: Array) -> Array:
        return arrays[0].astype(self.dtype)

    def emit(self, *operands: Value) -> Value:
        x = floats.widen(operands[0])
        if self.dtype == np.float16:
            return floats.narrow(x if x.is_float else x.cast(np.float32))
        # Going through a wider signed integer wraps small excesses as NumPy's compiled loops happen to.
        if x.is_float and self.dtype == np.uint64:
            return select(x < 0, x.cast(np.int64).as_unsigned(), x.cast(np.uint64))
        if x.is_float and self.dtype.kind in "iu":
            x = x.cast(np.int32 if np.can_cast(self.dtype, np.int32) else np.int64)
        return x.cast(self.dtype)


@define("cast")
def cast(x: Any, dtype: Any) -> Tensor:
    x, dtype = as_tensor(x), np.dtype(dtype)
    if x.dtype == dtype:
        return Tensor(x.node)
    return complex_numbers.convert(x, dtype) if "c" in (x.dtype.kind, dtype.kind) else Tensor.of(Cast(dtype), x)


@immutable
class Bitcast(Pointwise):
    """The same bits, as an integer or a float of the same size."""

    dtype: DType

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType(self.dtype, inputs[0].shape)

    def evaluate(self, *arrays: Array) -> Array:
        return arrays[0].view(self.dtype)

    def emit(self, *operands: Value) -> Value:
        return operands[0].bitcast(self.dtype)


@immutable
class FromBfloat16(Pointwise):
    """The float32 whose upper half has the bits of a uint16."""

    name = "from_bfloat16"

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType(np.dtype(np.float32), inputs[0].shape)

    def evaluate(self, *arrays: Array) -> Array:
        return (arrays[0].astype(np.uint32) << np.uint32(16)).view(np.float32)

    def emit(self, *operands: Value) -> Value:
        return (operands[0].cast(np.uint32) << 16).bitcast(np.float32)


@immutable
class ToBfloat16(Pointwise):
    """The bits of the bfloat16 that is nearest to a float32, and even in a tie. A NaN stays one."""

    name = "to_bfloat16"

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType(np.dtype(np.uint16), inputs[0].shape)

    def evaluate(self, *arrays: Array) -> Array:
        (x,) = arrays
        return np.where(x == x, self._rounded(x.view(np.uint32)), _BFLOAT16_NAN).astype(np.uint16)

    def emit(self, *operands: Value) -> Value:
        (x,) = operands
        return select(x == x, self._rounded(x.bitcast(np.uint32)), _BFLOAT16_NAN).cast(np.uint16)

    @staticmethod
    def _rounded(bits: Any) -> Any:
        return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else Tensor.of(Bitcast(dtype), x)
