"""A guard program: a straight line of checks and calls on Python objects.

It reads some variables, checks what it relies on, and then does its work. If a requirement fails it *misses*, so
whatever has an effect must come after the last one. `run` follows it in Python. A program that keeps being used is
linked for the native fast path, which follows the same steps.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from fusewright.ir.types import Array

StepName: TypeAlias = Literal[
    "variable", "call", "pack", "new_array", "new_scalar", "scalar_array", "unpack", "count",
    "same", "alike", "of_type", "within", "item", "no_item", "has_code", "distinct", "geometry", "writeable", "apart",
]  # fmt: skip

_ABSENT = object()
GEOMETRY = operator.attrgetter("dtype", "shape", "strides")


class Miss(Exception):
    """A requirement has failed. `run` sets how many steps had passed."""

    passed = 0


class Slot:
    """Holds an object for the length of one run. Wherever a step takes a slot, any other object stands for itself."""

    __slots__ = ()


class GuardStep(NamedTuple):
    name: StepName
    operands: tuple[Any, ...]
    numbers: tuple[int, ...] = ()
    results: tuple[Slot, ...] = ()
    tag: Hashable = None
    """For a requirement: whatever its writer wants to be told if it fails."""


class GuardProgram:
    def __init__(self, steps: Iterable[GuardStep] = ()) -> None:
        self.steps = list(steps)
        self.result: object = None
        self.kept: list[object] = []
        """Whatever else must live as long as the program does, such as machine code."""

    # Steps that give values

    def variable(self, name: str) -> Slot:
        return self._add("variable", (name,), results=1)[0]

    def call(self, function: object, *operands: object, misses_on: tuple[type[Exception], ...] = ()) -> Slot:
        """It misses if the function raises `Miss`, or one of `misses_on`."""
        return self._add("call", ((Miss, *misses_on), function, *operands), results=1)[0]

    def pack(self, operands: Sequence[object]) -> Slot:
        """As a tuple."""
        return self._add("pack", operands, results=1)[0]

    def new_array(self, shape: Sequence[int], dtype: np.dtype[Any], strides: Sequence[int] | None) -> Slot:
        """Strides must be dense. Without any it has C order."""
        return self._add("new_array", (np.ndarray, dtype), (len(shape), *shape, *(strides or ())), results=1)[0]

    def new_scalar(self, kind: type) -> Slot:
        """A NumPy scalar, and no bool, that nobody else has seen. So a launch may yet write its value."""
        return self._add("new_scalar", (kind,), results=1)[0]

    def scalar_array(self, number: object) -> Slot:
        """As `np.asarray`, which it is quicker than for a float."""
        return self._add("scalar_array", (number, float, np.ndarray, np.dtype(float), np.asarray), results=1)[0]

    def unpack(self, items: object, length: int, tag: Hashable = None) -> tuple[Slot, ...]:
        """The items of what is known to be a tuple. Requires that length."""
        return self._add("unpack", (items,), (length,), results=length, tag=tag)

    def count(self, counter: Array) -> None:
        """Add one to an int64 array of no axes."""
        self._add("count", (counter,))

    # Requirements

    def require_same(self, slot: object, other: object, tag: Hashable = None) -> None:
        self._add("same", (slot, other), tag=tag)

    def require_alike(self, slot: object, other: object, tag: Hashable = None) -> None:
        """Of the same type, and equal."""
        self._add("alike", (slot, other), tag=tag)

    def require_type(self, slot: Slot, kind: type) -> None:
        self._add("of_type", (slot, kind))

    def require_within(self, slot: object, bounds: range) -> None:
        """For what is known to be an int. The bounds must fit in 64 bits."""
        self._add("within", (slot,), (bounds.start, bounds.stop))

    def require_item(self, mapping: object, key: str, value: object, tag: Hashable = None) -> None:
        """What is known to be a dict must hold this very object."""
        self._add("item", (mapping, key, value), tag=tag)

    def require_no_item(self, mapping: object, key: str) -> None:
        self._add("no_item", (mapping, key))

    def require_code(self, function: FunctionType, code: CodeType) -> None:
        self._add("has_code", (function, code))

    def require_distinct(self, slots: Sequence[object]) -> None:
        if len(slots) > 1:
            self._add("distinct", slots)

    def require_geometry(self, slot: Slot, like: Array) -> None:
        """An array of this one's very type, with its dtype, shape and strides."""
        if type(like) is not np.ndarray:  # its fields cannot be read directly
            self.require_type(slot, type(like))
            self.require_alike(self.call(GEOMETRY, slot), GEOMETRY(like))
            return
        self._add("geometry", (slot, np.ndarray, like.dtype), (like.ndim, *like.shape, *like.strides))

    def require_writeable(self, array: Slot) -> None:
        self._add("writeable", (array,))

    def require_apart(self, first: Slot, second: Slot, too_near: range) -> None:
        """The distance in bytes from the first array's data to the second's must not be in that range."""
        self._add("apart", (first, second), (too_near.start, too_near.stop))

    # Whole programs

    def extend(self, other: GuardProgram, actual: Mapping[Slot, object]) -> None:
        """Go on with another program, and end with its result. `actual` has the slots that it does not fill itself."""

        def resolved(operand: object) -> object:
            return actual.get(operand, operand) if type(operand) is Slot else operand

        self.steps += [step._replace(operands=tuple(map(resolved, step.operands))) for step in other.steps]
        self.result = resolved(other.result)

    def miss_on(self, errors: tuple[type[Exception], ...], start: int) -> None:
        """Have the calls from that step on miss if they raise one of these."""
        for place, step in enumerate(self.steps[start:], start):
            if step.name == "call":
                misses_on, *call = step.operands
                self.steps[place] = step._replace(operands=(misses_on + errors, *call))

    def slice_for(self, wanted: Collection[Slot]) -> GuardProgram:
        """The steps that it takes to fill these slots safely: those that give their operands, and checks of types."""
        needed = set(wanted)
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.results):
                needed.update(operand for operand in step.operands if type(operand) is Slot)
        return GuardProgram(
            step
            for step in self.steps
            if not needed.isdisjoint(step.results) or (step.name == "of_type" and step.operands[0] in needed)
        )

    def variables(self) -> list[str]:
        return [step.operands[0] for step in self.steps if step.name == "variable"]

    def run(self, variables: Mapping[str, object]) -> Any:
        """Its result. Raises `Miss`."""
        values: dict[object, object] = {}
        for passed, (name, operands, numbers, results, _) in enumerate(self.steps):
            given = [values[each] if type(each) is Slot else each for each in operands]
            try:
                if name == "variable":
                    values[results[0]] = variables.get(operands[0], _ABSENT)
                elif name in _PRODUCERS:
                    values.update(zip(results, _PRODUCERS[name](numbers, *given), strict=True))
                elif not _REQUIREMENTS[name](numbers, *given):
                    raise Miss
            except Miss as miss:
                miss.passed = passed
                raise
        return values[self.result] if type(self.result) is Slot else self.result

    def _add(
        self,
        name: StepName,
        operands: Sequence[object],
        numbers: tuple[int, ...] = (),
        results: int = 0,
        tag: Hashable = None,
    ) -> tuple[Slot, ...]:
        slots = tuple([Slot() for _ in range(results)])
        self.steps.append(GuardStep(name, tuple(operands), numbers, slots, tag))
        return slots


