"""The native interpreter of guard programs: a function for each kind of step, and a loop over a table of them.

A row of the table has its step's address, the number of its words, and the words. The last row has no address, and its
second word is the result. A slot that a step fills owns its reference. References are borrowed only from what no other
thread can change, so this works without the GIL too. It reads only an object's type and an ndarray's fields directly,
and is not used unless `knows_the_layouts`.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.ir.types import WARNS_ON_WRITE, WRITEABLE, DType
from fusewright.kernel.builder import BYTE, INT, POINTER, State, Value, select
from fusewright.support.guard_program import StepName
from fusewright.targets.cpu.codegen.llvm import Function, Module
from fusewright.targets.cpu.codegen.processors import Processor
from fusewright.targets.cpu.runtime.python_api import C_INT

PYTHON_SYMBOLS = (
    "Py_IncRef", "Py_DecRef", "PyObject_Vectorcall", "PyObject_RichCompareBool", "PyErr_ExceptionMatches",
    "PyErr_Clear", "PyTuple_New", "PyTuple_Size", "PyTuple_GetItem", "PyTuple_SetItem", "PyDict_GetItem",
    "PyFloat_AsDouble", "PyLong_AsLongLongAndOverflow", "PyObject_Call", "PyDict_Size", "PyType_GenericAlloc",
    "PyFunction_GetCode",
)  # fmt: skip

MOST_SLOTS = 4096
"""They are on the stack. No object has so low an address."""

_GOES_ON, _MISSED, _RAISED = range(3)
# An ndarray's fields, in words from the end of the header that all objects have. The type is that header's last word.
_TYPE, _DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(-1, 7)
_PY_EQ = 2


def knows_the_layouts() -> bool:
    """Whether this Python and this NumPy keep an array's fields where the steps look for them."""
    array = np.empty((3, 5), np.float32)[:, 1::2]
    if ctypes.sizeof(ctypes.c_void_p) != 8 or np.ndarray.__basicsize__ < object.__basicsize__ + 8 * (_FLAGS + 1):
        return False

    def field(place: int, kind: Any = ctypes.c_int64) -> Any:
        return kind.from_address(id(array) + object.__basicsize__ + 8 * place).value

    addresses = {_TYPE: id(np.ndarray), _DATA: array.ctypes.data, _BASE: id(array.base), _DTYPE: id(array.dtype)}
    return (
        all(field(place) == address for place, address in addresses.items())
        and (field(_RANK, ctypes.c_int), field(_FLAGS, ctypes.c_int)) == (array.ndim, array.flags.num)
        and tuple((ctypes.c_int64 * 2).from_address(field(_SHAPE))) == array.shape
        and tuple((ctypes.c_int64 * 2).from_address(field(_STRIDES))) == array.strides
    )


def steps_text(target: Processor) -> str:
    module = Module(target)
    for name, write in STEPS.items():
        with module.function(name, [POINTER, POINTER, INT], INT) as f:
            write(f, _StepWords(f, *f.parameters))
            f.leave(f.constant(_GOES_ON))
    with module.function("follow", [POINTER, POINTER, INT], POINTER) as f:
        _follow(f, *f.parameters[:2])
    with module.function("enter", [POINTER, POINTER, POINTER], POINTER) as f:
        _enter(f, *f.parameters)
    return module.text()


class _StepWords:
    """One step's words, and the program's frame: the number of slots that are filled, and then the slots."""

    def __init__(self, f: Function, frame: Value, words: Value, length: Value) -> None:
        self._f, self._frame, self.words, self.length = f, frame, words, length

    def number(self, place: Value | int) -> Value:
        return self._f.load_word(self.words, place)

    def object(self, place: Value | int) -> Value:
        f, word = self._f, self.number(place)
        in_slot, in_row = f.advance(self._frame, word + 1), f.advance(self.words, place)
        return f.load(select(word < MOST_SLOTS, in_slot, in_row), POINTER)

    def fill(self, new: Value) -> None:
        """The next slot takes over a reference. Null is how a C function says that it has raised."""
        f = self._f
        f.leave_if(_is_null(new), f.constant(_RAISED))
        filled = f.load(self._frame) + 1
        f.store(self._frame, filled)
        f.store(f.advance(self._frame, filled), new)


