"""Tracing of reductions."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.ops.reductions import reduced_axes
from fusewright.ops.registry import OPS
from fusewright.trace.memory_order import Placement
from fusewright.trace.operands import compiled_dtype, sample
from fusewright.trace.proxy import Traced, handles, is_traced, new_array, window_of
from fusewright.trace.scalars import pin_all
from fusewright.trace.tape import unsupported

_NEED_AN_ELEMENT = (np.min, np.max, np.amin, np.amax, np.argmin, np.argmax)
_signature = functools.cache(inspect.signature)


def _reduce(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Traced:
    settings = _signature(function).bind(*arguments, **keywords).arguments
    array = settings.pop("a")
    settings = {key: pin_all(value) for key, value in settings.items() if value is not None}
    if "correction" in settings and "ddof" not in settings:
        settings["ddof"] = settings.pop("correction")
    if others := settings.keys() - {"axis", "dtype", "keepdims", "ddof"}:
        raise unsupported(f"np.{function.__name__} with {min(others)}=")
    assert is_traced(array)
    window = window_of(array)
    # NumPy's own verdict on the axis and the dtype
    compiled_dtype(function(sample(array), **{key: settings[key] for key in settings.keys() - {"ddof"}}).dtype)
    if "axis" in settings:
        axis = settings["axis"] if array.ndim else None
        settings["axis"] = tuple(map(operator.index, axis)) if isinstance(axis, tuple) else axis
    axes = reduced_axes(settings.get("axis"), array.ndim)
    if function in _NEED_AN_ELEMENT and window.tape.sizes.is_empty(tuple(window.shape[axis] for axis in axes)):
        function(np.empty(0))
    result = OPS[function.__name__].build(window.tensor, **settings)
    if function in (np.argmin, np.argmax):
        return new_array(window.tape, result, Placement(result.shape, "C"))
    kept = tuple(axis for axis in range(array.ndim) if result.ndim == array.ndim or axis not in axes)
    return new_array(window.tape, result, Placement(result.shape, "reduction", (window.placement,), kept_axes=kept))


for _function in (np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all, *_NEED_AN_ELEMENT):
    handles(_function)(functools.partial(_reduce, _function))
