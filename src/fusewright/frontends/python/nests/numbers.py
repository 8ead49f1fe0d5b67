"""Arithmetic on numbers in a nest. Python's own follow Python's rules, and NumPy's are given to the registry's ops.

Whatever would raise in Python is a guard: the nest leaves, and Python raises.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.frontends.numpy.elementwise import op_for
from fusewright.frontends.numpy.handlers import unsupported
from fusewright.frontends.python.nests import integers
from fusewright.frontends.python.nests.merging import choose
from fusewright.frontends.python.nests.scalar_ops import apply_op, library
from fusewright.frontends.python.nests.values import (
    NUMPY_KINDS,
    Kind,
    Scalar,
    Union,
    Unsigned,
    boolean,
    is_complex,
    is_integer,
    is_python,
    part_types,
)
from fusewright.frontends.python.nests.writer import NestWriter
from fusewright.ir.types import DType
from fusewright.kernel import terms
from fusewright.kernel.builder import BOOL, INT
from fusewright.kernel.terms import FALSE, FLOAT, Term

COMPARISONS: dict[np.ufunc, Callable[[Term, Term], Term]] = {
    np.less: operator.lt, np.less_equal: operator.le, np.greater: operator.gt, np.greater_equal: operator.ge,
    np.equal: terms.equal, np.not_equal: lambda a, b: ~terms.equal(a, b),
}  # fmt: skip
_ON_PARTS: dict[np.ufunc, Callable[..., Term]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.negative: operator.neg,
    np.positive: lambda x: x,
}
_EXACT_IN_A_FLOAT, _ROOMY = 1 << 53, 1 << 61


def distribute(writer: NestWriter, function: Callable[..., Any], *operands: Any) -> Any:
    """Apply a function that has no effects to each combination of types. One that it refuses is left to Python."""
    place = next((n for n, each in enumerate(operands) if isinstance(each, Union)), None)
    if place is None:
        return function(*operands)
    results, refusal = [], None
    for condition, option in operands[place].cases():
        try:
            with writer.supposing(condition):
                result = distribute(writer, function, *operands[:place], option, *operands[place + 1 :])
                results.append((condition, result))
        except UnsupportedError as error:
            refusal = error
            writer.require(~condition)
    if refusal and not results:
        raise refusal
    if all(isinstance(each, Scalar) and each.kind is int for _, each in results):  # overflow may still not matter
        word = choose(writer, [(condition, Scalar(int, each.parts)) for condition, each in results])
        return Scalar(int, word.parts, terms.all_of(~condition | each.is_exact for condition, each in results))
    for place, (condition, result) in enumerate(results):
        with writer.supposing(condition):
            results[place] = condition, integers.checked(writer, result)
    return choose(writer, results)


def as_scalar(value: Any) -> Scalar:
    if not isinstance(value, Scalar):
        raise unsupported("this operation on something other than a number")
    return value


def truth(writer: NestWriter, number: Scalar) -> Term:
    return ~terms.all_of(~each.cast(BOOL) for each in integers.checked(writer, number).parts)


def as_index(writer: NestWriter, value: Any) -> Term:
    def index(number: Any) -> Scalar:
        if not is_integer(as_scalar(number).kind):
            raise unsupported("an index or a count that is not an integer")
        return Scalar(int, (integers.exact(writer, number),))

    return distribute(writer, index, value).term  # type: ignore[no-any-return]


def as_float(writer: NestWriter, value: Any) -> Term:
    """As `float(value)`."""
    return distribute(writer, lambda each: convert(writer, each, float), value).term  # type: ignore[no-any-return]


# Conversions


def convert(writer: NestWriter, value: Any, kind: Kind, is_checked: bool = True) -> Scalar:
    """As an assignment to an element does. If it is not checked, as a cast of an array does."""
    number: Scalar = integers.checked(writer, as_scalar(value))
    if number.kind is kind:
        return number
    dtype = part_types(kind)[0]
    if dtype == BOOL:
        return Scalar(kind, (truth(writer, number),))
    if is_complex(number.kind) and not is_complex(kind):
        raise unsupported("a conversion of a complex number to a real one")
    parts = [each.bitcast(np.uint64) for each in number.parts] if number.kind is Unsigned else list(number.parts)
    if dtype.kind == "f":
        parts = [
            number.converted.get(dtype) or (x.cast(FLOAT) if is_python(number.kind) else x).cast(dtype) for x in parts
        ]
        if writer.has_traps and dtype != FLOAT:
            writer.require(*map(terms.is_finite, parts))
        return Scalar(kind, (*parts, terms.constant(0, dtype))[: 1 + is_complex(kind)])
    (term,), limits = parts, np.iinfo(dtype)
    if term.dtype.kind == "f":
        if not (is_checked or writer.has_traps):
            return apply_op("cast", number, dtype=np.dtype(kind))
        term = term.cast(FLOAT)
        if dtype == INT:  # with room to spare, so that sums of it need no checks
            writer.require(abs(term) < _ROOMY)
            whole = terms.make("trunc", FLOAT, term) + 0  # it has a shorter way back to a float
            return Scalar(kind, (terms.bounded(term.cast(INT), -_ROOMY, _ROOMY),), converted={FLOAT: whole})
        writer.require((term > limits.min - 1.0) & (term < limits.max + 1.0))
    elif is_checked or is_python(number.kind):
        writer.require(term >= max(limits.min, term.low), term <= min(limits.max, term.high))
    return Scalar(kind, (term.cast(dtype),))


def promotion_class(kind: Kind) -> DType | type:
    return int if kind is Unsigned else kind if kind in (int, float, complex) else np.dtype(kind)


def resolved(ufunc: np.ufunc, kinds: Sequence[Kind]) -> list[Kind]:
    """What NumPy converts the operands to, and then the kind of the result."""
    try:
        dtypes = ufunc.resolve_dtypes((*map(promotion_class, kinds), *[None] * ufunc.nout))
    except TypeError as error:
        raise unsupported(f"np.{ufunc.__name__} of these types") from error
    is_scipys_complex = getattr(np, ufunc.__name__, None) is not ufunc and dtypes[-1].kind == "c"
    if ufunc.nout != 1 or is_scipys_complex or not NUMPY_KINDS.issuperset(each.type for each in dtypes):
        raise unsupported(f"np.{ufunc.__name__} of these types in a loop")
    if ufunc in COMPARISONS and {int, Unsigned} & set(kinds) and all(each.kind in "iu" for each in dtypes[:2]):
        wide = {int: np.int64, Unsigned: np.uint64, np.uint64: np.uint64}  # any Python int may be compared
        return [*(wide.get(each, np.int64) for each in kinds), np.bool_]
    return [each.type for each in dtypes]


# Operators


def operate(writer: NestWriter, ufunc: np.ufunc, *operands: Any) -> Any:
    """The operator that the ufunc stands for."""

    def on_numbers(*given: Any) -> Scalar:
        numbers = [as_scalar(each) for each in given]
        if [each.kind for each in numbers] == [complex, np.float64]:  # Python's method takes it for a float
            numbers[1] = Scalar(float, numbers[1].parts)
        if all(is_python(each.kind) for each in numbers):
            return _in_python(writer, ufunc, numbers)
        result = resolved(ufunc, [each.kind for each in numbers])[-1]
        if ufunc is np.power and issubclass(result, np.floating):  # a scalar's operator asks the C library
            base, exponent = (convert(writer, each, result).term for each in numbers)
            return trapped(writer, ufunc, [], Scalar(result, (_power(base, exponent),)))
        return apply_ufunc(writer, ufunc, numbers)

    return distribute(writer, on_numbers, *operands)


def apply_ufunc(writer: NestWriter, ufunc: np.ufunc, operands: Sequence[Any]) -> Scalar:
    kinds = resolved(ufunc, [as_scalar(each).kind for each in operands])
    return in_numpy(writer, ufunc, [convert(writer, *each, False) for each in zip(operands, kinds, strict=False)])


def in_numpy(writer: NestWriter, ufunc: np.ufunc, operands: Sequence[Scalar]) -> Scalar:
    """The operands have the kinds that it has `resolved`."""
    if ufunc is np.power and is_integer(operands[1].kind):
        writer.require(operands[1].term >= 0)
    if ufunc is np.power and [each.number for each in operands[1].parts] in ([2], [2, 0]):
        ufunc, operands = np.multiply, [operands[0]] * 2
    if ufunc in COMPARISONS and operands[0].kind is operands[1].kind and operands[0].term.dtype == INT:
        return Scalar(np.bool_, (COMPARISONS[ufunc](operands[0].term, operands[1].term),))
    if ufunc in integers.RING and operands[0].term.dtype == INT:  # as a sum of terms, whose steps can be analysed
        result = Scalar(operands[0].kind, (integers.RING[ufunc](operands[0].term, operands[1].term),))
    else:
        result = apply_op(op_for(ufunc) or ufunc.__name__, *operands)
    return trapped(writer, ufunc, operands, result)


def trapped(writer: NestWriter, ufunc: np.ufunc, operands: Sequence[Scalar], result: Scalar) -> Scalar:
    """Where warnings are errors, Python does whatever might give one."""
    if not writer.has_traps:
        return result
    if result.term.dtype.kind == "f":
        writer.require(*map(terms.is_finite, result.parts))
    elif not operands:
        pass
    elif ufunc in (np.floor_divide, np.remainder, np.fmod, np.reciprocal):
        writer.require(operands[-1].term > 0)
    elif is_integer(result.kind) and ufunc in (np.add, np.subtract, np.multiply, np.negative, np.absolute):
        rough = apply_op(ufunc.__name__, *(convert(writer, each, np.float64) for each in operands)).term
        limits = np.iinfo(result.term.dtype)
        writer.require(rough >= limits.min * (1 - 1e-15), rough <= limits.max * (1 - 1e-15))
    return result


def _power(base: Term, exponent: Term) -> Term:
    return base * base if exponent.number == 2 else library("pow", base, exponent)


def _in_python(writer: NestWriter, ufunc: np.ufunc, numbers: Sequence[Scalar]) -> Scalar:
    kinds = {each.kind for each in numbers}
    if complex in kinds:
        return _on_complex(writer, ufunc, [convert(writer, each, complex) for each in numbers])
    is_negative_power = ufunc is np.power and numbers[1].term.high < 0
    if float not in kinds and ufunc is not np.true_divide and not is_negative_power:
        if ufunc in COMPARISONS:
            return boolean(COMPARISONS[ufunc](*(integers.exact(writer, each) for each in numbers)))
        return integers.operate(writer, ufunc, *numbers)
    if ufunc in COMPARISONS or (ufunc is np.true_divide and float not in kinds):  # neither rounds an int first
        for each in numbers:
            if each.kind is not float and not _is_exact_in_a_float(each):
                writer.within(integers.exact(writer, each), -_EXACT_IN_A_FLOAT, _EXACT_IN_A_FLOAT)
    return _on_floats(writer, ufunc, *(convert(writer, each, float).term for each in numbers))


def _is_exact_in_a_float(number: Scalar) -> bool:
    return number.term.number is not None and float(number.term.number) == number.term.number


def _on_floats(writer: NestWriter, ufunc: np.ufunc, *operands: Term) -> Scalar:
    if ufunc in COMPARISONS:
        return boolean(COMPARISONS[ufunc](*operands))
    if ufunc in (np.true_divide, np.floor_divide, np.remainder):
        writer.require(~terms.equal(operands[1], 0))
    elif ufunc is np.power:
        writer.require(terms.is_finite(result := _power(*operands)))
        return Scalar(float, (result,))
    elif ufunc in _ON_PARTS:
        return Scalar(float, (_ON_PARTS[ufunc](*operands),))
    elif ufunc not in (np.multiply, np.absolute):
        raise unsupported("this operator on a float")
    return Scalar(float, apply_op(ufunc.__name__, *(Scalar(np.float64, (each,)) for each in operands)).parts)


def _on_complex(writer: NestWriter, ufunc: np.ufunc, numbers: Sequence[Scalar]) -> Scalar:
    """By CPython's formulas. Its versions differ over infinities, so those are left to it."""
    (a, b), (c, d) = numbers[0].parts, numbers[-1].parts
    if ufunc in (np.equal, np.not_equal):
        is_same = terms.equal(a, c) & terms.equal(b, d)
        return boolean(is_same if ufunc is np.equal else ~is_same)
    if ufunc in _ON_PARTS:
        return Scalar(complex, tuple(map(_ON_PARTS[ufunc], *(each.parts for each in numbers))))
    if ufunc is np.absolute:
        parts: tuple[Term, ...] = (library("hypot", a, b),)
    elif ufunc is np.multiply:
        parts = a * c - b * d, a * d + b * c
    elif ufunc is np.power and (c.number, d.number) == (2, 0):
        real, imaginary = a * a - b * b, a * b + b * a
        parts = (
            real - imaginary * 0,
            imaginary + real * 0,
        )  # it is multiplied into a one, which settles the zeros' signs
    elif ufunc is np.true_divide:
        is_flat, slope, steep = abs(c) >= abs(d), d / c, c / d
        scale = terms.select(is_flat, c + d * slope, c * steep + d)
        real = terms.select(is_flat, a + b * slope, a * steep + b)
        parts = real / scale, terms.select(is_flat, b - a * slope, b * steep - a) / scale
    else:
        raise unsupported("this operator on a complex number")
    writer.require(*map(terms.is_finite, parts))
    return Scalar(complex if len(parts) == 2 else float, parts)


def is_nan(term: Term) -> Term:
    return ~terms.equal(term, term) if term.dtype.kind == "f" else FALSE
