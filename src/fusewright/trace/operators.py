"""Tracing of powers and of equality, where Python's operator and NumPy's ufunc are not quite the same."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.ir.node import Node
from fusewright.ops.registry import OPS
from fusewright.ops.tensor import Tensor
from fusewright.trace import scalars
from fusewright.trace.operands import broadcast, operand, sample
from fusewright.trace.proxy import TracedArray, handles, new_array
from fusewright.trace.scalars import ScalarArgument
from fusewright.trace.tape import Check, Tape, current_tape

SPECIAL_EXPONENTS = (-1, 0, 0.5, 1, 2, 3, 4)
"""Exponents that get code of their own."""

# Whether an exponent of 0.5 means `sqrt`, which differs from `pow` at -0.0 and -inf. It does from NumPy 2.3 on.
_POWER_TAKES_ROOTS = bool(np.signbit(np.power(-np.zeros(2), 0.5)[0]))
_NEGATIVE_POWER = "Integers to negative integer powers are not allowed."


def _is_special(exponent: Any) -> bool:
    return exponent in SPECIAL_EXPONENTS


def known_if_special(value: Any) -> Any:
    return value.pinned() if type(value) is ScalarArgument and scalars.compute(_is_special, value) else value


def given_exponent(power: Node) -> Node:
    """The exponent as it was before promotion."""
    exponent = power.inputs[1]
    return exponent.inputs[0] if exponent.op.name == "cast" else exponent


def power(tape: Tape, values: Sequence[Any], takes_roots: bool = _POWER_TAKES_ROOTS) -> Any:
    result = OPS["power"].build(*values)
    base, exponent = map(Tensor, result.node.inputs)
    known = given_exponent(result.node).constant
    if known is not None and not known.ndim and known == 0.5 and takes_roots:
        return np.sqrt(base)
    is_surely_valid = result.dtype.kind != "i" or (known is not None and (known >= 0).all())
    if not is_surely_valid and not tape.sizes.is_empty(result.shape):
        if known is not None:
            raise ValueError(_NEGATIVE_POWER)
        tape.checks.append(Check((exponent < 0).any().node, ValueError, _NEGATIVE_POWER))
        tape.note(tape.checks[-1].failed)
    return result


@handles("**")
def power_operator(base: Any, exponent: Any) -> Any:
    tape, exponent = current_tape(), known_if_special(exponent)
    is_number = type(exponent) in (int, float) or issubclass(type(exponent), np.number)
    if type(base) is TracedArray and is_number and exponent in (0, 0.5, 1, 2, -1 if base.dtype.kind == "f" else 0):
        # The operator has shortcuts for these, and a shortcut may give another dtype than `power` does.
        shortcut = {0.5: np.sqrt, 2: np.square}.get(exponent)
        dtype = (sample(base) ** exponent).dtype
        return shortcut(base, dtype=dtype) if shortcut else np.power(base, dtype.type(exponent), dtype=dtype)
    if not all(map(_is_a_scalar, (base, exponent))):
        return np.power(base, exponent)
    values, placement = broadcast(tape, [operand(base), operand(exponent)])
    return new_array(tape, power(tape, values, takes_roots=False), placement)


@handles("reflected **")
def reflected_power_operator(exponent: Any, base: Any) -> Any:
    return power_operator(base, exponent)


@handles("==")
def equality_operator(array: Any, other: Any, compare: Callable[[Any, Any], Any]) -> Any:
    if other is None or isinstance(other, str | bytes):  # the ufunc has no loop for these, but the operator answers
        return np.full_like(array, compare(0, other), bool) if array.ndim else compare(array.dtype.type(0), other)
    return np.equal(array, other) if compare is operator.eq else np.not_equal(array, other)


def _is_a_scalar(value: Any) -> bool:
    return isinstance(value, int | float | np.generic)
