"""Runs a routine: a Python function that writes the code for one item of work, such as a row."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fusewright.ir.types import Array
from fusewright.support.threads import pool_size

_WORK_PER_TASK = 100_000  # in additions, as for kernels


class PerThread(NamedTuple):
    """An operand that stands for scratch memory, of which each thread has its own."""

    shape: tuple[int, ...]
    dtype: DTypeLike


def run(
    routine: Callable[..., None], items: int, work: int, *operands: Array | PerThread | float, **settings: Hashable
) -> None:
    """Do `routine(function, item, *operands, **settings)` for each of so many items, in any order and on any thread.

    `work` estimates the cost of one item. An array must be in C order, and arrives as a `DenseArray`. A
    float arrives as a float64 `Value`. Code is generated for each choice of settings, dtypes and ranks.
    """
    if not items:
        return
    tasks = min(max(items * work // _WORK_PER_TASK, 1), items)
    given, forms = list(operands), list[Hashable]()
    for place, x in enumerate(operands):
        if type(x) is PerThread:
            scratch = given[place] = np.empty((min(tasks, pool_size()), *x.shape), x.dtype)
            forms.append((scratch.dtype, len(x.shape), True))
        elif isinstance(x, np.ndarray):
            assert x.flags.c_contiguous
            forms.append((x.dtype, x.ndim, False))
        else:
            forms.append(None)
    _linked(routine, tuple(forms), tuple(settings.items()))(tasks, items, given)


@functools.cache
def _linked(*form: Hashable) -> Callable[..., None]:
    from fusewright.targets.cpu.routines.linking import LinkedRoutine

    return LinkedRoutine(*form)  # type: ignore[arg-type]
