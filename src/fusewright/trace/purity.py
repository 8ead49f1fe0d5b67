"""The allow-list: values that cannot change, and calls whose result depends on their arguments alone.

It is not a deny-list, because that would freeze the first clock or iterator that it forgot.
"""

from __future__ import annotations

import builtins
import functools
import itertools
import math
import operator
from collections import OrderedDict
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import numpy as np

from fusewright.trace.copies import CONVERSIONS
from fusewright.trace.proxy import HANDLERS
from fusewright.trace.tree import Outline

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
        return issubclass(value, np.generic | Exception) and value.__module__ in ("numpy", "builtins")
    if isinstance(value, np.ufunc):
        return "vectorized" not in value.__name__  # `frompyfunc` may wrap anything
    if isinstance(value, np.dtype | np.number | np.bool_):
        return type(value).__module__.startswith("numpy")
    return type(value) is type(np.sum) and value in HANDLERS


def is_plain(outline: Outline) -> bool:
    """Whether containers hold nothing but their leaves: no methods or attributes of a class, no keys with state."""
    if outline is None:
        return True
    kind, keys, children = outline
    is_bare = kind in (tuple, list, dict, OrderedDict) or _only_names_fields(kind)
    return is_bare and all(is_fixed(key) for key, _ in keys) and all(map(is_plain, children))


def _only_names_fields(kind: type) -> bool:
    return kind.__bases__ == (tuple,) and vars(kind).keys() - vars(kind).get("_fields", ()) <= _NAMED_TUPLE_NAMES


class _Bare(NamedTuple):
    field: int


_NAMED_TUPLE_NAMES = vars(_Bare).keys() - {"field"}
