"""What is decided before a call is traced: whether to trace it at all, and which arguments get no stand-ins."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.ir.types import is_compiled
from fusewright.support.tree import leaves_of
from fusewright.trace.arguments import Arguments
from fusewright.trace.containers import all_items, is_mutable, own_classes
from fusewright.trace.exposure import Exposure
from fusewright.trace.purity import is_inert
from fusewright.translate.handlers import unsupported


class UnsupportedArray(UnsupportedError):
    """One of the arrays is of a kind that no kernel takes."""


def admit(function: Callable[..., Any], arguments: Arguments, captured: Sequence[Any]) -> Exposure | None:
    """None if the function can reach nothing that tracing does not see. Raises `UnsupportedError` to decline."""
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise unsupported("a generator or a coroutine (decorate a function that does one step)")
    for value in arguments.opaque:
        if issubclass(type(value), np.ndarray):
            name = type(value).__name__
            raise UnsupportedArray(
                f"cannot compile an argument of type {name}, which has rules of its own (pass np.asarray of it)"
            )
    for array in arguments.arrays:
        if not is_compiled(array.dtype):
            name = "of strings" if array.dtype.kind in "SU" else str(array.dtype)
            raise UnsupportedArray(f"cannot compile the dtype {name} (convert the array with .astype before the call)")

    if not (roots := [*arguments.captures.opaque, *arguments.opaque]):
        return None
    if any(each is id for each in roots):
        raise unsupported("a function that calls id() (keep the state beside the array instead)")
    for container, read in arguments.containers:
        if is_mutable(type(container)):
            roots += [item for key, item in all_items(container).items() if key not in read]
    if not all(map(is_inert, (*arguments.captures.opaque, *arguments.opaque))):
        # Unknown code could tell a copy from its original, and another thread may be changing that.
        roots += [each for each in captured if type(each) is not np.ndarray]
        roots += [each for each, _ in arguments.containers if own_classes(type(each)) or not _holds_arrays(each)]
        if "shuffle" in arguments.captures.attributes:  # it would take a stand-in for a list of rows
            raise unsupported("a shuffle beside other untraced state (pass the generator as an argument)")
    return Exposure(roots)


def _holds_arrays(container: Any) -> bool:
    try:
        return np.ndarray in map(type, leaves_of(container))
    except RecursionError:
        return False
