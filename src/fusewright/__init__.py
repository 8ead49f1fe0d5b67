"""fusewright: an optimizing tensor compiler for NumPy functions (`jit`) and ONNX models (`optimize`, `load`).

The names here, what they return, `fusewright.onnxruntime` and `fusewright.backend` are the public interface.
Everything else is internal.
"""

import importlib
import sys as _sys
from typing import TYPE_CHECKING

from fusewright.errors import (
    DeviceError,
    Error,
    FallbackWarning,
    InputError,
    LayoutError,
    MismatchError,
    ModelError,
    NotCheckedWarning,
    RetraceWarning,
    SettingError,
    UnsupportedError,
)
from fusewright.pickling import ReleasedModules as _ReleasedModules
from fusewright.support import threads as _threads  # noqa: F401 (registers with threadpoolctl)
from fusewright.support.locks import IMPORTING as _IMPORTING

__version__ = "0.1.0"

_sys.meta_path.append(_ReleasedModules())

__all__ = [
    "Decline",
    "DeviceError",
    "Error",
    "FallbackWarning",
    "InputError",
    "Layout",
    "LayoutError",
    "MismatchError",
    "ModelError",
    "NotCheckedWarning",
    "RetraceWarning",
    "SettingError",
    "UnsupportedError",
    "composite",
    "const",
    "forward",
    "jit",
    "load",
    "once",
    "op",
    "optimize",
    "relayout",
    "rule",
]

if TYPE_CHECKING:
    from fusewright.frontends.numpy.layouts import relayout
    from fusewright.frontends.onnx.api import optimize
    from fusewright.frontends.python.jitted import jit
    from fusewright.layouts.layout import Layout
    from fusewright.onnxruntime.session import load
    from fusewright.ops.composite import composite
    from fusewright.ops.registry import forward, op
    from fusewright.passes.rewrite.patterns import const, once
    from fusewright.passes.rewrite.rules import Decline, rule
else:
    # Each is imported on first use, so that a job pays only for its own part and the command answers --help at once.
    _MODULES = {
        "frontends.python.jitted": ["jit"],
        "frontends.numpy.layouts": ["relayout"],
        "frontends.onnx.api": ["optimize"],
        "layouts.layout": ["Layout"],
        "onnxruntime.session": ["load"],
        "ops.composite": ["composite"],
        "ops.registry": ["forward", "op"],
        "passes.rewrite.patterns": ["const", "once"],
        "passes.rewrite.rules": ["Decline", "rule"],
    }
    _HOMES = {name: module for module, names in _MODULES.items() for name in names}

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with _IMPORTING:
            value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        value.__module__ = __name__  # so that pickles hold the public name
        return globals().setdefault(name, value)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
