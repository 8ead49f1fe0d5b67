"""Complex values as pairs of real ones. Only these two ops know of them; all arithmetic is done on the parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.ir.node import Constant, Node, Op
from fusewright.ir.types import Array, DType, TensorType
from fusewright.ops.complex_formulas import FORMULAS, Parts
from fusewright.ops.registry import define
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import View, broadcast_to
from fusewright.support.records import immutable
from fusewright.symbolic.index_map import broadcast_shapes


@immutable
class Pair(Op):
    """A complex value, from its real and imaginary parts."""

    def infer(self, *inputs: Node) -> TensorType:
        real, imag = inputs
        return TensorType(np.result_type(real.dtype, 1j), broadcast_shapes(real.shape, imag.shape))

    def evaluate(self, *arrays: Array) -> Array:
        return np.stack(np.broadcast_arrays(*arrays), -1).view(np.result_type(arrays[0], 1j))[..., 0]


@immutable
class Component(Op):
    """The real part of a complex value if `place` is 0, and else the imaginary one."""

    place: int

    @property
    def name(self) -> str:
        return Parts._fields[self.place]

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType(real_dtype(inputs[0].dtype), inputs[0].shape)

    def evaluate(self, *arrays: Array) -> Any:
        return getattr(arrays[0], self.name)

    def expand(self, *inputs: Node) -> Node | None:
        (z,) = inputs
        if isinstance(z.op, View) and isinstance(z.inputs[0].op, Pair | Constant):
            return Node(z.op, _component(z.inputs[0], self.place))
        if z.constant is not None:
            return Node(Constant(self.evaluate(z.constant).copy()))
        return broadcast_to(Tensor(z.inputs[self.place]), z.shape).node if isinstance(z.op, Pair) else None


def _component(z: Node, place: int) -> Node:
    return Component(place).expand(z) or Node(Component(place), z)


def real_dtype(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def parts_of(z: Tensor) -> Parts:
    if z.dtype.kind != "c":
        return Parts(z, broadcast_to(as_tensor(np.zeros((), z.dtype)), z.shape))
    return Parts(Tensor(_component(z.node, 0)), Tensor(_component(z.node, 1)))


define("real", is_shorthand=True)(lambda z: parts_of(z).real)
define("imag", is_shorthand=True)(lambda z: parts_of(z).imag)


def from_parts(real: Tensor, imag: Tensor) -> Tensor:
    return Tensor.of(Pair(), real, imag)


def by_parts(linear: Callable[[Tensor], Tensor], z: Tensor, only_if: bool = True) -> Tensor:
    """A linear function of `z`, from the same function of each part. It is refused unless `only_if` holds."""
    if not only_if:
        raise UnsupportedError("cannot compile this reduction of complex numbers")
    return from_parts(*map(linear, parts_of(z)))


def apply_formula(name: str, *operands: Tensor) -> Any:
    if name not in FORMULAS:
        raise UnsupportedError(f"cannot compile {name} of complex numbers")
    result = FORMULAS[name](*map(parts_of, operands))
    return from_parts(*result) if isinstance(result, Parts) else result


def convert(x: Tensor, dtype: DType) -> Any:
    """A cast to or from a complex dtype."""
    parts = parts_of(x)
    if dtype.kind == "c":
        return from_parts(*(part.astype(real_dtype(dtype)) for part in parts))
    return (parts.real != 0) | (parts.imag != 0) if dtype.kind == "b" else parts.real.astype(dtype)
