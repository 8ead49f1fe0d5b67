"""The allow-list: values that cannot change, and calls whose result depends on their arguments alone.

It is not a deny-list, because that would freeze the first clock or iterator that it forgot.
"""

from __future__ import annotations

import builtins
import enum
import functools
import itertools
import math
import operator
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from fusewright.trace.copies import CONVERSIONS
from fusewright.trace.proxy import HANDLERS

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range)

_BUILTINS = """abs all any bool callable complex dict divmod enumerate filter float frozenset int isinstance issubclass
    len list map max min pow range reversed round set slice sorted str sum tuple type zip"""
_NUMPY = """arange linspace logspace geomspace zeros ones full eye identity isscalar issubdtype promote_types dtype
    finfo iinfo ndarray errstate"""

_PURE = {
    id(value): value
    for value in (
        *(getattr(builtins, name) for name in _BUILTINS.split()),
        *(getattr(np, name) for name in _NUMPY.split()),
        *(
            value
            for module in (math, operator)
            for value in vars(module).values()
            if type(value) is BuiltinFunctionType
        ),
        *(functools.reduce, itertools.chain, itertools.product, itertools.pairwise, itertools.combinations),
        *CONVERSIONS,
    )
}


def is_fixed(value: Any) -> bool:
    """Whether the value is the same, and does the same, for as long as it is this object."""
    if type(value) in _PLAIN or id(value) in _PURE:
        return True
    if type(value) in (tuple, frozenset):
        return all(map(is_fixed, value))
    if isinstance(value, type):
        return issubclass(value, np.generic) or (issubclass(value, Exception) and value.__module__ == "builtins")
    if isinstance(value, np.ufunc):
        return getattr(np, value.__name__, value) is value and "vectorized" not in value.__name__
    if isinstance(value, enum.Enum):
        return is_fixed(value.value)
    return isinstance(value, np.dtype | np.number | np.bool_) or (type(value) is type(np.sum) and value in HANDLERS)
