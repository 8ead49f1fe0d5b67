"""What a segment may rely on: values that cannot change, functions that are pure, and whose code may be looked into."""

from __future__ import annotations

import builtins
import cmath
import enum
import functools
import importlib.machinery
import inspect
import itertools
import math
import operator
import os
import re
import sys
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, UnionType
from typing import Any

import numpy as np

from fusewright.frontends.numpy.handlers import HANDLERS
from fusewright.frontends.numpy.layouts import relayout
from fusewright.layouts.layout import Layout
from fusewright.ops.registry import Definition
from fusewright.support.devices import numpy_function_for, only_asks_about_gpu

NUMBERS = (int, float, complex)
BY_VALUE = frozenset((str, bytes, range, Layout, UnionType))
"""Constants that are interchangeable if they are equal."""
_PLAIN = frozenset((type(None), type(...), type(NotImplemented), bool, *NUMBERS, np.finfo, np.iinfo, *BY_VALUE))


def _by_id(*values: object) -> dict[int, object]:
    return {id(each): each for each in values}


def _named(module: ModuleType, names: str) -> list[object]:
    return [operator.attrgetter(name)(module) for name in names.split()]


ON_SCALARS = _by_id(
    *_named(builtins, "abs bool complex divmod float int max min pow round"),
    *(each for module in (math, cmath) for each in vars(module).values() if type(each) is BuiltinFunctionType),
    operator.index,
)
"""Pure functions of numbers."""

ON_CONTAINERS = _by_id(
    *_named(builtins, "all any dict enumerate filter iter list map max min next range reversed slice sorted sum"),
    *_named(itertools, "accumulate chain combinations islice pairwise permutations product repeat zip_longest"),
    *(tuple, zip, functools.reduce, math.prod, np.ndindex),
)  # fmt: skip
"""Functions that only pass their items on, or apply operators to them."""

OPERATORS = _by_id(
    *_named(operator, "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift neg pos invert abs"),
    *_named(operator, "iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift"),
    *_named(operator, "eq ne lt le gt ge"),
    *(abs, divmod, pow),
)

INDEXERS = _by_id(*_named(np, "r_ c_ s_ index_exp mgrid ogrid"))

_NUMPY = _by_id(
    *_named(np, """arange linspace logspace geomspace zeros ones empty full eye identity tri array asarray asanyarray
        ascontiguousarray asfortranarray isscalar iterable issubdtype promote_types dtype finfo iinfo indices hanning
        hamming blackman bartlett kaiser triu_indices tril_indices diag_indices broadcast_shapes fft.fftfreq
        fft.rfftfreq"""),
    *(Layout, relayout),
)  # fmt: skip
_NOT_PURE = _by_id(*_named(np, "save savez savez_compressed savetxt array2string array_str array_repr"))

_HARMLESS_METHODS = ("__repr__", "__str__", "__getnewargs__", "__replace__", "__annotate__", "__annotate_func__")
# Polynomials are evaluated by NumPy's own Python, so that they round as in the version that is installed.
_INLINED_FROM_NUMPY = re.compile(
    r"numpy\.polynomial\.\w+\.(\w+val|\w+(val|grid)[23]d|_valnd|_gridnd|mapdomain|mapparms|ABCPolyBase\.__call__)"
    r"|numpy\.lib\.\w+\.poly1d\.(__call__|_?coeffs)"
)
_OUR_PACKAGES = ("fusewright", "numpy")
_ARRAY_LIBRARIES = ("dask", "distributed", "xarray")  # all in Python, but their arrays have rules of their own
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def is_array_function(value: Any) -> bool:
    """One of NumPy's, or a like one, that has no effect but on its arguments."""
    if type(value) is np.ufunc:  # `isinstance` would ask the value for its `__class__`, which may run its code
        return "vectorized" not in value.__name__  # `frompyfunc` may wrap anything
    if type(value) is BuiltinFunctionType and isinstance(value.__self__, np.ufunc):
        return is_array_function(value.__self__)
    if type(value) is type(np.sum):
        return id(value) not in _NOT_PURE
    is_scalar_type = type(value) is type and issubclass(value, np.number | np.bool_) and value.__module__ == "numpy"
    return (
        is_scalar_type
        or id(value) in _NUMPY
        or type(value) is Definition
        or (type(value) is FunctionType and value in HANDLERS)
    )


def is_constant(value: Any) -> bool:
    """Whether it is the same, and does the same, for as long as it is this object. A class's attributes may change."""
    kind = type(value)
    if kind in _PLAIN or id(value) in INDEXERS:
        return True
    if kind is tuple or kind is frozenset:
        return all(map(is_constant, value))
    if issubclass(kind, enum.Enum):
        own = (name for each in kind.__mro__[:-1] if each.__module__ not in ("enum", "builtins") for name in vars(each))
        return not any(
            name.startswith("__") and callable(getattr(kind, name)) and name not in ("__init__", "__new__")
            for name in own
        )
    if issubclass(kind, np.dtype | np.number | np.bool_):
        return str(kind.__module__).startswith("numpy")
    if kind is ModuleType or issubclass(kind, type):
        return True
    if kind is BuiltinFunctionType and isinstance(value.__self__, ModuleType):
        return True
    return is_array_function(value) or numpy_function_for(value) is not None or only_asks_about_gpu(value)


def is_plain_named_tuple(kind: type) -> bool:
    """One that does what a tuple does under every operator and builtin."""
    if not issubclass(kind, tuple) or not hasattr(kind, "_fields") or kind.__dictoffset__:
        return False
    methods = {name for each in kind.__mro__ for name, member in vars(each).items() if type(member) is FunctionType}
    return all(name in _HARMLESS_METHODS for name in methods if name.startswith("__"))


def is_suspendable(code: CodeType) -> bool:
    return bool(code.co_flags & _SUSPENDS)


def may_be_looked_into(function: FunctionType, own_package: str) -> bool:
    """Where it is installed does not matter, but a library with compiled parts, such as SciPy, is only called.

    A decorator's wrapper is looked into whoever made it, for the sake of the function that it wraps.
    """
    module = str(function.__globals__.get("__name__"))
    wrapped = vars(function).get("__wrapped__")
    if type(wrapped) is FunctionType and not module.startswith("fusewright"):
        return may_be_looked_into(wrapped, own_package)
    is_own = module.partition(".")[0] == own_package and own_package not in _OUR_PACKAGES
    return is_own or is_inlined_from_numpy(function) or not is_library(module, function.__code__.co_filename)


def is_inlined_from_numpy(function: object) -> bool:
    if type(function) is not FunctionType:
        return False
    return bool(_INLINED_FROM_NUMPY.fullmatch(f"{function.__globals__.get('__name__')}.{function.__qualname__}"))


def is_scipys(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith("scipy.")


def is_library(module: str, path: str | None) -> bool:
    package = module.partition(".")[0]
    is_standard = package in sys.stdlib_module_names and (not path or path.startswith((_STANDARD_LIBRARY, "<frozen")))
    return is_standard or package in (*_OUR_PACKAGES, *_ARRAY_LIBRARIES) or _has_extensions(package)


@functools.lru_cache(maxsize=1024)
def _has_extensions(package: str) -> bool:
    modules = (module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package)
    paths = (str(getattr(module, "__dict__", {}).get("__file__")) for module in modules)
    return any(path.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)) for path in paths)