def _follow(f: Function, missed: Value, arguments: Value) -> None:
    """`follow(programs, values)`, which gives `missed` if they all miss. Each program begins with its table."""
    programs, values = (f.load_word(arguments, place, POINTER) for place in range(2))
    frame = f.stack_slot(INT.itemsize * (MOST_SLOTS + 1))
    given = f.call("PyTuple_Size", INT, values)
    with f.each(given) as place:  # these slots are borrowed
        f.store(f.advance(frame, place + 1), _item(f, values, place))

    def take_step(state: State) -> State:
        words, length = f.advance(state[0], 2), f.load_word(state[0], 1)
        return f.advance(words, length), f.call(f.load(state[0], POINTER), INT, frame, words, length)

    with f.each(f.call("PyTuple_Size", INT, programs)) as place:
        table = _field(f, _item(f, _item(f, programs, place), f.constant(0)), _DATA)
        f.store(frame, given)
        row, outcome = f.loop(
            lambda state: (state[1] == _GOES_ON) & (f.load(state[0]) != 0), take_step, (table, f.constant(_GOES_ON))
        )
        (result,) = f.branch(
            outcome == _GOES_ON,
            lambda: (_owned(f, _StepWords(f, frame, row, f.constant(2)).object(1)),),
            (f.constant(0, POINTER),),
        )
        with f.each(f.load(frame) - given) as slot:
            f.call_void("Py_DecRef", f.load_word(frame, slot + given + 1, POINTER))
        f.leave_if(outcome != _MISSED, result)
    f.leave(_owned(f, missed))


def _enter(f: Function, state: Value, positional: Value, keywords: Value) -> None:
    """The body of `fast_path.native_entry`, which says what the state holds."""
    by_count, follow, missed, otherwise = (_item(f, state, f.constant(place)) for place in range(4))
    count, null = f.call("PyTuple_Size", INT, positional), f.constant(0, POINTER)
    (named,) = f.branch(~_is_null(keywords), lambda: (f.call("PyDict_Size", INT, keywords),), (f.constant(0),))
    with f.when((named == 0) & (count < f.call("PyTuple_Size", INT, by_count))):
        arguments = f.stack_slot(2 * INT.itemsize)
        f.store(arguments, _item(f, by_count, count))
        f.store(f.advance(arguments, 1), positional)
        result = f.call("PyObject_Vectorcall", POINTER, follow, arguments, f.constant(2), null)
        f.leave_if(~_are_same(result, missed), result)
        f.call_void("Py_DecRef", result)
    function = f.call("PyObject_Vectorcall", POINTER, otherwise, null, f.constant(0), null)
    f.leave_if(_is_null(function), null)
    result = f.call("PyObject_Call", POINTER, function, positional, keywords)
    f.call_void("Py_DecRef", function)
    f.leave(result)


def _call(f: Function, row: _StepWords) -> None:
    count = row.length - 2
    operands = f.emit(POINTER, 1, f"alloca ptr, i64 {row.length.text}")
    with f.each(count) as place:
        f.store(f.advance(operands, place), row.object(place + 2))
    result = f.call("PyObject_Vectorcall", POINTER, row.object(1), operands, count, f.constant(0, POINTER))
    with f.when(_is_null(result)), f.when(f.call("PyErr_ExceptionMatches", C_INT, row.object(0)) != 0):
        f.call_void("PyErr_Clear")
        f.leave(f.constant(_MISSED))
    row.fill(result)


def _pack(f: Function, row: _StepWords) -> None:
    packed = f.call("PyTuple_New", POINTER, row.length)
    row.fill(packed)
    with f.each(row.length) as place:
        f.call("PyTuple_SetItem", C_INT, packed, place, _owned(f, row.object(place)))


def _new_array(f: Function, row: _StepWords) -> None:
    rank, shape, null = row.number(2), f.advance(row.words, 3), f.constant(0, POINTER)
    strides = select(row.length > rank + 3, f.advance(shape, rank), null)
    kind, dtype, flags = row.object(0), _owned(f, row.object(1)), f.constant(0, C_INT)
    row.fill(f.call("PyArray_NewFromDescr", POINTER, kind, dtype, rank.cast(C_INT), shape, strides, null, flags, null))


def _new_scalar(f: Function, row: _StepWords) -> None:
    row.fill(f.call("PyType_GenericAlloc", POINTER, row.object(0), f.constant(0)))


def _count(f: Function, row: _StepWords) -> None:
    f.atomic_update("add", _field(f, row.object(0), _DATA), 1)


def _scalar_array(f: Function, row: _StepWords) -> None:
    number, null, zero = row.object(0), f.constant(0, POINTER), f.constant(0, C_INT)
    with f.when(~_are_same(_field(f, number, _TYPE), row.object(1))):
        row.fill(f.call("PyObject_Vectorcall", POINTER, row.object(4), f.spill(number), f.constant(1), null))
        f.leave(f.constant(_GOES_ON))
    dtype = _owned(f, row.object(3))
    array = f.call("PyArray_NewFromDescr", POINTER, row.object(2), dtype, zero, null, null, null, zero, null)
    row.fill(array)
    f.store(_field(f, array, _DATA), f.call("PyFloat_AsDouble", np.dtype(np.float64), number))


