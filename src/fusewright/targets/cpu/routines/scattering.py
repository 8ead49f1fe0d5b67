"""A scatter that combines what it writes with what is there. It goes in order, so a sum of floats is reproducible."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from fusewright.ir.types import Array
from fusewright.kernel.builder import State, Value
from fusewright.ops.comparison import maximum, minimum
from fusewright.targets.cpu.routines.arrays import DenseArray
from fusewright.targets.cpu.routines.launching import run

if TYPE_CHECKING:
    from fusewright.targets.cpu.codegen.llvm import Function

_COMBINERS: dict[str, Callable[[Value, Value], Value]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "maximum": maximum,
    "minimum": minimum,
}


def scatter_rows(x: Array, rows: Array, values: Array, result: Array, ufunc: str) -> None:
    """As that ufunc's `at`, on a copy of `x`. A row is as many elements as there are values for each of `rows`.

    A row whose number is out of range is skipped, for a check to report.
    """
    width = values.size // rows.size
    np.copyto(result, x)
    operands = result.reshape(-1, width), rows.reshape(-1), values.reshape(-1, width)
    run(_scatter, 1, values.size, *operands, ufunc=ufunc)


def _scatter(f: Function, _: Value, result: DenseArray, rows: DenseArray, values: DenseArray, *, ufunc: str) -> None:
    combine, (height, width) = _COMBINERS[ufunc], result.shape

    def each_update(combine_row: Callable[[Value, Value], object]) -> None:
        with f.each(rows.shape[0]) as update, f.when((row := rows[update]).as_unsigned() < height.as_unsigned()):
            combine_row(row, update)

    def one_element(row: Value, update: Value) -> None:
        result[row] = combine(result[row], values[update])

    def whole_row(row: Value, update: Value) -> None:
        target, source = result.at(row), values.at(update)

        def step(start: Value, lanes: int, state: State) -> State:
            target[start] = combine(target.load(start, lanes), source.load(start, lanes))
            return state

        target.sweep(f.constant(0), step)

    with f.when(width == 1):
        each_update(one_element)
    with f.when(width != 1):
        each_update(whole_row)