def _call(_: object, misses_on: tuple[type[Exception], ...], function: Any, *operands: object) -> tuple[object]:
    try:
        return (function(*operands),)
    except misses_on:
        raise Miss from None


def _new_array(numbers: tuple[int, ...], kind: Any, dtype: object) -> tuple[object]:
    rank, *sizes = numbers
    return (kind(sizes[:rank], dtype, strides=sizes[rank:] or None),)


def _unpack(numbers: tuple[int], items: tuple[object, ...]) -> tuple[object, ...]:
    if tuple.__len__(items) != numbers[0]:
        raise Miss
    return tuple(tuple.__iter__(items))


def _count(_: object, counter: Array) -> tuple[()]:
    counter[()] += 1
    return ()


def _has_geometry(numbers: tuple[int, ...], array: Any, kind: Any, dtype: object) -> bool:
    return type(array) is kind and (array.ndim, *array.shape, *array.strides) == numbers and array.dtype == dtype


def is_plainly_writeable(array: Array) -> bool:
    """Not so a result of `broadcast_arrays`, which warns if it is written, or even asked."""
    return bool(array.__array_interface__["data"][1] is False)


_PRODUCERS: dict[StepName, Callable[..., tuple[object, ...]]] = {
    "call": _call,
    "pack": lambda _, *items: (items,),
    "new_array": _new_array,
    "new_scalar": lambda _, kind: (kind(0),),
    "count": _count,
    "scalar_array": lambda _, number, *__: (np.asarray(number),),
    "unpack": _unpack,
}
_REQUIREMENTS: dict[StepName, Callable[..., bool]] = {
    "same": lambda _, a, b: a is b,
    "alike": lambda _, a, b: a is b or (type(a) is type(b) and a == b),
    "of_type": lambda _, value, kind: type(value) is kind,
    "within": lambda bounds, number: number in range(*bounds),
    "item": lambda _, mapping, key, value: dict.get(mapping, key, _ABSENT) is value,
    "no_item": lambda _, mapping, key: not dict.__contains__(mapping, key),
    "has_code": lambda _, function, code: function.__code__ is code,
    "distinct": lambda _, *values: not any(a is b for a, b in itertools.combinations(values, 2)),
    "geometry": _has_geometry,
    "writeable": lambda _, array: is_plainly_writeable(array),
    "apart": lambda too_near, first, second: second.ctypes.data - first.ctypes.data not in range(*too_near),
}