def _unpack(f: Function, row: _StepWords) -> None:
    whole = row.object(0)
    _require(f, f.call("PyTuple_Size", INT, whole) == row.number(1))
    with f.each(row.number(1)) as place:
        row.fill(_owned(f, _item(f, whole, place)))


def _same(f: Function, row: _StepWords) -> None:
    _require(f, _are_same(row.object(0), row.object(1)))


def _alike(f: Function, row: _StepWords) -> None:
    _require_alike(f, row.object(0), row.object(1))


def _of_type(f: Function, row: _StepWords) -> None:
    _require(f, _are_same(_field(f, row.object(0), _TYPE), row.object(1)))


def _within(f: Function, row: _StepWords) -> None:
    overflow = f.spill(f.constant(0, C_INT))
    number = f.call("PyLong_AsLongLongAndOverflow", INT, row.object(0), overflow)
    _require(f, (f.load(overflow, C_INT) == 0) & (number >= row.number(1)) & (number < row.number(2)))


def _has_item(f: Function, row: _StepWords) -> None:
    found = f.call("PyDict_GetItem", POINTER, row.object(0), row.object(1))  # borrowed, but only its address is used
    _require(f, _are_same(found, row.object(2)))


def _has_no_item(f: Function, row: _StepWords) -> None:
    _require(f, _is_null(f.call("PyDict_GetItem", POINTER, row.object(0), row.object(1))))


def _has_code(f: Function, row: _StepWords) -> None:
    _require(f, _are_same(f.call("PyFunction_GetCode", POINTER, row.object(0)), row.object(1)))


def _distinct(f: Function, row: _StepWords) -> None:
    with f.each(row.length) as later, f.each(later) as earlier:
        _require(f, ~_are_same(row.object(later), row.object(earlier)))


def _geometry(f: Function, row: _StepWords) -> None:
    _of_type(f, row)
    array, rank = row.object(0), row.number(3)
    _require(f, _field(f, array, _RANK, C_INT).cast(INT) == rank)
    with f.each(rank) as axis:
        extent, stride = (f.load_word(_field(f, array, each), axis) for each in (_SHAPE, _STRIDES))
        _require(f, (extent == row.number(axis + 4)) & (stride == row.number(rank + axis + 4)))
    _require_alike(f, _field(f, array, _DTYPE), row.object(2))


def _writeable(f: Function, row: _StepWords) -> None:
    _require(f, _field(f, row.object(0), _FLAGS, C_INT) & (WRITEABLE | WARNS_ON_WRITE) == WRITEABLE)


def _apart(f: Function, row: _StepWords) -> None:
    distance = _field(f, row.object(1), _DATA, INT) - _field(f, row.object(0), _DATA, INT)
    _require(f, (distance < row.number(2)) | (distance >= row.number(3)))


STEPS: dict[StepName, Callable[[Function, _StepWords], None]] = {
    "call": _call,
    "pack": _pack,
    "new_array": _new_array,
    "new_scalar": _new_scalar,
    "count": _count,
    "scalar_array": _scalar_array,
    "unpack": _unpack,
    "same": _same,
    "alike": _alike,
    "of_type": _of_type,
    "within": _within,
    "item": _has_item,
    "no_item": _has_no_item,
    "has_code": _has_code,
    "distinct": _distinct,
    "geometry": _geometry,
    "writeable": _writeable,
    "apart": _apart,
}


def _require_alike(f: Function, a: Value, b: Value) -> None:
    with f.when(~_are_same(a, b)):
        _require(f, _are_same(_field(f, a, _TYPE), _field(f, b, _TYPE)))
        answer = f.call("PyObject_RichCompareBool", C_INT, a, b, f.constant(_PY_EQ, C_INT))
        f.leave_if(answer < 0, f.constant(_RAISED))
        _require(f, answer != 0)


def _require(f: Function, condition: Value) -> None:
    f.leave_if(~condition, f.constant(_MISSED))


def _field(f: Function, of: Value, place: int, dtype: DType = POINTER) -> Value:
    return f.load(f.advance(of, object.__basicsize__ + INT.itemsize * place, BYTE), dtype)


def _item(f: Function, whole: Value, place: Value) -> Value:
    return f.call("PyTuple_GetItem", POINTER, whole, place)


def _owned(f: Function, borrowed: Value) -> Value:
    f.call_void("Py_IncRef", borrowed)
    return borrowed


def _are_same(a: Value, b: Value) -> Value:
    return a.bitcast(INT) == b.bitcast(INT)


def _is_null(address: Value) -> Value:
    return address.bitcast(INT) == 0
