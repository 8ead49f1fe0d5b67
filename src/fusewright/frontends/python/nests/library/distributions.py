"""The methods of `scipy.stats.norm`, at one point. This is imported only when a loop calls into SciPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from fusewright.frontends.python.nests.library.table import Substitute
from fusewright.frontends.python.nests.values import Host, Scalar, Union
from fusewright.frontends.scipy import routine_for


def substitute_for(function: FunctionType, arguments: Sequence[Any], keywords: dict[str, Any]) -> Substitute | None:
    """The first argument is the distribution."""
    receiver = arguments[0].value if arguments and isinstance(arguments[0], Host) else None
    found = routine_for(function, receiver)
    if not (found and found[1] and all(map(_is_wide_number, (*arguments[1:], *keywords.values())))):
        return None
    from fusewright.frontends.scipy.stats import FORMULAS

    return Substitute(_at_a_point, (Host(None, FORMULAS[function.__name__]), *arguments[1:]), keywords)


def _is_wide_number(value: Any) -> bool:
    options = value.options if isinstance(value, Union) else [value]
    return all(isinstance(each, Scalar) and each.kind in (int, float, np.float64) for each in options)


def _at_a_point(formula: Callable[..., Any], x: float, /, loc: float = 0.0, scale: float = 1.0) -> Any:
    assert scale > 0
    return formula(np.float64(x), np.float64(loc), np.float64(scale))
