"""The table of NumPy functions that can be compiled."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from fusewright.errors import UnsupportedError
from fusewright.support.records import immutable

F = TypeVar("F", bound=Callable[..., Any])

NumberKind: TypeAlias = Literal["settings", "data", "sizes"]
"""What the Python numbers among a function's arguments are.

Settings, such as an axis, are part of the graph. Data may be given when the code runs, and then reach the handler as
`RuntimeNumber`s. Sizes are ints that may reach it as symbols.
"""


# What NumPy's usual parameters take
Axes: TypeAlias = int | Sequence[int] | None
DTypeArg: TypeAlias = DTypeLike | None
MemoryOrder: TypeAlias = Literal["C", "F", "A", "K"] | None
Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]

Role: TypeAlias = Literal["maker", "pure"]
"""A "maker", such as `np.zeros`, is traced even if it is given no traced array. A "pure" function neither writes nor
gives views, so if its handler declines, it can run as a library call inside the plan."""


class Handler(NamedTuple):
    translate: Callable[..., Any]
    numbers: NumberKind
    takes_context: bool
    """Whether its first parameter is the `Context`, which it otherwise gets from an array."""
    role: Role | None
    family: str
    """Its module, by which the manual groups it."""


HANDLERS: dict[Any, Handler] = {}
"""By function. An entry for a type serves each callable of that type, and is given the callable first."""


def translates(
    *functions: Any, numbers: NumberKind = "settings", takes_context: bool = False, role: Role | None = None
) -> Callable[[F], F]:
    """Register a handler for these functions. It has their parameters, as far as it supports them."""

    def register(translate: F) -> F:
        family = translate.__module__.rpartition(".")[2]
        HANDLERS.update(dict.fromkeys(functions, Handler(translate, numbers, takes_context, role, family)))
        return translate

    return register


ON_DEMAND = dict.fromkeys((np.searchsorted, np.digitize, np.interp, np.histogram), "searching")
"""Functions whose family is imported only when one of them is met, so that other programs start sooner."""


def handler_for(function: object) -> Handler | None:
    if function in ON_DEMAND:
        importlib.import_module(f"{__package__}.{ON_DEMAND[function]}")
    return HANDLERS.get(function) or HANDLERS.get(type(function))


@immutable
class Method:
    """A method of arrays and scalars that no function of NumPy's does the same as."""

    __name__: str

    def __call__(self, array: Any, *arguments: Any, **keywords: Any) -> Any:
        return getattr(array, self.__name__)(*arguments, **keywords)


class NeedsValues(Exception):
    """What the call does, or the shape that it gives, depends on the contents of an array."""


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"cannot compile {what}")


class GraphBreak(UnsupportedError):
    """Work that is Python's or NumPy's by its nature, such as a print or a shape that depends on data.

    Like any other refusal it ends a segment. But it is no fault under `strict`, even if nothing else is compiled.
    """


def graph_break(what: str) -> GraphBreak:
    return GraphBreak(f"cannot compile {what}")


def name_of(function: Any) -> str:
    """As messages and reports show it: `np.linalg.norm`, `np.add.at`, `.astype`."""
    owner = getattr(function, "__self__", None)
    if hasattr(owner, "nin"):  # a ufunc, of NumPy's or of CuPy's
        return f"{name_of(owner)}.{function.__name__}"
    module = getattr(function, "__module__", None) or ""
    name: str = getattr(function, "__name__", type(function).__name__.lower())
    if type(function) is Method:
        return f".{name}"
    return f"{module.replace('numpy', 'np')}.{name}" if module.startswith("numpy") else name
