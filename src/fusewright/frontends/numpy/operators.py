"""Powers and equality, where Python's operator and NumPy's ufunc are not quite the same."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.frontends.numpy.array import Symbolic, call, new_array
from fusewright.frontends.numpy.context import Context
from fusewright.frontends.numpy.handlers import NeedsValues, translates
from fusewright.frontends.numpy.memory_order import Ints
from fusewright.frontends.numpy.operands import RuntimeNumber, as_array, broadcast, operand, sample
from fusewright.ir.types import DType
from fusewright.layouts.strides import order_by_stride
from fusewright.ops import complex_formulas
from fusewright.ops.complex_numbers import from_parts, parts_of
from fusewright.ops.registry import OPS
from fusewright.ops.tensor import Tensor, as_tensor, promotion_class
from fusewright.ops.transcendental import PowerWithExactCases
from fusewright.ops.views import broadcast_to
from fusewright.support.records import immutable

SPECIAL_EXPONENTS = (-1, 0, 0.5, 1, 2, 3, 4)
"""Exponents that get code of their own."""
POWERS = (np.power, operator.pow, operator.ipow)

# Whether an exponent of 0.5 means `sqrt`, which differs from `pow` at -0.0 and -inf. It does from NumPy 2.3 on,
# though never for float16.
_POWER_TAKES_ROOTS = bool(np.signbit(np.power(-np.zeros(2), 0.5)[0]))


def power(
    context: Context, values: Sequence[Any], operands: Sequence[Any], mask: Any = None, takes_roots: bool | None = None
) -> Any:
    """`operands` are the base and the exponent as they were passed. By default it takes roots if the ufunc would."""
    given = operands[1]
    is_known = isinstance(given, int | float | np.number)
    dtype = np.power.resolve_dtypes((*map(promotion_class, values), None))[-1]
    if dtype.kind == "c":
        return _complex_power(OPS["cast"].build(values[0], dtype), given) if is_known else OPS["power"].build(*values)
    result = OPS["power"].build(*values)
    base, exponent = map(Tensor, result.node.inputs)
    if is_known and given == 0.5 and _POWER_TAKES_ROOTS and takes_roots is None and result.dtype != np.float16:
        return np.sqrt(base)
    if isinstance(given, Symbolic) and result.dtype.char in "fd" and not context.on_gpu:
        if takes_roots is None:
            takes_roots = _POWER_TAKES_ROOTS and _power_takes_roots(as_array(context, operands[0]), given)
        if takes_roots or all(context.sizes.resolve(extent) == 1 for extent in given.shape):
            is_special = (exponent == -1) | (exponent == 0.5) | (exponent == 1) | (exponent == 2)
            return Tensor.of(PowerWithExactCases(takes_roots), base, exponent, is_special)
    # The caller has had NumPy accept a number's example, which has its sign.
    has_known_sign = is_known or (isinstance(given, RuntimeNumber) and type(given.example) is int)
    if result.dtype.kind == "i" and not has_known_sign and not context.sizes.is_empty(result.shape):
        is_negative = exponent < 0 if mask is None else (exponent < 0) & as_tensor(mask)
        context.check(is_negative.any(), ValueError, "Integers to negative integer powers are not allowed.")
    return result


def _complex_power(z: Any, exponent: Any) -> Any:
    """With only the code that this exponent needs."""
    if exponent in (2, 3, 4):
        return z * z if exponent == 2 else z * (z * z) if exponent == 3 else (z * z) * (z * z)
    number = z.dtype.type(exponent)
    return from_parts(*complex_formulas.power(parts_of(z), complex_formulas.Parts(number.real, number.imag)))


@translates(operator.pow, numbers="data", takes_context=True)
def power_operator(context: Context, base: Any, exponent: Any) -> Any:
    is_array = isinstance(base, Symbolic) and not base.is_scalar
    special = (0, 0.5, 1, 2, -1 if is_array and base.dtype.kind in "fc" else 0)
    if is_array and isinstance(exponent, int | float | np.number) and exponent in special:
        # The operator has fast paths for these, which may give another dtype than `power` does.
        dtype = (sample(base) ** exponent).dtype
        ufunc = {0.5: np.sqrt, 2: np.square, -1: np.reciprocal}.get(exponent)  # type: ignore[arg-type]
        return ufunc(base, dtype=dtype) if ufunc else np.power(base, dtype.type(exponent), dtype=dtype)
    reads_exponent = is_array and isinstance(exponent, Symbolic) and not exponent.ndim and not _POWER_TAKES_ROOTS
    if reads_exponent and (sample(base) ** sample(exponent)).dtype != np.power(sample(base), sample(exponent)).dtype:
        raise NeedsValues  # before NumPy 2.3, the fast paths are for any exponent without axes
    if not reads_exponent and any(isinstance(each, Symbolic) and not each.is_scalar for each in (base, exponent)):
        return call(context, np.power, base, exponent)
    with np.errstate(all="ignore"):
        sample(base) ** sample(exponent)
    values, placement = broadcast(context, [operand(base), operand(exponent)])
    return new_array(context, power(context, values, (base, exponent), takes_roots=reads_exponent), placement)


@translates(operator.ipow, numbers="data")
def power_in_place(base: Symbolic, exponent: Any) -> Any:
    with np.errstate(all="ignore"):
        example = sample(base)
        example **= sample(exponent)
    return np.positive(power_operator(base.context, base, exponent), out=base, casting="unsafe")  # type: ignore[call-overload]


@translates(operator.eq)
def equal_to_a_non_number(array: Symbolic, other: Any) -> Symbolic:
    """The ufunc has no loop for None or a string, but the operator answers."""
    return new_array(array.context, broadcast_to(as_tensor(False), array.shape), array.placement_like("K"))


@translates(operator.ne)
def unequal_to_a_non_number(array: Symbolic, other: Any) -> Any:
    return ~equal_to_a_non_number(array, other)


def _power_takes_roots(base: Symbolic, exponent: Symbolic) -> bool:
    """Whether an exponent of 0.5 means `sqrt`, as it does where NumPy's inner loop sees one exponent for a whole row.

    That depends on how NumPy buffers its operands, so it is tried.
    """
    context = base.context
    varies = context.ask(_varying_axes, exponent.placement)
    shape = tuple(extent if moves else 1 for extent, moves in zip(exponent.shape, varies, strict=True))
    return context.ask(_TakesRoots(base.dtype, exponent.dtype), base.placement, shape)


def _varying_axes(shape: Ints, strides: Ints, itemsize: int) -> tuple[bool, ...]:
    return tuple(map(bool, strides))


@immutable
class _TakesRoots:
    """The question about the base's strides, for operands of these dtypes."""

    base: DType
    exponent: DType

    def __call__(self, shape: Ints, strides: Ints, itemsize: int, exponents: Ints) -> bool:
        whole = np.broadcast_shapes(shape, exponents)
        if 0 in whole or self.exponent.kind != "f" or (math.prod(exponents) == math.prod(whole) > 1):
            return False
        # Only the rows that fill a buffer count, and a few of what lies outside them.
        added, cut, row = len(whole) - len(shape), list(whole), 1
        order = order_by_stride(strides, shape)
        for axis in reversed((*range(added), *(added + each for each in order))):
            cut[axis] = min(whole[axis], np.getbufsize() // row + 3)
            row *= cut[axis]
        base_shape, exponent_shape = (tuple(map(min, each, cut[len(cut) - len(each) :])) for each in (shape, exponents))
        dtype = self.base if self.base.kind == "f" else np.dtype(np.float16)  # either is cast on its way in
        base = np.ones([base_shape[axis] for axis in order], dtype).transpose(np.argsort(order))
        base.flat[0] = -0.0
        return bool(np.signbit(np.power(base, np.full(exponent_shape, 0.5, self.exponent))).any())
